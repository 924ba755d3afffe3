use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use weightplane_base::Result;

use crate::error::usage;
use crate::link::NAP;
use crate::{Interrupt, lock};

/// The outcome of work that another thread is doing. Dropping it does not stop the work.
pub struct Pending<T> {
    slot: Arc<Slot<T>>,
    interrupt: Interrupt,
}

type Callback = Box<dyn FnOnce() + Send>;

struct State<T> {
    is_done: bool,
    /// Waking nobody still takes a system call.
    is_awaited: bool,
    outcome: Option<Result<T>>,
    callbacks: Vec<Callback>,
}

pub(crate) struct Slot<T> {
    state: Mutex<State<T>>,
    done: Condvar,
}

impl<T> Slot<T> {
    pub(crate) fn fill(&self, outcome: Result<T>) {
        let mut state = lock(&self.state);
        (state.is_done, state.outcome) = (true, Some(outcome));
        let (callbacks, is_awaited) = (std::mem::take(&mut state.callbacks), state.is_awaited);
        drop(state);
        if is_awaited {
            self.done.notify_all();
        }
        callbacks.into_iter().for_each(|callback| callback());
    }

    pub(crate) fn wait(&self, limit: Duration) -> bool {
        let mut state = lock(&self.state);
        state.is_awaited = true;
        let waited = self.done.wait_timeout_while(state, limit, |state| !state.is_done);
        waited.unwrap_or_else(PoisonError::into_inner).0.is_done
    }
}

impl<T> Pending<T> {
    pub(crate) fn new(interrupt: Interrupt) -> (Arc<Slot<T>>, Self) {
        let state =
            Mutex::new(State { is_done: false, is_awaited: false, outcome: None, callbacks: Vec::new() });
        let slot = Arc::new(Slot { state, done: Condvar::new() });
        (slot.clone(), Self { slot, interrupt })
    }

    /// Whether the work has ended, well or badly.
    pub fn is_done(&self) -> bool {
        lock(&self.slot.state).is_done
    }

    /// Waits for at most `limit`, and returns whether the work has ended. It goes on if not.
    pub fn wait_for(&self, limit: Duration) -> Result<bool> {
        let started = Instant::now();
        while !self.slot.wait(limit.saturating_sub(started.elapsed()).min(NAP)) {
            if started.elapsed() >= limit {
                return Ok(false);
            }
            (self.interrupt)()?;
        }
        Ok(true)
    }

    /// Waits for the outcome, which can be taken once.
    pub fn wait(&self) -> Result<T> {
        self.wait_for(Duration::MAX)?;
        lock(&self.slot.state).outcome.take().unwrap_or_else(|| Err(usage("the outcome was taken already")))
    }

    /// Runs `callback` when the work has ended, on the thread that did it, or now if it has.
    pub fn then(&self, callback: impl FnOnce() + Send + 'static) {
        let mut state = lock(&self.slot.state);
        if state.is_done {
            drop(state);
            return callback();
        }
        state.callbacks.push(Box::new(callback));
    }

    pub(crate) fn slot(&self) -> &Slot<T> {
        &self.slot
    }
}
