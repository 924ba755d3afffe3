//! Restores a version, on any number of ranks.

use std::collections::{BTreeMap, HashMap, HashSet};

use serde::Deserialize;
use weightplane_base::{Control, Result};
use weightplane_delta::{Column, Modulo, Ownership, Picked, Rows, Sharding, StoredRows};
use weightplane_plan::{PlanError, Source, Wanted, names};
use weightplane_tensor::{Dtype, Pages, Tensor};

use crate::manifest::{Chain, box_as_piece};
use crate::state::name_of;
use crate::version::Boxes;
use crate::{Body, CheckpointError, Entry, Item, Key, Leaf, State, TableReader, Version};

/// What to restore, and for whom. The default is everything, for a single process.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Restore {
    /// This rank, and the number of ranks.
    pub rank_and_world: Option<(usize, usize)>,
    /// Only the entries whose names, or whose containers' names, match one of these globs.
    pub only: Vec<String>,
    /// Pairs of old and new parts of the names, replaced in order.
    pub rename: Vec<(String, String)>,
    /// Let the version have entries that the target has not.
    pub allow_unused: bool,
    /// How tables are shared out, by their new names, with `*` for all others. The default is Python's
    /// `key % world`, or replicated if the table was.
    pub sharding: BTreeMap<String, Sharding>,
    /// Give new tables this many rows, padded.
    pub capacity: Option<u64>,
    /// Pad the tables of a target, rather than leave their spare rows as they are.
    pub pad: bool,
    /// The tables of a target in which row `i` is key `i`. Every rank gets all of such a table, and its
    /// stored keys must be just those.
    pub indexed: Vec<String>,
}

impl Restore {
    pub(crate) fn place(&self) -> Result<(usize, usize)> {
        let place = Some(self.rank_and_world.unwrap_or((0, 1)))
            .filter(|&(rank, world)| rank < world && world <= i32::MAX as usize);
        place.ok_or_else(|| CheckpointError::Unsuitable { what: "rank must be below world" }.into())
    }

    pub(crate) fn ownership(&self, name: &str, chain: &Chain) -> Result<Ownership> {
        let usual = if chain.replicated { Sharding::Replicated } else { Sharding::Modulo(Modulo::Python) };
        if self.indexed.iter().any(|indexed| indexed == name) {
            return Ok(Ownership::ALL);
        }
        let (rank, world) = self.place()?;
        Ownership::new(self.sharding.get(name).or(self.sharding.get("*")).unwrap_or(&usual), rank, world)
    }
}

impl Version {
    /// The items that `restore` asks for, under their new paths. On as many ranks as saved them,
    /// per-rank items are this rank's; otherwise they are every rank's.
    pub fn select(&self, restore: &Restore) -> Result<Vec<(Vec<Key>, &Item)>> {
        let (rank, world) = restore.place()?;
        let is_for_us =
            |item: &&Item| !item.is_file && item.rank.is_none_or(|own| own == rank || world != self.world());
        let items: Vec<_> = self.items().iter().filter(is_for_us).collect();
        let old: Vec<_> = items.iter().map(|item| item.name()).collect();
        let kept = names::pick(&old, &restore.only, &self.name())?;
        let mut new: Vec<_> = kept.iter().map(|&index| old[index].clone()).collect();
        names::rename(&mut new, &restore.rename, &self.name())?;
        let selected: Vec<_> = kept
            .into_iter()
            .zip(new)
            .map(|(index, name)| (repath(&items[index].path, &name), items[index]))
            .collect();
        let is_table = |name: &String| {
            selected.iter().any(|(path, item)| matches!(item.body, Body::Table(_)) && name_of(path) == *name)
        };
        match restore.sharding.keys().find(|name| *name != "*" && !is_table(name)) {
            Some(name) => Err(self.mismatch(vec![format!("it has no table {name:?} to share out")])),
            None => Ok(selected),
        }
    }

    /// This rank's rows of the table `name`, to be read in batches.
    pub fn table(&self, name: &str, restore: &Restore) -> Result<TableReader> {
        let chain = self.chain(name)?;
        TableReader::new(self, name, chain, restore.ownership(name, chain)?)
    }

