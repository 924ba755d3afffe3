//! Blocks that are stored as a base and a chain of patches.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use weightplane_base::Result;
use weightplane_delta::patch::{self, Patch, Patched, TILE_BYTES, are_alike};
use weightplane_plan::{Source, TensorBlob, source_of_blob};
use weightplane_storage::Blob;

use crate::data::Opener;
use crate::manifest::Manifest;
use crate::{CheckpointError, Version};

/// The patches before a new base that are kept, for followers that are a few steps behind.
const EARLIER_LINKS: usize = 8;

/// The position of a patch's file in the manifest, and that of a tensor in the patch.
pub(crate) type Link = (usize, usize);

/// How patches lead to a block.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Patches {
    /// The digest of the block that is stored whole.
    pub(crate) base: String,
    /// From there on.
    pub(crate) links: Vec<Link>,
    /// The size of their payloads.
    pub(crate) bytes: u64,
    /// The last ones that led to the base. A restore has no need of them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    earlier: Vec<Link>,
}

impl Patches {
    pub(crate) fn all(&self) -> impl DoubleEndedIterator<Item = &Link> {
        self.earlier.iter().chain(&self.links)
    }
}

/// A patch of one block that a rank has written.
#[derive(Serialize, Deserialize)]
pub(crate) struct NewLink {
    /// The digests of its base and its result.
    pub(crate) from: String,
    pub(crate) to: String,
    pub(crate) file: String,
    pub(crate) tensor: usize,
    pub(crate) bytes: u64,
    /// Whether the result was written whole too, as a new base.
    pub(crate) folds: bool,
}

impl Manifest {
    /// The stored block from which to read the block `digest`, and the patches to apply to that.
    pub(crate) fn chain_of<'a>(&'a self, digest: &'a String) -> (&'a String, &'a [Link]) {
        match self.patched.get(digest).filter(|_| !self.blocks.contains_key(digest)) {
            Some(patches) => (&patches.base, &patches.links),
            None => (digest, &[]),
        }
    }

    /// The files that reading the block `digest` needs, each as its copies.
    pub(crate) fn files_of<'a>(&'a self, digest: &'a String) -> impl Iterator<Item = Vec<&'a String>> {
        let (base, links) = self.chain_of(digest);
        let copies = self.blocks.get(base).into_iter().flatten().map(|place| &place.file).collect();
        [copies].into_iter().chain(links.iter().map(|link| vec![&self.patch_files[link.0]]))
    }

    /// Whether the block `digest` can be read from the files that are `present`.
    pub(crate) fn is_present(&self, digest: &String, present: &HashSet<&String>) -> bool {
        self.files_of(digest).all(|copies| copies.iter().any(|file| present.contains(file)))
    }

    /// Extends a chain of `parent`, whose list of patch files this one's begins with.
    pub(crate) fn add_link(&mut self, parent: &Self, link: &NewLink) {
        if self.patch_files.last() != Some(&link.file) {
            self.patch_files.push(link.file.clone());
        }
        let is_read_so = |patches: &&Patches| patches.base == *parent.chain_of(&link.from).0;
        let begun = || Patches { base: link.from.clone(), ..Patches::default() };
        let mut patches = parent.patched.get(&link.from).filter(is_read_so).cloned().unwrap_or_else(begun);
        patches.links.push((self.patch_files.len() - 1, link.tensor));
        patches.bytes += link.bytes;
        if link.folds {
            let earlier = patches.links.split_off(patches.links.len().saturating_sub(EARLIER_LINKS));
            patches = Patches { base: link.to.clone(), earlier, ..Patches::default() };
        }
        self.patched.insert(link.to.clone(), patches);
    }

    /// Takes from `parent` the bases of chains that are not placed yet.
    pub(crate) fn inherit_bases(&mut self, parent: &Self) {
        for (base, places) in
            self.patched.values().filter_map(|patches| parent.blocks.get_key_value(&patches.base))
        {
            self.blocks.entry(base.clone()).or_insert_with(|| places.clone());
        }
    }

    /// The entries of `patched` for `digests`.
    pub(crate) fn patches_of<'a>(
        &self,
        digests: impl Iterator<Item = &'a String>,
    ) -> BTreeMap<String, Patches> {
        digests.filter_map(|digest| Some((digest.clone(), self.patched.get(digest)?.clone()))).collect()
    }

    /// Lists just those of `files` that its links refer to, and renumbers the links.
    pub(crate) fn take_patch_files(&mut self, files: &[String]) {
        let mut positions = BTreeMap::new();
        positions.extend(self.patched.values().flat_map(Patches::all).map(|link| (link.0, 0)));
        for (old, new) in &mut positions {
            *new = self.patch_files.len();
            self.patch_files.push(files[*old].clone());
        }
        let links = self
            .patched
            .values_mut()
            .flat_map(|patches| patches.earlier.iter_mut().chain(&mut patches.links));
        links.for_each(|link| link.0 = positions[&link.0]);
    }

    /// The patches that lead from the block `from` of `earlier` to the block `to` of this one, if it has them.
    pub(crate) fn links_since(&self, (earlier, from): (&Self, &String), to: &String) -> Option<Vec<Link>> {
        let patches = self.patched.get(to)?;
        if patches.base == *from {
            return Some(patches.links.clone());
        }
        let last = earlier.patched.get(from)?.all().next_back()?;
        let is_last =
            |link: &Link| (&self.patch_files[link.0], link.1) == (&earlier.patch_files[last.0], last.1);
        let mut links = patches.all();
        links.find(|link| is_last(link))?;
        Some(links.copied().collect())
    }
}

