//! Takes a target from the version that it holds to another. All is checked before anything is written.

use std::collections::{HashMap, HashSet};

use weightplane_base::{Control, Result};
use weightplane_delta::patch::{Checked, Target, Update, are_alike};
use weightplane_plan::{PlanError, Wanted, load_into, view_of};
use weightplane_shard::Renumbered;
use weightplane_tensor::{Piece, Tensor};

use super::share::Pieces;
use super::tables::TableStep;
use super::{Followed, Held};
use crate::manifest::{Block, BlockPlace, box_as_piece, placed_blocks};
use crate::patches::BlockOpener;
use crate::state::name_of;
use crate::version::Boxes;
use crate::{Body, CheckpointError, Entry, Item, Key, Restore, State, Version};

pub(super) fn advance(
    held: &mut Held,
    version: &Version,
    target: &mut State,
    restore: &Restore,
    control: &Control,
) -> Result<Followed> {
    let pieces = &held.pieces;
    let pairs = pair(version, target, restore, pieces)?;
    let mut dense = Dense::new(version, held.version.as_ref(), pieces);
    let (mut filled, mut tables, mut values) = (HashMap::new(), Vec::new(), Vec::new());
    for (leaf, item) in target.leaves.iter_mut().zip(pairs).filter_map(|(leaf, item)| Some((leaf, item?))) {
        let name = name_of(&leaf.path);
        let memory = memory_of(&leaf.entry, restore.indexed.contains(&name));
        // Other memory under the same name holds nothing that is known.
        let known = held.filled.get(&name).filter(|(own, _)| *own == memory).map(|(_, len)| *len);
        filled.insert(name.clone(), (memory, 0));
        match (&mut leaf.entry, &item.body) {
            (Entry::Value(value), Body::Value(stored)) => values.push((value, stored)),
            (Entry::Tensor { shards, .. }, _) => {
                for (index, shard) in shards.iter_mut().enumerate() {
                    let name = if index == 0 { name.clone() } else { format!("{name} (shard {index})") };
                    dense.add(name, item, &shard.offsets, &mut shard.tensor, known.is_some())?;
                }
            }
            (Entry::Table { rows, len }, Body::Table(chain)) => {
                let (table, since) = (([&*name, &item.name()], chain), held.version.as_ref().zip(known));
                tables.push((
                    TableStep::new(version, table, rows, since, restore, control)?,
                    name,
                    rows,
                    len,
                ));
            }
            _ => {}
        }
    }

    let count = |is_wanted: fn(&TableStep) -> bool| tables.iter().filter(|table| is_wanted(&table.0)).count();
    let followed = Followed {
        step: version.record.step,
        patched: dense.patched.len() + count(|step| matches!(step, TableStep::Update(_))),
        read: dense.read.len() + count(|step| matches!(step, TableStep::Read(_))),
    };
    dense.write(control)?;
    for (step, name, rows, len) in tables {
        let written = step.write(rows, restore.pad, control).map_err(CheckpointError::in_table(&name));
        *len = Some(written.map_err(|cause| PlanError::PartialWrite { cause })?);
        filled.entry(name).and_modify(|(_, own)| *own = len.unwrap_or_default());
    }
    values.into_iter().for_each(|(value, stored)| value.clone_from(stored));
    held.filled = filled;
    Ok(followed)
}

/// Where a tensor's elements lie.
fn place_of(tensor: &Tensor) -> Vec<u64> {
    let start = tensor.buffer().addresses().start as u64;
    [&[start], tensor.shape(), tensor.strides().unwrap_or_default()].concat()
}

/// The keys of an indexed table are made up for each poll.
fn memory_of(entry: &Entry, is_indexed: bool) -> Vec<u64> {
    match entry {
        Entry::Tensor { shards, .. } => shards.iter().flat_map(|shard| place_of(&shard.tensor)).collect(),
        Entry::Table { rows, .. } => {
            rows.columns.values().chain((!is_indexed).then_some(&rows.keys)).flat_map(place_of).collect()
        }
        _ => Vec::new(),
    }
}

/// As for a restore, but without the entries that `target` has nothing of. Tied weights need one name.
fn pair<'a>(
    version: &'a Version,
    target: &State,
    restore: &Restore,
    pieces: &Pieces,
) -> Result<Vec<Option<&'a Item>>> {
    let entry = |path: &[Key]| name_of(path).split('.').next().unwrap_or_default().to_owned();
    let entries: HashSet<_> = target.leaves.iter().map(|leaf| entry(&leaf.path)).collect();
    let mut selected = version.select(restore)?;
    selected.retain(|(path, item)| {
        // A flat state is one model, of which no tensor may be left behind.
        let is_flat_tensor = path.len() == 1 && matches!(item.body, Body::Tensor { .. });
        (is_flat_tensor || entries.contains(&entry(path))) && pieces.held.get(&item.name()) != Some(&None)
    });
    let stored: HashSet<_> = selected.iter().map(|(path, _)| name_of(path)).collect();
    let views =
        target.leaves.iter().filter_map(|leaf| Some((name_of(&leaf.path), view_of(leaf.entry.as_tensor()?))));
    let (named, others): (Vec<_>, Vec<_>) = views.partition(|(name, _)| stored.contains(name));
    let named: HashSet<_> = named.into_iter().map(|(_, view)| view).collect();
    let tied = others.into_iter().filter(|(_, view)| named.contains(view)).map(|(name, _)| name).collect();
    version.pair(selected, target, restore, &pieces.held, &tied)
}

