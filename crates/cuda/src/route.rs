//! The kernel that counts a router's picks and sends them to replicas.

use weightplane_base::Result;
use weightplane_tensor::{Dtype, Tensor};

use crate::Stream;

const THREADS: u32 = 512;

/// One layer's routing table and counts on a GPU. It is the end of `Route` in `route.cu`.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Routing {
    /// The address of 32-bit numbers: each expert's replicas, where each starts among the slots, and the slots.
    pub table: u64,
    /// The address of a 64-bit count for each expert, which picks are added to.
    pub totals: u64,
    /// The number of experts, each of which has a slot.
    pub experts: u64,
    /// The slot of a pick that is no expert's number.
    pub nowhere: u64,
    /// The replica that an expert's first pick goes to.
    pub offset: u64,
}

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Arguments {
    picks: u64,
    routed: u64,
    len: u64,
    is_wide: u64,
    routing: Routing,
}

impl Routing {
    /// The most picks in one call.
    pub const MAX_PICKS: usize = 1 << 30;

    /// Queues the kernel, and does not wait. A graph can capture it.
    ///
    /// # Safety
    /// `picks` and `routed` must be apart, row-major, alike, and of up to [`MAX_PICKS`](Self::MAX_PICKS) I32 or
    /// I64. They and this table must be on the GPU of `stream`, and stay there until the kernel has run.
    pub unsafe fn queue(self, stream: Stream, picks: &Tensor, routed: &mut Tensor) -> Result<()> {
        let is_wide = picks.dtype() == Dtype::I64;
        let len = picks.buffer().len() as u64 / if is_wide { 8 } else { 4 };
        let [picks, routed] = [picks, routed].map(|tensor| tensor.buffer().as_ptr() as u64);
        let arguments = Arguments { picks, routed, len, is_wide: is_wide.into(), routing: self };
        let blocks = (self.experts + len.div_ceil(THREADS.into())) as u32;
        // SAFETY: the caller vouches for all that the kernel reaches.
        unsafe { stream.launch(c"count_and_route", ([blocks, 1], THREADS), arguments) }
    }
}
