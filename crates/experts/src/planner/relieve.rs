//! The local search that brings every GPU under a target with few copies.

use super::board::Board;
use super::fill::{index, key};
use super::level::TINY;
use super::recount::Recount;

#[derive(Clone, Copy)]
pub(super) enum Step {
    Swap(usize, usize),
    Reassign { slot: usize, expert: i32 },
}

/// The best step so far, by the strain that it removes for each copy.
#[derive(Default)]
pub(super) struct Best {
    pub(super) step: Option<Step>,
    pub(super) score: f64,
}

impl Best {
    pub(super) fn score(gain: f64, copies: i32) -> f64 {
        // A step that copies nothing still should not win with a trifling gain.
        gain / f64::from(copies).max(0.4)
    }
}

/// How much a GPU's load is in need of relief.
#[derive(Clone, Copy)]
pub(super) struct Strain {
    target: f64,
    /// What being over the target costs in itself: it will take a step, however small the excess.
    toll: f64,
}

impl Strain {
    pub(super) fn of(self, load: f64) -> f64 {
        if load > self.target { load - self.target + self.toll } else { 0.0 }
    }
}

impl Board<'_> {
    /// Takes up to `steps` steps to bring all GPUs to `target`, and says whether they are there.
    /// `may_recount` lets it change the experts' numbers of replicas.
    pub(super) fn relieve(&mut self, target: f64, may_recount: bool, steps: usize) -> bool {
        let excess = self.totals.iter().filter(|&&load| load > target).map(|load| load - target);
        let toll = excess.clone().sum::<f64>() / excess.count().max(1) as f64;
        let strain = Strain { target, toll };
        for _ in 0..steps {
            let over = self.totals.iter().enumerate().filter(|(_, load)| **load > target);
            let mut over: Vec<_> = over.map(|(gpu, &load)| key(load, gpu)).collect();
            over.sort_unstable();
            let recount = (may_recount && !over.is_empty()).then(|| Recount::new(self, strain));
            let step = over.into_iter().rev().take(4).map(index).find_map(|hot| {
                let mut best = Best::default();
                recount.iter().for_each(|recount| recount.offer(hot, &mut best));
                self.offer_swaps(hot, strain, &mut best);
                best.step
            });
            match step {
                Some(Step::Swap(a, b)) => self.swap(a, b),
                Some(Step::Reassign { slot, expert }) => self.reassign(slot, expert),
                None => break,
            }
        }
        self.top() <= target
    }

    fn offer_swaps(&self, hot: usize, strain: Strain, best: &mut Best) {
        let (load, before) = (self.totals[hot], strain.of(self.totals[hot]));
        let is_touched = |gpu: usize| self.pool.slots_of(gpu).any(|slot| self.is_copy(slot));
        let hot_is_touched = is_touched(hot);
        for (cool, &other) in self.totals.iter().enumerate().filter(|(_, other)| **other < strain.target) {
            let fewest = 2 - i32::from(hot_is_touched) - i32::from(is_touched(cool));
            let (gap, room) = (load - other, strain.target - other);
            let bonus = gap * gap / 4.0;
            // What a swap must gain to be worth a closer look.
            let needed = (best.score / Best::score(1.0, fewest) - bonus).max(TINY);
            if needed > if room < load - strain.target { room } else { before } {
                continue;
            }
            let theirs = self.pool.slots_of(cool);
            for from in self.pool.slots_of(hot) {
                for (to, share) in theirs.clone().zip(&self.shares[theirs.clone()]) {
                    let shift = self.shares[from] - share;
                    let gain = before - strain.of(load - shift) - strain.of(other + shift);
                    if gain < needed {
                        continue;
                    }
                    // Of equal gains, the one that leaves the two closest stands more drift.
                    let gain = gain + shift * (gap - shift);
                    if Best::score(gain, fewest) > best.score {
                        let score = Best::score(
                            gain,
                            self.price(to, self.slots[from]) + self.price(from, self.slots[to]),
                        );
                        if score > best.score && self.may_swap(from, to) {
                            *best = Best { step: Some(Step::Swap(from, to)), score };
                        }
                    }
                }
            }
        }
    }

    /// The copies that are added, or saved, by putting `expert` in `slot`.
    pub(super) fn price(&self, slot: usize, expert: i32) -> i32 {
        i32::from(!self.has_lost(slot / self.pool.per_gpu, expert)) - i32::from(self.is_copy(slot))
    }

    /// Undoes the copies that later steps have made needless.
    pub(super) fn retract(&mut self, target: f64) {
        let per_gpu = self.pool.per_gpu;
        for slot in 0..self.slots.len() {
            let (old, gpu) = (self.pool.origin[slot], slot / per_gpu);
            if old < 0 || !self.is_copy(slot) || !self.admits(gpu, old) {
                continue;
            }
            let mut places =
                (0..self.slots.len()).filter(|&other| self.slots[other] == old && self.is_copy(other));
            let fits = |&other: &usize| {
                let shift = self.shares[other] - self.shares[slot];
                self.totals[gpu] + shift <= target
                    && self.totals[other / per_gpu] - shift <= target
                    && self.may_swap(slot, other)
            };
            if let Some(other) = places.find(fits) {
                self.swap(slot, other);
            } else if self.replicas[self.slots[slot] as usize] > 1 {
                let copy = self.slots[slot];
                self.reassign(slot, old);
                if self.top() > target {
                    self.reassign(slot, copy);
                }
            }
        }
    }
}
