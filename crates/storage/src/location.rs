use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use weightplane_base::{Control, Result};

use crate::local::LOCAL_DISK;
use crate::{Backend, Blob, Entry, EntryKind, Environment, Stage, StorageError, hub};

/// Lies in a folder on an object store while its files are being published.
pub const COMMIT_MARKER: &str = ".weightplane-partial-commit";

/// A file or folder, on local disk or behind a URL.
#[derive(Clone)]
pub struct Location {
    pub(crate) backend: Arc<dyn Backend>,
    pub(crate) path: PathBuf,
}

impl Location {
    /// `path` on `backend`.
    pub fn new(backend: Arc<dyn Backend>, path: impl Into<PathBuf>) -> Self {
        Self { backend, path: path.into() }
    }

    /// A path on local disk.
    pub fn local(path: impl Into<PathBuf>) -> Self {
        Self::new(Arc::new(LOCAL_DISK), path)
    }

    /// A local path or a URL. `control` can stop any wait on the network, now or later.
    pub fn parse(text: &Path, control: &Control) -> Result<Self> {
        Self::parse_in(&Environment::of_process(), text, control)
    }

    /// Like [`parse`](Self::parse), with endpoints, keys and caches taken from `environment`.
    pub fn parse_in(environment: &Environment, text: &Path, control: &Control) -> Result<Self> {
        let url = text.to_str().and_then(|text| text.split_once("://"));
        match url.filter(|(scheme, _)| !scheme.contains('/')) {
            None => Ok(Self::local(text)),
            Some(("hf", rest)) => hub::locate(rest, environment, control),
            #[cfg(feature = "s3")]
            Some(("s3", rest)) => crate::s3::locate(rest, environment, control),
            #[cfg(feature = "hdfs")]
            Some((scheme @ ("hdfs" | "viewfs"), rest)) => {
                crate::hdfs::locate(scheme, rest, environment, control)
            }
            Some((scheme, _)) => {
                Err(StorageError::UnknownScheme { url: text.display().to_string(), scheme: scheme.into() }
                    .into())
            }
        }
    }

    /// Something inside this folder. A `name` from a file must pass [`is_plain_name`] first.
    #[must_use]
    pub fn join(&self, name: &str) -> Self {
        Self::new(self.backend.clone(), self.path.join(name))
    }

    /// The folder that holds this.
    #[must_use]
    pub fn parent(&self) -> Self {
        Self::new(self.backend.clone(), self.path.parent().unwrap_or(&self.path))
    }

    /// The last part of the path, or nothing if it is not text.
    pub fn file_name(&self) -> &str {
        self.path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
    }

    /// Whether `other` is this same file or folder, by whatever links.
    pub fn is_same_as(&self, other: &Self) -> bool {
        let own = self.backend.identities(&self.path);
        other.backend.identities(&other.path).iter().any(|name| own.contains(name))
    }

    /// What is here, if anything.
    pub fn kind(&self) -> Result<Option<EntryKind>> {
        self.backend.kind(&self.path)
    }

    /// What is here, which must be something.
    pub fn existing_kind(&self) -> Result<EntryKind> {
        self.kind()?.ok_or_else(|| StorageError::NotFound { path: self.to_string() }.into())
    }

    /// What this folder holds, by name. Hidden entries are included. It fails on an object store's
    /// folder whose commit has not ended, as that may hold files of two outputs.
    pub fn list(&self) -> Result<Vec<Entry>> {
        let entries = self.list_even_if_unfinished()?;
        if entries.iter().any(|entry| entry.name == COMMIT_MARKER) {
            return Err(StorageError::Unfinished { path: self.to_string() }.into());
        }
        Ok(entries)
    }

    /// As [`list`](Self::list), for a job that is to replace the folder.
    pub fn list_even_if_unfinished(&self) -> Result<Vec<Entry>> {
        let mut entries = self.backend.list(&self.path)?;
        entries.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        Ok(entries)
    }

    /// Opens this file.
    pub fn open(&self) -> Result<Arc<dyn Blob>> {
        self.backend.open(&self.path)
    }

    /// The same place, where what is made is not for everyone to read.
    #[must_use]
    pub fn privately(self) -> Self {
        Self { backend: self.backend.privately().unwrap_or(self.backend), path: self.path }
    }

    /// Starts this file. Of several writers, the commit of only one succeeds.
    pub fn stage_new_file(&self) -> Result<Box<dyn Stage>> {
        self.backend.stage(&self.path, EntryKind::File, false)
    }

    /// Creates this file, whole and durably, unless it exists.
    pub fn put_new(&self, bytes: &[u8]) -> Result<()> {
        let stage = self.stage_new_file()?;
        stage.put("", bytes)?;
        stage.commit()
    }

    /// Removes the file or folder `inside` this folder, without following any link on the way.
    pub fn remove(&self, inside: &str) -> Result<()> {
        if !inside.split('/').all(is_plain_name) {
            return Err(StorageError::BadUrl { url: inside.into(), expected: "a path of plain names" }.into());
        }
        self.backend.remove(&self.path, inside)
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.backend.show(&self.path))
    }
}

impl fmt::Debug for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Whether `name` is one part of a path on every system, and so cannot lead out of a folder.
pub fn is_plain_name(name: &str) -> bool {
    !matches!(name, "" | "." | "..") && !name.contains(|c: char| c == '/' || c == '\\' || c.is_control())
}

/// `path` as plain names joined by `/`, which is how remote storage names a file.
pub(crate) fn plain_key(backend: &dyn Backend, path: &Path) -> Result<String> {
    let parts: Option<Vec<_>> =
        path.iter().map(|part| part.to_str().filter(|part| is_plain_name(part))).collect();
    let expected = "a path with no `.`, `..`, backslash or control character";
    Ok(parts.ok_or_else(|| StorageError::BadUrl { url: backend.show(path), expected })?.join("/"))
}
