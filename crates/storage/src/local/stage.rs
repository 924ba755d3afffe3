//! The durable writer. Output is built in a hidden folder beside its destination, synced, and moved
//! into place by one rename.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use rustix::fs::{CWD, RenameFlags, renameat_with};
use rustix::io::Errno;
use tempfile::TempDir;
use weightplane_base::Result;

use super::writer::LocalWriter;
use super::{or_current, resolve_parent};
use crate::backend::Modes;
use crate::{EntryKind, FileWriter, Stage, StorageError};

/// Starts the name of every staging folder.
pub(crate) const STAGE_PREFIX: &str = ".weightplane-partial-";
/// In a staging folder: the output, and the file whose lock shows that its writer is alive.
const OUTPUT: &str = "output";
const LOCK: &str = "lock";

pub(super) struct LocalStage {
    shown: PathBuf,
    destination: PathBuf,
    kind: EntryKind,
    replace: bool,
    modes: Modes,
    /// The folders whose entries must be synced before the rename.
    folders: Mutex<BTreeSet<PathBuf>>,
    // Dropped in this order. NFS cannot remove a folder while a file in it is open.
    _lock: File,
    staging: TempDir,
    new_parents: NewParents,
}

impl LocalStage {
    pub(super) fn begin(path: &Path, kind: EntryKind, replace: bool, modes: Modes) -> Result<Self> {
        let failed = || StorageError::io("create", path);
        let new_parents = NewParents::create(path, modes).map_err(failed())?;
        // A link to a folder is a user's way to choose a disk. A link to a file may lead into a
        // shared cache, so that link is replaced and what it points to is left alone.
        let is_folder = kind == EntryKind::Folder && path.is_dir();
        let destination =
            if is_folder { fs::canonicalize(path) } else { resolve_parent(path) }.map_err(failed())?;
        let parent = destination.parent().unwrap_or(&destination);
        if let Some(what) = why_irreplaceable(&destination, parent) {
            return Err(StorageError::Irreplaceable { path: path.display().to_string(), what }.into());
        }
        remove_abandoned(parent);
        let (staging, lock) = create_staging(parent).map_err(failed())?;
        let mut folders = BTreeSet::new();
        if kind == EntryKind::Folder {
            let output = staging.path().join(OUTPUT);
            DirBuilder::new().mode(modes.folder).create(&output).map_err(failed())?;
            folders.insert(output);
        }
        let folders = Mutex::new(folders);
        Ok(Self {
            shown: path.into(),
            destination,
            kind,
            replace,
            modes,
            folders,
            _lock: lock,
            staging,
            new_parents,
        })
    }

    fn publish(&mut self) -> io::Result<()> {
        let output = self.staging.path().join(OUTPUT);
        let folders = self.folders.get_mut().unwrap_or_else(PoisonError::into_inner);
        if let Ok(earlier) = fs::metadata(&self.destination) {
            // What the user had made private stays private.
            fs::set_permissions(&output, earlier.permissions())?;
            folders.insert(output.clone());
        }
        folders.iter().try_for_each(|folder| sync(folder))?;
        match (self.kind, self.replace) {
            (EntryKind::Folder, true) => exchange(&output, &self.destination)?,
            (EntryKind::File, false) => rename_to_new(&output, &self.destination)?,
            // A folder takes the place only of an empty folder, or of nothing.
            _ => fs::rename(&output, &self.destination)?,
        }
        let parents = std::mem::take(&mut self.new_parents.0);
        parents.iter().chain([&self.destination]).filter_map(|path| path.parent()).try_for_each(sync)?;
        // Another writer may have made these folders and died before it synced them. They may also be
        // someone else's, which cannot be opened, and then this one did not need to.
        self.destination.ancestors().skip(2).take(3).for_each(|folder| drop(sync(folder)));
        Ok(())
    }
}

impl Stage for LocalStage {
    fn create(&self, name: &str, len: u64) -> Result<Box<dyn FileWriter>> {
        let (mut path, mut shown) = (self.staging.path().join(OUTPUT), self.shown.clone());
        if self.kind == EntryKind::Folder {
            shown.push(name);
            let mut folders = self.folders.lock().unwrap_or_else(PoisonError::into_inner);
            for part in name.split('/') {
                if folders.insert(path.clone()) {
                    DirBuilder::new()
                        .mode(self.modes.folder)
                        .create(&path)
                        .map_err(StorageError::io("create", &shown))?;
                }
                path.push(part);
            }
        }
        Ok(Box::new(LocalWriter::create(path, shown, len, self.modes.file)?))
    }

    fn commit(mut self: Box<Self>) -> Result<()> {
        self.publish().map_err(|error| match error.kind() {
            io::ErrorKind::AlreadyExists | io::ErrorKind::DirectoryNotEmpty => {
                StorageError::Exists { path: self.shown.display().to_string() }.into()
            }
            _ => StorageError::io("commit", &self.shown)(error),
        })
    }
}

