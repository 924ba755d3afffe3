//! Holds payloads until the patch's size is known, which output needs before its first byte.

use std::fs::File;
use std::ops::Deref;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex, PoisonError};

use weightplane_base::Result;
use weightplane_tensor::Pages;

use super::PatchError;

/// The payloads of one job.
pub(super) enum Held {
    Memory(Box<dyn Deref<Target = [u8]> + Send + Sync>),
    /// From an offset in a nameless file.
    File(Arc<File>, u64),
}

impl Held {
    fn copy_of(bytes: &[u8]) -> Result<Self> {
        // Page faults would cost a large patch more than its coding does.
        if bytes.len() < 2 << 20 {
            return Ok(Self::Memory(Box::new(bytes.to_vec())));
        }
        let mut pages = Pages::zeroed(bytes.len() as u64)?;
        pages.copy_from_slice(bytes);
        Ok(Self::Memory(Box::new(pages)))
    }

    pub(super) fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        match self {
            Self::Memory(bytes) => out.copy_from_slice(&bytes[offset as usize..][..out.len()]),
            Self::File(file, start) => {
                file.read_exact_at(out, start + offset).map_err(|cause| PatchError::Spill { cause })?;
            }
        }
        Ok(())
    }
}

pub(super) struct Spill(Mutex<Room>);

struct Room {
    in_memory: u64,
    file: Option<Arc<File>>,
    file_bytes: u64,
}

impl Spill {
    /// Keeps up to `in_memory` bytes there, and the rest in the temporary folder.
    pub(super) fn new(in_memory: u64) -> Self {
        Self(Mutex::new(Room { in_memory, file: None, file_bytes: 0 }))
    }

    pub(super) fn keep(&self, bytes: &[u8]) -> Result<Held> {
        let mut room = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(left) = room.in_memory.checked_sub(bytes.len() as u64) {
            room.in_memory = left;
            drop(room);
            return Held::copy_of(bytes);
        }
        let failed = |cause| PatchError::Spill { cause };
        let file =
            room.file.clone().map_or_else(|| tempfile::tempfile().map(Arc::new), Ok).map_err(failed)?;
        let start = room.file_bytes;
        (room.file, room.file_bytes) = (Some(file.clone()), start + bytes.len() as u64);
        drop(room);
        file.write_all_at(bytes, start).map_err(failed)?;
        Ok(Held::File(file, start))
    }
}
