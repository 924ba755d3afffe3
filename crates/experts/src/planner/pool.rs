//! The order in which the searches are tried on one pool.

use super::board::{Board, Pool};
use super::fill::{index, key};
use super::matching::match_by_overlap;
use crate::{EMPTY, Table};

/// A plan from scratch stops this close to an even load.
const CLOSE_ENOUGH: f64 = 1.001;
/// This far from an even load, it tries fewer replicas of the hot experts.
const COARSE: f64 = 1.05;
/// Pairs of slots that a plan from scratch may try, for each slot.
const EFFORT: usize = 24;

impl Pool {
    fn dealt(&self) -> Board<'_> {
        self.fill(vec![EMPTY; self.origin.len()], &self.best_counts())
    }

    /// The top load that the engines' greedy planner reaches.
    pub(super) fn greedy_top(&self) -> f64 {
        Self { allows_twins: true, ..self.blank() }.dealt().top()
    }

    fn blank(&self) -> Self {
        Self { origin: vec![EMPTY; self.origin.len()], ..self.clone() }
    }

    /// A plan from scratch. `is_idle` keeps the numbers of replicas within one of each other.
    pub(super) fn fresh(&self, is_idle: bool) -> Board<'_> {
        let experts = self.loads.len();
        if self.per_gpu >= experts && !is_idle {
            let slots = (0..self.origin.len()).map(|slot| (slot % self.per_gpu % experts) as i32);
            return Board::new(self, slots.collect());
        }
        let (mut board, mean) = (self.dealt(), self.mean());
        // Even a good greedy plan is improved, to make up for the twins that the engines' may have.
        let enough = (mean * CLOSE_ENOUGH).min(mean + (board.top() - mean) / 3.0);
        let effort = EFFORT * self.origin.len().max(256);
        board.level(enough, effort);
        if is_idle {
            return board;
        }
        if board.top() > mean * COARSE
            && let Some(counts) = self.sparing_counts()
        {
            let mut trial = self.fill(vec![EMPTY; self.origin.len()], &counts);
            trial.level(enough, effort);
            board = if trial.top() < board.top() { trial } else { board };
        }
        let mut rounds = (512 / self.origin.len()).clamp(1, 32);
        if self.per_gpu == 2 {
            (board, rounds) = (self.with_lighter_partners(board), rounds / 2);
        }
        // Where the replicas are too coarse to pack well, other numbers of them may do better.
        for _ in 0..rounds {
            let (top, mut trial) = (board.top(), board.clone());
            if top < enough * 1.01 || !trial.relieve(top * 0.998, true, 4) {
                break;
            }
            board = trial;
        }
        board.perfect(0.0);
        board
    }

    /// In pairs, the heaviest replicas want the lightest partners. Splitting the lighter expert of the
    /// hottest GPU makes more of those, but changes so many pairs that no local step finds it.
    fn with_lighter_partners<'a>(&'a self, board: Board<'a>) -> Board<'a> {
        let hottest =
            board.totals.iter().enumerate().map(|(gpu, &load)| key(load, gpu)).max().map_or(0, index);
        let lighter = self.slots_of(hottest).map(|slot| key(board.shares[slot], slot)).min().map_or(0, index);
        let (expert, mut counts) = (board.slots[lighter] as usize, board.replicas.clone());
        let spare = (0..counts.len()).filter(|&other| counts[other] > 1 && other != expert);
        let giver = spare.map(|other| key(self.loads[other] / f64::from(counts[other] - 1), other)).min();
        let Some(giver) = giver.map(index).filter(|_| counts[expert] < self.most_replicas()) else {
            return board;
        };
        counts[giver] -= 1;
        counts[expert] += 1;
        let trial = self.fill(vec![EMPTY; self.origin.len()], &counts);
        if trial.top() < board.top() { trial } else { board }
    }

    /// The placement nearest to the old one with no GPU over `target`. There is one if a plan from
    /// scratch is within the target.
    pub(super) fn replan(&self, target: f64) -> Option<Board<'_>> {
        let repaired = self.repaired();
        let mut board = match repaired.top() <= target {
            true => repaired,
            false => self.search(repaired, target),
        };
        board.perfect(target);
        (board.top() <= target).then_some(board)
    }

    fn search<'a>(&'a self, repaired: Board<'a>, target: f64) -> Board<'a> {
        let steps = 4 * self.gpus + 16;
        let reach = |mut board: Board<'a>, may_recount: bool| {
            if !board.relieve(target, may_recount, steps) {
                board.level(target, 16 * steps * self.origin.len());
                board.relieve(target, true, steps).then_some(())?;
            }
            board.retract(target);
            Some(board)
        };
        if let Some(board) =
            reach(repaired, true).or_else(|| reach(self.fill(self.kept(), &self.best_counts()), false))
        {
            return board;
        }
        let blank = self.blank();
        let fresh = blank.fresh(false);
        let counts = self.fill(self.kept(), &fresh.replicas);
        reach(counts, false).unwrap_or_else(|| {
            let mut board = self.relabelled(&fresh.slots);
            if board.top() <= target {
                board.retract(target);
            }
            board
        })
    }

    /// `slots`, with each GPU's experts given to the GPU that has most of them now.
    fn relabelled(&self, slots: &[i32]) -> Board<'_> {
        let holders = Table::of(&self.origin, self.loads.len());
        let shared = slots.iter().enumerate().flat_map(|(slot, &expert)| {
            let old = holders.slots_of(expert as usize).iter();
            old.map(move |&old| (old as usize / self.per_gpu, slot / self.per_gpu))
        });
        let matched = match_by_overlap(self.gpus, shared.collect(), |_, _| true);
        Board::new(self, matched.into_iter().flat_map(|gpu| &slots[self.slots_of(gpu)]).copied().collect())
    }
}
