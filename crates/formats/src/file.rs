//! One weights file, whose format is told by its content.

use std::collections::BTreeMap;

use smallvec::smallvec;
use weightplane_base::{Control, Result};
use weightplane_plan::{Catalog, Chunk, Inventory};
use weightplane_storage::{Blob, Location};

use crate::select::select_flat;
use crate::{FormatError, dcp, nemo, safetensors, torch};

/// Adds the tensors under `key` of the file at `location` to `inventory`.
pub(crate) fn add_file(
    inventory: &mut Inventory,
    location: &Location,
    key: Option<&str>,
    control: &Control,
) -> Result<()> {
    let blob = location.open()?;
    inventory.catalog.inputs.push(location.clone());
    let start = read_start(&*blob)?;
    let refuse = |what| Err(FormatError::NotWeights { path: blob.name().into(), what }.into());
    if safetensors::is_start(&start) {
        let header = safetensors::read_header(&*blob)?;
        dcp::shards::check_stands_alone(location, &header.metadata)?;
        let blob = inventory.add_blob(blob);
        let stored =
            header.tensors.into_iter().map(|(info, offset)| (info, smallvec![Chunk::whole(blob, offset)]));
        inventory.tensors.extend(stored);
        add_metadata(&mut inventory.catalog, header.metadata, location);
        select_flat(inventory, key)
    } else if location.file_name().ends_with(dcp::native::DATA_SUFFIX) {
        // By its content it would pass for a zip of its last tensor.
        refuse(dcp::ONE_PART)
    } else if torch::is_start(&start) {
        torch::add_file(inventory, &blob, 0..blob.size(), key)
    } else if nemo::is_start(&start) {
        nemo::add_file(inventory, &blob, key)
    } else if start.starts_with(nemo::GZIP_MAGIC) {
        nemo::add_file(inventory, &nemo::gunzip(&*blob, control)?, key)
    } else {
        refuse(failed_download(&start).unwrap_or_else(|| describe(&start)))
    }
}

/// Adds the metadata of the file at `location`. Where files differ, the first counts.
pub(crate) fn add_metadata(catalog: &mut Catalog, metadata: BTreeMap<String, String>, location: &Location) {
    for (key, value) in metadata {
        if *catalog.metadata.entry(key.clone()).or_insert_with(|| value.clone()) != value {
            catalog.left_out.push(format!("metadata {key:?} of {}", location.file_name()));
        }
    }
}

/// Runs a `parse` that takes the format of `blob` for granted. If the file turns out to be what a
/// failed download leaves, that is the error.
pub(crate) fn parse_download<T>(blob: &dyn Blob, parse: impl FnOnce() -> Result<T>) -> Result<T> {
    parse().map_err(|error| match read_start(blob).ok().and_then(|start| failed_download(&start)) {
        Some(what) => FormatError::NotWeights { path: blob.name().into(), what }.into(),
        None => error,
    })
}

pub(crate) fn read_start(blob: &dyn Blob) -> Result<Vec<u8>> {
    let mut start = vec![0; blob.size().min(512) as usize];
    blob.read_at(0, &mut start)?;
    Ok(start)
}

/// Names what people have in place of weights when a download went wrong.
fn failed_download(start: &[u8]) -> Option<&'static str> {
    match start.trim_ascii_start() {
        [] => Some("empty"),
        text if text.starts_with(b"version https://git-lfs") => {
            Some("a Git LFS pointer; fetch the file with `git lfs pull`")
        }
        [b'<', ..] if !start.contains(&0) => {
            Some("an HTML or XML page, most likely an error that a server sent in place of the download")
        }
        _ => None,
    }
}

/// Names a file that is in none of our formats.
fn describe(start: &[u8]) -> &'static str {
    match start.trim_ascii_start() {
        [b'{', ..] => "JSON text; name the model's folder or its weights file",
        [b'G', b'G', b'U', b'F', ..] => "a GGUF file, which Weightplane does not read",
        _ if start.len() < 32 => "only a few bytes long, as if its download was cut off",
        [0x80, 2..=5, ..] => "a plain pickle, not a file that torch.save wrote",
        _ => "in no format that Weightplane reads",
    }
}
