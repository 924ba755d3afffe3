use serde::{Deserialize, Serialize};

use super::Policy;
use crate::{Cluster, Placement};

/// Options of [`Balancer::new`](super::Balancer::new). All ranks must give the same, but for the last three.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default)]
pub struct BalancerOptions {
    /// The number of layers that have experts.
    pub layers: usize,
    /// The number of experts in each.
    pub experts: usize,
    /// One GPU for each rank, and their slots.
    pub cluster: Cluster,
    /// When and how far to follow the load.
    pub policy: Policy,
    /// Where the experts start. If not given, each rank holds a run of them.
    #[serde(skip)]
    pub initial: Option<Placement>,
    /// Whether each rank starts at another replica. Turn it off where all ranks route the same tokens.
    pub offset_by_rank: bool,
    /// This process's GPU.
    #[serde(skip_serializing)]
    pub rank: usize,
    /// The threads that copy weights; a quarter of the cores, from 1 to 8, if not given.
    #[serde(skip_serializing)]
    pub copy_threads: Option<usize>,
    /// The seconds that a layer waits for its update before that is an error.
    #[serde(skip_serializing)]
    pub timeout: f64,
}

impl Default for BalancerOptions {
    fn default() -> Self {
        Self {
            layers: 0,
            experts: 0,
            cluster: Cluster::default(),
            policy: Policy::default(),
            initial: None,
            offset_by_rank: true,
            rank: 0,
            copy_threads: None,
            timeout: 300.0,
        }
    }
}

/// What one iteration does. All ranks must give the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Switches {
    /// Count the picks, and decay the loads.
    pub statistics: bool,
    /// Update the layers whose turn it is.
    pub updates: bool,
}

impl Default for Switches {
    fn default() -> Self {
        Self { statistics: true, updates: true }
    }
}

/// Replaces each number with its sum over all ranks. It is called only on the caller's own thread, so
/// it may use the job's process group. With one rank it is never called.
pub type SumOverRanks<'a> = &'a mut dyn FnMut(&mut [i64]) -> weightplane_base::Result<()>;
