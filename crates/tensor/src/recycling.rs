//! Freed memory that is kept for reuse. The system may still take it back whenever it runs short.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Mutex;

use memmap2::{MmapMut, UncheckedAdvice};

const MOST_BYTES: usize = 512 << 20;
const MOST_MAPS: usize = 128;

/// Oldest first. Nobody waits for this lock, as a forked child may find it taken for good.
static FREED: Mutex<VecDeque<(MmapMut, Range<usize>)>> = Mutex::new(VecDeque::new());

/// A map, and a range of `len` bytes in it.
pub(crate) fn take(len: u64) -> Option<(MmapMut, Range<usize>)> {
    let mut freed = FREED.try_lock().ok()?;
    let place = freed.iter().rposition(|(_, used)| used.len() as u64 == len)?;
    freed.remove(place)
}

pub(crate) fn give(map: MmapMut, used: Range<usize>) {
    // SAFETY: nothing borrows the map, and its next user writes each byte before reading it.
    if map.len() > MOST_BYTES || unsafe { map.unchecked_advise(UncheckedAdvice::Free) }.is_err() {
        return;
    }
    let Ok(mut freed) = FREED.try_lock() else { return };
    freed.push_back((map, used));
    while freed.len() > MOST_MAPS || freed.iter().map(|(map, _)| map.len()).sum::<usize>() > MOST_BYTES {
        freed.pop_front();
    }
}
