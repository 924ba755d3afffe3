use weightplane_base::{Error, ErrorKind, Fault, abridged};

use crate::StepHealth;

/// A save, restore or change of a store that cannot be done.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says what its variant and fields mean")]
pub enum CheckpointError {
    #[error("{store} has no checkpoints")]
    Empty { store: String },
    #[error("{store} has no step {step}; it has {}", abridged(.steps))]
    NoSuchStep { store: String, step: u64, steps: Vec<u64> },
    #[error(
        "step {step} already exists in {store}, or a later one does (the latest is {latest}); to go back, resume from an earlier step first"
    )]
    StepTaken { store: String, step: u64, latest: u64 },
    #[error("{store} holds a model's weights; name a store or a new folder to save in")]
    ModelAsStore { store: String },
    #[error(
        "another writer changed {store} meanwhile, so this was not committed; resume from its latest step"
    )]
    Conflict { store: String },
    #[error(
        "a save that builds on step {step} of {store} is in progress; try again when it is done, or prune what a crash left"
    )]
    InUse { store: String, step: u64 },
    #[error("{cause}. If this file is lost, remove it to return to the commit before")]
    DamagedHead { cause: Error },
    #[error("{path} is damaged: {problem}")]
    Inconsistent { path: String, problem: String },
    #[error(
        "{path} is missing: it is the share of rank {rank}, written on host {host}. Copy that host's files here, or restore there"
    )]
    MissingShare { path: String, rank: usize, host: String },
    #[error("two entries of the state are both named {name:?}")]
    DuplicateName { name: String },
    #[error("{name:?} is not a name for a side file: it must be a relative path of plain names")]
    BadFileName { name: String },
    #[error(
        "{name:?} differs between ranks {first} and {second}. If it is meant to, wrap it in PerRank; to keep rank 0's \
         copy, save with differences=\"rank0\""
    )]
    RanksDiffer { name: String, first: usize, second: usize },
    #[error("ranks disagree on {what}: rank {first} has {first_has}, and rank {second} has {second_has}")]
    RanksDisagree { what: String, first: usize, first_has: String, second: usize, second_has: String },
    #[error("tensor {name:?} is not whole: {problem}")]
    NotWhole { name: String, problem: String },
    #[error("table {name:?}: {cause}")]
    InTable { name: String, cause: Error },
    #[error("it is an update with no base: the previous step has no such table; save the whole table first")]
    NoBase,
    #[error("its columns have changed from ({}) to ({}); save the whole table", abridged(.expected), abridged(.found))]
    ColumnsChanged { expected: Vec<String>, found: Vec<String> },
    #[error("it has no batches, so its columns are unknown; give one, even if it is empty")]
    NoBatches,
    #[error(
        "key {key} was in an update that failed to save, and is not in this one; add those keys, or save the whole table"
    )]
    UpdateLost { key: i64 },
    #[error("this rank has {rows} rows of it, which do not fit a capacity of {capacity}")]
    OverCapacity { rows: u64, capacity: u64 },
    #[error(
        "its {rows} keys are not the row numbers of the {capacity} rows given; restore it with a buffer for the keys"
    )]
    NotIndexed { rows: u64, capacity: u64 },
    #[error("{what}")]
    Unsuitable { what: &'static str },
    #[error("step {step} does not match the target: {}", abridged(.mismatches))]
    Mismatch { step: u64, mismatches: Vec<String> },
    #[error(
        "{name:?} was saved for each of {saved} ranks, and there are now {world}; leave it out of the target"
    )]
    PerRankWorld { name: String, saved: usize, world: usize },
    #[error("{store} is damaged: {}", summary(.steps))]
    Damaged { store: String, steps: Vec<StepHealth> },
    #[error("{store} is a store of checkpoints; name one of them, as {store}@latest or {store}@STEP")]
    NotAModel { store: String },
    #[error("rank {rank} failed: {message}")]
    PeerFailed { rank: usize, message: String },
    /// What rank 0 found wrong with a call, as the other ranks hear it.
    #[error("{message}")]
    Refused { kind: ErrorKind, message: String },
    #[error("rank {rank} has been silent for {seconds:.0} s: it has died, or did not make this call")]
    PeerSilent { rank: usize, seconds: f64 },
    #[error("the background save of step {step} failed: {cause}")]
    Background { step: u64, cause: Error },
    #[error("cannot {what}: {cause}")]
    System { what: &'static str, cause: String },
}

fn summary(steps: &[StepHealth]) -> String {
    let show = |health: &StepHealth| health.step.map_or("?".into(), |step| step.to_string());
    let whole: Vec<_> = steps.iter().filter(|health| health.fault.is_none()).map(show).collect();
    let faults = steps
        .iter()
        .filter_map(|health| Some(format!("\n  step {}: {}", show(health), health.fault.as_ref()?)));
    let whole = if whole.is_empty() {
        "no step is whole".into()
    } else {
        format!("the whole steps are {}", whole.join(", "))
    };
    whole + &faults.collect::<String>()
}

impl CheckpointError {
    /// For `map_err`: names the table that an error is about.
    pub(crate) fn in_table(name: &str) -> impl FnOnce(Error) -> Error {
        move |cause| Self::InTable { name: name.into(), cause }.into()
    }
}

impl Fault for CheckpointError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::Empty { .. } | Self::NoSuchStep { .. } | Self::MissingShare { .. } => ErrorKind::NotFound,
            Self::StepTaken { .. } | Self::Conflict { .. } | Self::InUse { .. } => ErrorKind::Exists,
            Self::DamagedHead { cause } | Self::InTable { cause, .. } | Self::Background { cause, .. } => {
                cause.kind()
            }
            Self::Inconsistent { .. } | Self::Damaged { .. } => ErrorKind::Corrupt,
            Self::NotAModel { .. }
            | Self::DuplicateName { .. }
            | Self::BadFileName { .. }
            | Self::ModelAsStore { .. }
            | Self::Unsuitable { .. } => ErrorKind::Usage,
            Self::PeerFailed { .. } | Self::PeerSilent { .. } | Self::System { .. } => ErrorKind::Io,
            Self::Refused { kind, .. } => *kind,
            _ => ErrorKind::Mismatch,
        }
    }
}
