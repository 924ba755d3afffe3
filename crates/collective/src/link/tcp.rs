use std::io::IoSlice;

use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendAncillaryBuffer, SendFlags};

use super::{Closed, Moved};
use crate::net::fork::Private;

/// The most that one system call moves, so that the other side reads it while it is in the cache.
const BURST: usize = 256 << 10;

pub(crate) struct TcpLink {
    pub(super) socket: Private,
    buffer: Vec<u8>,
    filled: usize,
}

impl TcpLink {
    pub(crate) fn new(socket: Private) -> Self {
        Self { socket, buffer: Vec::new(), filled: 0 }
    }

    pub(super) fn send(&mut self, head: &mut &[u8], body: &mut &[u8]) -> Moved {
        let parts = [IoSlice::new(head), IoSlice::new(&body[..body.len().min(BURST)])];
        let sent = match net::sendmsg(
            &self.socket,
            &parts,
            &mut SendAncillaryBuffer::default(),
            SendFlags::NOSIGNAL,
        ) {
            Ok(sent) => sent,
            Err(Errno::AGAIN | Errno::INTR | Errno::NOBUFS) => return Ok(false),
            Err(_) => return Err(Closed),
        };
        let of_head = sent.min(head.len());
        (*head, *body) = (&head[of_head..], &body[sent - of_head..]);
        Ok(true)
    }

    pub(super) fn receive(&mut self, room: &mut [u8]) -> Result<usize, Closed> {
        read(&self.socket, room)
    }

    pub(super) fn hold(&mut self, len: usize) -> Moved {
        if self.buffer.len() < len {
            self.buffer.resize(len, 0);
        }
        let read = read(&self.socket, &mut self.buffer[self.filled..len])?;
        self.filled += read;
        Ok(read > 0)
    }

    pub(super) fn held(&self) -> &[u8] {
        &self.buffer[..self.filled]
    }

    pub(super) fn release(&mut self) {
        self.filled = 0;
    }
}

/// Returns 0 if nothing has come.
pub(super) fn read(socket: &Private, room: &mut [u8]) -> Result<usize, Closed> {
    let len = room.len().min(BURST);
    match net::recv(socket, &mut room[..len], RecvFlags::empty()) {
        Err(Errno::AGAIN | Errno::INTR) => Ok(0),
        Ok((0, _)) | Err(_) => Err(Closed),
        Ok((read, _)) => Ok(read),
    }
}
