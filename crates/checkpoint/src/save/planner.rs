//! Rank 0's side of a save. It alone hears what every rank has, tells each what to write, and makes the
//! manifest. So what any other rank sends, hears and works out is the size of its own share.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Mutex;

use serde::{Deserialize, Serialize};
use weightplane_base::Result;
use weightplane_storage::Location;

use super::SaveOptions;
use super::agree::{Agreed, agree};
use super::chores::Chores;
use super::contents::Offer;
use super::dense::{divide, held_by_disk};
use super::tables::Table;
use super::writer::Written;
use crate::data::Opener;
use crate::manifest::{Block, BlockPlace, Manifest, placed_blocks};
use crate::{Body, CheckpointError, Item, Kind};

/// What a rank can tell of its disk.
#[derive(Serialize, Deserialize)]
pub(super) struct Survey {
    /// The first rank on it.
    pub(super) leader: usize,
    /// The parent's files that are there. Only the leader says.
    pub(super) present: Vec<String>,
}

/// What one rank is to write.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Order {
    /// By digest.
    pub(super) blocks: HashSet<String>,
    /// Set if they may be patches.
    pub(super) patches: Option<PatchOrder>,
    /// The tables of which every rank has the same rows, so that each disk gets them once.
    pub(super) replicas: BTreeSet<String>,
    pub(super) has_tables: bool,
    pub(super) has_one_disk: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) struct PatchOrder {
    /// The parent's values of the blocks, where they differ and can be read.
    pub(super) earlier: Manifest,
    /// The version's tensors without their blocks, if patches are cut for layouts.
    pub(super) tensors: Vec<Item>,
}

/// What a rank is told of a version whose data is written.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Summary {
    pub(super) kind: Kind,
    pub(super) bytes: u64,
    pub(super) total_bytes: u64,
    /// The digest of the manifest's outline.
    pub(super) manifest: String,
    /// This rank's new files that are not needed: deltas that were folded at once.
    pub(super) unused: Vec<String>,
}

pub(super) struct Planner<'a> {
    parent: &'a Manifest,
    manifest: Manifest,
    tables: Vec<Table>,
    /// The first rank of each disk.
    leaders: BTreeSet<usize>,
}

impl<'a> Planner<'a> {
    pub(super) fn new(parent: &'a Manifest, world: usize, options: &SaveOptions) -> Self {
        let manifest = Manifest {
            world,
            metadata: options.metadata.clone(),
            files: parent.files.clone(),
            patch_files: parent.patch_files.clone(),
            ..Manifest::default()
        };
        Self { parent, manifest, tables: Vec::new(), leaders: BTreeSet::new() }
    }

    /// Joins the ranks' offers, and divides the writing among them.
    pub(super) fn assign(
        &mut self,
        offers: &[Vec<Offer>],
        surveys: &[Survey],
        options: &SaveOptions,
        versions: &Location,
    ) -> Result<Vec<Order>> {
        let (parent, world) = (self.parent, self.manifest.world);
        let agreed = agree(offers, options.differences == super::Differences::Rank0)?;
        let tables = agreed.iter().filter_map(|agreed| Table::begin(agreed, parent, world));
        self.tables = tables.collect::<Result<_>>()?;
        self.check_bases(surveys, versions)?;
        self.leaders = surveys.iter().map(|survey| survey.leader).collect();

        // A chain of patches is kept on one disk only. With several, each gets whole blocks.
        let has_one_disk = self.leaders.len() == 1;
        let patches = options.patches && has_one_disk;
        let order = |_| Order {
            replicas: self.tables.iter().filter(|it| it.is_replica).map(|it| it.name.clone()).collect(),
            has_tables: !self.tables.is_empty(),
            has_one_disk,
            ..Order::default()
        };
        let mut orders: Vec<_> = (0..world).map(order).collect();
        for (leader, held) in held_by_disk(&agreed, |rank| surveys[rank].leader) {
            let mut present: HashSet<_> = surveys[leader].present.iter().collect();
            parent.patch_files.iter().filter(|_| !has_one_disk).for_each(|file| _ = present.remove(file));
            let division = divide(held, parent, &present, patches);
            let patched = division.patched.into_iter().map(|it| (it.clone(), parent.patched[&it].clone()));
            self.manifest.patched.extend(patched);
            for (digest, place) in division.inherited {
                self.manifest.blocks.entry(digest).or_default().push(place);
            }
            division.writers.into_iter().for_each(|(digest, rank)| _ = orders[rank].blocks.insert(digest));
        }
        if patches {
            let before = parent.items.iter().flat_map(placed_blocks).collect();
            let present = surveys[0].present.iter().collect();
            let tensors = if options.layouts.is_empty() { Vec::new() } else { outlines(&agreed) };
            for (order, offers) in orders.iter_mut().zip(offers) {
                let earlier = self.earlier(offers, &order.blocks, &before, &present);
                order.patches = Some(PatchOrder { earlier, tensors: tensors.clone() });
            }
        }
        self.manifest.items = agreed.into_iter().map(|agreed| agreed.item).collect();
        Ok(orders)
    }