    /// Reads into new memory. Tensors come whole, and tables as this rank's rows in order of key.
    pub fn load(&self, restore: &Restore, control: &Control) -> Result<State> {
        let selected = self.select(restore)?;
        if self.unread.is_some() && selected.iter().any(|(_, item)| is_in_parts(item)) {
            return self.whole()?.load(restore, control);
        }
        let label = |path: &[Key], item: &Item| {
            name_of(path) + &item.rank.map(|rank| format!(" of rank {rank}")).unwrap_or_default()
        };
        let mut boxes = Boxes::new(self);
        selected.iter().try_for_each(|(path, item)| boxes.add_whole(label(path, item), item))?;
        let source = boxes.into_source()?;
        let tensors = weightplane_plan::load(&source, Wanted::everything(&source.catalog), control)?;
        let mut tensors: HashMap<_, _> =
            source.catalog.tensors.iter().map(|info| &info.name).zip(tensors).collect();

        let mut state = State::default();
        for (path, item) in selected {
            let name = label(&path, item);
            let entry = match &item.body {
                Body::Value(value) => Some(Entry::Value(value.clone())),
                Body::Tensor { .. } => tensors.remove(&name).map(Entry::from),
                Body::Table(chain) => {
                    let picked = self.pick_rows(&name, chain, restore, restore.capacity, control)?;
                    let len = picked.keys().len() as u64;
                    let mut rows = allocate(&chain.columns, restore.capacity.unwrap_or(len))?;
                    fill_rows(&picked, &mut rows, true, control).map_err(CheckpointError::in_table(&name))?;
                    Some(Entry::Table { rows, len: Some(len) })
                }
            };
            state.numpy.extend(item.numpy.then_some(state.leaves.len()));
            state.leaves.extend(entry.map(|entry| Leaf { path, rank: item.rank, entry }));
        }
        Ok(state)
    }

    /// Fills the tensors and tables of `target`, and replaces its values. Names, dtypes, shapes and
    /// capacities are checked before anything is written. With `only`, the target may have more.
    pub fn load_into(&self, target: &mut State, restore: &Restore, control: &Control) -> Result<()> {
        let pairs = self.pair(self.select(restore)?, target, restore, &HashMap::new(), &HashSet::new())?;
        if self.unread.is_some() {
            let shards = target.leaves.iter().zip(pairs).filter_map(|(leaf, item)| {
                let (Entry::Tensor { shards, .. }, item) = (&leaf.entry, self.items().element_offset(item?)?)
                else {
                    return None;
                };
                Some(shards.iter().map(move |shard| (item, shard)))
            });
            return self
                .with_parts(self.manifest.parts_for(shards.flatten()))?
                .load_into(target, restore, control);
        }
        let mut boxes = Boxes::new(self);
        let (mut tensors, mut tables, mut values) = (Vec::new(), Vec::new(), Vec::new());
        for (leaf, item) in target.leaves.iter_mut().zip(pairs) {
            let name = name_of(&leaf.path);
            match (&mut leaf.entry, item.map(|item| &item.body)) {
                (Entry::Value(value), Some(Body::Value(stored))) => values.push((value, stored)),
                (Entry::Tensor { shards, .. }, Some(Body::Tensor { dtype, shape, blocks })) => {
                    for (index, shard) in shards.iter_mut().enumerate() {
                        if box_as_piece(&shard.offsets, shard.tensor.shape(), shape).is_none() {
                            return Err(self.mismatch(vec![format!("a shard of {name:?} lies outside it")]));
                        }
                        let name = if index == 0 { name.clone() } else { format!("{name} (shard {index})") };
                        boxes.add(name.clone(), *dtype, blocks, &shard.offsets, shard.tensor.shape())?;
                        tensors.push((name, &mut shard.tensor));
                    }
                }
                (Entry::Table { rows, len }, Some(Body::Table(chain))) => {
                    let capacity = check_target(rows, chain).map_err(CheckpointError::in_table(&name))?;
                    tables.push((
                        self.pick_rows(&name, chain, restore, Some(capacity), control)?,
                        name,
                        rows,
                        len,
                    ));
                }
                _ => {}
            }
        }

        let source = boxes.into_source()?;
        let mut tensors: Vec<_> =
            tensors.iter_mut().map(|(name, tensor)| (name.as_str(), &mut **tensor)).collect();
        weightplane_plan::load_into(&source, &Wanted::everything(&source.catalog), &mut tensors, control)?;
        for (picked, name, rows, len) in tables {
            let filled =
                fill_rows(&picked, rows, restore.pad, control).map_err(CheckpointError::in_table(&name));
            filled.map_err(|cause| PlanError::PartialWrite { cause })?;
            *len = Some(picked.keys().len() as u64);
        }
        values.into_iter().for_each(|(value, stored)| value.clone_from(stored));
        Ok(())
    }

