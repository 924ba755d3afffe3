use std::io;
use std::path::Path;
use std::time::Duration;

use weightplane_base::{Error, ErrorKind, Fault, abridged};

/// A failure to read or write bytes.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says what its variant and fields mean")]
pub enum StorageError {
    #[error("cannot {action} {path}: {cause}")]
    Io { action: &'static str, path: String, cause: io::Error },
    #[error("{path} does not exist")]
    NotFound { path: String },
    #[error("{path} is not a regular file")]
    NotAFile { path: String },
    #[error("{url}: {scheme}:// is not a storage that this build of Weightplane knows")]
    UnknownScheme { url: String, scheme: String },
    #[error("{path} is {len} bytes, over the limit of {limit} for this kind of file")]
    TooLarge { path: String, len: u64, limit: u64 },
    #[error("{path} is not valid text; save it as UTF-8")]
    NotText { path: String },
    #[error("{path} is truncated: expected {expected} bytes, found {found}; copy or fetch it again")]
    Truncated { path: String, expected: u64, found: u64 },
    #[error("{path} changed while it was being read; run again once nothing is writing to it")]
    Changed { path: String },
    #[error(
        "{path} is damaged: bytes {start} to {end} have checksum {found:016x}, expected {expected:016x}; \
         copy or write it again"
    )]
    Checksum { path: String, start: u64, end: u64, expected: u64, found: u64 },
    #[error("{path} has {blocks} blocks but {sums} checksums; one of them is damaged")]
    ChecksumCount { path: String, blocks: u64, sums: usize },
    #[error("{path} already exists; choose another output, or replace it with --force (force=True)")]
    Exists { path: String },
    #[error("the output {output} would replace the input {input}; choose another output")]
    OutputIsInput { output: String, input: String },
    #[error(
        "{path} holds {}, which is not earlier output, so it is not replaced even with --force; \
         move that away or choose another output", abridged(.entries)
    )]
    NotOurs { path: String, entries: Vec<String> },
    #[error(
        "{path} cannot be replaced because it is {what}; choose another output, such as a folder inside it"
    )]
    Irreplaceable { path: String, what: &'static str },
    #[error("{path} is a file, and the output needs a folder there; move it away or choose another output")]
    IsAFile { path: String },
    #[error("{path} is read-only; choose another output")]
    ReadOnly { path: String },
    #[error("{path} is not a folder")]
    NotAFolder { path: String },
    #[error("{url:?} is not a valid URL: expected {expected}")]
    BadUrl { url: String, expected: &'static str },
    #[error("{name} is not valid: expected {expected}")]
    BadSetting { name: &'static str, expected: &'static str },
    #[error("cannot {action} {path}: {cause}")]
    Network { action: &'static str, path: String, cause: String },
    #[error("cannot {action} {path}: the server was silent for {timeout:?}; check it and the network")]
    Stalled { action: &'static str, path: String, timeout: Duration },
    #[error("cannot {action} {path}: {cause}; check {check}")]
    Denied { action: &'static str, path: String, cause: String, check: &'static str },
    #[error("cannot connect to {url}: {cause}; check {check}")]
    BadConfig { url: String, cause: String, check: &'static str },
    #[error(
        "cannot {action} {path}: HDFS is in safe mode; try again once it has left it \
         (see `hdfs dfsadmin -safemode get`)"
    )]
    SafeMode { action: &'static str, path: String },
    #[error(
        "{url} cannot be used in a process forked from one that has used HDFS; \
         start workers with the `spawn` or `forkserver` method"
    )]
    Forked { url: String },
    #[error(
        "{path} is still being committed, or its writer failed meanwhile; \
         wait, or write it again with --force (force=True)"
    )]
    Unfinished { path: String },
    #[error("{cause}; the earlier output is whole, but now at {aside}")]
    LeftAside { aside: String, cause: Error },
    #[error("{path} was to have {len} bytes, but was given {written}")]
    WrongLength { path: String, len: u64, written: u64 },
    #[error("{path} can only be appended to, at byte {end}, but was written at byte {offset}")]
    OutOfOrder { path: String, offset: u64, end: u64 },
}

impl StorageError {
    /// For `map_err`: says what was being done to which path.
    pub fn io(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Error {
        move |cause| Self::Io { action, path: path.display().to_string(), cause }.into()
    }
}

impl Fault for StorageError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::Io { cause, .. } if cause.kind() == io::ErrorKind::NotFound => ErrorKind::NotFound,
            Self::NotFound { .. } => ErrorKind::NotFound,
            Self::Io { .. } | Self::NotAFile { .. } | Self::Changed { .. } => ErrorKind::Io,
            Self::NotAFolder { .. } | Self::Network { .. } | Self::Stalled { .. } => ErrorKind::Io,
            Self::UnknownScheme { .. } | Self::ReadOnly { .. } => ErrorKind::Usage,
            Self::BadUrl { .. } | Self::BadSetting { .. } => ErrorKind::Usage,
            Self::BadConfig { .. } | Self::WrongLength { .. } | Self::OutOfOrder { .. } => ErrorKind::Usage,
            Self::Denied { .. } | Self::SafeMode { .. } | Self::LeftAside { .. } => ErrorKind::Io,
            Self::Unfinished { .. } => ErrorKind::Corrupt,
            Self::TooLarge { .. } | Self::Forked { .. } => ErrorKind::Unsupported,
            Self::NotText { .. }
            | Self::Truncated { .. }
            | Self::Checksum { .. }
            | Self::ChecksumCount { .. } => ErrorKind::Corrupt,
            Self::Exists { .. }
            | Self::OutputIsInput { .. }
            | Self::NotOurs { .. }
            | Self::IsAFile { .. }
            | Self::Irreplaceable { .. } => ErrorKind::Exists,
        }
    }
}
