//! Greedy replication and packing, around whatever is kept of the old placement.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;

use super::board::{Board, Pool};
use crate::EMPTY;
use crate::placement::replica_counts;

/// Orders by a load that is not negative, then by index. The index takes the place of the load's last
/// bits, so that sorts and heaps move single words.
pub(super) fn key(load: f64, index: usize) -> u64 {
    load.to_bits() & !0xffff | index as u64
}

pub(super) fn index(key: u64) -> usize {
    (key & 0xffff) as usize
}

impl Pool {
    /// Adds replicas where they lighten the heaviest share, or takes them where they are missed least,
    /// until `counts` fill the slots.
    pub(super) fn replicate(&self, mut counts: Vec<u32>) -> Vec<u32> {
        let share = |expert: usize, count: u32| key(self.loads[expert] / f64::from(count), expert);
        let (used, most) = (counts.iter().sum::<u32>() as usize, self.most_replicas());
        if used < self.origin.len() {
            let open = counts.iter().enumerate().filter(|(_, count)| **count < most);
            let mut heaviest: BinaryHeap<_> = open.map(|(expert, &count)| share(expert, count)).collect();
            for _ in used..self.origin.len() {
                let Some(mut first) = heaviest.peek_mut() else { break };
                let expert = index(*first);
                counts[expert] += 1;
                if counts[expert] < most {
                    *first = share(expert, counts[expert]);
                } else {
                    PeekMut::pop(first);
                }
            }
        }
        for _ in self.origin.len()..used {
            let spare = counts.iter().enumerate().filter(|(_, count)| **count > 1);
            let lightest = spare.map(|(expert, count)| share(expert, count - 1)).min();
            lightest.inspect(|&key| counts[index(key)] -= 1);
        }
        counts
    }

    /// The replica counts that make the heaviest share least.
    pub(super) fn best_counts(&self) -> Vec<u32> {
        self.replicate(vec![1; self.loads.len()])
    }

    /// The fewest replicas with no share over the mean, if there are slots for them; the lightest experts
    /// take the rest. When a few experts have most of the load, more of theirs would only meet on a GPU.
    pub(super) fn sparing_counts(&self) -> Option<Vec<u32>> {
        let (limit, most) = (self.mean() * (1.0 + 1e-6), self.most_replicas());
        let mut counts: Vec<_> =
            self.loads.iter().map(|load| ((load / limit).ceil() as u32).clamp(1, most)).collect();
        let spare = self.origin.len().checked_sub(counts.iter().sum::<u32>() as usize)?;
        let mut lightest: Vec<_> = self.loads.iter().enumerate().map(|(at, &load)| key(load, at)).collect();
        lightest.sort_unstable();
        lightest.truncate(counts.len().div_ceil(2));
        for expert in lightest.into_iter().map(index).cycle().take(spare) {
            counts[expert] += 1;
        }
        counts.iter().all(|&count| count <= most).then_some(counts)
    }

    /// The old placement without its twins.
    pub(super) fn kept(&self) -> Vec<i32> {
        let mut slots = self.origin.clone();
        let mut seen_on = vec![usize::MAX; self.loads.len()];
        for (slot, expert) in slots.iter_mut().enumerate().filter(|(_, expert)| **expert != EMPTY) {
            let gpu = slot / self.per_gpu;
            if std::mem::replace(&mut seen_on[*expert as usize], gpu) == gpu && !self.allows_twins {
                *expert = EMPTY;
            }
        }
        slots
    }

