//! torch saves a negated or conjugated view as its storage and a flag, so the signs flip on reading.

use std::sync::Arc;

use weightplane_base::Result;
use weightplane_storage::{Access, Blob};
use weightplane_tensor::Dtype;

/// The bytes of an element whose top bits flip, as a bit for each. `None` where negating is more
/// than that: for integers, and for floats that have no negative zero.
pub(super) fn flipped_bytes(dtype: Dtype, negated: bool, conjugated: bool) -> Option<u8> {
    match dtype {
        Dtype::C64 => Some(u8::from(negated) << 3 | u8::from(negated != conjugated) << 7),
        _ if !negated => Some(0),
        Dtype::F64 | Dtype::F32 | Dtype::F16 | Dtype::BF16 => Some(1 << (dtype.bits() / 8 - 1)),
        _ => None,
    }
}

/// A file as one such view sees it.
pub(super) struct SignsFlipped {
    pub(super) file: Arc<dyn Blob>,
    /// Where an element of the view starts.
    pub(super) start: u64,
    pub(super) element_bytes: u64,
    pub(super) flipped_bytes: u8,
}

impl Blob for SignsFlipped {
    fn name(&self) -> &str {
        self.file.name()
    }

    fn size(&self) -> u64 {
        self.file.size()
    }

    fn access(&self) -> Access {
        self.file.access()
    }

    fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        self.file.read_at(offset, out)?;
        for (byte, position) in out.iter_mut().zip(offset..) {
            *byte ^= (self.flipped_bytes >> (position.wrapping_sub(self.start) % self.element_bytes)) << 7;
        }
        Ok(())
    }

    fn wrapped(&self) -> Option<&dyn Blob> {
        Some(&*self.file)
    }
}
