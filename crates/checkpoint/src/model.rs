//! A version as a model, for the commands that take any.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use smallvec::SmallVec;
use weightplane_base::{Control, Result};
use weightplane_delta::{Ownership, Picked, StoredRows};
use weightplane_formats::select::{self, select};
use weightplane_formats::side_files::{self, may_be_side_file};
use weightplane_plan::{Catalog, Chunk, Chunks, SideFile, Source, StoredSource, TensorBlob, TensorInfo};

use crate::state::name_of;
use crate::version::Boxes;
use crate::{Body, Item, Key, TableReader, Version};

impl Version {
    /// Its tensors under `key`, or where weights are usually kept, and its side files. A table is the
    /// tensors `NAME.keys` and `NAME.COLUMN`.
    pub fn as_model(&self, key: Option<&str>, control: &Control) -> Result<StoredSource> {
        if self.unread.is_some() {
            return self.whole()?.as_model(key, control);
        }
        let mut boxes = Boxes::new(self);
        let (mut candidates, catalog) = (Vec::new(), &mut boxes.inventory.catalog);
        for item in self.items() {
            let name = item.name();
            if item.is_file && may_be_side_file(&name) {
                let (version, control, own) = (self.clone(), control.clone(), name.clone());
                let read = move || Ok(version.file(&own, &control)?.unwrap_or_default());
                side_files::insert(catalog, SideFile::new(&name, read));
            } else if item.is_file || item.rank.is_some() {
                catalog.left_out.extend(item.rank.is_none_or(|rank| rank == 0).then_some(name));
            } else {
                let mut containers: SmallVec<_> =
                    (1..item.path.len()).map(|depth| name_of(&item.path[..depth]).len()).collect();
                let Body::Table(chain) = &item.body else {
                    let is_tensor = !matches!(item.body, Body::Value(_));
                    candidates.push(select::Item { name, containers, is_tensor, payload: (item, 0) });
                    continue;
                };
                containers.push(name.len());
                let columns = chain
                    .columns
                    .iter()
                    .map(|column| column.name.as_str())
                    .zip(Picked::<StoredRows>::FIRST_COLUMN..);
                candidates.extend([("keys", 0)].into_iter().chain(columns).map(|(part, tensor)| {
                    select::Item {
                        name: format!("{name}.{part}"),
                        containers: containers.clone(),
                        is_tensor: true,
                        payload: (item, tensor),
                    }
                }));
            }
        }
        let selection = select(candidates, key, &catalog.name)?;
        catalog.left_out.extend(selection.left_out);
        catalog.passed_over = selection.passed_over;
        for (name, (item, _)) in selection.others {
            let value =
                if let Body::Value(text) = &item.body { serde_json::from_str(text.get()).ok() } else { None };
            catalog.values.extend(value.map(|value| (name.clone(), value)));
            catalog.left_out.push(name);
        }
        catalog.metadata.clone_from(&self.manifest.metadata);
        catalog.inputs.push(self.root.clone());
        catalog.inputs.extend(self.manifest.files.keys().map(|file| self.versions.join(file)));
        let mut tables = HashMap::new();
        for (name, (item, tensor)) in selection.tensors {
            let Body::Table(chain) = &item.body else {
                boxes.add_whole(name, item)?;
                continue;
            };
            let picked = match tables.entry(item.name()) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => {
                    let mut reader = TableReader::new(self, new.key(), chain, Ownership::ALL)?;
                    new.insert(Arc::new(reader.next_picked(usize::MAX, control)?))
                }
            };
            let info = TensorInfo { name, ..picked.catalog().tensors[tensor].clone() };
            let blob =
                boxes.inventory.add_blob(Arc::new(TensorBlob { source: picked.clone(), tensor, block: 1 }));
            boxes.inventory.tensors.push((info, Chunks::from_iter([Chunk::whole(blob, 0)])));
        }
        boxes.into_source()
    }
}

/// The tensors among `items` that a layout divides: those under `model`, or else all. With their
/// catalog comes the position there of each, by its name as an item.
pub(crate) fn weights<'a>(
    items: impl Iterator<Item = &'a Item> + Clone,
    name: String,
) -> Result<(Catalog, HashMap<String, usize>)> {
    let in_model = |item: &Item| matches!(&item.path[..], [Key::Text(first), _, ..] if first == "model");
    let (is_nested, mut tensors) = (items.clone().any(in_model), Vec::new());
    for item in items.filter(|item| !item.is_file && item.rank.is_none() && in_model(item) == is_nested) {
        if let Body::Tensor { dtype, shape, .. } = &item.body {
            let own = name_of(&item.path[usize::from(is_nested)..]);
            tensors.push((TensorInfo::new(own, *dtype, shape.clone())?, item.name()));
        }
    }
    tensors.sort_by(|a, b| a.0.name.cmp(&b.0.name));
    let (tensors, names): (_, Vec<_>) = tensors.into_iter().unzip();
    Ok((Catalog { name, tensors, ..Catalog::default() }, names.into_iter().zip(0..).collect()))
}
