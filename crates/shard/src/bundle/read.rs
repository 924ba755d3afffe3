use std::collections::BTreeMap;
use std::sync::Arc;

use smallvec::smallvec;
use weightplane_base::{Result, abridged};
use weightplane_formats::json::check_digest;
use weightplane_formats::{index, safetensors};
use weightplane_plan::{
    Catalog, Chunk, Inventory, SideFile, Signature, StoredSource, TensorInfo, match_tensors,
};
use weightplane_storage::{Blob, CheckedBlob, EntryKind, Location, TEXT_LIMIT};

use super::{BundleError, CHECKSUMS, MANIFEST, MODEL, Manifest, WEIGHTS};

/// One bundle, of which only the manifest has been read.
pub struct Bundle {
    /// The bundle as the user named it.
    pub(super) location: Location,
    /// The folder with its weights.
    folder: Location,
    /// What it says about itself.
    pub manifest: Manifest,
}

/// A bundle's weights file, checked as it is read.
pub(super) struct Weights {
    pub(super) blob: Arc<dyn Blob>,
    pub(super) metadata: BTreeMap<String, String>,
    /// Where each tensor of the manifest starts.
    pub(super) offsets: Vec<u64>,
}

impl Bundle {
    /// The bundle at `location`, if that is one's folder, its `model` folder or its weights file.
    pub(super) fn find(location: &Location, kind: EntryKind) -> Result<Option<Self>> {
        let folders = match kind {
            EntryKind::Folder => vec![location.join(MODEL), location.clone()],
            EntryKind::File if [WEIGHTS, MANIFEST].contains(&location.file_name()) => vec![location.parent()],
            EntryKind::File => Vec::new(),
        };
        for folder in folders {
            // A bundle that has lost its manifest must not pass for an ordinary, unchecked model.
            if folder.join(MANIFEST).kind()?.is_some() || folder.join(CHECKSUMS).kind()?.is_some() {
                let manifest = Manifest::read(&folder.join(MANIFEST))?;
                return Ok(Some(Self { location: location.clone(), folder, manifest }));
            }
        }
        Ok(None)
    }

    /// The worker's share as a model of its own: each piece is a whole tensor.
    pub fn open_share(&self) -> Result<StoredSource> {
        let Weights { blob, metadata, offsets } = self.open_weights()?;
        let side_files = self.side_files().map(|(name, _)| self.side_file(name)).collect();
        let catalog = Catalog {
            name: self.location.to_string(),
            metadata,
            side_files,
            inputs: self.inputs(),
            ..Catalog::default()
        };
        let tensors = self.manifest.tensors.iter().zip(offsets).map(|(record, offset)| {
            let info = TensorInfo::new(record.name.clone(), record.dtype, record.piece.shape(&record.shape))?;
            Ok((info, smallvec![Chunk::whole(0, offset)]))
        });
        StoredSource::new(Inventory { catalog, blobs: vec![blob], tensors: tensors.collect::<Result<_>>()? })
    }

    /// Checks every file other than the weights against the manifest.
    pub fn check_small_files(&self) -> Result<()> {
        self.manifest.files.keys().try_for_each(|name| self.side_file(name).read().map(drop))
    }

    pub(super) fn open_weights(&self) -> Result<Weights> {
        let manifest = &self.manifest;
        let file = self.folder.join(WEIGHTS).open()?;
        if file.size() != manifest.weights_bytes {
            let (path, found) = (file.name().into(), file.size());
            return Err(BundleError::WrongSize { path, expected: manifest.weights_bytes, found }.into());
        }
        let sums = read_checked(&self.folder.join(CHECKSUMS), &manifest.checksums)?;
        let blob = CheckedBlob::new(file, manifest.block_bytes, &sums)?;
        let header = safetensors::read_header(&blob)?;

        let stored: Vec<_> = (header.tensors.iter())
            .map(|(info, _)| Signature { name: &info.name, dtype: info.dtype, shape: info.shape.clone() })
            .collect();
        let listed: Vec<_> = (manifest.tensors.iter())
            .map(|record| Signature {
                name: &record.name,
                dtype: record.dtype,
                shape: record.piece.shape(&record.shape),
            })
            .collect();
        let (pairs, mismatches) = match_tensors(&listed, &stored);
        if !mismatches.is_empty() {
            let problem = format!("its manifest does not match it: {}", abridged(&mismatches));
            return Err(BundleError::Inconsistent { path: blob.name().into(), problem }.into());
        }
        let offsets = pairs.into_iter().flatten().map(|stored| header.tensors[stored].1).collect();
        Ok(Weights { blob: Arc::new(blob), metadata: header.metadata, offsets })
    }

    /// The names and digests of the side files.
    pub(super) fn side_files(&self) -> impl Iterator<Item = (&String, &String)> {
        self.manifest.files.iter().filter(|(name, _)| *name != index::FILE_NAME)
    }

    pub(super) fn side_file(&self, name: &str) -> SideFile {
        let (location, digest) = (self.folder.join(name), self.manifest.files[name].clone());
        SideFile::new(name, move || read_checked(&location, &digest))
    }

    pub(super) fn inputs(&self) -> Vec<Location> {
        let files =
            [WEIGHTS, CHECKSUMS, MANIFEST].into_iter().chain(self.manifest.files.keys().map(String::as_str));
        [self.location.clone()].into_iter().chain(files.map(|name| self.folder.join(name))).collect()
    }
}

fn read_checked(location: &Location, digest: &str) -> Result<Vec<u8>> {
    let blob = location.open()?;
    let bytes = blob.read_all(TEXT_LIMIT)?;
    check_digest(&bytes, digest, blob.name())?;
    Ok(bytes)
}
