//! Matches messages with receives. Those with one source and tag are received in the order sent.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use rustix::event::PollFlags;
use weightplane_base::Result;

use super::request::{Envelope, Request};
use crate::link::{Closed, Link};
use crate::watch::{Lane, Service};

const ENVELOPE: usize = size_of::<Envelope>();

#[derive(Default)]
struct Outgoing {
    link: Option<Link>,
    queue: VecDeque<Request>,
    /// Of the first message, envelope included.
    sent: usize,
}

struct Incoming {
    link: Link,
    envelope: Envelope,
    /// Of the current message, envelope included.
    read: usize,
    /// The receive that the message goes to. Without one it goes to `early`.
    receive: Option<Request>,
    early: Vec<u8>,
}

pub(super) struct Office {
    service: Arc<Service>,
    outgoing: BTreeMap<usize, Outgoing>,
    incoming: BTreeMap<usize, Incoming>,
    receives: VecDeque<Request>,
    /// Messages that had to be read to get at a later one, with their sources.
    early: VecDeque<(usize, Envelope, Vec<u8>)>,
    has_new_match: bool,
}

impl Office {
    pub(super) fn new(service: Arc<Service>) -> Self {
        let (outgoing, incoming) = Default::default();
        Self {
            service,
            outgoing,
            incoming,
            receives: VecDeque::new(),
            early: VecDeque::new(),
            has_new_match: false,
        }
    }

    pub(super) fn accept(&mut self, request: Request) {
        let (true, Some(peer)) = (request.is_send, request.peer) else {
            self.has_new_match = true;
            return self.receives.push_back(request);
        };
        let outgoing = self.outgoing.entry(peer).or_insert_with(|| {
            self.service.link(peer, Lane::Post);
            Outgoing::default()
        });
        outgoing.queue.push_back(request);
    }

    pub(super) fn is_idle(&self) -> bool {
        self.receives.is_empty()
            && self.outgoing.values().all(|outgoing| outgoing.queue.is_empty())
            && self.incoming.values().all(|incoming| incoming.receive.is_none())
    }

    /// Closes all links, and returns all requests.
    pub(super) fn shut(&mut self) -> impl Iterator<Item = Request> + use<> {
        let Self { outgoing, incoming, receives, .. } =
            std::mem::replace(self, Self::new(self.service.clone()));
        let sends = outgoing.into_values().flat_map(|outgoing| outgoing.queue);
        sends.chain(incoming.into_values().filter_map(|incoming| incoming.receive)).chain(receives)
    }

    pub(super) fn awaited(&self) -> impl Iterator<Item = (&Link, PollFlags)> {
        let sending = self.outgoing.values().filter(|outgoing| !outgoing.queue.is_empty());
        let receiving =
            self.incoming.iter().filter(|(source, incoming)| incoming.is_wanted(**source, &self.receives));
        let sending = sending.filter_map(|outgoing| Some((outgoing.link.as_ref()?, PollFlags::OUT)));
        sending.chain(receiving.map(|(_, incoming)| (&incoming.link, PollFlags::IN)))
    }

    /// Fails if a request needs a rank that is gone, and has no link that could still hold its message.
    pub(super) fn check_partners(&mut self, serial: u64) -> Result<()> {
        let gone: Vec<_> = self.service.health.state().gone.keys().copied().collect();
        self.take_arrivals();
        let is_over = |peer: &usize| gone.contains(peer) && !self.incoming.contains_key(peer);
        let others = || (0..self.service.members.len()).filter(|&rank| rank != self.service.health.rank);
        let hopeless = |receive: &Request| match receive.peer {
            Some(peer) => Some(peer).filter(is_over),
            None => others().next().filter(|_| others().all(|rank| is_over(&rank))),
        };
        let unsent =
            self.outgoing.iter().find(|(peer, outgoing)| !outgoing.queue.is_empty() && gone.contains(peer));
        match self.receives.iter().find_map(hopeless).or(unsent.map(|(peer, _)| *peer)) {
            Some(peer) => Err(self.service.health.closed(serial, peer)),
            None => Ok(()),
        }
    }

    fn take_arrivals(&mut self) {
        for arrival in self.service.arrivals(Lane::Post) {
            if arrival.is_caller {
                self.outgoing.entry(arrival.peer).or_default().link = Some(arrival.link);
            } else {
                let (link, envelope) = (arrival.link, Envelope::default());
                self.incoming.insert(
                    arrival.peer,
                    Incoming { link, envelope, read: 0, receive: None, early: Vec::new() },
                );
            }
        }
    }

