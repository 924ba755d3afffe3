//! What S3 and HDFS share, as both are read through `object_store`.

mod blob;
mod session;

use std::path::{Path, PathBuf};

use object_store::ObjectStore;
use object_store::path::Path as Key;
use weightplane_base::Result;

pub(crate) use self::blob::ObjectBlob;
pub(crate) use self::session::{Call, Session};
use crate::location::plain_key;
use crate::{Backend, Entry, EntryKind, StorageError, is_plain_name};

/// A bucket or a cluster. Paths are relative to its root.
pub(crate) trait Store: Backend + Clone + 'static {
    /// Whether the server checks the version and reads in one step.
    const PINS_READS: bool;

    fn session(&self) -> &Session;

    fn objects(&self) -> Result<&dyn ObjectStore>;

    fn key(&self, path: &Path) -> Result<Key> {
        let bad = |_| StorageError::BadUrl { url: self.show(path), expected: "a path of plain names" };
        // Unlike `from`, `parse` escapes nothing, so other tools see the same names.
        Ok(Key::parse(plain_key(self, path)?).map_err(bad)?)
    }

    /// What is directly under `path`, which is nothing if that is not a folder.
    fn children(&self, path: &Path) -> Result<Vec<Entry>> {
        let (objects, folder) = (self.objects()?, self.key(path)?);
        let call = self.session().call("list", self.show(path));
        let found = call.retried(|| objects.list_with_delimiter(Some(&folder)))?;
        let files = found.objects.into_iter().map(|object| (object.location, EntryKind::File));
        let folders = found.common_prefixes.into_iter().map(|key| (key, EntryKind::Folder));
        // Consoles mark a folder with an empty object of its own name.
        let inside = files.chain(folders).filter(|(key, _)| *key != folder);
        Ok(inside.filter_map(|(key, kind)| Some(Entry { name: key.filename()?.into(), kind })).collect())
    }

    fn list_folder(&self, path: &Path) -> Result<Vec<Entry>> {
        let entries = self.children(path)?;
        match if entries.is_empty() { self.kind(path)? } else { Some(EntryKind::Folder) } {
            Some(EntryKind::Folder) => Ok(entries),
            Some(EntryKind::File) => Err(StorageError::NotAFolder { path: self.show(path) }.into()),
            None => Err(StorageError::NotFound { path: self.show(path) }.into()),
        }
    }
}

/// Splits what follows `scheme://` into a bucket or host, and a path.
pub(crate) fn split_url<'a>(scheme: &str, rest: &'a str) -> Result<(&'a str, &'a str)> {
    let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
    let path = path.trim_end_matches('/');
    if !path.is_empty() && !path.split('/').all(is_plain_name) {
        let expected = "a path with no empty, `.` or `..` parts, backslashes or control characters";
        return Err(StorageError::BadUrl { url: format!("{scheme}://{rest}"), expected }.into());
    }
    Ok((authority, path))
}

/// `name` inside `folder`, where an empty name is the folder itself, as for a staged file.
pub(crate) fn inside(folder: &Path, name: &str) -> PathBuf {
    folder.join(name).components().collect()
}

/// Fails unless a file that was to have `len` bytes has been given as many.
pub(crate) fn check_written(shown: &str, len: u64, written: u64) -> Result<()> {
    if written == len {
        Ok(())
    } else {
        Err(StorageError::WrongLength { path: shown.into(), len, written }.into())
    }
}

/// A name that no other writer, on any machine, will pick.
pub(crate) fn unique_id() -> Result<String> {
    let mut bytes = [0; 12];
    let failed = |_| StorageError::io("draw", "a random name".as_ref())(std::io::ErrorKind::Other.into());
    aws_lc_rs::rand::fill(&mut bytes).map_err(failed)?;
    Ok(hex::encode(bytes))
}
