use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use weightplane_base::Result;

use crate::{FileWriter, StorageError, WRITE_ALIGN};

/// Below this size, reserving space and opening the file twice cost more than they save.
const DIRECT_FROM: u64 = 1 << 20;

/// A file in a stage. Aligned writes bypass the page cache, so the disk works while the next tile
/// is gathered and the final sync has almost nothing left to do.
pub(super) struct LocalWriter {
    path: PathBuf,
    /// Where the file will end up, for messages.
    shown: PathBuf,
    len: u64,
    /// Open only from the first write to the finish, so a job can have more files than descriptors.
    handles: Mutex<Option<Arc<Handles>>>,
}

struct Handles {
    buffered: File,
    direct: Option<File>,
}

impl LocalWriter {
    /// Creates the file and reserves its space, so that a full disk is found before the work.
    pub(super) fn create(path: PathBuf, shown: PathBuf, len: u64, mode: u32) -> Result<Self> {
        File::options()
            .write(true)
            .create_new(true)
            .mode(mode)
            .open(&path)
            .and_then(|file| reserve(&file, len))
            .map_err(StorageError::io("write", &shown))?;
        Ok(Self { path, shown, len, handles: Mutex::new(None) })
    }

    fn handles(&self) -> io::Result<Arc<Handles>> {
        let mut slot = self.handles.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(handles) = &*slot {
            return Ok(handles.clone());
        }
        let buffered = File::options().write(true).open(&self.path)?;
        let direct = if self.len >= DIRECT_FROM { open_direct(&self.path) } else { None };
        Ok(slot.insert(Arc::new(Handles { buffered, direct })).clone())
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let handles = self.handles()?;
        let aligned =
            offset.is_multiple_of(WRITE_ALIGN as u64) && bytes.as_ptr().addr().is_multiple_of(WRITE_ALIGN);
        let mut done = 0;
        if let Some(direct) = handles.direct.as_ref().filter(|_| aligned) {
            let whole_pages = bytes.len() - bytes.len() % WRITE_ALIGN;
            match direct.write_all_at(&bytes[..whole_pages], offset) {
                Ok(()) => done = whole_pages,
                // Some file systems want a larger alignment, and say so only now.
                Err(error) if error.kind() == io::ErrorKind::InvalidInput => {}
                Err(error) => return Err(error),
            }
        }
        handles.buffered.write_all_at(&bytes[done..], offset + done as u64)
    }
}

impl FileWriter for LocalWriter {
    fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.write(offset, bytes).map_err(StorageError::io("write", &self.shown))
    }

    fn finish(&self) -> Result<()> {
        let synced = self.handles().and_then(|handles| handles.buffered.sync_all());
        *self.handles.lock().unwrap_or_else(PoisonError::into_inner) = None;
        synced.map_err(StorageError::io("sync", &self.shown))
    }
}

fn reserve(file: &File, len: u64) -> io::Result<()> {
    if len < DIRECT_FROM {
        return Ok(());
    }
    match rustix::fs::fallocate(file, rustix::fs::FallocateFlags::empty(), 0, len) {
        Err(rustix::io::Errno::OPNOTSUPP | rustix::io::Errno::NOSYS) => file.set_len(len),
        result => Ok(result?),
    }
}

/// `None` where the file system has no direct I/O.
#[cfg(target_os = "linux")]
fn open_direct(path: &Path) -> Option<File> {
    File::options().write(true).custom_flags(rustix::fs::OFlags::DIRECT.bits() as i32).open(path).ok()
}

#[cfg(not(target_os = "linux"))]
fn open_direct(_path: &Path) -> Option<File> {
    None
}
