use std::collections::BTreeMap;

use weightplane_base::Result;
use weightplane_plan::{Catalog, Wanted};

use crate::balance::{Sizes, spread};
use crate::config::Config;
use crate::cutter::Cutter;
use crate::error::size;
use crate::layers::as_ranges;
use crate::outline::Outline;
use crate::{Families, Family, LayoutError, Scheme, SchemeSummary, topology};

/// Tensors that stay together: one worker's, or those that the ranks of a pipeline stage share out.
#[derive(Clone, Debug, Default)]
pub struct Stage {
    pub(crate) name: String,
    pub(crate) layers: Vec<String>,
    pub(crate) tensors: Vec<usize>,
    /// The `topology.yml` of its bundle. Empty where cake could not run it.
    pub(crate) topology: String,
}

impl Stage {
    /// Its layers, with consecutive ones as ranges.
    pub fn layers(&self) -> Vec<String> {
        as_ranges(&self.layers)
    }

    /// Its tensors that are in none of those layers.
    pub fn other_tensors(&self, catalog: &Catalog) -> Vec<String> {
        let layers: std::collections::HashSet<&str> = self.layers.iter().map(String::as_str).collect();
        let in_layer = |name: &str| {
            layers.contains(name) || name.match_indices('.').any(|(end, _)| layers.contains(&name[..end]))
        };
        self.tensors
            .iter()
            .map(|&tensor| &catalog.tensors[tensor].name)
            .filter(|name| !in_layer(name))
            .cloned()
            .collect()
    }
}

/// Which worker holds which pieces of one model.
pub struct Layout<'a> {
    catalog: &'a Catalog,
    summary: SchemeSummary,
    workers: Vec<String>,
    stages: Vec<Stage>,
    cutter: Option<Cutter>,
    own_family: Option<Family>,
}

impl<'a> Layout<'a> {
    /// Divides a model. Of its data, only `config.json` is read.
    pub fn new(catalog: &'a Catalog, scheme: &Scheme, families: &Families) -> Result<Self> {
        scheme.check()?;
        let config = Config::of(catalog)?;
        let own_family = config.as_ref().and_then(|config| families.own(config.model_type())).cloned();
        let outline = Outline::of(catalog, config.as_ref(), own_family.as_ref());
        let check_layers = |workers: usize| match outline.layers.len() {
            layers if layers < workers && workers > 1 => {
                Err(LayoutError::TooFewLayers { model: catalog.name.clone(), layers, workers })
            }
            _ => Ok(()),
        };
        let mut cutter = None;
        let mut stages = match scheme {
            Scheme::Topology(topology) => topology.assign(catalog, &outline)?,
            Scheme::Workers(1) => stages(&outline, &[0, outline.layers.len()], true),
            &Scheme::Workers(workers) => {
                check_layers(workers)?;
                stages(&outline, &sizes(catalog, &outline).evenly(workers), true)
            }
            Scheme::Memory(memory) => stages(&outline, &fit(catalog, &outline, memory)?, true),
            &Scheme::Parallel(degrees) => {
                check_layers(degrees.pp)?;
                if degrees.ranks_per_stage() > 1 {
                    let config =
                        config.ok_or_else(|| LayoutError::NoConfig { model: catalog.name.clone() })?;
                    cutter =
                        Some(Cutter::new(catalog, &config, &families.find(config.model_type())?, degrees)?);
                }
                let start = |stage| spread(outline.layers.len() as u64, degrees.pp, stage).0 as usize;
                stages(&outline, &(0..=degrees.pp).map(start).collect::<Vec<_>>(), false)
            }
        };
        for stage in &mut stages {
            stage.tensors.sort_unstable();
            stage.tensors.dedup();
        }
        let workers = match scheme {
            Scheme::Parallel(degrees) => (0..degrees.pp * degrees.ranks_per_stage()).map(rank_name).collect(),
            _ => stages.iter().map(|stage| stage.name.clone()).collect(),
        };
        Ok(Self { catalog, summary: scheme.summary(), workers, stages, cutter, own_family })
    }

    /// The scheme that made this layout.
    pub fn summary(&self) -> &SchemeSummary {
        &self.summary
    }

    /// The workers' names, by rank.
    pub fn workers(&self) -> &[String] {
        &self.workers
    }

    /// How many consecutive ranks share each stage.
    pub fn ranks_per_stage(&self) -> usize {
        self.workers.len() / self.stages.len()
    }

    /// The stage that `rank` belongs to.
    pub fn stage(&self, rank: usize) -> &Stage {
        &self.stages[rank / self.ranks_per_stage()]
    }

