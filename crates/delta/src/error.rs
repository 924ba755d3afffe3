use weightplane_base::{ErrorKind, Fault};
use weightplane_tensor::{Dtype, Shape};

/// A table that is not well formed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says what its variant and fields mean")]
pub enum TableError {
    #[error("its {what} must be one axis of I64, not {dtype} {shape:?}")]
    NotKeys { what: &'static str, dtype: Dtype, shape: Shape },
    #[error("it is ragged: {what} has shape {shape:?}, and there are {keys} keys")]
    Ragged { what: String, shape: Shape, keys: u64 },
    #[error("a row of column {column:?} is not a whole number of bytes")]
    SplitsByte { column: String },
    #[error("key {key} is in row {slot}, but column {column:?} has {rows} rows")]
    SlotOutside { key: i64, slot: i64, column: String, rows: u64 },
    #[error("it has the duplicate key {key}")]
    DuplicateKey { key: i64 },
    #[error("it has the duplicate key {key}, in two batches or on two ranks; each key must have one owner")]
    SharedKey { key: i64 },
    #[error("key {key} is both updated and removed; leave it out of one of them")]
    UpdatedAndRemoved { key: i64 },
    #[error("{world} ranks need {} ascending bounds between their key ranges, not {bounds:?}", .world - 1)]
    BadBounds { world: usize, bounds: Vec<i64> },
    #[error("{file} is damaged: it has {found} bytes, and its rows take {expected}")]
    WrongSize { file: String, expected: u64, found: u64 },
}

impl Fault for TableError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::BadBounds { .. } => ErrorKind::Usage,
            Self::WrongSize { .. } => ErrorKind::Corrupt,
            _ => ErrorKind::Mismatch,
        }
    }
}
