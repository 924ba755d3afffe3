//! Copies between host memory and a buffer that may be anywhere. Memory that is not pinned goes through
//! the ring.
//!
//! As with [`StridedCopy::apply`], reaching outside either side is a panic.

use std::borrow::Cow;
use std::ops::Range;

use weightplane_base::Result;
use weightplane_tensor::{Buffer, Device, Pages, Step, StridedCopy, Tensor};

use crate::copy::Listed;
use crate::memory::STAGING_BYTES;
use crate::{HostMemory, Stream, allocate};

fn check_bounds(copy: &StridedCopy, from: usize, to: usize) {
    assert!(copy.read_range().end <= from as u64 && copy.write_range().end <= to as u64);
}

/// For each window of the packed bytes of `copy`: the copies into the window, and those out of it.
fn windows(copy: &StridedCopy) -> impl Iterator<Item = [Vec<StridedCopy>; 2]> {
    let sides = [copy.packed(), copy.clone().reversed().packed()];
    (0..sides[0].write_range().end).step_by(STAGING_BYTES as usize).map(move |start| {
        let [into, out_of] = sides.clone().map(|side| {
            let mut parts = Vec::new();
            side.clip(&(start..start + STAGING_BYTES), &mut |part| parts.push(part));
            parts
        });
        [into, out_of.into_iter().map(StridedCopy::reversed).collect()]
    })
}

/// Runs `copy` from `buffer` to `out`.
#[inline]
pub fn read(buffer: &Buffer, copy: &StridedCopy, out: &mut [u8]) -> Result<()> {
    match Stream::of(buffer.device())? {
        Some(stream) => download(stream, buffer, copy, out),
        None => buffer.host().map(|bytes| copy.apply(bytes, out)),
    }
}

fn download(stream: Stream, buffer: &Buffer, copy: &StridedCopy, out: &mut [u8]) -> Result<()> {
    check_bounds(copy, buffer.len(), out.len());
    if copy.run() > 0 && stream.is_pinned(out, copy.write_range())? {
        // SAFETY: the copy is in bounds, and is done before either borrow ends.
        return stream
            .run(|| unsafe { stream.copy([buffer.as_ptr() as u64, out.as_mut_ptr() as u64], copy) });
    }
    let mut staging = HostMemory::staging(STAGING_BYTES, buffer.device())?;
    windows(copy).try_for_each(|[into, out_of]| {
        let bases = [buffer.as_ptr() as u64, staging.as_mut_ptr() as u64];
        // SAFETY: as above, with a window that fits the pinned buffer.
        stream.run(|| into.iter().try_for_each(|part| unsafe { stream.copy(bases, part) }))?;
        out_of.iter().for_each(|part| part.apply(&staging, out));
        Ok(())
    })
}

/// Runs `copy` from `bytes` to `buffer`, which other threads may be writing elsewhere.
///
/// # Safety
/// Nothing else may use the bytes that it writes, and they must not be among `bytes`.
#[inline]
pub unsafe fn write(bytes: &[u8], copy: &StridedCopy, buffer: &Buffer) -> Result<()> {
    // SAFETY: the caller vouches for the target, and the copy is done before either borrow ends.
    unsafe {
        match Stream::of(buffer.device())? {
            Some(stream) => stream.run(|| queue_write(stream, bytes, copy, buffer)),
            None => {
                copy.apply_shared(bytes, buffer.as_ptr(), buffer.len());
                Ok(())
            }
        }
    }
}

