//! Keeps a state in memory up to date with a store.
//!
//! Blocks go by their digests, so a follower never asks how the version that it holds is related to the
//! latest. A block that it has is left alone, one that patches lead to is patched, and any other is read.

mod advance;
mod relay;
mod share;
mod tables;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use serde::Serialize;
use weightplane_base::{Control, Error, ErrorKind, Result};
use weightplane_delta::patch::{PatchError, Share};

pub use self::relay::Relay;
use self::share::Pieces;
use crate::store::Store;
use crate::{Checkpoints, Restore, State, Version, VersionRecord};

/// How often a poll starts again because retention removed what it was reading.
const ATTEMPTS: usize = 8;

/// What a poll did.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Followed {
    /// The step that the target has reached.
    pub step: u64,
    /// The tensors that were patched, and the tables that were updated, in place.
    pub patched: usize,
    /// The tensors and tables that were read whole.
    pub read: usize,
}

/// Follows a store with one target.
pub struct Follower {
    store: Arc<Store>,
    share: Option<Share>,
    held: Mutex<Held>,
}

/// What is known of the target.
#[derive(Default)]
struct Held {
    /// `None` before the first poll, and after one that failed while it wrote.
    version: Option<Version>,
    /// By name, the memory that was filled, and for a table its occupied rows.
    filled: HashMap<String, (Vec<u64>, u64)>,
    pieces: Pieces,
    /// What the last fill did, or the kind of its failure.
    outcome: Option<Result<Followed, ErrorKind>>,
}

impl Checkpoints {
    /// A follower whose target holds the `share` of the entry `model`, or else all of it.
    pub fn follow(&self, share: Option<Share>) -> Follower {
        Follower { store: self.store.clone(), share, held: Mutex::default() }
    }
}

impl Follower {
    fn held(&self) -> MutexGuard<'_, Held> {
        self.held.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The step that the target has, if it has one whole.
    pub fn step(&self) -> Option<u64> {
        self.held().version.as_ref().map(|version| version.record.step)
    }

    /// Brings `target` to the latest step. `None` if it is there, or the store is empty. Entries that
    /// `target` has nothing of, such as an optimizer, are passed over. Give the same `target` and `restore`
    /// each time: a tensor is known by its name and address, and is left alone if the store's has not changed.
    ///
    /// With a `relay`, every rank of it must call this, and only its root reads the store.
    ///
    /// A failure leaves `target` as it was, unless its kind is [`PartialWrite`](ErrorKind::PartialWrite);
    /// the next poll then reads everything.
    pub fn poll(
        &self,
        target: &mut State,
        restore: &Restore,
        relay: Option<&dyn Relay>,
        control: &Control,
    ) -> Result<Option<Followed>> {
        self.poll_with(relay, control, |version| self.fill(version, target, restore, control))
    }

    /// As [`poll`](Self::poll), with `fill` calling [`fill`](Self::fill) for the version that it is given.
    /// If it fails after that has succeeded, the target counts as partly written.
    pub fn poll_with(
        &self,
        relay: Option<&dyn Relay>,
        control: &Control,
        mut fill: impl FnMut(&Version) -> Result<()>,
    ) -> Result<Option<Followed>> {
        self.held().outcome = None;
        let mut fill = |version: &Version| {
            self.held().outcome = None;
            fill(version).inspect_err(|_| {
                let held = &mut *self.held();
                if held.outcome.take_if(|outcome| outcome.is_ok()).is_some() {
                    held.version = None;
                }
            })
        };
        match relay {
            Some(relay) => self.poll_over(relay, control, &mut fill)?,
            None => self.poll_alone(control, &mut fill)?,
        }
        Ok(self.held().outcome.take().and_then(Result::ok))
    }

    fn poll_alone(&self, control: &Control, fill: &mut dyn FnMut(&Version) -> Result<()>) -> Result<()> {
        let Some(mut record) = self.latest(control)?.filter(|record| Some(&record.id) != self.id().as_ref())
        else {
            return Ok(());
        };
        let (mut attempt, mut has_written, mut partial) = (1, false, None);
        loop {
            let (error, kind) = match Version::open(&self.store.log.root, record.clone()).map(|it| fill(&it))
            {
                Ok(Ok(())) => return Ok(()),
                // Without an outcome the failure is the caller's own, such as Ctrl-C.
                Ok(Err(error)) => match self.held().outcome {
                    Some(Err(kind)) => (error, kind),
                    _ => return Err(error),
                },
                Err(error) => {
                    let kind = error.kind();
                    (error, kind)
                }
            };
            // A later attempt that writes nothing does not undo what an earlier one wrote.
            let error = partial.take().filter(|_| kind != ErrorKind::Interrupted).unwrap_or(error);
            let may_be_gone = matches!(kind, ErrorKind::NotFound | ErrorKind::PartialWrite);
            let next = (may_be_gone && attempt < ATTEMPTS).then(|| self.latest(control).ok()?).flatten();
            let Some(next) = next.filter(|next| *next != record) else { return Err(error) };
            has_written |= kind == ErrorKind::PartialWrite;
            (attempt, record, partial) = (attempt + 1, next, has_written.then_some(error));
        }
    }

    fn latest(&self, control: &Control) -> Result<Option<VersionRecord>> {
        let log = &self.store.log;
        let find = || log.find(&log.head()?, None, control);
        // A prune's commit names an earlier one, which a save may have removed since.
        let found =
            find().or_else(|error| if error.kind() == ErrorKind::NotFound { find() } else { Err(error) });
        Ok(found?.map(|(_, record)| record))
    }

    fn id(&self) -> Option<String> {
        self.held().version.as_ref().map(|version| version.record.id.clone())
    }

    /// Brings `target` to `version`.
    pub fn fill(
        &self,
        version: &Version,
        target: &mut State,
        restore: &Restore,
        control: &Control,
    ) -> Result<()> {
        let (version, held) = (&version.whole()?, &mut *self.held());
        let mut advance = |held: &mut Held| {
            if let Some(share) = &self.share
                && let Some(pieces) = held.pieces.renewed(version, share, control)?
            {
                held.pieces = pieces;
            }
            advance::advance(held, version, target, restore, control)
        };
        let mut outcome = advance(held);
        // The target is not what it was left as, so patches are of no use.
        if let Some(PatchError::WrongBase { .. } | PatchError::AppliedAlready { .. }) =
            outcome.as_ref().err().and_then(|error| error.downcast_ref())
        {
            held.version = None;
            outcome = advance(held);
        }
        match &outcome {
            Ok(_) => held.version = Some(version.clone()),
            Err(error) if error.kind() == ErrorKind::PartialWrite => held.version = None,
            Err(_) => {}
        }
        let kind = |error: &Error| control.check().as_ref().err().unwrap_or(error).kind();
        held.outcome = Some(outcome.as_ref().cloned().map_err(kind));
        outcome.map(drop)
    }
}
