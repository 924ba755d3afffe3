//! The two ends of a save: choosing its parent, and committing it.

use serde::{Deserialize, Serialize};
use weightplane_base::{Control, ErrorKind, Result};

use super::attempt::unique_id;
use super::contents::{Offer, Share};
use super::{Attempt, check_same};
use crate::log::Commit;
use crate::peers::Peers;
use crate::store::{Position, Store};
use crate::{CheckpointError, Version, VersionRecord};

#[derive(Serialize, Deserialize)]
struct Hello {
    step: u64,
    head: Commit,
    offers: Vec<Offer>,
}

/// Rank 0's answer.
#[derive(Serialize, Deserialize)]
struct Welcome {
    id: String,
    head: Commit,
    parent: Option<(u64, VersionRecord)>,
}

/// What all ranks have settled before any data is written.
pub(super) struct Start {
    pub(super) id: String,
    pub(super) attempt: Attempt,
    pub(super) parent: Option<VersionRecord>,
    /// The parent's version, on rank 0.
    pub(super) opened: Option<Version>,
}

impl Start {
    /// Returns the start, and on rank 0 every rank's offers. Each rank has then marked the attempt's folder.
    pub(super) fn agree(
        store: &Store,
        step: u64,
        share: &Share<'_>,
        peers: &mut Peers<'_>,
        control: &Control,
    ) -> Result<(Self, Vec<Vec<Offer>>)> {
        let hello = store.log.head().map(|head| Hello { step, head, offers: share.offers.clone() });
        let (own_head, mut offers) =
            (hello.as_ref().map_or(0, |hello| hello.head.number), Vec::<Vec<Offer>>::new());
        let Welcome { id, head, parent } = peers.decide(hello, |hellos| {
            check_same("the step", &hellos.iter().map(|hello| hello.step).collect::<Vec<_>>())?;
            let heads;
            (heads, offers) = hellos.into_iter().map(|hello| (hello.head, hello.offers)).unzip();
            let has_updates = offers
                .iter()
                .flatten()
                .any(|offer| offer.table.as_ref().is_some_and(|table| table.is_update));
            let (head, position) = (store.newest(heads)?, store.memory().position.clone());
            // Once a folder is a store, it can no longer be opened as a model.
            if head.number == 0 && weightplane_formats::holds_model(&store.log.root)? {
                return Err(CheckpointError::ModelAsStore { store: store.log.root.to_string() }.into());
            }
            let parent = choose_parent(store, &head, position, has_updates, control)?;
            Ok(Welcome { id: unique_id()?, head, parent })
        })?;

        let (mut start, rank) = (None, peers.rank);
        let begin = || {
            store.catch_up(own_head, &head)?;
            if let Some((_, parent)) = parent.as_ref().filter(|(_, parent)| step <= parent.step) {
                return Err(CheckpointError::StepTaken {
                    store: store.log.root.to_string(),
                    step,
                    latest: parent.step,
                }
                .into());
            }
            let attempt = Attempt::with_id(&head, parent.as_ref().map_or(0, |parent| parent.0), step, &id);
            let parent = parent.map(|(_, record)| record);
            let opened =
                parent.clone().filter(|_| rank == 0).map(|record| Version::open(&store.log.root, record));
            let opened = opened.transpose()?;
            start.insert(Self { id, attempt, parent, opened }).attempt.mark(&store.log.root, rank)
        };
        let begun = peers.check(begin());
        match (begun, start) {
            (Ok(_), Some(start)) => Ok((start, offers)),
            (begun, start) => {
                start.inspect(|start| start.attempt.discard(&store.log.root));
                Err(begun.err().unwrap_or_else(|| store.log.conflict()))
            }
        }
    }

    /// Commits `record` once every rank has all of its files in place. Rank 0 decides, and the first rank
    /// of each other disk, which `leads` it, copies the commit there.
    pub(super) fn commit(
        &self,
        store: &Store,
        record: VersionRecord,
        leads: bool,
        peers: &mut Peers<'_>,
        control: &Control,
    ) -> Result<VersionRecord> {
        let log = &store.log;
        peers.check(control.check())?;
        let extend = |head: &Commit| {
            let mut line = head.line();
            let kept = line.iter().position(|&number| number == self.attempt.parent).map(|index| index + 1);
            let kept = kept.or(line.is_empty().then_some(0)).filter(|_| head.epoch == self.attempt.epoch);
            // Whatever followed the parent was abandoned by a rollback.
            line.truncate(kept.ok_or_else(|| log.conflict())?);
            let line = [store.retention.apply(log, &line, 1, &[]), vec![head.number + 1]].concat();
            Ok(head.followed_by(&line, Some(record.clone()), true))
        };
        let decided = (peers.rank == 0).then(|| log.commit(control, extend)).transpose();
        if decided.as_ref().is_err_and(|error| error.kind() == ErrorKind::Exists) {
            self.attempt.discard(&log.root);
        }
        let commit = peers.decide(decided, |mut all| Ok(all.swap_remove(0).unwrap_or_default()))?;
        let is_copied = if leads && peers.rank > 0 { log.create(&commit) } else { Ok(true) };
        peers.check(is_copied.and_then(|is_copied| if is_copied { Ok(()) } else { Err(log.conflict()) }))?;
        Ok(commit.version.unwrap_or(record))
    }
}

/// The version that the run last saved or resumed from, and else the latest.
fn choose_parent(
    store: &Store,
    head: &Commit,
    position: Option<Position>,
    has_updates: bool,
    control: &Control,
) -> Result<Option<(u64, VersionRecord)>> {
    let latest = store.log.find(head, None, control)?;
    let Some(position) = position else { return Ok(latest) };
    let is_rollback = position.id != position.latest_id;
    match &latest {
        Some((_, latest)) if latest.id == position.latest_id && is_rollback => {
            store.log.find(head, Some(position.step), control)
        }
        Some((_, record)) if record.id == position.latest_id => Ok(latest),
        // Another writer's version came between. A whole state can follow it, but an update cannot.
        _ if has_updates || is_rollback => Err(store.log.conflict()),
        _ => Ok(latest),
    }
}
