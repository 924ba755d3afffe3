//! The files that `torch.save` writes.

mod archive;
mod dtype;
mod error;
mod left_out;
mod legacy;
mod signs;
mod tree;
mod view;
mod write;

use std::ops::Range;
use std::sync::Arc;

use smallvec::smallvec;
use weightplane_base::Result;
use weightplane_plan::{Catalog, Chunk, Inventory, TensorInfo};
use weightplane_storage::Blob;
use weightplane_tensor::{Dtype, Piece, Shape};

use self::archive::Archive;
pub use self::error::TorchError;
use self::signs::SignsFlipped;
pub(crate) use self::view::Subject;
use self::view::{Storage, View};
pub(crate) use self::write::{Root, stream};
use crate::pickle::{Pickle, Value};
use crate::region::Region;
use crate::select::{Selection, select};
use crate::zip::{self, CrcBlob, Entry};

/// The most plain values that are kept for reports.
const MAX_VALUES: usize = 64;

/// Whether a file that starts with `start` is in this format.
pub(crate) fn is_start(start: &[u8]) -> bool {
    start.starts_with(zip::MAGIC) || legacy::is_start(start)
}

/// A tensor, found in a file.
pub(crate) struct Located {
    pub(crate) dtype: Dtype,
    pub(crate) shape: Shape,
    /// The storage that it is a view of.
    pub(crate) storage: Entry,
    /// In bytes from the start of the storage.
    offset: u64,
    strides: Option<Box<[u64]>>,
    flipped_bytes: u8,
}

impl Located {
    fn new(
        subject: Subject<'_>,
        value: Value<'_>,
        find: impl Fn(Storage<'_>) -> Option<Entry>,
    ) -> Result<Self> {
        let View { storage, dtype, shape, offset, strides, flipped_bytes } = subject.view(value)?;
        let entry = find(storage).ok_or_else(|| subject.damaged("has no storage in the file"))?;
        if entry.len != storage.bytes {
            return Err(subject.damaged("has a storage of another size than it says"));
        }
        Ok(Self { dtype, shape, storage: entry, offset, strides, flipped_bytes })
    }

    /// The one tensor that the zip in `region` holds.
    pub(crate) fn only_tensor(region: &Region<'_>, tensor: &str) -> Result<Self> {
        let subject = Subject { path: region.name(), tensor };
        let archive = Archive::open(region)?;
        Self::new(subject, Pickle::parse(&archive.pickle, subject.path)?.root(), |storage| {
            archive.find(storage)
        })
    }

    /// Whether `other` has the same values, as far as CRCs can tell.
    pub(crate) fn is_replica_of(&self, other: &Self) -> bool {
        let contents = |it: &Self| (it.storage.crc, it.storage.len, it.offset, it.flipped_bytes);
        contents(self) == contents(other) && (&self.shape, &self.strides) == (&other.shape, &other.strides)
    }

    /// Where `piece` is, given that this tensor is that piece and is in the blob at `blob` of `blobs`.
    pub(crate) fn chunk(&self, piece: Piece, mut blob: usize, blobs: &mut Vec<Arc<dyn Blob>>) -> Chunk {
        let (offset, flipped_bytes) = (self.storage.offset + self.offset, self.flipped_bytes);
        if flipped_bytes != 0 {
            let (file, element_bytes) = (blobs[blob].clone(), self.dtype.bits() / 8);
            blob = blobs.len();
            blobs.push(Arc::new(SignsFlipped { file, start: offset, element_bytes, flipped_bytes }));
        }
        Chunk { piece, blob, offset, strides: self.strides.clone() }
    }
}

/// Adds the tensors under `key` of the `torch.save` file that is `range` of `blob`.
pub(crate) fn add_file(
    inventory: &mut Inventory,
    blob: &Arc<dyn Blob>,
    range: Range<u64>,
    key: Option<&str>,
) -> Result<()> {
    let region = Region::open(&**blob, range)?;
    let (path, catalog) = (region.name(), &mut inventory.catalog);
    let tensors = if legacy::is_start(&region.head) {
        legacy::read(&region, |saved, places| {
            read_weights(catalog, saved, path, key, |storage| places.get(storage.key).copied())
        })?
    } else {
        let archive = Archive::open(&region)?;
        let saved = Pickle::parse(&archive.pickle, path)?;
        read_weights(catalog, &saved, path, key, |storage| archive.find(storage))?
    };
    mark_as_torch(catalog);
    let storages = tensors.iter().map(|(_, tensor)| tensor.storage).collect();
    let blob = inventory.add_blob(Arc::new(CrcBlob::new(blob.clone(), storages)));
    inventory.tensors.reserve(tensors.len());
    for (name, tensor) in tensors {
        let info = TensorInfo::new(name, tensor.dtype, tensor.shape.clone())?;
        inventory.tensors.push((info, smallvec![tensor.chunk(Piece::WHOLE, blob, &mut inventory.blobs)]));
    }
    Ok(())
}

/// The metadata that says a safetensors file has torch's conventions. Older transformers need it.
pub(crate) const FORMAT_METADATA: (&str, &str) = ("format", "pt");

pub(crate) fn mark_as_torch(catalog: &mut Catalog) {
    catalog.metadata.insert(FORMAT_METADATA.0.into(), FORMAT_METADATA.1.into());
}

/// Finds the weights, and notes in `catalog` what else was saved.
fn read_weights(
    catalog: &mut Catalog,
    saved: &Pickle<'_>,
    path: &str,
    key: Option<&str>,
    find: impl Fn(Storage<'_>) -> Option<Entry>,
) -> Result<Vec<(String, Located)>> {
    let selection = select(tree::flatten(saved, path)?, key, path)?;
    if key.is_none() {
        left_out::check_weights_found(saved, &selection, path)?;
        catalog.passed_over = left_out::passed_over(saved, &selection);
    }
    let Selection { tensors, others, mut left_out, .. } = selection;
    for (index, (name, value)) in others.into_iter().enumerate() {
        left_out.push(value.kind().map_or_else(|| name.clone(), |kind| format!("{name} ({kind})")));
        if index < MAX_VALUES {
            catalog.values.extend(value.to_json().map(|json| (name, json)));
        }
    }
    if tensors.is_empty() && !left_out.is_empty() {
        return Err(TorchError::NoTensors { path: path.into(), found: left_out }.into());
    }
    catalog.left_out.append(&mut left_out);
    let locate = |(name, value): (String, _)| {
        let tensor = Located::new(Subject { path, tensor: &name }, value, &find)?;
        Ok((name, tensor))
    };
    tensors.into_iter().map(locate).collect()
}
