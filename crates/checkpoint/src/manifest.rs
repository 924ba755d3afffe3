//! All that one version holds, and where. It names every file that it needs, its ancestors' too, so
//! reading a version never walks a chain of manifests.

use std::collections::{BTreeMap, HashSet};

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use weightplane_delta::{Column, Segment};
use weightplane_formats::json::Seal;
use weightplane_storage::is_plain_name;
use weightplane_tensor::{Dtype, Piece, Shape};

use crate::Key;
use crate::data::DataFile;
use crate::parts::Cut;
use crate::patches::Patches;
use crate::state::name_of;

pub(crate) const SEAL: Seal =
    Seal { format: "weightplane_store", version: 1, body: "body", what: "checkpoint store file" };

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub(crate) world: usize,
    pub(crate) metadata: BTreeMap<String, String>,
    pub(crate) items: Vec<Item>,
    /// By digest, the copies of each block: one for each disk that ranks do not share.
    pub(crate) blocks: BTreeMap<String, Vec<Place>>,
    /// By digest, the blocks that patches lead to.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) patched: BTreeMap<String, Patches>,
    /// The files that their links refer to by position.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) patch_files: Vec<String>,
    /// By path within `versions`.
    pub(crate) files: BTreeMap<String, DataFile>,
    /// Only in an outline: the tensors whose blocks are in its parts, and the size and digest of each part.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) cuts: Vec<Cut>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) parts: Vec<(u64, String)>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Place {
    pub(crate) file: String,
    pub(crate) offset: u64,
}

/// One leaf of a stored state, or one side file.
#[derive(Clone, Serialize, Deserialize)]
pub struct Item {
    /// The keys that lead to it.
    pub path: Vec<Key>,
    /// The rank whose own it is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rank: Option<usize>,
    /// Whether it is a side file, kept as a tensor of bytes.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_file: bool,
    /// Whether Python should give it back as NumPy arrays.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub numpy: bool,
    /// Whether some of the ranks that saved it did not have it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub of_some_ranks: bool,
    /// What it is.
    pub body: Body,
}

impl Item {
    /// Its keys, joined by dots.
    pub fn name(&self) -> String {
        name_of(&self.path)
    }

    /// The same with other blocks, if it is a tensor.
    pub(crate) fn with_blocks(&self, blocks: Vec<Block>) -> Option<Self> {
        let Body::Tensor { dtype, shape, .. } = &self.body else { return None };
        let body = Body::Tensor { dtype: *dtype, shape: shape.clone(), blocks };
        Some(Self { path: self.path.clone(), body, ..*self })
    }
}

/// The kinds of [`Item`].
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs, reason = "docs/store-format.md specifies them")]
pub enum Body {
    Value(Box<RawValue>),
    Tensor { dtype: Dtype, shape: Shape, blocks: Vec<Block> },
    Table(Chain),
}

/// A box of a tensor, named by the digest of its packed bytes.
#[derive(Clone, Serialize, Deserialize)]
pub struct Block {
    pub(crate) offsets: Shape,
    pub(crate) shape: Shape,
    pub(crate) digest: String,
}

/// The piece of a tensor of `whole` that a box is. `None` if the box does not fit.
pub(crate) fn box_as_piece(offsets: &[u64], shape: &[u64], whole: &[u64]) -> Option<Piece> {
    if offsets.len() != whole.len() || shape.len() != whole.len() {
        return None;
    }
    (0..whole.len()).try_fold(Piece::WHOLE, |piece, axis| {
        let end = offsets[axis].checked_add(shape[axis]).filter(|&end| end <= whole[axis])?;
        Some(piece.cut(whole, axis, [(offsets[axis], end)]))
    })
}

/// A stored table.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Chain {
    /// Its columns, by name.
    pub columns: Vec<Column>,
    /// Whether every rank had all of it.
    pub replicated: bool,
    /// The base, and then each delta.
    pub(crate) layers: Vec<Vec<SegmentFile>>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct SegmentFile {
    #[serde(flatten)]
    pub(crate) segment: Segment,
    /// Copies of the same bytes.
    pub(crate) files: Vec<String>,
}

impl Manifest {
    /// Drops the blocks and files that no item needs.
    pub(crate) fn forget_unused(&mut self) {
        let mut digests: HashSet<_> =
            self.items.iter().flat_map(blocks_of).map(|block| &block.digest).collect();
        self.patched.retain(|digest, _| digests.contains(digest));
        digests.extend(self.patched.values().map(|patches| &patches.base));
        self.blocks.retain(|digest, _| digests.contains(digest));
        let patch_files = std::mem::take(&mut self.patch_files);
        self.take_patch_files(&patch_files);
        let used: HashSet<_> = self.used_files().collect();
        self.files =
            self.files.iter().filter(|it| used.contains(it.0)).map(|(a, b)| (a.clone(), b.clone())).collect();
    }

