//! Which ranks share a host, and in which order hosts follow each other.

use std::collections::HashMap;

use smallvec::SmallVec;
use weightplane_base::Result;

use crate::Algorithm;
use crate::error::usage;
use crate::member::Member;

/// Some ranks in order, this one among them.
pub(crate) struct Team {
    pub(crate) ranks: Vec<usize>,
    /// The place of this rank.
    pub(crate) own: usize,
}

impl Team {
    fn of(ranks: Vec<usize>, rank: usize) -> Option<Self> {
        Some(Self { own: ranks.iter().position(|&each| each == rank)?, ranks })
    }

    pub(crate) fn len(&self) -> usize {
        self.ranks.len()
    }

    /// The place that is `steps` before this rank's, around the ring.
    pub(crate) fn before(&self, steps: usize) -> usize {
        (self.own + self.len() - steps % self.len()) % self.len()
    }

    /// The other places, starting with the next, so that ranks do not all turn to the same one first.
    pub(crate) fn others(&self) -> impl Iterator<Item = usize> {
        (self.own + 1..self.len()).chain(0..self.own)
    }
}

pub(crate) struct Topology {
    hosts: Vec<Vec<usize>>,
    /// By rank, its host's place in `hosts`.
    host_of: Vec<usize>,
    /// All ranks, host by host.
    pub(crate) ring: Team,
    pub(crate) local: Team,
    /// How many ranks of each host talk to other hosts: as many as the smallest host has.
    pub(crate) lanes: usize,
    /// This rank and those in its place on the other hosts, if it talks to them.
    pub(crate) lane: Option<Team>,
    /// The bytes that go to one rank in one step: few enough for a step to stay in the cache.
    pub(crate) piece: usize,
}

/// A rank's neighbours in a tree.
pub(crate) struct Branch {
    pub(crate) parent: Option<usize>,
    pub(crate) children: SmallVec<[usize; 8]>,
}

impl Topology {
    pub(crate) fn new(members: &[Member], rank: usize, order: &[String]) -> Result<Self> {
        let (mut hosts, mut places) = (Vec::<Vec<usize>>::new(), HashMap::new());
        for (each, member) in members.iter().enumerate() {
            let place = *places.entry(&member.host).or_insert(hosts.len());
            hosts.resize(hosts.len().max(place + 1), Vec::new());
            hosts[place].push(each);
        }
        let listed = |ranks: &Vec<usize>| {
            let Member { host, card, .. } = &members[ranks[0]];
            let (short, address) = (host.name.split('.').next(), card.tcp.ip().to_string());
            order
                .iter()
                .position(|name| *name == host.name || Some(name.as_str()) == short || *name == address)
        };
        if let Some(ranks) = hosts.iter().find(|ranks| !order.is_empty() && listed(ranks).is_none()) {
            let Member { host, card, .. } = &members[ranks[0]];
            return Err(usage(format!("the order of hosts lacks {} ({})", host.name, card.tcp.ip())));
        }
        hosts.sort_by_cached_key(listed);

        let mut host_of = vec![0; members.len()];
        for (place, ranks) in hosts.iter().enumerate() {
            ranks.iter().for_each(|&each| host_of[each] = place);
        }
        let team = |ranks| Team::of(ranks, rank).ok_or_else(|| usage(format!("there is no rank {rank}")));
        let (ring, local) = (team(hosts.concat())?, team(hosts[host_of[rank]].clone())?);
        let lanes = hosts.iter().map(Vec::len).min().unwrap_or(1);
        let lane = Team::of(hosts.iter().map(|ranks| ranks[local.own.min(lanes - 1)]).collect(), rank);
        let crowd = hosts.iter().map(Vec::len).max().unwrap_or(1).next_power_of_two();
        Ok(Self {
            hosts,
            host_of,
            ring,
            local,
            lanes,
            lane,
            piece: ((1 << 20) / crowd).clamp(16 << 10, 256 << 10),
        })
    }

    pub(crate) fn hosts(&self) -> &[Vec<usize>] {
        &self.hosts
    }

    /// Whether there is one level: a single host, or a single rank on each.
    pub(crate) fn is_flat(&self) -> bool {
        self.hosts.len() == 1 || self.hosts.len() == self.ring.len()
    }

    /// Where `rank` is in the tree from `root`: a star, a chain or a binary tree. Of several hosts,
    /// one rank each is in that tree, and the others of its host hang from it.
    pub(crate) fn branch(&self, rank: usize, root: usize, algorithm: Algorithm) -> Branch {
        let is_one_host = self.hosts.len() == 1;
        let place = |rank: usize| if is_one_host { rank } else { self.host_of[rank] };
        let (nodes, first) = (if is_one_host { self.ring.len() } else { self.hosts.len() }, place(root));
        let leader = |node: usize| match (node + first) % nodes {
            place if is_one_host => place,
            _ if node == 0 => root,
            place => self.hosts[place][0],
        };
        let node = (place(rank) + nodes - first) % nodes;
        if leader(node) != rank {
            return Branch { parent: Some(leader(node)), children: SmallVec::new() };
        }
        let fan = match algorithm {
            Algorithm::Ring => 1,
            Algorithm::Tree => 2,
            Algorithm::Auto | Algorithm::Direct => nodes,
        };
        let mut children: SmallVec<_> = (node * fan + 1..nodes).take(fan).map(leader).collect();
        if !is_one_host {
            children.extend(self.hosts[place(rank)].iter().copied().filter(|&other| other != rank));
        }
        Branch { parent: node.checked_sub(1).map(|before| leader(before / fan)), children }
    }
}
