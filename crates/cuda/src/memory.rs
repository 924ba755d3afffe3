//! Device memory, and pinned host memory.

use std::ops::{Deref, DerefMut, Range};
use std::sync::{Arc, Mutex, PoisonError};

use cudarc::driver::sys::{self, CUpointer_attribute};
use weightplane_base::Result;
use weightplane_tensor::{Buffer, Device, Pages};

use crate::Stream;
use crate::driver::{Gpu, call};

/// The size of the buffers of the ring, which is that of the executor's jobs.
pub(crate) const STAGING_BYTES: u64 = 4 << 20;
const MOST_IDLE: usize = 32;

/// Buffers that no thread is using. Pinning one takes longer than filling it.
static RING: Mutex<Vec<Pinned>> = Mutex::new(Vec::new());

/// `len` bytes on `device`, with arbitrary contents.
pub fn allocate(len: u64, device: Device) -> Result<Buffer> {
    let Some(stream) = Stream::of(device)? else { return Ok(Pages::zeroed(len)?.into()) };
    let (gpu, mut address) = (stream.gpu, 0);
    // SAFETY: the call writes one address, and the allocation that it makes is the buffer's alone.
    unsafe {
        call!(gpu, cuMemAlloc_v2(&mut address, len.max(1) as usize))?;
        Ok(Buffer::from_raw(address as *mut u8, len as usize, device, Arc::new(Allocation { gpu, address })))
    }
}

struct Allocation {
    gpu: &'static Gpu,
    address: u64,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: no buffer is left, and after the wait no stream of anyone's has work on the memory.
        let _ = unsafe {
            call!(self.gpu, cuCtxSynchronize()).and_then(|()| call!(self.gpu, cuMemFree_v2(self.address)))
        };
    }
}

struct Pinned {
    gpu: &'static Gpu,
    pages: Pages,
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: these pages were registered, and are unmapped only after this.
        let _ = unsafe { call!(self.gpu, cuMemHostUnregister(self.pages.as_mut_ptr().cast())) };
    }
}

/// Host memory for data on its way to or from a device. For a GPU it is pinned.
pub struct HostMemory(Held);

enum Held {
    Plain(Pages),
    /// `None` only once this is being dropped.
    Pinned(Option<Pinned>),
}

impl HostMemory {
    /// `len` bytes of zeros.
    pub fn zeroed(len: u64, device: Device) -> Result<Self> {
        let Some(Stream { gpu, .. }) = Stream::of(device)?.filter(|_| len > 0) else {
            return Ok(Self(Held::Plain(Pages::zeroed(len)?)));
        };
        // Our own pages, since direct I/O takes those.
        let mut pages = Pages::zeroed(len)?;
        pages.keep_from_children()?;
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        // SAFETY: the pages are mapped until `Pinned` has unregistered them.
        unsafe { call!(gpu, cuMemHostRegister_v2(pages.as_mut_ptr().cast(), pages.len(), flags)) }?;
        Ok(Self(Held::Pinned(Some(Pinned { gpu, pages }))))
    }

    /// At least `len` bytes with arbitrary contents. For a GPU they come from a ring, and go back to it.
    pub fn staging(len: u64, device: Device) -> Result<Self> {
        if device == Device::Cpu || len > STAGING_BYTES {
            return Self::zeroed(len, device);
        }
        let idle = RING.lock().unwrap_or_else(PoisonError::into_inner).pop();
        idle.map_or_else(|| Self::zeroed(STAGING_BYTES, device), |idle| Ok(Self(Held::Pinned(Some(idle)))))
    }

    /// Whether a GPU can copy to and from it directly.
    pub fn is_pinned(&self) -> bool {
        matches!(self.0, Held::Pinned(_))
    }
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        if let Held::Pinned(pinned) = &mut self.0 {
            let mut ring = RING.lock().unwrap_or_else(PoisonError::into_inner);
            let is_wanted = ring.len() < MOST_IDLE;
            ring.extend(pinned.take_if(|pinned| is_wanted && pinned.pages.len() as u64 == STAGING_BYTES));
        }
    }
}

impl Deref for HostMemory {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &self.0 {
            Held::Plain(pages) | Held::Pinned(Some(Pinned { pages, .. })) => pages,
            Held::Pinned(None) => &[],
        }
    }
}

impl DerefMut for HostMemory {
    fn deref_mut(&mut self) -> &mut [u8] {
        match &mut self.0 {
            Held::Plain(pages) | Held::Pinned(Some(Pinned { pages, .. })) => pages,
            Held::Pinned(None) => &mut [],
        }
    }
}

impl Stream {
    /// If `address` is in pinned host memory, ours or torch's, where kernels find it.
    pub(crate) fn pinned_at(self, address: u64) -> Result<Option<u64>> {
        let mut asked = [
            CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_POINTER,
        ];
        let (mut kind, mut mapped) = (0u32, 0u64);
        let mut answers = [(&raw mut kind).cast(), (&raw mut mapped).cast()];
        // SAFETY: the answers have the attributes' types. For plain memory they are zeros.
        unsafe {
            call!(self.gpu, cuPointerGetAttributes(2, asked.as_mut_ptr(), answers.as_mut_ptr(), address))
        }?;
        Ok((kind == sys::CUmemorytype::CU_MEMORYTYPE_HOST as u32 && mapped != 0).then_some(mapped))
    }

    /// Whether `range` of `memory`, which is not empty, is pinned.
    pub(crate) fn is_pinned(self, memory: &[u8], range: Range<u64>) -> Result<bool> {
        let start = memory.as_ptr() as u64;
        Ok(self.pinned_at(start + range.start)?.is_some() && self.pinned_at(start + range.end - 1)?.is_some())
    }
}
