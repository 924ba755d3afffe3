use serde::{Deserialize, Serialize};
use weightplane_base::Result;

use crate::error::{at_most, require};
use crate::{ExpertsError, MAX_SLOTS};

/// The GPUs that share the experts of every layer. Slot `s` is on GPU `s / (slots / gpus)`, and GPU
/// `g` on node `g / (gpus / nodes)`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Cluster {
    /// The number of GPUs, dead ones included.
    pub gpus: usize,
    /// The slots of one layer, on all GPUs together.
    pub slots: usize,
    /// The number of machines; one if not given.
    pub nodes: Option<usize>,
    /// The number of runs of experts to keep on one node each.
    pub groups: Option<usize>,
    /// The GPUs that get no experts, and whose slots cannot be read.
    pub dead: Vec<usize>,
}

impl Cluster {
    /// One node of live GPUs.
    pub fn new(gpus: usize, slots: usize) -> Self {
        Self { gpus, slots, ..Self::default() }
    }

    /// Fails unless the cluster can hold `experts`. The other methods rely on it.
    pub(crate) fn check(&self, experts: usize) -> Result<()> {
        let (nodes, groups) = (self.nodes.unwrap_or(1), self.groups.unwrap_or(1));
        let sizes = [("gpus", self.gpus), ("slots", self.slots), ("nodes", nodes), ("groups", groups)];
        for (name, size) in sizes.into_iter().chain([("experts", experts)]) {
            require(size > 0, name, "at least 1", size)?;
        }
        at_most(self.slots, "slots in a layer", MAX_SLOTS)?;
        for (count, what, parts, among) in [
            (self.slots, "slots", self.gpus, "GPUs"),
            (self.gpus, "GPUs", nodes, "nodes"),
            (experts, "experts", groups, "groups"),
        ] {
            if !count.is_multiple_of(parts) {
                return Err(ExpertsError::Uneven { count, what, parts, among }.into());
            }
        }
        if let Some(&gpu) = self.dead.iter().find(|&&gpu| gpu >= self.gpus) {
            return Err(ExpertsError::NoSuchGpu { gpu, last: self.gpus - 1 }.into());
        }
        match self.live().count() * self.per_gpu() {
            slots if slots < experts => Err(ExpertsError::TooFewSlots { experts, slots }.into()),
            _ => Ok(()),
        }
    }

    pub(crate) fn per_gpu(&self) -> usize {
        self.slots / self.gpus
    }

    pub(crate) fn node_of(&self, gpu: usize) -> usize {
        gpu / (self.gpus / self.nodes.unwrap_or(1))
    }

    pub(crate) fn live(&self) -> impl Iterator<Item = usize> {
        (0..self.gpus).filter(|gpu| !self.dead.contains(gpu))
    }
}
