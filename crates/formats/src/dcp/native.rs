//! The native form: a `.metadata` pickle, and `.distcp` files that hold a `torch.save` zip per box.

use std::collections::{BTreeMap, BTreeSet, HashMap, hash_map};
use std::sync::Arc;

use weightplane_base::{Error, Result};
use weightplane_plan::{Chunks, Inventory, TensorInfo};
use weightplane_storage::{Blob, Entry, EntryKind, Location};

use super::metadata::{Described, Metadata, Record, StoredBox};
use super::{box_at, map_files};
use crate::file::parse_download;
use crate::pickle::Pickle;
use crate::region::Region;
use crate::select::{Item, select};
use crate::torch::{Located, Subject, mark_as_torch};
use crate::zip::CrcBlob;
use crate::{TorchError, limits};

pub(crate) const METADATA: &str = ".metadata";
pub(crate) const DATA_SUFFIX: &str = ".distcp";
/// Holds the pickle at the start of a box's zip, and the directory at its end.
const MARGIN: u64 = 1 << 10;
/// Bounds the memory that those ends take.
const BOXES_AT_ONCE: usize = 2048;

/// Whether `entries` are those of a checkpoint in this form, complete or not.
pub(crate) fn is_in(entries: &[Entry]) -> bool {
    let is_data = |entry: &Entry| entry.name.ends_with(DATA_SUFFIX);
    entries.iter().any(|entry| is_data(entry) || is_metadata_file(entry))
}

fn is_metadata_file(entry: &Entry) -> bool {
    entry.kind == EntryKind::File && (entry.name == METADATA || metadata_rank(&entry.name).is_some())
}

/// Ranks that save without coordinating each write a `__RANK.metadata`.
fn metadata_rank(name: &str) -> Option<u64> {
    name.strip_prefix("__")?.strip_suffix(METADATA)?.parse().ok()
}

/// A box to be found, and the position of its tensor in the inventory.
type Sought<'a> = (usize, StoredBox<'a>);

/// Adds the tensors under `key` of the checkpoint in `folder`, which holds `entries`.
pub(crate) fn add_all(
    inventory: &mut Inventory,
    folder: &Location,
    entries: &[Entry],
    key: Option<&str>,
) -> Result<()> {
    let locations: Vec<_> = metadata_files(folder, entries)?.iter().map(|name| folder.join(name)).collect();
    if locations.iter().all(|location| location.file_name() != METADATA) {
        inventory.catalog.values.insert(super::RANKS_FOUND.into(), locations.len().into());
    }
    let texts = map_files(&locations, |location| {
        let blob = location.open()?;
        Ok((blob.read_all(limits::PICKLE_BYTES.most)?, blob))
    })?;
    let pickles =
        texts.iter().map(|(text, blob)| parse_download(&**blob, || Pickle::parse(text, blob.name())));
    let pickles = pickles.collect::<Result<Vec<_>>>()?;
    let described = pickles.iter().zip(&texts).map(|(pickle, (_, blob))| Metadata::new(pickle, blob.name()));
    let mut metadata = described.collect::<Result<Vec<_>>>()?;

    let files = metadata.iter().flat_map(Metadata::files).collect::<Result<BTreeSet<_>>>()?;
    let is_there = |file: &str| entries.binary_search_by(|entry| entry.name.as_str().cmp(file)).is_ok();
    if let Some(&missing) = files.iter().find(|file| !is_there(file)) {
        return Err(TorchError::MissingShard { folder: folder.to_string(), missing: missing.into() }.into());
    }
    inventory.catalog.inputs.extend(files.iter().map(|file| folder.join(file)).chain(locations));
    mark_as_torch(&mut inventory.catalog);

    let by_file = list_tensors(inventory, &mut metadata, key)?;
    let found = map_files(&by_file, |(file, boxes)| {
        let blob = folder.join(file).open()?;
        Ok((parse_download(&*blob, || locate(&*blob, boxes, inventory))?, blob))
    })?;
    add_chunks(inventory, by_file.iter().map(|(_, boxes)| &boxes[..]).zip(found))
}

fn metadata_files(folder: &Location, entries: &[Entry]) -> Result<Vec<String>> {
    if entries.iter().any(|entry| entry.name == METADATA) {
        return Ok(vec![METADATA.into()]);
    }
    let data_rank =
        |name: &str| name.strip_prefix("__")?.strip_suffix(DATA_SUFFIX)?.split('_').next()?.parse().ok();
    let ranks: BTreeSet<u64> = entries.iter().filter_map(|entry| metadata_rank(&entry.name)).collect();
    let last = entries.iter().filter_map(|entry| data_rank(&entry.name)).chain(ranks.last().copied()).max();
    let name = |rank| format!("__{rank}{METADATA}");
    let folder = folder.to_string();
    match (0..=last.unwrap_or_default()).find(|rank| !ranks.contains(rank)) {
        None => Ok(ranks.into_iter().map(name).collect()),
        Some(_) if ranks.is_empty() => Err(TorchError::NoMetadata { folder }.into()),
        Some(rank) => Err(TorchError::MissingShard { folder, missing: name(rank) }.into()),
    }
}

