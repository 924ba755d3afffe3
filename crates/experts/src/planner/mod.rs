//! The planner: a pure function from loads, and perhaps the current placement, to a placement.
//!
//! A plan from scratch packs greedily and then swaps. A replan takes that plan's top load as its
//! target, and reaches it from the current placement by the steps that do most for each copy.

mod board;
mod budget;
mod exact;
mod fill;
mod layer;
mod level;
mod matching;
mod noise;
mod pool;
mod recount;
mod relieve;
mod sites;

use serde::Deserialize;
use weightplane_base::{Control, Result, cores, map_parallel};

use self::layer::{Layer, Outcome};
use self::sites::Sites;
use crate::error::require;
use crate::{Cluster, Imbalance, Loads, Move, Placement, moves};

/// With no stated tolerance, a replan may be this much over the engines' greedy planner,
const OVER_GREEDY: f64 = 1.008;
/// but no more than this over a plan from scratch.
const OVER_FRESH: f64 = 1.03;
/// A layer may be this much further over if that spares it from moving a group.
const OVER_TO_STAY: f64 = 1.012;
/// Starting a thread takes about as long as planning this many slots.
const SLOTS_PER_THREAD: usize = 2048;

/// Options of [`plan`].
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct PlanOptions {
    /// The GPUs and their slots.
    pub cluster: Cluster,
    /// The placement to change as little as possible.
    #[serde(skip)]
    pub current: Option<Placement>,
    /// How far each layer's imbalance may be over that of a plan from scratch: 0.01 is 1%. If not
    /// given, it may be 0.8% over that of the engines' greedy planner, and 2% if no group then has to
    /// move. With a `budget`, it is as low as that allows.
    pub tolerance: Option<f64>,
    /// The most experts to copy, in all layers together.
    pub budget: Option<usize>,
    /// The variance of a load over that load. Layers whose imbalance it explains are left alone. If
    /// not given, it is 1 for whole numbers with no `tolerance` or `budget`, and otherwise 0.
    pub noise: Option<f64>,
    /// Sets the threads, and stops the job.
    #[serde(skip)]
    pub control: Control,
}

impl PlanOptions {
    pub(crate) fn check(&self, experts: usize) -> Result<()> {
        for (name, value) in [("tolerance", self.tolerance), ("noise", self.noise)] {
            let value = value.unwrap_or(0.0);
            require(value.is_finite() && value >= 0.0, name, "a finite number that is not negative", value)?;
        }
        self.cluster.check(experts)
    }
}

/// What [`plan`] returns.
#[derive(Clone, Debug, PartialEq)]
pub struct Plan {
    /// The expert in each slot.
    pub placement: Placement,
    /// The copies that lead there from the current placement; none if there was none.
    pub moves: Vec<Move>,
    /// Under the loads that were planned for.
    pub imbalance: Imbalance,
    /// That of the current placement, if it has every expert on a live GPU.
    pub previous_imbalance: Option<Imbalance>,
    /// Whether each group is on one node. It is not if the groups do not divide among the nodes, or
    /// do not fit on their live GPUs.
    pub by_node: bool,
}

/// Gives every expert of every layer one or more slots, so that the hottest GPU has little to do.
/// The result depends only on the arguments, not on the machine or the number of threads.
pub fn plan(loads: &Loads, options: &PlanOptions) -> Result<Plan> {
    let (cluster, experts) = (&options.cluster, loads.experts());
    options.check(experts)?;
    let current = options.current.as_ref().map(|current| current.fitted_to(loads, cluster)).transpose()?;
    let (sites, total) = (Sites::new(cluster, experts), loads.total());
    let worth = (loads.layers() * cluster.slots).div_ceil(SLOTS_PER_THREAD);
    let threads = options.control.threads_or(cores().min(worth));
    let planner = Planner { sites: &sites, loads: total.chunks_exact(experts).collect(), options, threads };
    let outcomes = match &current {
        Some(current) => planner.replan(&current.rows().collect::<Vec<_>>())?,
        None => planner.each(|layer| Ok(Layer::new(&sites, planner.loads[layer]).fresh()))?,
    };

    let ids = current.as_ref().map_or(loads.layer_ids(), Placement::layer_ids).map(Vec::from);
    let rows: Vec<_> = outcomes.into_iter().map(|outcome| outcome.slots).collect();
    let placement = Placement::new(&rows)?.with_layer_ids(ids)?.with_gpus(Some(cluster.gpus));
    let measure = |placement: &Placement| Imbalance::of(placement.rows(), &total, experts, cluster);
    Ok(Plan {
        moves: current
            .as_ref()
            .map_or_else(Vec::new, |old| moves::between(old, &placement, experts, cluster)),
        imbalance: measure(&placement),
        previous_imbalance: current.filter(|old| old.check_complete(experts).is_ok()).as_ref().map(measure),
        by_node: sites.is_by_node,
        placement,
    })
}

