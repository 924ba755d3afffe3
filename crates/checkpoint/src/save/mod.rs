//! A save, on any number of ranks. Each step that can fail on one rank ends in a round with all of
//! them, so that they fail together or go on together.

mod agree;
mod attempt;
mod chores;
mod commit;
mod contents;
mod dense;
mod patcher;
mod planner;
mod rewrite;
mod tables;
mod write;
mod writer;

use std::collections::BTreeMap;
use std::time::Instant;

use serde::{Deserialize, Serialize};
use weightplane_base::{Control, ErrorKind, Result};
use weightplane_delta::patch::Receivers;
use weightplane_plan::Source;

pub(crate) use self::agree::check_same;
pub(crate) use self::attempt::Attempt;
use self::commit::Start;
pub(crate) use self::contents::{Contents, dense_tensors};
use self::contents::{OwnRows, Share, with_sources};
pub(crate) use self::patcher::Previous;
pub(crate) use self::rewrite::rewrite;
use crate::peers::Peers;
use crate::store::{Position, Store};
use crate::{CheckpointError, Checkpoints, Ranks, State, VersionRecord};

/// How to save.
#[derive(Clone, Debug, Deserialize)]
#[serde(default)]
pub struct SaveOptions {
    /// What to do where ranks differ in a value or tensor that is not per rank.
    pub differences: Differences,
    /// Fold a table's deltas, and a tensor's patches, when they would make a restore slow. It is on by default.
    pub auto_compact: bool,
    /// Write a tensor that has changed as a patch of the previous step's, where that is much smaller.
    /// The store then keeps a copy of this rank's share of a state in memory, to compare the next with.
    pub patches: bool,
    /// Cut the patches for followers with these layouts. They apply to the entry `model`, if there is one.
    #[serde(skip)]
    pub layouts: Vec<Receivers>,
    /// Free text, which the version has as a model.
    pub metadata: BTreeMap<String, String>,
}

impl Default for SaveOptions {
    fn default() -> Self {
        let (layouts, metadata) = Default::default();
        Self { differences: Differences::Error, auto_compact: true, patches: false, layouts, metadata }
    }
}

/// What a save does about ranks that should agree and do not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Differences {
    /// It fails.
    Error,
    /// It keeps the lowest rank's copy.
    Rank0,
}

/// A version that has been committed.
#[derive(Clone, Debug, Serialize)]
pub struct Saved {
    /// What the log says of it.
    #[serde(flatten)]
    pub record: VersionRecord,
    /// The seconds that this rank spent in each phase.
    pub phases: Vec<(&'static str, f64)>,
    /// Why older versions' files could not be removed. The save itself is sound.
    pub warning: Option<String>,
}

struct Clock {
    started: Instant,
    phases: Vec<(&'static str, f64)>,
}

impl Clock {
    fn lap(&mut self, phase: &'static str) {
        let before: f64 = self.phases.iter().map(|phase| phase.1).sum();
        self.phases.push((phase, self.started.elapsed().as_secs_f64() - before));
    }
}

impl Checkpoints {
    /// Saves `state` as `step`, which must be above the step that it follows. Every rank must call it.
    /// Once it returns, the version survives a loss of power.
    pub fn save(
        &self,
        step: u64,
        state: &State,
        options: &SaveOptions,
        ranks: &Ranks,
        control: &Control,
    ) -> Result<Saved> {
        self.wait(control).inspect_err(|error| ranks.fail(&error.to_string(), control))?;
        self.store.save(step, Contents::of_state(state), options, ranks, control)
    }

    /// Saves the tensors, metadata and side files of `model` as `step`, from a single process.
    pub fn save_model(
        &self,
        step: u64,
        model: &dyn Source,
        options: &SaveOptions,
        control: &Control,
    ) -> Result<Saved> {
        self.wait(control)?;
        let options = SaveOptions { metadata: model.catalog().metadata.clone(), ..options.clone() };
        self.store.save(step, Contents::Model(model), &options, &Ranks::default(), control)
    }
}

impl Store {
    pub(crate) fn save(
        &self,
        step: u64,
        contents: Contents<'_>,
        options: &SaveOptions,
        ranks: &Ranks,
        control: &Control,
    ) -> Result<Saved> {
        let mut clock = Clock { started: Instant::now(), phases: Vec::new() };
        Peers::run(ranks, control, |peers| {
            with_sources(&contents, |sources| {
                let share = sources
                    .and_then(|sources| Share::new(&contents, sources, (peers.rank, peers.world), control));
                let share = match share.and_then(|share| self.check_owed(&share).map(|()| share)) {
                    Ok(share) => share,
                    Err(error) => {
                        return peers.check(Err(error)).and_then(|()| Err(self.log.conflict()));
                    }
                };
                clock.lap("check");
                let saved = self.save_share(step, &share, options, peers, &mut clock, control);
                self.note_outcome(&share, &saved);
                saved
            })
        })
    }

