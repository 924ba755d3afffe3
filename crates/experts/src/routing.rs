use weightplane_base::Result;
use weightplane_tensor::{Dtype, Tensor};

use crate::error::{at_most, require};
use crate::loads::packed;
use crate::placement::replica_counts;
use crate::{EMPTY, ExpertsError, MAX_SLOTS};

pub(crate) fn check_picks(picks: &Tensor) -> Result<()> {
    let dtype = picks.dtype();
    Ok(require(matches!(dtype, Dtype::I32 | Dtype::I64), "picks", "int32 or int64", dtype.python_name())?)
}

/// Where each expert of one layer is, as three arrays that a kernel can use.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Table {
    counts: Vec<u32>,
    starts: Vec<u32>,
    slots: Vec<u32>,
    /// The number of slots, which stands for no slot.
    nowhere: u32,
}

impl Table {
    /// The table of one row of a placement, in which each of `experts` must have a slot.
    pub fn new(row: &[i32], experts: usize) -> Result<Self> {
        require(experts > 0, "experts", "at least 1", experts)?;
        at_most(row.len().max(experts), "slots in a layer", MAX_SLOTS)?;
        if let Some(&expert) = row.iter().find(|&&expert| !(EMPTY..experts as i32).contains(&expert)) {
            return Err(ExpertsError::NoSuchExpert { layer: 0, expert, last: experts - 1 }.into());
        }
        let table = Self::of(row, experts);
        match table.counts.iter().position(|&count| count == 0) {
            Some(expert) => Err(ExpertsError::NoSlot { layer: 0, expert }.into()),
            None => Ok(table),
        }
    }

    pub(crate) fn of(row: &[i32], experts: usize) -> Self {
        let counts = replica_counts(row, experts);
        let mut end = 0;
        let ends = counts.iter().map(|count| {
            end += count;
            end
        });
        let mut starts: Vec<u32> = ends.collect();
        let mut slots = vec![0; end as usize];
        for (slot, &expert) in row.iter().enumerate().rev().filter(|(_, expert)| **expert != EMPTY) {
            starts[expert as usize] -= 1;
            slots[starts[expert as usize] as usize] = slot as u32;
        }
        Self { counts, starts, slots, nowhere: row.len() as u32 }
    }

    /// The number of replicas of each expert.
    pub fn counts(&self) -> &[u32] {
        &self.counts
    }

    /// Where each expert's run of [`slots`](Self::slots) starts.
    pub fn starts(&self) -> &[u32] {
        &self.starts
    }

    /// The slots in use, by expert, and ascending for each.
    pub fn slots(&self) -> &[u32] {
        &self.slots
    }

    /// The slots that hold `expert`.
    pub fn slots_of(&self, expert: usize) -> &[u32] {
        &self.slots[self.starts[expert] as usize..][..self.counts[expert] as usize]
    }

    /// The slot for each of `picks`, which are 32- or 64-bit integers, in their shape and dtype. The
    /// `k`-th pick of an expert goes to its replica `(k + rank) % replicas`. A pick that is no
    /// expert's number gets the number of slots.
    pub fn route(&self, picks: &Tensor, rank: usize) -> Result<Tensor> {
        Ok(self.route_and_count(picks, rank)?.0)
    }

    /// Also gives the number of picks of each expert.
    pub(crate) fn route_and_count(&self, picks: &Tensor, rank: usize) -> Result<(Tensor, Vec<u64>)> {
        let dtype = picks.dtype();
        check_picks(picks)?;
        let mut ids = packed(picks)?.into_owned();
        let counts = if dtype == Dtype::I32 {
            self.replace::<4>(&mut ids, rank)
        } else {
            self.replace::<8>(&mut ids, rank)
        };
        Ok((Tensor::new(dtype, picks.shape(), ids)?, counts))
    }

    fn replace<const BYTES: usize>(&self, ids: &mut [u8], rank: usize) -> Vec<u64> {
        struct Turn {
            next: u32,
            start: u32,
            end: u32,
            picks: u64,
        }
        let first_turn = |(&start, &count): (&u32, &u32)| {
            let skipped = if count > 1 { rank % count as usize } else { 0 };
            Turn { next: start + skipped as u32, start, end: start + count, picks: 0 }
        };
        let mut turns: Vec<_> = self.starts.iter().zip(&self.counts).map(first_turn).collect();
        for id in ids.as_chunks_mut::<BYTES>().0 {
            // A negative id reads as a huge one.
            let mut wide = [0; 8];
            wide[..BYTES].copy_from_slice(id);
            let slot = turns.get_mut(u64::from_le_bytes(wide) as usize).map_or(self.nowhere, |turn| {
                let slot = self.slots[turn.next as usize];
                turn.next = if turn.next + 1 == turn.end { turn.start } else { turn.next + 1 };
                turn.picks += 1;
                slot
            });
            id.copy_from_slice(&u64::from(slot).to_le_bytes()[..BYTES]);
        }
        turns.iter().map(|turn| turn.picks).collect()
    }
}
