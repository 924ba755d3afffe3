//! A meeting with no store: every rank connects to rank 0. Without a secret that is only by a Unix
//! socket, whose other end the kernel vouches for.

use std::collections::btree_map::{BTreeMap, Entry};
use std::io::{self, ErrorKind};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use weightplane_base::Result;

use super::{Meeting, absent};
use crate::error::{broken, cannot, usage};
use crate::net::handshake::Pass;
use crate::net::{Address, Listener, Reactor, Socket, interface};
use crate::{GroupOptions, Launch, lock};

/// Rank 0 takes the first free one of this many ports.
const PORTS: u16 = 4;
/// Something else may be listening on a port, and never answer.
const ATTEMPT: Duration = Duration::from_secs(3);

/// What rank 0 answers: all that was said, or why the group cannot form.
type Answer = Result<Vec<String>, String>;

pub(crate) struct Star<'a> {
    reactor: &'a Reactor,
    options: &'a GroupOptions,
    is_leader: bool,
    /// The other ranks in order, or rank 0 alone.
    sockets: Arc<Vec<Socket>>,
}

#[derive(Clone)]
struct Venue {
    launch: Launch,
    options: GroupOptions,
    pass: Pass,
    /// The Unix socket, then any ports.
    addresses: Vec<Address>,
}

impl<'a> Star<'a> {
    pub(crate) fn open(reactor: &'a Reactor, launch: &Launch, options: &'a GroupOptions) -> Result<Self> {
        let (venue, is_leader) = (Venue::of(launch, options)?, launch.rank == 0);
        let sockets = if is_leader {
            reactor.run(&options.interrupt, venue.host())?
        } else {
            vec![reactor.run(&options.interrupt, venue.visit())?]
        };
        Ok(Self { reactor, options, is_leader, sockets: Arc::new(sockets) })
    }
}

impl Meeting for Star<'_> {
    fn gather(&mut self, own: String) -> Result<Vec<String>> {
        let (sockets, is_leader, limit) = (self.sockets.clone(), self.is_leader, self.options.timeout);
        let round = async move {
            if !is_leader {
                // If rank 0 has given up, its reason is still there to read.
                let _ = sockets[0].send(&own).await;
                return sockets[0]
                    .receive()
                    .await
                    .unwrap_or(Err("rank 0 ended while the group formed".into()));
            }
            let mut all = vec![own];
            for (socket, rank) in sockets.iter().zip(1..) {
                match socket.receive().await {
                    Ok(said) => all.push(said),
                    Err(_) => {
                        return answer(&*sockets, Err(format!("rank {rank} ended while the group formed")))
                            .await;
                    }
                }
            }
            answer(&*sockets, Ok(all)).await
        };
        self.reactor.run(&self.options.interrupt, async move {
            // A little longer than rank 0 waits, as it can say who is missing.
            let outcome = timeout(limit.saturating_add(ATTEMPT), round).await;
            outcome.unwrap_or(Err(format!("the group did not form within {limit:?}"))).map_err(broken)
        })
    }
}

async fn answer(sockets: impl IntoIterator<Item = &Socket>, answer: Answer) -> Answer {
    // The answer lists all ranks, so it is encoded once and not for each.
    let text = serde_json::value::to_raw_value(&answer).map_err(|error| error.to_string())?;
    for socket in sockets {
        // A rank that has ended is named in the next step.
        let _ = socket.send(&text).await;
    }
    answer
}

impl Venue {
    fn of(launch: &Launch, options: &GroupOptions) -> Result<Self> {
        // The n-th group that a rank forms meets the n-th of the others.
        static FORMED: Mutex<BTreeMap<(String, usize), usize>> = Mutex::new(BTreeMap::new());
        let nth =
            *lock(&FORMED).entry((launch.job.clone(), launch.rank)).and_modify(|n| *n += 1).or_insert(0);
        let secret = options.secret.as_deref().unwrap_or_default();
        let pass = Pass::new(format!("{}/{nth}", launch.job).as_bytes(), secret.as_bytes());
        let mut addresses = vec![Address::Local(pass.name ^ u128::from(rustix::process::geteuid().as_raw()))];

        match (launch.is_local, &options.secret, &launch.master) {
            (Some(false), None, _) => return Err(usage(NEEDS_SECRET)),
            (Some(false), _, None) => {
                return Err(usage("the job spans hosts; set MASTER_ADDR to that of rank 0"));
            }
            (Some(false) | None, Some(_), Some(master)) => {
                let mut ip = interface::resolve(master)?;
                if launch.rank == 0 && ip.is_loopback() {
                    ip = options.interface.as_deref().map_or(Ok(ip), interface::address_of)?;
                }
                if launch.rank == 0 && ip.is_loopback() && launch.is_local == Some(false) {
                    return Err(usage(format!(
                        "the job spans hosts, but on rank 0 {master:?} means {ip}; set WEIGHTPLANE_INTERFACE, or \
                         set MASTER_ADDR to an address that the others reach"
                    )));
                }
                let derived = 20_000 + (Pass::new(launch.job.as_bytes(), b"").name % 9_000) as u16;
                let ports = (launch.port.unwrap_or(derived)..=u16::MAX).take(PORTS.into());
                addresses.extend(ports.map(|port| Address::Tcp((ip, port).into())));
            }
            _ => {}
        }
        Ok(Self { launch: launch.clone(), options: options.clone(), pass, addresses })
    }

