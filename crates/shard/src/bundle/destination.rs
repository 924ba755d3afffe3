//! Where bundles may be written, and what they may replace.

use weightplane_base::{Control, Result};
use weightplane_formats::{holds_model, index, side_files};
use weightplane_plan::Catalog;
use weightplane_storage::{Entry, EntryKind, Location, Output, StorageError};

use super::set::{bundles_in, check_one_scheme};
use super::{
    Bundle, BundleError, CHECKSUMS, FOLDER_SUFFIX, MANIFEST, MODEL, Manifest, TOPOLOGY, WEIGHTS, folder_name,
};
use crate::Layout;

/// What errors call the bundle that is being written.
pub(super) const NEW_BUNDLE: &str = "the new bundle";

/// Where bundles go.
pub struct Destination<'a> {
    /// The folder of bundles.
    pub folder: &'a Location,
    /// Write only this rank's bundle, beside any that are there.
    pub only: Option<usize>,
    /// Replace earlier output.
    pub force: bool,
}

impl Destination<'_> {
    /// Fails if [`write`](super::write) would refuse to write here, as far as can be told without
    /// reading the model.
    pub fn check(&self, catalog: &Catalog, layout: &Layout<'_>, control: &Control) -> Result<()> {
        self.with_output(catalog, layout, |output| output.check())?;
        self.check_neighbours(layout, control).map(drop)
    }

    /// Fails unless a lone bundle of `layout` may lie beside what is in the folder. Returns the
    /// bundles that it must agree with.
    pub(super) fn check_neighbours(&self, layout: &Layout<'_>, control: &Control) -> Result<Vec<Bundle>> {
        if self.only.is_none() || self.folder.kind()? != Some(EntryKind::Folder) {
            return Ok(Vec::new());
        }
        if holds_model(self.folder)? || Bundle::find(self.folder, EntryKind::Folder)?.is_some() {
            return Err(BundleError::AmongWeights { folder: self.folder.to_string() }.into());
        }
        let neighbours = self.neighbours(control)?;
        for bundle in &neighbours {
            check_one_scheme(
                (&bundle.location.to_string(), &bundle.manifest.set.scheme),
                (NEW_BUNDLE, layout.summary()),
            )?;
        }
        Ok(neighbours)
    }

    /// The bundles that a lone one must agree with. `force` lets a set be replaced one at a time.
    pub(super) fn neighbours(&self, control: &Control) -> Result<Vec<Bundle>> {
        if self.only.is_some() && !self.force { bundles_in(self.folder, control) } else { Ok(Vec::new()) }
    }

    pub(super) fn with_output<T>(
        &self,
        catalog: &Catalog,
        layout: &Layout<'_>,
        then: impl FnOnce(Output<'_>) -> Result<T>,
    ) -> Result<T> {
        let location = &match self.only {
            None => self.folder.clone(),
            Some(_) if self.folder.kind()? == Some(EntryKind::File) => {
                return Err(StorageError::IsAFile { path: self.folder.to_string() }.into());
            }
            Some(rank) => self.folder.join(&folder_name(&layout.workers()[rank])),
        };
        let is_earlier_output = |entry: &Entry| match (self.only, entry.name.split_once('/')) {
            (Some(_), _) => is_part_of(location, &entry.name, entry.kind, catalog),
            (None, Some((bundle, name))) => is_part_of(&location.join(bundle), name, entry.kind, catalog),
            (None, None) => entry.kind == EntryKind::Folder && entry.name.ends_with(FOLDER_SUFFIX),
        };
        then(Output {
            location,
            kind: EntryKind::Folder,
            force: self.force,
            inputs: &catalog.inputs,
            is_earlier_output: &is_earlier_output,
        })
    }
}

/// Whether a split writes `name` in a `bundle`. It goes by names where it can, so that a damaged
/// bundle can be replaced.
fn is_part_of(bundle: &Location, name: &str, kind: EntryKind, catalog: &Catalog) -> bool {
    let is_listed = |name: &str| {
        Manifest::read(&bundle.join(MODEL).join(MANIFEST))
            .is_ok_and(|manifest| manifest.files.contains_key(name))
    };
    match (name.split_once('/'), kind) {
        (None, EntryKind::File) => name == TOPOLOGY,
        (None, EntryKind::Folder) => name == MODEL,
        (Some((_, name)), EntryKind::Folder) => {
            side_files::is_side_folder(&Entry { name: name.into(), kind })
        }
        (Some((_, name)), EntryKind::File) => {
            [WEIGHTS, CHECKSUMS, MANIFEST, index::FILE_NAME].contains(&name)
                || side_files::is_side_file(name)
                || (side_files::may_be_side_file(name)
                    && (catalog.side_file(name).is_some() || is_listed(name)))
        }
    }
}
