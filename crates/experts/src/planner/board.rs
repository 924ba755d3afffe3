//! The state that the searches work on.

use std::ops::Range;

use crate::EMPTY;
use crate::placement::{replica_counts, top};

/// Some experts and the GPUs that must hold them: all of a layer, or one node's part of it. Both
/// are numbered from 0, and loads are scaled so that the layer's mean GPU has 1.
#[derive(Clone)]
pub(super) struct Pool {
    pub(super) loads: Vec<f64>,
    pub(super) gpus: usize,
    pub(super) per_gpu: usize,
    /// What the slots hold now. Anything else that ends up on a GPU is a copy.
    pub(super) origin: Vec<i32>,
    /// Whether a GPU may hold an expert twice.
    pub(super) allows_twins: bool,
}

impl Pool {
    pub(super) fn slots_of(&self, gpu: usize) -> Range<usize> {
        gpu * self.per_gpu..(gpu + 1) * self.per_gpu
    }

    pub(super) fn most_replicas(&self) -> u32 {
        (if self.allows_twins { self.origin.len() } else { self.gpus }) as u32
    }

    pub(super) fn mean(&self) -> f64 {
        self.loads.iter().sum::<f64>() / self.gpus as f64
    }
}

/// A placement of a pool in which every slot is filled, and every expert that has stayed on its GPU
/// has its old slot.
#[derive(Clone)]
pub(super) struct Board<'a> {
    pub(super) pool: &'a Pool,
    pub(super) slots: Vec<i32>,
    /// By expert.
    pub(super) replicas: Vec<u32>,
    /// The load on each slot.
    pub(super) shares: Vec<f64>,
    /// The load on each GPU.
    pub(super) totals: Vec<f64>,
}

impl<'a> Board<'a> {
    pub(super) fn new(pool: &'a Pool, slots: Vec<i32>) -> Self {
        let replicas = replica_counts(&slots, pool.loads.len());
        let (shares, totals) = (vec![0.0; slots.len()], vec![0.0; pool.gpus]);
        let mut board = Self { pool, slots, replicas, shares, totals };
        (0..pool.gpus).for_each(|gpu| board.settle(gpu));
        board
    }

    pub(super) fn top(&self) -> f64 {
        top(&self.totals)
    }

    pub(super) fn is_copy(&self, slot: usize) -> bool {
        self.slots[slot] != self.pool.origin[slot]
    }

    pub(super) fn copies(&self) -> usize {
        (0..self.slots.len()).filter(|&slot| self.is_copy(slot)).count()
    }

    /// Whether `gpu` had `expert` and lost it, so that putting it back costs no copy.
    pub(super) fn has_lost(&self, gpu: usize, expert: i32) -> bool {
        self.pool.slots_of(gpu).any(|slot| self.pool.origin[slot] == expert && self.is_copy(slot))
    }

    pub(super) fn admits(&self, gpu: usize, expert: i32) -> bool {
        self.pool.allows_twins || !self.slots[self.pool.slots_of(gpu)].contains(&expert)
    }

    /// Whether two slots of different GPUs may exchange their experts.
    pub(super) fn may_swap(&self, a: usize, b: usize) -> bool {
        let per_gpu = self.pool.per_gpu;
        self.admits(a / per_gpu, self.slots[b]) && self.admits(b / per_gpu, self.slots[a])
    }

    pub(super) fn swap(&mut self, a: usize, b: usize) {
        self.slots.swap(a, b);
        self.settle(a / self.pool.per_gpu);
        self.settle(b / self.pool.per_gpu);
    }

    /// Gives `slot`, whose expert has another replica, to `expert`.
    pub(super) fn reassign(&mut self, slot: usize, expert: i32) {
        let dropped = std::mem::replace(&mut self.slots[slot], expert);
        self.replicas[dropped as usize] -= 1;
        self.replicas[expert as usize] += 1;
        for other in 0..self.slots.len() {
            if self.slots[other] == dropped || self.slots[other] == expert {
                self.settle(other / self.pool.per_gpu);
            }
        }
    }

    /// Puts the experts of `gpu` back in their old slots, and adds up its load.
    fn settle(&mut self, gpu: usize) {
        let range = self.pool.slots_of(gpu);
        for slot in range.clone() {
            let old = self.pool.origin[slot];
            if old != EMPTY
                && self.is_copy(slot)
                && let Some(other) =
                    range.clone().find(|&other| self.slots[other] == old && self.is_copy(other))
            {
                self.slots.swap(slot, other);
            }
        }
        for slot in range.clone() {
            let expert = self.slots[slot] as usize;
            self.shares[slot] = self.pool.loads[expert] / f64::from(self.replicas[expert]);
        }
        self.totals[gpu] = self.shares[range].iter().sum();
    }
}