impl Drop for LocalStage {
    fn drop(&mut self) {
        remove_output(self.staging.path());
    }
}

/// Empties a staging folder while its lock is still there, so that the next run finishes the removal
/// if this one is killed in it. Clearing up must not fail a job, so errors are dropped.
fn remove_output(staging: &Path) {
    let output = staging.join(OUTPUT);
    let _ = fs::remove_dir_all(&output).or_else(|_| fs::remove_file(&output));
}

/// Folders made on the way to the output, innermost first. They go again if the job fails.
struct NewParents(Vec<PathBuf>);

impl NewParents {
    fn create(path: &Path, modes: Modes) -> io::Result<Self> {
        let missing = path.ancestors().skip(1).take_while(|parent| !or_current(parent).exists());
        let parents = Self(missing.map(Path::to_owned).collect());
        parents
            .0
            .first()
            .map_or(Ok(()), |parent| DirBuilder::new().mode(modes.folder).recursive(true).create(parent))?;
        Ok(parents)
    }
}

impl Drop for NewParents {
    fn drop(&mut self) {
        for parent in &self.0 {
            // Fails, rightly, if another job has put something there.
            let _ = fs::remove_dir(parent);
        }
    }
}

fn why_irreplaceable(destination: &Path, parent: &Path) -> Option<&'static str> {
    let found = fs::symlink_metadata(destination).ok()?;
    if std::env::current_dir().is_ok_and(|current| current.starts_with(destination)) {
        Some("the current folder, or holds it")
    } else if found.is_dir() && fs::metadata(parent).is_ok_and(|parent| parent.dev() != found.dev()) {
        Some("a mount point")
    } else if !(found.is_dir() || found.is_file() || found.is_symlink()) {
        Some("not a regular file")
    } else {
        None
    }
}

fn create_staging(parent: &Path) -> io::Result<(TempDir, File)> {
    let private = fs::Permissions::from_mode(0o700);
    let staging = tempfile::Builder::new().prefix(STAGE_PREFIX).permissions(private).tempdir_in(parent)?;
    // The lock gets its name only once it is held, so a live stage never looks abandoned. On a
    // file system without locks it gets none, and leftovers there stay.
    let unnamed = staging.path().join("unlocked");
    let lock = File::create_new(&unnamed)?;
    if lock.try_lock().is_ok() {
        fs::write(&unnamed, host_name())?;
        fs::rename(unnamed, staging.path().join(LOCK))?;
    }
    Ok((staging, lock))
}

/// Clears what killed runs left in `parent`. Only this host's count: on some shared file systems
/// another host's lock cannot be seen.
fn remove_abandoned(parent: &Path) {
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        let is_staging = entry.file_name().as_encoded_bytes().starts_with(STAGE_PREFIX.as_bytes());
        if is_staging && entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            let lock = entry.path().join(LOCK);
            let is_free =
                || File::options().write(true).open(&lock).is_ok_and(|lock| lock.try_lock().is_ok());
            if fs::read(&lock).is_ok_and(|host| host == host_name()) && is_free() {
                remove_output(&entry.path());
                let _ = fs::remove_dir_all(entry.path());
            }
        }
    }
}

fn host_name() -> Vec<u8> {
    rustix::system::uname().nodename().to_bytes().to_vec()
}

fn sync(path: &Path) -> io::Result<()> {
    File::open(or_current(path))?.sync_all()
}

/// Swaps two folders in one step. Where the file system cannot (NFS), the earlier one waits under a
/// visible name between two renames, so that a crash there loses nothing.
fn exchange(new: &Path, destination: &Path) -> io::Result<()> {
    match renameat_with(CWD, new, CWD, destination, RenameFlags::EXCHANGE) {
        Err(Errno::INVAL | Errno::NOSYS | Errno::OPNOTSUPP) => {
            let aside = destination.with_added_extension("replaced");
            fs::rename(destination, &aside)?;
            if let Err(error) = fs::rename(new, destination) {
                return fs::rename(&aside, destination).and(Err(error));
            }
            fs::rename(aside, new)
        }
        result => Ok(result?),
    }
}

/// Renames a file unless the new name is taken. A hard link does the same on NFS.
fn rename_to_new(new: &Path, destination: &Path) -> io::Result<()> {
    match renameat_with(CWD, new, CWD, destination, RenameFlags::NOREPLACE) {
        Err(Errno::INVAL | Errno::NOSYS | Errno::OPNOTSUPP) => match fs::hard_link(new, destination) {
            // FUSE mounts of object stores have neither.
            Err(_) if fs::symlink_metadata(destination).is_err() => fs::rename(new, destination),
            result => result,
        },
        result => Ok(result?),
    }
}