/// Opens a version's blocks, whether they are stored whole or as patches. Each file is opened once.
pub(crate) struct BlockOpener<'a> {
    version: &'a Version,
    opener: Opener<'a>,
    patches: HashMap<usize, Arc<Patch>>,
}

impl<'a> BlockOpener<'a> {
    pub(crate) fn new(version: &'a Version) -> Self {
        Self { version, opener: version.opener(), patches: HashMap::new() }
    }

    pub(crate) fn link(&mut self, (file, tensor): Link) -> Result<patch::Link> {
        let name = &self.version.manifest.patch_files[file];
        let open = || Patch::open(self.opener.first([name].into_iter())?.1).map(Arc::new);
        let patch = self.patches.get(&file).cloned().map_or_else(open, Ok)?;
        self.patches.insert(file, patch.clone());
        if tensor < patch.tensors().len() {
            return Ok((patch, tensor));
        }
        let problem = format!("{name} has no tensor {tensor}");
        Err(CheckpointError::Inconsistent { path: self.version.name(), problem }.into())
    }

    /// A name for a file that has the packed block `digest`, that file, and the block's offset in it.
    pub(crate) fn block(&mut self, digest: &String) -> Result<(String, Arc<dyn Blob>, u64)> {
        let manifest = &*self.version.manifest;
        let (base, links) = manifest.chain_of(digest);
        let places = &manifest.blocks[base];
        let (copy, mut blob) = self.opener.first(places.iter().map(|place| &place.file))?;
        let (mut name, mut offset) = (&places[copy].file, places[copy].offset);
        let mut result: Option<Arc<dyn Source>> = None;
        let links: Vec<_> = links.iter().map(|&link| self.link(link)).collect::<Result<_>>()?;
        for (first, later) in links.chunk_by(are_alike).filter_map(<[_]>::split_first) {
            let info = &first.0.tensors()[first.1];
            // Blocks of equal bytes are one, so the last patch may have been of another shape.
            let has_form = |source: &Arc<dyn Source>| {
                source
                    .catalog()
                    .tensors
                    .iter()
                    .all(|own| (own.dtype, &own.shape) == (info.dtype, &info.shape))
            };
            let base = match result.filter(has_form) {
                Some(source) => source,
                None => Arc::new(source_of_blob(info.clone(), blob, offset)?),
            };
            let source: Arc<dyn Source> = Arc::new(Patched::tensor(base, first.clone(), later.to_vec()));
            result = Some(source.clone());
            (name, blob, offset) = (digest, Arc::new(TensorBlob { source, tensor: 0, block: TILE_BYTES }), 0);
        }
        Ok((name.clone(), blob, offset))
    }
}
