//! The life of a group, and what every call goes through.

use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use weightplane_base::Result;
use weightplane_plan::Coordinator;

use crate::algorithm::Engine;
use crate::error::usage;
use crate::header::{Header, Kind, Terms};
use crate::link::NAP;
use crate::meeting::{self, Board, Roster, Star};
use crate::member::Endpoint;
use crate::net::{Reactor, fork};
use crate::post::Post;
use crate::queue::Queue;
use crate::topology::Topology;
use crate::watch::{Cause, News, Service};
use crate::wire::Wire;
use crate::{Algorithm, GroupOptions, Launch, Pending, interrupt, lock};

/// The largest group. Every rank holds a list of all.
const MAX_RANKS: usize = 1 << 16;
/// One for collectives, and one each way for messages and for heartbeats.
const SOCKETS_PER_PEER: u64 = 5;
/// Up to this many ranks fit the usual limit of open files, which is then left alone.
const SMALL_GROUP: usize = 32;

/// Ranks that make the same calls in the same order.
///
/// A call that this rank refuses by itself leaves the group working. After any other failure every
/// call fails, and [`shrink`](Self::shrink) makes a new group of the survivors. Clones are the same
/// group, and dropping the last one leaves it.
#[derive(Clone)]
pub struct Group {
    pub(crate) inner: Arc<Inner>,
    timeout: Duration,
}

pub(crate) struct Inner {
    pub(crate) service: Arc<Service>,
    pub(crate) topology: Topology,
    pub(crate) options: GroupOptions,
    pub(crate) parent_ranks: Vec<usize>,
    /// The serial of the last call that completed. The first is the barrier that forms the group.
    pub(crate) serial: Arc<AtomicU64>,
    /// The calls that had completed before the group was shrunk to this one.
    inherited: u64,
    generation: usize,
    algorithm: Mutex<Algorithm>,
    /// What this rank offered in a `shrink` that it gave up on. A vote cannot be taken back.
    pub(crate) offered: Mutex<Option<Endpoint>>,
    /// The threads behind these do not exist in a forked child, so there they are never dropped.
    pub(crate) threads: ManuallyDrop<Threads>,
    workspace: Mutex<Workspace>,
}

pub(crate) struct Threads {
    pub(crate) queue: Queue,
    pub(crate) post: Post,
    reactor: Mutex<Option<Reactor>>,
}

struct Workspace {
    wire: Wire,
    carry: Vec<u8>,
    sums: Vec<u8>,
}

impl Group {
    /// Joins the job that torchrun, mpirun or Slurm started, with the settings of the environment.
    pub fn from_env() -> Result<Self> {
        Self::join(&Launch::from_env()?, GroupOptions::from_env()?)
    }

    /// Joins a job by connecting to its rank 0.
    pub fn join(launch: &Launch, options: GroupOptions) -> Result<Self> {
        check(launch.rank, launch.size, &options)?;
        let reactor = Reactor::start()?;
        let mut star = Star::open(&reactor, launch, &options)?;
        let roster = meeting::meet(&mut star, launch.rank, launch.master.as_deref(), &options)?;
        drop(star);
        Self::form(reactor, roster, options, (0..launch.size).collect(), 0)?.settled()
    }

    /// Joins a job through a board that only its members can read. `master` names one of its hosts.
    pub fn through(board: &dyn Coordinator, master: Option<&str>, options: GroupOptions) -> Result<Self> {
        check(board.rank(), board.world(), &options)?;
        let roster = meeting::meet(&mut Board::open(board, &options)?, board.rank(), master, &options)?;
        Self::form(Reactor::start()?, roster, options, (0..board.world()).collect(), 0)?.settled()
    }

