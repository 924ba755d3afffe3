//! Adds a layer to each table's chain, and folds chains that have grown slow to restore.

use std::collections::{BTreeMap, BTreeSet};

use weightplane_base::Result;
use weightplane_delta::Modulo;

use super::agree::Agreed;
use super::chores::{Chore, Chores, Task};
use super::writer::Written;
use crate::manifest::{Chain, Manifest, SegmentFile};
use crate::restore::check_columns;
use crate::{Body, CheckpointError};

/// With more deltas than this, they are merged into one.
const MAX_DELTAS: usize = 32;

/// One table of the version being saved.
pub(super) struct Table {
    pub(super) name: String,
    pub(super) chain: Chain,
    /// Whether every rank offers the same rows, which each disk then gets once.
    pub(super) is_replica: bool,
    has_columns: bool,
    fold: Option<Fold>,
}

/// Who folds a chain, and from which layer on.
#[derive(Clone, Copy)]
struct Fold {
    from: usize,
    /// By this rule each rank folds its own keys. Without one, each disk's first rank folds all.
    rule: Option<Modulo>,
}

impl Table {
    /// The table as it is before its new layer, if `agreed` is one.
    pub(super) fn begin(agreed: &Agreed<'_>, parent: &Manifest, world: usize) -> Option<Result<Self>> {
        let offers: Vec<_> = agreed
            .offers
            .iter()
            .filter_map(|(_, offer)| match &offer.item.body {
                Body::Table(chain) => Some((&chain.columns, offer.table.as_ref()?)),
                _ => None,
            })
            .collect();
        let (name, first) = (agreed.item.name(), offers.first()?.1);
        let is_replica = offers.len() == world
            && first.digest.is_some()
            && offers.iter().all(|offer| offer.1.digest == first.digest);
        let base = parent.items.iter().find_map(|item| match &item.body {
            Body::Table(chain) if item.name() == name => Some(chain),
            _ => None,
        });
        let begin = || {
            let chain = match base {
                _ if !first.is_update => Chain { replicated: is_replica, ..Chain::default() },
                Some(chain) => chain.clone(),
                None => return Err(CheckpointError::NoBase.into()),
            };
            let mut table =
                Self { name: name.clone(), chain, is_replica, has_columns: first.is_update, fold: None };
            offers
                .iter()
                .filter(|offer| !offer.1.in_batches)
                .try_for_each(|offer| table.expect_columns(offer.0))?;
            Ok(table)
        };
        Some(begin().map_err(CheckpointError::in_table(&name)))
    }

    fn expect_columns(&mut self, columns: &[weightplane_delta::Column]) -> Result<()> {
        if !std::mem::replace(&mut self.has_columns, true) {
            self.chain.columns = columns.to_vec();
        }
        check_columns(&self.chain.columns, columns)
    }

    /// Takes what the ranks have written as the new layer.
    pub(super) fn add_layer(&mut self, written: &[Written]) -> Result<()> {
        let columns = written.iter().filter_map(|written| written.tables.get(&self.name)?.0.as_ref());
        columns.collect::<Vec<_>>().into_iter().try_for_each(|columns| self.expect_columns(columns))?;
        self.chain.layers.push(layer(&self.name, written, self.is_replica));
        if self.has_columns { Ok(()) } else { Err(CheckpointError::NoBatches.into()) }
    }

