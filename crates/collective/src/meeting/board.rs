//! A meeting through a board of keys, such as torch's store. The board may still hold the keys of an
//! earlier run of the job, so rank 0 names a fresh session, and a rank believes only a list that it is in.

use std::time::{Duration, Instant};

use weightplane_base::Result;
use weightplane_plan::Coordinator;

use super::{Meeting, absent};
use crate::GroupOptions;
use crate::error::{broken, cannot};
use crate::net::random;

pub(crate) struct Board<'a> {
    board: &'a dyn Coordinator,
    options: &'a GroupOptions,
    session: Vec<u8>,
    round: usize,
}

impl<'a> Board<'a> {
    pub(crate) fn open(board: &'a dyn Coordinator, options: &'a GroupOptions) -> Result<Self> {
        let mut session = Vec::new();
        if board.rank() == 0 {
            session = u128::from_le_bytes(random().map_err(cannot("draw a key"))?).to_string().into_bytes();
            board.post("session", &session)?;
        }
        Ok(Self { board, options, session, round: 0 })
    }

    fn key(&self, name: impl std::fmt::Display) -> String {
        format!("{}/{}/{name}", String::from_utf8_lossy(&self.session), self.round)
    }

    /// `None` once the time is up.
    fn poll<T>(&mut self, mut look: impl FnMut(&mut Self) -> Result<Option<T>>) -> Result<Option<T>> {
        let started = Instant::now();
        loop {
            let found = look(self)?;
            if found.is_some() || started.elapsed() > self.options.timeout {
                return Ok(found);
            }
            (self.options.interrupt)()?;
            std::thread::sleep(
                (started.elapsed() / 4).clamp(Duration::from_micros(200), Duration::from_millis(50)),
            );
        }
    }

    fn lead(&mut self, own: String) -> Result<Vec<String>> {
        let mut all = vec![own];
        let complete = self.poll(|this| {
            while all.len() < this.board.world() {
                let Some(said) = this.board.fetch(&this.key(all.len()))? else { return Ok(None) };
                all.push(String::from_utf8_lossy(&said).into_owned());
            }
            Ok(Some(()))
        })?;
        if complete.is_none() {
            let is_absent = |rank: &usize| !matches!(self.board.fetch(&self.key(rank)), Ok(Some(_)));
            let ranks: Vec<_> = (all.len()..self.board.world()).filter(is_absent).collect();
            return Err(broken(absent(&ranks, self.options)));
        }
        self.board.post(&self.key("all"), &serde_json::to_vec(&all).map_err(cannot("list the ranks"))?)?;
        Ok(all)
    }

    fn follow(&mut self, own: &str) -> Result<Vec<String>> {
        let (rank, mut posted_in) = (self.board.rank(), Vec::new());
        let all = self.poll(|this| {
            if this.round == 1 {
                this.session = this.board.fetch("session")?.unwrap_or_default();
            }
            if posted_in != this.session {
                this.board.post(&this.key(rank), own.as_bytes())?;
                posted_in.clone_from(&this.session);
            }
            let all = this.board.fetch(&this.key("all"))?;
            let all = all.and_then(|all| serde_json::from_slice::<Vec<String>>(&all).ok());
            Ok(all.filter(|all| all.get(rank).is_some_and(|listed| listed == own)))
        })?;
        all.ok_or_else(|| {
            broken(format!("not all ranks joined within {:?}; rank 0 names them", self.options.timeout))
        })
    }
}

impl Meeting for Board<'_> {
    fn gather(&mut self, own: String) -> Result<Vec<String>> {
        self.round += 1;
        if self.board.rank() == 0 { self.lead(own) } else { self.follow(&own) }
    }
}
