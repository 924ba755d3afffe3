//! Retention, compaction, and the removal of what no kept version needs.

use std::collections::{HashMap, HashSet};
use std::num::NonZeroU64;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use weightplane_base::{Control, Result, map_parallel};

use crate::log::{Commit, Log, READERS, VERSIONS};
use crate::save::{Attempt, rewrite};
use crate::store::Store;
use crate::version::MANIFEST;
use crate::{CheckpointError, Checkpoints, Kind, Version, VersionRecord};

/// Which versions to keep. The latest always is, and by default so is every other.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Retention {
    /// Keep the last this many.
    pub keep: Option<NonZeroU64>,
    /// Keep the steps that are multiples of this.
    pub keep_every: Option<NonZeroU64>,
}

impl Retention {
    pub(crate) fn removes_any(&self) -> bool {
        self.keep.is_some() || self.keep_every.is_some()
    }

    /// What is left of `line` when `newer` more versions follow it. `pinned` commits stay.
    pub(crate) fn apply(&self, log: &Log, line: &[u64], newer: usize, pinned: &[u64]) -> Vec<u64> {
        if !self.removes_any() {
            return line.to_vec();
        }
        let recent = (line.len() + newer).saturating_sub(self.keep.map_or(1, NonZeroU64::get) as usize);
        // A step that cannot be read might be one to keep.
        let is_round = |number| {
            self.keep_every
                .is_some_and(|every| log.record(number).map_or(true, |record| record.step % every == 0))
        };
        let kept = line
            .iter()
            .enumerate()
            .filter(|&(index, number)| index >= recent || pinned.contains(number) || is_round(*number));
        kept.map(|(_, &number)| number).collect()
    }
}

/// What [`Checkpoints::prune`] did.
#[derive(Clone, Debug, Serialize)]
pub struct Pruned {
    /// The steps that are kept.
    pub kept: Vec<u64>,
    /// The steps that are not any more.
    pub removed: Vec<u64>,
    /// The number of files and folders that were removed.
    pub paths_removed: usize,
    /// The number of saves that seem to be in progress, and were left alone.
    pub in_progress: usize,
}

impl Checkpoints {
    /// Applies `retention`, and removes what no kept version needs: also what crashes and rollbacks left.
    pub fn prune(&self, retention: Retention, control: &Control) -> Result<Pruned> {
        self.wait(control)?;
        let (store, log) = (&self.store, &self.store.log);
        let steps = |line: &[u64]| {
            line.iter().filter_map(|&number| Some(log.record(number).ok()?.step)).collect::<Vec<_>>()
        };
        let change = |head: &Commit| {
            let attempts = store.attempts(head)?;
            let (ended, running): (Vec<_>, Vec<_>) =
                attempts.iter().partition(|attempt| attempt.has_ended(&log.root));
            let pinned: Vec<_> = running.iter().map(|attempt| attempt.parent).collect();
            let line = retention.apply(log, &head.line(), 0, &pinned);
            // A compaction's folder is of this epoch too, and is removed only in a later one.
            let compactions = |line: &[u64]| line.iter().filter(|&&number| number > head.epoch).count();
            let has_leftovers = !ended.is_empty() || compactions(&line) < compactions(&head.line());
            // Were a writer only thought dead, the new epoch keeps it from committing what is removed.
            Ok(head.followed_by(&line, None, has_leftovers && running.is_empty()))
        };
        let before = log.head()?;
        let (old_steps, wanted) = (steps(&before.line()), change(&before)?);
        let head = if (wanted.line(), wanted.epoch) == (before.line(), before.epoch) {
            before
        } else {
            log.commit(control, change)?
        };
        let kept = steps(&head.line());
        let removed = old_steps.into_iter().filter(|step| kept.binary_search(step).is_err()).collect();
        Ok(Pruned {
            paths_removed: store.collect_garbage(control)?,
            kept,
            removed,
            in_progress: store.attempts(&head)?.len(),
        })
    }

