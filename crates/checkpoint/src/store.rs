use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use weightplane_base::{Control, Result};
use weightplane_plan::Coordinator;
use weightplane_storage::Location;

use crate::background::Background;
use crate::log::{COMMITS, Commit, Log};
use crate::peers::Peers;
use crate::save::Previous;
use crate::{CheckpointError, Restore, Retention, State, Version, VersionRecord};

/// The ranks that make one call together.
#[derive(Clone)]
pub struct Ranks {
    /// How they reach each other, for this call alone. `None` for a single process.
    pub coordinator: Option<Arc<dyn Coordinator>>,
    /// How long one may be silent before the others give up on it. A rank that is busy with the call
    /// is not silent.
    pub timeout: Duration,
}

impl Default for Ranks {
    fn default() -> Self {
        Self { coordinator: None, timeout: Duration::from_secs(300) }
    }
}

impl Ranks {
    /// Takes part in a call only to tell the others that this rank cannot, and why.
    pub fn fail(&self, message: &str, control: &Control) {
        let error = CheckpointError::System { what: "take part", cause: message.into() };
        // The caller has its own error to raise.
        let _ = Peers::run(self, control, |peers| peers.check(Err(error.into())));
    }
}

/// A store of checkpoints.
pub struct Checkpoints {
    pub(crate) store: Arc<Store>,
    pub(crate) background: Mutex<Background>,
}

/// What a background save shares with its handle.
pub(crate) struct Store {
    pub(crate) log: Log,
    pub(crate) retention: Retention,
    memory: Mutex<Memory>,
}

/// What a handle knows of the run that it serves.
#[derive(Default)]
pub(crate) struct Memory {
    pub(crate) position: Option<Position>,
    /// By table, the keys of updates that failed to save.
    pub(crate) owed: HashMap<String, Vec<i64>>,
    /// What this rank last wrote with patches.
    pub(crate) previous: Previous,
    /// By manifest digest, the data files that a version needs.
    pub(crate) needs: HashMap<String, Arc<[String]>>,
}

/// The version that the run last saved or resumed from, and the id of the latest one then.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Position {
    pub(crate) step: u64,
    pub(crate) id: String,
    pub(crate) latest_id: String,
}

impl Store {
    pub(crate) fn memory(&self) -> MutexGuard<'_, Memory> {
        self.memory.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// On rank 0: the newest of the ranks' heads.
    pub(crate) fn newest(&self, heads: Vec<Commit>) -> Result<Commit> {
        let own = heads[0].number;
        let newest = heads.into_iter().rev().max_by_key(|head| head.number).unwrap_or_default();
        self.catch_up(own, &newest).map(|()| newest)
    }

    /// On a disk of its own, a rank's head `own` is behind after a crash in a commit.
    pub(crate) fn catch_up(&self, own: u64, newest: &Commit) -> Result<()> {
        if own < newest.number && !self.log.create(newest)? { Err(self.log.conflict()) } else { Ok(()) }
    }
}

impl Checkpoints {
    /// The store at `location`, which the first save creates. Nothing is read yet.
    pub fn new(location: Location, retention: Retention) -> Self {
        let store = Store { log: Log::new(location), retention, memory: Mutex::default() };
        Self { store: Arc::new(store), background: Mutex::default() }
    }

    /// Whether `location` is a store that has had a commit.
    pub fn is_at(location: &Location) -> Result<bool> {
        Ok(location.join(COMMITS).kind()?.is_some() && !Log::new(location.clone()).numbers()?.is_empty())
    }

    /// The kept versions, by step.
    pub fn list(&self, control: &Control) -> Result<Vec<VersionRecord>> {
        let log = &self.store.log;
        log.records(&log.head()?.line(), control)?.into_iter().collect()
    }

    /// The version of `step`, or else the latest.
    pub fn version(&self, step: Option<u64>, control: &Control) -> Result<Version> {
        let log = &self.store.log;
        let found = log.find(&log.head()?, step, control)?;
        let (_, record) = found.ok_or_else(|| CheckpointError::Empty { store: log.root.to_string() })?;
        Version::outline(&log.root, record)
    }

    /// Fills `into` from `step`, or else from the latest, and makes later saves follow that version.
    /// Every rank must call it. Returns the step, or `None` if the store is empty.
    pub fn resume(
        &self,
        step: Option<u64>,
        into: &mut State,
        restore: &Restore,
        ranks: &Ranks,
        control: &Control,
    ) -> Result<Option<u64>> {
        self.resume_with(step, ranks, control, |version| version.load_into(into, restore, control))
    }

    /// As [`resume`](Self::resume), with `restore` doing the reading.
    pub fn resume_with(
        &self,
        step: Option<u64>,
        ranks: &Ranks,
        control: &Control,
        restore: impl FnOnce(Version) -> Result<()>,
    ) -> Result<Option<u64>> {
        let (waited, store) = (self.wait(control), &self.store);
        Peers::run(ranks, control, |peers| {
            let own = waited.and_then(|_| Ok((step, store.log.head()?)));
            let number = own.as_ref().map_or(0, |own| own.1.number);
            let head = peers.decide(own, |all| {
                let (steps, heads): (Vec<_>, _) = all.into_iter().unzip();
                crate::save::check_same("the step", &steps)?;
                store.newest(heads)
            })?;
            let restored = (|| {
                store.catch_up(number, &head)?;
                let Some((_, record)) = store.log.find(&head, step, control)? else { return Ok(None) };
                let latest_id =
                    store.log.find(&head, None, control)?.map(|(_, latest)| latest.id).unwrap_or_default();
                let position = Position { step: record.step, id: record.id.clone(), latest_id };
                restore(Version::outline(&store.log.root, record)?).map(|()| Some(position))
            })();
            let position = peers.decide(restored, |mut all| Ok(all.swap_remove(0)))?;
            let mut memory = store.memory();
            memory.owed.clear();
            memory.position = position;
            Ok(memory.position.as_ref().map(|position| position.step))
        })
    }
}
