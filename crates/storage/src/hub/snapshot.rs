//! Settles which commit is read, and which files it has.

use weightplane_base::{Control, Error, ErrorKind, Result};

use super::HubError;
use super::api::Api;
use super::cache::Cache;
use super::client::Client;
use super::tree::{Tree, is_commit};
use crate::StorageError;

pub(super) struct Snapshot {
    pub(super) commit: String,
    pub(super) tree: Tree,
    /// Why the tree holds only the files that happen to be cached, if so.
    partial_because: Option<Error>,
}

impl Snapshot {
    /// Asks the hub, and like `huggingface_hub` turns to the cache if the hub cannot or will not say.
    pub(super) fn resolve(client: &Client, cache: &Cache, control: &Control) -> Result<Self> {
        let cached = cache.commit().filter(|commit| cache.snapshot(commit).is_dir());
        // With a copy at hand, a machine with no network should not sit through retries.
        let retries = if cached.is_some() { 0 } else { client.settings.retries };
        let error = match Self::ask(&Api { client, retries, control }, cache) {
            Ok(snapshot) => return Ok(snapshot),
            Err(error) => error,
        };
        let is_final = error.kind() == ErrorKind::Interrupted
            || matches!(error.downcast_ref(), Some(HubError::NoRevision { .. }));
        let Some(commit) = cached.filter(|_| !is_final) else { return Err(error) };
        if let Some(tree) = cache.tree(&commit) {
            return Ok(Self { commit, tree, partial_because: None });
        }
        match cache.tree_of_snapshot(&commit) {
            Some(tree) => Ok(Self { commit, tree, partial_because: Some(error) }),
            None => Err(error),
        }
    }

    fn ask(api: &Api<'_>, cache: &Cache) -> Result<Self> {
        let revision = &api.client.address.revision;
        let commit = if is_commit(revision) { revision.clone() } else { api.commit()? };
        let tree = match cache.tree(&commit) {
            Some(tree) => tree,
            None => {
                let tree = api.tree(&commit)?;
                // The cache may be read-only, and the tree can be asked for again.
                let _ = cache.save_tree(&commit, &tree);
                tree
            }
        };
        Ok(Self { commit, tree, partial_because: None })
    }

    /// Fails if something that is not in the tree might yet be in the commit.
    pub(super) fn check_absent(&self, shown: &str) -> Result<()> {
        let (Some(cause), path) = (&self.partial_because, shown.into()) else { return Ok(()) };
        Err(match cause.downcast_ref() {
            Some(HubError::Offline { cache, .. }) => HubError::Offline { path, cache: cache.clone() }.into(),
            _ => HubError::NotCached { path, cause: cause.to_string() }.into(),
        })
    }

    /// The error for something that is not in the tree.
    pub(super) fn missing(&self, shown: String) -> Error {
        self.check_absent(&shown).err().unwrap_or_else(|| StorageError::NotFound { path: shown }.into())
    }
}
