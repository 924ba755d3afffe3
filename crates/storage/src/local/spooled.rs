//! Keeps what is read of a remote file on local disk, for readers that come back to it.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use weightplane_base::{Control, Result};

use crate::{Access, Blob, StorageError};

/// What is fetched at once.
const PART: u64 = 4 << 20;

/// One nameless file in the temporary folder, made on first use, for any number of blobs.
#[derive(Default)]
pub struct Spool {
    file: Mutex<Option<Arc<File>>>,
    len: AtomicU64,
}

impl Spool {
    /// `remote` again, but each byte of `span` is fetched at most once.
    pub fn keep(self: &Arc<Self>, remote: Arc<dyn Blob>, span: Range<u64>) -> Arc<dyn Blob> {
        let parts = span.clone().step_by(PART as usize).map(|_| Mutex::default()).collect();
        Arc::new(Spooled { spool: self.clone(), remote, span, parts })
    }

    fn with_file(&self, action: &'static str, work: impl FnOnce(&File) -> std::io::Result<()>) -> Result<()> {
        let file = || {
            let mut file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
            match &*file {
                Some(file) => Ok(file.clone()),
                None => tempfile::tempfile().map(|new| file.insert(Arc::new(new)).clone()),
            }
        };
        file()
            .and_then(|file| work(&file))
            .map_err(|cause| StorageError::io(action, &std::env::temp_dir())(cause))
    }
}

struct Spooled {
    spool: Arc<Spool>,
    remote: Arc<dyn Blob>,
    span: Range<u64>,
    /// Where each part of the span is in the spool, once it has been fetched.
    parts: Vec<Mutex<Option<u64>>>,
}

impl Spooled {
    fn place_of(&self, part: u64) -> Result<u64> {
        let mut place = self.parts[part as usize].lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(place) = *place {
            return Ok(place);
        }
        let start = self.span.start + part * PART;
        let mut bytes = vec![0; PART.min(self.span.end - start) as usize];
        self.remote.read_at(start, &mut bytes)?;
        let end_of_spool = self.spool.len.fetch_add(bytes.len() as u64, Relaxed);
        self.spool.with_file("write in", |file| file.write_all_at(&bytes, end_of_spool))?;
        Ok(*place.insert(end_of_spool))
    }
}

impl Blob for Spooled {
    fn name(&self) -> &str {
        self.remote.name()
    }

    fn size(&self) -> u64 {
        self.remote.size()
    }

    fn access(&self) -> Access {
        Access { depth: self.remote.access().depth, ..super::reader::LOCAL_ACCESS }
    }

    fn read_at(&self, offset: u64, mut out: &mut [u8]) -> Result<()> {
        let is_inside = offset >= self.span.start && offset.saturating_add(out.len() as u64) <= self.span.end;
        if !is_inside || !self.remote.is_remote() {
            return self.remote.read_at(offset, out);
        }
        let mut position = offset - self.span.start;
        while !out.is_empty() {
            let (place, skip) = (self.place_of(position / PART)?, position % PART);
            let here;
            (here, out) = out.split_at_mut(out.len().min((PART - skip) as usize));
            self.spool.with_file("read in", |file| file.read_exact_at(here, place + skip))?;
            position += here.len() as u64;
        }
        Ok(())
    }

    fn wrapped(&self) -> Option<&dyn Blob> {
        Some(&*self.remote)
    }

    /// Left to the remote blob, which its source holds too.
    fn check_unread(&self, _control: &Control) -> Result<()> {
        Ok(())
    }
}
