//! The safetensors form: each rank's files hold its boxes, with their origins in the metadata.
//!
//! Neither the number of ranks nor the whole shapes are stored. A tensor is taken to end where its
//! last box does, so the loss of the last rank's files can be told only from a `config.json`.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde::Deserialize;
use weightplane_base::Result;
use weightplane_plan::{Chunk, Inventory, TensorInfo};
use weightplane_storage::{Entry, Location};
use weightplane_tensor::Shape;

use super::{box_at, map_files};
use crate::file::{add_metadata, parse_download};
use crate::torch::Subject;
use crate::{FormatError, TorchError, json, safetensors, side_files};

const SHARDING_KEY: &str = "DCP_SHARDING_INFO";
const VERSION_KEY: &str = "DCP_VERSION";
/// Tensors whose first axis is as long as a key of the config says, in every model that has both.
const KNOWN_LENGTHS: &[(&str, &str)] = &[
    ("model.embed_tokens.weight", "vocab_size"),
    ("model.norm.weight", "hidden_size"),
    ("transformer.wte.weight", "vocab_size"),
    ("transformer.ln_f.weight", "n_embd"),
];

/// What a name like `shard-00002-model-00001-of-00003.safetensors` says. All count from one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct ShardName {
    rank: u32,
    part: u32,
    parts: u32,
}

impl ShardName {
    fn parse(name: &str) -> Option<Self> {
        let (rank, rest) =
            name.strip_prefix("shard-")?.strip_suffix(".safetensors")?.split_once("-model-")?;
        let (part, parts) = rest.split_once("-of-")?;
        Some(Self { rank: rank.parse().ok()?, part: part.parse().ok()?, parts: parts.parse().ok()? })
    }
}

#[derive(Deserialize)]
struct Sharding {
    saved_offsets: Shape,
}

/// One box of a tensor, as a tensor in some file.
struct Shard {
    file: ShardName,
    origin: Shape,
    info: TensorInfo,
    blob: usize,
    offset: u64,
}

/// Whether `entries` are those of a checkpoint in this form, complete or not.
pub(crate) fn is_in(entries: &[Entry]) -> bool {
    entries.iter().any(|entry| ShardName::parse(&entry.name).is_some())
}

/// Fails if the file at `location`, with this `metadata`, is known to be only a part of a checkpoint.
pub(crate) fn check_stands_alone(location: &Location, metadata: &BTreeMap<String, String>) -> Result<()> {
    let Some(sharding) = metadata.get(SHARDING_KEY) else { return Ok(()) };
    let (path, name) = (location.to_string(), location.file_name());
    let sharding: HashMap<String, Sharding> = json::parse(sharding.as_bytes(), &path, "DCP shard")?;
    let is_sibling = |entry: &Entry| entry.name != name && ShardName::parse(&entry.name).is_some();
    if sharding.values().flat_map(|it| &it.saved_offsets).any(|&offset| offset > 0)
        || (ShardName::parse(name).is_some() && location.parent().list()?.iter().any(is_sibling))
    {
        return Err(FormatError::NotWeights { path, what: super::ONE_PART }.into());
    }
    Ok(())
}

/// Fails if the config shows that tensors end too soon, as they do when the last ranks are lost.
pub(crate) fn check_against_config(Inventory { catalog, tensors, .. }: &Inventory) -> Result<()> {
    let Some(config) = side_files::config(catalog)? else { return Ok(()) };
    for &(tensor, key) in KNOWN_LENGTHS {
        let found =
            tensors.iter().find(|(info, _)| info.name == tensor).and_then(|(info, _)| info.shape.first());
        let expected = config.get(key).and_then(serde_json::Value::as_u64);
        if let Some((found, expected)) =
            found.copied().zip(expected).filter(|(found, expected)| found < expected)
        {
            let ranks = &catalog.values[super::RANKS_FOUND];
            let missing = format!(
                "the ranks after the {ranks} found: {tensor:?} ends at {found}, but {key} in config.json is {expected}"
            );
            return Err(TorchError::MissingShard { folder: catalog.name.clone(), missing }.into());
        }
    }
    Ok(())
}