struct Planner<'a> {
    sites: &'a Sites,
    /// By layer.
    loads: Vec<&'a [f64]>,
    options: &'a PlanOptions,
    threads: usize,
}

/// What a replan of one layer aims for.
struct Goal<'a> {
    layer: Layer<'a>,
    fresh: Outcome,
    target: f64,
}

impl Planner<'_> {
    fn each<T: Send>(&self, work: impl Fn(usize) -> Result<T> + Sync) -> Result<Vec<T>> {
        let layers: Vec<_> = (0..self.loads.len()).collect();
        map_parallel(&layers, self.threads, &self.options.control, |&layer| work(layer))
    }

    fn goal(&self, layer: usize, current: &[i32]) -> Goal<'_> {
        let layer = Layer::new(self.sites, self.loads[layer]);
        let fresh = layer.fresh();
        let target = match self.options.tolerance.or(self.options.budget.map(|_| 0.0)) {
            _ if layer.is_idle => f64::INFINITY,
            Some(tolerance) => fresh.top * (1.0 + tolerance),
            None => {
                let target = (layer.greedy_top() * OVER_GREEDY).clamp(fresh.top, fresh.top * OVER_FRESH);
                let staying = layer.top_if_groups_stay(current);
                if staying <= target * OVER_TO_STAY { target.max(staying) } else { target }
            }
        };
        Goal { layer, fresh, target }
    }

    fn replan(&self, current: &[&[i32]]) -> Result<Vec<Outcome>> {
        let goals = self.each(|layer| Ok(self.goal(layer, current[layer])))?;
        let is_settled = self.settled(current, &goals);
        let best = self.each(|at| {
            let Goal { layer, fresh, target } = &goals[at];
            let kept = is_settled[at].then(|| layer.repaired(current[at])).filter(|kept| kept.copies == 0);
            Ok(kept.unwrap_or_else(|| layer.replan(current[at], *target, fresh)))
        })?;
        let copies: usize = best.iter().map(|outcome| outcome.copies).sum();
        let Some(budget) = self.options.budget.filter(|&budget| copies > budget) else { return Ok(best) };
        let choices = self.each(|at| {
            let Goal { layer, fresh, .. } = &goals[at];
            budget::frontier(layer, current[at], (fresh, &best[at]), budget, &self.options.control)
        })?;
        budget::spend(&choices, budget)
    }

    /// Which layers are over their targets only by chance.
    fn settled(&self, current: &[&[i32]], goals: &[Goal<'_>]) -> Vec<bool> {
        let PlanOptions { cluster, tolerance, budget, noise, .. } = self.options;
        let are_counts =
            || self.loads.iter().all(|loads| loads.iter().all(|&load| load as u64 as f64 == load));
        let noise =
            noise.unwrap_or_else(|| f64::from(tolerance.is_none() && budget.is_none() && are_counts()));
        let live = cluster.live().count();
        let is_chance = |at: usize| {
            noise > 0.0
                && noise::explains(
                    current[at],
                    self.loads[at],
                    cluster.per_gpu(),
                    live,
                    goals[at].target,
                    noise,
                )
        };
        let mut settled: Vec<_> = (0..goals.len()).map(is_chance).collect();
        // Traffic changes for all layers at once. If many show it, the rest have only hidden it.
        if 4 * settled.iter().filter(|is_settled| !**is_settled).count() > goals.len() {
            settled.fill(false);
        }
        settled
    }
}
