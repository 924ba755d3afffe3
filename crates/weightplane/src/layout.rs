//! Resolves the options that say how a model is divided.

use std::path::PathBuf;
use std::str::FromStr;

use serde::Deserialize;
use weightplane_base::{Control, Result};
use weightplane_shard::{Degrees, Families, LayoutError, Scheme, Topology};
use weightplane_storage::Location;

use crate::UsageError;
use crate::open::{Model, locate};

/// A number of bytes. As text it may have a unit: `8GB` is 8 × 10⁹, and `8GiB` is 8 × 2³⁰.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Size(pub u64);

impl FromStr for Size {
    type Err = UsageError;

    fn from_str(text: &str) -> Result<Self, UsageError> {
        let size = text.trim().parse::<bytesize::ByteSize>().ok().filter(|size| size.0 > 0);
        size.map(|size| Self(size.0)).ok_or_else(|| UsageError::BadSize { text: text.into() })
    }
}

impl TryFrom<String> for Size {
    type Error = UsageError;

    fn try_from(text: String) -> Result<Self, UsageError> {
        text.parse()
    }
}

/// How to divide a model. Give one of `workers`, `memory` and `topology`, or any of `tp`, `pp`, `ep`.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct LayoutOptions {
    /// Runs of layers for this many workers, as even in bytes as can be.
    pub workers: Option<usize>,
    /// Runs of layers for workers that hold this many bytes each.
    pub memory: Option<Vec<Size>>,
    /// cake's topology file.
    pub topology: Option<PathBuf>,
    /// The degree of tensor parallelism.
    pub tp: Option<usize>,
    /// The number of pipeline stages.
    pub pp: Option<usize>,
    /// The degree of expert parallelism.
    pub ep: Option<usize>,
    /// A file of model families, to add to the built-in ones.
    pub families: Option<PathBuf>,
}

impl LayoutOptions {
    /// The scheme, if the options name one.
    pub(crate) fn scheme(&self, control: &Control) -> Result<Option<Scheme>> {
        let is_parallel = self.tp.or(self.pp).or(self.ep).is_some();
        let scheme = match (self.workers, &self.memory, &self.topology, is_parallel) {
            (None, None, None, false) => return Ok(None),
            (Some(workers), None, None, false) => Scheme::Workers(workers),
            (None, Some(memory), None, false) => Scheme::Memory(memory.iter().map(|size| size.0).collect()),
            (None, None, Some(path), false) => Scheme::Topology(Topology::read(&locate(path, control)?)?),
            (None, None, None, true) => {
                let [tp, pp, ep] = [self.tp, self.pp, self.ep].map(|degree| degree.unwrap_or(1));
                Scheme::Parallel(Degrees { tp, pp, ep })
            }
            _ => return Err(UsageError::SeveralSchemes.into()),
        };
        scheme.check()?;
        Ok(Some(scheme))
    }

    /// The user's families: those in the file, or else the one that bundles were cut by.
    pub(crate) fn families(&self, model: &Model<'_>, control: &Control) -> Result<Families> {
        let carried =
            || model.bundles.as_ref()?.bundles().iter().find_map(|bundle| bundle.manifest.family.clone());
        match &self.families {
            Some(path) => Families::read(&locate(path, control)?),
            None => Ok(carried().map(Families::from).unwrap_or_default()),
        }
    }

    /// The files that these options read.
    pub(crate) fn inputs(&self, control: &Control) -> Result<Vec<Location>> {
        self.topology.iter().chain(&self.families).map(|path| locate(path, control)).collect()
    }
}

/// One worker, as a user names it.
#[derive(Clone, Copy)]
pub(crate) enum Who<'a> {
    Rank(usize),
    Worker(&'a str),
}

impl Who<'_> {
    pub(crate) fn rank_among(self, workers: &[String]) -> Result<usize> {
        let (rank, asked) = match self {
            Self::Rank(rank) => (Some(rank).filter(|&rank| rank < workers.len()), format!("rank {rank}")),
            Self::Worker(name) => {
                (workers.iter().position(|worker| worker == name), format!("worker {name:?}"))
            }
        };
        rank.ok_or_else(|| LayoutError::NoSuchWorker { asked, workers: workers.to_vec() }.into())
    }
}
