use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};
use weightplane_base::Result;
use weightplane_shard::bundle::{self, Destination};
use weightplane_shard::{Layout, SchemeSummary};
use weightplane_storage::StorageError;

use crate::layout::Who;
use crate::open::{Model, locate};
use crate::{LayoutOptions, OpenOptions, TensorSummary, UsageError};

/// Options of [`split`].
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct SplitOptions {
    /// How to read the model.
    pub open: OpenOptions,
    /// How to divide it.
    pub layout: LayoutOptions,
    /// Write only this worker's bundle, beside any that are there.
    pub worker: Option<String>,
    /// Report who gets what, and write nothing.
    pub dry_run: bool,
    /// Replace earlier output.
    pub force: bool,
}

/// What [`split`] wrote, or would write.
#[derive(Clone, Debug, Serialize)]
pub struct Split {
    /// The model that was read.
    pub model: String,
    /// The folder of bundles.
    pub output: String,
    /// Whether nothing was written.
    pub dry_run: bool,
    /// How the model was divided.
    pub scheme: SchemeSummary,
    /// The id of the set of bundles, if it is known.
    pub set: Option<String>,
    /// The bundles, by rank.
    pub bundles: Vec<BundleSummary>,
    /// What the model had that the bundles have not.
    pub left_out: Vec<String>,
    /// The small plain values among that.
    pub values: BTreeMap<String, serde_json::Value>,
}

/// One worker's share.
#[derive(Clone, Debug, Serialize)]
pub struct BundleSummary {
    /// The worker's name.
    pub worker: String,
    /// Its rank.
    pub rank: usize,
    /// Its bundle's name within the output.
    pub folder: String,
    /// Its layers, as ranges.
    pub layers: Vec<String>,
    /// Its tensors outside those layers.
    pub other_tensors: Vec<String>,
    /// The number of its tensors.
    pub tensors: usize,
    /// Their size.
    pub bytes: u64,
    /// In a dry run, every piece that it would hold.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pieces: Option<Vec<TensorSummary>>,
}

/// Divides `model` into one bundle for each worker, in the folder `output`. The model may itself be
/// a set of bundles. A dry run may have an empty `output`.
pub fn split(model: impl AsRef<Path>, output: impl AsRef<Path>, options: &SplitOptions) -> Result<Split> {
    let (control, output) = (&options.open.control, output.as_ref());
    let scheme = options.layout.scheme(control)?.ok_or(UsageError::NoScheme)?;
    let folder =
        if options.dry_run && output.as_os_str().is_empty() { None } else { Some(locate(output, control)?) };
    let model = Model::find(model.as_ref(), &options.open)?;
    let mut source = model.open_whole()?;
    source.catalog.inputs.extend(options.layout.inputs(control)?);
    let catalog = &source.catalog;
    let layout = Layout::new(catalog, &scheme, &options.layout.families(&model, control)?)?;
    let only =
        options.worker.as_deref().map(|name| Who::Worker(name).rank_among(layout.workers())).transpose()?;

    let summarise = |rank: usize| {
        let (worker, stage, share) = (&layout.workers()[rank], layout.stage(rank), layout.share(rank)?);
        let piece = |wanted: &weightplane_plan::Wanted| {
            let info = &catalog.tensors[wanted.tensor];
            TensorSummary::of_piece(&info.name, info.dtype, &info.shape, &wanted.piece)
        };
        Ok(BundleSummary {
            worker: worker.clone(),
            rank,
            folder: bundle::folder_name(worker),
            layers: stage.layers(),
            other_tensors: stage.other_tensors(catalog),
            tensors: share.len(),
            bytes: share.iter().fold(0, |sum, wanted| wanted.bytes.saturating_add(sum)),
            pieces: options.dry_run.then(|| share.iter().map(piece).collect()),
        })
    };
    let bundles = only
        .map_or(0..layout.workers().len(), |rank| rank..rank + 1)
        .map(summarise)
        .collect::<Result<_>>()?;

    let mut set = None;
    if let Some(folder) = &folder {
        // One bundle would replace nothing there, but would make the folder two things at once.
        if folder.is_same_as(&model.location) {
            return Err(StorageError::OutputIsInput {
                output: folder.to_string(),
                input: catalog.name.clone(),
            }
            .into());
        }
        let destination = Destination { folder, only, force: options.force };
        if options.dry_run {
            destination.check(catalog, &layout, control)?;
        } else {
            set = bundle::write(&source, &layout, &destination, control)?.id;
        }
    }
    Ok(Split {
        model: catalog.name.clone(),
        output: output.display().to_string(),
        dry_run: options.dry_run,
        scheme: scheme.summary(),
        set,
        bundles,
        left_out: catalog.left_out.clone(),
        values: catalog.values.clone(),
    })
}