/// Adds the tensors of the checkpoint in `folder`, which holds `entries`.
pub(crate) fn add_all(inventory: &mut Inventory, folder: &Location, entries: &[Entry]) -> Result<()> {
    let named = |entry: &Entry| Some((ShardName::parse(&entry.name)?, folder.join(&entry.name)));
    let files: Vec<_> = entries.iter().filter_map(named).collect();
    let opened = map_files(&files, |(_, location)| {
        let blob = location.open()?;
        Ok((parse_download(&*blob, || safetensors::read_header(&*blob))?, blob))
    })?;

    let mut tensors = BTreeMap::<String, Vec<Shard>>::new();
    for ((file, location), (mut header, blob)) in files.iter().zip(opened) {
        let path = &location.to_string();
        let malformed = || TorchError::Malformed { path: path.clone(), part: format!("its {SHARDING_KEY}") };
        let sharding = header.metadata.remove(SHARDING_KEY).ok_or_else(malformed)?;
        let mut sharding: HashMap<String, Sharding> = json::parse(sharding.as_bytes(), path, "DCP shard")?;
        header.metadata.remove(VERSION_KEY);
        add_metadata(&mut inventory.catalog, header.metadata, location);
        inventory.catalog.inputs.push(location.clone());
        let blob = inventory.add_blob(blob);
        for (info, offset) in header.tensors {
            let subject = Subject { path, tensor: &info.name };
            let origin = sharding.remove(&info.name).map(|sharding| sharding.saved_offsets);
            let origin = origin.filter(|origin| origin.len() == info.shape.len());
            let origin = origin.ok_or_else(|| subject.damaged("has no place in the whole tensor"))?;
            let origin = subject.in_our_elements(info.dtype, origin)?;
            tensors.entry(info.name.clone()).or_default().push(Shard {
                file: *file,
                origin,
                info,
                blob,
                offset,
            });
        }
    }
    check_complete(folder, &files.iter().map(|(name, _)| *name).collect(), &tensors)?;
    let ranks = files.iter().map(|(name, _)| name.rank).max();
    inventory.catalog.values.insert(super::RANKS_FOUND.into(), ranks.into());
    tensors.into_iter().try_for_each(|(name, shards)| add_tensor(inventory, name, &shards))
}

/// Finds the missing files that would leave no hole in any tensor.
fn check_complete(
    folder: &Location,
    files: &BTreeSet<ShardName>,
    tensors: &BTreeMap<String, Vec<Shard>>,
) -> Result<()> {
    let Some(&ShardName { rank: ranks, parts, .. }) = files.last() else { return Ok(()) };
    let folder = folder.to_string();
    if files.iter().any(|file| file.parts != parts) {
        return Err(TorchError::ShardsDisagree { folder, what: "how many files a rank has".into() }.into());
    }
    let first_absent = |number: fn(&ShardName) -> u32, last| {
        let present: BTreeSet<_> = files.iter().map(number).collect();
        (1..=last).find(|number| !present.contains(number))
    };
    // A rank writes only the parts that it has boxes of. But if some tensor is cut over all ranks,
    // they are not stages of a pipeline, and each has its share of every part that is cut.
    let lacks_its_share = || {
        tensors.values().find(|shards| shards.len() == ranks as usize)?;
        let cut_parts = tensors.values().filter(|shards| shards.len() > 1).map(|shards| shards[0].file.part);
        let mut expected = (cut_parts.collect::<BTreeSet<_>>().into_iter())
            .flat_map(|part| (1..=ranks).map(move |rank| ShardName { rank, part, parts }));
        expected.find(|file| !files.contains(file))
    };
    let missing = if let Some(rank) = first_absent(|file| file.rank, ranks) {
        format!("shard-{rank:05}-model-*.safetensors")
    } else if let Some(part) = first_absent(|file| file.part, parts) {
        format!("shard-*-model-{part:05}-of-{parts:05}.safetensors")
    } else if let Some(ShardName { rank, part, .. }) = lacks_its_share() {
        format!("shard-{rank:05}-model-{part:05}-of-{parts:05}.safetensors")
    } else {
        return Ok(());
    };
    Err(TorchError::MissingShard { folder, missing }.into())
}

fn add_tensor(inventory: &mut Inventory, name: String, shards: &[Shard]) -> Result<()> {
    let (dtype, mut shape) = (shards[0].info.dtype, shards[0].info.shape.clone());
    for Shard { origin, info, .. } in shards {
        if info.dtype != dtype || info.shape.len() != shape.len() {
            let (folder, what) = (inventory.catalog.name.clone(), format!("the dtype or shape of {name:?}"));
            return Err(TorchError::ShardsDisagree { folder, what }.into());
        }
        for (whole, (start, extent)) in shape.iter_mut().zip(origin.iter().zip(&info.shape)) {
            *whole = start.saturating_add(*extent).max(*whole);
        }
    }
    let chunk = |shard: &Shard| Chunk {
        piece: box_at(&shape, &shard.origin, &shard.info.shape),
        ..Chunk::whole(shard.blob, shard.offset)
    };
    let chunks = shards.iter().filter(|shard| shard.info.bytes > 0).map(chunk).collect();
    inventory.tensors.push((TensorInfo::new(name, dtype, shape)?, chunks));
    Ok(())
}
