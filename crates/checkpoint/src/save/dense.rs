//! Decides who writes which block. Blocks go by their digests, so replicas, tied weights and tensors
//! that have not changed are one case: each disk gets each once.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::agree::Agreed;
use crate::Body;
use crate::manifest::{Manifest, Place, blocks_of};

/// An old file is kept alive only for this much of it, or this share. Less is written again.
const WORTH_BYTES: u64 = 1 << 20;
const WORTH_SHARE: u64 = 64;

/// One disk's blocks.
#[derive(Default)]
pub(super) struct Division {
    /// Those that it has from the parent.
    pub(super) inherited: Vec<(String, Place)>,
    /// Those that it has from the parent as a base and patches.
    pub(super) patched: Vec<String>,
    /// For the rest, the rank that writes each.
    pub(super) writers: HashMap<String, usize>,
}

/// A block that the ranks of one disk have.
pub(super) struct Held {
    bytes: u64,
    /// That of the first item with it.
    position: usize,
    ranks: Vec<usize>,
}

/// By disk and then by digest, the blocks of the version.
pub(super) fn held_by_disk<'a>(
    agreed: &[Agreed<'a>],
    disk_of: impl Fn(usize) -> usize,
) -> BTreeMap<usize, HashMap<&'a String, Held>> {
    let mut disks = BTreeMap::<_, HashMap<_, _>>::new();
    for (position, Agreed { item, offers }) in agreed.iter().enumerate() {
        let Body::Tensor { dtype, blocks, .. } = &item.body else { continue };
        let chosen: HashSet<_> = blocks.iter().map(|block| &block.digest).collect();
        for &(rank, offer) in offers {
            for block in blocks_of(&offer.item).iter().filter(|block| chosen.contains(&block.digest)) {
                let bytes = dtype.byte_len(&block.shape).unwrap_or_default();
                let held = disks.entry(disk_of(rank)).or_default().entry(&block.digest);
                held.or_insert(Held { bytes, position, ranks: Vec::new() }).ranks.push(rank);
            }
        }
    }
    disks
}

/// Divides the blocks `held` on a disk where the parent's files `present` are. A `steady` division gives a
/// tensor to the same rank at every step, which then has its last value at hand.
pub(super) fn divide(
    held: HashMap<&String, Held>,
    parent: &Manifest,
    present: &HashSet<&String>,
    steady: bool,
) -> Division {
    let old_place =
        |digest: &String| parent.blocks.get(digest)?.iter().find(|place| present.contains(&place.file));
    let mut held: Vec<_> = held.into_iter().map(|(digest, held)| (digest, held, old_place(digest))).collect();
    let mut reusable = HashMap::<&String, u64>::new();
    for (place, bytes) in held.iter().filter_map(|(_, held, place)| Some(((*place)?, held.bytes))) {
        *reusable.entry(&place.file).or_default() += bytes;
    }
    let is_worth = |place: &&Place| {
        reusable[&place.file] >= WORTH_BYTES.min(parent.files[&place.file].bytes / WORTH_SHARE)
    };

    // What only one rank holds comes first, and then the largest, so that replicas even out the load.
    held.sort_unstable_by_key(|&(digest, Held { bytes, ref ranks, .. }, _)| {
        (ranks.first() != ranks.last(), std::cmp::Reverse(bytes), digest)
    });
    let (mut division, mut loads) = (Division::default(), HashMap::<usize, u64>::new());
    for (digest, Held { bytes, position, ranks }, old_place) in held {
        if let Some(place) = old_place.filter(is_worth) {
            division.inherited.push((digest.clone(), place.clone()));
        } else if !parent.blocks.contains_key(digest) && parent.is_present(digest, present) {
            division.patched.push(digest.clone());
        } else if steady {
            division.writers.insert(digest.clone(), ranks[position % ranks.len()]);
        } else if let Some(rank) = ranks.into_iter().min_by_key(|rank| loads.get(rank).copied()) {
            *loads.entry(rank).or_default() += bytes;
            division.writers.insert(digest.clone(), rank);
        }
    }
    division
}
