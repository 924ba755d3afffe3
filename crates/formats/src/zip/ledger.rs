//! Works out the CRC-32 of entries whose bytes pass by in parts, in any order, on any thread. The
//! CRC of a whole is the XOR of those of its parts, each shifted by the length of what follows it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crc32fast::Hasher;
use smallvec::SmallVec;

/// The CRC of one entry, as far as it is known.
pub(super) struct Account {
    /// Where the entry's data is in the file.
    pub(super) range: Range<u64>,
    tally: Mutex<Tally>,
}

#[derive(Default)]
struct Tally {
    /// The ends, by their starts, of the parts that some thread has taken on. Bytes may pass by
    /// more than once, but must be counted once.
    claimed: BTreeMap<u64, u64>,
    counted: u64,
    crc: u32,
}

type Parts = SmallVec<[Range<u64>; 1]>;

impl Account {
    pub(super) fn new(range: Range<u64>) -> Self {
        Self { range, tally: Mutex::default() }
    }

    fn tally(&self) -> MutexGuard<'_, Tally> {
        self.tally.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn is_complete(&self, tally: &Tally) -> bool {
        tally.counted == self.range.end - self.range.start
    }

    /// The CRC, once every byte has passed.
    pub(super) fn crc(&self) -> Option<u32> {
        let tally = self.tally();
        self.is_complete(&tally).then_some(tally.crc)
    }

    /// What has yet to pass of an entry that has passed in part.
    pub(super) fn remainder(&self) -> Parts {
        let tally = self.tally();
        if tally.claimed.is_empty() { Parts::new() } else { tally.unclaimed(self.range.clone()) }
    }

    /// Counts what is new and in this entry of `bytes`, which lie at `offset` and overlap it.
    pub(super) fn count(&self, offset: u64, bytes: &[u8]) {
        let overlap = offset.max(self.range.start)..(offset + bytes.len() as u64).min(self.range.end);
        let parts = match self.tally() {
            tally if self.is_complete(&tally) => return,
            mut tally => tally.claim(overlap),
        };
        for part in parts {
            let mut hasher = Hasher::new();
            hasher.update(&bytes[(part.start - offset) as usize..(part.end - offset) as usize]);
            hasher.combine(&Hasher::new_with_initial_len(0, self.range.end - part.end));
            let mut tally = self.tally();
            tally.crc ^= hasher.finalize();
            tally.counted += part.end - part.start;
            if self.is_complete(&tally) {
                tally.claimed = BTreeMap::new();
            }
        }
    }
}

impl Tally {
    /// The claims that overlap or touch `range`, last first.
    fn touching(&self, range: &Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let claims = self.claimed.range(..=range.end).rev().map(|(&start, &end)| start..end);
        claims.take_while(|claim| claim.end >= range.start)
    }

    fn unclaimed(&self, range: Range<u64>) -> Parts {
        let (mut parts, mut end) = (Parts::new(), range.end);
        for claim in self.touching(&range) {
            parts.push(claim.end..end);
            end = claim.start;
        }
        parts.push(range.start..end);
        parts.retain(|part| !part.is_empty());
        parts
    }

    /// Claims `range`, and returns the parts of it that were free.
    fn claim(&mut self, mut range: Range<u64>) -> Parts {
        let free = self.unclaimed(range.clone());
        for claim in self.touching(&range).collect::<Parts>() {
            self.claimed.remove(&claim.start);
            range = range.start.min(claim.start)..range.end.max(claim.end);
        }
        self.claimed.insert(range.start, range.end);
        free
    }
}

/// The positions of those `accounts`, sorted and apart, that overlap `len` bytes at `offset`.
pub(super) fn overlapping(accounts: &[Account], offset: u64, len: usize) -> Range<usize> {
    let first = accounts.partition_point(|account| account.range.end <= offset);
    first..accounts.partition_point(|account| account.range.start < offset + len as u64)
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn parts_in_any_order_and_overlap_give_the_crc_of_the_whole(
            file in vec(any::<u8>(), 300),
            reads in vec((20..250usize, 1..50usize), 1..20),
        ) {
            let account = Account::new(20..250);
            for (start, len) in reads {
                account.count(start as u64, &file[start..start + len]);
            }
            for part in account.remainder() {
                prop_assert_eq!(account.crc(), None);
                account.count(part.start, &file[part.start as usize..part.end as usize]);
            }
            prop_assert_eq!(account.crc(), Some(crc32fast::hash(&file[20..250])));
        }
    }
}
