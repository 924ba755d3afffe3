use std::any::Any;
use std::fmt;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use weightplane_base::Result;

use crate::{Pages, TensorError};

/// Where a buffer's memory is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Device {
    /// Host memory.
    #[default]
    Cpu,
    /// A CUDA device.
    Cuda {
        /// The device's ordinal.
        index: u32,
        /// The stream that orders work on the buffer.
        stream: StreamId,
    },
}

impl Device {
    /// The GPU with that ordinal, and its default stream.
    pub fn cuda(index: u32) -> Self {
        Self::Cuda { index, stream: StreamId::default() }
    }

    /// The ordinal, if this is a GPU.
    pub fn gpu(self) -> Option<u32> {
        if let Self::Cuda { index, .. } = self { Some(index) } else { None }
    }
}

/// A CUDA stream. The default is CUDA's legacy default stream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StreamId(usize);

impl StreamId {
    /// # Safety
    /// `handle` must be a `CUstream` in the primary context of the GPU that it is used with, and must
    /// outlive all use of this.
    pub unsafe fn new(handle: usize) -> Self {
        Self(handle)
    }

    /// The `CUstream`.
    pub fn handle(self) -> usize {
        self.0
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda { index, .. } => write!(f, "cuda:{index}"),
        }
    }
}

/// Bytes on some device, and the owner that keeps them alive.
pub struct Buffer {
    start: NonNull<u8>,
    len: usize,
    device: Device,
    _owner: Arc<dyn Any + Send + Sync>,
}

// SAFETY: the owner is `Send + Sync`, and the bytes are reached as those of a `Box<[u8]>` are.
unsafe impl Send for Buffer {}
// SAFETY: as above.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// Wraps memory that something else allocated.
    ///
    /// # Safety
    /// `start` must be valid for `len` bytes on `device` while `owner` lives. While a call borrows
    /// this buffer, nothing else may write those bytes, nor read them if the borrow is mutable. On a
    /// GPU, work on the device's stream may, and the memory must last until that stream is done with it.
    pub unsafe fn from_raw(
        start: *mut u8,
        len: usize,
        device: Device,
        owner: Arc<dyn Any + Send + Sync>,
    ) -> Self {
        Self { start: NonNull::new(start).unwrap_or(NonNull::dangling()), len, device, _owner: owner }
    }

    /// The same bytes, for work on `device`.
    ///
    /// # Safety
    /// `device` must differ from this buffer's at most in its stream, and the two buffers together must
    /// keep the rule of [`from_raw`](Self::from_raw).
    pub unsafe fn alias_on(&self, device: Device) -> Self {
        Self { device, _owner: self._owner.clone(), ..*self }
    }

    /// Turns `ranges` into buffers. The memory is freed when the last of them is dropped.
    ///
    /// # Panics
    /// If the ranges are not ascending, apart and in bounds.
    pub fn share(self, ranges: impl Iterator<Item = Range<usize>>) -> impl Iterator<Item = Self> {
        let mut taken = 0;
        ranges.map(move |range| {
            assert!([taken, range.start, range.end, self.len].is_sorted());
            taken = range.end;
            let start = self.as_ptr().wrapping_add(range.start);
            // SAFETY: the range is in bounds and given out once, and the owner keeps it alive.
            unsafe { Self::from_raw(start, range.len(), self.device, self._owner.clone()) }
        })
    }

    /// The number of bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The device that holds the bytes.
    pub fn device(&self) -> Device {
        self.device
    }

    /// The first byte, on [`device`](Self::device).
    pub fn as_ptr(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    /// The addresses that the buffer spans.
    pub fn addresses(&self) -> Range<usize> {
        self.start.addr().get()..self.start.addr().get() + self.len
    }

    /// The bytes, if they are in host memory.
    pub fn host(&self) -> Result<&[u8]> {
        self.check_host()?;
        // SAFETY: every constructor guarantees `len` valid bytes that nothing writes during a borrow.
        Ok(unsafe { std::slice::from_raw_parts(self.as_ptr(), self.len) })
    }

    /// The bytes for writing, if they are in host memory.
    pub fn host_mut(&mut self) -> Result<&mut [u8]> {
        self.check_host()?;
        // SAFETY: every constructor guarantees `len` valid bytes that a mutable borrow has to itself.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.as_ptr(), self.len) })
    }

    fn check_host(&self) -> Result<()> {
        match self.device {
            Device::Cpu => Ok(()),
            device => Err(TensorError::NotOnHost { device }.into()),
        }
    }
}

impl From<Vec<u8>> for Buffer {
    fn from(mut bytes: Vec<u8>) -> Self {
        // SAFETY: moving a vector leaves its bytes in place, and nothing else can reach it afterwards.
        unsafe { Self::from_raw(bytes.as_mut_ptr(), bytes.len(), Device::Cpu, Arc::new(bytes)) }
    }
}

impl From<Pages> for Buffer {
    fn from(mut pages: Pages) -> Self {
        // SAFETY: moving a map leaves its bytes in place, and nothing else can reach it afterwards.
        unsafe { Self::from_raw(pages.as_mut_ptr(), pages.len(), Device::Cpu, Arc::new(pages)) }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes on {}", self.len, self.device)
    }
}
