//! What this rank knows of the group, and whether a call can still succeed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use weightplane_base::{Error, Result, abridged};

use super::news::{Cause, Failure, News, Verdict, Vote};
use crate::link::Bell;
use crate::{GroupError, lock};

/// A process may end right after its last call, which others are still finishing. So a death ends a
/// running call only once that has been stuck this long.
const GRACE: Duration = Duration::from_millis(400);

pub(crate) struct Health {
    pub(crate) rank: usize,
    /// By rank, for messages.
    hosts: Vec<String>,
    /// For the thread in a collective, and for the one that moves the post.
    pub(crate) bells: [Bell; 2],
    has_news: AtomicBool,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
pub(crate) struct State {
    pub(crate) gone: BTreeMap<usize, (Cause, Instant)>,
    pub(crate) votes: BTreeMap<usize, Vote>,
    pub(crate) verdict: Option<Verdict>,
    /// The ranks that heartbeats have been set up with.
    pub(crate) watched: BTreeSet<usize>,
    failure: Option<Failure>,
    history: Vec<News>,
    watchers: Vec<UnboundedSender<News>>,
}

impl State {
    pub(crate) fn lost(&self) -> Vec<usize> {
        self.gone.iter().filter(|(_, (cause, _))| cause.is_fault()).map(|(&rank, _)| rank).collect()
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    /// Returns whether it is new.
    fn record(&mut self, news: &News) -> bool {
        match news {
            News::Gone(rank, cause) => {
                // A refused connection can overtake a goodbye.
                let is_better = |known: &Cause| *known == Cause::Ended && !cause.is_fault();
                if self.gone.get(rank).is_some_and(|(known, _)| !is_better(known)) {
                    return false;
                }
                self.gone.insert(*rank, (cause.clone(), Instant::now()));
            }
            News::Failed(new) if self.failure.as_ref().is_none_or(|known| new.serial < known.serial) => {
                self.failure = Some(new.clone());
            }
            News::Vote(rank, vote) => return self.votes.insert(*rank, *vote).is_none(),
            News::Verdict(verdict) if self.verdict.is_none() => self.verdict = Some(verdict.clone()),
            _ => return false,
        }
        true
    }
}

impl Health {
    pub(crate) fn new(rank: usize, hosts: Vec<String>) -> std::io::Result<Self> {
        let (bells, has_news) = ([Bell::new()?, Bell::new()?], AtomicBool::new(false));
        Ok(Self { rank, hosts, bells, has_news, state: Mutex::default(), changed: Condvar::new() })
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// Waits until `is_over`, or for `limit`.
    pub(crate) fn wait(&self, limit: Duration, is_over: impl Fn(&State) -> bool) -> MutexGuard<'_, State> {
        let waited = self.changed.wait_timeout_while(self.state(), limit, |state| !is_over(state));
        waited.unwrap_or_else(PoisonError::into_inner).0
    }

    /// Records `news`, and passes it on if it is new.
    pub(crate) fn learn(&self, news: News) {
        let mut state = self.state();
        // A rank that is out has nothing more to say. It would only blame those that hang up on it.
        if !state.gone.contains_key(&self.rank) && state.record(&news) {
            state.watchers.retain(|watcher| watcher.send(news.clone()).is_ok());
            state.history.push(news);
            self.has_news.store(true, Ordering::Release);
            self.bells.iter().for_each(Bell::ring);
            self.changed.notify_all();
        }
    }

    /// All news so far and to come, for `peer`.
    pub(super) fn subscribe(&self, peer: usize) -> UnboundedReceiver<News> {
        let ((watcher, news), mut state) = (unbounded_channel(), self.state());
        state.history.iter().for_each(|each| _ = watcher.send(each.clone()));
        state.watchers.push(watcher);
        state.watched.insert(peer);
        self.changed.notify_all();
        news
    }

    /// Waits briefly for the watchers to send what they have, up to this rank's goodbye.
    pub(crate) fn flush(&self) {
        let started = Instant::now();
        while started.elapsed() < Duration::from_secs(1)
            && !self.state().watchers.iter().all(UnboundedSender::is_closed)
        {
            std::thread::sleep(Duration::from_micros(200));
        }
    }

