//! HDFS, with no JVM. It is read through `object_store`. Folders, their renaming and syncing are not
//! part of that interface, so for those the client underneath is used.

mod error;
mod stage;
mod writer;

use std::path::Path;
use std::process;
use std::sync::{Arc, OnceLock};

use hdfs_native::client::FileStatus;
use hdfs_native::{Client, ClientBuilder};
use hdfs_native_object_store::HdfsObjectStore;
use object_store::ObjectStore;
use weightplane_base::{Control, ErrorKind, Result};

use self::stage::HdfsStage;
use crate::backend::Modes;
use crate::net::{self, PerProcess};
use crate::store::{ObjectBlob, Session, Store, split_url};
use crate::{Backend, Blob, Entry, EntryKind, Environment, Location, Stage, StorageError};

/// Enough to find the active one of three NameNodes. Hadoop's 15 would outlast the timeout, and so
/// report a refused connection as silence.
const FAILOVERS: (&str, &str) = ("dfs.client.failover.max.attempts", "2");

/// The location of `{scheme}://{text}`. Nothing is asked of the cluster until it is used.
pub(crate) fn locate(
    scheme: &str,
    text: &str,
    environment: &Environment,
    control: &Control,
) -> Result<Location> {
    let (authority, path) = split_url(scheme, text)?;
    let in_home = || Some(environment.path("HADOOP_HOME")?.join("etc/hadoop"));
    let cluster = Cluster {
        url: format!("{scheme}://{authority}"),
        config_folder: environment
            .path("HADOOP_CONF_DIR")
            .or_else(in_home)
            .map(|path| path.display().to_string()),
        session: Session::new(environment, control, error::explain)?,
        connection: Arc::new(PerProcess::new()),
        modes: Modes { file: 0o644, folder: 0o755 },
    };
    Ok(Location::new(Arc::new(cluster), path))
}

#[derive(Clone)]
struct Cluster {
    url: String,
    config_folder: Option<String>,
    session: Session,
    modes: Modes,
    connection: Arc<PerProcess<(Client, HdfsObjectStore)>>,
}

impl Cluster {
    fn connection(&self) -> Result<&(Client, HdfsObjectStore)> {
        // The library pools its DataNode sockets in a global, which a child would share with its parent.
        static FIRST_USER: OnceLock<u32> = OnceLock::new();
        if *FIRST_USER.get_or_init(process::id) != process::id() {
            return Err(StorageError::Forked { url: self.url.clone() }.into());
        }
        self.connection.get_or_make(|| {
            let builder = ClientBuilder::new().with_url(&self.url).with_config([FAILOVERS]);
            let builder = self.config_folder.iter().fold(builder, ClientBuilder::with_config_dir);
            let client =
                builder.with_io_runtime(net::runtime()?.handle().clone()).build().map_err(|error| {
                    let check = "the URL (hdfs://host:port/path) and HADOOP_CONF_DIR";
                    StorageError::BadConfig { url: self.url.clone(), cause: net::describe(&error), check }
                })?;
            Ok((client.clone(), HdfsObjectStore::new(client)))
        })
    }

    fn client(&self) -> Result<&Client> {
        Ok(&self.connection()?.0)
    }

    fn absolute(&self, path: &Path) -> Result<String> {
        Ok(format!("/{}", self.key(path)?))
    }

    fn status(&self, path: &Path) -> Result<Option<FileStatus>> {
        let (client, absolute) = (self.client()?, self.absolute(path)?);
        match self.session.call("look at", self.show(path)).retried(|| client.get_file_info(&absolute)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            result => result.map(Some),
        }
    }
}

impl Store for Cluster {
    const PINS_READS: bool = false;

    fn session(&self) -> &Session {
        &self.session
    }

    fn objects(&self) -> Result<&dyn ObjectStore> {
        Ok(&self.connection()?.1)
    }
}

impl Backend for Cluster {
    fn show(&self, path: &Path) -> String {
        format!("{}/{}", self.url, path.display())
    }

    /// One cluster goes by many names, so to be safe equal paths count as one file on any of them.
    fn identities(&self, path: &Path) -> Vec<String> {
        vec![format!("hdfs:/{}", path.display())]
    }

    fn kind(&self, path: &Path) -> Result<Option<EntryKind>> {
        Ok(self.status(path)?.map(|status| if status.isdir { EntryKind::Folder } else { EntryKind::File }))
    }

    fn list(&self, path: &Path) -> Result<Vec<Entry>> {
        self.list_folder(path)
    }

    fn open(&self, path: &Path) -> Result<Arc<dyn Blob>> {
        Ok(Arc::new(ObjectBlob::open(self, path)?))
    }

    fn stage(&self, path: &Path, kind: EntryKind, replace: bool) -> Result<Box<dyn Stage>> {
        Ok(Box::new(HdfsStage::begin(self.clone(), path, kind, replace)?))
    }

    fn remove(&self, root: &Path, inside: &str) -> Result<()> {
        let path = root.join(inside);
        let (client, absolute) = (self.client()?, self.absolute(&path)?);
        self.session.call("remove", self.show(&path)).retried(|| client.delete(&absolute, true)).map(drop)
    }

    fn privately(&self) -> Option<Arc<dyn Backend>> {
        Some(Arc::new(Self { modes: Modes::PRIVATE, ..self.clone() }))
    }
}
