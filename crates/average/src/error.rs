use weightplane_base::{ErrorKind, Fault};
use weightplane_tensor::Dtype;

/// Inputs that cannot be combined.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says what its variant and fields mean")]
pub enum AverageError {
    #[error("{0}")]
    Usage(String),
    #[error("tensor {tensor:?} of {input} holds {value} at element {element}")]
    NotFinite { input: String, tensor: String, element: u64, value: f64 },
    #[error("the result for tensor {tensor:?} does not fit {dtype} at element {element}")]
    OutOfRange { tensor: String, dtype: Dtype, element: u64 },
    #[error("tensor {tensor:?} of {input} is {dtype}, which cannot be computed with")]
    Dtype { input: String, tensor: String, dtype: Dtype },
    #[error(
        "tensor {tensor:?} of {input} is quantised, so its stored values cannot be averaged; dequantise first"
    )]
    Quantised { input: String, tensor: String },
    #[error(
        "{table:?} of {input} is a keyed table, whose rows cannot be paired by position; pick the model with a key"
    )]
    Table { input: String, table: String },
    #[error("no name in {found} is among those of {expected}{hint}")]
    NoMatch { found: String, expected: String, hint: String },
    #[error("{input} failed after it was checked, so the sum is spoilt; reset the aggregator")]
    Spoilt { input: String },
}

impl Fault for AverageError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::Usage(_) => ErrorKind::Usage,
            Self::NotFinite { .. } | Self::OutOfRange { .. } | Self::NoMatch { .. } => ErrorKind::Mismatch,
            Self::Dtype { .. } | Self::Quantised { .. } | Self::Table { .. } => ErrorKind::Unsupported,
            Self::Spoilt { .. } => ErrorKind::PartialWrite,
        }
    }
}

pub(crate) fn usage(message: impl Into<String>) -> weightplane_base::Error {
    AverageError::Usage(message.into()).into()
}