    fn trusts(&self, socket: &Socket) -> io::Result<()> {
        let is_trusted = self.options.secret.is_some() || socket.is_own_user();
        if is_trusted { Ok(()) } else { Err(io::Error::other("it belongs to another user")) }
    }

    fn with_advice(&self, message: String) -> String {
        let may_be_remote = self.options.secret.is_none() && self.launch.is_local.is_none();
        if may_be_remote { format!("{message}. Note that {NEEDS_SECRET}") } else { message }
    }

    async fn host(self) -> Result<Vec<Socket>> {
        let bind = |address: &Address| {
            Listener::bind(address).map_err(cannot(format!("listen as rank 0 on {address}")))
        };
        let tcp = self.addresses[1..].iter().map(bind).reduce(Result::or).transpose()?;
        let (venue, (arrived, mut arrivals)) = (Arc::new(self), mpsc::unbounded_channel());
        let (size, mut serving) = (venue.launch.size, JoinSet::new());
        for listener in [bind(&venue.addresses[0])?].into_iter().chain(tcp) {
            let (venue, arrived) = (venue.clone(), arrived.clone());
            serving.spawn(listener.serve(size + 128, move |socket| {
                let (venue, arrived) = (venue.clone(), arrived.clone());
                async move {
                    venue.trusts(&socket)?;
                    let intent = venue.pass.answer(&socket).await?;
                    // A rank that gave up on this attempt never confirms it.
                    socket.read::<1>().await?;
                    let _ = arrived.send((intent.map(|word| word as usize), socket));
                    Ok(())
                }
            }));
        }

        let mut ranks = BTreeMap::new();
        let admit = async {
            while ranks.len() + 1 < size {
                let Some(([rank, their_size, _], socket)) = arrivals.recv().await else { break };
                let fault = if their_size != size {
                    format!("rank 0 counts {size} ranks, and rank {rank} counts {their_size}")
                } else if let Entry::Vacant(place) = ranks.entry(rank) {
                    place.insert(socket);
                    continue;
                } else {
                    format!("two processes say that they are rank {rank}; do two jobs use one MASTER_PORT?")
                };
                return answer([&socket], Err(fault)).await.err();
            }
            None
        };
        let fault = timeout(venue.options.timeout, admit).await.unwrap_or_else(|_| {
            let missing: Vec<_> = (1..size).filter(|rank| !ranks.contains_key(rank)).collect();
            Some(venue.with_advice(absent(&missing, &venue.options)))
        });
        serving.shutdown().await;
        if let Some(fault) = fault {
            answer(ranks.values(), Err(fault)).await.map_err(broken)?;
        }
        Ok(ranks.into_values().collect())
    }

    async fn visit(self) -> Result<Socket> {
        let started = Instant::now();
        while started.elapsed() < self.options.timeout {
            for address in &self.addresses {
                let attempt = async {
                    let socket = Socket::connect(address).await?;
                    self.trusts(&socket)?;
                    Ok::<_, io::Error>((
                        self.pass.call(&socket, [self.launch.rank as u32, self.launch.size as u32, 0]).await,
                        socket,
                    ))
                };
                match timeout(ATTEMPT, attempt).await {
                    Ok(Ok((Ok(()), socket))) if socket.write(&[1]).await.is_ok() => return Ok(socket),
                    Ok(Ok((Err(why), _))) if why.kind() == ErrorKind::PermissionDenied => {
                        return Err(usage(
                            "rank 0 has another secret; give every rank the same WEIGHTPLANE_SECRET",
                        ));
                    }
                    _ => {}
                }
            }
            sleep((started.elapsed() / 4).clamp(Duration::from_millis(1), Duration::from_millis(200))).await;
        }
        let place = self.addresses.get(1).map_or("on this host".into(), |address| format!("at {address}"));
        Err(broken(
            self.with_advice(format!("rank 0 was not found {place} within {:?}", self.options.timeout)),
        ))
    }
}

const NEEDS_SECRET: &str = "a group spans hosts only if every rank has the same WEIGHTPLANE_SECRET";
