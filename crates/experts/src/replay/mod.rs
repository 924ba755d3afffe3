//! Runs a recorded trace through the balancer's decisions.

mod chart;
mod page;

use serde::{Deserialize, Serialize};
use weightplane_base::{Control, Result, cores, map_parallel};

use crate::placement::gpu_loads;
use crate::runtime::Steering;
use crate::{Cluster, ExpertsError, Imbalance, Loads, Placement, Policy};

/// One of DeepSeek-V3's experts in FP8.
const EXPERT_BYTES: u64 = 3 * 7168 * 2048;

/// Options of [`replay`].
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct ReplayOptions {
    /// The GPUs and their slots.
    pub cluster: Cluster,
    /// When and how far to follow the load.
    pub policy: Policy,
    /// Where the experts start. If not given, each GPU holds a run of them.
    #[serde(skip)]
    pub initial: Option<Placement>,
    /// The size of one expert; 44 MB if not given.
    pub expert_bytes: Option<u64>,
    /// Sets the threads, and stops the job.
    #[serde(skip)]
    pub control: Control,
}

/// What [`replay`] found.
#[derive(Clone, Debug, Serialize)]
pub struct Replay {
    /// The GPUs and their slots.
    pub cluster: Cluster,
    /// How the load was followed.
    pub policy: Policy,
    /// Each layer's index in the model.
    pub layer_ids: Vec<usize>,
    /// The number of experts in a layer.
    pub experts: usize,
    /// The size of one expert.
    pub expert_bytes: u64,
    /// The mean over the steps of the imbalance that the first placement has.
    pub static_imbalance: f64,
    /// The mean over the steps of the imbalance with the balancer.
    pub imbalance: f64,
    /// The experts that were copied to a GPU.
    pub copies: u64,
    /// Their size.
    pub bytes: u64,
    /// The steps of the trace that have any load.
    pub steps: Vec<ReplayStep>,
    /// `[layers, gpus]`: the final decayed load in means of a GPU, with the first placement.
    #[serde(skip)]
    pub before: Vec<Vec<f64>>,
    /// The same with the last placement.
    #[serde(skip)]
    pub after: Vec<Vec<f64>>,
}

/// One step of a [`Replay`].
#[derive(Clone, Copy, Debug, Serialize)]
pub struct ReplayStep {
    /// That of this step's picks on the first placement.
    pub static_imbalance: f64,
    /// That of this step's picks on the placement in force, which was planned without seeing them.
    pub imbalance: f64,
    /// The experts that were copied during the step.
    pub copies: u64,
}

/// Treats each step of `trace` as one iteration of a [`Balancer`](crate::Balancer). Steps with no load,
/// which recorders leave in unused rows, are skipped.
pub fn replay(trace: &Loads, options: &ReplayOptions) -> Result<Replay> {
    let ReplayOptions { cluster, policy, initial, control, .. } = options;
    let (experts, expert_bytes) = (trace.experts(), options.expert_bytes.unwrap_or(EXPERT_BYTES));
    let (mut steering, first) = Steering::new(trace, cluster, policy, initial.as_ref())?;
    let mut rows: Vec<Vec<i32>> = first.rows().map(Vec::from).collect();
    let mut steps = Vec::new();
    let update = |steering: &mut Steering, rows: &mut [Vec<i32>], iteration: usize| -> Result<u64> {
        let due = steering.take_turn(iteration as u64);
        let plans = map_parallel(&due, control.threads_or(cores()), control, |&layer| {
            steering.request(layer).plan(&rows[layer])
        })?;
        for (&layer, plan) in due.iter().zip(&plans) {
            plan.moves.iter().for_each(|each| rows[layer][each.slot] = each.expert as i32);
        }
        Ok(plans.iter().map(|plan| plan.moves.len() as u64).sum())
    };
    for picks in trace.steps().filter(|picks| picks.iter().any(|&count| count > 0.0)) {
        control.check()?;
        let static_imbalance = Imbalance::of(first.rows(), picks, experts, cluster).mean;
        let imbalance = Imbalance::of(rows.iter().map(Vec::as_slice), picks, experts, cluster).mean;
        // As in the balancer, an update sees the loads of the iterations that have ended.
        let copies = update(&mut steering, &mut rows, steps.len())?;
        steering.fold(picks.iter().copied());
        steps.push(ReplayStep { static_imbalance, imbalance, copies });
    }
    if steps.len() < 2 {
        return Err(ExpertsError::ShortTrace { steps: steps.len() }.into());
    }

    let in_means = |(row, loads): (&[i32], &[f64])| {
        let mean = (loads.iter().sum::<f64>() / cluster.live().count() as f64).max(f64::MIN_POSITIVE);
        gpu_loads(row, loads, cluster.per_gpu()).into_iter().map(|load| load / mean).collect()
    };
    let mean = |of: fn(&ReplayStep) -> f64| steps.iter().map(of).sum::<f64>() / steps.len() as f64;
    let (last, copies) = (steering.loads.chunks_exact(experts), steps.iter().map(|step| step.copies).sum());
    Ok(Replay {
        cluster: cluster.clone(),
        policy: policy.clone(),
        layer_ids: (0..first.layers()).map(|row| first.layer_id(row)).collect(),
        experts,
        expert_bytes,
        static_imbalance: mean(|step| step.static_imbalance),
        imbalance: mean(|step| step.imbalance),
        copies,
        bytes: expert_bytes.saturating_mul(copies),
        before: first.rows().zip(last.clone()).map(in_means).collect(),
        after: rows.iter().map(Vec::as_slice).zip(last).map(in_means).collect(),
        steps,
    })
}
