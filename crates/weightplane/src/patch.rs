//! Exact patches between two versions of a model.
//!
//! ```
//! use std::collections::BTreeMap;
//!
//! use weightplane::{Dtype, Tensor, patch};
//!
//! let model = |bytes| Tensor::new(Dtype::U8, &[3], bytes).map(|it| BTreeMap::from([("w".to_owned(), it)]));
//! let (mut replica, new) = (model(vec![1, 2, 3])?, model(vec![1, 2, 4])?);
//! let bytes = patch::make(&replica, &new, &Default::default())?;
//!
//! let step = patch::Patch::from_bytes(bytes)?.into();
//! patch::apply(&mut replica, &step, &Default::default())?;
//! assert_eq!(replica["w"].bytes()?, [1, 2, 4]);
//! assert!(patch::apply(&mut replica, &step, &Default::default()).is_err());
//! # Ok::<(), weightplane::Error>(())
//! ```

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use weightplane_base::{Control, Result};
use weightplane_delta::patch::{self, Patched};
pub use weightplane_delta::patch::{Applied, Made, Patch, PatchError, Receivers, Share, Summary};
use weightplane_formats::{Written, write_model};
use weightplane_plan::{FileSink, MemorySource, Plan, Stream, Target, Wanted, execute};
use weightplane_shard::Families;
use weightplane_storage::{Blob, EntryKind, Output, TEXT_LIMIT};
use weightplane_tensor::Tensor;

use crate::open::{Model, locate};
use crate::write::write_options;
use crate::{LayoutOptions, OpenOptions, Size, UsageError};

/// More of a patch's file than this waits in the temporary folder until it is written.
const FILE_IN_MEMORY: u64 = 32 << 20;

/// Options of [`make`] and [`make_file`].
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct MakeOptions {
    /// How to read the models. Tensors in memory need a config to be cut by `tp` or `ep`.
    pub open: OpenOptions,
    /// The receivers' layouts, at whose boundaries tiles are cut.
    pub layouts: Vec<LayoutOptions>,
    /// Replace earlier output.
    pub force: bool,
}

/// The part of a model that a receiver holds. The default is all of it.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct ShareOptions {
    /// How the model is divided.
    pub layout: LayoutOptions,
    /// The receiver's rank.
    pub rank: Option<usize>,
    /// A `config.json` to use, where the sender gave none or in place of that.
    pub config: Option<PathBuf>,
}

/// Options of [`apply`].
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct ApplyOptions {
    /// What the tensors are of the model.
    pub share: ShareOptions,
    /// Refuse a patch that adds, removes or reshapes tensors.
    pub fixed_names: bool,
    /// Watches and stops the job. Once writing has begun, it is not stopped.
    #[serde(skip)]
    pub control: Control,
}

/// Options of [`apply_file`].
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct ApplyFileOptions {
    /// How to read the base.
    pub open: OpenOptions,
    /// The most tensor bytes in one file of a folder; 50 GB if not given.
    pub max_shard_size: Option<Size>,
    /// Replace earlier output.
    pub force: bool,
}

/// What [`make_file`] wrote.
#[derive(Clone, Debug, Serialize)]
pub struct PatchReport {
    /// The file.
    pub output: String,
    /// What it does.
    #[serde(flatten)]
    pub summary: Summary,
}

/// Those of `layouts` that divide a model.
pub fn receivers(layouts: &[LayoutOptions], control: &Control) -> Result<Vec<Receivers>> {
    let mut all = Vec::new();
    for layout in layouts {
        let families =
            layout.families.as_ref().map(|path| Families::read(&locate(path, control)?)).transpose()?;
        all.extend(
            layout
                .scheme(control)?
                .map(|scheme| Receivers { scheme, families: families.unwrap_or_default() }),
        );
    }
    Ok(all)
}

fn read_config(path: Option<&PathBuf>, control: &Control) -> Result<Option<Vec<u8>>> {
    path.map(|path| locate(path, control)?.open()?.read_all(TEXT_LIMIT)).transpose()
}

impl ShareOptions {
    /// The share, unless it is the whole model.
    pub fn resolve(&self, control: &Control) -> Result<Option<Share>> {
        match (receivers(std::slice::from_ref(&self.layout), control)?.pop(), self.rank) {
            (Some(receivers), Some(rank)) => {
                Ok(Some(Share { receivers, rank, config: read_config(self.config.as_ref(), control)? }))
            }
            (Some(_), None) => Err(UsageError::NoShareRank.into()),
            (None, Some(_)) => Err(UsageError::NoScheme.into()),
            (None, None) => Ok(None),
        }
    }
}

