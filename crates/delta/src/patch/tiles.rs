//! Cuts cells into tiles, groups tiles into jobs, and reads them from a source.

use std::ops::Range;

use weightplane_base::{Control, Result, cores, for_each_parallel};
use weightplane_plan::{Read, Scratch, Source, take};
use weightplane_storage::{Access, Blob};
use weightplane_tensor::Piece;

/// The size of all but the last tile of a cell. A base and a result fit in the L2 cache together.
pub const TILE_BYTES: u64 = 256 << 10;
/// One thread's unit of work.
pub(super) const JOB_BYTES: u64 = 4 << 20;
pub(super) const IN_MEMORY: Access = Access { window: JOB_BYTES, gap: 0, block: 1, depth: 1 };

/// The tiles of a cell of `bytes`.
pub(super) fn ranges(bytes: u64) -> impl Iterator<Item = Range<u64>> {
    (0..bytes).step_by(TILE_BYTES as usize).map(move |start| start..bytes.min(start + TILE_BYTES))
}

/// Runs of `items` that each cost about [`JOB_BYTES`].
pub(super) fn jobs<T>(items: &[T], cost: impl Fn(&T) -> u64) -> Vec<&[T]> {
    let mut spent = 0;
    let is_last = |item: &T| {
        spent = if spent < JOB_BYTES { spent } else { 0 } + cost(item);
        spent >= JOB_BYTES
    };
    let ends: Vec<_> = items.iter().map(is_last).collect();
    let (mut rest, runs) = (items, ends.split_inclusive(|&is_last| is_last));
    runs.filter_map(|run| rest.split_off(..run.len())).collect()
}

/// The results of `work` in the order of `jobs`. Each thread keeps one `State`.
pub(super) fn map_jobs<Job: Sync, State: Default, T: Send>(
    jobs: &[Job],
    threads: usize,
    control: &Control,
    work: impl Fn(&mut State, &Job) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let mut results: Vec<_> = jobs.iter().map(|_| None).collect();
    for_each_parallel(jobs.iter().zip(&mut results), threads, control, |state, (job, result)| {
        work(state, job).map(|done| *result = Some(done))
    })?;
    Ok(results.into_iter().flatten().collect())
}

/// The threads for work that computes, and waits for `blobs`.
pub(super) fn threads<'a>(blobs: impl Iterator<Item = &'a dyn Blob>, control: &Control) -> usize {
    control.threads_or(blobs.map(|blob| blob.access().depth).fold(cores(), usize::max).min(12))
}

/// Some bytes of a packed piece of a source's tensor.
pub(super) type Place<'a> = (usize, &'a Piece, Range<u64>);

/// One thread's buffers for reading tiles.
#[derive(Default)]
pub(super) struct TileReader {
    buffer: Vec<u8>,
    scratch: Scratch,
}

impl TileReader {
    /// The bytes of `places`. Those that lie in memory already are not copied.
    pub(super) fn read<'a>(
        &'a mut self,
        source: &'a dyn Source,
        places: &[Place<'_>],
    ) -> Result<Vec<&'a [u8]>> {
        let len = |(.., range): &Place<'_>| (range.end - range.start) as usize;
        let lent = |(tensor, piece, range): &Place<'_>| {
            Some(
                &source.in_memory(*tensor).filter(|_| piece.is_whole())?
                    [range.start as usize..range.end as usize],
            )
        };
        let copied = || places.iter().filter(|place| lent(place).is_none());
        self.buffer.resize(self.buffer.len().max(copied().map(len).sum()), 0);
        let mut free = &mut self.buffer[..];
        let mut reads: Vec<_> = copied()
            .map(|place| Read {
                tensor: place.0,
                piece: place.1,
                offset: place.2.start,
                out: take(&mut free, len(place)),
            })
            .collect();
        source.fill(&mut reads, &mut self.scratch)?;
        let mut filled = &self.buffer[..];
        Ok(places.iter().filter_map(|place| lent(place).or_else(|| filled.split_off(..len(place)))).collect())
    }
}
