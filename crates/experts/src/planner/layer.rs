//! Plans one layer: its groups go to sites, and each site is a pool.

use super::board::{Board, Pool};
use super::sites::{Homes, Sites};
use crate::EMPTY;

/// One layer's loads, scaled so that the mean GPU has 1.
pub(super) struct Layer<'a> {
    sites: &'a Sites,
    loads: Vec<f64>,
    group_loads: Vec<f64>,
    pub(super) is_idle: bool,
}

/// A placement of one layer.
#[derive(Clone)]
pub(super) struct Outcome {
    pub(super) slots: Vec<i32>,
    pub(super) top: f64,
    pub(super) copies: usize,
    homes: Homes,
}

impl<'a> Layer<'a> {
    pub(super) fn new(sites: &'a Sites, loads: &[f64]) -> Self {
        /// So that experts with no load are spread out too.
        const LEAST: f64 = 1e-13;
        let (total, gpus) =
            (loads.iter().sum::<f64>(), sites.gpus.iter().map(Vec::len).sum::<usize>() as f64);
        let is_idle = total == 0.0;
        let scaled =
            |load: &f64| if is_idle { gpus / loads.len() as f64 } else { (load / total * gpus).max(LEAST) };
        let loads: Vec<_> = loads.iter().map(scaled).collect();
        let group_loads = loads.chunks_exact(sites.group_size).map(|group| group.iter().sum()).collect();
        Self { sites, loads, group_loads, is_idle }
    }

    /// A plan from scratch.
    pub(super) fn fresh(&self) -> Outcome {
        let pack = |homes: &Homes| self.solve(homes, None, |pool| Some(pool.fresh(self.is_idle))).0;
        let greedy = self.sites.greedy(&self.group_loads);
        let mut homes = greedy.clone();
        while self.sites.improve(&mut homes, &self.group_loads) {}
        let best = pack(&homes);
        // Nodes with more even sums may still pack worse.
        let other = (homes != greedy && best.top > self.sites.bound(&greedy, &self.group_loads))
            .then(|| pack(&greedy));
        other.filter(|other| other.top < best.top).unwrap_or(best)
    }

    /// The top load that the engines' greedy planner reaches.
    pub(super) fn greedy_top(&self) -> f64 {
        let homes = self.sites.greedy(&self.group_loads);
        (0..self.sites.gpus.len())
            .map(|site| self.pool(&homes, site, None).0.greedy_top())
            .fold(0.0, f64::max)
    }

    /// About the lowest top load that is cheap to reach with the groups where `current` has them.
    pub(super) fn top_if_groups_stay(&self, current: &[i32]) -> f64 {
        const SLACK: f64 = 1.004;
        if self.sites.is_by_node {
            self.sites.bound(&self.sites.held(current), &self.group_loads) * SLACK
        } else {
            0.0
        }
    }

    /// `current`, made valid with the fewest copies.
    pub(super) fn repaired(&self, current: &[i32]) -> Outcome {
        self.solve(&self.sites.held(current), Some(current), |pool| pool.replan(f64::INFINITY)).0
    }

    /// The placement nearest to `current` with no GPU over `target`, which `fresh` must meet.
    pub(super) fn replan(&self, current: &[i32], target: f64, fresh: &Outcome) -> Outcome {
        // The same loads, added up in another order, must not miss the target.
        let target = target * (1.0 + 1e-12);
        let attempt = |homes: &Homes| self.solve(homes, Some(current), |pool| pool.replan(target));
        let held = self.sites.held(current);
        let mut homes = held.clone();
        // Moving a group copies all its experts, so each swap of two is a last resort.
        let mut are_untried = self.sites.is_by_node;
        while are_untried {
            if self.sites.bound(&homes, &self.group_loads) <= target
                && let (outcome, true) = attempt(&homes)
            {
                return outcome;
            }
            are_untried = self.sites.improve(&mut homes, &self.group_loads);
        }
        attempt(&self.sites.relabelled(&fresh.homes, &held)).0
    }

    /// Places each site's pool with `place`, and says whether it found a way for all. Where it does
    /// not, the pool is only repaired.
    fn solve(
        &self,
        homes: &Homes,
        current: Option<&[i32]>,
        place: impl Fn(&Pool) -> Option<Board>,
    ) -> (Outcome, bool) {
        let Sites { gpus, per_gpu, width, .. } = self.sites;
        let mut outcome = Outcome { slots: vec![EMPTY; *width], top: 0.0, copies: 0, homes: homes.clone() };
        let mut is_solved = true;
        for (site, gpus) in gpus.iter().enumerate() {
            let (pool, experts) = self.pool(homes, site, current);
            let board = is_solved.then(|| place(&pool)).flatten();
            is_solved = board.is_some();
            let board = board.unwrap_or_else(|| pool.repaired());
            for (gpu, held) in gpus.iter().zip(board.slots.chunks_exact(*per_gpu)) {
                let slots = outcome.slots[gpu * per_gpu..].iter_mut();
                slots.zip(held).for_each(|(slot, &expert)| *slot = experts[expert as usize] as i32);
            }
            outcome.top = outcome.top.max(board.top());
            outcome.copies += board.copies();
        }
        (outcome, is_solved)
    }

    /// The pool of `site`, and the layer's number for each of its experts.
    fn pool(&self, homes: &Homes, site: usize, current: Option<&[i32]>) -> (Pool, Vec<usize>) {
        let (gpus, per_gpu, size) = (&self.sites.gpus[site], self.sites.per_gpu, self.sites.group_size);
        let groups = (0..homes.len()).filter(|&group| homes[group] == site);
        let experts: Vec<_> = groups.flat_map(|group| group * size..(group + 1) * size).collect();
        let origin = current.map_or_else(
            || vec![EMPTY; gpus.len() * per_gpu],
            |current| {
                let mut numbers = vec![EMPTY; self.loads.len()];
                experts.iter().zip(0..).for_each(|(&expert, number)| numbers[expert] = number);
                let held = gpus.iter().flat_map(|gpu| &current[gpu * per_gpu..][..per_gpu]);
                held.map(|&expert| if expert == EMPTY { EMPTY } else { numbers[expert as usize] }).collect()
            },
        );
        let loads = experts.iter().map(|&expert| self.loads[expert]).collect();
        (Pool { loads, gpus: gpus.len(), per_gpu, origin, allows_twins: per_gpu > experts.len() }, experts)
    }
}