/// The patch that turns the tensors `old` into `new`. They may be strided and may share memory.
pub fn make<'a>(
    old: impl IntoIterator<Item = (impl Into<String>, &'a Tensor)>,
    new: impl IntoIterator<Item = (impl Into<String>, &'a Tensor)>,
    options: &MakeOptions,
) -> Result<Vec<u8>> {
    make_in_parts(old, new, options)?.read_all(u64::MAX)
}

/// As [`make`], for a caller that has a buffer of its own to [copy the patch to](Made::copy_to).
pub fn make_in_parts<'a>(
    old: impl IntoIterator<Item = (impl Into<String>, &'a Tensor)>,
    new: impl IntoIterator<Item = (impl Into<String>, &'a Tensor)>,
    options: &MakeOptions,
) -> Result<Made> {
    let control = &options.open.control;
    let old =
        MemorySource::new(old.into_iter().map(|(name, tensor)| (name.into(), tensor)), BTreeMap::new())?;
    let new =
        MemorySource::new(new.into_iter().map(|(name, tensor)| (name.into(), tensor)), BTreeMap::new())?;
    let config = read_config(options.open.config.as_ref(), control)?;
    patch::make([&old, &new], &receivers(&options.layouts, control)?, config, u64::MAX, control)
}

/// Writes the patch that turns the model `old` into `new`, with their side files and metadata.
pub fn make_file(
    old: impl AsRef<Path>,
    new: impl AsRef<Path>,
    output: impl AsRef<Path>,
    options: &MakeOptions,
) -> Result<PatchReport> {
    let control = &options.open.control;
    let (location, layouts) = (locate(output.as_ref(), control)?, receivers(&options.layouts, control)?);
    let (old, new) = (
        Model::find(old.as_ref(), &options.open)?.open()?,
        Model::find(new.as_ref(), &options.open)?.open()?,
    );
    let mut inputs = [&old.catalog.inputs[..], &new.catalog.inputs].concat();
    options.layouts.iter().try_for_each(|layout| layout.inputs(control).map(|own| inputs.extend(own)))?;
    let output = Output {
        location: &location,
        kind: EntryKind::File,
        force: options.force,
        inputs: &inputs,
        is_earlier_output: &|_| false,
    };
    output.check()?;
    let made = patch::make([&old, &new], &layouts, None, FILE_IN_MEMORY, control)?;

    let (summary, source, stage) = (made.summary.clone(), made.into_source()?, output.stage()?);
    let (plan, sink) = (
        Plan::new(vec![Stream::from_iter(Wanted::everything(&source.catalog))]),
        FileSink(stage.create("", summary.bytes)?),
    );
    execute(&source, &plan, vec![Target::Sink(&sink)], "writing", control)?;
    stage.commit()?;
    Ok(PatchReport { output: location.to_string(), summary })
}

/// The patch in the file or at the URL `path`. Only its header is read now.
pub fn open(path: impl AsRef<Path>, control: &Control) -> Result<Arc<Patch>> {
    Patch::open(locate(path.as_ref(), control)?.open()?).map(Arc::new)
}

/// Turns `tensors`, the base of `patch` or one rank's share of it, into its result, in place.
///
/// Every tile is checked first, so the wrong base or a damaged patch changes nothing. Only a file that
/// fails when it is read a second time gives [`PartialWrite`](crate::ErrorKind::PartialWrite).
pub fn apply(
    tensors: &mut BTreeMap<String, Tensor>,
    patch: &Arc<Patch>,
    options: &ApplyOptions,
) -> Result<Applied> {
    let share = options.share.resolve(&options.control)?;
    patch::apply(tensors, patch, share.as_ref(), options.fixed_names, &options.control)
}

/// Writes the model that the file `patch` makes of `old`, in the format that the name of `output` asks for.
pub fn apply_file(
    old: impl AsRef<Path>,
    patch: impl AsRef<Path>,
    output: impl AsRef<Path>,
    options: &ApplyFileOptions,
) -> Result<Written> {
    let control = &options.open.control;
    let (output, opened) = (locate(output.as_ref(), control)?, open(&patch, control)?);
    let mut patched =
        Patched::model(Arc::new(Model::find(old.as_ref(), &options.open)?.open()?), opened, control)?;
    patched.catalog.inputs.push(locate(patch.as_ref(), control)?);
    write_model(&patched, &output, &write_options(options.force, options.max_shard_size), control)
}