    fn save_share(
        &self,
        step: u64,
        share: &Share<'_>,
        options: &SaveOptions,
        peers: &mut Peers<'_>,
        clock: &mut Clock,
        control: &Control,
    ) -> Result<Saved> {
        let (root, time) = (&self.log.root, attempt::now());
        let (start, offers) = Start::agree(self, step, share, peers, control)?;
        let written = write::write(self, &start, share, offers, options, peers, clock, control);
        // Rank 0 cannot commit without this rank's word, and that has not been given.
        let (written, leads) = written.inspect_err(|_| start.attempt.discard(root))?;
        let (parent, parent_id) =
            start.parent.as_ref().map(|parent| (parent.step, parent.id.clone())).unzip();
        let record = VersionRecord {
            step,
            kind: written.kind,
            parent,
            id: start.id.clone(),
            parent_id,
            bytes: written.bytes,
            total_bytes: written.total_bytes,
            time,
            duration_ms: clock.started.elapsed().as_millis() as u64,
            folder: start.attempt.folder.clone(),
            manifest: written.manifest,
        };
        let committed = start.commit(self, record, leads, peers, control);
        start.attempt.unmark(root, peers.rank);
        let record = committed?;
        clock.lap("commit");
        let mut warning = None;
        if leads && self.retention.removes_any() {
            warning = self
                .collect_garbage(control)
                .err()
                .map(|error| format!("old files were not removed: {error}"));
            clock.lap("prune");
        }
        Ok(Saved { record, phases: std::mem::take(&mut clock.phases), warning })
    }

    /// An update holds what changed since the last save. If that one failed, its keys would be lost.
    fn check_owed(&self, share: &Share<'_>) -> Result<()> {
        let memory = self.memory();
        for (name, keys, removed) in updates(share) {
            let is_lost =
                |key: &&i64| keys.binary_search(key).is_err() && removed.binary_search(key).is_err();
            if let Some(&key) = memory.owed.get(name).and_then(|owed| owed.iter().find(is_lost)) {
                return Err(CheckpointError::in_table(name)(CheckpointError::UpdateLost { key }.into()));
            }
        }
        Ok(())
    }

    fn note_outcome(&self, share: &Share<'_>, saved: &Result<Saved>) {
        let mut memory = self.memory();
        match saved {
            Ok(Saved { record, .. }) => {
                memory.owed.clear();
                memory.position =
                    Some(Position { step: record.step, id: record.id.clone(), latest_id: record.id.clone() });
            }
            // The state itself was refused, and the caller must give another in its place.
            Err(error)
                if matches!(error.kind(), ErrorKind::Mismatch | ErrorKind::Usage)
                    || matches!(error.downcast_ref(), Some(CheckpointError::StepTaken { .. })) => {}
            Err(_) => memory
                .owed
                .extend(updates(share).map(|(name, keys, removed)| (name.clone(), [keys, removed].concat()))),
        }
    }
}

/// Each table update's name, keys and removed keys. Those of batches are not known.
fn updates<'a>(share: &'a Share<'_>) -> impl Iterator<Item = (&'a String, &'a [i64], &'a [i64])> {
    let offers =
        share.offers.iter().filter(|offer| offer.table.as_ref().is_some_and(|table| table.is_update));
    offers.filter_map(|offer| match share.tables.get_key_value(&offer.item.name())? {
        (name, OwnRows::Sorted(rows)) => Some((name, rows.keys(), rows.removed())),
        (name, OwnRows::Batches(_)) => Some((name, &[][..], &[][..])),
    })
}
