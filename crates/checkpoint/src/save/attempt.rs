//! The folder that one save or compaction writes in. Its name is unique, so nothing left by an
//! earlier attempt at the same step is ever mixed in.

use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};
use weightplane_base::{ErrorKind, Result};
use weightplane_formats::json;
use weightplane_storage::Location;

use crate::CheckpointError;
use crate::data::host_name;
use crate::log::{Commit, VERSIONS};

/// After this many seconds, a save from another host is taken to have crashed.
const ABANDONED_AFTER: u64 = 24 * 3600;
/// How long a writer may take from making its folder to marking it.
const MARKING: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub(crate) struct Attempt {
    pub(crate) folder: String,
    pub(crate) epoch: u64,
    /// The commit whose files it builds on, or 0.
    pub(crate) parent: u64,
}

/// What a rank leaves in the folder while it writes there.
#[derive(Serialize, Deserialize)]
struct Marker {
    host: String,
    process: i32,
    time: u64,
}

pub(crate) fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_secs())
}

pub(crate) fn unique_id() -> Result<String> {
    let number = getrandom::u64()
        .map_err(|cause| CheckpointError::System { what: "draw a random id", cause: cause.to_string() })?;
    Ok(format!("{number:016x}"))
}

impl Attempt {
    pub(crate) fn new(head: &Commit, parent: u64, step: u64) -> Result<Self> {
        Ok(Self::with_id(head, parent, step, &unique_id()?))
    }

    pub(crate) fn with_id(head: &Commit, parent: u64, step: u64, id: &str) -> Self {
        Self { folder: format!("step{step}-{}-{parent}-{id}", head.epoch), epoch: head.epoch, parent }
    }

    /// `None` for a folder that is not ours.
    pub(crate) fn parse(folder: &str) -> Option<Self> {
        match folder.strip_prefix("step")?.split('-').collect::<Vec<_>>()[..] {
            [_, epoch, parent, id] if id.len() == 16 => {
                Some(Self { folder: folder.into(), epoch: epoch.parse().ok()?, parent: parent.parse().ok()? })
            }
            _ => None,
        }
    }

    pub(crate) fn path(&self) -> String {
        format!("{VERSIONS}/{}", self.folder)
    }

    fn marker(&self, rank: usize) -> String {
        format!("{}/writer-{rank}", self.path())
    }

    /// Shows that `rank` is writing here.
    pub(crate) fn mark(&self, root: &Location, rank: usize) -> Result<()> {
        let marker = Marker { host: host_name(), process: std::process::id() as i32, time: now() };
        root.join(&self.marker(rank)).put_new(&json::pretty(&marker))
    }

    /// The lowest rank whose mark can be seen from here: those with the same one share a disk.
    pub(crate) fn first_rank(&self, root: &Location) -> Result<Option<usize>> {
        // On shared storage this spares every rank a list of all the others.
        if root.join(&self.marker(0)).kind()?.is_some() {
            return Ok(Some(0));
        }
        let entries = root.join(&self.path()).list()?;
        Ok(entries.iter().filter_map(|entry| entry.name.strip_prefix("writer-")?.parse().ok()).min())
    }

    /// On a file system the folder is made a moment before the first mark appears in it.
    fn wait_for_first_file(&self, root: &Location) -> Result<()> {
        let (folder, began) = (root.join(&self.path()), Instant::now());
        while folder.list()?.iter().all(|entry| entry.name.starts_with('.')) && began.elapsed() < MARKING {
            std::thread::sleep(MARKING / 100);
        }
        Ok(())
    }

    /// Whether its writer seems to be gone.
    pub(crate) fn has_ended(&self, root: &Location) -> bool {
        let read = || {
            self.wait_for_first_file(root)?;
            let Some(rank) = self.first_rank(root)? else { return Ok(None) };
            json::parse::<Marker>(&root.join(&self.marker(rank)).open()?.read_all(1 << 16)?, "", "marker")
                .map(Some)
        };
        match read() {
            Ok(Some(Marker { host, process, .. })) if host == host_name() => {
                rustix::process::Pid::from_raw(process.max(0))
                    .is_none_or(|pid| rustix::process::test_kill_process(pid) == Err(rustix::io::Errno::SRCH))
            }
            Ok(Some(marker)) => now().saturating_sub(marker.time) > ABANDONED_AFTER,
            Ok(None) => true,
            Err(error) => matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Corrupt),
        }
    }

    // What the next two fail to remove, `prune` does.

    pub(crate) fn unmark(&self, root: &Location, rank: usize) {
        let _ = root.remove(&self.marker(rank));
    }

    /// Only for an attempt that is certain never to be committed.
    pub(crate) fn discard(&self, root: &Location) {
        let _ = root.remove(&self.path());
    }
}
