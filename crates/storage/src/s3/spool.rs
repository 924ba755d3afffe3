//! Where parts are put together. S3 takes nothing under 5 MiB, so in memory every file that is written
//! side by side would hold that much. In a temporary file it is the system's to page out.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::{Mutex, PoisonError};

use bytes::Bytes;
use weightplane_base::{Error, Result};
use weightplane_tensor::Pages;

use crate::StorageError;

pub(super) struct Spool {
    /// Has no name, so not even a killed process leaves it behind.
    file: File,
    space: Mutex<Space>,
}

#[derive(Default)]
struct Space {
    end: u64,
    /// Slots to use again, by their length, so that the file stays as small as the parts in progress.
    free: HashMap<u64, Vec<u64>>,
}

#[derive(Clone, Copy)]
pub(super) struct Slot {
    start: u64,
    len: u64,
}

impl Spool {
    pub(super) fn new() -> Result<Self> {
        Ok(Self { file: tempfile::tempfile().map_err(failed)?, space: Mutex::default() })
    }

    pub(super) fn take(&self, len: u64) -> Slot {
        let mut space = self.space.lock().unwrap_or_else(PoisonError::into_inner);
        let start = space.free.get_mut(&len).and_then(Vec::pop).unwrap_or(space.end);
        space.end = space.end.max(start + len);
        Slot { start, len }
    }

    pub(super) fn write(&self, slot: Slot, offset: u64, bytes: &[u8]) -> Result<()> {
        self.file.write_all_at(bytes, slot.start + offset).map_err(failed)
    }

    /// Returns the first `len` bytes of `slot`, which is then free.
    pub(super) fn drain(&self, slot: Slot, len: u64) -> Result<Bytes> {
        // Pages go back to the system. The allocator would keep a part's worth for every thread.
        let mut bytes = Pages::zeroed(len)?;
        self.file.read_exact_at(&mut bytes, slot.start).map_err(failed)?;
        let mut space = self.space.lock().unwrap_or_else(PoisonError::into_inner);
        space.free.entry(slot.len).or_default().push(slot.start);
        Ok(Bytes::from_owner(Part(bytes)))
    }
}

struct Part(Pages);

impl AsRef<[u8]> for Part {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

fn failed(cause: std::io::Error) -> Error {
    StorageError::io("buffer an upload in TMPDIR,", &std::env::temp_dir())(cause)
}
