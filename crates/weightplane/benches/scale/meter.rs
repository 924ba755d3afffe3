//! A board and a disk that count what one rank asks of them.

use std::collections::HashMap;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use weightplane::Result;
use weightplane::checkpoint::Coordinator;
use weightplane_storage::{Access, Backend, Blob, Entry, EntryKind, Location, Stage};

pub(crate) const RANKS_PER_HOST: usize = 8;

#[derive(Default)]
pub(crate) struct Meter {
    /// Bytes to and from the board.
    pub(crate) board: AtomicU64,
    pub(crate) largest_value: AtomicU64,
    /// Bytes read from manifests.
    pub(crate) manifest: AtomicU64,
    /// Files opened or listed.
    pub(crate) files: AtomicU64,
}

/// The time that this thread has run, in seconds.
pub(crate) fn cpu_seconds() -> f64 {
    let text = std::fs::read_to_string("/proc/thread-self/schedstat").unwrap_or_default();
    text.split(' ').next().and_then(|nanos| nanos.parse::<f64>().ok()).map_or(f64::NAN, |nanos| nanos / 1e9)
}

/// Runs `work` for each of `ranks` on a thread of its own.
pub(crate) fn on_threads<T: Send>(
    ranks: std::ops::Range<usize>,
    work: impl Fn(usize) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    std::thread::scope(|scope| {
        let work = &work;
        let threads: Vec<_> = ranks.map(|rank| scope.spawn(move || work(rank))).collect();
        threads
            .into_iter()
            .map(|it| it.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    })
}

pub(crate) struct Board {
    pub(crate) rank: usize,
    pub(crate) world: usize,
    pub(crate) posts: Arc<Mutex<HashMap<String, Vec<u8>>>>,
    pub(crate) meter: Arc<Meter>,
}

impl Board {
    fn posts(&self) -> MutexGuard<'_, HashMap<String, Vec<u8>>> {
        self.posts.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Coordinator for Board {
    fn rank(&self) -> usize {
        self.rank
    }

    fn world(&self) -> usize {
        self.world
    }

    fn post(&self, key: &str, value: &[u8]) -> Result<()> {
        self.meter.board.fetch_add(value.len() as u64, Relaxed);
        self.meter.largest_value.fetch_max(value.len() as u64, Relaxed);
        self.posts().insert(key.into(), value.into());
        Ok(())
    }

    fn fetch(&self, key: &str) -> Result<Option<Vec<u8>>> {
        let value = self.posts().get(key).cloned();
        Ok(value.inspect(|value| _ = self.meter.board.fetch_add(value.len() as u64, Relaxed)))
    }

    fn remove(&self, key: &str) -> Result<()> {
        self.posts().remove(key);
        Ok(())
    }
}

/// The local disk.
pub(crate) struct Disk(pub(crate) Arc<Meter>);

impl Backend for Disk {
    fn show(&self, path: &Path) -> String {
        path.display().to_string()
    }

    fn kind(&self, path: &Path) -> Result<Option<EntryKind>> {
        Location::local(path).kind()
    }

    fn list(&self, path: &Path) -> Result<Vec<Entry>> {
        Location::local(path)
            .list()
            .inspect(|entries| _ = self.0.files.fetch_add(entries.len() as u64, Relaxed))
    }

    fn open(&self, path: &Path) -> Result<Arc<dyn Blob>> {
        self.0.files.fetch_add(1, Relaxed);
        let blob = Location::local(path).open()?;
        Ok(if path.ends_with("manifest.json") { Arc::new(Manifest(blob, self.0.clone())) } else { blob })
    }

    fn stage(&self, path: &Path, _: EntryKind, _: bool) -> Result<Box<dyn Stage>> {
        Location::local(path).stage_new_file()
    }

    fn remove(&self, root: &Path, inside: &str) -> Result<()> {
        Location::local(root).remove(inside)
    }
}

struct Manifest(Arc<dyn Blob>, Arc<Meter>);

impl Blob for Manifest {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn size(&self) -> u64 {
        self.0.size()
    }

    fn access(&self) -> Access {
        self.0.access()
    }

    fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        self.1.manifest.fetch_add(out.len() as u64, Relaxed);
        self.0.read_at(offset, out)
    }
}
