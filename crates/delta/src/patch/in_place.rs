//! Patches tensors where they are. All tiles are checked first, and only then are any written.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use weightplane_base::{Control, Result, for_each_parallel};
use weightplane_plan::PlanError;
use weightplane_tensor::checksum;

use super::codec::{Coder, Edits};
use super::on_gpu::{GpuWorker, JOB_FACTOR};
use super::read::fetch;
use super::targets::{Target, Work, plan};
use super::{Patch, tiles};

/// What the check decodes is kept for the write, up to this or an eighth of the tensors. The rest is
/// fetched and decoded again.
const KEPT_BYTES: u64 = 32 << 20;

/// Patches that are known to fit their targets, and have not been written yet.
pub struct Checked<'a> {
    targets: Vec<Target<'a>>,
    /// The tiles that change, and their edits if those were kept.
    changes: Vec<(Work, Option<Vec<Edits>>)>,
    /// Those that change on a GPU. They are decoded again, as that takes the host little time.
    on_gpu: Vec<Work>,
    threads: usize,
}

#[derive(Default)]
struct Worker {
    coder: Coder,
    tile: Vec<u8>,
    payloads: Vec<u8>,
    gpu: GpuWorker,
}

impl<'a> Checked<'a> {
    /// Checks every tile's base, decodes it, and checks the result. Nothing is written.
    pub fn new(targets: Vec<Target<'a>>, control: &Control) -> Result<Self> {
        let works = plan(&targets)?;
        let blobs = || works.iter().flat_map(|work| &work.tiles).map(|(patch, _)| &*patch.blob);
        let (threads, total) =
            (tiles::threads(blobs(), control), works.iter().map(|work| work.len as u64).sum());
        // A request to a server is worth making only for many tiles.
        let share = if blobs().any(|blob| blob.is_remote()) { 16 } else { 1 };
        let (mut on_gpu, works): (Vec<_>, Vec<_>) =
            works.into_iter().partition(|work| targets[work.target].tensor.device().gpu().is_some());
        let jobs = tiles::jobs(&works, |work| work.payload_bytes().max(work.len as u64 / share));
        let (room, phase) =
            (AtomicI64::new(KEPT_BYTES.max(total / 8) as i64), control.phase("checking", total));
        let check = |Worker { coder, tile, payloads, .. }: &mut Worker, job: &&[Work]| {
            let mut payloads = &fetch(&tiles_of(job), payloads)?[..];
            let check_one = |work: &Work| {
                let (memory, own) =
                    (targets[work.target].tensor.bytes()?, payloads.split_off(..work.tiles.len()));
                phase.advance(work.len as u64);
                // A hash keeps up with the memory, so it is taken there, and the copy comes from the cache.
                let hash = work.run().map(|run| checksum::of_block(&memory[run]));
                let is_idle = hash.is_some() && work.payload_bytes() == 0;
                let bytes = if is_idle { &mut [] } else { work.gather(memory, tile) };
                let hash = hash.unwrap_or_else(|| checksum::of_block(bytes));
                let edits = work.advance(own.unwrap_or_default(), bytes, hash, coder)?;
                let bytes = edits.iter().flatten().map(Edits::bytes).sum::<usize>() as i64;
                Ok(edits.filter(|_| room.fetch_sub(bytes, Relaxed) >= bytes))
            };
            job.iter().map(check_one).collect::<Result<Vec<_>>>()
        };
        tiles::map_jobs(&gpu_jobs(&on_gpu), threads, control, |worker: &mut Worker, job| {
            phase.advance(job.iter().map(|work| work.len as u64).sum());
            // SAFETY: it does not write.
            unsafe { worker.advance_on_gpu(&targets, job, false) }
        })?;
        on_gpu.retain(|work| work.payload_bytes() > 0);
        let edits = tiles::map_jobs(&jobs, threads, control, check)?.into_iter().flatten();
        let changes = works.into_iter().zip(edits).filter(|(work, _)| work.payload_bytes() > 0).collect();
        Ok(Self { targets, changes, on_gpu, threads })
    }

