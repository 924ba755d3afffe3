//! Fills in an archive's CRCs on its way out, in the one pass and without making threads wait.
//!
//! Every CRC lies after its data. So when tiles come in order it is known in time, and when they do
//! not, only the pages with a CRC that is still unknown are held back.

use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};

use weightplane_base::Result;
use weightplane_plan::Sink;
use weightplane_storage::WRITE_ALIGN;
use weightplane_tensor::Pages;

use super::ledger::{Account, overlapping};

const CRC_LEN: u64 = 4;

/// The blanks in an archive, and the data whose CRCs go there.
#[derive(Default)]
pub(crate) struct CrcFields {
    accounts: Vec<Account>,
    /// Each blank's offset and account, in order.
    fields: Vec<(u64, usize)>,
}

impl CrcFields {
    pub(super) fn add_entry(&mut self, data: Range<u64>) -> usize {
        self.accounts.push(Account::new(data));
        self.accounts.len() - 1
    }

    pub(super) fn add_field(&mut self, offset: u64, entry: usize) {
        self.fields.push((offset, entry));
    }

    /// A sink that fills the blanks and passes the archive on to `inner`.
    pub(crate) fn fill_into(self, inner: Box<dyn Sink>) -> Box<dyn Sink> {
        Box::new(CrcSink { inner, fields: self, held: Mutex::default() })
    }

    /// Fills the blanks in `bytes`, which lie at `offset`. Returns the stretch of `bytes` from the
    /// first that is not yet known to the last.
    fn fill(&self, offset: u64, bytes: &mut [u8]) -> Option<Range<usize>> {
        let end = offset + bytes.len() as u64;
        let first = self.fields.partition_point(|&(field, _)| field + CRC_LEN <= offset);
        let mut unknown: Option<Range<usize>> = None;
        for &(field, entry) in self.fields[first..].iter().take_while(|&&(field, _)| field < end) {
            let (from, to) = (field.max(offset), (field + CRC_LEN).min(end));
            let place = (from - offset) as usize..(to - offset) as usize;
            match self.accounts[entry].crc().map(u32::to_le_bytes) {
                Some(crc) => {
                    bytes[place].copy_from_slice(&crc[(from - field) as usize..(to - field) as usize])
                }
                None => unknown.get_or_insert(place.clone()).end = place.end,
            }
        }
        unknown
    }
}

struct CrcSink {
    inner: Box<dyn Sink>,
    fields: CrcFields,
    /// Pages that wait for a CRC, with their offsets.
    held: Mutex<Vec<(u64, Pages)>>,
}

impl CrcSink {
    fn held(&self) -> MutexGuard<'_, Vec<(u64, Pages)>> {
        self.held.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Writes the held pages whose CRCs have become known.
    fn release(&self) -> Result<()> {
        let waiting = std::mem::take(&mut *self.held());
        for (offset, mut pages) in waiting {
            match self.fields.fill(offset, &mut pages) {
                None => self.inner.write(offset, &mut pages)?,
                Some(_) => self.held().push((offset, pages)),
            }
        }
        Ok(())
    }
}

impl Sink for CrcSink {
    fn appends_only(&self) -> bool {
        self.inner.appends_only()
    }

    fn tile_multiple(&self) -> u64 {
        self.inner.tile_multiple()
    }

    fn write(&self, offset: u64, tile: &mut [u8]) -> Result<()> {
        let accounts = &self.fields.accounts;
        accounts[overlapping(accounts, offset, tile.len())]
            .iter()
            .for_each(|entry| entry.count(offset, tile));
        let mut unknown = tile.len()..tile.len();
        if let Some(Range { start, end }) = self.fields.fill(offset, tile) {
            let page = WRITE_ALIGN.max(self.tile_multiple() as usize);
            unknown = start - start % page..end.next_multiple_of(page).min(tile.len());
            let mut pages = Pages::zeroed(unknown.len() as u64)?;
            pages.copy_from_slice(&tile[unknown.clone()]);
            self.held().push((offset + unknown.start as u64, pages));
        }
        for part in [0..unknown.start, unknown.end..tile.len()].into_iter().filter(|part| !part.is_empty()) {
            self.inner.write(offset + part.start as u64, &mut tile[part])?;
        }
        self.release()
    }

    fn finish(&self) -> Result<()> {
        self.release()?;
        self.inner.finish()
    }
}