/// As [`write()`], on any `stream` of the buffer's GPU. It waits only if `bytes` are not pinned.
///
/// # Safety
/// As for [`write()`], and both sides must last and be left alone until the stream has done the copy.
pub unsafe fn queue_write(stream: Stream, bytes: &[u8], copy: &StridedCopy, buffer: &Buffer) -> Result<()> {
    check_bounds(copy, bytes.len(), buffer.len());
    if copy.run() > 0 && stream.is_pinned(bytes, copy.read_range())? {
        // SAFETY: the copy is in bounds, and the caller vouches for the rest.
        return unsafe { stream.copy([bytes.as_ptr() as u64, buffer.as_ptr() as u64], copy) };
    }
    let mut staging = HostMemory::staging(STAGING_BYTES, buffer.device())?;
    windows(copy).try_for_each(|[into, out_of]| {
        into.iter().for_each(|part| part.apply(bytes, &mut staging));
        let bases = [staging.as_ptr() as u64, buffer.as_ptr() as u64];
        // SAFETY: as above, with a window that fits the pinned buffer and is sent before that is reused.
        stream.run(|| out_of.iter().try_for_each(|part| unsafe { stream.copy(bases, part) }))
    })
}

/// Sets `range` of `tensor`'s memory to `byte`.
pub fn fill(tensor: &mut Tensor, range: Range<usize>, byte: u8) -> Result<()> {
    let Some(stream) = Stream::of(tensor.device())?.filter(|_| !range.is_empty()) else {
        return if range.is_empty() {
            Ok(())
        } else {
            tensor.bytes_mut().map(|bytes| bytes[range].fill(byte))
        };
    };
    assert!(range.end <= tensor.buffer().len());
    // SAFETY: the range is in bounds, and is set before the borrow ends.
    stream.run(|| unsafe { stream.set(tensor.buffer().addresses().start + range.start, range.len(), byte) })
}

/// Packs the rows `picks` of `buffer` in `out`. `row` packs row 0, and rows are `pitch` bytes apart.
pub fn read_rows(
    buffer: &Buffer,
    (row, pitch): (&StridedCopy, u64),
    picks: &[u64],
    out: &mut [u8],
) -> Result<()> {
    let width = row.write_range().end as usize;
    if width == 0 {
        return Ok(());
    }
    let Some(stream) = Stream::of(buffer.device())? else {
        let (bytes, mut row, mut out) = (buffer.host()?, row.clone(), out);
        let is_packed = row.is_contiguous();
        for run in picks.chunk_by(|a, b| is_packed && pitch == width as u64 && a + 1 == *b) {
            let rows;
            (rows, out) = out.split_at_mut(run.len() * width);
            row.from = run[0] * pitch;
            if is_packed {
                rows.copy_from_slice(&bytes[row.from as usize..][..rows.len()])
            } else {
                row.apply(bytes, rows)
            }
        }
        return Ok(());
    };
    let mut rows = StagedRows::new(stream, buffer, (row, pitch), picks)?;
    picks.chunks(rows.capacity).zip(out.chunks_mut(rows.capacity * width)).try_for_each(|(picks, out)| {
        // SAFETY: it only reads the buffer.
        unsafe { rows.copy(picks, false) }?;
        out.copy_from_slice(&rows.staging[..out.len()]);
        Ok(())
    })
}

/// Writes the packed `rows` to the different rows `places` of a row-major `tensor`.
pub fn write_rows(rows: &[u8], places: &[u64], tensor: &mut Tensor) -> Result<()> {
    let Some(width) = rows.len().checked_div(places.len()).filter(|&width| width > 0) else { return Ok(()) };
    let Some(stream) = Stream::of(tensor.device())? else {
        let memory = tensor.bytes_mut()?;
        for (&place, row) in places.iter().zip(rows.chunks(width)) {
            memory[place as usize * width..][..width].copy_from_slice(row);
        }
        return Ok(());
    };
    let row = StridedCopy::contiguous(0, 0, width as u64);
    let mut staged = StagedRows::new(stream, tensor.buffer(), (&row, width as u64), places)?;
    places.chunks(staged.capacity).zip(rows.chunks(staged.capacity * width)).try_for_each(|(places, rows)| {
        staged.staging[..rows.len()].copy_from_slice(rows);
        // SAFETY: the tensor is borrowed mutably.
        unsafe { staged.copy(places, true) }
    })
}

