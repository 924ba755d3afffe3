use weightplane_base::{Control, Result};
use weightplane_tensor::Pages;

use crate::StorageError;

/// The largest config, tokenizer, index or manifest that is read.
pub const TEXT_LIMIT: u64 = 256 << 20;

/// How a blob likes to be read.
#[derive(Clone, Copy, Debug)]
pub struct Access {
    /// One read stays within an aligned window of this size, a multiple of `block`.
    pub window: u64,
    /// Reading this many unwanted bytes is cheaper than making another request.
    pub gap: u64,
    /// Reads are cheapest when they start and end on multiples of this.
    pub block: u64,
    /// How many reads must be in flight to hide their latency.
    pub depth: usize,
}

/// The bytes of one file, read by range from any thread.
pub trait Blob: Send + Sync {
    /// The file as a user would name it.
    fn name(&self) -> &str;

    /// The length in bytes.
    fn size(&self) -> u64;

    /// How to read it well.
    fn access(&self) -> Access;

    /// Fills `out` from `offset`, or fails.
    fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()>;

    /// The blob that this one reads through, if any. The methods below ask it by default.
    fn wrapped(&self) -> Option<&dyn Blob> {
        None
    }

    /// Whether a changed byte of tensor data would be noticed.
    fn has_checksums(&self) -> bool {
        self.wrapped().is_some_and(Blob::has_checksums)
    }

    /// A name for the contents that the storage vouches for, such as a hash, whether or not the
    /// file is cached. Files with equal ids are equal, but equal files may have different ids.
    fn remote_id(&self) -> Option<&str> {
        self.wrapped()?.remote_id()
    }

    /// Whether reads cross the network. [`prepare_full_read`](Self::prepare_full_read) may end that.
    fn is_remote(&self) -> bool {
        self.wrapped().is_some_and(Blob::is_remote)
    }

    /// Says that all of the file is about to be read, so that a backend with a cache can fill it.
    fn prepare_full_read(&self, control: &Control) -> Result<()> {
        self.wrapped().map_or(Ok(()), |inner| inner.prepare_full_read(control))
    }

    /// Checks whatever checksummed bytes have not been read yet.
    fn check_unread(&self, control: &Control) -> Result<()> {
        self.wrapped().map_or(Ok(()), |inner| inner.check_unread(control))
    }

    /// Fails if the file is no longer what it was when it was opened.
    fn check_unchanged(&self) -> Result<()> {
        self.wrapped().map_or(Ok(()), Blob::check_unchanged)
    }

    /// The file mapped into memory, if it is local and its bytes need no checking or changing.
    ///
    /// # Safety
    /// As for [`Pages::of_file`].
    unsafe fn map(&self) -> Option<Result<Pages>> {
        None
    }

    /// Reads the whole file, which must not be longer than `limit`.
    fn read_all(&self, limit: u64) -> Result<Vec<u8>> {
        let mut bytes = vec![0; check_limit(self, limit)?];
        self.read_at(0, &mut bytes)?;
        Ok(bytes)
    }

    /// Reads a text file as a clean one: with no byte-order mark, and with LF for CRLF.
    fn read_text(&self, limit: u64) -> Result<String> {
        let bytes = self.read_all(limit)?;
        match encoding_rs::UTF_8.decode(&bytes) {
            (text, _, false) => Ok(text.replace("\r\n", "\n")),
            _ => Err(StorageError::NotText { path: self.name().into() }.into()),
        }
    }
}

/// The size of `blob`, if it is within `limit`.
pub(crate) fn check_limit(blob: &(impl Blob + ?Sized), limit: u64) -> Result<usize> {
    match blob.size() {
        len if len > limit => Err(StorageError::TooLarge { path: blob.name().into(), len, limit }.into()),
        len => Ok(len as usize),
    }
}

/// The end of `len` bytes from `offset`, if they are all inside `blob`.
pub(crate) fn check_range(blob: &impl Blob, offset: u64, len: usize) -> Result<u64> {
    let (end, found) = (offset.saturating_add(len as u64), blob.size());
    if end > found {
        return Err(StorageError::Truncated { path: blob.name().into(), expected: end, found }.into());
    }
    Ok(end)
}
