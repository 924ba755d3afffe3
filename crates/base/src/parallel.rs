//! Scoped worker threads. Unlike a standing pool they start jobs strictly in order, which
//! append-only sinks rely on, and they survive the `fork` of a Python data loader.

use std::sync::{Mutex, OnceLock, PoisonError};
use std::thread;

use crate::{Control, Result};

/// The cores that this process may use.
pub fn cores() -> usize {
    static CORES: OnceLock<usize> = OnceLock::new();
    *CORES.get_or_init(|| thread::available_parallelism().map_or(1, usize::from))
}

/// Runs `work` on every job, on up to `threads` threads that each keep one `State`. Jobs start in
/// order, and none starts after one has failed. Of several errors, the earliest job's is returned.
pub fn for_each_parallel<Job: Send, State: Default>(
    jobs: impl Iterator<Item = Job> + Send,
    threads: usize,
    control: &Control,
    work: impl Fn(&mut State, Job) -> Result<()> + Sync,
) -> Result<()> {
    let threads = threads.min(jobs.size_hint().1.unwrap_or(usize::MAX));
    let queue = Mutex::new(Some(jobs.enumerate()));
    let lock = || queue.lock().unwrap_or_else(PoisonError::into_inner);
    let next = || lock().as_mut()?.next();
    let worker = || {
        let mut state = State::default();
        while let Some((index, job)) = next() {
            if let Err(error) = control.check().and_then(|()| work(&mut state, job)) {
                *lock() = None;
                return Some((index, error));
            }
        }
        None
    };
    thread::scope(|scope| {
        // If the system refuses a thread, the others do its share.
        let others: Vec<_> =
            (1..threads).map_while(|_| thread::Builder::new().spawn_scoped(scope, worker).ok()).collect();
        let own = worker();
        let others = others
            .into_iter()
            .filter_map(|other| other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        others.chain(own).min_by_key(|(index, _)| *index).map_or(Ok(()), |(_, error)| Err(error))
    })
}

/// Maps `items` through `work` as [`for_each_parallel`] does, keeping their order.
pub fn map_parallel<T: Sync, U: Send>(
    items: &[T],
    threads: usize,
    control: &Control,
    work: impl Fn(&T) -> Result<U> + Sync,
) -> Result<Vec<U>> {
    let mut results: Vec<Option<U>> = items.iter().map(|_| None).collect();
    for_each_parallel(items.iter().zip(&mut results), threads, control, |(), (item, result)| {
        *result = Some(work(item)?);
        Ok(())
    })?;
    Ok(results.into_iter().flatten().collect())
}
