use std::collections::BTreeMap;
use std::num::NonZeroU64;

use serde::{Deserialize, Serialize};
use weightplane_base::Result;
use weightplane_formats::json::Seal;
use weightplane_formats::{index, side_files};
use weightplane_storage::Location;
use weightplane_tensor::{Dtype, Piece, Shape, checksum, element_count};

use super::BundleError;
use crate::{Family, SchemeSummary};

const SEAL: Seal =
    Seal { format: "weightplane_bundle", version: 1, body: "manifest", what: "bundle manifest" };

/// What a bundle says about itself.
#[derive(Debug, Serialize, Deserialize)]
pub struct Manifest {
    /// The set that it belongs to.
    pub set: SetRecord,
    /// Its position among the set's workers.
    pub rank: usize,
    /// The size of the weights file.
    pub(super) weights_bytes: u64,
    /// The bytes of the weights file that each checksum covers.
    pub(super) block_bytes: u64,
    /// The digest of the file of checksums.
    pub(super) checksums: String,
    /// The digests of the index and the side files.
    pub(super) files: BTreeMap<String, String>,
    /// The user's family that the model was cut by.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub family: Option<Family>,
    /// Its tensors, sorted by name.
    pub tensors: Vec<TensorRecord>,
}

/// What all bundles of one split have in common.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SetRecord {
    /// A digest of every bundle's weights. Only a bundle cut alone from remote files lacks it.
    pub id: Option<String>,
    /// A digest of the layout and of the hashes that remote storage gave for the source's files.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origin: Option<String>,
    /// How the model was divided.
    pub scheme: SchemeSummary,
    /// The workers' names, by rank.
    pub workers: Vec<String>,
}

/// One stored tensor, as a piece of the whole model's.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TensorRecord {
    /// The name, in the bundle and in the model.
    pub name: String,
    /// The type of the elements.
    pub dtype: Dtype,
    /// The shape in the whole model.
    pub shape: Shape,
    /// The piece of that which is stored.
    #[serde(default, skip_serializing_if = "Piece::is_whole")]
    pub piece: Piece,
    /// For a piece of GPTQ's `g_idx` that counts its groups from zero, the size of a group.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub group_size: Option<NonZeroU64>,
}

impl Manifest {
    /// The worker that the bundle is for.
    pub fn worker(&self) -> &str {
        &self.set.workers[self.rank]
    }

    pub(super) fn to_bytes(&self) -> Vec<u8> {
        SEAL.close(self)
    }

    pub(super) fn read(location: &Location) -> Result<Self> {
        let (manifest, path): (Self, _) = (SEAL.read(location)?, location.to_string());
        match manifest.problem() {
            Some(problem) => Err(BundleError::Inconsistent { path, problem }.into()),
            None => Ok(manifest),
        }
    }

    /// A manifest with a good checksum may still come from another program.
    fn problem(&self) -> Option<String> {
        let is_sound = |tensor: &&TensorRecord| {
            element_count(&tensor.shape).is_some() && tensor.piece.fits(&tensor.shape)
        };
        let is_carried = |name: &&String| *name == index::FILE_NAME || side_files::may_be_side_file(name);
        if self.rank >= self.set.workers.len() {
            Some(format!("its rank is {}, in a set of {}", self.rank, self.set.workers.len()))
        } else if !checksum::is_block_size(self.block_bytes) {
            Some(format!("its block size is {}", self.block_bytes))
        } else if !self.tensors.is_sorted_by(|a, b| a.name < b.name) {
            Some("its tensors are not sorted by name".into())
        } else if let Some(tensor) = self.tensors.iter().find(|tensor| !is_sound(tensor)) {
            Some(format!("its piece of {:?} lies outside that tensor", tensor.name))
        } else {
            self.files
                .keys()
                .find(|name| !is_carried(name))
                .map(|name| format!("it lists {name:?}, which is not a side file"))
        }
    }
}
