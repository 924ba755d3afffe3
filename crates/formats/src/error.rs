use weightplane_base::{ErrorKind, Fault, abridged};

/// A file or folder that is not a model as its format defines one.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says what its variant and fields mean")]
pub enum FormatError {
    #[error(
        "{path} is in version {found} of its format, and this release reads version {supported}; upgrade Weightplane"
    )]
    Version { path: String, found: u64, supported: u64 },
    #[error("{path} is damaged or was edited: its checksum is {found}, expected {expected}")]
    Digest { path: String, expected: String, found: String },
    #[error("{path} is not a weights file: it is {what}")]
    NotWeights { path: String, what: &'static str },
    #[error("{path} has a header of {len} bytes, over the limit of {limit}")]
    HeaderTooLarge { path: String, len: u64, limit: u64 },
    #[error("{path} is not a valid {what}: {cause}")]
    Json { path: String, what: &'static str, cause: serde_json::Error },
    #[error(
        "{path} is damaged: tensor {tensor:?} takes {expected} bytes, but its offsets are {start} to {end}"
    )]
    WrongExtent { path: String, tensor: String, expected: u64, start: u64, end: u64 },
    #[error(
        "{path} is damaged: tensor {tensor:?} starts at offset {start}, but the one before ends at {expected}"
    )]
    NotTiled { path: String, tensor: String, start: u64, expected: u64 },
    #[error("{path} is damaged: it has {extra} bytes after its last tensor")]
    TrailingBytes { path: String, extra: u64 },
    #[error("a tensor cannot be named \"__metadata__\" in a safetensors file")]
    ReservedName,
    #[error("{folder} holds no model weights; it has {}", if .entries.is_empty() { "nothing".into() } else { abridged(.entries) })]
    NoWeights { folder: String, entries: Vec<String> },
    #[error("{folder} holds more than one set of weights ({}); name the file that you mean", abridged(.candidates))]
    Ambiguous { folder: String, candidates: Vec<String> },
    #[error(
        "{folder} holds {part}, one of several files, but not the index that lists them; copy the index there too"
    )]
    NoIndex { folder: String, part: String },
    #[error("{index} puts tensor {tensor:?} in {file:?}, which is a path outside the folder")]
    IndexEscapes { index: String, tensor: String, file: String },
    #[error("{index} puts tensor {tensor:?} in {file}, but that file does not hold it")]
    IndexMissingTensor { index: String, tensor: String, file: String },
    #[error("{file} holds tensor {tensor:?}, but {index} does not put it there")]
    IndexSurplusTensor { index: String, tensor: String, file: String },
    #[error("{path} is over a limit: it has more than {limit} {what}")]
    OverLimit { path: String, what: &'static str, limit: u64 },
    #[error("{model} has weights under more than one key ({}); choose one with --key (key=)", abridged(.candidates))]
    AmbiguousKey { model: String, candidates: Vec<String> },
    #[error("{model} has no tensors under the key {key:?}; it has {}", if .found.is_empty() { "nothing".into() } else { abridged(.found) })]
    NoSuchKey { model: String, key: String, found: Vec<String> },
    #[error(
        "cannot write {path}: Weightplane does not write that format; name a .safetensors, .pt or .ckpt file, or a folder"
    )]
    NotWritable { path: String },
    #[error("{path} is one file, so --max-shard-size (max_shard_size=) does not apply; name a folder")]
    ShardsInOneFile { path: String },
}

impl Fault for FormatError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::Version { .. }
            | Self::HeaderTooLarge { .. }
            | Self::OverLimit { .. }
            | Self::ReservedName => ErrorKind::Unsupported,
            Self::NoWeights { .. } | Self::NoIndex { .. } => ErrorKind::NotFound,
            Self::Ambiguous { .. } | Self::AmbiguousKey { .. } | Self::NoSuchKey { .. } => {
                ErrorKind::Mismatch
            }
            Self::NotWritable { .. } | Self::ShardsInOneFile { .. } => ErrorKind::Usage,
            _ => ErrorKind::Corrupt,
        }
    }
}