    /// Rewrites `step`, or else the latest, as a base that needs no other version's files, unless it is one.
    pub fn compact(&self, step: Option<u64>, control: &Control) -> Result<VersionRecord> {
        self.wait(control)?;
        let (store, log) = (&self.store, &self.store.log);
        let head = log.head()?;
        let (number, record) = log
            .find(&head, step, control)?
            .ok_or_else(|| CheckpointError::Empty { store: log.root.to_string() })?;
        if record.kind == Kind::Base {
            return Ok(record);
        }
        let attempt = Attempt::new(&head, number, record.step)?;
        let check_unused = |head: &Commit| -> Result<()> {
            let mut others = store.attempts(head)?.into_iter().filter(|other| other.folder != attempt.folder);
            if others.any(|other| other.parent == number && !other.has_ended(&log.root)) {
                return Err(CheckpointError::InUse { store: log.root.to_string(), step: record.step }.into());
            }
            Ok(())
        };
        check_unused(&head)?;
        let version = Version::open(&log.root, record.clone())?;
        // A copy that is not here is on another host's disk, which would never get the rewritten files.
        let opener = version.opener();
        version.manifest.files.keys().try_for_each(|name| opener.first([name].into_iter()).map(drop))?;
        drop(opener);
        let rewritten = rewrite(&version, &attempt, control).inspect_err(|_| attempt.discard(&log.root))?;
        let committed = log.commit(control, |now| {
            let mut line = now.line();
            let place = line.iter_mut().find(|kept| **kept == number).filter(|_| now.epoch == head.epoch);
            *place.ok_or_else(|| log.conflict())? = now.number + 1;
            check_unused(now)?;
            Ok(now.followed_by(&line, Some(rewritten.clone()), false))
        });
        attempt.unmark(&log.root, 0);
        committed?;
        Ok(rewritten)
    }
}

impl Store {
    /// The saves and compactions that could still commit after `head`.
    fn attempts(&self, head: &Commit) -> Result<Vec<Attempt>> {
        let mut attempts: Vec<_> =
            self.log.names_in(VERSIONS)?.iter().filter_map(|name| Attempt::parse(name)).collect();
        attempts.retain(|attempt| attempt.epoch >= head.epoch);
        let compacted = head.line().into_iter().filter(|&number| number > head.epoch);
        let committed: Vec<_> =
            compacted.filter_map(|number| Some(self.log.record(number).ok()?.folder)).collect();
        attempts.retain(|attempt| !committed.contains(&attempt.folder));
        Ok(attempts)
    }

    /// Removes the commits, folders and files that no kept version needs, and counts them. If it cannot
    /// tell what one needs, it removes nothing.
    pub(crate) fn collect_garbage(&self, control: &Control) -> Result<usize> {
        let log = &self.log;
        // Listed before the head is read: whatever is newer than that head is then not considered.
        let (folders, numbers) = (log.names_in(VERSIONS)?, log.numbers()?);
        let head = log.head()?;
        let line = head.line();
        let (mut needed, mut needs) = (HashSet::new(), HashMap::new());
        for record in log.records(&line, control)? {
            let record = record?;
            needed.insert(format!("{}/{MANIFEST}", record.folder));
            let (digest, known) =
                (record.manifest.clone(), self.memory().needs.get(&record.manifest).cloned());
            let read = || {
                Ok::<Arc<[_]>, weightplane_base::Error>(
                    Version::outline(&log.root, record)?.manifest.files.keys().cloned().collect(),
                )
            };
            let files = known.map_or_else(read, Ok)?;
            needed.extend(files.iter().cloned());
            needs.insert(digest, files);
        }
        self.memory().needs = needs;

        let line: HashSet<_> = line.into_iter().collect();
        let mut garbage: Vec<_> = numbers
            .into_iter()
            .filter(|number| *number < head.number && !line.contains(number))
            .map(Log::path)
            .collect();
        let in_use: HashSet<_> = needed.iter().filter_map(|path| path.split('/').next()).collect();
        for folder in folders
            .iter()
            .filter(|name| Attempt::parse(name).is_some_and(|attempt| attempt.epoch < head.epoch))
        {
            if !in_use.contains(folder.as_str()) {
                garbage.push(format!("{VERSIONS}/{folder}"));
            } else if !needed.contains(&format!("{folder}/{MANIFEST}")) {
                let paths = log
                    .names_in(&format!("{VERSIONS}/{folder}"))?
                    .into_iter()
                    .map(|name| format!("{folder}/{name}"));
                garbage.extend(
                    paths.filter(|path| !needed.contains(path)).map(|path| format!("{VERSIONS}/{path}")),
                );
            }
        }
        map_parallel(&garbage, READERS.min(garbage.len() / 8 + 1), control, |path| log.root.remove(path))?;
        Ok(garbage.len())
    }
}