    /// Adds to each rank's `chores`. The `leaders` are the first rank of each disk.
    pub(super) fn hand_out(&mut self, chores: &mut [Chores], leaders: &BTreeSet<usize>, may_fold: bool) {
        let world = chores.len();
        self.fold = self.fold(world, leaders.len()).filter(|_| may_fold);
        let chore = |layers, task| Chore {
            table: self.name.clone(),
            columns: self.chain.columns.clone(),
            layers,
            task,
        };
        let mut of_leaders: Vec<_> =
            self.doubtful().map(|group| chore(vec![group], Task::CheckUnique)).collect();
        let mut of_ranks = Vec::new();
        if let Some(Fold { from, rule }) = self.fold {
            let (layers, task) = (&self.chain.layers[from..], Task::Fold { rule, removals: from > 0 });
            if rule.is_none() {
                of_leaders.push(chore(layers.to_vec(), task));
            } else {
                of_ranks = vec![chore(vec![Vec::new(); layers.len()], task); world];
                for (index, layer) in layers.iter().enumerate() {
                    for stored in layer {
                        of_ranks[stored.segment.keys.rank % world].layers[index].push(stored.clone());
                    }
                }
            }
        }
        leaders.iter().for_each(|&rank| of_leaders.iter().for_each(|chore| chores[rank].add(chore.clone())));
        chores.iter_mut().zip(of_ranks).for_each(|(chores, chore)| chores.add(chore));
    }

    /// The groups of the new layer's segments that might share a key.
    fn doubtful(&self) -> impl Iterator<Item = Vec<SegmentFile>> {
        let layer = self.chain.layers.last().map_or(&[][..], Vec::as_slice);
        let by_rank =
            common_rule(layer.iter(), layer.first().map_or(1, |first| first.segment.keys.world)).is_some();
        let mut groups = BTreeMap::<_, Vec<SegmentFile>>::new();
        for stored in layer {
            groups.entry(by_rank.then_some(stored.segment.keys.rank)).or_default().push(stored.clone());
        }
        groups.values_mut().for_each(|group| group.sort_by_key(|stored| stored.segment.keys.first));
        let overlap = |[a, b]: &[SegmentFile; 2]| a.segment.keys.last >= b.segment.keys.first;
        groups.into_values().filter(move |group| group.array_windows().any(overlap))
    }

    /// How the chain is to be folded now, if at all: into a base once its deltas outgrow that, and
    /// otherwise into one delta once there are many. Either way a restore reads at most twice the base.
    fn fold(&self, world: usize, disks: usize) -> Option<Fold> {
        let keys = |layers: &[Vec<SegmentFile>]| {
            let counts = layers.iter().flatten().flat_map(|it| [it.segment.rows, it.segment.removed]);
            counts.fold(0, u64::saturating_add)
        };
        let (base, deltas) = self.chain.layers.split_at_checked(1)?;
        let from = if keys(deltas) > keys(base) { 0 } else { (deltas.len() > MAX_DELTAS).then_some(1)? };
        let segments = self.chain.layers[from..].iter().flatten();
        let rule = common_rule(segments.clone(), world).filter(|_| world > 1);
        let is_on_every_disk = disks == 1 || segments.clone().all(|stored| stored.files.len() == disks);
        (rule.is_some() || is_on_every_disk).then_some(Fold { from, rule })
    }

    /// Takes what the ranks have written in place of the folded layers.
    pub(super) fn replace_folded(&mut self, written: &[Written]) {
        let Some(fold) = self.fold.take() else { return };
        self.chain.layers.truncate(fold.from);
        self.chain.layers.push(layer(&self.name, written, fold.rule.is_none()));
    }
}

/// The segments that the ranks wrote for the table `name`. If they `are_copies`, each rank wrote all or none.
pub(super) fn layer(name: &str, written: &[Written], are_copies: bool) -> Vec<SegmentFile> {
    let mut layer = Vec::<SegmentFile>::new();
    for (_, segments) in written.iter().filter_map(|written| written.tables.get(name)) {
        if are_copies && !layer.is_empty() {
            layer
                .iter_mut()
                .zip(segments)
                .for_each(|(first, copy)| first.files.extend(copy.files.iter().cloned()));
        } else {
            layer.extend(segments.iter().cloned());
        }
    }
    layer
}

/// A rule by which each of `segments` has only keys of the rank, among `world`, that wrote it.
fn common_rule<'a>(segments: impl Iterator<Item = &'a SegmentFile> + Clone, world: usize) -> Option<Modulo> {
    let holds = |rule: &Modulo| {
        segments.clone().all(|it| it.segment.keys.world == world && it.segment.keys.rules.contains(rule))
    };
    segments.clone().next()?.segment.keys.rules.iter().copied().find(holds)
}
