//! Matches a version's items with the leaves of a target.

use std::collections::{HashMap, HashSet};

use weightplane_base::Result;
use weightplane_plan::{Mismatch, Signature, match_tensors};
use weightplane_tensor::{Dtype, Piece};

use crate::state::name_of;
use crate::{Body, CheckpointError, Entry, Item, Key, Restore, State, Version};

impl Version {
    /// The item of `selected` for each leaf of `target`, which has the same kind, dtype and shape: that
    /// of its piece if it is among `pieces`, by stored name. Leaves that are `optional` need none.
    pub(crate) fn pair<'a>(
        &self,
        mut selected: Vec<(Vec<Key>, &'a Item)>,
        target: &State,
        restore: &Restore,
        pieces: &HashMap<String, Option<Piece>>,
        optional: &HashSet<String>,
    ) -> Result<Vec<Option<&'a Item>>> {
        let world = restore.place()?.1;
        let own: Vec<_> = target.leaves.iter().map(|leaf| name_of(&leaf.path)).collect();
        if world != self.world() {
            let wanted: HashSet<_> = own.iter().collect();
            if let Some((path, _)) =
                selected.iter().find(|(path, item)| item.rank.is_some() && wanted.contains(&name_of(path)))
            {
                return Err(CheckpointError::PerRankWorld {
                    name: name_of(path),
                    saved: self.world(),
                    world,
                }
                .into());
            }
            selected.retain(|(_, item)| item.rank.is_none());
        }
        if world > 1 {
            // What only some ranks saved, as pipeline stages do, only some restore.
            let wanted: HashSet<_> = own.iter().collect();
            selected.retain(|(path, item)| !item.of_some_ranks || wanted.contains(&name_of(path)));
        }
        // What is no tensor is matched by its name and kind alone.
        let other = |name: &String, kind: &str| (format!("{name} ({kind})"), Dtype::U8, Default::default());
        let stored = selected.iter().map(|(path, item)| match &item.body {
            Body::Tensor { dtype, shape, .. } => {
                let piece = pieces.get(&item.name()).and_then(Option::as_ref);
                (name_of(path), *dtype, piece.map_or_else(|| shape.clone(), |piece| piece.shape(shape)))
            }
            Body::Value(_) => other(&name_of(path), "a plain value"),
            Body::Table(_) => other(&name_of(path), "a table"),
        });
        let wanted = target.leaves.iter().zip(&own).map(|(leaf, name)| match &leaf.entry {
            Entry::Tensor { dtype, shape, .. } => (name.clone(), *dtype, shape.clone()),
            Entry::Value(_) => other(name, "a plain value"),
            Entry::Table { .. } => other(name, "a table"),
            _ => other(name, "an update or batches, which cannot be filled"),
        });
        let (stored, wanted): (Vec<_>, Vec<_>) = (stored.collect(), wanted.collect());
        let [stored, wanted] = [&stored, &wanted].map(|all| {
            all.iter()
                .map(|(name, dtype, shape)| Signature { name, dtype: *dtype, shape: shape.clone() })
                .collect::<Vec<_>>()
        });
        let (positions, mut mismatches) = match_tensors(&stored, &wanted);
        mismatches.retain(|mismatch| match mismatch {
            Mismatch::Missing { tensor } => restore.only.is_empty() && !optional.contains(tensor),
            Mismatch::Surplus { .. } => !restore.allow_unused,
            _ => true,
        });
        if !mismatches.is_empty() {
            return Err(self.mismatch(mismatches.iter().map(ToString::to_string).collect()));
        }
        let mut pairs = vec![None; own.len()];
        for ((_, item), leaf) in selected.into_iter().zip(positions) {
            leaf.into_iter().for_each(|leaf| pairs[leaf] = Some(item));
        }
        Ok(pairs)
    }
}