/// Adds the chosen tensors with no chunks yet, and returns their boxes by file, in each file's order.
fn list_tensors<'a>(
    inventory: &mut Inventory,
    metadata: &mut [Metadata<'a>],
    key: Option<&str>,
) -> Result<Vec<(&'a str, Vec<Sought<'a>>)>> {
    let Inventory { catalog, tensors, .. } = inventory;
    // Each item once, with its record in every metadata file that has it.
    let mut items = BTreeMap::<&str, Item<Vec<(usize, Record<'a>)>>>::new();
    for (rank, metadata) in metadata.iter().enumerate() {
        for Item { name, containers, is_tensor, payload: record } in metadata.items()? {
            let item =
                items.entry(record.0).or_insert(Item { name, containers, is_tensor, payload: Vec::new() });
            if item.is_tensor != is_tensor {
                return Err(disagreement(&catalog.name, "the kind", record.0));
            }
            item.payload.push((rank, record));
        }
    }
    let mut selection = select(items.into_values().collect(), key, &catalog.name)?;
    selection.left_out.extend(selection.others.into_iter().map(|(name, _)| name));
    if selection.tensors.is_empty() {
        return Err(TorchError::NoTensors { path: catalog.name.clone(), found: selection.left_out }.into());
    }
    catalog.left_out.append(&mut selection.left_out);
    catalog.passed_over.append(&mut selection.passed_over);

    let mut by_file = BTreeMap::<_, Vec<_>>::new();
    for (position, (name, records)) in (tensors.len()..).zip(selection.tensors) {
        for (rank, record) in records {
            let Described { dtype, shape, boxes } = metadata[rank].describe(record)?;
            let info = TensorInfo::new(name.clone(), dtype, shape)?;
            match tensors.get(position) {
                None => tensors.push((info, Chunks::new())),
                Some((first, _)) if *first == info => {}
                Some(_) => return Err(disagreement(&catalog.name, "the dtype or shape", &name)),
            }
            boxes.into_iter().for_each(|it| by_file.entry(it.file).or_default().push((position, it)));
        }
    }
    by_file.values_mut().for_each(|boxes| boxes.sort_by_key(|(_, it)| it.bytes.start));
    Ok(by_file.into_iter().collect())
}

/// Looks into the zip of each of one file's `boxes`.
fn locate(blob: &dyn Blob, boxes: &[Sought<'_>], inventory: &Inventory) -> Result<Vec<Located>> {
    let info = |tensor: usize| &inventory.tensors[tensor].0;
    let subject = |tensor| Subject { path: blob.name(), tensor: &info(tensor).name };
    if let Some(pair) = boxes.windows(2).find(|pair| pair[0].1.bytes.end > pair[1].1.bytes.start) {
        return Err(subject(pair[0].0).damaged("is said to share its bytes with another"));
    }
    let mut found = Vec::with_capacity(boxes.len());
    for batch in boxes.chunks(BOXES_AT_ONCE) {
        let ranges: Vec<_> = batch.iter().map(|(_, it)| it.bytes.clone()).collect();
        for ((tensor, expected), region) in batch.iter().zip(Region::open_all(blob, &ranges, MARGIN)?) {
            let located = Located::only_tensor(&region, &info(*tensor).name)?;
            if located.dtype != info(*tensor).dtype || located.shape != expected.extents {
                return Err(subject(*tensor).damaged("has another dtype or shape here than in the metadata"));
            }
            found.push(located);
        }
    }
    Ok(found)
}

fn add_chunks<'a>(
    inventory: &mut Inventory,
    files: impl Iterator<Item = (&'a [Sought<'a>], (Vec<Located>, Arc<dyn Blob>))>,
) -> Result<()> {
    // Ranks that do not coordinate each save the boxes that they have in common.
    let mut firsts = HashMap::new();
    for (boxes, (found, blob)) in files {
        let storages = found.iter().map(|located| located.storage).collect();
        let blob = inventory.add_blob(Arc::new(CrcBlob::new(blob, storages)));
        for ((tensor, it), located) in boxes.iter().zip(found) {
            let (info, chunks) = &mut inventory.tensors[*tensor];
            match firsts.entry((tensor, &it.origin)) {
                hash_map::Entry::Vacant(first) => {
                    let piece = box_at(&info.shape, &it.origin, &it.extents);
                    chunks.push(first.insert(located).chunk(piece, blob, &mut inventory.blobs));
                }
                hash_map::Entry::Occupied(first) if located.is_replica_of(first.get()) => {}
                hash_map::Entry::Occupied(_) => {
                    return Err(disagreement(&inventory.catalog.name, "the values", &info.name));
                }
            }
        }
    }
    Ok(())
}

fn disagreement(folder: &str, about: &str, tensor: &str) -> Error {
    TorchError::ShardsDisagree { folder: folder.into(), what: format!("{about} of {tensor:?}") }.into()
}
