//! Groups from a group: a subgroup, or the survivors of a fault.

use std::collections::HashSet;
use std::time::Instant;

use weightplane_base::Result;

use crate::error::{broken, named, usage};
use crate::header::{Kind, mix};
use crate::link::NAP;
use crate::meeting::Roster;
use crate::member::{Card, Endpoint, Member};
use crate::net::Reactor;
use crate::net::handshake::Pass;
use crate::watch::{News, State, Verdict, Vote};
use crate::{Group, GroupError, GroupOptions, lock};

impl Group {
    /// The group of `ranks`, numbered in that order, or `None` on a rank that is not among them.
    ///
    /// Every rank makes this call. Ranks may give different lists, as long as all in a list give that
    /// list: one call can cut a group into several.
    pub fn subgroup(&self, ranks: &[usize]) -> Result<Option<Self>> {
        let endpoint = self.checked(|| {
            let distinct = ranks.iter().map(|&rank| self.member(rank)).collect::<Result<HashSet<_>>>()?;
            if distinct.len() < ranks.len() {
                return Err(usage(format!("a rank is twice in {ranks:?}")));
            }
            self.listen_anew()
        })?;
        let list = ranks.iter().fold(0, |hash, &rank| mix(hash, rank as u64));
        let [low, high]: [u64; 2] = bytemuck::cast(endpoint.card.local);
        let mut all = vec![[0_u64; 4]; self.size()];
        let own = [list, low, high, endpoint.card.tcp.port().into()];
        self.gather_all(Kind::Split, Some((&own).into()), all.as_flattened_mut().into())?;

        if !ranks.contains(&self.rank()) {
            return Ok(None);
        }
        if let Some(other) = ranks.iter().find(|&&rank| all[rank][0] != list) {
            let message =
                format!("rank {} asks for the subgroup {ranks:?}, and rank {other} for another", self.rank());
            return Err(self.inner.service.health.disagree(self.next_serial(), message));
        }
        let card = |&rank: &usize| {
            let ([_, low, high, port], ip) = (all[rank], self.inner.service.members[rank].card.tcp.ip());
            (rank, Card { local: bytemuck::cast([low, high]), tcp: (ip, port as u16).into() })
        };
        self.child(endpoint, ranks.iter().map(card).collect(), 0)?.settled().map(Some)
    }

    /// Leaves this group for a new one of the ranks that are alive and call this too, in their old order.
    ///
    /// Its [`completed`](Self::completed) is the last call that completed on every survivor. If whole
    /// hosts are silent they may be running still, so the survivors must outnumber their ranks; of two
    /// equal sides, the one with the lowest rank goes on.
    pub fn shrink(&self) -> Result<Self> {
        self.check_process()?;
        let health = &self.inner.service.health;
        // A group that was shrunk before still has its verdict, and would join the new one a second time.
        health.exclusion(&health.state()).map_or(Ok(()), Err)?;
        self.fail("is shrinking the group");
        self.take_turn()?;
        let endpoint = lock(&self.inner.offered).take().map_or_else(|| self.listen_anew(), Ok)?;
        health.learn(News::Vote(self.rank(), Vote { completed: self.completed(), card: endpoint.card }));
        let verdict = match self.await_verdict() {
            Ok(verdict) => verdict,
            Err(error) => {
                *lock(&self.inner.offered) = Some(endpoint);
                return Err(error);
            }
        };
        self.close()?;

        let completed = verdict.iter().map(|(_, vote)| vote.completed).min().unwrap_or(0);
        let child =
            self.child(endpoint, verdict.iter().map(|(rank, vote)| (*rank, vote.card)).collect(), completed)?;
        match child.clone().settled() {
            // Another rank was lost meanwhile. The first call will say so, and the rest can shrink again.
            Err(_) if !child.lost().is_empty() => Ok(child),
            outcome => outcome,
        }
    }

    /// The lowest rank that is not gone decides, once each has voted or is gone.
    fn await_verdict(&self) -> Result<Verdict> {
        let (service, started) = (&self.inner.service, Instant::now());
        let present = |state: &State| {
            (0..self.size()).filter(|rank| !state.gone.contains_key(rank)).collect::<Vec<_>>()
        };
        let may_decide = |state: &State| {
            let present = present(state);
            present.first() == Some(&self.rank()) && present.iter().all(|rank| state.votes.contains_key(rank))
        };
        loop {
            let state = service.health.wait(NAP, |state| state.verdict.is_some() || may_decide(state));
            if let Some(verdict) = &state.verdict {
                return Ok(verdict.clone());
            }
            service.health.exclusion(&state).map_or(Ok(()), Err)?;
            let (mut awaited, is_decided) = (present(&state), may_decide(&state));
            if is_decided {
                let verdict: Verdict = awaited.iter().map(|rank| (*rank, state.votes[rank])).collect();
                let quorum = self.check_quorum(&state, &awaited);
                drop(state);
                quorum.inspect_err(|_| _ = self.close())?;
                service.health.learn(News::Verdict(verdict));
                continue;
            }
            let leader = awaited[0];
            awaited.retain(|rank| !state.votes.contains_key(rank));
            drop(state);
            if leader == self.rank() {
                awaited.iter().for_each(|&rank| service.watch(rank))
            } else {
                service.watch(leader)
            }
            if started.elapsed() > self.timeout() {
                return Err(broken(format!(
                    "{} did not call shrink within {:?}",
                    named(&awaited),
                    self.timeout()
                )));
            }
            (self.inner.options.interrupt)()?;
        }
    }

    fn check_quorum(&self, state: &State, survivors: &[usize]) -> Result<()> {
        let members = &self.inner.service.members;
        let hosts: HashSet<_> = survivors.iter().map(|&rank| &members[rank].host).collect();
        let is_beyond =
            |rank: &usize| state.gone[rank].0.is_doubtful() && !hosts.contains(&members[*rank].host);
        let beyond: Vec<_> = state.gone.keys().copied().filter(is_beyond).collect();
        if beyond.len() < survivors.len() || (beyond.len() == survivors.len() && survivors < &beyond[..]) {
            return Ok(());
        }
        let message = format!(
            "{} cannot go on without {}, which may be running still",
            named(survivors),
            named(&beyond)
        );
        Err(GroupError::Broken { message, lost: state.lost() }.into())
    }

    fn listen_anew(&self) -> Result<Endpoint> {
        Endpoint::bind(self.inner.service.members[self.rank()].card.tcp.ip())
    }

    fn child(&self, endpoint: Endpoint, cards: Vec<(usize, Card)>, completed: u64) -> Result<Self> {
        let service = &self.inner.service;
        let rank = cards.iter().position(|&(rank, _)| rank == self.rank());
        let rank = rank.ok_or_else(|| broken("the other ranks have gone on without this one"))?;
        let members =
            cards.iter().map(|&(rank, card)| Member { card, ..service.members[rank].clone() }).collect();
        let names: Vec<_> = cards.iter().map(|(_, card)| card.local).collect();
        let roster = Roster {
            rank,
            members,
            pass: Pass::new(bytemuck::cast_slice(&names), &service.pass.key),
            endpoint,
        };
        let options = GroupOptions {
            timeout: self.timeout(),
            algorithm: self.algorithm(),
            ..self.inner.options.clone()
        };
        Self::form(
            Reactor::start()?,
            roster,
            options,
            cards.iter().map(|&(rank, _)| rank).collect(),
            completed,
        )
    }
}
