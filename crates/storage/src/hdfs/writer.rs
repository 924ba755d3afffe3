use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use bytes::Bytes;
use hdfs_native::{HdfsError, WriteOptions};
use weightplane_base::Result;

use super::Cluster;
use crate::store::{Call, check_written};
use crate::{FileWriter, StorageError, net};

/// The library queues megabytes for each file, and a sync is the only way to wait for them. So the
/// open files of a stage share this many unsynced bytes.
const UNSYNCED: usize = 48 << 20;
/// The library takes owned bytes, and copying a tile whole would double the memory of each thread.
const CHUNK: usize = 64 << 10;

/// A file in a stage. It is open only from the first write to the finish, as each open file holds a
/// thread on every DataNode that stores it.
pub(super) struct HdfsWriter {
    cluster: Cluster,
    path: String,
    shown: String,
    len: u64,
    open_files: Weak<()>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    file: Option<(hdfs_native::file::FileWriter, Option<Arc<()>>)>,
    written: u64,
    unsynced: usize,
    /// Set during a request. If that fails, nobody knows how much the file holds.
    is_broken: bool,
    is_finished: bool,
}

impl HdfsWriter {
    pub(super) fn new(cluster: Cluster, path: String, shown: String, len: u64, open_files: &Arc<()>) -> Self {
        Self { cluster, path, shown, len, open_files: Arc::downgrade(open_files), state: Mutex::default() }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn call(&self) -> Call<'_> {
        self.cluster.session.call("write", self.shown.clone())
    }

    fn append(&self, state: &mut State, bytes: &[u8], is_last: bool) -> Result<()> {
        if std::mem::replace(&mut state.is_broken, true) {
            return Err(self.call().failed("an earlier write to it failed".into()));
        }
        let (file, _) = match &mut state.file {
            Some(open) => open,
            None => {
                let create = self
                    .cluster
                    .client()?
                    .create(&self.path, WriteOptions::default().permission(self.cluster.modes.file));
                state.file.insert((self.call().despite_stop().once(create)?, self.open_files.upgrade()))
            }
        };
        state.unsynced += bytes.len();
        let call = self.call().sending(bytes.len());
        for chunk in bytes.chunks(CHUNK) {
            call.once(file.write_bytes(Bytes::copy_from_slice(chunk)))?;
        }
        if is_last || state.unsynced * self.open_files.strong_count() >= UNSYNCED {
            call.once(sync(file))?;
            state.unsynced = 0;
        }
        if is_last {
            call.once(file.close())?;
            (state.file, state.is_finished) = (None, true);
        }
        state.written += bytes.len() as u64;
        state.is_broken = false;
        Ok(())
    }
}

impl FileWriter for Arc<HdfsWriter> {
    fn appends_only(&self) -> bool {
        true
    }

    fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        let mut state = self.state();
        if offset != state.written || state.is_finished {
            return Err(
                StorageError::OutOfOrder { path: self.shown.clone(), offset, end: state.written }.into()
            );
        }
        self.append(&mut state, bytes, false)
    }

    fn finish(&self) -> Result<()> {
        let mut state = self.state();
        check_written(&self.shown, self.len, state.written)?;
        if state.is_finished { Ok(()) } else { self.append(&mut state, &[], true) }
    }
}

impl Drop for HdfsWriter {
    /// A file that is merely dropped keeps its connection to the DataNodes alive for ever.
    fn drop(&mut self) {
        if let Some((mut file, _)) = self.state().file.take()
            && let Ok(runtime) = net::runtime()
        {
            let timeout = self.cluster.session.timeout;
            runtime.spawn(async move { tokio::time::timeout(timeout, file.close()).await });
        }
    }
}

async fn sync(file: &mut hdfs_native::file::FileWriter) -> hdfs_native::Result<()> {
    match file.hsync().await {
        // HDFS cannot sync such files; their parity is what protects them.
        Err(HdfsError::OperationFailed(reason)) if reason.contains("erasure-coded") => Ok(()),
        result => result,
    }
}
