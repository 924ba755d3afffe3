//! Output on a store that cannot rename. Nothing is visible until the commit, which publishes the
//! objects one by one in order of creation.
//!
//! A folder's commit is bracketed by a marker object. Creating it settles a race between writers, and
//! while it is there, as it is after a crash, readers refuse the folder.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use futures_util::{FutureExt, StreamExt, stream};
use object_store::multipart::MultipartStore;
use object_store::path::Path as Key;
use weightplane_base::{Error, ErrorKind, Result};

use super::Bucket;
use super::upload::{Upload, Uploader};
use crate::location::COMMIT_MARKER;
use crate::store::{Call, inside};
use crate::{Backend, EntryKind, FileWriter, Stage, StorageError};

const ABORTS_AT_ONCE: usize = 32;

pub(super) struct S3Stage {
    uploader: Arc<Uploader>,
    path: PathBuf,
    kind: EntryKind,
    replace: bool,
    /// In order of creation.
    uploads: Mutex<Vec<Arc<Upload>>>,
    /// How many of them are visible.
    published: usize,
}

impl S3Stage {
    pub(super) fn begin(bucket: Bucket, path: &Path, kind: EntryKind, replace: bool) -> Result<Self> {
        let uploader = Arc::new(Uploader::new(bucket)?);
        Ok(Self { uploader, path: path.into(), kind, replace, uploads: Mutex::default(), published: 0 })
    }

    fn bucket(&self) -> &Bucket {
        &self.uploader.bucket
    }

    fn call(&self, action: &'static str) -> Call<'_> {
        self.bucket().session.call(action, self.bucket().show(&self.path)).despite_stop()
    }

    fn publish(&mut self, uploads: &[Arc<Upload>]) -> Result<()> {
        for upload in uploads {
            // A replacement that has begun cannot be undone, so it is better finished than stopped.
            if !self.replace {
                self.bucket().session.control.check()?;
            }
            upload.publish(self.replace)?;
            self.published += 1;
        }
        Ok(())
    }

    fn create_folder(&mut self, uploads: &[Arc<Upload>], marker: &Upload) -> Result<()> {
        // Looking first keeps the marker out of a folder that is in use.
        self.check_empty(marker, false)?;
        marker.publish(false).map_err(|error| match error.kind() {
            ErrorKind::Exists => self.exists(),
            _ => error,
        })?;
        let mut touched = 0;
        let result = self.check_empty(marker, true).and_then(|()| {
            let result = self.publish(uploads);
            // A request that failed may have worked, unless it met another's object.
            let is_doubtful = result.as_ref().is_err_and(|error| error.kind() != ErrorKind::Exists);
            touched = self.published + usize::from(is_doubtful);
            result
        });
        if result.is_err() {
            let ours = uploads.iter().take(touched).map(|upload| upload.key.clone()).collect();
            // If they cannot be removed, the marker stays with them.
            let _ = self.remove(ours).and_then(|()| self.unmark(marker));
        }
        result.and_then(|()| self.unmark(marker))
    }

    fn replace_folder(&mut self, uploads: &[Arc<Upload>], marker: &Upload) -> Result<()> {
        let kept: HashSet<_> = uploads.iter().map(|upload| &upload.key).chain([&marker.key]).collect();
        let stale = self.keys()?.into_iter().filter(|key| !kept.contains(key)).collect();
        self.bucket().session.control.check()?;
        marker.publish(true)?;
        self.publish(uploads)?;
        self.remove(stale)?;
        self.unmark(marker)
    }

    fn check_empty(&self, marker: &Upload, is_marked: bool) -> Result<()> {
        let is_empty = self.keys()?.iter().all(|key| is_marked && *key == marker.key);
        if is_empty { Ok(()) } else { Err(self.exists()) }
    }

    fn exists(&self) -> Error {
        StorageError::Exists { path: self.bucket().show(&self.path) }.into()
    }

    fn keys(&self) -> Result<Vec<Key>> {
        self.bucket().keys_under(&self.path, &self.call("list"))
    }

    fn remove(&self, keys: Vec<Key>) -> Result<()> {
        self.bucket().remove_keys(&keys, &self.call("clear"))
    }

    fn unmark(&self, marker: &Upload) -> Result<()> {
        self.remove(vec![marker.key.clone()])
    }
}

impl Stage for S3Stage {
    fn create(&self, name: &str, len: u64) -> Result<Box<dyn FileWriter>> {
        let upload = Arc::new(Upload::begin(&self.uploader, &inside(&self.path, name), len)?);
        let mut uploads = self.uploads.lock().unwrap_or_else(PoisonError::into_inner);
        uploads.push(upload.clone());
        Ok(Box::new(upload))
    }

    fn commit(mut self: Box<Self>) -> Result<()> {
        let uploads = self.uploads.get_mut().unwrap_or_else(PoisonError::into_inner).clone();
        uploads.iter().try_for_each(FileWriter::finish)?;
        self.bucket().session.control.check()?;
        if self.kind == EntryKind::File {
            return self.publish(&uploads);
        }
        let marker = Upload::begin(&self.uploader, &self.path.join(COMMIT_MARKER), 0)?;
        if self.replace {
            self.replace_folder(&uploads, &marker)
        } else {
            self.create_folder(&uploads, &marker)
        }
    }
}

impl Drop for S3Stage {
    /// Aborts the uploads that were not published, whose parts would be billed for ever.
    fn drop(&mut self) {
        let uploads = std::mem::take(self.uploads.get_mut().unwrap_or_else(PoisonError::into_inner));
        let Ok(client) = self.bucket().client() else { return };
        let open = uploads[self.published..]
            .iter()
            .filter_map(|upload| Some((&upload.key, upload.multipart.as_ref()?)));
        let aborts = stream::iter(open).for_each_concurrent(ABORTS_AT_ONCE, |(key, id)| async move {
            // The job has failed already, and its own error says more.
            let _ = client.abort_multipart(key, id).await;
        });
        let _ = self.call("clear").once(aborts.never_error());
    }
}
