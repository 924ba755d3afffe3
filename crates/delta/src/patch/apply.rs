//! Applies a patch to a model in memory, or to one rank's share of it.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use weightplane_base::{Control, Result};
use weightplane_plan::{MemorySource, PlanError, Source, Wanted, view_of};
use weightplane_shard::Renumbered;
use weightplane_tensor::{Piece, Shape, Tensor};

use super::format::Origin;
use super::{Checked, Holding, Patch, PatchError, Patched, Share, Target, Update};

/// The names that a patch changed beside values.
#[derive(Clone, Debug, Default)]
pub struct Applied {
    /// The tensors that are new, or have another dtype or shape.
    pub added: Vec<String>,
    /// Those that are gone.
    pub removed: Vec<String>,
}

/// Turns `tensors`, the base of `patch` or a `share` of it, into its result. With `fixed_names`, a patch
/// that would add, remove or reshape any of them is refused. Whatever is refused has changed nothing.
pub fn apply(
    tensors: &mut BTreeMap<String, Tensor>,
    patch: &Arc<Patch>,
    share: Option<&Share>,
    fixed_names: bool,
    control: &Control,
) -> Result<Applied> {
    if share.is_some() && patch.surroundings.unlisted.count > 0 {
        return Err(PatchError::OnlyWhole { patch: patch.name() }.into());
    }
    let (listed, config) = (patch.tensors(), patch.surroundings.config.as_deref());
    let whole =
        || Ok(Holding { pieces: vec![Some(Piece::WHOLE); listed.len()], renumbered: BTreeMap::new() });
    let Holding { pieces, renumbered } =
        share.map_or_else(whole, |share| share.holding(&patch.catalog, config))?;
    let base = MemorySource::in_order(tensors.iter().map(|(name, tensor)| (name.clone(), tensor)))?;
    let firsts = aliases(tensors, patch);
    let paired = patch.pair(&base, share.map(|_| &pieces[..]), |tensor| firsts[tensor].is_some(), control)?;
    let changes = |entry: usize| {
        let mut tiles = patch.cells[entry].iter().flat_map(|cell| cell.1.clone());
        tiles.any(|tile| !patch.tiles[tile].payload.is_empty())
    };
    // What the patch leaves as it is must not change under another name.
    for &tensor in &paired.unlisted {
        if let Some(first) = firsts[tensor].filter(|first| patch.catalog.find(first).is_some_and(changes)) {
            let second = base.catalog().tensors[tensor].name.clone();
            return Err(PlanError::TiedButDifferent { first: first.clone(), second }.into());
        }
    }

    let new = (0..listed.len()).filter(|&tensor| patch.origins[tensor] != Origin::Patched);
    let wanted =
        new.clone().filter_map(|tensor| Some(Wanted::piece(&patch.catalog, tensor, pieces[tensor].clone()?)));
    let wanted: Vec<_> = wanted.collect::<Result<_>>()?;
    let elsewhere = new.filter(|&tensor| pieces[tensor].is_none()).map(|tensor| &listed[tensor].name);
    let gone = patch.surroundings.removed.iter().chain(elsewhere).filter(|name| tensors.contains_key(*name));
    let applied = Applied {
        added: wanted.iter().map(|wanted| listed[wanted.tensor].name.clone()).collect(),
        removed: gone.cloned().collect(),
    };
    if fixed_names && applied.added.len() + applied.removed.len() > 0 {
        let tensors = [applied.added, applied.removed].concat();
        return Err(PatchError::FixedNames { patch: patch.name(), tensors }.into());
    }

    let mut entries = vec![None; tensors.len()];
    for (entry, (base, piece)) in paired.bases.into_iter().zip(pieces).enumerate() {
        // A share of a group index is counted from zero, so its hashes are not the sender's.
        if let Some((base, piece)) =
            base.zip(piece).filter(|_| !renumbered.contains_key(&entry) || changes(entry))
        {
            entries[base] = Some((entry, piece));
        }
    }
    let targets = tensors.iter_mut().zip(entries).filter_map(|((name, tensor), entry)| {
        let (entry, piece) = entry?;
        let whole = listed[entry].shape.clone();
        let update =
            Update { offsets: Shape::from_elem(0, whole.len()), links: vec![(patch.clone(), entry)] };
        Some(Target { name: name.clone(), tensor, whole, piece, updates: vec![update] })
    });
    let checked = Checked::new(targets.collect(), control)?;
    let added = match wanted.is_empty() {
        true => Vec::new(),
        false => {
            let source = Patched::without_base(patch.clone());
            weightplane_plan::load(&Renumbered::new(&source, renumbered), wanted, control)?
        }
    };
    checked.write()?;
    applied.removed.iter().for_each(|name| drop(tensors.remove(name)));
    tensors.extend(applied.added.iter().cloned().zip(added));
    Ok(applied)
}

/// For each of `tensors`, its other name: one that `patch` lists, or else an earlier one. A name that loses
/// its tensor stands for no other, which would be left with the old one.
fn aliases<'a>(tensors: &'a BTreeMap<String, Tensor>, patch: &Patch) -> Vec<Option<&'a String>> {
    if tensors.keys().eq(patch.tensors().iter().map(|info| &info.name)) {
        return vec![None; tensors.len()];
    }
    let origin = |name: &String| patch.catalog.find(name).map(|entry| patch.origins[entry]);
    let listed = tensors.iter().filter(|(name, _)| origin(name) == Some(Origin::Patched));
    let mut firsts: HashMap<_, _> = listed.map(|(name, tensor)| (view_of(tensor), name)).collect();
    let first = |(name, tensor): (&'a String, &'a Tensor)| {
        if origin(name).is_some() || patch.surroundings.removed.binary_search(name).is_ok() {
            return None;
        }
        Some(*firsts.entry(view_of(tensor)).or_insert(name)).filter(|first| *first != name)
    };
    tensors.iter().map(first).collect()
}
