//! Cuts a plan's streams into tiles, and groups the tiles into jobs of about equal size.

use std::collections::VecDeque;
use std::iter::Enumerate;
use std::vec;

use weightplane_storage::WRITE_ALIGN;

use crate::{Plan, Target};

/// One thread's unit of work. Large enough for a disk to run at full speed, and small enough to
/// stay in the last cache between being gathered, checksummed and written.
const JOB_BYTES: u64 = 4 << 20;
const MIN_TILE_BYTES: u64 = 256 << 10;

/// Consecutive bytes of one stream, and where they go.
pub(crate) struct Tile<'a> {
    pub(crate) stream: usize,
    pub(crate) offset: u64,
    pub(crate) len: u64,
    pub(crate) target: Target<'a>,
}

impl<'a> Tile<'a> {
    /// The room that it takes in a job's buffer, where every tile is aligned for direct I/O.
    pub(crate) fn staged_len(&self) -> usize {
        match self.target {
            Target::Memory(_) => 0,
            Target::Sink(_) => (self.len as usize).next_multiple_of(WRITE_ALIGN),
        }
    }

    /// The first `len` bytes, and the rest if there is any.
    fn split(self, len: u64) -> (Self, Option<Self>) {
        if self.len <= len {
            return (self, None);
        }
        let (head, tail) = match self.target {
            Target::Sink(sink) => (Target::Sink(sink), Target::Sink(sink)),
            Target::Memory(memory) => {
                let (head, tail) = memory.split_at_mut(len as usize);
                (Target::Memory(head), Target::Memory(tail))
            }
        };
        let Self { stream, offset, .. } = self;
        let rest = Self { stream, offset: offset + len, len: self.len - len, target: tail };
        (Self { stream, offset, len, target: head }, Some(rest))
    }
}

/// The jobs of a plan, made as they are asked for. Each stream's tiles come in order.
pub(crate) struct Jobs<'a> {
    plan: &'a Plan,
    tile_bytes: u64,
    waiting: Enumerate<vec::IntoIter<Target<'a>>>,
    /// What is left of the streams that now advance together. They give one tile each in turn.
    active: VecDeque<Tile<'a>>,
    left_in_round: usize,
}

impl<'a> Jobs<'a> {
    pub(crate) fn new(plan: &'a Plan, targets: Vec<Target<'a>>) -> Self {
        let multiple = |target: &Target<'_>| match target {
            Target::Memory(_) => 1,
            Target::Sink(sink) => sink.tile_multiple(),
        };
        let share = JOB_BYTES / plan.abreast.next_power_of_two() as u64;
        let tile_bytes = targets.iter().map(multiple).fold(share.max(MIN_TILE_BYTES), u64::max);
        Self {
            plan,
            tile_bytes,
            waiting: targets.into_iter().enumerate(),
            active: VecDeque::new(),
            left_in_round: 0,
        }
    }

    /// Begins the next turn of the active streams, or of the next ones. Returns its size in bytes.
    fn start_round(&mut self) -> u64 {
        if self.active.is_empty() {
            let streams = &self.plan.streams;
            let whole = |(stream, target)| Tile {
                stream,
                offset: 0,
                len: crate::Stream::size(&streams[stream]),
                target,
            };
            self.active.extend(self.waiting.by_ref().take(self.plan.abreast).map(whole));
        }
        self.left_in_round = self.active.len();
        self.active.iter().map(|rest| self.cost(rest)).sum()
    }

    fn cost(&self, rest: &Tile<'_>) -> u64 {
        rest.len.clamp(1, self.tile_bytes).next_multiple_of(WRITE_ALIGN as u64)
    }
}

impl<'a> Iterator for Jobs<'a> {
    type Item = Vec<Tile<'a>>;

    fn next(&mut self) -> Option<Self::Item> {
        let (mut job, mut bytes) = (Vec::new(), 0);
        loop {
            // A round stays in one job if it can, since its tiles share their reads.
            let needed = match self.active.front() {
                Some(rest) if self.left_in_round > 0 => self.cost(rest),
                _ => self.start_round(),
            };
            if !job.is_empty() && bytes + needed > JOB_BYTES {
                break;
            }
            let Some(rest) = self.active.pop_front() else { break };
            bytes += self.cost(&rest);
            self.left_in_round -= 1;
            let (tile, rest) = rest.split(self.tile_bytes);
            job.push(tile);
            self.active.extend(rest);
        }
        (!job.is_empty()).then_some(job)
    }
}