/// A pinned buffer that has packed rows, and after them their numbers.
struct StagedRows<'a> {
    stream: Stream,
    buffer: &'a Buffer,
    row: &'a StridedCopy,
    pitch: u64,
    staging: HostMemory,
    capacity: usize,
}

impl<'a> StagedRows<'a> {
    fn new(
        stream: Stream,
        buffer: &'a Buffer,
        (row, pitch): (&'a StridedCopy, u64),
        all: &[u64],
    ) -> Result<Self> {
        let reach = |last: &u64| last.saturating_mul(pitch).saturating_add(row.read_range().end);
        assert!(all.iter().max().is_none_or(|last| reach(last) <= buffer.len() as u64));
        let each = row.write_range().end + 8;
        let staging = HostMemory::staging((each + 8).max(STAGING_BYTES), buffer.device())?;
        Ok(Self { stream, buffer, row, pitch, capacity: (staging.len() - 8) / each as usize, staging })
    }

    /// # Safety
    /// If it `writes` to the buffer, nothing else may use those rows. `numbers` are among those given to `new`.
    unsafe fn copy(&mut self, numbers: &[u64], writes: bool) -> Result<()> {
        let (width, count) = (self.row.write_range().end, numbers.len() as u64);
        let list = (count * width).next_multiple_of(8);
        self.staging[list as usize..][..size_of_val(numbers)].copy_from_slice(bytemuck::cast_slice(numbers));
        let (own, staged) = (self.buffer.as_ptr() as u64, self.staging.as_mut_ptr() as u64);
        let (bases, row, axis, lists) = match writes {
            true => ([staged, own], self.row.clone().reversed(), (width, self.pitch), [0, staged + list]),
            false => ([own, staged], self.row.clone(), (self.pitch, width), [staged + list, 0]),
        };
        let listed = Listed { axis: Step { count, from: axis.0, to: axis.1 }, lists };
        // SAFETY: `new` checked the rows' bounds, the rest fits the pinned buffer, and the copy is waited for.
        self.stream.run(|| unsafe { self.stream.copy_by_kernel(bases, &row, Some(listed)) })
    }
}

/// The bytes of `tensor` in row-major order. They are copied unless they lie so on the host.
pub fn packed_bytes(tensor: &Tensor) -> Result<Cow<'_, [u8]>> {
    if tensor.is_plain() {
        return Ok(tensor.bytes()?.into());
    }
    let packing = tensor.packing();
    let mut bytes = vec![0; packing.write_range().end as usize];
    read(tensor.buffer(), &packing, &mut bytes)?;
    Ok(bytes.into())
}

/// A row-major copy of `tensor` on the host.
pub fn to_host(tensor: &Tensor) -> Result<Tensor> {
    let packing = tensor.packing();
    let mut copy: Buffer = match packing.write_range().end {
        len @ ..0x10_0000 => vec![0; len as usize].into(),
        len => Pages::zeroed(len)?.into(),
    };
    read(tensor.buffer(), &packing, copy.host_mut()?)?;
    Tensor::new(tensor.dtype(), tensor.shape(), copy)
}

/// Undoes [`to_host`].
pub fn write_back(packed: &Tensor, tensor: &mut Tensor) -> Result<()> {
    // SAFETY: the tensor is borrowed mutably, so it is apart from the other.
    unsafe { write(packed.bytes()?, &tensor.packing().reversed(), tensor.buffer()) }
}

/// A row-major copy of `tensor` on `device`.
pub fn to_device(tensor: &Tensor, device: Device) -> Result<Tensor> {
    let bytes = packed_bytes(tensor)?;
    let copy = Tensor::new(tensor.dtype(), tensor.shape(), allocate(bytes.len() as u64, device)?)?;
    // SAFETY: the memory is new.
    unsafe { write(&bytes, &copy.packing(), copy.buffer()) }?;
    Ok(copy)
}
