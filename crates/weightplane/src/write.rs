//! The calls that write a whole model.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;
use weightplane_base::{Control, Result};
use weightplane_formats::{WriteOptions, Written, write_model};
use weightplane_plan::MemorySource;
use weightplane_shard::bundle::{Bundle, BundleSet};
use weightplane_tensor::Tensor;

use crate::Size;
use crate::open::locate;

/// Options of [`merge`].
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct MergeOptions {
    /// The most tensor bytes in one file of a folder; 50 GB if not given.
    pub max_shard_size: Option<Size>,
    /// Replace earlier output.
    pub force: bool,
    /// Watches and stops the job.
    #[serde(skip)]
    pub control: Control,
}

/// Options of [`save`].
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct SaveOptions {
    /// Free text for the file's header.
    pub metadata: BTreeMap<String, String>,
    /// The most tensor bytes in one file of a folder; 50 GB if not given.
    pub max_shard_size: Option<Size>,
    /// Replace earlier output.
    pub force: bool,
    /// Watches and stops the job.
    #[serde(skip)]
    pub control: Control,
}

pub(crate) fn write_options(force: bool, max_shard_size: Option<Size>) -> WriteOptions {
    WriteOptions { force, max_shard_size: max_shard_size.map(|size| size.0) }
}

/// Joins a set of bundles into the model that they were split from. Each of `bundles` is one bundle
/// or a folder of them. `output` is a folder that transformers loads, or one file.
pub fn merge(
    bundles: &[impl AsRef<Path>],
    output: impl AsRef<Path>,
    options: &MergeOptions,
) -> Result<Written> {
    let control = &options.control;
    let inputs: Vec<_> = bundles.iter().map(|path| locate(path.as_ref(), control)).collect::<Result<_>>()?;
    let output = locate(output.as_ref(), control)?;
    let set = BundleSet::gather(&inputs, control)?;
    let source = set.open_whole(control)?;
    set.bundles().iter().try_for_each(Bundle::check_small_files)?;
    write_model(&source, &output, &write_options(options.force, options.max_shard_size), control)
}

/// Writes `tensors` to one file or to a model's folder. They may be strided and may share memory.
pub fn save<'a>(
    tensors: impl IntoIterator<Item = (impl Into<String>, &'a Tensor)>,
    output: impl AsRef<Path>,
    options: &SaveOptions,
) -> Result<Written> {
    let output = locate(output.as_ref(), &options.control)?;
    let named = tensors.into_iter().map(|(name, tensor)| (name.into(), tensor));
    let source = MemorySource::new(named, options.metadata.clone())?;
    write_model(&source, &output, &write_options(options.force, options.max_shard_size), &options.control)
}