    pub(crate) fn form(
        reactor: Reactor,
        roster: Roster,
        options: GroupOptions,
        parent_ranks: Vec<usize>,
        inherited: u64,
    ) -> Result<Self> {
        let Roster { rank, members, pass, endpoint } = roster;
        let topology = Topology::new(&members, rank, &options.hosts)?;
        let service =
            Service::start(reactor.handle.clone(), endpoint.listeners, rank, members, pass, topology.piece)?;
        let interrupt = interrupt::marked(options.interrupt.clone(), &service);
        let (wire, serial) = (Wire::new(service.clone(), interrupt.clone()), Arc::new(AtomicU64::new(0)));
        let post = Post::new(service.clone(), serial.clone(), interrupt);
        let inner = Inner {
            threads: ManuallyDrop::new(Threads {
                queue: Queue::default(),
                post,
                reactor: Mutex::new(Some(reactor)),
            }),
            workspace: Mutex::new(Workspace { wire, carry: vec![0; topology.piece], sums: Vec::new() }),
            algorithm: Mutex::new(options.algorithm),
            offered: Mutex::default(),
            generation: fork::generation(),
            service,
            topology,
            options,
            parent_ranks,
            serial,
            inherited,
        };
        Ok(Self { timeout: inner.options.timeout, inner: Arc::new(inner) })
    }

    /// Returns once every rank is being watched.
    pub(crate) fn settled(self) -> Result<Self> {
        let service = &self.inner.service;
        service.neighbours().for_each(|peer| service.watch(peer));
        let is_watching =
            |state: &crate::watch::State| service.neighbours().all(|peer| state.watched.contains(&peer));
        while !is_watching(&service.health.wait(NAP, is_watching)) {
            service.health.check_call(1, None)?;
            (self.inner.options.interrupt)()?;
        }
        self.barrier()?;
        Ok(self)
    }

    /// This rank, from 0.
    pub fn rank(&self) -> usize {
        self.inner.service.health.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.inner.service.members.len()
    }

    /// The ranks of each host, in ring order.
    pub fn hosts(&self) -> &[Vec<usize>] {
        self.inner.topology.hosts()
    }

    /// For each rank, its number in the group that this one was split or shrunk from.
    pub fn parent_ranks(&self) -> &[usize] {
        &self.inner.parent_ranks
    }

    /// The ranks known to have died, frozen or been cut off.
    pub fn lost(&self) -> Vec<usize> {
        if self.inner.is_forked() { Vec::new() } else { self.inner.service.health.state().lost() }
    }

    /// The number of collectives that have completed on this rank. A shrunk group counts on from the
    /// last that completed on all survivors.
    pub fn completed(&self) -> u64 {
        self.inner.inherited + self.inner.serial.load(SeqCst).saturating_sub(1)
    }

    /// The algorithm of the calls to come.
    pub fn algorithm(&self) -> Algorithm {
        *lock(&self.inner.algorithm)
    }

    /// Sets the algorithm, once the calls in the background have ended. All ranks must set the same.
    pub fn set_algorithm(&self, algorithm: Algorithm) -> Result<()> {
        self.take_turn()?;
        *lock(&self.inner.algorithm) = algorithm;
        Ok(())
    }

