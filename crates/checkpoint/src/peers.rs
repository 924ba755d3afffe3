//! Rounds in which rank 0 hears every rank and answers it, or all learn that one has failed.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use weightplane_base::{Control, Error, ErrorKind, Result};
use weightplane_formats::json;
use weightplane_plan::Coordinator;

use crate::mail::{Posted, lost};
use crate::{CheckpointError, Ranks};

const FIRST_PAUSE: Duration = Duration::from_micros(100);
/// For up to `CROWD` ranks. More ranks pause longer, so that the board is asked no more often.
const LONGEST_PAUSE: Duration = Duration::from_millis(20);
const CROWD: usize = 128;
const PUBLISHED: &str = "published";
/// The kinds of error that are about the call as a whole, and so are the same on every rank.
const SHARED_KINDS: [ErrorKind; 5] =
    [ErrorKind::Mismatch, ErrorKind::Usage, ErrorKind::Exists, ErrorKind::NotFound, ErrorKind::Corrupt];

/// What a rank says in a round: its value, or why it has none.
type Said<T> = std::result::Result<T, String>;

/// What rank 0 tells all others.
#[derive(Serialize, Deserialize)]
enum Answer<U> {
    Same(U),
    /// Each has a message of its own.
    Dealt,
    Failed {
        rank: usize,
        message: String,
    },
    /// With a position in `SHARED_KINDS`.
    Refused {
        kind: usize,
        message: String,
    },
}

/// The ranks of one call. No rank but 0 hears more than what concerns it.
pub(crate) struct Peers<'a> {
    pub(crate) rank: usize,
    pub(crate) world: usize,
    board: Option<&'a dyn Coordinator>,
    timeout: Duration,
    control: &'a Control,
    round: usize,
    /// On rank 0, whether the others may not be following any more.
    is_cut_off: bool,
    /// Rank 0's messages that others may have yet to read.
    posted: Vec<Posted>,
    published: Option<Posted>,
}

impl<'a> Peers<'a> {
    /// Runs `work` on this rank. Meanwhile it shows signs of life, so that a slow disk is not taken
    /// for a dead rank.
    pub(crate) fn run<T>(
        ranks: &'a Ranks,
        control: &'a Control,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let board = ranks.coordinator.as_deref().filter(|board| board.world() > 1);
        let (rank, world) = board.map_or((0, 1), |board| (board.rank(), board.world()));
        let mut peers = Self {
            rank,
            world,
            board,
            timeout: ranks.timeout,
            control,
            round: 0,
            is_cut_off: false,
            posted: Vec::new(),
            published: None,
        };
        let Some(board) = board else { return work(&mut peers) };
        let pause = peers.beat();
        let result = thread::scope(|scope| {
            let (_working, done) = mpsc::channel::<()>();
            scope.spawn(move || {
                for beat in 0u64.. {
                    let is_due = done.recv_timeout(pause) == Err(RecvTimeoutError::Timeout);
                    if !is_due || board.post(&format!("alive/{rank}"), &beat.to_le_bytes()).is_err() {
                        break;
                    }
                }
            });
            work(&mut peers)
        });
        // The outcome is settled, and a rank that is gone by now cannot change it.
        let _ = peers.part(board);
        result
    }

    /// Fails on all ranks if `own` is an error on any.
    pub(crate) fn check(&mut self, own: Result<()>) -> Result<()> {
        self.decide(own, |_| Ok(()))
    }

    /// Gives every rank what `judge`, on rank 0, makes of all ranks' values. An error anywhere is one on all.
    pub(crate) fn decide<T: Serialize + DeserializeOwned, U: Serialize + DeserializeOwned>(
        &mut self,
        own: Result<T>,
        judge: impl FnOnce(Vec<T>) -> Result<U>,
    ) -> Result<U> {
        self.round(own, |all| Ok((judge(all)?, Vec::new())))
    }

    /// As [`decide`](Self::decide), with an answer for each rank.
    pub(crate) fn deal<T: Serialize + DeserializeOwned, U: Serialize + DeserializeOwned>(
        &mut self,
        own: Result<T>,
        judge: impl FnOnce(Vec<T>) -> Result<Vec<U>>,
    ) -> Result<U> {
        self.round(own, |all| judge(all).map(|mut answers| (answers.remove(0), answers)))
    }

    /// A round that leaves rank 0's `bytes` on the board until the call ends, for the ranks that want them.
    pub(crate) fn publish(&mut self, bytes: &[u8]) -> Result<()> {
        let board = self.board.filter(|_| self.rank == 0);
        let posted = board.map(|board| Posted::new(board, PUBLISHED.into(), bytes)).transpose();
        let posted = posted.map(|posted| self.published = posted);
        self.check(posted)
    }

    pub(crate) fn published(&self) -> Result<Vec<u8>> {
        let found = self.board.map(|board| Posted::fetch(board, PUBLISHED)).transpose()?.flatten();
        Ok(found.ok_or_else(|| lost(PUBLISHED))?.1)
    }

    /// `judge` gives rank 0's answer, and the others' unless they are the same.
    fn round<T: Serialize + DeserializeOwned, U: Serialize + DeserializeOwned>(
        &mut self,
        own: Result<T>,
        judge: impl FnOnce(Vec<T>) -> Result<(U, Vec<U>)>,
    ) -> Result<U> {
        let Some(board) = self.board else { return Ok(judge(vec![own?])?.0) };
        self.round += 1;
        self.is_cut_off = true;
        if self.rank == 0 {
            return self.lead(board, own, judge);
        }
        let answer = self.follow(board, &own.as_ref().map_err(Error::to_string));
        own.and(answer)
    }