    /// Writes the results. It cannot be stopped, and fails only if a patch's file must be read again and
    /// cannot be, or a GPU does: that has the kind [`PartialWrite`](weightplane_base::ErrorKind::PartialWrite).
    pub fn write(mut self) -> Result<()> {
        self.changes.sort_by_key(|(work, _)| (work.target, work.copies.first().map(|copy| copy.from)));
        let mut by_target = self.changes.chunk_by(|a, b| a.0.target == b.0.target).peekable();
        // Threads get memory that is theirs alone: a tile that is one run, or else all of a tensor.
        let (mut parts, mut strided) = (Vec::<Part<'_>>::new(), Vec::new());
        for (index, target) in self.targets.iter_mut().enumerate() {
            let Some(changes) = by_target.next_if(|changes| changes[0].0.target == index) else { continue };
            let runs: Option<Vec<_>> = changes.iter().map(|(work, _)| work.run()).collect();
            match runs {
                // It may be interleaved with another.
                _ if target.tensor.strides().is_some() => strided.push((changes, &mut *target.tensor)),
                None => parts.push((changes, target.tensor.bytes_mut()?, false)),
                Some(runs) => {
                    let (mut memory, mut passed) = (target.tensor.bytes_mut()?, 0);
                    for (change, run) in changes.chunks(1).zip(runs) {
                        let reached = weightplane_plan::take(&mut memory, run.end - passed);
                        parts.push((change, &mut reached[run.start - passed..], true));
                        passed = run.end;
                    }
                }
            }
        }
        let threads = self.threads.min(parts.iter().map(|part| part.1.len()).sum::<usize>() / (1 << 20) + 1);
        let mut worker = Worker::default();
        for_each_parallel(parts.into_iter(), threads, &Control::default(), Worker::write)
            .and_then(|()| {
                strided
                    .into_iter()
                    .try_for_each(|(own, tensor)| worker.write((own, tensor.bytes_mut()?, false)))
            })
            .and_then(|()| {
                for_each_parallel(
                    gpu_jobs(&self.on_gpu).into_iter(),
                    self.threads,
                    &Control::default(),
                    |worker: &mut Worker, job| {
                        // SAFETY: the targets are borrowed mutably, and `plan` has shown that their tiles are apart.
                        unsafe { worker.advance_on_gpu(&self.targets, job, true) }
                    },
                )
            })
            .map_err(|cause| PlanError::PartialWrite { cause }.into())
    }
}

fn tiles_of(works: &[Work]) -> Vec<(&Patch, usize)> {
    works.iter().flat_map(|work| &work.tiles).map(|(patch, tile)| (&**patch, *tile)).collect()
}

/// Some changes, their memory, and whether that is just the one tile and not all of the target.
type Part<'a> = (&'a [(Work, Option<Vec<Edits>>)], &'a mut [u8], bool);

fn gpu_jobs(works: &[Work]) -> Vec<&[Work]> {
    tiles::jobs(works, |work| work.payload_bytes().max(work.len as u64 / JOB_FACTOR))
}

impl Worker {
    /// Checks the tiles of `job`, and if it `writes`, patches them. What the kernels leave goes through the host.
    ///
    /// # Safety
    /// If it writes, nothing else may use those tiles.
    unsafe fn advance_on_gpu(&mut self, targets: &[Target<'_>], job: &[Work], writes: bool) -> Result<()> {
        let mut payloads = &fetch(&tiles_of(job), &mut self.payloads)?[..];
        let works = job.iter().map(|work| (work, payloads.split_off(..work.tiles.len()).unwrap_or_default()));
        // SAFETY: the caller vouches for the tiles.
        for (work, payloads) in unsafe { self.gpu.advance(targets, works.collect(), writes) }? {
            let buffer = targets[work.target].tensor.buffer();
            self.tile.resize(work.len, 0);
            work.copies.iter().try_for_each(|copy| weightplane_cuda::read(buffer, copy, &mut self.tile))?;
            let hash = checksum::of_block(&self.tile);
            work.advance(payloads, &mut self.tile, hash, &mut self.coder)?;
            for copy in work.copies.iter().filter(|_| writes) {
                // SAFETY: as above.
                unsafe { weightplane_cuda::write(&self.tile, &copy.clone().reversed(), buffer) }?;
            }
        }
        Ok(())
    }

    fn write(&mut self, (changes, memory, is_tile): Part<'_>) -> Result<()> {
        for (work, edits) in changes {
            let bytes = if is_tile { &mut *memory } else { work.gather(memory, &mut self.tile) };
            let tiles = tiles_of(std::slice::from_ref(work));
            let dtype = tiles[0].0.tensors()[tiles[0].0.tiles[tiles[0].1].tensor].dtype;
            match (edits, tiles.iter().map(|(patch, tile)| patch.lent(*tile)).collect::<Option<Vec<_>>>()) {
                (Some(edits), _) => edits.iter().for_each(|edits| edits.write(dtype, bytes)),
                // The very bytes that the check has decoded, on the same base.
                (None, Some(payloads)) => payloads.iter().for_each(|it| self.coder.redo(dtype, it, bytes)),
                (None, None) => {
                    let (payloads, hash) = (fetch(&tiles, &mut self.payloads)?, checksum::of_block(bytes));
                    work.advance(&payloads, bytes, hash, &mut self.coder)?;
                }
            }
            if !is_tile {
                work.copies.iter().for_each(|copy| copy.clone().reversed().apply(&self.tile, memory));
            }
        }
        Ok(())
    }
}
