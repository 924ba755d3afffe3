//! One repository's part of the cache that is shared with `huggingface_hub`:
//!
//! ```text
//! models--org--name/blobs/<hash>
//! models--org--name/snapshots/<commit>/<path>   a relative link to a blob
//! models--org--name/refs/<revision>             holds a commit
//! models--org--name/trees/<commit>.json         lists that commit's files
//! .locks/models--org--name/<hash>.lock          locked by whoever downloads that blob
//! ```
//!
//! Everything appears by one rename, so correctness never depends on a lock.

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use weightplane_base::{Control, Result};

use super::address::Address;
use super::tree::{FileInfo, Tree, is_commit};
use crate::local::LOCAL_DISK;
use crate::{Backend, EntryKind, StorageError, net};

const LOCK_POLL: Duration = Duration::from_millis(50);

pub(super) struct Cache {
    folder: PathBuf,
    locks: PathBuf,
    revision: String,
}

impl Cache {
    pub(super) fn new(root: &Path, address: &Address) -> Self {
        let name = format!("models--{}", address.repo.replace('/', "--"));
        let revision = address.revision.clone();
        Self { folder: root.join(&name), locks: root.join(".locks").join(name), revision }
    }

    pub(super) fn blob(&self, hash: &str) -> PathBuf {
        self.folder.join("blobs").join(hash)
    }

    pub(super) fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    fn reference(&self) -> PathBuf {
        self.folder.join("refs").join(&self.revision)
    }

    fn tree_file(&self, commit: &str) -> PathBuf {
        self.folder.join("trees").join(commit).with_extension("json")
    }

    /// What the revision was when it was last used.
    pub(super) fn commit(&self) -> Option<String> {
        if is_commit(&self.revision) {
            return Some(self.revision.clone());
        }
        Some(fs::read_to_string(self.reference()).ok()?.trim().to_owned()).filter(|commit| is_commit(commit))
    }

    /// Points the revision at `commit`, whose snapshot must exist.
    pub(super) fn save_commit(&self, commit: &str) -> Result<()> {
        if self.commit().as_deref() == Some(commit) {
            return Ok(());
        }
        write(&self.reference(), commit.as_bytes())
    }

    pub(super) fn tree(&self, commit: &str) -> Option<Tree> {
        Tree::from_json(&fs::read(self.tree_file(commit)).ok()?)
    }

    pub(super) fn save_tree(&self, commit: &str, tree: &Tree) -> Result<()> {
        // `hf cache ls` calls a repository without this folder corrupted.
        let (snapshots, file) = (self.folder.join("snapshots"), self.tree_file(commit));
        fs::create_dir_all(&snapshots).map_err(StorageError::io("create", &snapshots))?;
        let json =
            serde_json::to_vec(tree).map_err(|error| StorageError::io("write", &file)(error.into()))?;
        write(&file, &json)
    }

    /// The files that a snapshot has, which may be only some of its commit's.
    pub(super) fn tree_of_snapshot(&self, commit: &str) -> Option<Tree> {
        let (snapshot, mut files, mut folders) =
            (self.snapshot(commit), BTreeMap::new(), vec![PathBuf::new()]);
        while let Some(folder) = folders.pop() {
            for entry in fs::read_dir(snapshot.join(&folder)).ok()?.flatten() {
                let path = folder.join(entry.file_name());
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    folders.push(path);
                } else if let Ok(found) = fs::metadata(entry.path()) {
                    let blob = fs::read_link(entry.path()).unwrap_or_default();
                    let name = blob.file_name().unwrap_or_default().to_string_lossy();
                    files.insert(path.to_string_lossy().into(), FileInfo::of_blob(found.len(), &name));
                }
            }
        }
        (!files.is_empty()).then(|| Tree::new(files))
    }

    /// Makes `path` in a snapshot lead to a blob.
    pub(super) fn link(&self, commit: &str, path: &str, hash: &str) -> Result<()> {
        let link = self.snapshot(commit).join(path);
        let target = format!("{}blobs/{hash}", "../".repeat(path.split('/').count() + 1));
        fs::create_dir_all(link.with_file_name(""))
            .and_then(|()| symlink(target, &link))
            .map_err(StorageError::io("create", &link))
    }

    /// Waits for any other download of a blob, and holds off later ones until the result is dropped.
    /// It goes without the lock where there are none, and once `patience` is spent on a stuck holder.
    pub(super) fn lock(&self, hash: &str, patience: Duration, control: &Control) -> Result<Option<File>> {
        let path = self.locks.join(hash).with_extension("lock");
        let open = |()| File::options().append(true).create(true).open(path);
        let Ok(file) = fs::create_dir_all(&self.locks).and_then(open) else { return Ok(None) };
        // Others who share the cache must be able to take it. This fails if one of them made it.
        let _ = file.set_permissions(fs::Permissions::from_mode(0o664));
        let start = Instant::now();
        while matches!(file.try_lock(), Err(TryLockError::WouldBlock)) && start.elapsed() < patience {
            net::pause(control, LOCK_POLL)?;
        }
        Ok(Some(file))
    }
}

fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    let stage = LOCAL_DISK.stage(path, EntryKind::File, true)?;
    stage.put("", bytes)?;
    stage.commit()
}
