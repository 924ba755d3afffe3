//! Rounds in which every rank learns what every other has to say, or that one has failed.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use weightplane_base::{Control, Error, Result};
use weightplane_formats::json;
use weightplane_plan::Coordinator;

use crate::{CheckpointError, Ranks};

const FIRST_PAUSE: Duration = Duration::from_micros(100);
const LONGEST_PAUSE: Duration = Duration::from_millis(20);

/// What a rank says in a round: its value, or why it has none.
type Said<T> = std::result::Result<T, String>;

/// The ranks of one call. Rank 0 collects each round and hands it out.
pub(crate) struct Peers<'a> {
    pub(crate) rank: usize,
    pub(crate) world: usize,
    board: Option<&'a dyn Coordinator>,
    timeout: Duration,
    control: &'a Control,
    round: usize,
    /// Whether the others may not be following any more.
    is_cut_off: bool,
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
        let mut peers =
            Self { rank, world, board, timeout: ranks.timeout, control, round: 0, is_cut_off: false };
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

    /// Gives every rank's value, by rank. If any has an error, all get one.
    pub(crate) fn gather<T: Serialize + DeserializeOwned>(&mut self, own: Result<T>) -> Result<Vec<T>> {
        let Some(board) = self.board else { return own.map(|value| vec![value]) };
        let mut text = Vec::new();
        json::append(&mut text, &own.as_ref().map_err(Error::to_string));
        self.is_cut_off = true;
        let all = self.exchange(board, text);
        self.round += 1;
        own?;
        let all: Vec<Said<T>> = json::parse(&all?, "the other ranks' message", "message")?;
        let hear = |(rank, said): (usize, Said<T>)| {
            said.map_err(|message| CheckpointError::PeerFailed { rank, message }.into())
        };
        all.into_iter().enumerate().map(hear).collect()
    }

    fn exchange(&mut self, board: &dyn Coordinator, own: Vec<u8>) -> Result<Vec<u8>> {
        let round = self.round;
        if self.rank > 0 {
            board.post(&format!("{round}/{}", self.rank), &own)?;
            let all = self.wait(board, &format!("{round}/all"), 0)?;
            self.is_cut_off = false;
            return Ok(all);
        }
        let (mut all, mut lost) = (vec![own], None);
        for rank in 1..self.world {
            let key = format!("{round}/{rank}");
            match self.wait(board, &key, rank) {
                Ok(said) => all.push(said),
                Err(error) => {
                    lost = Some(error);
                    break;
                }
            }
            board.remove(&key)?;
        }
        let mut text = Vec::new();
        match &lost {
            Some(error) => json::append(&mut text, &[Said::<&RawValue>::Err(error.to_string())]),
            None => text = [b"[", &all.join(&b","[..])[..], b"]"].concat(),
        }
        board.post(&format!("{round}/all"), &text)?;
        if let Some(error) = lost {
            return Err(error);
        }
        // Whoever has spoken in this round has heard the last.
        round.checked_sub(1).map_or(Ok(()), |last| board.remove(&format!("{last}/all")))?;
        self.is_cut_off = false;
        Ok(text)
    }

    /// Rank 0 may be the board's host, so it stays until the others have heard the last round.
    fn part(&self, board: &dyn Coordinator) -> Result<()> {
        board.remove(&format!("alive/{}", self.rank))?;
        if self.rank > 0 {
            return board.post(&format!("gone/{}", self.rank), &[]);
        } else if self.is_cut_off {
            thread::sleep(5 * LONGEST_PAUSE);
            return Ok(());
        }
        for rank in 1..self.world {
            self.wait(board, &format!("gone/{rank}"), rank)?;
            board.remove(&format!("gone/{rank}"))?;
        }
        self.round.checked_sub(1).map_or(Ok(()), |last| board.remove(&format!("{last}/all")))
    }

    fn beat(&self) -> Duration {
        (self.timeout / 8).min(Duration::from_secs(1))
    }

    /// Waits for `rank` to post `key`, for as long as it shows signs of life.
    fn wait(&self, board: &dyn Coordinator, key: &str, rank: usize) -> Result<Vec<u8>> {
        let (mut pause, mut last_sign, mut sign) = (FIRST_PAUSE, Instant::now(), None);
        let mut last_look = last_sign;
        loop {
            if let Some(value) = board.fetch(key)? {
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
            pause = (pause + pause / 4).min(LONGEST_PAUSE);
        }
    }
}
