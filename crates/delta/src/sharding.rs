use serde::{Deserialize, Serialize};
use weightplane_base::Result;

use crate::{KeySummary, TableError};

/// The ways to take a key modulo the number of ranks. They differ only for negative keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Modulo {
    /// `key % world` as Python computes it.
    Python,
    /// `abs(key) % world`, by which RecSDK routes a key in training.
    Recsdk,
    /// The key's bits as an unsigned number, by which RecSDK's own restore filters.
    Unsigned,
}

impl Modulo {
    pub(crate) const ALL: [Self; 3] = [Self::Python, Self::Recsdk, Self::Unsigned];

    /// The rank that owns `key`.
    pub fn owner(self, key: i64, world: usize) -> usize {
        (match self {
            Self::Python => key.rem_euclid(world as i64) as u64,
            Self::Recsdk => key.unsigned_abs() % world as u64,
            Self::Unsigned => key as u64 % world as u64,
        }) as usize
    }
}

/// Which rank gets which keys of a table.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Sharding {
    /// By remainder.
    Modulo(Modulo),
    /// By range: rank `r` has the keys from bound `r - 1` up to, but without, bound `r`.
    Ranges(Vec<i64>),
    /// Every rank has every key.
    Replicated,
}

/// The keys of one rank.
#[derive(Clone, Copy, Debug)]
pub struct Ownership {
    /// Both ends are included.
    range: (i128, i128),
    remainder: Option<(Modulo, usize, usize)>,
}

impl Ownership {
    /// Every key.
    pub const ALL: Self = Self { range: (i64::MIN as i128, i64::MAX as i128), remainder: None };

    /// The keys that `sharding` gives to `rank`, which is below `world`.
    pub fn new(sharding: &Sharding, rank: usize, world: usize) -> Result<Self> {
        match sharding {
            Sharding::Modulo(rule) if world > 1 => {
                Ok(Self { remainder: Some((*rule, rank, world)), ..Self::ALL })
            }
            Sharding::Modulo(_) | Sharding::Replicated => Ok(Self::ALL),
            Sharding::Ranges(bounds) if bounds.len() + 1 == world && bounds.is_sorted() => {
                let first = rank.checked_sub(1).map_or(i64::MIN, |before| bounds[before]);
                let last = bounds.get(rank).map_or(i64::MAX.into(), |&end| i128::from(end) - 1);
                Ok(Self { range: (first.into(), last), remainder: None })
            }
            Sharding::Ranges(bounds) => Err(TableError::BadBounds { world, bounds: bounds.clone() }.into()),
        }
    }

    pub(crate) fn is_all(&self) -> bool {
        self.range == Self::ALL.range && self.remainder.is_none()
    }

    pub(crate) fn has(&self, key: i64) -> bool {
        (self.range.0..=self.range.1).contains(&key.into())
            && self.remainder.is_none_or(|(rule, rank, world)| rule.owner(key, world) == rank)
    }

    /// Whether a segment with these keys can have any of this rank's, and so must be read.
    pub fn may_have(&self, keys: &KeySummary) -> bool {
        // Both remainders fix the one by any common divisor of the two worlds, and must agree on it.
        let is_of_another = |(rule, rank, world): (Modulo, usize, usize)| {
            let common = greatest_common_divisor(world, keys.world.max(1));
            keys.rules.contains(&rule) && keys.rank % common != rank % common
        };
        self.range.0 <= keys.last.into()
            && self.range.1 >= keys.first.into()
            && !self.remainder.is_some_and(is_of_another)
    }
}

fn greatest_common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}
