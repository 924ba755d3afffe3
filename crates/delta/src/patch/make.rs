//! The patch between two whole models.

use std::collections::BTreeMap;

use weightplane_base::{Control, Result};
use weightplane_plan::{Catalog, Source};
use weightplane_tensor::Shape;

use super::format::Origin;
use super::{Cuts, Draft, Made, Receivers, TILE_BYTES};

/// Listing this many tensors takes a few kilobytes, however small they are.
const ALWAYS_LISTED: usize = 256;
/// Listing a tensor takes about 16 bytes, which should be under 0.005% of the model.
const BYTES_WORTH_LISTING: u64 = 320_000;

/// Makes the patch from `old` to `new`, with tiles cut for `layouts` by `config` or else by that of
/// `new`. Payloads beyond `in_memory` bytes go to the temporary folder.
pub fn make(
    [old, new]: [&dyn Source; 2],
    layouts: &[Receivers],
    config: Option<Vec<u8>>,
    in_memory: u64,
    control: &Control,
) -> Result<Made> {
    let (before, after) = (old.catalog(), new.catalog());
    let config = config.map(Ok).or_else(|| Some(after.side_file("config.json")?.read())).transpose()?;
    let cuts = Cuts::new(after, config.as_deref(), layouts)?;
    let cells = |tensor: usize| {
        let shape = &after.tensors[tensor].shape;
        cuts.cells(Some(tensor), &Shape::from_elem(0, shape.len()), shape)
    };
    let code = || Draft::new([old, new], cells, in_memory, control);
    let mut draft = old.read_whole(control, || new.read_whole(control, code))?;

    let names = before.tensors.iter().map(|info| &info.name);
    draft.surroundings.removed = names.filter(|name| after.find(name).is_none()).cloned().collect();
    draft.surroundings.metadata = (before.metadata != after.metadata).then(|| after.metadata.clone());
    draft.surroundings.files = changed_files(before, after)?;
    draft.surroundings.config = config;
    // A rank needs every tensor's name and shape to find its share.
    let listed =
        if layouts.is_empty() { leave_unlisted(&mut draft, after) } else { vec![true; after.tensors.len()] };
    Ok(draft.finish(&listed))
}

fn changed_files(before: &Catalog, after: &Catalog) -> Result<BTreeMap<String, Option<Vec<u8>>>> {
    let gone = before.side_files.iter().filter(|file| after.side_file(&file.name).is_none());
    let mut files: BTreeMap<_, _> = gone.map(|file| (file.name.clone(), None)).collect();
    for file in &after.side_files {
        let bytes = Some(file.read()?);
        if before.side_file(&file.name).map(|old| old.read()).transpose()? != bytes {
            files.insert(file.name.clone(), bytes);
        }
    }
    Ok(files)
}

/// Sums up the unchanged tensors of one tile, if they are very many. Returns which are still listed.
fn leave_unlisted(draft: &mut Draft<'_>, catalog: &Catalog) -> Vec<bool> {
    let mut listed = vec![true; catalog.tensors.len()];
    let idle: Vec<_> = (draft.tiles.iter())
        .filter(|tile| {
            catalog.tensors[tile.tensor].bytes <= TILE_BYTES && draft.origins[tile.tensor] == Origin::Patched
        })
        .filter_map(|tile| Some((tile.tensor, tile.record.base.filter(|_| tile.record.change.is_none())?)))
        .collect();
    if idle.len() > ALWAYS_LISTED.max((catalog.bytes() / BYTES_WORTH_LISTING) as usize) {
        for (tensor, hash) in idle {
            draft.surroundings.unlisted.add(&catalog.tensors[tensor], u64::from_le_bytes(hash));
            listed[tensor] = false;
        }
    }
    listed
}
