//! The one place that turns a MODEL into a source.

use std::path::{Path, PathBuf};

use serde::Deserialize;
use weightplane_base::{Control, Result};
use weightplane_checkpoint::{CheckpointError, Checkpoints, Version};
use weightplane_formats::side_files;
use weightplane_plan::StoredSource;
use weightplane_shard::bundle::{Bundle, BundleSet};
use weightplane_storage::Location;

use crate::UsageError;

/// How to read a model.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct OpenOptions {
    /// The dotted path of the weights inside a nested file, such as `model`.
    pub key: Option<String>,
    /// A `config.json` to use, where the model has none or in place of its own.
    pub config: Option<PathBuf>,
    /// Watches and stops the job.
    #[serde(skip)]
    pub control: Control,
}

pub(crate) fn locate(path: &Path, control: &Control) -> Result<Location> {
    if path.as_os_str().is_empty() {
        return Err(UsageError::EmptyPath.into());
    }
    Location::parse(path, control)
}

/// The store and version that `path` names, if it is `STORE@STEP` or `STORE@latest` and not a name as it stands.
fn find_version(path: &Path, control: &Control) -> Result<Option<(Location, Version)>> {
    let parts =
        path.to_str().filter(|text| !text.starts_with("hf://")).and_then(|text| text.rsplit_once('@'));
    let Some((store, step)) = parts.filter(|(_, step)| *step == "latest" || step.parse::<u64>().is_ok())
    else {
        return Ok(None);
    };
    if locate(path, control)?.kind()?.is_some() {
        return Ok(None);
    }
    let location = locate(store.as_ref(), control)?;
    location.existing_kind()?;
    let version =
        Checkpoints::new(location.clone(), Default::default()).version(step.parse().ok(), control)?;
    Ok(Some((location, version)))
}

/// A MODEL that has been found. Of bundles, only the manifests have been read.
pub(crate) struct Model<'a> {
    pub(crate) location: Location,
    pub(crate) bundles: Option<BundleSet>,
    version: Option<Version>,
    options: &'a OpenOptions,
}

impl<'a> Model<'a> {
    pub(crate) fn find(path: &Path, options: &'a OpenOptions) -> Result<Self> {
        Self::find_with(path, options, |location| BundleSet::find(location, &options.control))
    }

    /// As [`find`](Self::find), with another way to look for bundles.
    pub(crate) fn find_with(
        path: &Path,
        options: &'a OpenOptions,
        find_bundles: impl FnOnce(&Location) -> Result<Option<BundleSet>>,
    ) -> Result<Self> {
        if let Some((location, version)) = find_version(path, &options.control)? {
            return Ok(Self { location, bundles: None, version: Some(version), options });
        }
        let location = locate(path, &options.control)?;
        if Checkpoints::is_at(&location)? {
            return Err(CheckpointError::NotAModel { store: location.to_string() }.into());
        }
        let bundles = find_bundles(&location)?;
        if bundles.is_some() && options.key.is_some() {
            return Err(UsageError::KeyInBundles { model: location.to_string() }.into());
        }
        Ok(Self { location, bundles, version: None, options })
    }

    /// The bundle that was named, if just one was.
    pub(crate) fn lone_bundle(&self) -> Option<&Bundle> {
        self.bundles.as_ref()?.lone()
    }

    /// What was named: one bundle opens as its worker's share.
    pub(crate) fn open(&self) -> Result<StoredSource> {
        match self.lone_bundle() {
            Some(bundle) => self.with_config(bundle.open_share()?),
            None => self.open_whole(),
        }
    }

    /// The whole model, for which every bundle must be there.
    pub(crate) fn open_whole(&self) -> Result<StoredSource> {
        let mut source = match (&self.bundles, &self.version) {
            (_, Some(version)) => version.as_model(self.options.key.as_deref(), &self.options.control)?,
            (Some(bundles), _) => bundles.open_whole(&self.options.control)?,
            _ => {
                let options = weightplane_formats::OpenOptions {
                    key: self.options.key.clone(),
                    control: self.options.control.clone(),
                };
                weightplane_formats::open(&self.location, &options)?
            }
        };
        source.catalog.selection.clone_from(&self.options.key);
        self.with_config(source)
    }

    fn with_config(&self, mut source: StoredSource) -> Result<StoredSource> {
        if let Some(config) = &self.options.config {
            let config = locate(config, &self.options.control)?;
            config.existing_kind()?;
            side_files::set(&mut source.catalog, side_files::CONFIG, config);
        }
        Ok(source)
    }
}