    fn follow<U: DeserializeOwned>(&self, board: &dyn Coordinator, said: &impl Serialize) -> Result<U> {
        let (round, rank) = (self.round, self.rank);
        post(board, format!("{round}/{rank}"), said)?;
        match parse(&self.wait(board, &format!("{round}/all"), 0)?.1)? {
            Answer::Same(answer) => Ok(answer),
            Answer::Dealt => parse(&self.wait(board, &format!("{round}/to/{rank}"), 0)?.1),
            Answer::Failed { rank, message } => Err(CheckpointError::PeerFailed { rank, message }.into()),
            Answer::Refused { kind, message } => {
                let kind = SHARED_KINDS.get(kind).copied().unwrap_or(ErrorKind::Io);
                Err(CheckpointError::Refused { kind, message }.into())
            }
        }
    }

    fn lead<T: DeserializeOwned, U: Serialize>(
        &mut self,
        board: &dyn Coordinator,
        own: Result<T>,
        judge: impl FnOnce(Vec<T>) -> Result<(U, Vec<U>)>,
    ) -> Result<U> {
        let (round, heard) = (self.round, self.hear::<T>(board));
        let has_heard_all = heard.is_ok();
        if has_heard_all {
            // Whoever has spoken in this round has heard the last.
            self.posted.drain(..).try_for_each(|posted| posted.remove(board))?;
        }
        let others = heard.and_then(|all| all.into_iter().collect::<Result<Vec<_>>>());
        let all = own.and_then(|own| Ok((own, others?))).map_err(|error| (0, error.to_string(), error));
        let all = all.and_then(|(own, others)| {
            let value = |(said, rank): (Said<T>, usize)| {
                said.map_err(|it| {
                    (rank, it.clone(), CheckpointError::PeerFailed { rank, message: it }.into())
                })
            };
            [Ok(own)].into_iter().chain(others.into_iter().zip(1..).map(value)).collect()
        });
        let (key, outcome) = (format!("{round}/all"), all.map(judge));
        let answer = match &outcome {
            Ok(Ok((own, others))) if others.is_empty() => Answer::Same(own),
            Ok(Ok((_, others))) => {
                for (answer, rank) in others.iter().zip(1..) {
                    self.posted.push(post(board, format!("{round}/to/{rank}"), answer)?);
                }
                Answer::Dealt
            }
            Ok(Err(error)) => match SHARED_KINDS.iter().position(|&kind| kind == error.kind()) {
                Some(kind) => Answer::Refused { kind, message: error.to_string() },
                None => Answer::Failed { rank: 0, message: error.to_string() },
            },
            Err((rank, message, _)) => Answer::Failed { rank: *rank, message: message.clone() },
        };
        let told = post(board, key, &answer).map(|posted| self.posted.push(posted));
        self.is_cut_off = !has_heard_all || told.is_err();
        let (own, _) = outcome.map_err(|failure| failure.2)??;
        told.map(|()| own)
    }

    /// What the ranks from 1 on say in this round. All are heard even if their values are of another type,
    /// as they are when rank 0 has failed before a call's first round.
    fn hear<T: DeserializeOwned>(&self, board: &dyn Coordinator) -> Result<Vec<Result<Said<T>>>> {
        let hear = |rank: usize| -> Result<Result<Said<T>>> {
            let (posted, said) = self.wait(board, &format!("{}/{rank}", self.round), rank)?;
            posted.remove(board)?;
            Ok(parse(&said))
        };
        (1..self.world).map(hear).collect()
    }

    /// Rank 0 may be the board's host, so it stays until the others have heard the last round.
    fn part(&self, board: &dyn Coordinator) -> Result<()> {
        board.remove(&format!("alive/{}", self.rank))?;
        if self.rank > 0 {
            return Posted::new(board, format!("gone/{}", self.rank), &[]).map(drop);
        } else if self.is_cut_off {
            thread::sleep(5 * self.longest_pause());
            return Ok(());
        }
        for rank in 1..self.world {
            self.wait(board, &format!("gone/{rank}"), rank)?.0.remove(board)?;
        }
        self.posted.iter().chain(&self.published).try_for_each(|posted| posted.remove(board))
    }

    fn longest_pause(&self) -> Duration {
        LONGEST_PAUSE * self.world.div_ceil(CROWD) as u32
    }

    fn beat(&self) -> Duration {
        (self.timeout / 8).min(Duration::from_secs(1))
    }

    /// Waits for `rank` to post `key`, for as long as it shows signs of life.
    fn wait(&self, board: &dyn Coordinator, key: &str, rank: usize) -> Result<(Posted, Vec<u8>)> {
        let (mut pause, mut last_sign, mut sign) = (FIRST_PAUSE, Instant::now(), None);
        let mut last_look = last_sign;
        loop {
            if let Some(value) = Posted::fetch(board, key)? {
                return Ok(value);
            }
            self.control.check()?;
            if last_look.elapsed() > self.beat() {
                last_look = Instant::now();
                let now = board.fetch(&format!("alive/{rank}"))?;
                if now != sign {
                    (sign, last_sign) = (now, last_look);
                } else if last_sign.elapsed() > self.timeout {
                    return Err(
                        CheckpointError::PeerSilent { rank, seconds: self.timeout.as_secs_f64() }.into()
                    );
                }
            }
            thread::sleep(pause);
            pause = (pause + pause / 4).min(self.longest_pause());
        }
    }
}

fn post(board: &dyn Coordinator, key: String, value: &impl Serialize) -> Result<Posted> {
    let mut text = Vec::new();
    json::append(&mut text, value);
    Posted::new(board, key, &text)
}

fn parse<T: DeserializeOwned>(text: &[u8]) -> Result<T> {
    json::parse(text, "another rank's message", "message")
}
