//! Joins the ranks' offers into the items of one version.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fmt::Debug;

use weightplane_base::Result;
use weightplane_tensor::check_cover;

use super::contents::Offer;
use crate::manifest::{Block, box_as_piece};
use crate::{Body, CheckpointError, Item};

/// Fails unless every rank has the same `values`.
pub(crate) fn check_same<T: PartialEq + Debug>(what: &str, values: &[T]) -> Result<()> {
    let Some(second) = values.iter().position(|value| *value != values[0]) else { return Ok(()) };
    let [first_has, second_has] = [0, second].map(|rank| format!("{:?}", values[rank]));
    Err(CheckpointError::RanksDisagree { what: what.into(), first: 0, first_has, second, second_has }.into())
}

/// An item of the version, and what each rank that has it offered.
pub(super) struct Agreed<'a> {
    pub(super) item: Item,
    pub(super) offers: Vec<(usize, &'a Offer)>,
}

/// The union of what ranks offer. Where they differ, the lowest rank's copy counts if `first_wins`.
pub(super) fn agree(offers: &[Vec<Offer>], first_wins: bool) -> Result<Vec<Agreed<'_>>> {
    let (mut agreed, mut positions) = (Vec::<Agreed<'_>>::new(), HashMap::new());
    let mut is_per_rank = HashMap::new();
    for (rank, offer) in
        offers.iter().enumerate().flat_map(|(rank, own)| own.iter().map(move |offer| (rank, offer)))
    {
        let (item, name) = (&offer.item, offer.item.name());
        let (first, expected) =
            *is_per_rank.entry((item.is_file, name.clone())).or_insert((rank, item.rank.is_some()));
        if expected != item.rank.is_some() {
            return Err(CheckpointError::RanksDiffer { name, first, second: rank }.into());
        }
        let position = *positions.entry((item.is_file, name, item.rank)).or_insert(agreed.len());
        if position == agreed.len() {
            agreed.push(Agreed { item: item.clone(), offers: Vec::new() });
        }
        agreed[position].offers.push((rank, offer));
    }
    for agreed in &mut agreed {
        agreed.item.of_some_ranks = agreed.item.rank.is_none() && agreed.offers.len() < offers.len();
        agreed.join(first_wins)?;
    }
    Ok(agreed)
}

impl Agreed<'_> {
    fn join(&mut self, first_wins: bool) -> Result<()> {
        let name = self.item.name();
        let differ =
            |first, second| Err(CheckpointError::RanksDiffer { name: name.clone(), first, second }.into());
        let first = self.offers[0].0;
        let expected = form(self.offers[0].1);
        if let Some(&(second, offer)) = self.offers.iter().find(|(_, offer)| form(offer) != expected) {
            let (what, second_has) = (format!("{name:?}"), form(offer));
            return Err(CheckpointError::RanksDisagree {
                what,
                first,
                first_has: expected,
                second,
                second_has,
            }
            .into());
        }
        match &mut self.item.body {
            Body::Value(value) => {
                let is_other = |offer: &Offer| matches!(&offer.item.body, Body::Value(other) if other.get() != value.get());
                match self.offers.iter().find(|(_, offer)| is_other(offer)) {
                    Some(&(second, _)) if !first_wins => differ(first, second),
                    _ => Ok(()),
                }
            }
            Body::Tensor { shape, blocks, .. } => {
                let mut holders = HashMap::<_, (usize, &Block)>::new();
                blocks.clear();
                for &(rank, offer) in &self.offers {
                    for block in crate::manifest::blocks_of(&offer.item) {
                        match holders.entry((&block.offsets, &block.shape)) {
                            Entry::Vacant(place) => blocks.push(place.insert((rank, block)).1.clone()),
                            Entry::Occupied(held) if held.get().1.digest != block.digest && !first_wins => {
                                return differ(held.get().0, rank);
                            }
                            Entry::Occupied(_) => {}
                        }
                    }
                }
                let pieces: Vec<_> = blocks
                    .iter()
                    .filter_map(|block| box_as_piece(&block.offsets, &block.shape, shape))
                    .collect();
                check_cover(shape, &pieces).map_err(|fault| {
                    CheckpointError::NotWhole { name: name.clone(), problem: fault.to_string() }.into()
                })
            }
            Body::Table(_) => Ok(()),
        }
    }
}

/// What all ranks' offers of one name must have in common.
fn form(offer: &Offer) -> String {
    match (&offer.item.body, &offer.table) {
        (Body::Tensor { dtype, shape, .. }, _) => {
            format!("{dtype} {shape:?} (wrap it in PerRank if it is meant to differ)")
        }
        (Body::Table(_), Some(table)) if table.is_update => "an update".into(),
        (Body::Table(_), _) => "a whole table".into(),
        (Body::Value(_), _) => "a plain value".into(),
    }
}
