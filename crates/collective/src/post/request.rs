use std::sync::Arc;

use weightplane_base::Result;
use weightplane_cuda::write_back;
use weightplane_tensor::{Dtype, Tensor};

use super::Delivered;
use crate::pending::Slot;

/// What goes ahead of a message.
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(super) struct Envelope {
    pub(super) tag: i64,
    pub(super) len: u64,
    dtype: u64,
}

impl Envelope {
    /// Such as "4 of float32".
    fn contents(&self) -> String {
        let dtype = Dtype::ALL.get(self.dtype as usize).unwrap_or(&Dtype::U8);
        format!("{} of {}", self.len * 8 / dtype.bits(), dtype.python_name())
    }
}

/// A send or a receive.
pub(super) struct Request {
    pub(super) is_send: bool,
    /// `None` to receive from any rank.
    pub(super) peer: Option<usize>,
    pub(super) tag: i64,
    pub(super) tensor: Tensor,
    /// The packed form, on the host, of a tensor that is not plain.
    pub(super) stand_in: Option<Tensor>,
    pub(super) slot: Arc<Slot<Delivered>>,
}

impl Request {
    pub(super) fn bytes(&self) -> &[u8] {
        self.stand_in.as_ref().unwrap_or(&self.tensor).bytes().unwrap_or_default()
    }

    pub(super) fn room(&mut self) -> &mut [u8] {
        self.stand_in.as_mut().unwrap_or(&mut self.tensor).bytes_mut().unwrap_or_default()
    }

    pub(super) fn envelope(&self) -> Envelope {
        Envelope { tag: self.tag, len: self.bytes().len() as u64, dtype: self.tensor.dtype() as u64 }
    }

    pub(super) fn listens_to(&self, source: usize) -> bool {
        self.peer.is_none_or(|peer| peer == source)
    }

    /// Says how a message differs from what this receive has room for, if it does.
    pub(super) fn dispute(&self, rank: usize, source: usize, sent: &Envelope) -> Option<String> {
        let own = self.envelope();
        ((own.len, own.dtype) != (sent.len, sent.dtype)).then(|| {
            let (tag, sent, own) = (self.tag, sent.contents(), own.contents());
            format!("ranks disagree on the message with tag {tag}: rank {source} sends {sent}, and rank {rank} expects {own}")
        })
    }

    pub(super) fn complete(mut self, peer: usize) {
        let written: Result<()> = match &self.stand_in {
            Some(stand_in) if !self.is_send => write_back(stand_in, &mut self.tensor),
            _ => Ok(()),
        };
        self.slot.fill(written.map(|()| Delivered { peer, tensor: self.tensor }));
    }
}
