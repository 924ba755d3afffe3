use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use rustix::fs::OFlags;
use weightplane_base::Result;
use weightplane_tensor::Pages;

use crate::{Access, Blob, StorageError};

/// A window stays in the L2 cache, and a gap is too short to hold a page of its own.
pub(super) const LOCAL_ACCESS: Access = Access { window: 256 << 10, gap: 4095, block: 1, depth: 1 };

/// An open file. It is read with `pread`, and mapped only on request, since a mapped file that
/// shrinks kills the process.
pub(super) struct LocalFile {
    file: File,
    name: String,
    when_opened: Metadata,
}

impl LocalFile {
    pub(super) fn open(path: &Path) -> Result<Self> {
        // Without NONBLOCK, opening a named pipe would wait for ever.
        let file = File::options().read(true).custom_flags(OFlags::NONBLOCK.bits() as i32).open(path);
        Self::new(file.map_err(StorageError::io("open", path))?, path)
    }

    pub(super) fn new(file: File, path: &Path) -> Result<Self> {
        let when_opened = file.metadata().map_err(StorageError::io("look at", path))?;
        let name = path.display().to_string();
        if !when_opened.is_file() {
            return Err(StorageError::NotAFile { path: name }.into());
        }
        Ok(Self { file, name, when_opened })
    }
}

impl Blob for LocalFile {
    fn name(&self) -> &str {
        &self.name
    }

    fn size(&self) -> u64 {
        self.when_opened.len()
    }

    fn access(&self) -> Access {
        LOCAL_ACCESS
    }

    fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        self.file.read_exact_at(out, offset).or_else(|error| {
            if error.kind() != io::ErrorKind::UnexpectedEof {
                return Err(StorageError::io("read", self.name.as_ref())(error));
            }
            self.check_unchanged()?;
            let expected = offset.saturating_add(out.len() as u64);
            Err(StorageError::Truncated { path: self.name.clone(), expected, found: self.size() }.into())
        })
    }

    unsafe fn map(&self) -> Option<Result<Pages>> {
        // SAFETY: the caller keeps the file as it is.
        let pages =
            unsafe { Pages::of_file(&self.file) }.map_err(StorageError::io("map", self.name.as_ref()));
        Some(self.check_unchanged().and(pages))
    }

    fn check_unchanged(&self) -> Result<()> {
        let now = self.file.metadata().map_err(StorageError::io("look at", self.name.as_ref()))?;
        if now.len() == self.size() && now.modified().ok() == self.when_opened.modified().ok() {
            return Ok(());
        }
        Err(StorageError::Changed { path: self.name.clone() }.into())
    }
}
