//! cake's topology file: which worker holds which layers.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use weightplane_base::{ErrorKind, Fault, Result};
use weightplane_plan::Catalog;
use weightplane_storage::{Location, is_plain_name};

use crate::layers::{run_order, split_number};
use crate::layout::Stage;
use crate::outline::Outline;
use crate::yaml::{self, Strings};

/// The worker that gets whatever the others do not list.
const MASTER: &str = "master";
/// The port of cake's first worker. Workers that have no address get this and the following ones.
const FIRST_PORT: usize = 10128;

/// A topology file that cannot be used with this model.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says what its variant and fields mean")]
pub enum TopologyError {
    #[error("{path} lists no workers")]
    NoWorkers { path: String },
    #[error(
        "{path}: the worker name {worker:?} is a path, or cannot name a folder; use letters, digits, '-' and '_'"
    )]
    BadName { path: String, worker: String },
    #[error("{path}: worker {worker:?} lists no layers; list some, or let --workers or --memory choose")]
    NoLayers { path: String, worker: String },
    #[error("{path}: the range {entry:?} of worker {worker:?} runs backwards")]
    Backwards { path: String, worker: String, entry: String },
    #[error(
        "{path}: {entry:?} of worker {worker:?} matches no tensor. An entry starts tensors' names, up to a dot; this model's layers are {layers}"
    )]
    NoMatch { path: String, worker: String, entry: String, layers: String },
    #[error(
        "{path}: {entry:?} of worker {worker:?} runs past the last layer: there is no {missing}; this model's layers are {layers}"
    )]
    PastTheEnd { path: String, worker: String, entry: String, missing: String, layers: String },
    #[error("{path}: {entry:?} of worker {worker:?} overlaps worker {other:?}: both would hold {tensor:?}")]
    Overlap { path: String, worker: String, entry: String, other: String, tensor: String },
    #[error(
        "{path}: a worker is named \"master\", but that bundle is for what no worker lists, such as {tensor:?}; rename it"
    )]
    MasterTaken { path: String, tensor: String },
}

impl Fault for TopologyError {
    fn kind(&self) -> ErrorKind {
        ErrorKind::Layout
    }
}

/// One worker, with the fields that cake knows.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct Node {
    host: Option<String>,
    description: Option<String>,
    layers: Strings,
    #[serde(deserialize_with = "yaml::default_if_empty")]
    vram_bytes: u64,
    #[serde(deserialize_with = "yaml::default_if_empty")]
    tflops: f64,
    #[serde(deserialize_with = "yaml::default_if_empty")]
    backend: String,
    #[serde(deserialize_with = "yaml::default_if_empty")]
    hostname: String,
    #[serde(deserialize_with = "yaml::default_if_empty")]
    os: String,
}

/// A topology file that has been read.
#[derive(Clone, Debug)]
pub struct Topology {
    path: String,
    nodes: BTreeMap<String, Node>,
}

impl Topology {
    /// Reads the file at `location`.
    pub fn read(location: &Location) -> Result<Self> {
        Self::parse(&location.open()?.read_text(yaml::SIZE_LIMIT)?, &location.to_string())
    }

    /// Parses `text`. `path` names it in errors.
    pub fn parse(text: &str, path: &str) -> Result<Self> {
        let nodes: Option<BTreeMap<String, Node>> = yaml::parse(text, path, "topology")?;
        let (path, nodes) = (path.to_owned(), nodes.unwrap_or_default());
        for (worker, node) in &nodes {
            if !is_plain_name(worker) || worker.starts_with('.') || worker.len() > 200 {
                return Err(TopologyError::BadName { path, worker: worker.clone() }.into());
            }
            if node.layers.0.is_empty() {
                return Err(TopologyError::NoLayers { path, worker: worker.clone() }.into());
            }
        }
        if nodes.is_empty() {
            Err(TopologyError::NoWorkers { path }.into())
        } else {
            Ok(Self { path, nodes })
        }
    }

