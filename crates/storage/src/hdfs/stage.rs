//! As on local disk, output is built in a hidden folder beside its destination and renamed into place.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use weightplane_base::{ErrorKind, Result};

use super::Cluster;
use super::writer::HdfsWriter;
use crate::local::STAGE_PREFIX;
use crate::store::{Call, inside, unique_id};
use crate::{Backend, EntryKind, FileWriter, Stage, StorageError};

const PRIVATE_MODE: u32 = 0o700;

pub(super) struct HdfsStage {
    cluster: Cluster,
    destination: PathBuf,
    kind: EntryKind,
    replace: bool,
    id: String,
    staging: PathBuf,
    /// Folders made on the way to the output, innermost first. They go again if the job fails.
    new_parents: Vec<PathBuf>,
    writers: Mutex<Vec<Arc<HdfsWriter>>>,
    /// Each writer has a clone while its file is open.
    open_files: Arc<()>,
}

impl HdfsStage {
    pub(super) fn begin(cluster: Cluster, path: &Path, kind: EntryKind, replace: bool) -> Result<Self> {
        let Some(parent) = path.parent() else {
            return Err(StorageError::Irreplaceable { path: cluster.show(path), what: "the root" }.into());
        };
        let mut new_parents = Vec::new();
        for folder in parent.ancestors() {
            match cluster.kind(folder)? {
                None => new_parents.push(folder.into()),
                Some(EntryKind::Folder) => break,
                Some(EntryKind::File) => {
                    return Err(StorageError::NotAFolder { path: cluster.show(folder) }.into());
                }
            }
        }
        let id = unique_id()?;
        let stage = Self {
            staging: parent.join(format!("{STAGE_PREFIX}{id}")),
            destination: path.into(),
            writers: Mutex::default(),
            open_files: Arc::default(),
            cluster,
            kind,
            replace,
            id,
            new_parents,
        };
        if !stage.new_parents.is_empty() {
            stage.make_folder(parent, stage.cluster.modes.folder)?;
        }
        stage.make_folder(&stage.staging, PRIVATE_MODE)?;
        if kind == EntryKind::Folder {
            stage.make_folder(&stage.output(), stage.cluster.modes.folder)?;
        }
        Ok(stage)
    }

    fn output(&self) -> PathBuf {
        self.staging.join("output")
    }

    fn call(&self, action: &'static str) -> Call<'_> {
        self.cluster.session.call(action, self.cluster.show(&self.destination)).despite_stop()
    }

    fn make_folder(&self, path: &Path, mode: u32) -> Result<()> {
        let (client, path) = (self.cluster.client()?, self.cluster.absolute(path)?);
        self.call("write").retried(|| client.mkdirs(&path, mode, true))
    }

    /// With `overwrite`, a file takes the place of a file, and a folder that of an empty folder.
    fn rename(&self, from: &Path, to: &Path, overwrite: bool) -> Result<()> {
        let (client, call) = (self.cluster.client()?, self.call("commit"));
        let (from, to) = (self.cluster.absolute(from)?, self.cluster.absolute(to)?);
        call.once(client.rename(&from, &to, overwrite)).or_else(|error| {
            // The rename may have worked and only its answer been lost.
            let exists = |path| call.once(client.get_file_info(path)).map(drop).map_err(|error| error.kind());
            let has_moved = exists(&from) == Err(ErrorKind::NotFound) && exists(&to).is_ok();
            if has_moved { Ok(()) } else { Err(error) }
        })
    }

    /// HDFS cannot swap two folders. The earlier one waits under a visible name between two renames,
    /// so that a crash there loses nothing.
    fn exchange(&self) -> Result<()> {
        let aside = self.destination.with_added_extension(format!("replaced-{}", self.id));
        self.rename(&self.destination, &aside, false)?;
        if let Err(error) = self.rename(&self.output(), &self.destination, false) {
            return match self.rename(&aside, &self.destination, false) {
                Ok(()) => Err(error),
                Err(_) => {
                    Err(StorageError::LeftAside { aside: self.cluster.show(&aside), cause: error }.into())
                }
            };
        }
        // The new output is in place, so clearing up must not fail the job.
        let _ = self.remove(&aside, true);
        Ok(())
    }

    fn remove(&self, path: &Path, recursive: bool) -> Result<()> {
        let (client, path) = (self.cluster.client()?, self.cluster.absolute(path)?);
        self.call("clear").once(client.delete(&path, recursive)).map(drop)
    }
}

impl Stage for HdfsStage {
    fn create(&self, name: &str, len: u64) -> Result<Box<dyn FileWriter>> {
        let path = self.cluster.absolute(&inside(&self.output(), name))?;
        let shown = self.cluster.show(&inside(&self.destination, name));
        let writer = Arc::new(HdfsWriter::new(self.cluster.clone(), path, shown, len, &self.open_files));
        self.writers.lock().unwrap_or_else(PoisonError::into_inner).push(writer.clone());
        Ok(Box::new(writer))
    }

    fn commit(mut self: Box<Self>) -> Result<()> {
        self.writers
            .get_mut()
            .unwrap_or_else(PoisonError::into_inner)
            .iter()
            .try_for_each(FileWriter::finish)?;
        let earlier = self.cluster.status(&self.destination)?;
        if let Some(earlier) = &earlier {
            // What the user had made private stays private.
            let (client, output) = (self.cluster.client()?, self.cluster.absolute(&self.output())?);
            self.call("commit").retried(|| client.set_permission(&output, earlier.permission.into()))?;
        }
        match self.kind {
            EntryKind::Folder if self.replace && earlier.is_some() => self.exchange()?,
            kind => {
                self.rename(&self.output(), &self.destination, self.replace || kind == EntryKind::Folder)?
            }
        }
        self.new_parents.clear();
        Ok(())
    }
}

impl Drop for HdfsStage {
    fn drop(&mut self) {
        // A parent stays, rightly, if another job has put something there.
        let remove_parents = |()| self.new_parents.iter().try_for_each(|parent| self.remove(parent, false));
        let _ = self.remove(&self.staging, true).and_then(remove_parents);
    }
}