    /// Ends the call with this serial and all later ones, on every rank. An earlier cause is kept.
    pub(crate) fn fail(&self, serial: u64, message: String) -> Error {
        self.announce(Failure { serial, is_disagreement: false, message })
    }

    pub(crate) fn disagree(&self, serial: u64, message: String) -> Error {
        self.announce(Failure { serial, is_disagreement: true, message })
    }

    fn announce(&self, failure: Failure) -> Error {
        self.learn(News::Failed(failure.clone()));
        let state = self.state();
        self.ended(&state, u64::MAX).unwrap_or_else(|| error(&state, &failure))
    }

    /// Why this rank is no longer in the group, if it is not.
    pub(crate) fn exclusion(&self, state: &State) -> Option<Error> {
        let message = match &state.gone.get(&self.rank)?.0 {
            Cause::Left(_) => "the group is closed".into(),
            cause => format!("the other ranks have given up on this one: rank {} {cause}", self.rank),
        };
        Some(GroupError::Broken { message, lost: state.lost() }.into())
    }

    fn ended(&self, state: &State, serial: u64) -> Option<Error> {
        let failure =
            || Some(error(state, state.failure.as_ref().filter(|failure| failure.serial <= serial)?));
        self.exclusion(state).or_else(failure)
    }

    /// Fails if the collective with this serial cannot complete. `stuck` is how long it has not
    /// moved, or `None` if it has not begun.
    pub(crate) fn check_call(&self, serial: u64, stuck: Option<Duration>) -> Result<()> {
        self.check(serial, stuck, serial)
    }

    /// The same for a message, which does not need the ranks that have left in good order.
    pub(crate) fn check_post(&self, next_serial: u64, stuck: Option<Duration>) -> Result<()> {
        self.check(u64::MAX, stuck, 0).inspect_err(|error| _ = self.fail(next_serial, error.to_string()))
    }

    fn check(&self, serial: u64, stuck: Option<Duration>, needed: u64) -> Result<()> {
        if !self.has_news.load(Ordering::Acquire) {
            return Ok(());
        }
        let state = self.state();
        if let Some(error) = self.ended(&state, serial) {
            return Err(error);
        }
        let is_fatal = |(cause, known): &(Cause, Instant)| match cause {
            Cause::Left(last) => *last < needed,
            _ => stuck.is_none_or(|stuck| cause.is_doubtful() || stuck.min(known.elapsed()) >= GRACE),
        };
        let Some((&rank, _)) = state.gone.iter().find(|(_, gone)| is_fatal(gone)) else { return Ok(()) };
        let message = self.blame(&state, rank);
        drop(state);
        Err(self.fail(serial, message))
    }

    /// The link to `peer` has closed. It may only have gone because of another's fault, so this gives
    /// the news a moment to come.
    pub(crate) fn closed(&self, serial: u64, peer: usize) -> Error {
        let state = self.wait(GRACE, |state| state.gone.contains_key(&peer));
        let message = self.blame(&state, peer);
        let earlier =
            state.failure.clone().filter(|_| state.gone.get(&peer).is_some_and(|gone| !gone.0.is_fault()));
        drop(state);
        self.announce(earlier.map_or(Failure { serial, is_disagreement: false, message }, |earlier| {
            Failure { serial, ..earlier }
        }))
    }

    /// Names the lost ranks, the first one first, or else `suspect`.
    pub(crate) fn blame(&self, state: &State, suspect: usize) -> String {
        let lost = state.lost();
        let mut culprits = if lost.is_empty() { vec![suspect] } else { lost };
        culprits.sort_by_key(|rank| state.gone.get(rank).map(|gone| gone.1));
        let describe = |rank: &usize| {
            let cause =
                state.gone.get(rank).map_or("has lost its connection".into(), |gone| gone.0.to_string());
            format!("rank {rank} (on {}) {cause}", self.hosts.get(*rank).map_or("?", String::as_str))
        };
        abridged(&culprits.iter().map(describe).collect::<Vec<_>>())
    }
}

fn error(state: &State, failure: &Failure) -> Error {
    let message = failure.message.clone();
    if failure.is_disagreement {
        GroupError::Disagreement(message)
    } else {
        GroupError::Broken { message, lost: state.lost() }
    }
    .into()
}
