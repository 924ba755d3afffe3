//! Local disk.

mod reader;
mod spool;
mod spooled;
mod stage;
mod writer;

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use weightplane_base::Result;

pub use self::spool::spool;
pub use self::spooled::Spool;
pub(crate) use self::stage::STAGE_PREFIX;
use crate::backend::Modes;
use crate::{Backend, Blob, Entry, EntryKind, Stage, StorageError};

pub(crate) struct LocalDisk(Modes);

pub(crate) const LOCAL_DISK: LocalDisk = LocalDisk(Modes { file: 0o666, folder: 0o777 });

impl Backend for LocalDisk {
    fn show(&self, path: &Path) -> String {
        or_current(path).display().to_string()
    }

    fn identities(&self, path: &Path) -> Vec<String> {
        // Every link on the way counts: removing any of them would lose the input.
        let mut names = Vec::from_iter(fs::canonicalize(or_current(path)));
        let mut link = Some(path.to_owned());
        while let Some(resolved) =
            link.and_then(|link| resolve_parent(&link).ok()).filter(|_| names.len() < 64)
        {
            link = fs::read_link(&resolved).ok().map(|target| resolved.with_file_name("").join(target));
            names.push(resolved);
        }
        names.iter().map(|name| self.show(name)).collect()
    }

    fn kind(&self, path: &Path) -> Result<Option<EntryKind>> {
        match fs::metadata(or_current(path)) {
            Ok(found) => Ok(Some(if found.is_dir() { EntryKind::Folder } else { EntryKind::File })),
            Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
                Ok(None)
            }
            Err(error) => Err(StorageError::io("look at", path)(error)),
        }
    }

    fn list(&self, path: &Path) -> Result<Vec<Entry>> {
        // The listing has each entry's type, so only a link costs a call.
        let is_folder = |entry: &fs::DirEntry| match entry.file_type() {
            Ok(kind) if !kind.is_symlink() => kind.is_dir(),
            _ => entry.path().is_dir(),
        };
        let describe = |entry: fs::DirEntry| Entry {
            name: entry.file_name().to_string_lossy().into_owned(),
            kind: if is_folder(&entry) { EntryKind::Folder } else { EntryKind::File },
        };
        fs::read_dir(or_current(path))
            .and_then(|entries| entries.map(|entry| entry.map(describe)).collect())
            .map_err(StorageError::io("list", path))
    }

    fn open(&self, path: &Path) -> Result<Arc<dyn Blob>> {
        Ok(Arc::new(reader::LocalFile::open(path)?))
    }

    fn stage(&self, path: &Path, kind: EntryKind, replace: bool) -> Result<Box<dyn Stage>> {
        Ok(Box::new(stage::LocalStage::begin(or_current(path), kind, replace, self.0)?))
    }

    fn remove(&self, root: &Path, inside: &str) -> Result<()> {
        let path = root.join(inside);
        let mut between =
            Path::new(inside).ancestors().skip(1).filter(|folder| !folder.as_os_str().is_empty());
        if between.any(|folder| root.join(folder).is_symlink()) {
            return Ok(());
        }
        // Neither call follows a link: each removes the link itself.
        let removed = if path.is_dir() { fs::remove_dir_all(&path) } else { fs::remove_file(&path) };
        match removed {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            result => result.map_err(StorageError::io("remove", &path)),
        }
    }

    fn privately(&self) -> Option<Arc<dyn Backend>> {
        Some(Arc::new(Self(Modes::PRIVATE)))
    }
}

/// The parent of a bare file name is the empty path, which the system does not accept.
fn or_current(path: &Path) -> &Path {
    if path.as_os_str().is_empty() { Path::new(".") } else { path }
}

/// The absolute form of `path`, with links resolved in all but its last part.
fn resolve_parent(path: &Path) -> io::Result<PathBuf> {
    match (path.parent(), path.file_name()) {
        (Some(parent), Some(name)) => Ok(fs::canonicalize(or_current(parent))?.join(name)),
        _ => fs::canonicalize(or_current(path)),
    }
}