    /// How long calls wait for a rank that is alive, but busy.
    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// The same group, with another timeout for the calls made through the result.
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { inner: self.inner.clone(), timeout }
    }

    /// Makes the calls in `job` in the background. They come after those started earlier, and before
    /// any made later.
    pub fn start<T: Send + 'static>(
        &self,
        job: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<Pending<T>> {
        self.check_process()?;
        let ((slot, pending), group) = (Pending::new(self.inner.options.interrupt.clone()), self.clone());
        self.inner.threads.queue.push(Box::new(move || {
            let outcome = catch_unwind(AssertUnwindSafe(|| job(&group)));
            slot.fill(outcome.unwrap_or_else(|_| Err(group.fail("panicked in a background call"))));
        }))?;
        Ok(pending)
    }

    /// Counts a call that this rank could not make. If the others made it, the next call fails, and
    /// is not paired with theirs.
    pub fn skip(&self) {
        let skip = |group: &Self| Ok(group.inner.serial.fetch_add(1, SeqCst));
        // A forked child has no calls to count.
        let _ = if self.inner.threads.queue.is_idle() {
            skip(self).map(drop)
        } else {
            self.start(skip).map(drop)
        };
    }

    /// Makes the calls under way, and all later ones, fail on every rank.
    pub fn abort(&self) {
        if !self.inner.is_forked() {
            self.fail("aborted the group");
        }
    }

    /// Waits for the calls in the background, and leaves the group. Other ranks can still finish the
    /// calls that this one has.
    pub fn close(&self) -> Result<()> {
        if !self.inner.is_forked() {
            if !self.inner.is_interrupted() {
                self.take_turn()?;
            }
            self.inner.leave();
        }
        Ok(())
    }

    /// Leaves the group within a moment. Calls that are still in the background then fail on every rank.
    pub fn abandon(&self) -> Result<()> {
        if !self.inner.is_forked() && !self.inner.threads.queue.is_idle_within(NAP * 10) {
            self.fail("ended with a call in the background");
        }
        self.close()
    }

    pub(crate) fn next_serial(&self) -> u64 {
        self.inner.serial.load(SeqCst) + 1
    }

    pub(crate) fn fail(&self, deed: &str) -> weightplane_base::Error {
        self.inner.service.health.fail(self.next_serial(), format!("rank {} {deed}", self.rank()))
    }

    pub(crate) fn check_process(&self) -> Result<()> {
        if self.inner.is_forked() {
            return Err(usage("a group cannot be used in a forked child"));
        }
        if self.inner.is_interrupted() {
            return Err(usage("a signal handler that interrupts a call can only close or abort its group"));
        }
        Ok(())
    }

    pub(crate) fn take_turn(&self) -> Result<()> {
        self.check_process()?;
        self.inner.threads.queue.drain(&self.inner.options.interrupt)
    }

    /// Runs one collective. See [`Wire::begin`] for `depends_on_all`, and [`Header`] for `balance`.
    pub(crate) fn run(
        &self,
        terms: Terms,
        balance: u64,
        depends_on_all: bool,
        steps: impl FnOnce(&mut Engine<'_>, &mut Vec<u8>) -> Result<()>,
    ) -> Result<()> {
        self.check_process()?;
        self.inner.threads.queue.drain(&self.inner.options.interrupt).inspect_err(|_| self.skip())?;
        let Workspace { wire, carry, sums } = &mut *lock(&self.inner.workspace);
        let (serial, algorithm) = (self.next_serial(), self.algorithm());
        let number = if serial == 1 { 0 } else { self.completed() + 1 };
        let mut header =
            Header::new(number, terms, if terms.kind == Kind::Barrier { Algorithm::Auto } else { algorithm });
        header.balance = balance;
        wire.begin(serial, header, self.timeout, depends_on_all)?;
        steps(&mut Engine { wire, topology: &self.inner.topology, algorithm, carry }, sums)?;
        wire.finish(depends_on_all)?;
        self.inner.serial.fetch_add(1, SeqCst);
        Ok(())
    }
}

fn check(rank: usize, size: usize, options: &GroupOptions) -> Result<()> {
    if rank >= size || size > MAX_RANKS {
        return Err(usage(format!(
            "there is no rank {rank} of {size}; ranks count from 0, up to {MAX_RANKS}"
        )));
    }
    options.check()?;
    make_room_for_sockets(size);
    Ok(())
}

/// Rank 0 of a meeting, and every rank of an all-to-all, connects to all others. The usual soft limit of 1,024
/// open files would refuse a group of that many ranks.
fn make_room_for_sockets(size: usize) {
    let (limit, wanted) = (getrlimit(Resource::Nofile), 1024 + SOCKETS_PER_PEER * size as u64);
    if size > SMALL_GROUP && limit.current.is_some_and(|current| current < wanted) {
        let current = Some(limit.maximum.map_or(wanted, |most| most.min(wanted)));
        // If it is refused, the connection that fails says why.
        let _ = setrlimit(Resource::Nofile, Rlimit { current, ..limit });
    }
}

impl Inner {
    fn is_forked(&self) -> bool {
        self.generation != fork::generation()
    }

    fn is_interrupted(&self) -> bool {
        interrupt::is_inside(&self.service)
    }

    /// The goodbye goes out before any link closes, so that nobody takes this for a death.
    fn leave(&self) {
        let Some(reactor) = lock(&self.threads.reactor).take() else { return };
        let health = &self.service.health;
        health.learn(News::Gone(health.rank, Cause::Left(self.serial.load(SeqCst))));
        health.flush();
        lock(&self.offered).take();
        // This thread's own call may hold these locks. It fails on the goodbye, and the links go with the group.
        if !self.is_interrupted() {
            self.threads.post.close();
            lock(&self.workspace).wire.hang_up();
        }
        drop(reactor);
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if !self.is_forked() {
            self.leave();
            // SAFETY: the field is not used again.
            unsafe { ManuallyDrop::drop(&mut self.threads) };
        }
    }
}
