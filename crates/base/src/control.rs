use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::{ErrorKind, Fault, Result};

/// Receives a job's progress, from any thread. Phases follow one another and never overlap.
pub trait Progress: Send + Sync {
    /// A phase of `total` bytes starts.
    fn begin(&self, label: &str, total: u64);
    /// `bytes` more of the current phase are done.
    fn advance(&self, bytes: u64);
    /// The current phase is over, finished or not.
    fn end(&self);
}

/// Each thread holds buffers and a stack, and far more of them abort the process.
const MAX_THREADS: usize = 256;

/// Watches and stops a job. Clones share one stop flag.
#[derive(Clone, Default)]
pub struct Control {
    /// Set this to make the job fail with [`ErrorKind::Interrupted`], leaving no output.
    pub stop: Arc<AtomicBool>,
    /// Where progress goes.
    pub progress: Option<Arc<dyn Progress>>,
    /// The number of worker threads, if not chosen from the cores and the storage. Over 256 counts as 256.
    pub threads: Option<NonZeroUsize>,
}

impl Control {
    /// Fails if the job has been asked to stop.
    pub fn check(&self) -> Result<()> {
        if self.stop.load(Ordering::Relaxed) { Err(Interrupted.into()) } else { Ok(()) }
    }

    /// Starts a phase, which ends when the result is dropped.
    pub fn phase(&self, label: &str, total: u64) -> Phase<'_> {
        let progress = self.progress.as_deref();
        if let Some(progress) = progress {
            progress.begin(label, total);
        }
        Phase(progress)
    }

    /// The number of threads asked for, or else `preferred`.
    pub fn threads_or(&self, preferred: usize) -> usize {
        self.threads.map_or(preferred, |threads| threads.get().min(MAX_THREADS))
    }
}

/// One phase of a job's progress.
pub struct Phase<'a>(Option<&'a dyn Progress>);

impl Phase<'_> {
    /// Reports `bytes` more as done.
    pub fn advance(&self, bytes: u64) {
        if let Some(progress) = self.0 {
            progress.advance(bytes);
        }
    }
}

impl Drop for Phase<'_> {
    fn drop(&mut self) {
        if let Some(progress) = self.0 {
            progress.end();
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("interrupted")]
struct Interrupted;

impl Fault for Interrupted {
    fn kind(&self) -> ErrorKind {
        ErrorKind::Interrupted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_are_capped() {
        assert_eq!(Control { threads: NonZeroUsize::new(100_000), ..Control::default() }.threads_or(4), 256);
    }
}
