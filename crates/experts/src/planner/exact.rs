//! Branch and bound for pools so small that one step of a local search is a large part of the load.

use super::board::{Board, Pool};
use super::level::TINY;
use crate::EMPTY;

const MOST_SLOTS: usize = 16;
const MOST_GPUS: usize = 6;
/// Sets of GPUs to try before settling for the best so far.
const EFFORT: usize = 50_000;

impl Board<'_> {
    /// Looks for a lower top load, down to `target`, and then for fewer copies.
    pub(super) fn perfect(&mut self, target: f64) {
        let pool = self.pool;
        if pool.origin.len() > MOST_SLOTS || pool.gpus > MOST_GPUS || pool.allows_twins {
            return;
        }
        let mut order: Vec<_> = (0..pool.loads.len()).collect();
        order.sort_by(|&a, &b| pool.loads[b].total_cmp(&pool.loads[a]));
        let mut had = vec![0; order.len()];
        for (slot, &expert) in pool.origin.iter().enumerate().filter(|(_, expert)| **expert != EMPTY) {
            had[expert as usize] |= 1 << (slot / pool.per_gpu);
        }
        let floor = target.max(pool.mean());
        let (top, copies) = (self.top().max(floor), self.copies() as u32);
        let sets = vec![0; order.len()];
        let mut search = Search { pool, order, had, floor, top, copies, sets, found: None, effort: EFFORT };
        search.place(0, [0.0; MOST_GPUS], [pool.per_gpu; MOST_GPUS], 0);
        let Some(sets) = search.found else { return };
        let sets = &sets;
        let held = |gpu: usize| (0..sets.len()).filter(move |&expert| sets[expert] >> gpu & 1 == 1);
        *self = Board::new(pool, (0..pool.gpus).flat_map(held).map(|expert| expert as i32).collect());
    }
}

/// Gives each expert, heaviest first, a set of GPUs as a mask.
struct Search<'a> {
    pool: &'a Pool,
    order: Vec<usize>,
    had: Vec<u32>,
    /// All top loads up to this one are equally good.
    floor: f64,
    /// Of the best placement so far.
    top: f64,
    copies: u32,
    sets: Vec<u32>,
    found: Option<Vec<u32>>,
    effort: usize,
}

impl Search<'_> {
    fn place(&mut self, depth: usize, totals: [f64; MOST_GPUS], room: [usize; MOST_GPUS], copies: u32) {
        let gpus = 0..self.pool.gpus;
        let (left, free) = (self.order.len() - depth, room[gpus.clone()].iter().sum::<usize>());
        let top = totals.iter().fold(self.floor, |top, &load| top.max(load));
        let may_win = top < self.top - TINY || (top <= self.top && copies < self.copies);
        if !may_win || free < left || room[gpus.clone()].iter().any(|&room| room > left) {
            return;
        }
        let Some(&expert) = self.order.get(depth) else {
            (self.top, self.copies, self.found) = (top, copies, Some(self.sets.clone()));
            return;
        };
        let open = gpus.clone().filter(|&gpu| room[gpu] > 0).fold(0u32, |mask, gpu| mask | 1 << gpu);
        // Counting from the old set tries the cheap ones first.
        let had = self.had[expert];
        for set in (0..1 << self.pool.gpus).map(|change| change ^ had) {
            if set == 0 || set & !open != 0 || set.count_ones() as usize > free + 1 - left {
                continue;
            }
            let Some(effort) = self.effort.checked_sub(1) else { return };
            let (mut totals, mut room) = (totals, room);
            for gpu in gpus.clone().filter(|gpu| set >> gpu & 1 == 1) {
                totals[gpu] += self.pool.loads[expert] / f64::from(set.count_ones());
                room[gpu] -= 1;
            }
            (self.effort, self.sets[expert]) = (effort, set);
            self.place(depth + 1, totals, room, copies + (set & !had).count_ones());
        }
    }
}
