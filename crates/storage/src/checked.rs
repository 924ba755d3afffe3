use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use weightplane_base::{Control, Result, cores, for_each_parallel};
use weightplane_tensor::checksum;

use crate::blob::check_range;
use crate::{Access, Blob, StorageError};

/// A blob with a checksum for each fixed block. No byte is returned unless its block matches.
pub struct CheckedBlob {
    inner: Arc<dyn Blob>,
    block: u64,
    sums: Vec<u64>,
    checked: Vec<AtomicBool>,
}

impl CheckedBlob {
    /// Guards `inner` with `sums`, a little-endian one for each `block` bytes. `block` is a power of two.
    pub fn new(inner: Arc<dyn Blob>, block: u64, sums: &[u8]) -> Result<Self> {
        let sums: Vec<_> = sums.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect();
        let blocks = inner.size().div_ceil(block);
        if blocks != sums.len() as u64 {
            return Err(
                StorageError::ChecksumCount { path: inner.name().into(), blocks, sums: sums.len() }.into()
            );
        }
        let checked = sums.iter().map(|_| AtomicBool::new(false)).collect();
        Ok(Self { inner, block, sums, checked })
    }

    fn read_blocks(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        self.inner.read_at(offset, out)?;
        for (index, bytes) in ((offset / self.block) as usize..).zip(out.chunks(self.block as usize)) {
            let (expected, found) = (self.sums[index], checksum::of_block(bytes));
            if expected != found {
                let start = index as u64 * self.block;
                let end = start + bytes.len() as u64;
                return Err(
                    StorageError::Checksum { path: self.name().into(), start, end, expected, found }.into()
                );
            }
            self.checked[index].store(true, Relaxed);
        }
        Ok(())
    }
}

impl Blob for CheckedBlob {
    fn name(&self) -> &str {
        self.inner.name()
    }

    fn size(&self) -> u64 {
        self.inner.size()
    }

    fn access(&self) -> Access {
        let inner = self.inner.access();
        let block = self.block;
        Access { window: inner.window.next_multiple_of(block), gap: inner.gap.max(block), block, ..inner }
    }

    fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let end = check_range(self, offset, out.len())?;
        let blocks = offset - offset % self.block..end.next_multiple_of(self.block).min(self.size());
        if blocks == (offset..end) {
            return self.read_blocks(offset, out);
        }
        let mut whole = vec![0; (blocks.end - blocks.start) as usize];
        self.read_blocks(blocks.start, &mut whole)?;
        out.copy_from_slice(&whole[(offset - blocks.start) as usize..][..out.len()]);
        Ok(())
    }

    fn check_unread(&self, control: &Control) -> Result<()> {
        let access = self.access();
        let windows = self.checked.chunks((access.window / self.block) as usize).zip(0u64..);
        let unread: Vec<u64> = windows
            .filter(|(blocks, _)| !blocks.iter().all(|checked| checked.load(Relaxed)))
            .map(|(_, index)| index * access.window)
            .collect();
        let threads = control.threads_or(cores().min(8).max(access.depth));
        for_each_parallel(unread.into_iter(), threads, control, |buffer: &mut Vec<u8>, offset| {
            buffer.resize(access.window.min(self.size() - offset) as usize, 0);
            self.read_blocks(offset, buffer)
        })
    }

    fn wrapped(&self) -> Option<&dyn Blob> {
        Some(&*self.inner)
    }

    fn has_checksums(&self) -> bool {
        true
    }
}
