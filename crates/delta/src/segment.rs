use serde::{Deserialize, Serialize};

use crate::{Column, Modulo};

/// Each array of a segment starts on a multiple of this.
pub(crate) const ALIGN: u64 = 64;
pub(crate) const KEY_BYTES: u64 = 8;

/// What a segment's file holds: its keys in ascending order, its removed keys likewise, and then the
/// rows of each column.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Segment {
    /// The number of rows.
    pub rows: u64,
    /// The number of removed keys.
    pub removed: u64,
    /// What is known of both kinds of key.
    pub keys: KeySummary,
}

/// Enough about some keys to pass over them unread.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeySummary {
    /// The least.
    pub first: i64,
    /// The greatest.
    pub last: i64,
    /// The rank that wrote them.
    pub rank: usize,
    /// The number of ranks then.
    pub world: usize,
    /// The rules by which they all belong to that rank.
    pub rules: Vec<Modulo>,
}

impl Segment {
    /// For ascending `keys` and `removed`. `None` if there is neither.
    pub(crate) fn of(keys: &[i64], removed: &[i64], rank: usize, world: usize) -> Option<Self> {
        let first = *keys.first().into_iter().chain(removed.first()).min()?;
        let last = *keys.last().into_iter().chain(removed.last()).max()?;
        let holds = |rule: &Modulo| {
            world == 1 || keys.iter().chain(removed).all(|&key| rule.owner(key, world) == rank)
        };
        let rules = match first {
            ..0 => Modulo::ALL.into_iter().filter(holds).collect(),
            _ if holds(&Modulo::Python) => Modulo::ALL.into(),
            _ => Vec::new(),
        };
        Some(Self {
            rows: keys.len() as u64,
            removed: removed.len() as u64,
            keys: KeySummary { first, last, rank, world, rules },
        })
    }

    /// Where each array starts, and then where the last one ends.
    pub(crate) fn offsets(&self, columns: &[Column]) -> Vec<u64> {
        let keys = [self.rows, self.removed].map(|count| count.saturating_mul(KEY_BYTES));
        let sizes =
            keys.into_iter().chain(columns.iter().map(|column| column.row_bytes().saturating_mul(self.rows)));
        let (mut offsets, mut end) = (Vec::new(), 0u64);
        for size in sizes {
            let start = end.checked_next_multiple_of(ALIGN).unwrap_or(u64::MAX);
            offsets.push(start);
            end = start.saturating_add(size);
        }
        offsets.push(end);
        offsets
    }
}
