//! The start of a patch, which says what its payloads are.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use weightplane_base::Result;
use weightplane_plan::TensorInfo;
use weightplane_storage::Blob;
use weightplane_tensor::{Piece, Shape, checksum};

use super::PatchError;

const MAGIC: [u8; 8] = *b"WPPATCH\n";
const VERSION: u32 = 1;
/// The magic, the version, and the header's length and checksum.
const PREFIX_BYTES: usize = 28;
/// Room for millions of tensors, or terabytes of them.
const HEADER_LIMIT: usize = 512 << 20;

/// What the base has under a tensor's name.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Origin {
    /// A tensor of the same dtype and shape.
    Patched,
    /// Nothing.
    Added,
    /// A tensor of another dtype or shape.
    Replaced,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Entry {
    pub(super) name: String,
    pub(super) dtype: String,
    pub(super) shape: Shape,
    pub(super) origin: Origin,
}

/// A box of a tensor.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Cell {
    pub(super) tensor: usize,
    pub(super) piece: Piece,
}

/// Small unchanged tensors that are not listed one by one.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Unlisted {
    pub(super) count: usize,
    sum: u64,
}

impl Unlisted {
    /// Counts a tensor whose bytes have `hash`. The order does not matter.
    pub(super) fn add(&mut self, info: &TensorInfo, hash: u64) {
        let text = encode(&(&info.name, info.dtype.name(), &info.shape, hash.to_le_bytes()));
        self.sum = self.sum.wrapping_add(checksum::of_block(&text));
        self.count += 1;
    }
}

/// What changes beside the listed tensors.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Surroundings {
    pub(super) removed: Vec<String>,
    pub(super) unlisted: Unlisted,
    /// The result's, if they are not the base's.
    pub(super) metadata: Option<BTreeMap<String, String>>,
    /// The side files that changed, with `None` for those that went.
    pub(super) files: BTreeMap<String, Option<Vec<u8>>>,
    /// The result's `config.json`, by which a receiver works out its share.
    pub(super) config: Option<Vec<u8>>,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Outline {
    /// By name.
    pub(super) tensors: Vec<Entry>,
    /// In the order of their tiles.
    pub(super) cells: Vec<Cell>,
    pub(super) surroundings: Surroundings,
}

/// One tile's hashes.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Record {
    pub(super) base: Option<[u8; 8]>,
    /// The hash of the result and the length of the payload, unless the result is the base.
    pub(super) change: Option<([u8; 8], u32)>,
}

fn encode(value: &impl Serialize) -> Vec<u8> {
    // Only a sequence of unknown length can fail, and the format has none.
    postcard::to_allocvec(value).unwrap_or_default()
}

/// All of a patch but its payloads.
pub(super) fn header(outline: &Outline, records: &[Record]) -> Vec<u8> {
    let body = encode(&(miniz_oxide::deflate::compress_to_vec(&encode(outline), 2), records));
    let [len, sum] = [body.len() as u64, checksum::of_block(&body)].map(u64::to_le_bytes);
    [&MAGIC[..], &VERSION.to_le_bytes(), &len, &sum, &body].concat()
}

/// Undoes [`header`], and says where the payloads start.
pub(super) fn read_header(blob: &dyn Blob) -> Result<(Outline, Vec<Record>, u64)> {
    let patch = || blob.name().to_owned();
    let damaged = |problem: &str| PatchError::Damaged { patch: patch(), problem: problem.into() };
    let mut prefix = [0; PREFIX_BYTES];
    blob.read_at(0, &mut prefix[..blob.size().min(PREFIX_BYTES as u64) as usize])?;
    let number = |bytes: &[u8]| bytes.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte));
    let (found, len, sum) = (number(&prefix[8..12]) as u32, number(&prefix[12..20]), number(&prefix[20..]));
    if prefix[..8] != MAGIC {
        return Err(PatchError::NotAPatch { patch: patch() }.into());
    } else if blob.size().checked_sub(PREFIX_BYTES as u64).is_none_or(|rest| rest < len) {
        return Err(damaged("it ends inside its header").into());
    } else if found != VERSION {
        return Err(PatchError::Version { patch: patch(), found, supported: VERSION }.into());
    } else if len > HEADER_LIMIT as u64 {
        return Err(damaged("its header is over the limit of 512 MiB").into());
    }
    let mut body = vec![0; len as usize];
    blob.read_at(PREFIX_BYTES as u64, &mut body)?;
    if checksum::of_block(&body) != sum {
        return Err(damaged("its header fails its checksum").into());
    }
    let parse = || {
        let (deflated, records): (&[u8], _) = postcard::from_bytes(&body).ok()?;
        let outline = miniz_oxide::inflate::decompress_to_vec_with_limit(deflated, HEADER_LIMIT).ok()?;
        Some((postcard::from_bytes(&outline).ok()?, records, PREFIX_BYTES as u64 + len))
    };
    parse().ok_or_else(|| damaged("its header is malformed").into())
}
