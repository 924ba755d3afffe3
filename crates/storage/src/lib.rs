//! Bytes at rest. A [`Location`] names a file or folder on some [`Backend`]; a [`Blob`] reads a file
//! by range; a [`Stage`] writes output that appears whole and synced, or not at all.
//!
//! The backends are local disk, the model hub and, with the features `s3` and `hdfs`, S3 and HDFS. Every
//! call blocks: the async runtime that the remote ones need is private, and starts with their first use.

mod backend;
mod blob;
mod checked;
mod environment;
mod error;
#[cfg(feature = "hdfs")]
mod hdfs;
mod hub;
mod local;
mod location;
mod net;
mod output;
#[cfg(feature = "s3")]
mod s3;
#[cfg(any(feature = "hdfs", feature = "s3"))]
mod store;

pub use backend::{Backend, Entry, EntryKind, FileWriter, Stage, WRITE_ALIGN};
pub use blob::{Access, Blob, TEXT_LIMIT};
pub use checked::CheckedBlob;
pub use environment::Environment;
pub use error::StorageError;
pub use hub::HubError;
pub use local::{Spool, spool};
pub use location::{COMMIT_MARKER, Location, is_plain_name};
pub use output::Output;
