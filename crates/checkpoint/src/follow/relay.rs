//! Following over a group: its root reads the store, and broadcasts the files that the others lack.
//! They keep those in the temporary folder for the length of the poll, and follow that as a store.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use weightplane_base::{Control, ErrorKind, Result};
use weightplane_formats::json;
use weightplane_storage::{Location, is_plain_name};

use super::Follower;
use crate::log::VERSIONS;
use crate::version::MANIFEST;
use crate::{CheckpointError, Version, VersionRecord};

const ROOT: usize = 0;
const MESSAGE_BYTES: u64 = 16 << 20;

/// Ranks that can broadcast, of which rank 0 is the root.
pub trait Relay {
    /// This rank, and the number of ranks.
    fn place(&self) -> (usize, usize);

    /// Returns on every rank the `bytes` that only `root` gives.
    fn broadcast(&self, bytes: Option<&[u8]>, root: usize) -> Result<Vec<u8>>;
}

/// What every rank gives, by rank.
fn gather(relay: &dyn Relay, own: &[u8]) -> Result<Vec<Vec<u8>>> {
    let (rank, world) = relay.place();
    (0..world).map(|root| relay.broadcast((root == rank).then_some(own), root)).collect()
}

/// What the root's `read` gives, or its failure, on every rank. The outer failure is the relay's.
fn from_root(relay: &dyn Relay, read: impl FnOnce() -> Result<Vec<u8>>) -> Result<Result<Vec<u8>>> {
    let (mut own, mut failure) = (None, None);
    if relay.place().0 == ROOT {
        let bytes = own.insert(read().unwrap_or_else(|error| failure.insert(error).to_string().into_bytes()));
        bytes.push(failure.is_some().into());
    }
    let mut bytes = relay.broadcast(own.as_deref(), ROOT)?;
    Ok(match (failure, bytes.pop()) {
        (Some(error), _) => Err(error),
        (None, Some(0)) => Ok(bytes),
        _ => Err(CheckpointError::PeerFailed { rank: ROOT, message: String::from_utf8_lossy(&bytes).into() }
            .into()),
    })
}

/// Copies files within `versions` from the root's store to the other ranks' temporary folders.
struct Transfer<'a> {
    relay: &'a dyn Relay,
    store: Location,
    /// `None` on the root. After a failure this rank only listens, so that the others can go on.
    mirror: Option<io::Result<tempfile::TempDir>>,
    has_root_failed: bool,
}

impl Transfer<'_> {
    /// Every rank gives the same `names` and sizes.
    fn copy(&mut self, files: &[(String, u64)]) -> Result<()> {
        for (name, size) in files {
            let mut blob = None;
            for offset in (0..*size).step_by(MESSAGE_BYTES as usize) {
                let bytes = from_root(self.relay, || {
                    let open = || self.store.join(VERSIONS).join(name).open();
                    let mut bytes = vec![0; MESSAGE_BYTES.min(size - offset) as usize];
                    blob.insert(blob.clone().map_or_else(open, Ok)?)
                        .read_at(offset, &mut bytes)
                        .map(|()| bytes)
                })?;
                let bytes = bytes.inspect_err(|_| self.has_root_failed = true)?;
                if let Some(Ok(folder)) = &self.mirror
                    && let Err(cause) = append(&folder.path().join(VERSIONS).join(name), &bytes)
                {
                    self.mirror = Some(Err(cause));
                }
            }
        }
        Ok(())
    }

    fn open(&self, record: &VersionRecord) -> Result<Version> {
        match &self.mirror {
            None => Version::open(&self.store, record.clone()),
            Some(Ok(folder)) => Version::open(&Location::local(folder.path()), record.clone()),
            Some(Err(cause)) => {
                let what = "keep a broadcast step in the temporary folder";
                Err(CheckpointError::System { what, cause: cause.to_string() }.into())
            }
        }
    }

    /// Copies the files that the root's `list` names.
    fn send(&mut self, list: impl FnOnce(&Self) -> Result<Vec<(String, u64)>>) -> Result<()> {
        let text = from_root(self.relay, || Ok(json::pretty(&list(self)?)))??;
        let mut files: Vec<(String, u64)> = json::parse(&text, "the root's message", "list of files")?;
        files.retain(|(name, _)| name.split('/').all(is_plain_name));
        self.copy(&files)
    }
}

fn append(path: &Path, bytes: &[u8]) -> io::Result<()> {
    path.parent().map(fs::create_dir_all).transpose()?;
    File::options().create(true).append(true).open(path)?.write_all(bytes)
}

impl Follower {
    pub(super) fn poll_over(
        &self,
        relay: &dyn Relay,
        control: &Control,
        fill: &mut dyn FnMut(&Version) -> Result<()>,
    ) -> Result<()> {
        let text = from_root(relay, || Ok(json::pretty(&self.latest(control)?)))??;
        let Some(record) = json::parse::<Option<VersionRecord>>(&text, "the root's message", "version")?
        else {
            return Ok(());
        };
        let ids = gather(relay, self.id().unwrap_or_default().as_bytes())?;
        let (rank, is_behind) = (relay.place().0, |id: &Vec<u8>| id != record.id.as_bytes());
        let mut transfer =
            Transfer { relay, store: self.store.log.root.clone(), mirror: None, has_root_failed: false };
        if !ids[1..].iter().any(is_behind) {
            return if is_behind(&ids[rank]) { fill(&transfer.open(&record)?) } else { Ok(()) };
        }
        transfer.mirror = (rank != ROOT).then(tempfile::tempdir);

        // Retention soon removes a manifest, while later steps keep most files alive. So it goes first.
        let mut opened = None;
        transfer.send(|transfer| {
            opened = Some(transfer.open(&record)?);
            let manifest = format!("{}/{MANIFEST}", record.folder);
            let size = transfer.store.join(VERSIONS).join(&manifest).open()?.size();
            Ok(vec![(manifest, size)])
        })?;
        // Then what is new since the root's own step, which is all that ranks in step with it need.
        let earlier = self.held().version.clone();
        let files = |new: bool| {
            let is_new =
                |name: &String| earlier.as_ref().is_none_or(|it| !it.manifest.files.contains_key(name));
            let wanted =
                opened.iter().flat_map(|it| &it.manifest.files).filter(|(name, _)| is_new(name) == new);
            Ok(wanted.map(|(name, file)| (name.clone(), file.stored_bytes())).collect())
        };
        let mut fill =
            |transfer: &Transfer<'_>| fill(&opened.clone().map_or_else(|| transfer.open(&record), Ok)?);
        transfer.send(|_| files(true))?;
        let outcome = if is_behind(&ids[rank]) { fill(&transfer) } else { Ok(()) };
        let lacks_files = rank != ROOT && self.held().outcome == Some(Err(ErrorKind::NotFound));
        let is_lacked = gather(relay, &[lacks_files.into()])?.contains(&vec![1]);
        let sent = if is_lacked { transfer.send(|_| files(false)) } else { Ok(()) };
        // A rank that needs no more files is not failed by the root's failure to read them.
        if lacks_files || !transfer.has_root_failed {
            sent?;
        }
        if lacks_files { fill(&transfer) } else { outcome }
    }
}
