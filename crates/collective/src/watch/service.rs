//! Makes and accepts a group's connections, on the reactor's thread.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::runtime::Handle;
use weightplane_base::Result;

use super::{Cause, Health, News, heartbeat};
use crate::error::cannot;
use crate::link::{Link, Segment, SharedLink, TcpLink};
use crate::lock;
use crate::member::Member;
use crate::net::handshake::Pass;
use crate::net::{Address, Listener, Socket};

/// What a connection is for. The first two also number the bells.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Lane {
    /// Collectives, both ways. The higher rank calls.
    Calls,
    /// Messages, from the rank that calls.
    Post,
    Watch,
}

pub(crate) struct Arrival {
    pub(crate) peer: usize,
    pub(crate) is_caller: bool,
    pub(crate) link: Link,
}

pub(crate) struct Service {
    pub(crate) health: Health,
    pub(crate) members: Vec<Member>,
    pub(crate) pass: Pass,
    /// The most bytes in one message of a link.
    piece: usize,
    silence: Duration,
    reactor: Handle,
    arrivals: [Mutex<Vec<Arrival>>; 2],
    called: Mutex<BTreeSet<usize>>,
}

impl Service {
    pub(crate) fn start(
        reactor: Handle,
        listeners: [Listener; 2],
        rank: usize,
        members: Vec<Member>,
        pass: Pass,
        piece: usize,
    ) -> Result<Arc<Self>> {
        let hosts = members.iter().map(|member| member.host.name.clone()).collect();
        let service = Arc::new(Self {
            health: Health::new(rank, hosts).map_err(cannot("start a group"))?,
            silence: members.iter().map(|member| member.silence).min().unwrap_or_default(),
            members,
            pass,
            piece,
            reactor,
            arrivals: Default::default(),
            called: Mutex::default(),
        });
        for listener in listeners {
            let own = service.clone();
            let limit = 2 * service.members.len() + 128;
            service.reactor.spawn(listener.serve(limit, move |socket| own.clone().answer(socket)));
        }
        Ok(service)
    }

    /// The ranks 1, 2, 4... places on. With those that watch this one, few deaths cannot part the rest.
    pub(crate) fn neighbours(&self) -> impl Iterator<Item = usize> {
        let size = self.members.len();
        (0..usize::BITS)
            .map(|power| 1 << power)
            .take_while(move |step| *step < size)
            .map(move |step| (self.health.rank + step) % size)
    }

    /// Starts heartbeats with `peer`, unless there are any.
    pub(crate) fn watch(self: &Arc<Self>, peer: usize) {
        if !self.health.state().watched.contains(&peer) && lock(&self.called).insert(peer) {
            self.reactor.spawn(self.clone().call(peer, Lane::Watch));
        }
    }

    /// Starts to make a link, which will be among the [`arrivals`](Self::arrivals).
    pub(crate) fn link(self: &Arc<Self>, peer: usize, lane: Lane) {
        self.watch(peer);
        self.reactor.spawn(self.clone().call(peer, lane));
    }

    pub(crate) fn arrivals(&self, lane: Lane) -> Vec<Arrival> {
        std::mem::take(&mut lock(&self.arrivals[lane as usize]))
    }

    async fn call(self: Arc<Self>, peer: usize, lane: Lane) {
        let mut is_local = self.members[peer].shares_memory_with(&self.members[self.health.rank]);
        let mut last = io::Error::from(ErrorKind::TimedOut);
        let attempts = async {
            while let Err(cause) = self.attempt(peer, lane, is_local).await {
                match cause.kind() {
                    ErrorKind::ConnectionRefused => return Some(Cause::Ended),
                    ErrorKind::PermissionDenied => {
                        return Some(Cause::Unreachable("with this WEIGHTPLANE_SECRET".into()));
                    }
                    // Most likely one side lacks shared memory.
                    _ if is_local => is_local = false,
                    _ => tokio::time::sleep(Duration::from_millis(20)).await,
                }
                last = cause;
            }
            None
        };
        let cause = tokio::time::timeout(self.silence, attempts).await.unwrap_or_else(|_| {
            let (from, at) = (self.health.rank, self.members[peer].card.tcp);
            Some(Cause::Unreachable(format!("from rank {from} at {at}: {last}")))
        });
        cause.into_iter().for_each(|cause| self.health.learn(News::Gone(peer, cause)));
    }

    async fn attempt(self: &Arc<Self>, peer: usize, lane: Lane, is_local: bool) -> io::Result<()> {
        let wants_memory = is_local && lane != Lane::Watch;
        let memory = wants_memory.then(|| Segment::create(self.piece, lane == Lane::Calls));
        let memory = memory.transpose().map_err(io::Error::other)?;
        let card = self.members[peer].card;
        let socket =
            Socket::connect(&if is_local { Address::Local(card.local) } else { Address::Tcp(card.tcp) })
                .await?;
        self.pass.call(&socket, [self.health.rank as u32, peer as u32, lane as u32]).await?;
        if let Some((file, _)) = &memory {
            socket.send_file(file.as_fd()).await?;
        }
        socket.read::<1>().await?;
        self.adopt(socket, memory.map(|memory| memory.1), peer, lane, true);
        Ok(())
    }

    async fn answer(self: Arc<Self>, socket: Socket) -> io::Result<()> {
        let [peer, callee, lane] = self.pass.answer(&socket).await?.map(|word| word as usize);
        let lane = [Lane::Calls, Lane::Post, Lane::Watch].get(lane).copied();
        let is_sound = callee == self.health.rank && peer < self.members.len();
        let lane = lane.filter(|_| is_sound).ok_or(ErrorKind::InvalidData)?;
        let mut segment = None;
        if socket.is_local() && lane != Lane::Watch {
            segment = Some(Segment::map(&socket.receive_file().await?, self.piece, lane == Lane::Calls)?);
        }
        socket.write(&[1]).await?;
        self.adopt(socket, segment, peer, lane, false);
        Ok(())
    }

    fn adopt(
        self: &Arc<Self>,
        socket: Socket,
        segment: Option<Segment>,
        peer: usize,
        lane: Lane,
        is_caller: bool,
    ) {
        if lane == Lane::Watch {
            let own = self.clone();
            self.reactor.spawn(async move { heartbeat::keep(&own.health, socket, peer, own.silence).await });
            return;
        }
        let link = match segment {
            Some(segment) => Link::Shared(SharedLink::new(socket.into_inner(), segment, is_caller)),
            None => Link::Tcp(TcpLink::new(socket.into_inner())),
        };
        lock(&self.arrivals[lane as usize]).push(Arrival { peer, is_caller, link });
        self.health.bells[lane as usize].ring();
    }
}