    pub(crate) fn pick_rows(
        &self,
        name: &str,
        chain: &Chain,
        restore: &Restore,
        capacity: Option<u64>,
        control: &Control,
    ) -> Result<Picked<StoredRows>> {
        let picked = TableReader::new(self, name, chain, restore.ownership(name, chain)?)?
            .next_picked(usize::MAX, control)?;
        let rows = picked.keys().len() as u64;
        // Keys ascend and differ, so the ends tell.
        let is_range = Some(rows) == capacity
            && picked.keys().last().is_none_or(|&last| picked.keys()[0] == 0 && last as u64 == rows - 1);
        if !is_range && restore.indexed.iter().any(|indexed| indexed == name) {
            return Err(CheckpointError::in_table(name)(
                CheckpointError::NotIndexed { rows, capacity: capacity.unwrap_or(0) }.into(),
            ));
        }
        match capacity.filter(|&capacity| capacity < rows) {
            Some(capacity) => {
                Err(CheckpointError::in_table(name)(CheckpointError::OverCapacity { rows, capacity }.into()))
            }
            None => Ok(picked),
        }
    }

    pub(crate) fn mismatch(&self, mismatches: Vec<String>) -> weightplane_base::Error {
        CheckpointError::Mismatch { step: self.record.step, mismatches }.into()
    }
}

fn is_in_parts(item: &Item) -> bool {
    matches!(&item.body, Body::Tensor { shape, blocks, .. } if blocks.is_empty() && !shape.contains(&0))
}

/// The path whose name is `name`, nested as `old` is where the two end alike, and else at each dot.
fn repath(old: &[Key], name: &str) -> Vec<Key> {
    if name_of(old) == name {
        return old.to_vec();
    }
    let (mut front, mut kept) = (name, old.len());
    while let Some(rest) = old[..kept].last().and_then(|key| front.strip_suffix(&key.to_string())) {
        let Some(rest) = rest.strip_suffix('.').or(rest.is_empty().then_some("")) else { break };
        (front, kept) = (rest, kept - 1);
    }
    // The first key stays a level of its own; below it, a renamed key of a state dict stays one key.
    let front: Vec<_> =
        if kept == old.len() { front.splitn(old.len(), '.').collect() } else { front.split('.').collect() };
    front
        .into_iter()
        .filter(|key| !key.is_empty())
        .map(|key| Key::Text(key.into()))
        .chain(old[kept..].iter().cloned())
        .collect()
}

/// The capacity of `rows`, which must have the columns of `chain`.
pub(crate) fn check_target(rows: &Rows, chain: &Chain) -> Result<u64> {
    check_columns(&chain.columns, &rows.describe()?)?;
    let mut tensors: Vec<_> = rows.columns.values().chain([&rows.keys]).collect();
    tensors.sort_by_key(|tensor| tensor.buffer().addresses().start);
    let overlap =
        tensors.array_windows().any(|[a, b]| a.buffer().addresses().end > b.buffer().addresses().start);
    if rows.slots.is_some() || overlap || tensors.iter().any(|tensor| tensor.strides().is_some()) {
        return Err(CheckpointError::Unsuitable {
            what: "to be filled, its keys and columns must be contiguous and apart, with no list of rows",
        }
        .into());
    }
    Ok(rows.keys.shape()[0])
}

pub(crate) fn check_columns(expected: &[Column], found: &[Column]) -> Result<()> {
    let show = |columns: &[Column]| columns.iter().map(Column::to_string).collect();
    if expected == found {
        Ok(())
    } else {
        Err(CheckpointError::ColumnsChanged { expected: show(expected), found: show(found) }.into())
    }
}

fn allocate(columns: &[Column], rows: u64) -> Result<Rows> {
    let zeros = |column: &Column| {
        let pages = Pages::zeroed(column.row_bytes().saturating_mul(rows))?;
        Tensor::new(column.dtype, &column.shape(rows), pages)
    };
    let keys = zeros(&Column { name: String::new(), dtype: Dtype::I64, row_shape: Default::default() })?;
    let columns =
        columns.iter().map(|column| Ok((column.name.clone(), zeros(column)?))).collect::<Result<_>>()?;
    Ok(Rows { keys, columns, slots: None })
}

/// Reads into the first rows of `rows`. Padding is key -1 and zeros.
pub(crate) fn fill_rows(
    picked: &Picked<StoredRows>,
    rows: &mut Rows,
    pad: bool,
    control: &Control,
) -> Result<()> {
    let mut pieces = Wanted::everything(picked.catalog());
    pieces.retain(|wanted| wanted.tensor == 0 || wanted.tensor >= Picked::<StoredRows>::FIRST_COLUMN);
    let mut filled: Vec<_> =
        pieces.iter().zip([&mut rows.keys].into_iter().chain(rows.columns.values_mut())).collect();
    for (wanted, tensor) in filled.iter_mut().filter(|_| pad) {
        let spare = wanted.bytes as usize..tensor.buffer().len();
        weightplane_cuda::fill(tensor, spare, if wanted.tensor == 0 { 0xff } else { 0 })?;
    }
    // SAFETY: the tensors are new, or `check_target` has shown that they are contiguous.
    unsafe { weightplane_plan::fill_tensors(picked, filled, "restoring", control) }
}
