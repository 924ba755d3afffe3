//! A balancer whose slots are on a GPU. Two events hand each layer over between the pass's stream and a
//! side stream. A stream is only ever made to wait for work that is queued already, so an updater that
//! dies or stalls leaves nothing for the GPU to hang on.

use std::collections::BTreeSet;
use std::sync::Arc;

use weightplane_base::Result;
use weightplane_cuda::{self as cuda, Event, HostMemory, Routing, SideStream, Stream};
use weightplane_tensor::{Buffer, Device, Dtype, StridedCopy, Tensor};

use crate::Table;

/// What the pass keeps for all layers.
pub(super) struct Gpu {
    /// The stream that the pass is on.
    pub(super) stream: Stream,
    /// The layers that a graph has captured. A replay may start at any time but during `end`, so only that
    /// hands them to the updater.
    pub(super) captured: BTreeSet<usize>,
    side: Arc<SideStream>,
    /// `[layers, experts]` picks since the last iteration ended.
    totals: Tensor,
}

impl Gpu {
    /// `None` for the host.
    pub(super) fn new(device: Device, layers: usize, experts: usize) -> Result<Option<Self>> {
        let Some(stream) = Stream::of(device)? else { return Ok(None) };
        let (shape, len) = ([layers as u64, experts as u64], layers * experts * 8);
        let mut totals = Tensor::new(Dtype::I64, &shape, cuda::allocate(len as u64, device)?)?;
        cuda::fill(&mut totals, 0..len, 0)?;
        Ok(Some(Self { stream, captured: BTreeSet::new(), side: Arc::new(SideStream::new(stream)?), totals }))
    }

    /// The counts and the events are right only if all that the pass does is in one order. A capture runs
    /// nothing, and its replays take the order of the stream that they are launched on.
    pub(super) fn switch_to(&mut self, stream: Stream) -> Result<()> {
        if stream.device() != self.stream.device()
            && !stream.is_capturing()?
            && !self.stream.is_capturing()?
        {
            stream.follow_stream(self.stream)?;
        }
        self.stream = stream;
        Ok(())
    }

    pub(super) fn mirror(&self, layer: usize, slots: usize) -> Result<Mirror> {
        let (experts, device) = (self.totals.shape()[1], self.totals.device());
        let len = 4 * (2 * experts + slots as u64);
        let table = cuda::allocate(len, device)?;
        let totals = self.totals.buffer().as_ptr() as u64 + 8 * experts * layer as u64;
        Ok(Mirror {
            side: self.side.clone(),
            routing: Routing {
                table: table.as_ptr() as u64,
                totals,
                experts,
                nowhere: slots as u64,
                offset: 0,
            },
            table,
            staged: HostMemory::zeroed(len, device)?,
            left: Event::new(self.stream)?,
            filled: Event::new(self.stream)?,
        })
    }

    /// Adds the picks of the pass to `picks`, and starts from zero. Unless `picks` is empty, it waits for
    /// the pass.
    pub(super) fn take_totals(&mut self, picks: &mut [i64]) -> Result<()> {
        // SAFETY: the stream is of the same GPU, and nothing is written through this.
        let totals = unsafe { self.totals.buffer().alias_on(self.stream.device()) };
        if !picks.is_empty() {
            let mut counts = vec![0i64; picks.len()];
            cuda::read(&totals, &self.totals.packing(), bytemuck::cast_slice_mut(&mut counts))?;
            picks.iter_mut().zip(counts).for_each(|(sum, count)| *sum += count);
        }
        // SAFETY: only kernels of the pass use the totals, and freeing them waits for the GPU.
        unsafe { self.stream.set(totals.addresses().start, totals.len(), 0) }
    }
}

/// One layer's routing table on the GPU, at an address that never changes, and its two events.
pub(super) struct Mirror {
    side: Arc<SideStream>,
    pub(super) routing: Routing,
    table: Buffer,
    staged: HostMemory,
    /// The pass is done with the slots and the table.
    pub(super) left: Event,
    /// They are whole.
    pub(super) filled: Event,
}

impl Mirror {
    /// The stream on which to write the slots. It starts once the pass has left them.
    pub(super) fn writer(&self) -> Result<Stream> {
        self.side.stream().follow(&self.left).map(|()| self.side.stream())
    }

    /// Queues `table` behind the writes, and marks their end.
    pub(super) fn publish(&mut self, table: &Table) -> Result<()> {
        let numbers = [table.counts(), table.starts(), table.slots()].concat();
        let (bytes, side) = (bytemuck::cast_slice(&numbers), self.side.stream());
        // The previous table has long been sent, unless the pass has skipped this layer.
        self.filled.wait()?;
        self.staged[..bytes.len()].copy_from_slice(bytes);
        let copy = StridedCopy::contiguous(0, 0, bytes.len() as u64);
        // SAFETY: the events keep the pass away, and both sides last until `settle` has waited.
        unsafe { cuda::queue_write(side, &self.staged, &copy, &self.table) }?;
        side.record(&self.filled)
    }

    /// Waits for all copies that are queued.
    pub(super) fn settle(&self) -> Result<()> {
        self.side.stream().run(|| Ok(()))
    }
}

impl Drop for Mirror {
    fn drop(&mut self) {
        // After a failure the GPU runs nothing more.
        let _ = self.settle();
    }
}
