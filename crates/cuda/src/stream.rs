//! Streams, and the events that order them.

use std::ffi::CStr;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUevent_flags, CUevent_record_flags, CUevent_wait_flags};
use weightplane_base::Result;
use weightplane_tensor::{Buffer, Device, StreamId, Tensor};

use crate::CudaError;
use crate::driver::{Gpu, call};

/// A stream that something else owns.
#[derive(Clone, Copy)]
pub struct Stream {
    pub(crate) gpu: &'static Gpu,
    handle: usize,
}

impl Stream {
    /// `None` for the host.
    #[inline]
    pub fn of(device: Device) -> Result<Option<Self>> {
        let Device::Cuda { index, stream } = device else { return Ok(None) };
        Ok(Some(Self { gpu: Gpu::get(index)?, handle: stream.handle() }))
    }

    /// The device of buffers whose work goes on this stream.
    pub fn device(self) -> Device {
        // SAFETY: the handle came from a device, or from a `SideStream` that outlives its users.
        Device::Cuda { index: self.gpu.index, stream: unsafe { StreamId::new(self.handle) } }
    }

    pub(crate) fn raw(self) -> sys::CUstream {
        self.handle as _
    }

    /// Whether work is being recorded in a graph, and not run.
    pub fn is_capturing(self) -> Result<bool> {
        let mut status = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        // SAFETY: the stream is live, and the call writes one status.
        unsafe { call!(self.gpu, cuStreamIsCapturing(self.raw(), &mut status)) }?;
        Ok(status != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
    }

    /// Fails if work is being recorded in a graph.
    pub fn refuse_capture(self) -> Result<()> {
        if self.is_capturing()? { Err(CudaError::Capturing.into()) } else { Ok(()) }
    }

    /// Calls `queue`, and waits for what it has queued even if it fails. So that may use borrowed memory.
    pub fn run<T>(self, queue: impl FnOnce() -> Result<T>) -> Result<T> {
        self.refuse_capture()?;
        // An event, as other threads go on queueing and the stream itself may never be idle.
        let (end, queued) = (Event::new(self)?, queue());
        let waited = self.record(&end).and_then(|()| end.wait());
        queued.and_then(|result| waited.map(|()| result))
    }

    /// Makes `event` stand for all that is queued so far. In a graph, every replay does so anew.
    pub fn record(self, event: &Event) -> Result<()> {
        let flags = match self.is_capturing()? {
            true => CUevent_record_flags::CU_EVENT_RECORD_EXTERNAL,
            false => CUevent_record_flags::CU_EVENT_RECORD_DEFAULT,
        };
        // SAFETY: both handles are live.
        Ok(unsafe { call!(self.gpu, cuEventRecordWithFlags(event.handle as _, self.raw(), flags as u32)) }?)
    }

    /// Holds later work back until what `event` stands for now is done. In a graph, until what it stands
    /// for at each replay is.
    pub fn follow(self, event: &Event) -> Result<()> {
        let flags = match self.is_capturing()? {
            true => CUevent_wait_flags::CU_EVENT_WAIT_EXTERNAL,
            false => CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT,
        };
        // SAFETY: both handles are live.
        Ok(unsafe { call!(self.gpu, cuStreamWaitEvent(self.raw(), event.handle as _, flags as u32)) }?)
    }

    /// Holds later work back until `other` has done what it has queued so far.
    pub fn follow_stream(self, other: Self) -> Result<()> {
        let event = Event::new(other)?;
        other.record(&event).and_then(|()| self.follow(&event))
    }

    /// Queues setting `len` bytes at `address`.
    ///
    /// # Safety
    /// They must be memory of this GPU that stays allocated, and otherwise unused, until that is done.
    pub unsafe fn set(self, address: usize, len: usize, byte: u8) -> Result<()> {
        // SAFETY: the caller vouches for the memory.
        Ok(unsafe { call!(self.gpu, cuMemsetD8Async(address as u64, byte, len, self.raw())) }?)
    }

    /// # Safety
    /// `arguments` must be the twin of the kernel's struct, and what it points to must last until the
    /// kernel has run.
    pub(crate) unsafe fn launch<T: bytemuck::Pod>(
        self,
        name: &CStr,
        ([columns, rows], threads): ([u32; 2], u32),
        mut arguments: T,
    ) -> Result<()> {
        let (kernel, mut list) = (self.gpu.kernel(name)?, [(&raw mut arguments).cast()]);
        let (stream, list) = (self.raw(), list.as_mut_ptr());
        // SAFETY: the driver copies the arguments, and the caller vouches for the rest.
        Ok(unsafe {
            call!(
                self.gpu,
                cuLaunchKernel(kernel, columns, rows, 1, threads, 1, 1, 0, stream, list, null_mut())
            )
        }?)
    }
}

/// A stream of our own, which does not wait for the default one.
pub struct SideStream(Stream);

impl SideStream {
    /// On the GPU of `beside`.
    pub fn new(beside: Stream) -> Result<Self> {
        let (mut handle, flags) = (null_mut(), sys::CUstream_flags::CU_STREAM_NON_BLOCKING);
        // SAFETY: the call writes one handle.
        unsafe { call!(beside.gpu, cuStreamCreate(&mut handle, flags as u32)) }?;
        Ok(Self(Stream { handle: handle as usize, ..beside }))
    }

    /// The stream, which must not be used once this is dropped.
    pub fn stream(&self) -> Stream {
        self.0
    }
}

impl Drop for SideStream {
    fn drop(&mut self) {
        // SAFETY: this owns the stream. The driver lets queued work finish.
        let _ = unsafe { call!(self.0.gpu, cuStreamDestroy_v2(self.0.raw())) };
    }
}

/// `tensor`, for another thread to use later. On a GPU it gets a stream of its own, which follows what its
/// caller has queued so far. What the caller queues next may itself be waiting for that thread.
pub fn set_aside(tensor: Tensor) -> Result<Tensor> {
    let Some(stream) = Stream::of(tensor.device())? else { return Ok(tensor) };
    let side = SideStream::new(stream)?;
    stream.refuse_capture().and_then(|()| side.stream().follow_stream(stream))?;
    let (device, owner) = (side.stream().device(), Arc::new((tensor, side)));
    let (tensor, memory) = (&owner.0, owner.0.buffer());
    // SAFETY: the owner keeps the memory and the stream, and nothing else can reach its tensor.
    let buffer = unsafe { Buffer::from_raw(memory.as_ptr(), memory.len(), device, owner.clone()) };
    Tensor::strided(tensor.dtype(), tensor.shape(), tensor.strides(), buffer)
}

/// A point in some stream's work. Until it is first recorded it counts as done.
pub struct Event {
    gpu: &'static Gpu,
    handle: usize,
}

impl Event {
    /// For streams on the GPU of `stream`.
    pub fn new(stream: Stream) -> Result<Self> {
        // A thread that waits should sleep, as the others need the cores to read.
        let flags =
            CUevent_flags::CU_EVENT_BLOCKING_SYNC as u32 | CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        let mut handle = null_mut();
        // SAFETY: the call writes one handle.
        unsafe { call!(stream.gpu, cuEventCreate(&mut handle, flags)) }?;
        Ok(Self { gpu: stream.gpu, handle: handle as usize })
    }

    /// Blocks until it is done.
    pub fn wait(&self) -> Result<()> {
        // SAFETY: the event is live.
        Ok(unsafe { call!(self.gpu, cuEventSynchronize(self.handle as _)) }?)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: this owns the event. The driver keeps it for work that still refers to it.
        let _ = unsafe { call!(self.gpu, cuEventDestroy_v2(self.handle as _)) };
    }
}