    /// Fails if an update would build on a file that no disk has.
    fn check_bases(&self, surveys: &[Survey], versions: &Location) -> Result<()> {
        let present: HashSet<_> = surveys.iter().flat_map(|survey| &survey.present).collect();
        for table in &self.tables {
            let mut segments = table.chain.layers.iter().flatten();
            if let Some(lost) = segments.find(|stored| !stored.files.iter().any(|it| present.contains(it))) {
                let opener = Opener { versions, files: &self.parent.files, opened: Mutex::default() };
                return Err(CheckpointError::in_table(&table.name)(opener.missing(&lost.files[0])));
            }
        }
        Ok(())
    }

    /// The excerpt of the parent that a rank with `offers` can patch to get its `own` blocks.
    fn earlier(
        &self,
        offers: &[Offer],
        own: &HashSet<String>,
        before: &HashMap<BlockPlace<'_>, &Block>,
        present: &HashSet<&String>,
    ) -> Manifest {
        let earlier_item = |Offer { item, .. }: &Offer| {
            let old = placed_blocks(item).filter(|(_, new)| own.contains(&new.digest)).filter_map(
                |(place, new)| {
                    let old = *before.get(&place)?;
                    (old.digest != new.digest && self.parent.is_present(&old.digest, present))
                        .then(|| old.clone())
                },
            );
            let old: Vec<_> = old.collect();
            if old.is_empty() { None } else { item.with_blocks(old) }
        };
        self.parent.excerpt(offers.iter().filter_map(earlier_item).collect())
    }

    /// Takes in what the ranks have written by their orders.
    pub(super) fn add_shares(&mut self, written: Vec<Written>) -> Result<()> {
        for table in &mut self.tables {
            table.add_layer(&written).map_err(CheckpointError::in_table(&table.name))?;
        }
        written.iter().flat_map(|it| &it.links).for_each(|link| self.manifest.add_link(self.parent, link));
        self.add_files(written);
        self.manifest.inherit_bases(self.parent);
        Ok(())
    }

    /// What each rank is to check and fold of the tables.
    pub(super) fn chores(&mut self, options: &SaveOptions) -> Vec<Chores> {
        let mut chores: Vec<_> = (0..self.manifest.world).map(|_| Chores::default()).collect();
        for table in &mut self.tables {
            table.hand_out(&mut chores, &self.leaders, options.auto_compact);
        }
        chores.iter_mut().for_each(|chores| chores.describe_files(&self.manifest.files));
        chores
    }

    /// Takes in what the ranks have written in their chores.
    pub(super) fn add_folds(&mut self, written: Vec<Written>) {
        self.tables.iter_mut().for_each(|table| table.replace_folded(&written));
        self.add_files(written);
    }

    fn add_files(&mut self, written: Vec<Written>) {
        for Written { files, blocks, .. } in written {
            self.manifest.files.extend(files);
            for (digest, place) in blocks {
                self.manifest.blocks.entry(digest).or_default().push(place);
            }
        }
    }

    /// The manifest's file, and each rank's summary. The new files are those in `folder`.
    pub(super) fn finish(self, folder: &str) -> (Vec<u8>, Vec<Summary>) {
        let (mut manifest, mut chains) = (self.manifest, self.tables.into_iter().map(|table| table.chain));
        for item in &mut manifest.items {
            if let Body::Table(chain) = &mut item.body {
                *chain = chains.next().unwrap_or_default();
            }
        }
        let new_files = manifest.files.iter().filter(|(name, _)| name.starts_with(folder));
        let mut unused: BTreeMap<_, _> = new_files.map(|(name, file)| (name.clone(), file.rank)).collect();
        manifest.forget_unused();
        let (mut kind, mut bytes, mut total_bytes, world) = (Kind::Base, 0u64, 0u64, manifest.world);
        for (name, file) in &manifest.files {
            total_bytes = total_bytes.saturating_add(file.stored_bytes());
            match unused.remove(name) {
                Some(_) => bytes += file.stored_bytes(),
                None => kind = Kind::Delta,
            }
        }
        let (text, manifest) = manifest.into_file();
        let mut summaries = vec![Summary { kind, bytes, total_bytes, manifest, unused: Vec::new() }; world];
        unused.into_iter().for_each(|(name, rank)| summaries[rank].unused.push(name));
        (text, summaries)
    }
}

fn outlines(agreed: &[Agreed<'_>]) -> Vec<Item> {
    let shared = agreed.iter().filter(|agreed| agreed.item.rank.is_none());
    shared.filter_map(|agreed| agreed.item.with_blocks(Vec::new())).collect()
}
