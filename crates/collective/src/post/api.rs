use std::sync::Arc;
use std::time::{Duration, Instant};

use weightplane_base::Result;
use weightplane_tensor::{Buffer, Device, Dtype, Tensor};

use super::request::Request;
use crate::error::usage;
use crate::link::NAP;
use crate::tensors::{staged, stand_in};
use crate::{Group, Pending, Values, ValuesMut};

/// A message that has been sent or received.
#[derive(Debug)]
pub struct Delivered {
    /// The rank that it went to or came from.
    pub peer: usize,
    /// The tensor that was given.
    pub tensor: Tensor,
}

/// A message on its way. Dropping this does not stop it.
pub struct Transfer {
    pending: Pending<Delivered>,
    group: Group,
    route: Route,
}

#[derive(Clone, Copy)]
struct Route {
    is_send: bool,
    peer: Option<usize>,
    tag: i64,
}

impl Route {
    fn late(self, timeout: Duration) -> String {
        let peer = self.peer.map_or("any rank".into(), |peer| format!("rank {peer}"));
        let deed = if self.is_send { "receive" } else { "send" };
        format!("timed out: it waited {timeout:?} for {peer} to {deed} the message with tag {}", self.tag)
    }
}

impl Transfer {
    /// For a look without waiting, or a wait of one's own.
    pub fn pending(&self) -> &Pending<Delivered> {
        &self.pending
    }

    /// Waits until the message has arrived or failed. After the group's timeout it fails the group.
    pub fn settle(&self) -> Result<()> {
        let (group, post) = (&self.group, &self.group.inner.threads.post);
        group.check_process()?;
        let look_up = |waited: Duration| {
            if waited >= group.timeout() {
                group.fail(&self.route.late(group.timeout()));
            }
            (post.shared.interrupt)()
        };
        let mut outcome = Ok(());
        post.attend(|stuck| {
            outcome = if stuck.is_zero() { Ok(()) } else { look_up(stuck) };
            outcome.is_ok() && !self.pending.is_done()
        });
        outcome?;
        let started = Instant::now();
        while !self.pending.slot().wait(NAP) {
            look_up(started.elapsed())?;
        }
        Ok(())
    }

    /// [`settle`](Self::settle)s, and takes the outcome.
    pub fn wait(&self) -> Result<Delivered> {
        if !self.pending.is_done() {
            self.settle()?;
        }
        self.pending.wait()
    }
}

impl Group {
    /// Sends `data` to rank `to`. A small message does not wait for its receive, and a large one does.
    pub fn send<'a>(&self, data: impl Into<Values<'a>>, to: usize, tag: i64) -> Result<()> {
        let data = data.into();
        let (dtype, bytes) = (data.dtype, data.whole()?);
        // SAFETY: a send only reads, and `deliver` returns only when the request is over.
        let tensor = unsafe { borrowed(dtype, bytes.as_ptr().cast_mut(), bytes.len()) }?;
        self.send_tensor(tensor, to, tag).map(drop)
    }

    /// Fills `data` with the next message that has this tag, from rank `from` or from any. Returns the sender.
    pub fn recv<'a>(&self, data: impl Into<ValuesMut<'a>>, from: Option<usize>, tag: i64) -> Result<usize> {
        let data = data.into();
        let (dtype, bytes) = (data.dtype, data.whole()?);
        // SAFETY: the bytes are borrowed exclusively, and `deliver` returns only when the request is over.
        let tensor = unsafe { borrowed(dtype, bytes.as_mut_ptr(), bytes.len()) }?;
        Ok(self.recv_tensor(tensor, from, tag)?.peer)
    }

    /// [`send`](Self::send) for a tensor of any strides.
    pub fn send_tensor(&self, tensor: Tensor, to: usize, tag: i64) -> Result<Delivered> {
        self.deliver(tensor, Route { is_send: true, peer: Some(to), tag })
    }

    /// [`recv`](Self::recv) for a tensor of any strides.
    pub fn recv_tensor(&self, tensor: Tensor, from: Option<usize>, tag: i64) -> Result<Delivered> {
        self.deliver(tensor, Route { is_send: false, peer: from, tag })
    }

    /// Sends in the background.
    pub fn isend(&self, tensor: Tensor, to: usize, tag: i64) -> Result<Transfer> {
        self.begin(tensor, Route { is_send: true, peer: Some(to), tag })
    }

    /// Receives in the background.
    pub fn irecv(&self, tensor: Tensor, from: Option<usize>, tag: i64) -> Result<Transfer> {
        self.begin(tensor, Route { is_send: false, peer: from, tag })
    }

    fn submit(&self, tensor: Tensor, route: Route) -> Result<Transfer> {
        let Route { is_send, peer, tag } = route;
        self.check_process()?;
        if peer.map(|peer| self.member(peer)).transpose()? == Some(self.rank()) || self.size() == 1 {
            return Err(usage(format!("rank {} cannot send a message to itself", self.rank())));
        }
        // A message that was sent before a fault can still be received.
        let stand_in = if is_send {
            self.inner.service.health.check_post(self.next_serial(), None)?;
            staged(&tensor)?
        } else {
            stand_in(&tensor)?
        };
        let (slot, pending) = Pending::new(self.inner.options.interrupt.clone());
        self.inner.threads.post.submit(Request { is_send, peer, tag, tensor, stand_in, slot });
        Ok(Transfer { pending, group: self.clone(), route })
    }

    fn begin(&self, tensor: Tensor, route: Route) -> Result<Transfer> {
        let transfer = self.submit(tensor, route)?;
        self.inner.threads.post.attend(|_| false);
        Ok(transfer)
    }

    /// Never returns while the request is under way. To give up, it fails the group, which ends that.
    fn deliver(&self, tensor: Tensor, route: Route) -> Result<Delivered> {
        let transfer = self.submit(tensor, route)?;
        transfer.settle().inspect_err(|_| {
            self.fail("was interrupted while it waited for a message");
            transfer.pending.slot().wait(Duration::MAX);
        })?;
        transfer.pending.wait()
    }
}

/// # Safety
/// The bytes must stay valid, and be left alone, while the tensor is used.
unsafe fn borrowed(dtype: Dtype, start: *mut u8, len: usize) -> Result<Tensor> {
    // SAFETY: the caller vouches for the bytes.
    Tensor::new(dtype, &[len as u64 * 8 / dtype.bits()], unsafe {
        Buffer::from_raw(start, len, Device::Cpu, Arc::new(()))
    })
}