    /// The pieces that `rank` holds, in the catalog's order.
    pub fn share(&self, rank: usize) -> Result<Vec<Wanted>> {
        let tensors = self.stage(rank).tensors.iter().copied();
        let Some(cutter) = &self.cutter else {
            return Ok(tensors.map(|tensor| Wanted::whole(self.catalog, tensor)).collect());
        };
        let rank = rank % self.ranks_per_stage();
        let piece = |tensor: usize| cutter.piece(tensor, &self.catalog.tensors[tensor].shape, rank);
        tensors.filter_map(|tensor| Some(Wanted::piece(self.catalog, tensor, piece(tensor)?))).collect()
    }

    /// The tensors that must be read through [`Renumbered`](crate::Renumbered), with their group sizes.
    pub fn ordered_groups(&self) -> BTreeMap<usize, u64> {
        self.cutter.as_ref().map(|cutter| cutter.ordered_groups.clone()).unwrap_or_default()
    }

    /// The user's family that applies to this model, which bundles carry along.
    pub(crate) fn own_family(&self) -> Option<&Family> {
        self.own_family.as_ref()
    }
}

/// The worker of a parallel layout.
pub(crate) fn rank_name(rank: usize) -> String {
    format!("rank{rank}")
}

fn bytes_of(catalog: &Catalog, tensors: &[usize]) -> u64 {
    tensors.iter().fold(0, |sum, &tensor| sum.saturating_add(catalog.tensors[tensor].bytes))
}

fn sizes(catalog: &Catalog, outline: &Outline<'_>) -> Sizes {
    let bytes = |tensors: &[usize]| bytes_of(catalog, tensors);
    let layers = outline.layers.iter().map(|layer| bytes(&layer.tensors));
    Sizes::new(bytes(&outline.front), layers, bytes(&outline.back), bytes(outline.tied.as_slice()))
}

fn fit(catalog: &Catalog, outline: &Outline<'_>, memory: &[u64]) -> Result<Vec<usize>> {
    let sizes = sizes(catalog, outline);
    let bounds = sizes.by_capacity(memory);
    let loads = sizes.loads(&bounds);
    let sum = |sizes: &[u64]| sizes.iter().copied().fold(0, u64::saturating_add);
    let (needed, available) = (sum(&loads), sum(memory));
    let largest_part = |worker: usize| {
        let front = outline.front.iter().filter(|_| worker == 0);
        let ends = front.chain(outline.back.iter().filter(|_| worker + 1 == memory.len()));
        let ends = ends.map(|&tensor| &catalog.tensors[tensor]).map(|info| (info.bytes, info.name.as_str()));
        let layers = &outline.layers[bounds[worker]..bounds[worker + 1]];
        ends.chain(layers.iter().map(|layer| (bytes_of(catalog, &layer.tensors), layer.name))).max()
    };
    let short = |(worker, (&load, &capacity)): (usize, (&u64, &u64))| {
        let missing = load.checked_sub(capacity).filter(|&missing| missing > 0)?;
        let cause = largest_part(worker).filter(|_| needed <= available);
        let cause = cause.map(|(bytes, name)| format!(" as it must hold all of {name} ({})", size(bytes)));
        Some(format!(
            "worker{worker} is short by {} ({missing} bytes){}",
            size(missing),
            cause.unwrap_or_default()
        ))
    };
    let shortfalls: Vec<_> = loads.iter().zip(memory).enumerate().filter_map(short).collect();
    if shortfalls.is_empty() {
        Ok(bounds)
    } else {
        Err(LayoutError::DoesNotFit { needed, available, shortfalls }.into())
    }
}

fn stages(outline: &Outline<'_>, bounds: &[usize], for_cake: bool) -> Vec<Stage> {
    let stage = |(index, bounds_here): (usize, &[usize])| {
        let layers = &outline.layers[bounds_here[0]..bounds_here[1]];
        let front = outline.front.iter().filter(|_| index == 0);
        let back = outline.back.iter().filter(|_| index + 2 == bounds.len());
        let mut stage = Stage {
            name: format!("worker{index}"),
            layers: layers.iter().map(|layer| layer.name.to_owned()).collect(),
            tensors: front
                .chain(layers.iter().flat_map(|layer| &layer.tensors))
                .chain(back)
                .copied()
                .collect(),
            topology: String::new(),
        };
        if for_cake {
            stage.topology = topology::file_for(&stage, index);
        }
        stage
    };
    bounds.windows(2).enumerate().map(stage).collect()
}
