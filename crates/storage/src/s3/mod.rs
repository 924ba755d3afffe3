//! S3, and the stores that speak its protocol.

mod client;
mod spool;
mod stage;
mod upload;

use std::path::Path;
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::aws::AmazonS3;
use object_store::path::Path as Key;
use object_store::{ObjectStore, ObjectStoreExt};
use weightplane_base::{Control, ErrorKind, Result};

use self::client::Clients;
use self::stage::S3Stage;
use crate::store::{Call, ObjectBlob, Session, Store, split_url};
use crate::{Backend, Blob, Entry, EntryKind, Environment, Location, Stage, StorageError, is_plain_name};

/// The location of `s3://{text}`. Nothing is asked of the server until it is used.
pub(crate) fn locate(text: &str, environment: &Environment, control: &Control) -> Result<Location> {
    let (name, path) = split_url("s3", text)?;
    if !is_plain_name(name) || !name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c)) {
        return Err(StorageError::BadUrl { url: format!("s3://{text}"), expected: "s3://bucket/path" }.into());
    }
    let session = Session::new(environment, control, client::explain)?;
    let bucket = Bucket { name: name.into(), session, clients: Arc::new(Clients::new(name, environment)?) };
    Ok(Location::new(Arc::new(bucket), path))
}

#[derive(Clone)]
struct Bucket {
    name: String,
    session: Session,
    clients: Arc<Clients>,
}

impl Bucket {
    fn client(&self) -> Result<&AmazonS3> {
        self.clients.plain(&self.session)
    }

    /// Every object in the folder `path`, at any depth.
    fn keys_under(&self, path: &Path, call: &Call<'_>) -> Result<Vec<Key>> {
        let (client, folder) = (self.client()?, self.key(path)?);
        let list = || client.list(Some(&folder)).map_ok(|object| object.location).try_collect::<Vec<_>>();
        Ok(call.retried(list)?.into_iter().filter(|key| *key != folder).collect())
    }

    fn remove_keys(&self, keys: &[Key], call: &Call<'_>) -> Result<()> {
        let client = self.client()?;
        call.retried(|| {
            client.delete_stream(stream::iter(keys.to_vec()).map(Ok).boxed()).try_collect::<Vec<_>>()
        })
        .map(drop)
    }
}

impl Store for Bucket {
    const PINS_READS: bool = true;

    fn session(&self) -> &Session {
        &self.session
    }

    fn objects(&self) -> Result<&dyn ObjectStore> {
        Ok(self.client()?)
    }
}

impl Backend for Bucket {
    fn show(&self, path: &Path) -> String {
        format!("s3://{}/{}", self.name, path.display()).trim_end_matches('/').into()
    }

    /// A folder is a prefix that some key has.
    fn kind(&self, path: &Path) -> Result<Option<EntryKind>> {
        let (client, key) = (self.client()?, self.key(path)?);
        let is_root = key.as_ref().is_empty();
        if !is_root {
            match self.session.call("look at", self.show(path)).retried(|| client.head(&key)) {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                result => return result.map(|_| Some(EntryKind::File)),
            }
        }
        // An unknown prefix lists as empty, so what can be missing here is the bucket.
        let call = self.session.call("list", self.show(Path::new("")));
        let first = call.retried(|| async { client.list(Some(&key)).try_next().await })?;
        Ok((is_root || first.is_some()).then_some(EntryKind::Folder))
    }

    fn list(&self, path: &Path) -> Result<Vec<Entry>> {
        self.list_folder(path)
    }

    fn open(&self, path: &Path) -> Result<Arc<dyn Blob>> {
        Ok(Arc::new(ObjectBlob::open(self, path)?))
    }

    fn stage(&self, path: &Path, kind: EntryKind, replace: bool) -> Result<Box<dyn Stage>> {
        Ok(Box::new(S3Stage::begin(self.clone(), path, kind, replace)?))
    }

    fn remove(&self, root: &Path, inside: &str) -> Result<()> {
        let path = root.join(inside);
        let call = self.session.call("remove", self.show(&path));
        let keys = self.keys_under(&path, &call)?;
        self.remove_keys(&if keys.is_empty() { vec![self.key(&path)?] } else { keys }, &call)
    }
}