    /// A manifest of just `items`, which are tensors with blocks of this one.
    pub(crate) fn excerpt(&self, items: Vec<Item>) -> Self {
        let (blocks, patched) = self.storage_of(items.iter().flat_map(blocks_of));
        let mut excerpt = Self { world: self.world, items, blocks, patched, ..Self::default() };
        excerpt.take_patch_files(&self.patch_files);
        let used: HashSet<_> = excerpt.used_files().collect();
        excerpt.files = used.into_iter().map(|name| (name.clone(), self.files[name].clone())).collect();
        excerpt
    }

    /// The entries of `blocks` and of `patched` that reading `wanted` needs.
    pub(crate) fn storage_of<'a>(
        &self,
        wanted: impl Iterator<Item = &'a Block> + Clone,
    ) -> (BTreeMap<String, Vec<Place>>, BTreeMap<String, Patches>) {
        let patched = self.patches_of(wanted.clone().map(|block| &block.digest));
        let stored = |digest: &String| Some((digest.clone(), self.blocks.get(digest)?.clone()));
        let bases = patched.values().filter_map(|patches| stored(&patches.base));
        (wanted.filter_map(|block| stored(&block.digest)).chain(bases).collect(), patched)
    }

    fn used_files(&self) -> impl Iterator<Item = &String> {
        let chains = self
            .items
            .iter()
            .filter_map(|item| if let Body::Table(chain) = &item.body { Some(chain) } else { None });
        let of_tables =
            chains.flat_map(|chain| chain.layers.iter().flatten()).flat_map(|segment| &segment.files);
        self.blocks.values().flatten().map(|place| &place.file).chain(of_tables).chain(&self.patch_files)
    }

    /// What would make reading it unsafe. A manifest with a good checksum may come from another program.
    pub(crate) fn problem(&self) -> Option<String> {
        let is_stored = |digest: &String| self.blocks.get(digest).is_some_and(|places| !places.is_empty());
        let is_whole = |patches: &Patches| {
            is_stored(&patches.base) && patches.all().all(|link| link.0 < self.patch_files.len())
        };
        if let Some((digest, _)) = self.patched.iter().find(|(_, patches)| !is_whole(patches)) {
            return Some(format!("its patches of block {digest} cannot exist"));
        }
        let is_sound = |item: &&Item| match &item.body {
            Body::Tensor { dtype, shape, blocks } => {
                let is_placed = |block: &Block| is_stored(self.chain_of(&block.digest).0);
                let fits = |block: &Block| box_as_piece(&block.offsets, &block.shape, shape).is_some();
                dtype.byte_len(shape).is_some() && blocks.iter().all(|block| is_placed(block) && fits(block))
            }
            Body::Table(chain) => {
                chain.columns.iter().all(|column| column.row_bytes() < u64::MAX)
                    && chain.columns.is_sorted_by(|a, b| a.name < b.name)
                    && chain.layers.iter().flatten().all(|segment| !segment.files.is_empty())
            }
            Body::Value(_) => true,
        };
        if let Some(item) =
            self.items.iter().find(|item| !is_sound(item) || (item.is_file && !is_relative(&item.name())))
        {
            return Some(format!("its entry {:?} cannot exist", item.name()));
        }
        let unlisted = self.used_files().find(|name| !self.files.contains_key(*name));
        let unsound =
            || self.files.iter().find(|(name, file)| !is_relative(name) || !file.is_sound()).map(|it| it.0);
        unlisted.or_else(unsound).map(|name| format!("its file {name:?} cannot exist"))
    }
}

pub(crate) fn blocks_of(item: &Item) -> &[Block] {
    if let Body::Tensor { blocks, .. } = &item.body { blocks } else { &[] }
}

/// All that says which part of a state a block is: its item's path, rank, dtype and shape, and its box.
pub(crate) type BlockPlace<'a> = (&'a [Key], Option<usize>, Dtype, [&'a [u64]; 3]);

/// The blocks of `item`, if it is a tensor of the state.
pub(crate) fn placed_blocks(item: &Item) -> impl Iterator<Item = (BlockPlace<'_>, &Block)> {
    blocks_of(item).iter().filter_map(|block| match &item.body {
        Body::Tensor { dtype, shape, .. } if !item.is_file => {
            Some(((&item.path[..], item.rank, *dtype, [&shape[..], &block.offsets, &block.shape]), block))
        }
        _ => None,
    })
}

pub(crate) fn is_relative(path: &str) -> bool {
    path.split('/').all(is_plain_name)
}
