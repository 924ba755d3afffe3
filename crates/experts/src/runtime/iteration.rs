//! The calls of a forward pass.

use std::time::Duration;

use serde::Serialize;
use weightplane_base::{Control, Result};
use weightplane_cuda::{Routing, Stream};
use weightplane_formats::json;
use weightplane_tensor::{Tensor, checksum};

use super::error::{BalancerError, in_range};
use super::{Balancer, Phase, SumOverRanks, Switches};
use crate::error::require;
use crate::routing::check_picks;

pub(super) struct Iteration {
    pub(super) number: u64,
    switches: Switches,
    /// By layer.
    progress: Vec<Progress>,
    /// The layers whose turn it is.
    due: Vec<usize>,
    /// Those of them that the updater has not been given yet.
    waiting: Vec<usize>,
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
        self.phase =
            Phase::Running(Iteration { number, switches, progress, waiting: due.clone(), due, picks });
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
        let is_captured = self.is_captured(layer)?;
        if !is_captured {
            self.iteration("enter", layer, Progress::Ahead)?;
        }
        let stream = self.gpu.as_ref().map(|gpu| gpu.stream);
        if let Some((stream, mirror)) = stream.zip(self.layer(layer, control)?.mirror.as_ref()) {
            stream.follow(&mirror.filled)?;
        }
        if !is_captured {
            self.iteration("enter", layer, Progress::Ahead)?.progress[layer] = Progress::Entered;
        }
        Ok(())
    }

    /// Counts `picks`, and gives the slot for each as [`Table::route`](crate::Table::route) does. A pass
    /// that comes in chunks calls it for each.
    pub fn route(&mut self, layer: usize, picks: &Tensor) -> Result<Tensor> {
        self.iteration("route in", layer, Progress::Entered)?;
        let offset = self.offset();
        let (slots, counts) = self.table(layer, &Control::default())?.route_and_count(picks, offset)?;
        let sums = &mut self.iteration("route in", layer, Progress::Entered)?.picks;
        sums.iter_mut().skip(layer * counts.len()).zip(counts).for_each(|(sum, count)| *sum += count as i64);
        Ok(slots)
    }

    /// As [`route`](Self::route), into a tensor like `picks`. If both are row-major and on the GPU of the
    /// slots, it queues one kernel on their stream and does not wait.
    pub fn route_into(&mut self, layer: usize, picks: &Tensor, routed: &mut Tensor) -> Result<()> {
        check_picks(picks)?;
        let (own, other) = (picks.buffer().addresses(), routed.buffer().addresses());
        let is_apart = own.start.max(other.start) >= own.end.min(other.end) && !routed.overlaps_itself();
        let is_like = (picks.dtype(), picks.shape()) == (routed.dtype(), routed.shape());
        require(
            is_like && is_apart,
            "the slots' tensor",
            "like the picks, with memory of its own",
            routed.dtype(),
        )?;
        let gpu = self.gpu.as_ref().and_then(|gpu| gpu.stream.device().gpu());
        let fits = |tensor: &Tensor| tensor.strides().is_none() && tensor.device().gpu() == gpu;
        let is_fused = fits(picks) && fits(routed) && own.len() / 4 <= Routing::MAX_PICKS;
        let Some(stream) = Stream::of(picks.device())?.filter(|_| is_fused) else {
            return weightplane_cuda::write_back(&self.route(layer, picks)?, routed);
        };
        self.gpu.as_mut().map_or(Ok(()), |gpu| gpu.switch_to(stream))?;
        if !self.is_captured(layer)? {
            self.iteration("route in", layer, Progress::Entered)?;
        }
        let offset = self.offset() as u64;
        let Some(mirror) = &self.layer(layer, &Control::default())?.mirror else { return Ok(()) };
        // SAFETY: the tensors were just checked, and last until their stream is done with them. The table
        // is freed only once the GPU is idle.
        unsafe { Routing { offset, ..mirror.routing }.queue(stream, picks, routed) }
    }

    /// Says that this iteration is done with the slots of `layer`.
    pub fn leave(&mut self, layer: usize) -> Result<()> {
        if self.is_captured(layer)? {
            return self.release(layer);
        }
        self.iteration("leave", layer, Progress::Entered)?;
        self.release(layer)?;
        self.iteration("leave", layer, Progress::Entered)?.progress[layer] = Progress::Left;
        if !self.is_in_graph(layer) {
            self.update(layer);
        }
        Ok(())
    }

    /// Gives `layer`, which the pass has, to the updater if its turn is still to come.
    fn update(&mut self, layer: usize) {
        if let (Phase::Running(iteration), Some(updater)) = (&mut self.phase, &self.updater)
            && let Some(place) = iteration.waiting.iter().position(|&each| each == layer)
        {
            iteration.waiting.remove(place);
            updater.update(&mut self.layers[layer], self.steering.request(layer));
        }
    }

    /// Whether a graph is capturing this call, which is then noted. It is part of no iteration.
    fn is_captured(&mut self, layer: usize) -> Result<bool> {
        in_range("layer", layer, self.layers.len())?;
        let is_started = matches!(self.phase, Phase::Between | Phase::Running(_));
        let Some(gpu) = self.gpu.as_mut().filter(|_| is_started) else { return Ok(false) };
        let is_capturing = gpu.stream.is_capturing()?;
        gpu.captured.extend(is_capturing.then_some(layer));
        Ok(is_capturing)
    }

    fn is_in_graph(&self, layer: usize) -> bool {
        self.gpu.as_ref().is_some_and(|gpu| gpu.captured.contains(&layer))
    }

    fn offset(&self) -> usize {
        if self.options.offset_by_rank { self.options.rank } else { 0 }
    }

    /// Ends the iteration. If it has statistics or updates, all ranks meet in one call of `sum`. With
    /// statistics, it waits for a GPU to finish the pass.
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
        self.gpu.as_ref().map_or(Ok(()), |gpu| gpu.stream.refuse_capture())?;
        // A layer that did not run here may have run on another rank, so it takes its turn all the same.
        for layer in iteration.waiting.clone() {
            self.layer(layer, control)?;
            // A backward pass may be queued that reads the slots. A replay has marked its own place.
            if !self.is_in_graph(layer) {
                self.release(layer)?;
            }
            self.update(layer);
        }
        // A replay waits only for the copies that are queued before it is launched.
        for layer in self.gpu.as_ref().map(|gpu| gpu.captured.clone()).unwrap_or_default() {
            self.layer(layer, control)?;
        }
        // Ranks whose sum has failed may have different loads, so they must not go on.
        let Phase::Running(Iteration { switches, due, mut picks, .. }) =
            std::mem::replace(&mut self.phase, Phase::Closed)
        else {
            return Ok(());
        };
        self.gpu.as_mut().map_or(Ok(()), |gpu| gpu.take_totals(&mut picks))?;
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
