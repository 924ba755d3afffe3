//! The model hub, read-only, through the cache that `huggingface_hub` keeps.

mod address;
mod api;
mod cache;
mod client;
mod download;
mod error;
mod file;
mod settings;
mod snapshot;
mod tree;

use std::path::Path;
use std::sync::{Arc, OnceLock};

use weightplane_base::{Control, Result};

use self::address::Address;
use self::cache::Cache;
use self::client::Client;
pub use self::error::HubError;
use self::file::HubFile;
use self::settings::Settings;
use self::snapshot::Snapshot;
use crate::local::LOCAL_DISK;
use crate::location::plain_key;
use crate::{Backend, Blob, Entry, EntryKind, Environment, Location, Stage, StorageError};

/// The location of `hf://{text}`. Nothing is asked of the hub until it is used.
pub(crate) fn locate(text: &str, environment: &Environment, control: &Control) -> Result<Location> {
    let (address, path) = Address::parse(text)?;
    let settings = Settings::new(environment)?;
    let cache = Cache::new(&settings.cache, &address);
    let repo = Arc::new(Repo { client: Client::new(address, settings), cache, control: control.clone() });
    Ok(Location::new(Arc::new(Hub { repo, named: path.clone(), snapshot: OnceLock::new() }), path))
}

/// What the files of one repository share.
struct Repo {
    client: Client,
    cache: Cache,
    control: Control,
}

/// One revision of one repository. Paths are relative to its root.
struct Hub {
    repo: Arc<Repo>,
    /// The path that the user asked for, as opposed to those that formats probe for.
    named: String,
    snapshot: OnceLock<Snapshot>,
}

impl Hub {
    /// The first answer holds, so a push in mid-job cannot mix the files of two commits.
    fn snapshot(&self) -> Result<&Snapshot> {
        let Repo { client, cache, control } = &*self.repo;
        match self.snapshot.get() {
            Some(snapshot) => Ok(snapshot),
            None => {
                Snapshot::resolve(client, cache, control).map(|found| self.snapshot.get_or_init(|| found))
            }
        }
    }
}

impl Backend for Hub {
    fn show(&self, path: &Path) -> String {
        self.repo.client.address.show(&path.to_string_lossy())
    }

    fn identities(&self, path: &Path) -> Vec<String> {
        let (cache, mut names) = (&self.repo.cache, vec![self.show(path)]);
        // A location that cannot be resolved cannot be read either, so no output endangers it.
        if let (Ok(key), Ok(Snapshot { commit, tree, .. })) = (plain_key(self, path), self.snapshot()) {
            let blob = tree.files.get(&key).and_then(|info| info.hash()).map(|hash| cache.blob(hash));
            let paths = blob.into_iter().chain([cache.snapshot(commit).join(key)]);
            names.extend(paths.flat_map(|path| LOCAL_DISK.identities(&path)));
        }
        names
    }

    fn is_read_only(&self) -> bool {
        true
    }

    fn kind(&self, path: &Path) -> Result<Option<EntryKind>> {
        let (key, snapshot) = (plain_key(self, path)?, self.snapshot()?);
        let kind = snapshot.tree.kind(&key);
        if kind.is_none() && key == self.named {
            snapshot.check_absent(&self.show(path))?;
        }
        Ok(kind)
    }

    fn list(&self, path: &Path) -> Result<Vec<Entry>> {
        let (key, snapshot) = (plain_key(self, path)?, self.snapshot()?);
        match snapshot.tree.kind(&key) {
            Some(EntryKind::Folder) => Ok(snapshot.tree.list(&key)),
            Some(EntryKind::File) => Err(StorageError::NotAFolder { path: self.show(path) }.into()),
            None => Err(snapshot.missing(self.show(path))),
        }
    }

    fn open(&self, path: &Path) -> Result<Arc<dyn Blob>> {
        let (key, snapshot) = (plain_key(self, path)?, self.snapshot()?);
        match snapshot.tree.files.get(&key).cloned() {
            Some(info) => Ok(Arc::new(HubFile::open(self.repo.clone(), snapshot.commit.clone(), key, info)?)),
            None if snapshot.tree.kind(&key).is_some() => {
                Err(StorageError::NotAFile { path: self.show(path) }.into())
            }
            None => Err(snapshot.missing(self.show(path))),
        }
    }

    fn stage(&self, path: &Path, _kind: EntryKind, _replace: bool) -> Result<Box<dyn Stage>> {
        Err(StorageError::ReadOnly { path: self.show(path) }.into())
    }
}
