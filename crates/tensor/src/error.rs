use weightplane_base::{ErrorKind, Fault};

use crate::{Device, Dtype, ReduceOp, Shape};

/// A tensor or buffer that cannot be made or used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says what its variant and fields mean")]
pub enum TensorError {
    #[error("{dtype} {shape:?} does not fit a buffer of {bytes} bytes")]
    BufferSize { dtype: Dtype, shape: Shape, bytes: usize },
    #[error("the tensor is on {device}, but must be in host memory here; move it to the CPU")]
    NotOnHost { device: Device },
    #[error("cannot allocate {bytes} bytes of memory: {cause}")]
    Allocation { bytes: u64, cause: std::io::Error },
    #[error("there is no operation {name:?}; use sum, mean, product, min, max, and, or, or xor")]
    UnknownOp { name: String },
    #[error("the operation \"{op}\" is not defined for {dtype}")]
    UndefinedOp { dtype: Dtype, op: ReduceOp },
}

impl Fault for TensorError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::BufferSize { .. } => ErrorKind::Mismatch,
            Self::NotOnHost { .. } => ErrorKind::Unsupported,
            Self::Allocation { .. } => ErrorKind::Io,
            Self::UnknownOp { .. } | Self::UndefinedOp { .. } => ErrorKind::Usage,
        }
    }
}
