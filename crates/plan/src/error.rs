use weightplane_base::{Error, ErrorKind, Fault, abridged};
use weightplane_tensor::{CoverFault, Dtype, Shape};

use crate::Mismatch;

/// A plan that cannot be made or run.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says what its variant and fields mean")]
pub enum PlanError {
    #[error("{model} has two tensors named {tensor:?}")]
    DuplicateTensor { model: String, tensor: String },
    #[error(
        "tensor {tensor:?} cannot exist: {dtype} {shape:?} is too large, or is not a whole number of bytes"
    )]
    ImpossibleSize { tensor: String, dtype: Dtype, shape: Shape },
    #[error("tensor {tensor:?} has {axes} axes, over the limit of {limit}")]
    TooManyAxes { tensor: String, axes: usize, limit: usize },
    #[error("{file} is truncated or damaged: tensor {tensor:?} reaches past its {size} bytes")]
    OutsideFile { file: String, tensor: String, size: u64 },
    #[error("tensor {tensor:?} of {model} is not whole: {fault}")]
    NotCovered { model: String, tensor: String, fault: CoverFault },
    #[error("tensor {tensor:?} is {dtype}, and this cut would fall inside a byte; choose another degree")]
    SplitsByte { tensor: String, dtype: Dtype },
    #[error(
        "tensor {tensor:?} holds {value:e} at element {element}, which overflows {dtype}; choose a wider type"
    )]
    Overflow { tensor: String, element: u64, value: f64, dtype: Dtype },
    #[error("{cause} (tensor {tensor:?})")]
    InTensor { tensor: String, cause: Error },
    #[error("{found} does not match {expected}: {}", abridged(.mismatches))]
    Mismatch { found: String, expected: String, mismatches: Vec<Mismatch> },
    #[error("cannot load into {first:?} and {second:?}: they share memory, but not all of it")]
    SharedMemory { first: String, second: String },
    #[error("cannot load into {tensor:?}: its elements share memory, as after expand()")]
    SelfOverlap { tensor: String },
    #[error("{first:?} and {second:?} share memory in the target, but the model gives them different values")]
    TiedButDifferent { first: String, second: String },
    #[error("{cause}; the tensors were partly overwritten and must be loaded again")]
    PartialWrite { cause: Error },
}

impl Fault for PlanError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::DuplicateTensor { .. }
            | Self::ImpossibleSize { .. }
            | Self::OutsideFile { .. }
            | Self::NotCovered { .. } => ErrorKind::Corrupt,
            Self::TooManyAxes { .. } => ErrorKind::Unsupported,
            Self::SplitsByte { .. } => ErrorKind::Layout,
            Self::InTensor { cause, .. } => cause.kind(),
            Self::Mismatch { .. }
            | Self::Overflow { .. }
            | Self::SharedMemory { .. }
            | Self::SelfOverlap { .. }
            | Self::TiedButDifferent { .. } => ErrorKind::Mismatch,
            Self::PartialWrite { .. } => ErrorKind::PartialWrite,
        }
    }
}
