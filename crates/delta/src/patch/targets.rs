//! Finds where the tiles of patches lie in tensors in memory.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use weightplane_base::Result;
use weightplane_plan::{PlanError, check_apart, copies_for, view_of};
use weightplane_tensor::{Piece, Shape, StridedCopy, Tensor};

use super::codec::{Coder, Edits};
use super::{Patch, PatchError};

/// A patch, and the position of one of its tensors.
pub type Link = (Arc<Patch>, usize);

/// Whether two links have the same dtype, shape and tiles.
pub fn are_alike(a: &Link, b: &Link) -> bool {
    let [own, other] = [a, b].map(|(patch, tensor)| &patch.tensors()[*tensor]);
    let [cells, others] = [a, b].map(|(patch, tensor)| patch.cells[*tensor].iter().map(|cell| &cell.0));
    (own.dtype, &own.shape) == (other.dtype, &other.shape) && cells.eq(others)
}

/// The patches of one box of a tensor, to be applied one after another.
pub struct Update {
    /// Where the box starts along each axis.
    pub offsets: Shape,
    /// The tensors of all have the box's shape, and [are alike](are_alike).
    pub links: Vec<Link>,
}

/// A tensor in memory that holds a piece of a larger one.
pub struct Target<'a> {
    /// Its name, for messages.
    pub name: String,
    /// The memory, in the dtype of its updates and the packed shape of `piece`.
    pub tensor: &'a mut Tensor,
    /// The shape of the larger tensor.
    pub whole: Shape,
    /// What it holds of that.
    pub piece: Piece,
    /// What to apply. Tiles outside `piece` are passed over.
    pub updates: Vec<Update>,
}

/// One tile of a target.
pub(super) struct Work {
    pub(super) target: usize,
    /// In each patch in turn.
    pub(super) tiles: Vec<(Arc<Patch>, usize)>,
    pub(super) len: usize,
    /// From the target's memory to the tile.
    pub(super) copies: Vec<StridedCopy>,
}

impl Work {
    pub(super) fn payload_bytes(&self) -> u64 {
        let payloads = self.tiles.iter().map(|(patch, tile)| &patch.tiles[*tile].payload);
        payloads.map(|payload| payload.end - payload.start).sum()
    }

    /// Where the tile is in the target's memory, if that is one run.
    pub(super) fn run(&self) -> Option<Range<usize>> {
        let [only] = &self.copies[..] else { return None };
        only.is_contiguous().then(|| only.from as usize..only.from as usize + self.len)
    }

    /// The tile's bytes in `buffer`.
    pub(super) fn gather<'a>(&self, memory: &[u8], buffer: &'a mut Vec<u8>) -> &'a mut [u8] {
        buffer.resize(buffer.len().max(self.len), 0);
        self.copies.iter().for_each(|copy| copy.apply(memory, buffer));
        &mut buffer[..self.len]
    }

    /// Takes `bytes`, which have `hash`, through every patch. Returns what changed, unless that is most of it.
    pub(super) fn advance(
        &self,
        payloads: &[&[u8]],
        bytes: &mut [u8],
        mut hash: u64,
        coder: &mut Coder,
    ) -> Result<Option<Vec<Edits>>> {
        let mut edits = Some(Vec::new());
        for ((patch, index), payload) in self.tiles.iter().zip(payloads) {
            patch.check_base(*index, hash)?;
            let tile = &patch.tiles[*index];
            if !payload.is_empty() {
                let is_sparse = patch.advance(*index, payload, bytes, coder)?;
                edits = edits.filter(|_| is_sparse);
                edits
                    .iter_mut()
                    .for_each(|all| all.push(coder.edits(patch.tensors()[tile.tensor].dtype, bytes)));
            }
            hash = tile.result;
        }
        Ok(edits)
    }
}

/// The tiles of `targets`, in the order of their payloads. Tied targets are patched once.
pub(super) fn plan(targets: &[Target<'_>]) -> Result<Vec<Work>> {
    let (mut works, mut firsts, mut distinct) = (Vec::new(), HashMap::new(), Vec::new());
    for (index, target) in targets.iter().enumerate() {
        let start = works.len();
        target.updates.iter().try_for_each(|update| list_tiles(index, target, update, &mut works))?;
        if start == works.len() {
            continue;
        }
        let (first, own) =
            firsts.entry(view_of(target.tensor)).or_insert((index, start..works.len())).clone();
        if first == index {
            distinct.push((&*target.name, &*target.tensor));
            continue;
        }
        let effect = |work: &Work| {
            let tiles = work.tiles.iter().map(|(patch, tile)| &patch.tiles[*tile]);
            (work.copies.clone(), tiles.map(|tile| (tile.base, tile.result)).collect::<Vec<_>>())
        };
        if !works[own].iter().map(effect).eq(works[start..].iter().map(effect)) {
            let (first, second) = (targets[first].name.clone(), target.name.clone());
            return Err(PlanError::TiedButDifferent { first, second }.into());
        }
        works.truncate(start);
    }
    check_apart(distinct)?;
    works.sort_by_key(|work| work.tiles.last().map(|(patch, tile)| (Arc::as_ptr(patch), *tile)));
    Ok(works)
}

fn list_tiles(index: usize, target: &Target<'_>, update: &Update, works: &mut Vec<Work>) -> Result<()> {
    let Some((patch, tensor)) = update.links.first() else { return Ok(()) };
    let (own, whole) = (&patch.tensors()[*tensor], &target.whole);
    let info = weightplane_plan::TensorInfo { shape: whole.clone(), ..own.clone() };
    for (position, (cell, tiles)) in patch.cells[*tensor].iter().enumerate() {
        let (mut placed, mut is_outside, mut is_cut) = (Piece::WHOLE, false, false);
        for (axis, offset) in update.offsets.iter().enumerate() {
            let (start, end) = cell.ranges(&own.shape, axis)[0];
            let (start, end, held) = (start + offset, end + offset, target.piece.ranges(whole, axis));
            let shared: u64 =
                held.iter().map(|range| range.1.min(end).saturating_sub(range.0.max(start))).sum();
            (is_outside, is_cut) = (is_outside || shared == 0, is_cut || shared < end - start);
            placed = placed.cut(whole, axis, [(start, end)]);
        }
        if is_outside {
            continue;
        } else if is_cut {
            return Err(PatchError::CutsTile { patch: patch.name(), tensor: target.name.clone() }.into());
        }
        for (number, tile) in patch.tiles[tiles.clone()].iter().enumerate() {
            let in_link =
                |(patch, tensor): &Link| (patch.clone(), patch.cells[*tensor][position].1.start + number);
            let (mut copies, held) = (Vec::new(), (&target.piece, target.tensor.strides()));
            copies_for(&info, (&placed, tile.range.clone()), held, |copy| copies.push(copy))?;
            works.push(Work {
                target: index,
                tiles: update.links.iter().map(in_link).collect(),
                len: tile.len(),
                copies,
            });
        }
    }
    Ok(())
}
