//! Writes a rank's changed blocks as patches of the parent's.

use std::collections::{BTreeMap, HashMap, HashSet};

use weightplane_base::{Control, ErrorKind, Result};
use weightplane_delta::patch::{Cuts, Draft};
use weightplane_plan::{
    Conversion, Converted, MemorySource, Source, Stream, TensorInfo, Wanted, load, load_into,
};
use weightplane_tensor::{Dtype, Shape, Tensor};

use super::SaveOptions;
use super::contents::Share;
use super::planner::PatchOrder;
use super::writer::Writer;
use crate::manifest::{Block, placed_blocks};
use crate::model::weights;
use crate::patches::NewLink;
use crate::store::Store;
use crate::version::Boxes;
use crate::{Item, Version, VersionRecord};

/// A block is written whole again after this many patches, or once they are as large as it is.
const MAX_LINKS: usize = 32;
/// More of a patch than this waits in the temporary folder until it is written.
const PATCH_IN_MEMORY: u64 = 64 << 20;

/// Copies of blocks by digest, dtype and shape. Without them each save would read the last one back.
pub(crate) type Previous = HashMap<(String, Dtype, Shape), Tensor>;

fn key(digest: &str, info: &TensorInfo) -> (String, Dtype, Shape) {
    (digest.into(), info.dtype, info.shape.clone())
}

/// A block to be written, of which the parent has an earlier value.
struct Changed<'a> {
    /// Its position in the share's source.
    tensor: usize,
    item: &'a Item,
    new: &'a Block,
    old: &'a Block,
}

pub(super) struct Patcher<'a> {
    pub(super) store: &'a Store,
    pub(super) share: &'a Share<'a>,
    pub(super) parent: Option<&'a VersionRecord>,
    pub(super) options: &'a SaveOptions,
}

