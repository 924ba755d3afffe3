use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::member::Card;

/// What watchers tell each other. A *serial* counts a group's collectives from 1.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum News {
    Beat,
    Gone(usize, Cause),
    Failed(Failure),
    Vote(usize, Vote),
    Verdict(Verdict),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Cause {
    /// It closed the group after the call with this serial.
    Left(u64),
    /// Its sockets were closed, without a word.
    Ended,
    Silent(Duration),
    Unreachable(String),
}

impl Cause {
    pub(crate) fn is_fault(&self) -> bool {
        !matches!(self, Self::Left(_))
    }

    /// Whether the rank may still be running.
    pub(crate) fn is_doubtful(&self) -> bool {
        matches!(self, Self::Silent(_) | Self::Unreachable(_))
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Left(_) => f.write_str("has left the group"),
            Self::Ended => f.write_str("has died"),
            Self::Silent(time) => write!(f, "is frozen or cut off: it was silent for {time:?}"),
            Self::Unreachable(why) => write!(f, "cannot be reached {why}"),
        }
    }
}

/// Ends the call with this serial, and all later ones.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Failure {
    pub(crate) serial: u64,
    pub(crate) is_disagreement: bool,
    pub(crate) message: String,
}

/// A rank's wish to go on in a smaller group.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Vote {
    pub(crate) completed: u64,
    pub(crate) card: Card,
}

/// The ranks that go on.
pub(crate) type Verdict = Vec<(usize, Vote)>;
