use std::ops::{Deref, DerefMut, Range};

use memmap2::MmapMut;
use rustix::mm::{Advice, madvise};
use weightplane_base::Result;

use crate::{TensorError, recycling};

const HUGE_PAGE: usize = 2 << 20;

/// An empty vector for a long list, in huge pages where they are offered.
pub fn long_list<T>(capacity: usize) -> Vec<T> {
    let mut list = Vec::with_capacity(capacity);
    let (start, len) = (list.as_mut_ptr() as *mut u8, capacity * size_of::<T>());
    let skip = start.align_offset(HUGE_PAGE);
    if let Some(rest) = len.checked_sub(skip).filter(|&rest| rest >= HUGE_PAGE) {
        // SAFETY: the range is within the allocation, and this is only a hint.
        let _ = unsafe { madvise(start.add(skip).cast(), rest - rest % HUGE_PAGE, Advice::LinuxHugepage) };
    }
    list
}

/// Host memory straight from the system: aligned for direct I/O, and in huge pages where
/// they are offered, since page faults cost a load more than its copying does.
pub struct Pages {
    /// `None` only once this is being dropped.
    map: Option<MmapMut>,
    used: Range<usize>,
    is_recycled: bool,
}

impl Pages {
    /// Allocates `len` bytes of zeros.
    pub fn zeroed(len: u64) -> Result<Self> {
        let bytes = len;
        let len = usize::try_from(len).unwrap_or(usize::MAX);
        let slack = if len >= HUGE_PAGE { HUGE_PAGE } else { 0 };
        let map = MmapMut::map_anon(len.saturating_add(slack))
            .map_err(|cause| TensorError::Allocation { bytes, cause })?;
        let start = if slack > 0 { map.as_ptr().align_offset(HUGE_PAGE) } else { 0 };
        if slack > 0 {
            // Only a hint: small pages work as well, more slowly.
            let _ = map.advise_range(memmap2::Advice::HugePage, start, len);
        }
        Ok(Self { map: Some(map), used: start..start + len, is_recycled: false })
    }

    /// `len` bytes for work that is repeated with the same sizes: memory that such work has freed, if there
    /// is any, since zeroing new pages can take as long as the work. Write each byte before reading it.
    pub fn recycled(len: u64) -> Result<Self> {
        let mut pages = match recycling::take(len) {
            Some((map, used)) => Self { map: Some(map), used, is_recycled: false },
            None => Self::zeroed(len)?,
        };
        pages.is_recycled = true;
        Ok(pages)
    }

    /// Keeps new pages from being shared with a forked child. A device that has pinned one would go on
    /// using it after a write here had moved this process to a copy.
    pub fn keep_from_children(&mut self) -> Result<()> {
        let (start, len) = (self.as_mut_ptr().cast(), self.len());
        // SAFETY: these pages are ours. A child gets zeros in their place, or on an old kernel nothing.
        let advise = |advice| unsafe { madvise(start, len, advice) };
        let kept = advise(Advice::LinuxWipeOnFork).or_else(|_| advise(Advice::LinuxDontFork));
        Ok(kept.map_err(|cause| TensorError::Allocation { bytes: len as u64, cause: cause.into() })?)
    }

    /// Maps all of `file`, copy-on-write: its pages are the page cache's until they are written.
    ///
    /// # Safety
    /// The file must not be written or truncated while the pages, or buffers of them, live.
    pub unsafe fn of_file(file: &std::fs::File) -> std::io::Result<Self> {
        // SAFETY: the caller keeps the file as it is.
        let map = unsafe { memmap2::MmapOptions::new().no_reserve_swap().map_copy(file) }?;
        Ok(Self { used: 0..map.len(), map: Some(map), is_recycled: false })
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        if let Some(map) = self.map.take().filter(|_| self.is_recycled) {
            recycling::give(map, self.used.clone());
        }
    }
}

impl Deref for Pages {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.map.as_deref().unwrap_or_default()[self.used.clone()]
    }
}

impl DerefMut for Pages {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.map.as_deref_mut().unwrap_or_default()[self.used.clone()]
    }
}
