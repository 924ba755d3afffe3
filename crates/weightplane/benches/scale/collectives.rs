//! One host of a group: a process whose ranks are threads. Hosts reach each other over loopback.

use std::path::Path;
use std::sync::Barrier;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use serde::Serialize;
use weightplane::checkpoint::Coordinator;
use weightplane::{ErrorKind, Group, GroupOptions, ReduceOp, Result};
use weightplane_storage::{Location, StorageError, TEXT_LIMIT};

use crate::meter::{RANKS_PER_HOST, cpu_seconds, on_threads};

/// A thousand ranks on a few cores are slow to answer.
const SILENCE: Duration = Duration::from_secs(600);

/// What one rank cost. Descriptors and memory are its share of its host's.
#[derive(Serialize)]
pub(crate) struct Cost {
    board_bytes: u64,
    join_cpu_seconds: f64,
    descriptors: usize,
    shared_bytes: usize,
}

/// Joins a group of `world` ranks that meet in `folder`, and makes the calls of data-parallel training. The
/// group lives on until the process ends.
pub(crate) fn run_host(folder: &Path, world: usize, host: usize) -> Result<Vec<Cost>> {
    let together = Barrier::new(RANKS_PER_HOST);
    on_threads(host * RANKS_PER_HOST..(host + 1) * RANKS_PER_HOST, |rank| {
        let board = Board { rank, world, folder, bytes: AtomicU64::new(0) };
        let options =
            GroupOptions { host: Some(format!("host{host}")), silence: SILENCE, ..GroupOptions::default() };
        let group = Group::through(&board, None, options)?;
        let join_cpu_seconds = cpu_seconds();
        // The two sizes take the tree and the ring.
        for count in [1, 16 << 10] {
            let mut values = vec![1f32; count];
            group.all_reduce(&mut values, ReduceOp::Sum)?;
            assert!(values.iter().all(|&value| value == world as f32));
        }
        let mut values = vec![rank as u32; 16 << 10];
        group.broadcast(&mut values, 0)?;
        assert!(values.iter().all(|&value| value == 0));
        together.wait();
        let descriptors = Location::local("/proc/self/fd").list()?.len() / RANKS_PER_HOST;
        let shared_bytes = shared_bytes() / RANKS_PER_HOST;
        // Hosts that left one by one would have these few cores pass each goodbye along every link.
        std::mem::forget(group);
        Ok(Cost { board_bytes: board.bytes.load(Relaxed), join_cpu_seconds, descriptors, shared_bytes })
    })
}

/// The shared memory of this process's links, both ends of which map it here.
fn shared_bytes() -> usize {
    let size = |line: &str| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        Some(usize::from_str_radix(end, 16).ok()? - usize::from_str_radix(start, 16).ok()?)
    };
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
    maps.lines().filter(|line| line.contains("memfd:")).filter_map(size).sum::<usize>() / 2
}

/// A board of files, which counts bytes.
struct Board<'a> {
    rank: usize,
    world: usize,
    folder: &'a Path,
    bytes: AtomicU64,
}

impl Coordinator for Board<'_> {
    fn rank(&self) -> usize {
        self.rank
    }

    fn world(&self) -> usize {
        self.world
    }

    fn post(&self, key: &str, value: &[u8]) -> Result<()> {
        self.bytes.fetch_add(value.len() as u64, Relaxed);
        let (draft, path) =
            (self.folder.join(format!("draft{}", self.rank)), self.folder.join(file_name(key)));
        let posted = std::fs::write(&draft, value).and_then(|()| std::fs::rename(&draft, &path));
        posted.map_err(StorageError::io("post", &path))
    }

    fn fetch(&self, key: &str) -> Result<Option<Vec<u8>>> {
        let value = match Location::local(self.folder.join(file_name(key))).open() {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            found => found?.read_all(TEXT_LIMIT)?,
        };
        self.bytes.fetch_add(value.len() as u64, Relaxed);
        Ok(Some(value))
    }

    fn remove(&self, key: &str) -> Result<()> {
        Location::local(self.folder).remove(&file_name(key))
    }
}

fn file_name(key: &str) -> String {
    key.replace('/', "-")
}
