use weightplane_base::{ErrorKind, Fault};

const HOW_TO_LOG_IN: &str = "set HF_TOKEN to a token that may read it, or run `hf auth login`";

/// A failure that only the model hub has.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says what its variant and fields mean")]
pub enum HubError {
    #[error("the hub has no model {repo}; check the name, or if it is private, {HOW_TO_LOG_IN}")]
    NoRepo { repo: String },
    #[error("the model {repo} has no branch, tag or commit {revision:?}")]
    NoRevision { repo: String, revision: String },
    #[error("the model {repo} is gated; accept its terms on its page at the hub, then {HOW_TO_LOG_IN}")]
    Gated { repo: String },
    #[error("the hub refuses access to {path} ({reason}); {HOW_TO_LOG_IN}")]
    Refused { path: String, reason: String },
    #[error(
        "{path} is not in the cache at {cache}, and offline mode is on; \
         unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE to fetch it"
    )]
    Offline { path: String, cache: String },
    #[error("{path} is not in the cache, and the hub could not be asked for it: {cause}")]
    NotCached { path: String, cause: String },
    #[error("the hub's answer about {path} is unusable: {problem}; check HF_ENDPOINT and any proxy")]
    BadAnswer { path: String, problem: String },
    #[error("the download of {path} has hash {found}, expected {expected}; it was discarded, so run again")]
    WrongHash { path: String, expected: String, found: String },
    #[error("{cached}, the cached copy of {path}, has {found} bytes, expected {expected}; delete it")]
    DamagedCache { path: String, cached: String, expected: u64, found: u64 },
}

impl Fault for HubError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::NoRepo { .. } | Self::NoRevision { .. } | Self::Offline { .. } | Self::NotCached { .. } => {
                ErrorKind::NotFound
            }
            Self::Gated { .. } | Self::Refused { .. } | Self::BadAnswer { .. } => ErrorKind::Io,
            Self::WrongHash { .. } | Self::DamagedCache { .. } => ErrorKind::Corrupt,
        }
    }
}