impl Patcher<'_> {
    /// Writes one patch for the tensors of `own`, given with their digests, and returns those that must be
    /// written whole.
    pub(super) fn write<'d>(
        &self,
        order: PatchOrder,
        own: &[(usize, &'d str)],
        writer: &mut Writer<'_>,
    ) -> Result<Vec<(usize, &'d str)>> {
        // Layouts that do not fit are refused at the first save, which has nothing to patch yet.
        let (catalog, positions) = weights(order.tensors.iter(), "the state".into())?;
        let cuts = Cuts::new(&catalog, self.config(writer.control)?.as_deref(), &self.options.layouts)?;
        let parent = self.parent.map(|record| Version::new(writer.root, record.clone(), order.earlier));
        let changed = parent.as_ref().map(|parent| self.changed(parent, own)).unwrap_or_default();
        let mut previous = std::mem::take(&mut self.store.memory().previous);
        if let Some(parent) = parent.as_ref().filter(|_| !changed.is_empty()) {
            let blocks: Vec<_> = changed.values().collect();
            let cells = |index: usize| {
                let Changed { item, new, .. } = blocks[index];
                cuts.cells(positions.get(&item.name()).copied(), &new.offsets, &new.shape)
            };
            let patched = self.with_old(parent, &changed, &mut previous, writer.control, |old| {
                let new = Converted::new(self.share.sources[0], self.conversions(&changed))?;
                let draft = Draft::new([old, &new], cells, PATCH_IN_MEMORY, writer.control)?;
                self.store_patch(draft, &blocks, parent, writer)
            });
            // A parent that is damaged is not built on.
            patched.or_else(|error| if error.kind() == ErrorKind::Corrupt { Ok(()) } else { Err(error) })?;
        }
        if self.share.is_in_memory {
            self.store.memory().previous = self.remember(own, previous, writer.control)?;
        }
        let patched: HashSet<_> =
            writer.written.links.iter().filter(|link| !link.folds).map(|link| &*link.to).collect();
        Ok(own.iter().copied().filter(|(_, digest)| !patched.contains(digest)).collect())
    }

    fn info(&self, tensor: usize) -> &TensorInfo {
        &self.share.sources[0].catalog().tensors[tensor]
    }

    fn config(&self, control: &Control) -> Result<Option<Vec<u8>>> {
        let files = self.share.sources[1];
        let found = files.catalog().find("config.json").filter(|_| !self.options.layouts.is_empty());
        let wanted = Vec::from_iter(found.map(|tensor| Wanted::whole(files.catalog(), tensor)));
        load(files, wanted, control)?.first().map(|tensor| Ok(tensor.bytes()?.to_vec())).transpose()
    }

    /// By a name for the patch.
    fn changed<'p>(&'p self, parent: &'p Version, own: &[(usize, &str)]) -> BTreeMap<String, Changed<'p>> {
        let (mut own, mut changed): (HashMap<_, _>, _) =
            (own.iter().map(|&(a, b)| (b, a)).collect(), BTreeMap::new());
        let before: HashMap<_, _> = parent.items().iter().flat_map(placed_blocks).collect();
        for item in self.share.offers.iter().map(|offer| &offer.item) {
            for (place, new) in placed_blocks(item) {
                let Some(tensor) = own.remove(&*new.digest) else { continue };
                let old = before.get(&place);
                let place = Some(&new.offsets).filter(|offsets| offsets.iter().any(|&offset| offset > 0));
                let name = item.name() + &place.map(|offsets| format!(" at {offsets:?}")).unwrap_or_default();
                changed.extend(old.map(|old| (name, Changed { tensor, item, new, old })));
            }
        }
        changed
    }

    fn conversions(&self, changed: &BTreeMap<String, Changed<'_>>) -> Vec<Conversion> {
        let rename = |(name, &Changed { tensor, .. }): (&String, &Changed<'_>)| Conversion {
            tensor,
            name: name.clone(),
            dtype: self.info(tensor).dtype,
        };
        changed.iter().map(rename).collect()
    }

    /// Lends `work` the earlier values of `changed`. A state's are in memory, once those it lacks are read.
    fn with_old(
        &self,
        parent: &Version,
        changed: &BTreeMap<String, Changed<'_>>,
        previous: &mut Previous,
        control: &Control,
        work: impl FnOnce(&dyn Source) -> Result<()>,
    ) -> Result<()> {
        let key_of = |block: &Changed<'_>| key(&block.old.digest, self.info(block.tensor));
        let lacking =
            |block: &Changed<'_>| !self.share.is_in_memory || !previous.contains_key(&key_of(block));
        let (mut boxes, mut keys) = (Boxes::new(parent), Vec::new());
        for (name, block @ Changed { old, .. }) in changed.iter().filter(|(_, block)| lacking(block)) {
            boxes.add(
                name.clone(),
                self.info(block.tensor).dtype,
                std::slice::from_ref(*old),
                &old.offsets,
                &old.shape,
            )?;
            keys.push(key_of(block));
        }
        let stored = boxes.into_source()?;
        if !self.share.is_in_memory {
            return work(&stored);
        }
        previous.extend(keys.into_iter().zip(load(&stored, Wanted::everything(&stored.catalog), control)?));
        work(&MemorySource::in_order(
            changed.iter().map(|(name, block)| (name.clone(), &previous[&key_of(block)])),
        )?)
    }

    /// Writes the part of `draft` that is worth keeping as a patch.
    fn store_patch(
        &self,
        draft: Draft<'_>,
        blocks: &[&Changed<'_>],
        parent: &Version,
        writer: &mut Writer<'_>,
    ) -> Result<()> {
        let (sizes, whole) = (draft.sizes(), |block: &Changed<'_>| self.info(block.tensor).bytes);
        let listed: Vec<_> =
            blocks.iter().zip(&sizes).map(|(block, &size)| size <= whole(block) / 2).collect();
        if !listed.contains(&true) {
            return Ok(());
        }
        let source = draft.finish(&listed).into_source()?;
        let file = writer.file("patch", &source, Stream::from_iter(Wanted::everything(&source.catalog)))?;
        let kept =
            blocks.iter().zip(sizes).zip(listed).filter_map(|(block, is_listed)| is_listed.then_some(block));
        for (tensor, (block, bytes)) in kept.enumerate() {
            let before = parent.manifest.patched.get(&block.old.digest);
            let is_long =
                before.is_some_and(|it| it.links.len() >= MAX_LINKS || it.bytes + bytes > whole(block));
            let (from, to) = (block.old.digest.clone(), block.new.digest.clone());
            let folds = is_long && self.options.auto_compact;
            writer.written.links.push(NewLink { from, to, file: file.clone(), tensor, bytes, folds });
        }
        Ok(())
    }

    /// Copies the tensors of `own`, into the memory of copies that are out of date where there is some.
    fn remember(&self, own: &[(usize, &str)], previous: Previous, control: &Control) -> Result<Previous> {
        let (source, current) = (self.share.sources[0], HashSet::<_>::from_iter(&self.share.digests[0]));
        let (mut kept, stale): (Previous, Previous) =
            previous.into_iter().partition(|(key, _)| current.contains(&key.0));
        let mut spare = HashMap::<_, Vec<_>>::new();
        stale
            .into_iter()
            .for_each(|((_, dtype, shape), tensor)| spare.entry((dtype, shape)).or_default().push(tensor));
        let (mut reused, mut conversions, mut fresh) = (Vec::new(), Vec::new(), Vec::new());
        for &(tensor, digest) in own {
            let key @ (_, dtype, _) = key(digest, self.info(tensor));
            match spare.get_mut(&(dtype, key.2.clone())).and_then(Vec::pop) {
                Some(memory) => {
                    conversions.push(Conversion { tensor, name: digest.into(), dtype });
                    reused.push((key, memory));
                }
                None => fresh.push((key, Wanted::whole(source.catalog(), tensor))),
            }
        }
        let by_digest = Converted::new(source, conversions)?;
        let mut targets: Vec<_> = reused.iter_mut().map(|(key, memory)| (key.0.as_str(), memory)).collect();
        load_into(&by_digest, &Wanted::everything(&by_digest.catalog), &mut targets, control)?;
        let (keys, pieces): (Vec<_>, _) = fresh.into_iter().unzip();
        kept.extend(keys.into_iter().zip(load(source, pieces, control)?).chain(reused));
        Ok(kept)
    }
}
