use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use serde::Deserialize;
use weightplane_base::Result;
use weightplane_plan::{Source, StoredSource, Wanted};
use weightplane_shard::bundle::BundleSet;
use weightplane_shard::{Layout, Renumbered, Scheme};
use weightplane_tensor::{Device, Tensor};

use crate::layout::Who;
use crate::open::Model;
use crate::{LayoutOptions, OpenOptions, UsageError};

/// Options of [`load`] and [`load_into`]. With no layout and no rank, all of the model is loaded.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct LoadOptions {
    /// How to read the model.
    pub open: OpenOptions,
    /// How the model is divided. For bundles, the default is how they were split.
    pub layout: LayoutOptions,
    /// The rank whose share to load.
    pub rank: Option<usize>,
    /// The worker whose share to load, in place of its rank.
    pub worker: Option<String>,
    /// Where [`load`] puts the tensors.
    #[serde(skip)]
    pub device: Device,
    /// Called before anything is read, if no key was given and the load leaves out tensors or arrays
    /// that may be weights. An optimizer's, a scheduler's and a training loop's state do not count.
    #[serde(skip)]
    pub on_passed_over: Option<OnPassedOver>,
}

/// Takes the names of what a load leaves out.
pub type OnPassedOver = Arc<dyn Fn(&[String]) + Send + Sync>;

/// Reads `model`, or one rank's share of it, into new tensors.
pub fn load(model: impl AsRef<Path>, options: &LoadOptions) -> Result<BTreeMap<String, Tensor>> {
    // Before a download, which would be in vain.
    weightplane_cuda::Stream::of(options.device)?;
    load_by(model.as_ref(), options, |source, pieces| {
        weightplane_plan::load_on(source, pieces, options.device, &options.open.control)
    })
}

/// As [`load`], but whole tensors and runs of rows in local safetensors files are mapped, not copied.
/// They are read on first use and shared with other processes; writing to one copies its pages.
///
/// # Safety
/// The model's files must not be written in place or truncated while any of the tensors lives.
/// Removing or replacing them, as Weightplane does, is safe.
pub unsafe fn load_mapped(
    model: impl AsRef<Path>,
    options: &LoadOptions,
) -> Result<BTreeMap<String, Tensor>> {
    if options.device != Device::Cpu {
        return Err(UsageError::MappedOnGpu.into());
    }
    // SAFETY: the caller keeps the files as they are.
    load_by(model.as_ref(), options, |source, pieces| unsafe {
        weightplane_plan::load_mapped(source, pieces, &options.open.control)
    })
}

fn load_by(
    model: &Path,
    options: &LoadOptions,
    read: impl FnOnce(&dyn Source, Vec<Wanted>) -> Result<Vec<Tensor>>,
) -> Result<BTreeMap<String, Tensor>> {
    with_share(model, options, |source, pieces| {
        let names: Vec<_> =
            pieces.iter().map(|wanted| source.catalog().tensors[wanted.tensor].name.clone()).collect();
        Ok(names.into_iter().zip(read(source, pieces)?).collect())
    })
}

/// Reads `model`, or one rank's share of it, into the existing tensors of the same names.
///
/// Names, dtypes and shapes must match exactly, and are checked before anything is written. A
/// failure after that has the kind [`PartialWrite`](crate::ErrorKind::PartialWrite).
pub fn load_into<'a, Name: AsRef<str> + ?Sized + 'a>(
    model: impl AsRef<Path>,
    targets: impl IntoIterator<Item = (&'a Name, &'a mut Tensor)>,
    options: &LoadOptions,
) -> Result<()> {
    let mut targets: Vec<_> = targets.into_iter().map(|(name, tensor)| (name.as_ref(), tensor)).collect();
    with_share(model.as_ref(), options, |source, pieces| {
        weightplane_plan::load_into(source, &pieces, &mut targets, &options.open.control)
    })
}

/// Calls `read` with the pieces that the options ask for, and a source that has them.
fn with_share<T>(
    path: &Path,
    options: &LoadOptions,
    read: impl FnOnce(&dyn Source, Vec<Wanted>) -> Result<T>,
) -> Result<T> {
    let control = &options.open.control;
    let scheme = options.layout.scheme(control)?;
    let who = match (options.rank, &options.worker) {
        (Some(_), Some(_)) => return Err(UsageError::RankAndWorker.into()),
        (None, None) if scheme.is_some() => return Err(UsageError::NoRank.into()),
        (rank, worker) => rank.map(Who::Rank).or(worker.as_deref().map(Who::Worker)),
    };
    let read = |source: &dyn Source, pieces| {
        let names = &source.catalog().passed_over;
        if let Some(tell) = options.on_passed_over.as_ref().filter(|_| !names.is_empty()) {
            tell(names);
        }
        read(source, pieces)
    };
    let is_stored_layout = |bundles: &&BundleSet| match &scheme {
        None => true,
        Some(Scheme::Topology(_)) => false,
        Some(scheme) => options.layout.families.is_none() && scheme.summary() == bundles.record().scheme,
    };
    let model = Model::find_with(path, &options.open, |location| match options.rank {
        Some(rank) => BundleSet::find_for(location, rank, |bundles| is_stored_layout(&bundles), control),
        None => BundleSet::find(location, control),
    })?;
    let source: StoredSource = match (who, model.bundles.as_ref().filter(is_stored_layout)) {
        (None, _) => model.open()?,
        // A machine needs only its own bundle, and reads no other.
        (Some(who), Some(bundles)) => {
            bundles.of_rank(who.rank_among(&bundles.record().workers)?)?.open_share()?
        }
        (Some(who), None) => {
            let scheme = scheme.ok_or(UsageError::NoScheme)?;
            let source = model.open_whole()?;
            let layout = Layout::new(&source.catalog, &scheme, &options.layout.families(&model, control)?)?;
            let share = layout.share(who.rank_among(layout.workers())?)?;
            return read(&Renumbered::new(&source, layout.ordered_groups()), share);
        }
    };
    let source: &dyn Source = &source;
    source.read_whole(control, || read(source, Wanted::everything(source.catalog())))
}
