use super::board::Board;
use super::level::TINY;
use super::relieve::{Best, Step, Strain};
use crate::Table;

/// Finds a replica to give up for one of another expert. That is one copy, and it changes the load
/// on every GPU that holds either.
pub(super) struct Recount<'a> {
    board: &'a Board<'a>,
    strain: Strain,
    holders: Table,
}

/// What one more or one fewer replica does to an expert.
#[derive(Clone, Copy)]
struct Change {
    expert: i32,
    share: f64,
    /// On its other GPUs.
    gain: f64,
}

impl<'a> Recount<'a> {
    pub(super) fn new(board: &'a Board<'a>, strain: Strain) -> Self {
        Self { board, strain, holders: Table::of(&board.slots, board.replicas.len()) }
    }

    fn change(&self, expert: usize, replicas: u32, without: Option<usize>) -> Change {
        let Self { board, strain, .. } = self;
        let share = board.pool.loads[expert] / f64::from(replicas);
        let others = self.holders.slots_of(expert).iter().filter(|&&slot| Some(slot as usize) != without);
        let gain = others.map(|&slot| {
            let load = board.totals[(slot / board.pool.per_gpu as u32) as usize];
            strain.of(load) - strain.of(load - board.shares[slot as usize] + share)
        });
        Change { expert: expert as i32, share, gain: gain.sum() }
    }

    /// Offers to replicate an expert of `hot` anywhere, and to replace a replica on `hot` with anything.
    pub(super) fn offer(&self, hot: usize, best: &mut Best) {
        let board = self.board;
        let added = |expert: usize| self.change(expert, board.replicas[expert] + 1, None);
        let own: Vec<_> = board.pool.slots_of(hot).map(|slot| added(board.slots[slot] as usize)).collect();
        let mut all = Vec::new();
        for (slot, &expert) in board.slots.iter().enumerate() {
            let replicas = board.replicas[expert as usize];
            if replicas == 1 {
                continue;
            }
            let (gpu, dropped) =
                (slot / board.pool.per_gpu, self.change(expert as usize, replicas - 1, Some(slot)));
            if gpu == hot && all.is_empty() {
                all.extend((0..board.replicas.len()).map(added));
            }
            let (rest, before) = (board.totals[gpu] - board.shares[slot], self.strain.of(board.totals[gpu]));
            let fewest = 1 - i32::from(board.is_copy(slot));
            for &new in if gpu == hot { &all } else { &own } {
                // This is exact unless a GPU holds both experts.
                let guess = before - self.strain.of(rest + new.share) + dropped.gain + new.gain;
                if guess > TINY
                    && Best::score(guess, fewest) > best.score
                    && new.expert != expert
                    && board.admits(gpu, new.expert)
                {
                    let gain = self.exact_gain(slot, dropped, new);
                    let score = Best::score(gain, board.price(slot, new.expert));
                    if gain > TINY && score > best.score {
                        *best = Best { step: Some(Step::Reassign { slot, expert: new.expert }), score };
                    }
                }
            }
        }
    }

    fn exact_gain(&self, slot: usize, dropped: Change, added: Change) -> f64 {
        let Self { board, strain, holders } = self;
        let mut shifts = smallvec::SmallVec::<[(usize, f64); 16]>::new();
        for change in [dropped, added] {
            for held in holders.slots_of(change.expert as usize).iter().map(|&held| held as usize) {
                let share = if held == slot { added.share } else { change.share };
                shifts.push((held / board.pool.per_gpu, share - board.shares[held]));
            }
        }
        shifts.sort_by_key(|&(gpu, _)| gpu);
        let of_gpu = |shifts: &[(usize, f64)]| {
            let load = board.totals[shifts[0].0];
            strain.of(load) - strain.of(shifts.iter().fold(load, |load, (_, shift)| load + shift))
        };
        shifts.chunk_by(|a, b| a.0 == b.0).map(of_gpu).sum()
    }
}
