use std::path::Path;
use std::sync::Arc;

use weightplane_base::Result;

use crate::{Blob, StorageError};

/// Writes go straight to the disk when their offset and memory are aligned to this.
pub const WRITE_ALIGN: usize = 4096;

/// The modes of new files and folders, before the umask.
#[derive(Clone, Copy)]
pub(crate) struct Modes {
    pub(crate) file: u32,
    pub(crate) folder: u32,
}

impl Modes {
    pub(crate) const PRIVATE: Self = Self { file: 0o640, folder: 0o750 };
}

/// What a path names, once links are followed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EntryKind {
    /// Anything that is not a folder.
    File,
    /// A folder.
    Folder,
}

/// One thing in a folder.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// Its name within the folder.
    pub name: String,
    /// What it is.
    pub kind: EntryKind,
}

/// A place that keeps files. Calls block, and each has a deadline where a peer could stall it.
pub trait Backend: Send + Sync {
    /// `path` as a user would type it.
    fn show(&self, path: &Path) -> String;

    /// The full names under which `path` is reached, with and without following a final link.
    /// Two locations are the same if they share one.
    fn identities(&self, path: &Path) -> Vec<String> {
        vec![self.show(path)]
    }

    /// Whether it takes no output at all.
    fn is_read_only(&self) -> bool {
        false
    }

    /// What is at `path`, if anything.
    fn kind(&self, path: &Path) -> Result<Option<EntryKind>>;

    /// What a folder holds, in any order.
    fn list(&self, path: &Path) -> Result<Vec<Entry>>;

    /// Opens a file without reading it.
    fn open(&self, path: &Path) -> Result<Arc<dyn Blob>>;

    /// Starts output that will become the file or folder `path`. Without `replace`, the commit
    /// fails if something other than an empty folder is there by then.
    fn stage(&self, path: &Path, kind: EntryKind, replace: bool) -> Result<Box<dyn Stage>>;

    /// Removes `inside`, a relative path of plain names in the folder `root`, with all that is under
    /// it, if it is there. No link below `root` is followed.
    fn remove(&self, root: &Path, inside: &str) -> Result<()> {
        Err(StorageError::ReadOnly { path: self.show(&root.join(inside)) }.into())
    }

    /// This backend, but making files 0640 and folders 0750, if it has modes.
    fn privately(&self) -> Option<Arc<dyn Backend>> {
        None
    }
}

/// Output being written. Nobody sees it before the commit, and dropping it removes all of it.
pub trait Stage: Send + Sync {
    /// Starts a file of exactly `len` bytes. `name` is relative to a staged folder and may have
    /// `/` in it; for a staged file it is empty.
    fn create(&self, name: &str, len: u64) -> Result<Box<dyn FileWriter>>;

    /// Makes all finished files appear, durably. Where that takes several steps (S3), they appear in
    /// order of creation, so a manifest should be created after the files that it lists.
    fn commit(self: Box<Self>) -> Result<()>;

    /// Writes a small file in one go.
    fn put(&self, name: &str, bytes: &[u8]) -> Result<()> {
        let file = self.create(name, bytes.len() as u64)?;
        file.write_at(0, bytes)?;
        file.finish()
    }
}

/// One file of a [`Stage`]. Every byte is written once, from any thread, and then it is finished.
pub trait FileWriter: Send + Sync {
    /// Whether writes must come one at a time, each starting where the last ended.
    fn appends_only(&self) -> bool {
        false
    }

    /// Writes `bytes` at `offset`.
    fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()>;

    /// Syncs and closes the file.
    fn finish(&self) -> Result<()>;
}
