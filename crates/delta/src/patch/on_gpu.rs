//! Makes and applies the tiles of tensors on a GPU, so that only their hashes and changes cross the link.
//! The kernels leave some tiles to the host: tiny ones, those of 8-byte elements, and those that changed much.

use weightplane_base::Result;
use weightplane_cuda::Stream;
use weightplane_cuda::tiles::{Batch, CLASSES, Change, Site};
use weightplane_plan::{Source, copies_for};
use weightplane_tensor::{Piece, StridedCopy};

use super::codec::{Coder, describe, top_of};
use super::format::Record;
use super::targets::{Target, Work};
use super::tiles::Place;

/// A job on a GPU is this many times larger than one on the host, to keep its multiprocessors busy.
pub(super) const JOB_FACTOR: u64 = 4;

/// A tile's record and payload.
type Coded = (Record, Vec<u8>);
/// A tile, and its payload in each patch.
type Fetched<'a> = (&'a Work, &'a [&'a [u8]]);

/// One thread's buffers.
#[derive(Default)]
pub(super) struct GpuWorker {
    batch: Batch,
    changes: Vec<Change>,
    coder: Coder,
}

/// The stream of a tile whose base and result, with these positions in their sources, are on one GPU.
pub(super) fn shared_stream(sources: [&dyn Source; 2], tensors: [usize; 2]) -> Option<Stream> {
    let [old, new] = [sources[0].on_gpu(tensors[0])?.device(), sources[1].on_gpu(tensors[1])?.device()];
    Stream::of(old).ok().flatten().filter(|_| old == new)
}

impl GpuWorker {
    /// Codes those of `places` in the new source that the GPU can.
    /// `bases` has the position of each tensor in the old source.
    pub(super) fn encode(
        &mut self,
        sources: [&dyn Source; 2],
        bases: &[Option<usize>],
        places: &[Place<'_>],
    ) -> Result<Vec<Option<Coded>>> {
        let (infos, mut coded) = (&sources[1].catalog().tensors, vec![None; places.len()]);
        let mut taken = Vec::new();
        for (index, (tensor, piece, range)) in places.iter().enumerate() {
            let Some(pair) = bases[*tensor].map(|base| [base, *tensor]) else { continue };
            let Some(stream) = shared_stream(sources, pair) else { continue };
            let Some(tile) = describe(infos[*tensor].dtype, (range.end - range.start) as usize) else {
                continue;
            };
            let mut sides = Vec::new();
            for memory in sources.iter().zip(pair).filter_map(|(source, tensor)| source.on_gpu(tensor)) {
                let (mut copies, held) = (Vec::<StridedCopy>::new(), (&Piece::WHOLE, memory.strides()));
                copies_for(&infos[*tensor], (piece, range.clone()), held, |copy| copies.push(copy))?;
                sides.push((memory.buffer(), copies));
            }
            taken.push((stream, index, tile, sides));
        }
        for group in taken.chunk_by(|a, b| a.0.device() == b.0.device()) {
            let [olds, news] = [0, 1].map(|side| {
                let sites = group.iter().map(|(_, _, tile, sides)| (*tile, &sides[side]));
                Vec::from_iter(sites.map(|(tile, (buffer, copies))| Site { buffer, copies, tile }))
            });
            let tiles = self.batch.compare(group[0].0, [&olds, &news], &mut self.changes)?;
            for (&(_, index, ..), tile) in group.iter().zip(tiles) {
                let Some(changes) = tile.changes(&self.changes) else { continue };
                let ([base, result], mut payload) = (tile.hashes.map(u64::to_le_bytes), Vec::new());
                if changes.iter().any(|class| !class.is_empty()) {
                    self.coder.encode_listed(infos[places[index].0].dtype, tile, changes, &mut payload);
                }
                let change = (!payload.is_empty()).then_some((result, payload.len() as u32));
                coded[index] = Some((Record { base: Some(base), change }, payload));
            }
        }
        Ok(coded)
    }

    /// Takes copies of `works` through their patches and checks them. If it `writes`, the results then replace
    /// the tiles. Returns the works that it has left to the host.
    ///
    /// # Safety
    /// If it writes, nothing else may use those tiles.
    pub(super) unsafe fn advance<'a>(
        &mut self,
        targets: &[Target<'_>],
        works: Vec<Fetched<'a>>,
        writes: bool,
    ) -> Result<Vec<Fetched<'a>>> {
        let (mut taken, mut left) = (Vec::new(), Vec::new());
        for (work, payloads) in works {
            let tensor = &*targets[work.target].tensor;
            // This also bounds the list of changes, in which each takes far more than it does coded.
            let is_sparse = |payload: &&[u8]| {
                payload.is_empty() || (top_of(payload).is_some() && payload.len() <= work.len / 16)
            };
            let tile = describe(tensor.dtype(), work.len).filter(|_| payloads.iter().all(is_sparse));
            match Stream::of(tensor.device())?.zip(tile) {
                Some((stream, tile)) => taken.push((stream, work, payloads, (tensor.buffer(), tile))),
                None => left.push((work, payloads)),
            }
        }
        for group in taken.chunk_by(|a, b| a.0.device() == b.0.device()) {
            let stream = group[0].0;
            let sites =
                group.iter().map(|&(_, work, _, (buffer, tile))| Site { buffer, copies: &work.copies, tile });
            let sites: Vec<_> = sites.collect();
            self.batch.copy(stream, &sites)?;
            self.follow_links(stream, &Vec::from_iter(group.iter().map(|each| (each.1, each.2))))?;
            if writes {
                // SAFETY: the caller vouches for the tiles.
                unsafe { self.batch.write_back(stream, &sites) }?;
            }
        }
        Ok(left)
    }

    /// Each round hashes the copies, which checks the last link's result and the next one's base.
    fn follow_links(&mut self, stream: Stream, works: &[Fetched<'_>]) -> Result<()> {
        for round in 0..=works.iter().map(|(work, _)| work.tiles.len()).max().unwrap_or(0) {
            let top =
                |(_, payloads): &(_, &[&[u8]])| payloads.get(round).and_then(|it| top_of(it)).unwrap_or(0);
            let (tiles, mut counts) = (self.batch.survey(stream, works.iter().map(top))?, Vec::new());
            self.changes.clear();
            for ((work, payloads), tile) in works.iter().zip(tiles) {
                if let Some((patch, index)) = round.checked_sub(1).and_then(|last| work.tiles.get(last))
                    && patch.tiles[*index].result != tile.hashes[0]
                {
                    return Err(patch.damaged_tile(*index));
                }
                let mut changed = [0; CLASSES];
                if let Some(((patch, index), payload)) = work.tiles.get(round).zip(payloads.get(round)) {
                    patch.check_base(*index, tile.hashes[0])?;
                    if !payload.is_empty() {
                        let decoded = self.coder.decode_listed(payload, &tile, &mut self.changes);
                        changed = decoded.ok_or_else(|| patch.damaged_tile(*index))?;
                    }
                }
                counts.push(changed);
            }
            if !self.changes.is_empty() {
                self.batch.change(stream, &counts, &self.changes)?;
            }
        }
        Ok(())
    }
}
