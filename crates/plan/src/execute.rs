//! The one executor.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use weightplane_base::{Control, Result, cores, for_each_parallel};
use weightplane_cuda::HostMemory;
use weightplane_tensor::Device;

use crate::tiles::{Jobs, Tile};
use crate::{Content, Plan, Read, Scratch, Sink, Source, Stream, Target};

/// Runs `plan`, sending each stream to the target at the same position. `label` names the work in
/// progress reports. Memory use depends on the number of threads, not on the size of the plan.
///
/// # Panics
/// If the targets do not match the streams in number, or a memory target in length.
pub fn execute<'a>(
    source: &dyn Source,
    plan: &'a Plan,
    targets: Vec<Target<'a>>,
    label: &str,
    control: &Control,
) -> Result<()> {
    assert_eq!(targets.len(), plan.streams.len());
    let threads = control.threads_or(preferred_threads(source, plan, &targets));
    let run = Run {
        source,
        plan,
        device: targets.iter().find_map(gpu_of).unwrap_or_default(),
        control,
        written: Mutex::new(vec![0; plan.streams.len()]),
        advanced: Condvar::new(),
        failed: AtomicBool::new(false),
    };
    let phase = control.phase(label, plan.size());
    for_each_parallel(Jobs::new(plan, targets), threads, control, |worker: &mut Worker, mut job| {
        run.job(worker, &mut job).inspect_err(|_| run.failed.store(true, Relaxed))?;
        phase.advance(job.iter().map(|tile| tile.len).sum());
        Ok(())
    })?;
    // A job that gave up its turn because of a stop has not reported that.
    control.check()?;
    source.blobs().try_for_each(|blob| blob.check_unchanged())
}

fn gpu_of(target: &Target<'_>) -> Option<Device> {
    let Target::Sink(sink) = target else { return None };
    Some(sink.device()).filter(|&device| device != Device::Cpu)
}

fn preferred_threads(source: &dyn Source, plan: &Plan, targets: &[Target<'_>]) -> usize {
    let to_memory =
        targets.iter().all(|target| matches!(target, Target::Memory(_)) || gpu_of(target).is_some());
    // A thread that writes a file mostly waits for the disk, and holds a job's buffer meanwhile.
    let for_targets = if to_memory { cores().min(16) } else { (2 * cores()).clamp(4, 8) };
    let threads = source.blobs().map(|blob| blob.access().depth).fold(for_targets, usize::max);
    threads.min((plan.size() >> 20) as usize + 1)
}

/// One thread's buffers.
#[derive(Default)]
struct Worker {
    staging: Option<HostMemory>,
    scratch: Scratch,
}

struct Run<'a> {
    source: &'a dyn Source,
    plan: &'a Plan,
    /// What tiles are staged for. While some threads' tiles are on their way to a GPU, the others read.
    device: Device,
    control: &'a Control,
    /// The bytes that each stream's sink has taken.
    written: Mutex<Vec<u64>>,
    advanced: Condvar,
    failed: AtomicBool,
}

impl Run<'_> {
    fn job(&self, worker: &mut Worker, job: &mut [Tile<'_>]) -> Result<()> {
        let needed: usize = job.iter().map(Tile::staged_len).sum();
        if worker.staging.as_ref().map_or(0, |pages| pages.len()) < needed {
            worker.staging = Some(HostMemory::staging(needed.next_power_of_two() as u64, self.device)?);
        }
        let staging = worker.staging.as_deref_mut().unwrap_or_default();

        let mut reads = Vec::new();
        let mut free = &mut *staging;
        for tile in job.iter_mut() {
            let staged = take(&mut free, tile.staged_len());
            let out = match &mut tile.target {
                Target::Memory(memory) => &mut **memory,
                Target::Sink(_) => &mut staged[..tile.len as usize],
            };
            lay_out(&self.plan.streams[tile.stream], tile.offset, out, &mut reads);
        }
        self.source.fill(&mut reads, &mut worker.scratch)?;
        drop(reads);

        let mut filled = staging;
        for tile in job.iter() {
            if let Target::Sink(sink) = tile.target {
                let bytes = &mut take(&mut filled, tile.staged_len())[..tile.len as usize];
                if !sink.appends_only() || self.wait_for_turn(tile) {
                    self.write(sink, tile, bytes)?;
                }
            }
        }
        Ok(())
    }

    /// Waits until all earlier tiles of the stream are written. They belong to jobs that have
    /// started, so they will be, unless the run is ending: then this returns false.
    fn wait_for_turn(&self, tile: &Tile<'_>) -> bool {
        let mut written = self.written.lock().unwrap_or_else(PoisonError::into_inner);
        while written[tile.stream] != tile.offset {
            if self.failed.load(Relaxed) || self.control.check().is_err() {
                return false;
            }
            written = self
                .advanced
                .wait_timeout(written, Duration::from_millis(20))
                .unwrap_or_else(PoisonError::into_inner)
                .0;
        }
        true
    }

    fn write(&self, sink: &dyn Sink, tile: &Tile<'_>, bytes: &mut [u8]) -> Result<()> {
        sink.write(tile.offset, bytes)?;
        let mut written = self.written.lock().unwrap_or_else(PoisonError::into_inner);
        written[tile.stream] += tile.len;
        let complete = written[tile.stream] == self.plan.streams[tile.stream].size();
        drop(written);
        if sink.appends_only() {
            self.advanced.notify_all();
        }
        if complete { sink.finish() } else { Ok(()) }
    }
}

/// Writes a tile's fixed bytes and padding, and queues a read for each piece in it.
fn lay_out<'a>(stream: &'a Stream, mut offset: u64, mut out: &'a mut [u8], reads: &mut Vec<Read<'a>>) {
    let end = offset + out.len() as u64;
    let first = stream.spans().partition_point(|span| span.end() <= offset);
    for span in stream.spans()[first..].iter().take_while(|span| span.offset < end) {
        let start = span.offset.max(offset);
        take(&mut out, (start - offset) as usize).fill(0);
        offset = span.end().min(end);
        let part = take(&mut out, (offset - start) as usize);
        let skip = start - span.offset;
        match &span.content {
            Content::Bytes(bytes) => part.copy_from_slice(&bytes[skip as usize..][..part.len()]),
            Content::Piece(_) if part.is_empty() => {}
            Content::Piece(wanted) => {
                reads.push(Read { tensor: wanted.tensor, piece: &wanted.piece, offset: skip, out: part });
            }
        }
    }
    out.fill(0);
}

/// Splits the first `len` bytes off `buffer`.
pub fn take<'a>(buffer: &mut &'a mut [u8], len: usize) -> &'a mut [u8] {
    let (head, rest) = std::mem::take(buffer).split_at_mut(len);
    *buffer = rest;
    head
}
