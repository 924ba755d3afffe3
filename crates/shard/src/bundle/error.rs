use weightplane_base::{ErrorKind, Fault, abridged};

use crate::SchemeSummary;

/// A bundle that is damaged, or bundles that do not add up to one model.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says what its variant and fields mean")]
pub enum BundleError {
    #[error(
        "{path} is neither a bundle nor a folder of bundles written by Weightplane; for any other model, use convert"
    )]
    NotABundle { path: String },
    #[error("{path} is damaged: {problem}")]
    Inconsistent { path: String, problem: String },
    #[error("{path} is truncated or damaged: expected {expected} bytes, found {found}")]
    WrongSize { path: String, expected: u64, found: u64 },
    #[error("the set of bundles is incomplete: {} of its {workers} {} missing ({}); give all of them", .missing.len(), if .missing.len() == 1 { "is" } else { "are" }, abridged(.missing))]
    Missing { missing: Vec<String>, workers: usize },
    #[error("{first} and {second} are both the bundle of worker {worker:?}; give one of them")]
    Repeated { first: String, second: String, worker: String },
    #[error(
        "{first} and {second} come from different splits: one is by {first_scheme}, the other by {second_scheme}"
    )]
    DifferentSplits {
        first: String,
        second: String,
        first_scheme: SchemeSummary,
        second_scheme: SchemeSummary,
    },
    #[error(
        "{first} and {second} belong to different sets ({first_set} and {second_set}): they come from different \
         models, such as two fine-tunes, or from different splits of one"
    )]
    DifferentSets { first: String, second: String, first_set: String, second_set: String },
    #[error(
        "cannot tell whether {first} and {second} come from one model, as one was cut from remote files that were \
         not read in full; split both from the same URL"
    )]
    Unrelated { first: String, second: String },
    #[error("{first} and {second} hold different versions of {file}")]
    SideFilesDiffer { first: String, second: String, file: String },
    #[error(
        "{path} is the bundle of rank {found}, not of rank {rank}; name {wanted}, or the folder of all bundles"
    )]
    OtherRank { path: String, found: usize, rank: usize, wanted: String },
    #[error("{folder} holds a model of its own, so no bundle can be added to it; choose another output")]
    AmongWeights { folder: String },
}

impl Fault for BundleError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::NotABundle { .. } | Self::Missing { .. } => ErrorKind::NotFound,
            Self::Inconsistent { .. } | Self::WrongSize { .. } => ErrorKind::Corrupt,
            Self::AmongWeights { .. } => ErrorKind::Exists,
            _ => ErrorKind::Mismatch,
        }
    }
}