    /// The master, if anything is left for it, and then the workers in the order of their layers.
    pub(crate) fn assign(&self, catalog: &Catalog, outline: &Outline<'_>) -> Result<Vec<Stage>> {
        let mut claims = Claims {
            path: &self.path,
            catalog,
            outline,
            owners: vec![None; catalog.tensors.len()],
            head: None,
        };
        let mut workers = Vec::new();
        for (worker, node) in &self.nodes {
            let mut stage = Stage { name: worker.clone(), ..Stage::default() };
            for entry in &node.layers.0 {
                claims.take(worker, entry, &mut stage)?;
            }
            stage.layers.sort_by(|a, b| run_order(a, b));
            stage.layers.dedup();
            workers.push(stage);
        }
        // A worker that lists only a tied head has no tensor yet.
        let place = |stage: &Stage| stage.tensors.iter().map(|&tensor| outline.places[tensor]).min();
        workers.sort_by_cached_key(|stage| place(stage).unwrap_or(usize::MAX));
        let nodes: Vec<_> = workers
            .iter()
            .zip(0..)
            .map(|(stage, index)| node(stage, self.nodes.get(&stage.name), index))
            .collect();
        for (stage, node) in workers.iter_mut().zip(&nodes) {
            stage.topology = to_yaml(std::slice::from_ref(node));
        }

        let tensors: Vec<_> =
            (0..catalog.tensors.len()).filter(|&tensor| claims.owners[tensor].is_none()).collect();
        let mut head = claims.head;
        if let Some(&unlisted) = tensors.first() {
            if self.nodes.contains_key(MASTER) {
                let tensor = catalog.tensors[unlisted].name.clone();
                return Err(TopologyError::MasterTaken { path: self.path.clone(), tensor }.into());
            }
            let kept = outline.layers.iter().filter(|layer| claims.owners[layer.tensors[0]].is_none());
            let layers = kept.map(|layer| layer.name.to_owned()).collect();
            // The master calls the workers, so it needs all of their addresses.
            workers.insert(0, Stage { name: MASTER.into(), layers, tensors, topology: to_yaml(&nodes) });
            head = head.or(Some(MASTER));
        }
        let last_owner = || claims.owners[*outline.layers.last()?.tensors.first()?];
        let head =
            head.or_else(last_owner).and_then(|head| workers.iter_mut().find(|stage| stage.name == head));
        if let Some(head) = head {
            head.tensors.extend(outline.tied);
        }
        Ok(workers)
    }
}

/// The topology file of a worker whose layers were chosen for it.
pub(crate) fn file_for(stage: &Stage, index: usize) -> String {
    to_yaml(&[node(stage, None, index)])
}

fn node(stage: &Stage, given: Option<&Node>, index: usize) -> (String, Node) {
    let mut node = Node { layers: Strings(stage.layers.clone()), ..given.cloned().unwrap_or_default() };
    node.host.get_or_insert_with(|| format!("127.0.0.1:{}", FIRST_PORT + index));
    (stage.name.clone(), node)
}

fn to_yaml(nodes: &[(String, Node)]) -> String {
    let nodes: BTreeMap<_, _> = nodes.iter().map(|(name, node)| (name, node)).collect();
    // Strings, numbers and lists of them always serialise.
    serde_saphyr::to_string(&nodes).unwrap_or_default()
}

/// Which worker has listed which tensor so far.
struct Claims<'a> {
    path: &'a str,
    catalog: &'a Catalog,
    outline: &'a Outline<'a>,
    owners: Vec<Option<&'a str>>,
    /// The worker that lists a head which is tied, and so has no tensor of its own.
    head: Option<&'a str>,
}

impl<'a> Claims<'a> {
    fn take(&mut self, worker: &'a str, entry: &str, stage: &mut Stage) -> Result<()> {
        let place = || (self.path.to_owned(), worker.to_owned(), entry.to_owned());
        let overlap = |other: &str, tensor: &str| {
            let (path, worker, entry) = place();
            TopologyError::Overlap { path, worker, entry, other: other.into(), tensor: tensor.into() }.into()
        };
        // An entry that is no range is a range of one name.
        let range = parse_range(entry).filter(|_| self.tensors_under(entry).is_empty());
        let (first, last) = range.map_or((0, 0), |(_, first, last)| (first, last));
        if first > last {
            let (path, worker, entry) = place();
            return Err(TopologyError::Backwards { path, worker, entry }.into());
        }
        for number in first..=last {
            let name = range.map_or_else(|| entry.to_owned(), |(stem, ..)| format!("{stem}{number}"));
            let tensors = self.tensors_under(&name);
            if tensors.is_empty() && name == "lm_head" && self.outline.tied.is_some() {
                if let Some(other) = self.head.replace(worker).filter(|&other| other != worker) {
                    return Err(overlap(other, &name));
                }
            } else if tensors.is_empty() {
                let names: Vec<_> = self.outline.layers.iter().map(|layer| layer.name.to_owned()).collect();
                let layers = weightplane_base::abridged(&crate::layers::as_ranges(&names));
                let (path, worker, entry) = place();
                return Err(if number > first {
                    TopologyError::PastTheEnd { path, worker, entry, missing: name, layers }.into()
                } else {
                    TopologyError::NoMatch { path, worker, entry, layers }.into()
                });
            }
            for tensor in tensors {
                match self.owners[tensor].replace(worker) {
                    None => stage.tensors.push(tensor),
                    Some(other) if other == worker => {}
                    Some(other) => return Err(overlap(other, &self.catalog.tensors[tensor].name)),
                }
            }
            stage.layers.push(name);
        }
        Ok(())
    }

    fn tensors_under(&self, name: &str) -> std::ops::Range<usize> {
        // '/' is the character after '.'.
        let position = |end: char| {
            let bound = format!("{name}{end}");
            self.catalog.tensors.partition_point(|tensor| tensor.name < bound)
        };
        position('.')..position('/')
    }
}

/// `model.layers.0-5` as `model.layers.`, 0 and 5. Both ends are included.
fn parse_range(entry: &str) -> Option<(&str, u64, u64)> {
    let (start, last) = entry.rsplit_once('-')?;
    let (stem, first) = split_number(start);
    Some((stem, first.parse().ok()?, last.parse().ok()?))
}
