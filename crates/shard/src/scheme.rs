use std::fmt;

use serde::{Deserialize, Serialize};
use weightplane_base::Result;

use crate::{LayoutError, Topology};

/// Far above any cluster that holds one copy of a model.
const MAX_WORKERS: usize = 1 << 16;

/// How to divide a model among workers.
#[derive(Clone, Debug)]
pub enum Scheme {
    /// Runs of layers for this many workers, as even in bytes as can be.
    Workers(usize),
    /// Runs of layers for workers that hold this many bytes each.
    Memory(Vec<u64>),
    /// The layers that a topology file lists.
    Topology(Topology),
    /// Tensor, pipeline and expert parallelism.
    Parallel(Degrees),
}

/// Degrees of parallelism. Ranks are numbered `stage * ranks_per_stage + tp_rank`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Degrees {
    /// How many ranks cut each weight of a stage.
    pub tp: usize,
    /// How many stages the layers are divided into.
    pub pp: usize,
    /// How many groups of a stage's ranks share out its experts. With `tp` of 1, everything else is
    /// replicated over that many ranks.
    pub ep: usize,
}

impl Default for Degrees {
    fn default() -> Self {
        Self { tp: 1, pp: 1, ep: 1 }
    }
}

impl Degrees {
    /// The number of ranks in one stage.
    pub fn ranks_per_stage(&self) -> usize {
        self.tp.max(self.ep)
    }

    pub(crate) fn experts_divide_ranks(&self) -> bool {
        self.tp == 1 || self.tp.is_multiple_of(self.ep)
    }
}

/// A scheme as bundles and reports record it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "by", rename_all = "snake_case")]
#[allow(missing_docs, reason = "the variants are those of `Scheme`")]
pub enum SchemeSummary {
    Workers { workers: usize },
    Memory { memory: Vec<u64> },
    Topology,
    Parallel(Degrees),
}

impl Scheme {
    /// Fails if no model could be divided like this.
    pub fn check(&self) -> Result<()> {
        let check = |what, value| match value {
            1..=MAX_WORKERS => Ok(()),
            _ => Err(LayoutError::BadCount { what, value, limit: MAX_WORKERS }.into()),
        };
        match *self {
            Self::Workers(workers) => check("the number of workers", workers),
            Self::Memory(ref memory) => check("the number of workers", memory.len()),
            Self::Topology(_) => Ok(()),
            Self::Parallel(degrees @ Degrees { tp, pp, ep }) => {
                check("tp", tp).and(check("pp", pp)).and(check("ep", ep))?;
                if !degrees.experts_divide_ranks() {
                    return Err(LayoutError::ExpertDegree { tp, ep }.into());
                }
                check("the number of ranks", degrees.ranks_per_stage() * pp)
            }
        }
    }

    /// The scheme as it is recorded.
    pub fn summary(&self) -> SchemeSummary {
        match self {
            Self::Workers(workers) => SchemeSummary::Workers { workers: *workers },
            Self::Memory(memory) => SchemeSummary::Memory { memory: memory.clone() },
            Self::Topology(_) => SchemeSummary::Topology,
            Self::Parallel(degrees) => SchemeSummary::Parallel(*degrees),
        }
    }
}

impl fmt::Display for Degrees {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let named =
            [("tp", self.tp), ("pp", self.pp), ("ep", self.ep)].into_iter().filter(|degree| degree.1 > 1);
        let named: Vec<_> = named.map(|(name, degree)| format!("{name}={degree}")).collect();
        f.write_str(&if named.is_empty() { "tp=1".into() } else { named.join(" ") })
    }
}

impl fmt::Display for SchemeSummary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Workers { workers } => write!(f, "workers={workers}"),
            Self::Memory { memory } => {
                let sizes: Vec<_> = memory.iter().map(|&bytes| crate::error::size(bytes)).collect();
                write!(f, "memory={}", sizes.join(", "))
            }
            Self::Topology => f.write_str("a topology"),
            Self::Parallel(degrees) => degrees.fmt(f),
        }
    }
}
