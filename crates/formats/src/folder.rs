//! Finds the weights at a location: a file, an index, or a model's folder.

use weightplane_base::{Control, Error, Result};
use weightplane_plan::{Catalog, Inventory, StoredSource};
use weightplane_storage::{Entry, EntryKind, Location};

use crate::file::add_file;
use crate::index::{self, Index};
use crate::select::select_flat;
use crate::{FormatError, dcp, limits, side_files};

/// The files that stand for a folder's weights, by the name that transformers gives one and by how
/// any other ends. The first kind present is taken.
const WEIGHT_FILES: &[(&str, &[&str])] = &[
    ("model.safetensors", &[".safetensors"]),
    ("pytorch_model.bin", &[".bin", ".pt", ".pth", ".ckpt", ".nemo"]),
];

/// How to open a model.
#[derive(Clone, Default)]
pub struct OpenOptions {
    /// Take only the tensors under this dotted path, and name them from there down. The empty key
    /// takes every tensor. Without a key, a nested source's weights are looked for under `model`,
    /// `state_dict`, `model_state_dict` and `module`.
    pub key: Option<String>,
    /// Stops the opening, which can be long for a compressed archive.
    pub control: Control,
}

/// Opens a weights file, an index or a model's folder. The last two bring their side files.
pub fn open(location: &Location, options: &OpenOptions) -> Result<StoredSource> {
    let key = options.key.as_deref();
    let catalog = Catalog { name: location.to_string(), ..Catalog::default() };
    let mut inventory = Inventory { catalog, ..Inventory::default() };
    match location.existing_kind()? {
        EntryKind::Folder => add_folder(&mut inventory, location, options)?,
        EntryKind::File if location.file_name() == dcp::native::METADATA => {
            let folder = location.parent();
            dcp::native::add_all(&mut inventory, &folder, &folder.list()?, key)?;
        }
        EntryKind::File => {
            add_weights(&mut inventory, location, options)?;
            if location.file_name().ends_with(index::SUFFIX) {
                let folder = location.parent();
                side_files::add_all(&mut inventory.catalog, &folder, &folder.list()?)?;
            }
        }
    }
    let source = StoredSource::new(inventory)?;
    let stored = source.blobs().iter().map(|blob| blob.size()).sum();
    limits::expanded_bytes(stored).check(&source.catalog.name, source.catalog.bytes())?;
    Ok(source)
}

/// Whether there is a folder at `location` that has weights of its own, readable or not.
pub fn holds_model(location: &Location) -> Result<bool> {
    let entries = if location.kind()? == Some(EntryKind::Folder) { location.list()? } else { Vec::new() };
    let has_none = |error: Error| matches!(error.downcast_ref(), Some(FormatError::NoWeights { .. }));
    Ok(dcp::native::is_in(&entries) || !choose_weights(location, &entries).is_err_and(has_none))
}

fn add_folder(inventory: &mut Inventory, folder: &Location, options: &OpenOptions) -> Result<()> {
    let key = options.key.as_deref();
    let entries = folder.list()?;
    let is_usual = |name: &str| WEIGHT_FILES.iter().any(|(usual, _)| name == *usual);
    // Beside a distributed checkpoint, these are what it was consolidated into.
    let has_usual = entries.iter().any(|entry| is_usual(entry.name.trim_end_matches(index::SUFFIX)));
    if !has_usual && dcp::shards::is_in(&entries) {
        dcp::shards::add_all(inventory, folder, &entries)?;
        side_files::add_all(&mut inventory.catalog, folder, &entries)?;
        dcp::shards::check_against_config(inventory)?;
        return select_flat(inventory, key);
    }
    if !has_usual && dcp::native::is_in(&entries) {
        dcp::native::add_all(inventory, folder, &entries, key)?;
    } else {
        add_weights(inventory, &folder.join(&choose_weights(folder, &entries)?), options)?;
    }
    side_files::add_all(&mut inventory.catalog, folder, &entries)
}

fn add_weights(inventory: &mut Inventory, file: &Location, options: &OpenOptions) -> Result<()> {
    let (key, control) = (options.key.as_deref(), &options.control);
    if file.file_name().ends_with(index::SUFFIX) {
        Index::read(file)?.add_files(inventory, file, control)?;
        select_flat(inventory, key)
    } else {
        add_file(inventory, file, key, control)
    }
}

fn choose_weights(folder: &Location, entries: &[Entry]) -> Result<String> {
    let visible = || entries.iter().filter(|entry| !entry.name.starts_with('.'));
    let files = || visible().filter(|entry| entry.kind == EntryKind::File).map(|entry| entry.name.as_str());
    for (usual, suffixes) in WEIGHT_FILES {
        let usual_index = format!("{usual}{}", index::SUFFIX);
        let mut candidates: Vec<_> = files().filter(|name| name == usual || *name == usual_index).collect();
        // An index and a file that it does not list are two models, and one is stale.
        if candidates.len() == 2 && Index::read(&folder.join(&usual_index))?.lists(usual) {
            return Ok(usual_index);
        }
        let is_of_kind = |name: &str| suffixes.iter().any(|suffix| name.ends_with(suffix));
        for ending in [index::SUFFIX, ""] {
            if candidates.is_empty() {
                candidates.extend(files().filter(|name| name.strip_suffix(ending).is_some_and(is_of_kind)));
            }
        }
        let folder = folder.to_string();
        if let Some(&part) = candidates.iter().find(|name| is_one_of_several(name)) {
            return Err(FormatError::NoIndex { folder, part: part.into() }.into());
        }
        match candidates[..] {
            _ if candidates.iter().all(|name| is_trainer_file(name)) => {}
            [only] => return Ok(only.into()),
            _ => {
                let candidates = candidates.into_iter().map(str::to_owned).collect();
                return Err(FormatError::Ambiguous { folder, candidates }.into());
            }
        }
    }
    let entries = visible().map(|entry| entry.name.clone()).collect();
    Err(FormatError::NoWeights { folder: folder.to_string(), entries }.into())
}

/// Whether `name` is one of the files that a trainer saves beside a model.
fn is_trainer_file(name: &str) -> bool {
    let stem = name.split('.').next().unwrap_or_default();
    ["optimizer", "scheduler", "scaler", "training_args"].contains(&stem) || stem.starts_with("rng_state")
}

/// Whether `name` ends like `model-00001-of-00003.safetensors`, with a count above one.
fn is_one_of_several(name: &str) -> bool {
    let count = name.rsplit_once("-of-").and_then(|(_, rest)| rest.split('.').next()?.parse::<u32>().ok());
    count.is_some_and(|count| count > 1)
}
