use weightplane_base::{Error, ErrorKind, Fault, abridged};

/// An import or export that cannot be done.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says what its variant and fields mean")]
pub enum RecsdkError {
    #[error("{folder} has no RecSDK saves: expected a folder such as sparse-{name}-100 in it")]
    NoSaves { folder: String, name: String },
    #[error("{folder} has saves of several names ({}); choose one with --name", abridged(.names))]
    SeveralNames { folder: String, names: Vec<String> },
    #[error("{folder} has no step {step}; it has {}", abridged(.steps))]
    NoSuchStep { folder: String, step: u64, steps: Vec<u64> },
    #[error("step {step} of {folder} cannot be restored: {why}; choose an earlier one with --step")]
    BrokenChain { folder: String, step: u64, why: String },
    #[error("{path} is one rank's part of a save that did not finish; choose another save with --step")]
    Unfinished { path: String },
    #[error("{path} is damaged: {problem}")]
    Damaged { path: String, problem: String },
    #[error("{path} does not fit the base that it builds on: {problem}")]
    UnlikeBase { path: String, problem: String },
    #[error(
        "the SSD tier lacks {what}; give every SSD folder with --ssd-path, or do without its rows with --no-ssd"
    )]
    SsdIncomplete { what: String },
    #[error("the SSD tier has both {first} and {second}; give only one run's folders with --ssd-path")]
    SsdTwice { first: String, second: String },
    #[error("step {step} was not imported: {cause}{}", kept(.done))]
    InStep { step: u64, done: Vec<u64>, cause: Error },
    #[error("step {step} has no table that RecSDK can hold; for dense tensors, use `weightplane convert`")]
    NoTables { step: u64 },
    #[error(
        "RecSDK cannot hold {what}; rename columns with --column, or leave it out with --skip-unsupported"
    )]
    Unsupported { what: String },
    #[error(
        "table {table:?} has key -1 at step {step}, which RecSDK takes for no key; remove that row first"
    )]
    ReservedKey { table: String, step: u64 },
    #[error("no table has a column {column:?} to rename")]
    NoSuchColumn { column: String },
    #[error("the first step to export, {since}, is after the last, {step}")]
    Backwards { since: u64, step: u64 },
}

fn kept(done: &[u64]) -> String {
    if done.is_empty() {
        String::new()
    } else {
        format!(". The store has the steps before it: {}", abridged(done))
    }
}

impl RecsdkError {
    pub(crate) fn damaged(path: impl ToString, problem: String) -> Error {
        Self::Damaged { path: path.to_string(), problem }.into()
    }
}

impl Fault for RecsdkError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::NoSaves { .. } | Self::NoSuchStep { .. } | Self::SsdIncomplete { .. } => {
                ErrorKind::NotFound
            }
            Self::BrokenChain { .. } | Self::Unfinished { .. } | Self::Damaged { .. } => ErrorKind::Corrupt,
            Self::SeveralNames { .. } | Self::UnlikeBase { .. } | Self::SsdTwice { .. } => {
                ErrorKind::Mismatch
            }
            Self::NoSuchColumn { .. } => ErrorKind::Mismatch,
            Self::NoTables { .. } | Self::Unsupported { .. } | Self::ReservedKey { .. } => {
                ErrorKind::Unsupported
            }
            Self::Backwards { .. } => ErrorKind::Usage,
            Self::InStep { cause, .. } => cause.kind(),
        }
    }
}
