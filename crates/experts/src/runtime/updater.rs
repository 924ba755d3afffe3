//! The hand-over of layers between the forward pass and the thread that updates them. Whoever has a
//! [`Layer`] may touch its slots, and it is sent whole, so no lock can be forgotten.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use weightplane_base::{Control, Result};

use super::error::BalancerError;
use super::gpu::Mirror;
use super::steering::Request;
use super::weights::Weights;
use crate::Table;

const STOP_CHECK: Duration = Duration::from_millis(50);

pub(super) struct Layer {
    /// For slots on a GPU. It is dropped first, so that the weights outlive the copies from them.
    pub(super) mirror: Option<Mirror>,
    /// The expert in each slot of every rank.
    pub(super) row: Vec<i32>,
    pub(super) table: Table,
    pub(super) weights: Weights,
    /// The experts that have arrived on any rank, and the bytes that updates have written on this one.
    pub(super) copied: (u64, u64),
}

/// Who has a layer.
pub(super) enum Owner {
    Pass(Box<Layer>),
    Updater(Receiver<(Box<Layer>, Result<()>)>),
    /// An update failed, for this reason.
    Nobody(String),
}

impl Owner {
    /// The layer, once its update is over.
    pub(super) fn wait(&mut self, layer: usize, timeout: Duration, control: &Control) -> Result<&mut Layer> {
        let started = Instant::now();
        loop {
            match self {
                Self::Pass(state) => return Ok(state),
                Self::Nobody(cause) => {
                    return Err(BalancerError::UpdateFailed { layer, cause: cause.clone() }.into());
                }
                Self::Updater(_) => {}
            }
            if !self.poll(STOP_CHECK.min(timeout)) {
                control.check()?;
                if started.elapsed() >= timeout {
                    return Err(BalancerError::TimedOut { layer, seconds: timeout.as_secs_f64() }.into());
                }
            }
        }
    }

    /// Whether no update is running after at most `patience`.
    pub(super) fn poll(&mut self, patience: Duration) -> bool {
        let Self::Updater(reply) = self else { return true };
        *self = match reply.recv_timeout(patience) {
            Ok((state, Ok(()))) => Self::Pass(state),
            Ok((_, Err(cause))) => Self::Nobody(cause.to_string()),
            Err(RecvTimeoutError::Disconnected) => Self::Nobody("the updating thread has died".into()),
            Err(RecvTimeoutError::Timeout) => return false,
        };
        true
    }
}

type Job = Box<dyn FnOnce() + Send>;

pub(super) struct Updater {
    running: Option<(Sender<Job>, JoinHandle<()>)>,
    rank: usize,
    copy_threads: usize,
    /// A forked child has a copy of this, but not the thread.
    process: u32,
}

impl Updater {
    pub(super) fn start(rank: usize, copy_threads: usize) -> Result<Self> {
        let (jobs, queue) = mpsc::channel::<Job>();
        let thread = (thread::Builder::new().name("expert-updater".into()))
            .spawn(move || queue.into_iter().for_each(|job| job()))
            .map_err(|cause| BalancerError::NoThread { cause })?;
        Ok(Self { running: Some((jobs, thread)), rank, copy_threads, process: std::process::id() })
    }

    /// Takes a layer that the pass has, to replan it and rewrite this rank's slots.
    pub(super) fn update(&self, owner: &mut Owner, request: Request) {
        let Some((jobs, _)) = self.running.as_ref().filter(|_| matches!(owner, Owner::Pass(_))) else {
            return;
        };
        let (reply, replied) = mpsc::channel();
        let Owner::Pass(mut layer) = std::mem::replace(owner, Owner::Updater(replied)) else { return };
        let (rank, threads) = (self.rank, self.copy_threads);
        // If either end has gone, the one that waits learns it from its own channel.
        let _ = jobs.send(Box::new(move || {
            let result = layer.update(request, rank, threads);
            let _ = reply.send((layer, result));
        }));
    }
}

impl Drop for Updater {
    /// Finishes the queued updates, so that no slot is left half written.
    fn drop(&mut self) {
        let Some((jobs, thread)) = self.running.take() else { return };
        if self.process == std::process::id() {
            drop(jobs);
            let _ = thread.join();
        } else {
            std::mem::forget((jobs, thread));
        }
    }
}

impl Layer {
    fn update(&mut self, request: Request, rank: usize, threads: usize) -> Result<()> {
        let (plan, slots) = (request.plan(&self.row)?, self.weights.slots());
        if plan.moves.is_empty() {
            return Ok(());
        }
        plan.moves.iter().for_each(|each| self.row[each.slot] = each.expert as i32);
        self.table = Table::of(&self.row, self.table.counts().len());
        let own = plan.moves.iter().filter(|each| each.gpu == rank);
        self.copied.1 += self.write(own.map(|each| each.slot % slots), rank, threads)?;
        self.copied.0 += plan.moves.len() as u64;
        Ok(())
    }

    /// Writes all of this rank's slots, and waits for that.
    pub(super) fn fill(&mut self, rank: usize, threads: usize) -> Result<()> {
        let written = self.write(0..self.weights.slots(), rank, threads);
        written.and(self.settle())
    }

    /// Waits for copies that are queued on a GPU.
    pub(super) fn settle(&self) -> Result<()> {
        self.mirror.as_ref().map_or(Ok(()), Mirror::settle)
    }

    /// Makes some of this rank's `slots` hold what the row says, and returns the bytes copied.
    fn write(&mut self, slots: impl Iterator<Item = usize>, rank: usize, threads: usize) -> Result<u64> {
        let own = &self.row[rank * self.weights.slots()..];
        let stream = self.mirror.as_ref().map(Mirror::writer).transpose()?;
        let bytes = self.weights.fill(slots.map(|slot| (slot, own[slot])), threads, stream)?;
        self.mirror.as_mut().map_or(Ok(()), |mirror| mirror.publish(&self.table))?;
        Ok(bytes)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::Ordering;

    use weightplane_base::ErrorKind;

    use super::*;

    #[test]
    fn every_wait_has_a_way_out() {
        let ((reply, replied), control) = (mpsc::channel(), Control::default());
        let mut owner = Owner::Updater(replied);
        let mut failure = |timeout| owner.wait(3, timeout, &control).err().unwrap();
        assert_eq!(
            failure(Duration::from_millis(1)).to_string(),
            "layer 3 was still being updated after 0.001 s"
        );
        control.stop.store(true, Ordering::Relaxed);
        assert_eq!(failure(Duration::MAX).kind(), ErrorKind::Interrupted);
        drop(reply);
        assert_eq!(failure(Duration::MAX).kind(), ErrorKind::PartialWrite);
    }
}
