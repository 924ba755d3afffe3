//! The calls of a forward pass.

use std::time::Duration;

use serde::Serialize;
use weightplane_base::{Control, Result};
use weightplane_formats::json;
use weightplane_tensor::{Tensor, checksum};

use super::error::{BalancerError, in_range};
use super::{Balancer, Phase, SumOverRanks, Switches};

pub(super) struct Iteration {
    pub(super) number: u64,
    switches: Switches,
    /// By layer.
    progress: Vec<Progress>,
    /// The layers whose turn it is.
    due: Vec<usize>,
    /// This rank's `[layers, experts]`.
    picks: Vec<i64>,
}

#[derive(Clone, Copy, PartialEq)]
enum Progress {
    Ahead,
    Entered,
    Left,
}

impl Balancer {
    /// Starts an iteration. They are numbered from 0, with no gaps.
    pub fn begin(&mut self, number: u64, switches: Switches) -> Result<()> {
        let is_next = number == self.next_iteration;
        self.allow(format_args!("begin iteration {number}"), |phase| {
            is_next && matches!(phase, Phase::Between)
        })?;
        let due = if switches.updates { self.steering.take_turn(number) } else { Vec::new() };
        let picks = vec![0; if switches.statistics { self.steering.loads.len() } else { 0 }];
        let progress = vec![Progress::Ahead; self.layers.len()];
        self.phase = Phase::Running(Iteration { number, switches, progress, due, picks });
        self.next_iteration += 1;
        Ok(())
    }

    /// Whether [`enter`](Self::enter) would return at once.
    pub fn is_ready(&mut self, layer: usize) -> bool {
        self.layers.get_mut(layer).is_none_or(|owner| owner.poll(Duration::ZERO))
    }

    /// Whether an iteration has begun and not ended.
    pub fn is_running(&self) -> bool {
        matches!(self.phase, Phase::Running(_))
    }

    /// Waits until the slots of `layer` are whole, and keeps them so until it is left. A layer is
    /// entered at most once in an iteration.
    pub fn enter(&mut self, layer: usize, control: &Control) -> Result<()> {
        self.iteration("enter", layer, Progress::Ahead)?;
        self.layer(layer, control)?;
        self.iteration("enter", layer, Progress::Ahead)?.progress[layer] = Progress::Entered;
        Ok(())
    }

    /// Counts `picks`, and gives the slot for each as [`Table::route`](crate::Table::route) does. A pass
    /// that comes in chunks calls it for each.
    pub fn route(&mut self, layer: usize, picks: &Tensor) -> Result<Tensor> {
        self.iteration("route in", layer, Progress::Entered)?;
        let offset = if self.options.offset_by_rank { self.options.rank } else { 0 };
        let (slots, counts) = self.table(layer, &Control::default())?.route_and_count(picks, offset)?;
        let sums = &mut self.iteration("route in", layer, Progress::Entered)?.picks;
        sums.iter_mut().skip(layer * counts.len()).zip(counts).for_each(|(sum, count)| *sum += count as i64);
        Ok(slots)
    }

    /// Says that this iteration is done with the slots of `layer`.
    pub fn leave(&mut self, layer: usize) -> Result<()> {
        let iteration = self.iteration("leave", layer, Progress::Entered)?;
        iteration.progress[layer] = Progress::Left;
        if let (true, Some(updater)) = (iteration.due.contains(&layer), &self.updater) {
            updater.update(&mut self.layers[layer], self.steering.request(layer));
        }
        Ok(())
    }

    /// Ends the iteration. If it has statistics or updates, all ranks meet in one call of `sum`.
    pub fn end(&mut self, number: u64, sum: SumOverRanks<'_>, control: &Control) -> Result<()> {
        let action = format_args!("end iteration {number}");
        let iteration = match &self.phase {
            Phase::Running(iteration) if iteration.number == number => iteration,
            _ => return Err(self.out_of_turn(action).into()),
        };
        if let Some(layer) = iteration.progress.iter().position(|&each| each == Progress::Entered) {
            let state = format!("layer {layer} has not been left");
            return Err(BalancerError::OutOfTurn { action: action.to_string(), state }.into());
        }
        // A layer that did not run here may have run on another rank, so it takes its turn all the same.
        let skipped = iteration.due.iter().filter(|&&layer| iteration.progress[layer] == Progress::Ahead);
        for layer in skipped.copied().collect::<Vec<_>>() {
            self.enter(layer, control)?;
            self.leave(layer)?;
        }
        // Ranks whose sum has failed may have different loads, so they must not go on.
        let Phase::Running(Iteration { switches, due, mut picks, .. }) =
            std::mem::replace(&mut self.phase, Phase::Closed)
        else {
            return Ok(());
        };
        if switches.statistics || !due.is_empty() {
            // The sum has the same length on a rank that disagrees.
            picks.resize(self.steering.loads.len(), 0);
            let what = "the iteration, its switches, the warm-up or which layers were refreshed";
            let refreshed = std::mem::take(&mut self.refreshed);
            picks = self.sum_and_agree(picks, what, &(number, switches, due, refreshed), sum)?;
        }
        if switches.statistics {
            self.steering.fold(picks.into_iter().map(|count| count as f64));
        }
        self.phase = Phase::Between;
        Ok(())
    }

    /// Sums `values` over the ranks, and in the same call checks that all have the same `state`.
    pub(super) fn sum_and_agree(
        &self,
        mut values: Vec<i64>,
        what: &'static str,
        state: &impl Serialize,
        sum: SumOverRanks<'_>,
    ) -> Result<Vec<i64>> {
        let ranks = self.options.cluster.gpus;
        if ranks > 1 {
            let mut text = Vec::new();
            json::append(&mut text, state);
            // Small enough that the sum of all ranks' cannot overflow.
            let mark = (checksum::of_block(&text) >> 16) as i64;
            values.push(mark);
            sum(&mut values)?;
            if values.pop() != Some(mark * ranks as i64) {
                return Err(BalancerError::RanksDisagree { what, ranks }.into());
            }
        }
        Ok(values)
    }

    /// The running iteration, if `layer` has come exactly as far as `expected` in it.
    fn iteration(&mut self, verb: &str, layer: usize, expected: Progress) -> Result<&mut Iteration> {
        in_range("layer", layer, self.layers.len())?;
        let state = match &mut self.phase {
            Phase::Running(iteration) => match iteration.progress[layer] {
                found if found == expected => return Ok(iteration),
                Progress::Ahead => "it has not been entered",
                Progress::Entered => "it has been entered and not left",
                Progress::Left => "it has already run in this iteration",
            },
            Phase::Closed => "the balancer is closed",
            Phase::Registering | Phase::Between => "no iteration has begun",
        };
        Err(BalancerError::OutOfTurn { action: format!("{verb} layer {layer}"), state: state.into() }.into())
    }
}
