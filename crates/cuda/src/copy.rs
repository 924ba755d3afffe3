//! Queues a strided copy between memory that a GPU can reach: its own, and pinned host memory.

use std::ptr::{null, null_mut};

use cudarc::driver::sys;
use weightplane_base::Result;
use weightplane_tensor::{Step, StridedCopy};

use crate::driver::call;
use crate::{CudaError, Stream};

const AXES: usize = 16;
const THREADS: u32 = 256;
const MOST_BLOCKS: u64 = 4096;
/// A copy engine takes no multiprocessor from the model, but is slow on shorter rows.
const SHORTEST_ROW: u64 = 256;

/// The twin of `Copy` in `copy.cu`.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Arguments {
    ends: [u64; 2],
    rows: [u64; 2],
    unit: u64,
    units: u64,
    rank: u64,
    axes: [[u64; 3]; AXES],
}

/// An axis outside those of a copy, whose positions on one side are listed.
pub(crate) struct Listed {
    pub(crate) axis: Step,
    /// For the side that is read and the one that is written: the address of the list, or 0.
    pub(crate) lists: [u64; 2],
}

impl Stream {
    /// # Safety
    /// What `copy` reaches from the two `bases` must be memory of this GPU or pinned, and must stay so and be
    /// left alone until the copy is done.
    pub(crate) unsafe fn copy(self, bases: [u64; 2], copy: &StridedCopy) -> Result<()> {
        let (from, to, run) = (bases[0] + copy.from, bases[1] + copy.to, copy.run());
        let is_pitch = |pitch: u64| (run..=i32::MAX as u64).contains(&pitch);
        match *copy.steps() {
            _ if run == 0 => Ok(()),
            // SAFETY: the caller vouches for both sides.
            [] => Ok(unsafe { call!(self.gpu, cuMemcpyAsync(to, from, run as usize, self.raw())) }?),
            // Within a device, the driver may refuse a pitch that it did not choose.
            [rows]
                if run >= SHORTEST_ROW
                    && is_pitch(rows.from)
                    && is_pitch(rows.to)
                    && self.pinned_at(from)?.or(self.pinned_at(to)?).is_some() =>
            {
                let pitched = pitched([from, to], run, rows);
                // SAFETY: as above.
                Ok(unsafe { call!(self.gpu, cuMemcpy2DAsync_v2(&pitched, self.raw())) }?)
            }
            // SAFETY: as above.
            _ => unsafe { self.copy_by_kernel(bases, copy, None) },
        }
    }

    /// # Safety
    /// As for [`copy`](Self::copy), at each position along `listed`, and for its lists.
    pub(crate) unsafe fn copy_by_kernel(
        self,
        bases: [u64; 2],
        copy: &StridedCopy,
        listed: Option<Listed>,
    ) -> Result<()> {
        let reached = |address| Ok::<_, weightplane_base::Error>(self.pinned_at(address)?.unwrap_or(address));
        let ends = [reached(bases[0] + copy.from)?, reached(bases[1] + copy.to)?];
        let [from_rows, to_rows] = listed.as_ref().map_or([0; 2], |listed| listed.lists);
        let rows = [from_rows, to_rows].map(|list| if list == 0 { Ok(0) } else { reached(list) });
        let mut steps: Vec<_> =
            listed.iter().map(|listed| &listed.axis).chain(copy.steps()).copied().collect();
        let offsets =
            steps.iter().fold(ends[0] | ends[1] | copy.run(), |all, step| all | step.from | step.to);
        let unit = 1 << (offsets | 16).trailing_zeros();
        steps.push(Step { count: copy.run() / unit, from: unit, to: unit });

        let mut axes = [[0; 3]; AXES];
        let used = axes.get_mut(..steps.len()).ok_or(CudaError::TooManyAxes { limit: AXES - 1 })?;
        used.iter_mut().zip(&steps).for_each(|(axis, step)| *axis = [step.count, step.from, step.to]);
        let (units, [from_rows, to_rows]) = (steps.iter().map(|step| step.count).product::<u64>(), rows);
        let arguments =
            Arguments { ends, rows: [from_rows?, to_rows?], unit, units, rank: steps.len() as u64, axes };
        let blocks = units.div_ceil(THREADS.into()).clamp(1, MOST_BLOCKS) as u32;
        // SAFETY: the kernel reaches what the copy does, in units that divide every address.
        unsafe { self.launch(c"copy_strided", ([blocks, 1], THREADS), arguments) }
    }
}

fn pitched([from, to]: [u64; 2], run: u64, rows: Step) -> sys::CUDA_MEMCPY2D {
    sys::CUDA_MEMCPY2D {
        srcXInBytes: 0,
        srcY: 0,
        srcMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_UNIFIED,
        srcHost: null(),
        srcDevice: from,
        srcArray: null_mut(),
        srcPitch: rows.from as usize,
        dstXInBytes: 0,
        dstY: 0,
        dstMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_UNIFIED,
        dstHost: null_mut(),
        dstDevice: to,
        dstArray: null_mut(),
        dstPitch: rows.to as usize,
        WidthInBytes: run as usize,
        Height: rows.count as usize,
    }
}
