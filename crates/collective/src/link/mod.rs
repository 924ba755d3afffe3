//! A stream of messages between two ranks. No call blocks: each moves what it can, and says whether
//! it moved anything. Both sides must agree on the length of every message.

mod shared;
mod tcp;
mod waiting;

use std::os::fd::{AsFd, BorrowedFd};

use rustix::event::PollFlags;

pub(crate) use self::shared::{Segment, SharedLink};
pub(crate) use self::tcp::TcpLink;
pub(crate) use self::waiting::{Bell, NAP, Patience};

/// The other side has gone.
pub(crate) struct Closed;

pub(crate) type Moved = Result<bool, Closed>;

pub(crate) enum Link {
    Shared(SharedLink),
    Tcp(TcpLink),
}

macro_rules! either {
    ($link:expr, $each:ident => $body:expr) => {
        match $link {
            Link::Shared($each) => $body,
            Link::Tcp($each) => $body,
        }
    };
}

impl Link {
    /// Sends the message `head` and then the message `body`, and leaves in each what is still to go.
    pub(crate) fn send(&mut self, head: &mut &[u8], body: &mut &[u8]) -> Moved {
        either!(self, link => link.send(head, body))
    }

    /// Receives into the start of `room`, and returns how many bytes that was.
    pub(crate) fn receive(&mut self, room: &mut [u8]) -> Result<usize, Closed> {
        if room.is_empty() { Ok(0) } else { either!(self, link => link.receive(room)) }
    }

    /// Works towards a message of at most one piece being [`held`](Self::held), which in shared memory
    /// takes no copy.
    pub(crate) fn hold(&mut self, len: usize) -> Moved {
        either!(self, link => link.hold(len))
    }

    /// As much of the message being held as has come.
    pub(crate) fn held(&self) -> &[u8] {
        either!(self, link => link.held())
    }

    pub(crate) fn release(&mut self) {
        either!(self, link => link.release());
    }

    /// Asks the other side for a signal when it next moves anything.
    fn arm(&self) {
        if let Self::Shared(link) = self {
            link.arm();
        }
    }

    fn interest(&self, events: PollFlags) -> (BorrowedFd<'_>, PollFlags) {
        match self {
            Self::Shared(link) => (link.socket.as_fd(), PollFlags::IN),
            Self::Tcp(link) => (link.socket.as_fd(), events),
        }
    }
}
