//! A read-only folder in memory that counts its requests. The fuzz targets use it too.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use weightplane_base::{Control, Result};
use weightplane_formats::{OpenOptions, open};
use weightplane_plan::{Source, StoredSource, Wanted, load};
use weightplane_storage::{Access, Backend, Blob, Entry, EntryKind, Location, Stage, StorageError};

/// What has been asked of a folder.
#[derive(Default)]
pub(crate) struct Traffic {
    pub(crate) requests: AtomicU64,
    pub(crate) bytes: AtomicU64,
    /// How often a cache would have been filled.
    pub(crate) downloads: AtomicU64,
}

struct Folder(BTreeMap<String, Arc<File>>);

struct File {
    name: String,
    bytes: Vec<u8>,
    traffic: Arc<Traffic>,
}

/// A folder of `files`.
pub(crate) fn folder(files: &[(&str, &[u8])]) -> (Location, Arc<Traffic>) {
    let traffic = Arc::new(Traffic::default());
    let file = |&(name, bytes): &(&str, &[u8])| {
        (name.into(), Arc::new(File { name: name.into(), bytes: bytes.into(), traffic: traffic.clone() }))
    };
    (Location::new(Arc::new(Folder(files.iter().map(file).collect())), "folder"), traffic)
}

/// Reads and checks all of a model, as `convert` would.
pub(crate) fn read_all(source: &StoredSource) -> Result<BTreeMap<String, Vec<u8>>> {
    let (source, control): (&dyn Source, _) = (source, Control::default());
    let catalog = source.catalog();
    let tensors = source.read_whole(&control, || load(source, Wanted::everything(catalog), &control))?;
    catalog
        .tensors
        .iter()
        .zip(tensors)
        .map(|(info, it)| Ok((info.name.clone(), it.bytes()?.into())))
        .collect()
}

/// Opens a folder of `files`, and reads it unless that would take long. `None` if it is not read.
pub(crate) fn exercise(files: &[(&str, &[u8])]) -> Option<BTreeMap<String, Vec<u8>>> {
    let source = open(&folder(files).0, &OpenOptions::default()).ok()?;
    for file in &source.catalog.side_files {
        file.read().ok()?;
    }
    (source.catalog.bytes() < 1 << 20).then(|| read_all(&source).ok())?
}

impl Folder {
    fn file(&self, path: &Path) -> Option<&Arc<File>> {
        self.0.get(path.to_str()?.strip_prefix("folder/")?)
    }
}

impl Backend for Folder {
    fn show(&self, path: &Path) -> String {
        path.display().to_string()
    }

    fn kind(&self, path: &Path) -> Result<Option<EntryKind>> {
        Ok(if path == "folder" { Some(EntryKind::Folder) } else { self.file(path).map(|_| EntryKind::File) })
    }

    fn list(&self, _path: &Path) -> Result<Vec<Entry>> {
        Ok(self.0.keys().map(|name| Entry { name: name.clone(), kind: EntryKind::File }).collect())
    }

    fn open(&self, path: &Path) -> Result<Arc<dyn Blob>> {
        Ok(self.file(path).ok_or_else(|| StorageError::NotFound { path: self.show(path) })?.clone())
    }

    fn stage(&self, path: &Path, _kind: EntryKind, _replace: bool) -> Result<Box<dyn Stage>> {
        Err(StorageError::ReadOnly { path: self.show(path) }.into())
    }
}

impl Blob for File {
    fn name(&self) -> &str {
        &self.name
    }

    fn size(&self) -> u64 {
        self.bytes.len() as u64
    }

    fn access(&self) -> Access {
        Access { window: 1 << 20, gap: 4095, block: 1, depth: 1 }
    }

    fn is_remote(&self) -> bool {
        true
    }

    fn prepare_full_read(&self, _control: &Control) -> Result<()> {
        self.traffic.downloads.fetch_add(1, Relaxed);
        Ok(())
    }

    fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        self.traffic.requests.fetch_add(1, Relaxed);
        self.traffic.bytes.fetch_add(out.len() as u64, Relaxed);
        let (expected, found) = (offset.saturating_add(out.len() as u64), self.size());
        let bytes = self.bytes.get(offset as usize..expected as usize);
        out.copy_from_slice(bytes.ok_or(StorageError::Truncated {
            path: self.name.clone(),
            expected,
            found,
        })?);
        Ok(())
    }
}
