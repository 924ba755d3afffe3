use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use weightplane_base::{Control, Result};
use weightplane_plan::{
    Catalog, Comparison, PlanError, Signature, Source, Wanted, match_tensors, read_through,
};
use weightplane_shard::Renumbered;
use weightplane_shard::bundle::{Bundle, Manifest};

use crate::OpenOptions;
use crate::checkpoint::{self, Body, CheckpointError, StoreOptions};
use crate::open::Model;

/// Options of [`verify`].
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct VerifyOptions {
    /// How to read the model.
    pub open: OpenOptions,
    /// A model whose tensors it must equal, bit for bit. One bundle must equal its pieces of them.
    pub against: Option<PathBuf>,
    /// The dotted path of the weights inside `against`, if that is nested.
    pub against_key: Option<String>,
}

/// What [`verify`] found to be sound.
#[derive(Clone, Debug, Serialize)]
pub struct Verified {
    /// The model.
    pub model: String,
    /// The number of its tensors.
    pub tensors: usize,
    /// Their size.
    pub bytes: u64,
    /// Whether its files have checksums. Without them, a changed value shows only against a copy.
    pub checksummed: bool,
    /// The model that it equals.
    pub against: Option<String>,
    /// For a store of checkpoints, its steps, all of which are whole.
    pub steps: Option<Vec<u64>>,
}

/// Reads all of `model` and checks its structure and checksums. Any fault is an error. For a store of
/// checkpoints it reads every kept step, and the error says which are whole.
pub fn verify(model: impl AsRef<Path>, options: &VerifyOptions) -> Result<Verified> {
    let control = &options.open.control;
    let model = match Model::find(model.as_ref(), &options.open) {
        Err(error)
            if options.against.is_none()
                && matches!(error.downcast_ref(), Some(CheckpointError::NotAModel { .. })) =>
        {
            return verify_store(model.as_ref(), control);
        }
        found => found?,
    };
    let source: &dyn Source = &model.open()?;
    let catalog = source.catalog();
    match &model.bundles {
        Some(set) => set.bundles().iter().try_for_each(Bundle::check_small_files)?,
        None => catalog.side_files.iter().try_for_each(|file| file.read().map(drop))?,
    }
    source.read_whole(control, || match &options.against {
        None => read_through(source, Wanted::everything(catalog), "verifying", control),
        Some(path) => {
            let open =
                OpenOptions { key: options.against_key.clone(), config: None, control: control.clone() };
            let other = Model::find(path, &open)?;
            let lone = model.lone_bundle().filter(|_| other.lone_bundle().is_none());
            compare(source, lone.map(|bundle| &bundle.manifest), &other.open()?, control)
        }
    })?;
    Ok(Verified {
        model: catalog.name.clone(),
        tensors: catalog.tensors.len(),
        bytes: catalog.bytes(),
        checksummed: model.bundles.is_some() || source.blobs().all(|blob| blob.has_checksums()),
        against: options.against.as_ref().map(|path| path.display().to_string()),
        steps: None,
    })
}

fn verify_store(path: &Path, control: &Control) -> Result<Verified> {
    let store =
        checkpoint::open(path, &StoreOptions { control: control.clone(), ..StoreOptions::default() })?;
    let (model, steps) = (path.display().to_string(), store.verify(control)?);
    if steps.iter().any(|health| health.fault.is_some()) {
        return Err(CheckpointError::Damaged { store: model, steps }.into());
    }
    let latest = store.version(None, control)?;
    let tensors =
        latest.items().iter().filter(|item| !item.is_file && !matches!(item.body, Body::Value(_))).count();
    let steps = steps.iter().map(|health| health.step).collect();
    Ok(Verified { model, tensors, bytes: latest.record.total_bytes, checksummed: true, against: None, steps })
}

/// Compares `found` with `expected`, or with the pieces of it that the manifest of a `share` lists.
fn compare(
    found: &dyn Source,
    share: Option<&Manifest>,
    expected: &dyn Source,
    control: &Control,
) -> Result<()> {
    let theirs = expected.catalog();
    let mut own = signatures(found.catalog());
    let records = share.map_or(&[][..], |manifest| &manifest.tensors);
    for (signature, record) in own.iter_mut().zip(records) {
        signature.shape = record.shape.clone();
    }
    let (pairs, mut mismatches) = match_tensors(&own, &signatures(theirs));
    if share.is_some() {
        mismatches.retain(|mismatch| !matches!(mismatch, weightplane_plan::Mismatch::Missing { .. }));
    }

    let mut group_sizes = BTreeMap::new();
    let mut counterparts = Vec::new();
    for (index, tensor) in pairs.into_iter().enumerate() {
        let record = records.get(index);
        group_sizes.extend(tensor.zip(record.and_then(|record| record.group_size).map(u64::from)));
        let piece = record.map(|record| record.piece.clone()).unwrap_or_default();
        counterparts.push(tensor.map(|tensor| Wanted::piece(theirs, tensor, piece)).transpose()?);
    }
    let counterparts: Vec<_> = counterparts.iter().map(Option::as_ref).collect();
    let run = || Comparison::run(found, &Renumbered::new(expected, group_sizes), &counterparts, control);
    mismatches.extend(if share.is_some() { run() } else { expected.read_whole(control, run) }?);
    if mismatches.is_empty() {
        return Ok(());
    }
    Err(PlanError::Mismatch {
        found: found.catalog().name.clone(),
        expected: theirs.name.clone(),
        mismatches,
    }
    .into())
}

fn signatures(catalog: &Catalog) -> Vec<Signature<'_>> {
    Wanted::everything(catalog).iter().map(|wanted| wanted.signature(catalog)).collect()
}