    /// Tries every link that has work once. `serial` is the first collective that a failure ends.
    pub(super) fn advance(&mut self, serial: u64) -> Result<bool> {
        self.take_arrivals();
        let mut moved = self.match_early(serial)?;
        let health = &self.service.health;
        for (&peer, outgoing) in &mut self.outgoing {
            moved |= outgoing.advance(peer).map_err(|Closed| health.closed(serial, peer))?;
        }
        let mut ended = None;
        for (&source, incoming) in &mut self.incoming {
            if !incoming.is_wanted(source, &self.receives) {
                continue;
            }
            let before = incoming.read;
            if before < ENVELOPE {
                match incoming.link.receive(&mut bytemuck::bytes_of_mut(&mut incoming.envelope)[before..]) {
                    Ok(read) => incoming.read += read,
                    // Between messages that is no fault, unless a receive needs this very rank.
                    Err(Closed) => ended = Some(source),
                }
                if incoming.read == ENVELOPE {
                    incoming.receive = take_match(&mut self.receives, source, &incoming.envelope);
                    if let Some(dispute) = incoming
                        .receive
                        .as_ref()
                        .and_then(|each| each.dispute(health.rank, source, &incoming.envelope))
                    {
                        return Err(health.disagree(serial, dispute));
                    }
                    incoming.early =
                        vec![0; if incoming.receive.is_some() { 0 } else { incoming.envelope.len as usize }];
                }
            }
            if let Some(done) = incoming.read.checked_sub(ENVELOPE) {
                let room = incoming.receive.as_mut().map_or(&mut incoming.early[..], Request::room);
                incoming.read += incoming
                    .link
                    .receive(&mut room[done..])
                    .map_err(|Closed| health.closed(serial, source))?;
            }
            moved |= incoming.read > before;
            if incoming.read == ENVELOPE + incoming.envelope.len as usize {
                incoming.read = 0;
                match incoming.receive.take() {
                    Some(receive) => receive.complete(source),
                    None => {
                        self.early.push_back((
                            source,
                            incoming.envelope,
                            std::mem::take(&mut incoming.early),
                        ));
                        self.has_new_match = true;
                    }
                }
            }
        }
        ended.map(|source| self.incoming.remove(&source));
        Ok(moved)
    }

    fn match_early(&mut self, serial: u64) -> Result<bool> {
        let (health, before, mut index) = (&self.service.health, self.early.len(), 0);
        while let Some((source, envelope, bytes)) =
            self.early.get(index).filter(|_| self.has_new_match && !self.receives.is_empty())
        {
            let Some(mut receive) = take_match(&mut self.receives, *source, envelope) else {
                index += 1;
                continue;
            };
            if let Some(dispute) = receive.dispute(health.rank, *source, envelope) {
                self.receives.push_back(receive);
                return Err(health.disagree(serial, dispute));
            }
            receive.room().copy_from_slice(bytes);
            receive.complete(*source);
            self.early.remove(index);
        }
        self.has_new_match = false;
        Ok(self.early.len() < before)
    }
}

fn take_match(receives: &mut VecDeque<Request>, source: usize, envelope: &Envelope) -> Option<Request> {
    receives.remove(
        receives.iter().position(|receive| receive.listens_to(source) && receive.tag == envelope.tag)?,
    )
}

impl Incoming {
    /// A link that no receive listens to is left alone, so that its sender cannot fill this rank's memory.
    fn is_wanted(&self, source: usize, receives: &VecDeque<Request>) -> bool {
        self.receive.is_some() || receives.iter().any(|receive| receive.listens_to(source))
    }
}

impl Outgoing {
    fn advance(&mut self, peer: usize) -> Result<bool, Closed> {
        let (Some(link), Some(send)) = (&mut self.link, self.queue.front()) else { return Ok(false) };
        let (envelope, bytes) = (send.envelope(), send.bytes());
        let mut head = &bytemuck::bytes_of(&envelope)[self.sent.min(ENVELOPE)..];
        let mut body = &bytes[self.sent.saturating_sub(ENVELOPE)..];
        let moved = link.send(&mut head, &mut body)?;
        self.sent = ENVELOPE + bytes.len() - head.len() - body.len();
        if head.is_empty() && body.is_empty() {
            self.sent = 0;
            self.queue.pop_front().into_iter().for_each(|send| send.complete(peer));
        }
        Ok(moved)
    }
}