/// The tensors of a target, by what is to be done to them.
struct Dense<'a> {
    version: &'a Version,
    earlier: Option<&'a Version>,
    /// The blocks of the earlier version.
    before: HashMap<BlockPlace<'a>, &'a Block>,
    pieces: &'a Pieces,
    opener: BlockOpener<'a>,
    boxes: Boxes<'a>,
    /// By address and size, the first target there and the digests of its blocks.
    seen: HashMap<(usize, usize), (String, Vec<&'a String>)>,
    /// By where a target's elements lie, the piece that it is to have.
    planned: HashMap<Vec<u64>, Piece>,
    patched: Vec<Target<'a>>,
    /// Each with its piece of the tensor of that name in `boxes`, and its group size if it is renumbered.
    read: Vec<(String, &'a mut Tensor, Piece, Option<u64>)>,
}

impl<'a> Dense<'a> {
    fn new(version: &'a Version, earlier: Option<&'a Version>, pieces: &'a Pieces) -> Self {
        let before = earlier.iter().flat_map(|earlier| earlier.items()).flat_map(placed_blocks).collect();
        let (opener, boxes) = (BlockOpener::new(version), Boxes::new(version));
        Self {
            version,
            earlier,
            before,
            pieces,
            opener,
            boxes,
            seen: HashMap::new(),
            planned: HashMap::new(),
            patched: Vec::new(),
            read: Vec::new(),
        }
    }

    /// Plans for `tensor`, the follower's share of `item` or else the box of it at `offsets`.
    fn add(
        &mut self,
        name: String,
        item: &'a Item,
        offsets: &[u64],
        tensor: &'a mut Tensor,
        is_known: bool,
    ) -> Result<()> {
        let Body::Tensor { dtype, shape, blocks } = &item.body else { return Ok(()) };
        let (share, group_size) =
            (self.pieces.held.get(&item.name()).cloned().flatten(), self.pieces.renumbered.get(&item.name()));
        let piece = share.clone().or_else(|| box_as_piece(offsets, tensor.shape(), shape));
        let piece = piece
            .ok_or_else(|| self.version.mismatch(vec![format!("a shard of {name:?} lies outside it")]))?;
        let digests: Vec<_> = blocks.iter().map(|block| &block.digest).collect();
        let memory = tensor.buffer().addresses();
        let (first, own) =
            self.seen.entry((memory.start, memory.len())).or_insert((name.clone(), digests.clone()));
        if *own != digests && !memory.is_empty() {
            return Err(PlanError::TiedButDifferent { first: first.clone(), second: name }.into());
        }
        // Read under one name, tied weights would no longer be the base of the other's patch.
        if self.planned.insert(place_of(tensor), piece.clone()).as_ref() == Some(&piece) {
            return Ok(());
        }
        match if is_known { self.updates(item, &piece)? } else { None } {
            Some(updates) if updates.is_empty() => {}
            Some(updates) if group_size.is_none() => {
                self.patched.push(Target { name, tensor, whole: shape.clone(), piece, updates })
            }
            _ => {
                match share {
                    Some(_) => self.boxes.add_whole(name.clone(), item)?,
                    None => self.boxes.add(name.clone(), *dtype, blocks, offsets, tensor.shape())?,
                }
                self.read.push((name, tensor, share.unwrap_or_default(), group_size.copied()));
            }
        }
        Ok(())
    }

    /// The patches of the blocks of `item` that `piece` touches. `None` unless they lead all the way.
    fn updates(&mut self, item: &'a Item, piece: &Piece) -> Result<Option<Vec<Update>>> {
        let (Body::Tensor { dtype, .. }, Some(earlier)) = (&item.body, self.earlier) else {
            return Ok(None);
        };
        let is_touched = |block: &&Block| {
            let meets = |axis: usize, &(start, end): &(u64, u64)| {
                start < block.offsets[axis] + block.shape[axis] && block.offsets[axis] < end
            };
            piece.cuts().iter().all(|cut| cut.ranges.iter().any(|range| meets(cut.axis, range)))
        };
        let mut updates = Vec::new();
        for (place, block) in placed_blocks(item).filter(|(_, block)| is_touched(block)) {
            let Some(old) = self.before.get(&place) else { return Ok(None) };
            if old.digest == block.digest {
                continue;
            }
            let links = self.version.manifest.links_since((&earlier.manifest, &old.digest), &block.digest);
            let links =
                links.into_iter().flatten().map(|link| self.opener.link(link)).collect::<Result<_>>()?;
            let update = Update { offsets: block.offsets.clone(), links };
            let mut forms = update.links.iter().map(|(patch, tensor)| &patch.tensors()[*tensor]);
            if update.links.is_empty()
                || forms.any(|it| (it.dtype, &it.shape) != (*dtype, &block.shape))
                || !update.links.array_windows().all(|[a, b]| are_alike(a, b))
            {
                return Ok(None);
            }
            updates.push(update);
        }
        Ok(Some(updates))
    }

    fn write(mut self, control: &Control) -> Result<()> {
        let checked = Checked::new(self.patched, control)?;
        let source = self.boxes.into_source()?;
        self.read.sort_by(|a, b| a.0.cmp(&b.0));
        let wanted = self
            .read
            .iter()
            .zip(0..)
            .map(|(read, tensor)| Wanted::piece(&source.catalog, tensor, read.2.clone()));
        let wanted: Vec<_> = wanted.collect::<Result<_>>()?;
        let groups = self.read.iter().zip(0..).filter_map(|(read, tensor)| Some((tensor, read.3?))).collect();
        let mut targets: Vec<_> =
            self.read.iter_mut().map(|(name, tensor, ..)| (name.as_str(), &mut **tensor)).collect();
        load_into(&Renumbered::new(&source, groups), &wanted, &mut targets, control)?;
        checked.write()
    }
}
