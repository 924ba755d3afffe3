//! TensorRT-LLM's statistics: a file for each rank, with a vector for each iteration and layer.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use weightplane_base::{Control, Result};
use weightplane_formats::json;
use weightplane_plan::Wanted;
use weightplane_storage::Location;

use super::loads::open_tensors;
use super::read_text;
use crate::error::{at_most, malformed};
use crate::{Loads, MAX_LOADS};

const WHAT: &str = "TensorRT-LLM's expert statistics";
const META: &str = "meta_info.json";

#[derive(Deserialize)]
struct Meta {
    num_experts: u64,
}

fn rank_of(file: &str) -> Option<usize> {
    file.strip_prefix("rank")?.strip_suffix(".safetensors")?.parse().ok()
}

/// Whether a file of this name is read when its folder is given as loads.
pub fn is_statistics_file(name: &str) -> bool {
    name == META || rank_of(name).is_some()
}

pub(super) fn read(folder: &Location, control: &Control) -> Result<Loads> {
    let name = folder.to_string();
    let files = folder.list()?.into_iter().filter_map(|entry| Some((rank_of(&entry.name)?, entry.name)));
    let files: BTreeMap<_, _> = files.collect();
    if let Some(rank) = (0..files.len().max(1)).find(|rank| !files.contains_key(rank)) {
        return Err(malformed(&name, WHAT, format_args!("it has no rank{rank}.safetensors")).into());
    }
    let meta = folder.join(META);
    let Meta { num_experts } = json::parse(read_text(&meta)?.as_bytes(), &meta.to_string(), META)?;

    // By iteration and layer.
    let mut sums = BTreeMap::<(u64, usize), Vec<f64>>::new();
    for file in files.values() {
        add_rank(&folder.join(file), num_experts, &mut sums, control)?;
    }
    let iterations: BTreeSet<_> = sums.keys().map(|&(iteration, _)| iteration).collect();
    let layers: BTreeSet<_> = sums.keys().map(|&(_, layer)| layer).collect();
    let shape = [iterations.len() as u64, layers.len() as u64, num_experts];
    let mut values = Vec::with_capacity(Loads::check_shape(&name, &shape)?.0);
    for key in iterations.iter().flat_map(|&iteration| layers.iter().map(move |&layer| (iteration, layer))) {
        // A layer need not run in every iteration.
        values.extend(sums.remove(&key).unwrap_or_else(|| vec![0.0; num_experts as usize]));
    }
    Loads::named(&name, &shape, values)?.with_layer_ids(layers.into_iter().collect())
}

fn add_rank(
    file: &Location,
    experts: u64,
    sums: &mut BTreeMap<(u64, usize), Vec<f64>>,
    control: &Control,
) -> Result<()> {
    let source = open_tensors(file, control)?;
    let catalog = &source.catalog;
    let mut keys = Vec::new();
    for tensor in &catalog.tensors {
        let refuse = |why: &str| malformed(&catalog.name, WHAT, format_args!("{:?} {why}", tensor.name));
        let parts = tensor.name.split_once('_');
        let key = parts.and_then(|(iteration, layer)| iteration.parse().ok().zip(layer.parse().ok()));
        keys.push(key.ok_or_else(|| refuse("is not named ITERATION_LAYER"))?);
        if tensor.shape[..] != [experts] {
            let shape = &tensor.shape;
            return Err(refuse(&format!("has the shape {shape:?}, but {META} says {experts} experts")).into());
        }
    }
    let held = sums.len() + keys.iter().filter(|key| !sums.contains_key(key)).count();
    at_most(held.saturating_mul(experts as usize), "loads", MAX_LOADS)?;
    let tensors = weightplane_plan::load(&source, Wanted::everything(catalog), control)?;
    for ((key, tensor), info) in keys.into_iter().zip(tensors).zip(&catalog.tensors) {
        let counts = Loads::of_tensor(&format!("{:?} in {}", info.name, catalog.name), &tensor)?.total();
        let sum = sums.entry(key).or_insert_with(|| vec![0.0; counts.len()]);
        sum.iter_mut().zip(counts).for_each(|(sum, count)| *sum += count);
    }
    Ok(())
}
