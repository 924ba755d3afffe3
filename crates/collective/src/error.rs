use std::io;

use weightplane_base::{Error, ErrorKind, Fault};

/// A group that cannot form, or a call that failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum GroupError {
    /// This rank's own arguments or settings make no sense. Nothing was sent.
    #[error("{0}")]
    Usage(String),
    /// Ranks gave different arguments or settings.
    #[error("{0}")]
    Disagreement(String),
    /// Ranks are gone or late.
    #[error("{message}")]
    Broken {
        /// What happened to whom.
        message: String,
        /// The ranks known to have died, frozen or been cut off.
        lost: Vec<usize>,
    },
    /// The operating system refused.
    #[error("cannot {action}: {cause}")]
    System {
        /// What was tried.
        action: String,
        /// Why it failed.
        cause: io::Error,
    },
}

impl Fault for GroupError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::Usage(_) => ErrorKind::Usage,
            Self::Disagreement(_) => ErrorKind::Mismatch,
            Self::Broken { .. } => ErrorKind::Group,
            Self::System { .. } => ErrorKind::Io,
        }
    }
}

pub(crate) fn usage(message: impl Into<String>) -> Error {
    GroupError::Usage(message.into()).into()
}

pub(crate) fn broken(message: impl Into<String>) -> Error {
    GroupError::Broken { message: message.into(), lost: Vec::new() }.into()
}

pub(crate) fn cannot<Cause: Into<io::Error>>(action: impl Into<String>) -> impl FnOnce(Cause) -> Error {
    |cause| GroupError::System { action: action.into(), cause: cause.into() }.into()
}

/// "rank 1" or "ranks 1, 2".
pub(crate) fn named(ranks: &[usize]) -> String {
    format!("rank{} {}", if ranks.len() == 1 { "" } else { "s" }, weightplane_base::abridged(ranks))
}
