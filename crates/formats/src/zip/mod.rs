//! Zip archives of uncompressed entries, as torch uses them.

mod checked;
mod ledger;
mod read;
mod sink;
mod write;

pub(crate) use checked::CrcBlob;
pub(crate) use read::{Entry, entries};
pub(crate) use sink::CrcFields;
pub(crate) use write::Layout;

/// How a local header, and so an archive, starts.
pub(crate) const MAGIC: &[u8] = b"PK\x03\x04";
/// The length of a local header before its name and extra fields.
const LOCAL_HEADER_LEN: u64 = 30;
/// Torch starts the data of every entry on a multiple of this.
const ALIGN: u64 = 64;
