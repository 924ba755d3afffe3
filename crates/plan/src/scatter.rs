//! Tensors as the targets of a plan, whatever their strides and device.

use weightplane_base::{Control, Result};
use weightplane_tensor::{Buffer, Device, StridedCopy, Tensor};

use crate::{Plan, Sink, Source, Target, Wanted, execute};

/// Reads each piece into the first elements of its tensor, which has room for it.
///
/// # Safety
/// No two elements of a tensor may share memory.
pub unsafe fn fill_tensors(
    source: &dyn Source,
    filled: Vec<(&Wanted, &mut Tensor)>,
    label: &str,
    control: &Control,
) -> Result<()> {
    let plan = Plan::new(filled.iter().map(|&(wanted, _)| [wanted.clone()].into_iter().collect()).collect());
    let scatter = |(_, tensor): &(_, &mut Tensor)| {
        // SAFETY: the tensor is mutably borrowed for the whole run, and the caller vouches for its elements.
        (!tensor.is_plain()).then(|| unsafe { Scatter::new(tensor.buffer(), tensor.packing()) })
    };
    let scatters: Vec<_> = filled.iter().map(scatter).collect();
    let targets = filled.into_iter().zip(&scatters).map(|((wanted, tensor), scatter)| match scatter {
        Some(scatter) => Ok(Target::Sink(scatter)),
        None => Ok(Target::Memory(&mut tensor.bytes_mut()?[..wanted.bytes as usize])),
    });
    execute(source, &plan, targets.collect::<Result<_>>()?, label, control)
}

/// Spreads packed tiles over a buffer.
pub(crate) struct Scatter {
    packing: StridedCopy,
    buffer: Buffer,
}

impl Scatter {
    /// # Safety
    /// `packing` must read no byte twice, and nothing else may use those bytes while this is written to.
    pub(crate) unsafe fn new(buffer: &Buffer, packing: StridedCopy) -> Self {
        // SAFETY: the caller leaves the bytes to this.
        Self { packing, buffer: unsafe { buffer.alias_on(buffer.device()) } }
    }
}

impl Sink for Scatter {
    fn device(&self) -> Device {
        self.buffer.device()
    }

    fn write(&self, offset: u64, tile: &mut [u8]) -> Result<()> {
        let mut written = Ok(());
        self.packing.clone().clip(&(offset..offset + tile.len() as u64), &mut |copy| {
            if written.is_ok() {
                // SAFETY: tiles do not overlap, so as `new` requires, no byte is written twice.
                written = unsafe { weightplane_cuda::write(tile, &copy.reversed(), &self.buffer) };
            }
        });
        written
    }
}
