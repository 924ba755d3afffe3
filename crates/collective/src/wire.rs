//! Runs the steps of a collective on the links, and holds the roll call that goes with them.
//!
//! A header goes ahead of the data on each link that a call uses, and always to the next rank, so any
//! disagreement is seen by some rank. Where the result depends on all ranks, no rank can finish
//! without all having agreed. Other calls send their header to [`ROLL`] ranks beside their data.

use std::sync::Arc;
use std::time::Duration;

use rustix::event::PollFlags;
use smallvec::SmallVec;
use weightplane_base::{Error, Result};

use crate::Interrupt;
use crate::error::named;
use crate::header::Header;
use crate::link::{Closed, Link, Moved, Patience};
use crate::watch::{Lane, Service};

/// Up to this many ranks hear each other in one round. More take further rounds, after the data.
const ROLL: usize = 16;

enum Want<'a> {
    Fill(&'a mut [u8]),
    Hold(usize),
}

/// Sends and receives that go on together, with at most one of each for a rank.
#[derive(Default)]
pub(crate) struct Step<'a> {
    sends: SmallVec<[(usize, &'a [u8]); 8]>,
    receives: SmallVec<[(usize, Want<'a>); 8]>,
}

impl<'a> Step<'a> {
    pub(crate) fn send(&mut self, rank: usize, bytes: &'a [u8]) -> &mut Self {
        self.sends.push((rank, bytes));
        self
    }

    pub(crate) fn receive(&mut self, rank: usize, room: &'a mut [u8]) -> &mut Self {
        self.receives.push((rank, Want::Fill(room)));
        self
    }

    /// Receives at most one piece, which is [`Wire::held`] until the next step.
    pub(crate) fn hold(&mut self, rank: usize, len: usize) -> &mut Self {
        self.receives.push((rank, Want::Hold(len)));
        self
    }
}

/// How far a call's header has got, one way.
#[derive(Default)]
struct Greeting {
    serial: u64,
    header: Header,
    done: usize,
}

impl Greeting {
    fn is_done(&self) -> bool {
        self.done == size_of::<Header>()
    }
}

#[derive(Default)]
struct Peer {
    link: Option<Link>,
    is_called: bool,
    said: Greeting,
    heard: Greeting,
}

pub(crate) struct Wire {
    service: Arc<Service>,
    interrupt: Interrupt,
    peers: Vec<Peer>,
    holding: Vec<usize>,
    serial: u64,
    header: Header,
    timeout: Duration,
    /// The ranks on each side that the next step must also greet.
    ungreeted: usize,
    /// The sum of the balances heard.
    balance: u64,
}

impl Wire {
    pub(crate) fn new(service: Arc<Service>, interrupt: Interrupt) -> Self {
        let peers = service.members.iter().map(|_| Peer::default()).collect();
        let (header, timeout) = (Header::default(), Duration::ZERO);
        Self {
            service,
            interrupt,
            peers,
            holding: Vec::new(),
            serial: 0,
            header,
            timeout,
            ungreeted: 0,
            balance: 0,
        }
    }

    pub(crate) fn rank(&self) -> usize {
        self.service.health.rank
    }

    /// Closes every link.
    pub(crate) fn hang_up(&mut self) {
        self.peers.iter_mut().for_each(|peer| peer.link = None);
    }

    /// `depends_on_all` says that this rank's steps cannot end before every rank's have begun.
    pub(crate) fn begin(
        &mut self,
        serial: u64,
        header: Header,
        timeout: Duration,
        depends_on_all: bool,
    ) -> Result<()> {
        (self.serial, self.header, self.timeout, self.balance) = (serial, header, timeout, header.balance);
        self.ungreeted = (self.peers.len() - 1).min(if depends_on_all { 1 } else { ROLL - 1 });
        self.service.health.check_call(serial, None)
    }

    pub(crate) fn finish(&mut self, depends_on_all: bool) -> Result<()> {
        self.run(&mut Step::default())?;
        let (rank, size, mut stride) = (self.rank(), self.peers.len(), ROLL);
        while !depends_on_all && stride < size {
            let mut step = Step::default();
            for offset in (stride..size).step_by(stride).take(ROLL - 1) {
                step.send((rank + offset) % size, &[0]).hold((rank + size - offset) % size, 1);
            }
            self.run(&mut step)?;
            stride *= ROLL;
        }
        self.release();
        if self.balance != 0 {
            // Two other ranks disagree on a share, and the one that receives it will say so.
            let (health, title) = (&self.service.health, self.header.title());
            drop(health.wait(Duration::from_secs(5), crate::watch::State::has_failed));
            return Err(
                health.disagree(self.serial, format!("two other ranks disagree on a count in {title}"))
            );
        }
        Ok(())
    }

    /// What the last step held from `rank`.
    pub(crate) fn held(&self, rank: usize) -> &[u8] {
        self.peers[rank].link.as_ref().map_or(&[], Link::held)
    }

    fn release(&mut self) {
        for rank in self.holding.drain(..) {
            self.peers[rank].link.iter_mut().for_each(Link::release);
        }
    }

    pub(crate) fn run(&mut self, step: &mut Step<'_>) -> Result<()> {
        self.release();
        self.prepare(step);
        let mut patience = Patience::default();
        while !(step.sends.is_empty() && step.receives.is_empty()) {
            if self.advance(step)? {
                patience = Patience::default();
                continue;
            }
            let sending = step.sends.iter().map(|&(rank, _)| (rank, PollFlags::OUT));
            let awaited = sending.chain(step.receives.iter().map(|&(rank, _)| (rank, PollFlags::IN)));
            let links =
                awaited.clone().filter_map(|(rank, events)| Some((self.peers[rank].link.as_ref()?, events)));
            if let Some(stuck) = patience.pause(&self.service.health.bells[Lane::Calls as usize], links) {
                for arrival in self.service.arrivals(Lane::Calls) {
                    self.peers[arrival.peer].link = Some(arrival.link);
                }
                // What came during the sleep counts first: its sender may have finished and gone since.
                if self.advance(step)? {
                    patience = Patience::default();
                } else {
                    self.check(stuck, step)?;
                }
            }
        }
        Ok(())
    }

    fn prepare(&mut self, step: &mut Step<'_>) {
        let (rank, size) = (self.rank(), self.peers.len());
        for offset in 1..=std::mem::take(&mut self.ungreeted) {
            let (next, previous) = ((rank + offset) % size, (rank + size - offset) % size);
            if step.sends.iter().all(|send| send.0 != next) {
                step.send(next, &[]);
            }
            if step.receives.iter().all(|receive| receive.0 != previous) {
                step.hold(previous, 0);
            }
        }
        for &(other, bytes) in &step.sends {
            if self.peers[other].said.serial != self.serial {
                let mut header = self.header;
                header.share = bytes.len() as u64;
                self.peers[other].said = Greeting { serial: self.serial, header, done: 0 };
                self.connect(other);
            }
        }
        for &(other, _) in &step.receives {
            if self.peers[other].heard.serial != self.serial {
                self.peers[other].heard = Greeting { serial: self.serial, ..Greeting::default() };
                self.connect(other);
            }
        }
    }

    fn connect(&mut self, other: usize) {
        if other < self.rank() && !std::mem::replace(&mut self.peers[other].is_called, true) {
            self.service.link(other, Lane::Calls);
        }
    }

    /// Tries each send and receive once, and drops those that are done.
    fn advance(&mut self, step: &mut Step<'_>) -> Result<bool> {
        let mut moved = false;
        let mut index = 0;
        while let Some((rank, rest)) = step.sends.get_mut(index) {
            moved |= self.peers[*rank].send(rest).map_err(|Closed| self.closed(*rank))?;
            if rest.is_empty() && self.peers[*rank].said.is_done() {
                step.sends.swap_remove(index);
            } else {
                index += 1;
            }
        }
        index = 0;
        while let Some((rank, want)) = step.receives.get_mut(index) {
            if self.receive(*rank, want, &mut moved)? {
                step.receives.swap_remove(index);
            } else {
                index += 1;
            }
        }
        Ok(moved || (step.sends.is_empty() && step.receives.is_empty()))
    }

    /// Returns whether all has come.
    fn receive(&mut self, rank: usize, want: &mut Want<'_>, moved: &mut bool) -> Result<bool> {
        let (health, serial) = (&self.service.health, self.serial);
        let closed = |Closed| health.closed(serial, rank);
        let Peer { link: Some(link), heard, .. } = &mut self.peers[rank] else { return Ok(false) };
        let len = match want {
            Want::Fill(room) => room.len(),
            Want::Hold(len) => *len,
        };
        if !heard.is_done() {
            let read =
                link.receive(&mut bytemuck::bytes_of_mut(&mut heard.header)[heard.done..]).map_err(closed)?;
            heard.done += read;
            *moved |= read > 0;
            if !heard.is_done() {
                return Ok(false);
            }
            if let Some(message) = self.header.dispute(health.rank, &heard.header, rank, len) {
                return Err(health.disagree(serial, message));
            }
            self.balance = self.balance.wrapping_add(heard.header.balance);
        }
        match want {
            _ if len == 0 => Ok(true),
            Want::Fill(room) => {
                let read = link.receive(room).map_err(closed)?;
                *room = &mut std::mem::take(room)[read..];
                *moved |= read > 0;
                Ok(room.is_empty())
            }
            Want::Hold(_) => {
                *moved |= link.hold(len).map_err(closed)?;
                let is_whole = link.held().len() == len;
                self.holding.extend(is_whole.then_some(rank));
                Ok(is_whole)
            }
        }
    }

    fn closed(&self, rank: usize) -> Error {
        self.service.health.closed(self.serial, rank)
    }

    fn check(&self, stuck: Duration, step: &Step<'_>) -> Result<()> {
        let (health, rank) = (&self.service.health, self.rank());
        health.check_call(self.serial, Some(stuck))?;
        if stuck >= self.timeout {
            let mut late: Vec<_> = step.receives.iter().map(|receive| receive.0).collect();
            late.extend(step.sends.iter().map(|send| send.0));
            late.sort_unstable();
            late.dedup();
            let (late, title, timeout) = (named(&late), self.header.title(), self.timeout);
            return Err(health.fail(
                self.serial,
                format!("{title} passed its timeout of {timeout:?}: rank {rank} waited for {late}"),
            ));
        }
        (self.interrupt)().inspect_err(|_| {
            health.fail(self.serial, format!("rank {rank} was interrupted in {}", self.header.title()));
        })
    }
}

impl Peer {
    fn send(&mut self, body: &mut &[u8]) -> Moved {
        let Self { link: Some(link), said, .. } = self else { return Ok(false) };
        let mut head = &bytemuck::bytes_of(&said.header)[said.done..];
        if head.is_empty() && body.is_empty() {
            return Ok(false);
        }
        let moved = link.send(&mut head, body);
        said.done = size_of::<Header>() - head.len();
        moved
    }
}
