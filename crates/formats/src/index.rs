//! The index that spreads a model over several files.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use weightplane_base::{Control, Result, map_parallel};
use weightplane_plan::{Catalog, Inventory, Stream};
use weightplane_storage::{Location, TEXT_LIMIT, is_plain_name};
use weightplane_tensor::element_count;

use crate::file::{add_file, add_metadata};
use crate::{FormatError, json};

/// The name that transformers looks for.
pub const FILE_NAME: &str = "model.safetensors.index.json";
/// How the name of any index ends.
pub(crate) const SUFFIX: &str = ".index.json";
/// Opening a file is mostly waiting for a few small reads.
const OPENERS: usize = 8;

/// An index that has been read.
#[derive(Deserialize)]
pub(crate) struct Index {
    weight_map: BTreeMap<String, String>,
}

impl Index {
    pub(crate) fn read(location: &Location) -> Result<Self> {
        json::parse(location.open()?.read_text(TEXT_LIMIT)?.as_bytes(), &location.to_string(), "index")
    }

    /// Whether some tensor is in `file`.
    pub(crate) fn lists(&self, file: &str) -> bool {
        self.weight_map.values().any(|listed| listed == file)
    }

    /// Adds every file that the index at `location` lists. Each must hold just the tensors said.
    pub(crate) fn add_files(
        &self,
        inventory: &mut Inventory,
        location: &Location,
        control: &Control,
    ) -> Result<()> {
        inventory.catalog.inputs.push(location.clone());
        let index = || location.to_string();
        let mut by_file = BTreeMap::<&str, Vec<&str>>::new();
        for (tensor, file) in &self.weight_map {
            // Checked as text: in the hub's cache every file is a link that leads out of its folder.
            let inside = file.strip_prefix("./").unwrap_or(file);
            if !inside.split('/').all(is_plain_name) {
                return Err(FormatError::IndexEscapes {
                    index: index(),
                    tensor: tensor.clone(),
                    file: file.clone(),
                }
                .into());
            }
            by_file.entry(inside).or_default().push(tensor);
        }
        let by_file: Vec<_> = by_file.into_iter().collect();
        let opened = map_parallel(&by_file, control.threads_or(OPENERS), control, |(file, _)| {
            let mut part = Inventory::default();
            // The index gives full names, so no part of a file is picked out.
            add_file(&mut part, &location.parent().join(file), Some(""), control).map(|()| part)
        })?;
        let mut surplus = None;
        for ((file, listed), mut part) in by_file.into_iter().zip(opened) {
            let mut held: Vec<&str> = part.tensors.iter().map(|(info, _)| &*info.name).collect();
            held.sort_unstable();
            let only_in = |a: &[&str], b: &[&str]| {
                a.iter().find(|name| b.binary_search(name).is_err()).map(|&name| name.to_owned())
            };
            if let Some(tensor) = only_in(&listed, &held) {
                return Err(
                    FormatError::IndexMissingTensor { index: index(), tensor, file: file.into() }.into()
                );
            }
            let unlisted = only_in(&held, &listed);
            surplus = surplus.or(unlisted.map(|tensor| FormatError::IndexSurplusTensor {
                index: index(),
                tensor,
                file: file.into(),
            }));
            add_metadata(
                &mut inventory.catalog,
                std::mem::take(&mut part.catalog.metadata),
                &location.parent().join(file),
            );
            inventory.append(part);
        }
        surplus.map_or(Ok(()), |error| Err(error.into()))
    }
}

/// The index of `files`, each given by its name and what it holds.
pub fn text<'a>(catalog: &Catalog, files: impl IntoIterator<Item = (&'a str, &'a Stream)>) -> Vec<u8> {
    #[derive(Default, Serialize)]
    struct Totals {
        total_parameters: u64,
        total_size: u64,
    }
    #[derive(Default, Serialize)]
    struct Text<'a> {
        metadata: Totals,
        weight_map: BTreeMap<&'a str, &'a str>,
    }
    let mut index = Text::default();
    for (file, stream) in files {
        for (_, wanted) in stream.pieces() {
            index.metadata.total_parameters += element_count(&wanted.shape(catalog)).unwrap_or_default();
            index.metadata.total_size += wanted.bytes;
            index.weight_map.insert(&catalog.tensors[wanted.tensor].name, file);
        }
    }
    json::pretty(&index)
}
