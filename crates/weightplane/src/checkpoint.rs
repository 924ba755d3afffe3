//! Checkpoints that cannot be half-written: dense tensors and keyed tables, as bases and deltas.
//!
//! ```
//! use weightplane::checkpoint::{self, Entry, State};
//! use weightplane::{Control, Dtype, Tensor};
//!
//! # let folder = tempfile::tempdir().unwrap();
//! let control = Control::default();
//! let store = checkpoint::open(folder.path().join("run"), &Default::default())?;
//! let mut state = State::default();
//! state.insert(&["model", "weight"], Tensor::new(Dtype::U8, &[3], vec![1, 2, 3])?);
//! state.insert(&["epoch"], Entry::value(&7)?);
//! store.save(100, &state, &Default::default(), &Default::default(), &control)?;
//!
//! let loaded = store.version(None, &control)?.load(&Default::default(), &control)?;
//! assert_eq!(loaded.get("model.weight").and_then(Entry::as_tensor).unwrap().bytes()?, [1, 2, 3]);
//! # Ok::<(), weightplane::Error>(())
//! ```

use std::path::Path;

use serde::Deserialize;
use weightplane_base::{Control, Result};
pub use weightplane_checkpoint::*;
pub use weightplane_delta::{Column, Modulo, Rows, Sharding};
pub use weightplane_plan::Coordinator;
pub use weightplane_recsdk::{
    ExportOptions, Exported, ImportOptions, Imported, RecsdkError, SsdOptions, StepSummary,
};

use crate::open::{Model, locate};
use crate::{Group, OpenOptions};

/// Options of [`open`].
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct StoreOptions {
    /// Which versions each save keeps.
    pub retention: Retention,
    /// Leave the modes of new files to the umask, in place of 0640 and 0750.
    pub world_readable: bool,
    /// Stops the store's waits on the network, for as long as it lives.
    #[serde(skip)]
    pub control: Control,
}

/// A group as the [`Relay`] of a [`Follower`]: its rank 0 reads the store for all.
pub struct OverGroup<'a>(pub &'a Group);

impl Relay for OverGroup<'_> {
    fn place(&self) -> (usize, usize) {
        (self.0.rank(), self.0.size())
    }

    fn broadcast(&self, bytes: Option<&[u8]>, root: usize) -> Result<Vec<u8>> {
        self.0.broadcast_bytes(bytes.unwrap_or_default().to_vec(), root)
    }
}

/// The store at `path`, which the first save creates.
pub fn open(path: impl AsRef<Path>, options: &StoreOptions) -> Result<Checkpoints> {
    let location = locate(path.as_ref(), &options.control)?;
    Ok(Checkpoints::new(
        if options.world_readable { location } else { location.privately() },
        options.retention,
    ))
}

/// As [`open`], for a store that must exist.
pub fn open_existing(path: impl AsRef<Path>, options: &StoreOptions) -> Result<Checkpoints> {
    locate(path.as_ref(), &options.control)?.existing_kind()?;
    open(path, options)
}

/// Saves the tensors and side files of `model` in `store`, as `step`.
pub fn save_model(
    store: &Checkpoints,
    model: impl AsRef<Path>,
    step: u64,
    open: &OpenOptions,
    options: &SaveOptions,
) -> Result<Saved> {
    store.save_model(step, &Model::find(model.as_ref(), open)?.open()?, options, &open.control)
}

/// Adds the saves of the RecSDK folder `from` to the store at `store_path`, each as its step.
pub fn import_recsdk(
    from: impl AsRef<Path>,
    store_path: impl AsRef<Path>,
    options: &ImportOptions,
) -> Result<Imported> {
    let control = &options.control;
    let store = open(store_path, &StoreOptions { control: control.clone(), ..StoreOptions::default() })?;
    weightplane_recsdk::import(&locate(from.as_ref(), control)?, &store, options)
}

/// Writes a step of the store at `store_path` as the RecSDK folder `output`.
pub fn export_recsdk(
    store_path: impl AsRef<Path>,
    output: impl AsRef<Path>,
    options: &ExportOptions,
) -> Result<Exported> {
    let control = &options.control;
    weightplane_recsdk::export(
        &locate(store_path.as_ref(), control)?,
        &locate(output.as_ref(), control)?,
        options,
    )
}