    /// The old placement, made valid with the fewest copies.
    pub(super) fn repaired(&self) -> Board<'_> {
        let slots = self.kept();
        let counts = replica_counts(&slots, self.loads.len()).into_iter().map(|count| count.max(1));
        self.fill(slots, &self.replicate(counts.collect()))
    }

    /// Brings `slots` to `counts` replicas. Surplus ones leave the hottest GPUs, and missing ones go,
    /// heaviest first, to the coolest GPU with room.
    pub(super) fn fill(&self, slots: Vec<i32>, counts: &[u32]) -> Board<'_> {
        let shares: Vec<_> =
            self.loads.iter().zip(counts).map(|(load, &count)| load / f64::from(count)).collect();
        let mut held = replica_counts(&slots, shares.len());
        let mut packing = Packing::new(self, slots, shares);
        for (expert, &count) in counts.iter().enumerate() {
            while held[expert] > count {
                packing.drop_from_hottest(expert as i32);
                held[expert] -= 1;
            }
        }
        let missing = (0..counts.len()).filter(|&expert| held[expert] < counts[expert]);
        let mut order: Vec<_> = missing.map(|expert| key(packing.shares[expert], expert)).collect();
        order.sort_unstable();

        let open = (0..self.gpus).filter(|&gpu| packing.room[gpu] > 0);
        let mut coolest: BinaryHeap<_> = open.map(|gpu| Reverse(key(packing.totals[gpu], gpu))).collect();
        let mut holders = Vec::new();
        for expert in order.into_iter().rev().map(index) {
            let may_meet_itself = counts[expert] > 1 && !self.allows_twins;
            let mut left = counts[expert] - held[expert];
            while left > 0
                && let Some(mut first) = coolest.peek_mut()
            {
                let gpu = index(first.0);
                if may_meet_itself && packing.holds(gpu, expert as i32) {
                    holders.push(index(PeekMut::pop(first).0));
                    continue;
                }
                packing.put(gpu, expert as i32);
                left -= 1;
                if packing.room[gpu] > 0 {
                    *first = Reverse(key(packing.totals[gpu], gpu));
                } else {
                    PeekMut::pop(first);
                }
            }
            (0..left).for_each(|_| packing.make_way(expert as i32, &holders));
            let open = holders.drain(..).filter(|&gpu| packing.room[gpu] > 0);
            coolest.extend(open.map(|gpu| Reverse(key(packing.totals[gpu], gpu))));
        }
        Board::new(self, packing.slots)
    }
}

/// A placement that still has empty slots.
struct Packing<'a> {
    pool: &'a Pool,
    slots: Vec<i32>,
    /// By expert.
    shares: Vec<f64>,
    totals: Vec<f64>,
    room: Vec<usize>,
}

impl<'a> Packing<'a> {
    /// Each GPU's empty slots come first. A [`Board`] restores the order.
    fn new(pool: &'a Pool, held: Vec<i32>, shares: Vec<f64>) -> Self {
        let (totals, room) = (vec![0.0; pool.gpus], vec![pool.per_gpu; pool.gpus]);
        let mut packing = Self { pool, slots: vec![EMPTY; held.len()], shares, totals, room };
        for (gpu, experts) in held.chunks_exact(pool.per_gpu).enumerate() {
            experts.iter().filter(|&&expert| expert != EMPTY).for_each(|&expert| packing.put(gpu, expert));
        }
        packing
    }

    fn holds(&self, gpu: usize, expert: i32) -> bool {
        self.slots[self.pool.slots_of(gpu)].contains(&expert)
    }

    fn put(&mut self, gpu: usize, expert: i32) {
        self.room[gpu] -= 1;
        self.slots[gpu * self.pool.per_gpu + self.room[gpu]] = expert;
        self.totals[gpu] += self.shares[expert as usize];
    }

    fn take(&mut self, slot: usize) -> i32 {
        let gpu = slot / self.pool.per_gpu;
        let first = gpu * self.pool.per_gpu + self.room[gpu];
        self.slots.swap(slot, first);
        let expert = std::mem::replace(&mut self.slots[first], EMPTY);
        self.room[gpu] += 1;
        self.totals[gpu] = (self.totals[gpu] - self.shares[expert as usize]).max(0.0);
        expert
    }

    fn drop_from_hottest(&mut self, expert: i32) {
        let own = (0..self.slots.len()).filter(|&slot| self.slots[slot] == expert);
        let hottest = own.map(|slot| key(self.totals[slot / self.pool.per_gpu], slot)).max();
        hottest.map(|key| self.take(index(key)));
    }

    /// Places `expert` when all GPUs with room, the `holders`, have it. Some full GPU lacks it, and has
    /// more experts than a holder, so it can pass one of them on.
    fn make_way(&mut self, expert: i32, holders: &[usize]) {
        let Some(&open) = holders.iter().find(|&&gpu| self.room[gpu] > 0) else { return };
        let full = (0..self.pool.gpus).filter(|&gpu| !self.holds(gpu, expert));
        let passable =
            full.flat_map(|gpu| self.pool.slots_of(gpu)).filter(|&slot| !self.holds(open, self.slots[slot]));
        let outcome = |slot: usize| {
            let passed = self.shares[self.slots[slot] as usize];
            let giver = self.totals[slot / self.pool.per_gpu] - passed + self.shares[expert as usize];
            key(giver.max(self.totals[open] + passed), slot)
        };
        let Some(slot) = passable.map(outcome).min().map(index) else { return };
        let passed = self.take(slot);
        self.put(open, passed);
        self.put(slot / self.pool.per_gpu, expert);
    }
}
