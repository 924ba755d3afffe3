//! The thread that makes a group's calls in the background, in the order in which they were started.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError, mpsc};
use std::thread::{self, ThreadId};
use std::time::Duration;

use weightplane_base::Result;

use crate::error::cannot;
use crate::link::NAP;
use crate::{Interrupt, lock};

type Job = Box<dyn FnOnce() + Send>;

#[derive(Default)]
pub(crate) struct Queue {
    jobs: Mutex<Option<mpsc::Sender<Job>>>,
    thread: OnceLock<ThreadId>,
    backlog: Arc<Backlog>,
}

#[derive(Default)]
struct Backlog {
    count: AtomicUsize,
    lock: Mutex<()>,
    emptied: Condvar,
}

impl Queue {
    fn is_current(&self) -> bool {
        self.thread.get().is_some_and(|id| *id == thread::current().id())
    }

    /// A job that a job starts runs at once. So its place in the order is the same on every rank, and
    /// the outer one can wait for it.
    pub(crate) fn push(&self, job: Job) -> Result<()> {
        if self.is_current() {
            job();
            return Ok(());
        }
        let mut jobs = lock(&self.jobs);
        let jobs = match &mut *jobs {
            Some(jobs) => jobs,
            none => none.insert(self.spawn()?),
        };
        self.backlog.count.fetch_add(1, Ordering::SeqCst);
        jobs.send(job).map_err(|_| crate::error::broken("the group's thread has ended"))
    }

    fn spawn(&self) -> Result<mpsc::Sender<Job>> {
        let ((sender, jobs), backlog) = (mpsc::channel::<Job>(), self.backlog.clone());
        let work = move || {
            for job in jobs {
                job();
                if backlog.count.fetch_sub(1, Ordering::SeqCst) == 1 {
                    drop(lock(&backlog.lock));
                    backlog.emptied.notify_all();
                }
            }
        };
        let thread = thread::Builder::new()
            .name("weightplane-calls".into())
            .spawn(work)
            .map_err(cannot("start a thread"))?;
        self.thread.get_or_init(|| thread.thread().id());
        Ok(sender)
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.backlog.count.load(Ordering::SeqCst) == 0 || self.is_current()
    }

    pub(crate) fn is_idle_within(&self, limit: Duration) -> bool {
        self.is_idle() || {
            let waited = self
                .backlog
                .emptied
                .wait_timeout_while(lock(&self.backlog.lock), limit, |()| !self.is_idle());
            !waited.unwrap_or_else(PoisonError::into_inner).1.timed_out()
        }
    }

    /// Waits for all jobs started so far. Each has a deadline of its own.
    pub(crate) fn drain(&self, interrupt: &Interrupt) -> Result<()> {
        while !self.is_idle_within(NAP) {
            interrupt()?;
        }
        Ok(())
    }
}
