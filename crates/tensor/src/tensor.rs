use weightplane_base::Result;

use crate::{Buffer, Device, Dtype, Shape, Step, StridedCopy, TensorError, packed_strides};

/// A tensor in memory.
#[derive(Debug)]
pub struct Tensor {
    dtype: Dtype,
    shape: Shape,
    strides: Option<Shape>,
    buffer: Buffer,
}

impl Tensor {
    /// A row-major tensor of little-endian elements, which must fill `buffer` exactly.
    pub fn new(dtype: Dtype, shape: &[u64], buffer: impl Into<Buffer>) -> Result<Self> {
        Self::strided(dtype, shape, None, buffer.into())
    }

    /// A tensor with `strides` in elements, or a row-major one. `buffer` must be exactly as long as
    /// [`span`](Self::span) says.
    pub fn strided(dtype: Dtype, shape: &[u64], strides: Option<&[u64]>, buffer: Buffer) -> Result<Self> {
        let bytes = buffer.len();
        if Self::span(dtype, shape, strides) != Some(bytes as u64) {
            return Err(TensorError::BufferSize { dtype, shape: shape.into(), bytes }.into());
        }
        let is_packed = |strides| packing(dtype, shape, strides).is_some_and(|copy| copy.is_contiguous());
        let strides = strides.filter(|strides| !is_packed(strides)).map(Shape::from_slice);
        Ok(Self { dtype, shape: shape.into(), strides, buffer })
    }

    /// The bytes from such a tensor's first element to the end of its last. `None` if a size
    /// overflows or the elements do not fall on whole bytes.
    pub fn span(dtype: Dtype, shape: &[u64], strides: Option<&[u64]>) -> Option<u64> {
        let packed = dtype.byte_len(shape)?;
        strides.map_or(Some(packed), |strides| {
            Some(packing(dtype, shape, strides)?.read_range().end).filter(|&end| end < u64::MAX)
        })
    }

    /// The type of the elements.
    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// The extent of each axis.
    pub fn shape(&self) -> &[u64] {
        &self.shape
    }

    /// The strides in elements, unless the tensor is row-major.
    pub fn strides(&self) -> Option<&[u64]> {
        self.strides.as_deref()
    }

    /// Where the memory is.
    pub fn device(&self) -> Device {
        self.buffer.device()
    }

    /// Whether it is row-major and on the host, so that its [`bytes`](Self::bytes) are just its elements.
    pub fn is_plain(&self) -> bool {
        self.strides.is_none() && self.device() == Device::Cpu
    }

    /// The copy that packs the elements in row-major order.
    pub fn packing(&self) -> StridedCopy {
        let strided = self.strides().and_then(|strides| packing(self.dtype, &self.shape, strides));
        strided.unwrap_or_else(|| StridedCopy::contiguous(0, 0, self.buffer.len() as u64))
    }

    /// A strided tensor's axes of more than one element, as (stride, extent), smallest stride first.
    pub fn sorted_axes(&self) -> Vec<(u64, u64)> {
        let strides = self.strides().unwrap_or_default().iter().copied();
        let mut axes: Vec<_> = strides.zip(self.shape.iter().copied()).filter(|axis| axis.1 > 1).collect();
        axes.sort_unstable();
        axes
    }

    /// Whether two elements may share memory, as after `expand`.
    pub fn overlaps_itself(&self) -> bool {
        let next_reach =
            |reach, &(stride, extent): &(u64, u64)| (stride >= reach).then(|| reach + stride * (extent - 1));
        self.sorted_axes().iter().try_fold(1, next_reach).is_none()
    }

    /// The memory.
    pub fn buffer(&self) -> &Buffer {
        &self.buffer
    }

    /// The memory's bytes, if it is on the host.
    pub fn bytes(&self) -> Result<&[u8]> {
        self.buffer.host()
    }

    /// The memory's bytes for writing, if it is on the host.
    pub fn bytes_mut(&mut self) -> Result<&mut [u8]> {
        self.buffer.host_mut()
    }
}

fn packing(dtype: Dtype, shape: &[u64], strides: &[u64]) -> Option<StridedCopy> {
    if strides.len() != shape.len() {
        return None;
    }
    let packed = packed_strides(shape);
    let axes: smallvec::SmallVec<[Step; 4]> = (0..shape.len())
        .map(|axis| Step { count: shape[axis], from: strides[axis], to: packed[axis] })
        .collect();
    StridedCopy::of_elements(dtype.bits(), 0, 0, &axes)
}
