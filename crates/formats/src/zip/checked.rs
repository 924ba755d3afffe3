//! Checks the CRCs of entries from the reads that a job makes anyway.

use std::sync::Arc;

use weightplane_base::{Control, Result, cores, for_each_parallel};
use weightplane_storage::{Access, Blob};

use super::Entry;
use super::ledger::{Account, overlapping};

/// A file with zip entries in it. The read that completes a damaged entry fails.
pub(crate) struct CrcBlob {
    inner: Arc<dyn Blob>,
    entries: Vec<Entry>,
    accounts: Vec<Account>,
}

impl CrcBlob {
    /// Guards `entries` of `inner`. They may repeat, but must not otherwise overlap.
    pub(crate) fn new(inner: Arc<dyn Blob>, mut entries: Vec<Entry>) -> Self {
        entries.retain(|entry| entry.len > 0 && entry.has_crc());
        entries.sort_unstable_by_key(|entry| entry.offset);
        entries.dedup_by_key(|entry| entry.offset);
        let accounts = entries.iter().map(|entry| Account::new(entry.offset..entry.offset + entry.len));
        Self { inner, accounts: accounts.collect(), entries }
    }
}

impl Blob for CrcBlob {
    fn name(&self) -> &str {
        self.inner.name()
    }

    fn size(&self) -> u64 {
        self.inner.size()
    }

    fn access(&self) -> Access {
        self.inner.access()
    }

    fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        self.inner.read_at(offset, out)?;
        overlapping(&self.accounts, offset, out.len()).try_for_each(|index| {
            let account = &self.accounts[index];
            account.count(offset, out);
            account.crc().map_or(Ok(()), |found| self.entries[index].check_crc(self.name(), found))
        })
    }

    /// Reads the rest of the entries that were read in part, as through a view. Untouched ones
    /// gave nothing to the output, so they are not worth fetching.
    fn check_unread(&self, control: &Control) -> Result<()> {
        let Access { window, depth, .. } = self.access();
        let parts: Vec<_> = self.accounts.iter().flat_map(Account::remainder).collect();
        let reads: Vec<_> = parts
            .into_iter()
            .flat_map(|part| part.clone().step_by(window as usize).map(move |at| (at, part.end - at)))
            .collect();
        let threads = control.threads_or(cores().min(8).max(depth));
        for_each_parallel(reads.into_iter(), threads, control, |buffer: &mut Vec<u8>, (offset, left)| {
            buffer.resize(left.min(window) as usize, 0);
            self.read_at(offset, buffer)
        })?;
        self.inner.check_unread(control)
    }

    fn wrapped(&self) -> Option<&dyn Blob> {
        Some(&*self.inner)
    }

    fn has_checksums(&self) -> bool {
        !self.entries.is_empty()
    }
}
