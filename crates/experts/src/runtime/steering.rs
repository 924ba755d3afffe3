//! What a balancer decides, apart from threads and weights: the loads, and whose turn it is.

use std::num::NonZeroUsize;

use serde::{Deserialize, Serialize};
use weightplane_base::{Control, Result};

use crate::error::require;
use crate::{Cluster, Loads, Placement, Plan, PlanOptions, plan};

/// When and how far a balancer follows the load.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Policy {
    /// In each iteration with statistics, `load = decay * load + picks`. From 0 to 1.
    pub decay: f64,
    /// The most layers to update in one iteration. With 0 the placement never changes.
    pub updates_per_iteration: usize,
    /// The first iterations, in which picks are counted but no layer is updated.
    pub warmup: u64,
    /// As in [`PlanOptions`].
    pub tolerance: Option<f64>,
    /// As in [`PlanOptions`]. If not given, it is that of counts after this decay.
    pub noise: Option<f64>,
}

impl Default for Policy {
    fn default() -> Self {
        Self { decay: 0.95, updates_per_iteration: 1, warmup: 0, tolerance: None, noise: None }
    }
}

pub(crate) struct Steering {
    /// `[layers, experts]`, decayed.
    pub(crate) loads: Vec<f64>,
    /// The first iteration that may update.
    pub(crate) warm_from: u64,
    experts: usize,
    decay: f64,
    rounds: usize,
    next_round: usize,
    options: PlanOptions,
}

/// All that one layer's next plan depends on.
pub(crate) struct Request {
    loads: Vec<f64>,
    options: PlanOptions,
}

impl Steering {
    /// Also gives the placement to start from: `initial` if there is one, and otherwise the engines'.
    pub(crate) fn new(
        loads: &Loads,
        cluster: &Cluster,
        policy: &Policy,
        initial: Option<&Placement>,
    ) -> Result<(Self, Placement)> {
        let (layers, experts) = (loads.layers(), loads.experts());
        let Policy { decay, updates_per_iteration, warmup, tolerance, noise } = *policy;
        require((0.0..=1.0).contains(&decay), "decay", "from 0 to 1", decay)?;
        let control = Control { threads: NonZeroUsize::new(1), ..Control::default() };
        // A count that has decayed by d has the variance d * d * count, and the sum of those is this.
        let noise = noise.or(Some(1.0 / (1.0 + decay)));
        let options =
            PlanOptions { cluster: cluster.clone(), tolerance, noise, control, ..PlanOptions::default() };
        options.check(experts)?;
        let placement = match initial {
            Some(initial) => initial.fitted_to(loads, cluster)?,
            None => Placement::in_order(layers, experts, cluster)?.fitted_to(loads, cluster)?,
        };
        placement.check_complete(experts)?;
        let rounds = if updates_per_iteration == 0 { 0 } else { layers.div_ceil(updates_per_iteration) };
        let loads = vec![0.0; layers * experts];
        Ok((Self { loads, warm_from: warmup, experts, decay, rounds, next_round: 0, options }, placement))
    }

    pub(crate) fn fold(&mut self, picks: impl Iterator<Item = f64>) {
        self.loads.iter_mut().zip(picks).for_each(|(load, picks)| *load = self.decay * *load + picks);
    }

    /// The layers to update in `iteration`. They are spread over the model, so that the copies are
    /// spread over the pass.
    pub(crate) fn take_turn(&mut self, iteration: u64) -> Vec<usize> {
        if self.rounds == 0 || iteration < self.warm_from {
            return Vec::new();
        }
        let round = self.next_round;
        self.next_round = (round + 1) % self.rounds;
        (round..self.loads.len() / self.experts).step_by(self.rounds).collect()
    }

    pub(crate) fn request(&self, layer: usize) -> Request {
        Request {
            loads: self.loads[layer * self.experts..][..self.experts].into(),
            options: self.options.clone(),
        }
    }
}

impl Request {
    pub(crate) fn plan(self, current: &[i32]) -> Result<Plan> {
        let loads = Loads::new(&[self.loads.len() as u64], self.loads)?;
        plan(&loads, &PlanOptions { current: Some(Placement::new(&[current])?), ..self.options })
    }
}
