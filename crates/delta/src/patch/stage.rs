//! A patch as a stage: the result is read from the base, a tile at a time.

use std::collections::BTreeMap;
use std::sync::Arc;

use weightplane_base::{Control, Result};
use weightplane_plan::{Catalog, Read, Scratch, SideFile, Source, StoredSource, copies_for, take};
use weightplane_tensor::{Piece, StridedCopy, checksum};

use super::codec::Coder;
use super::read::fetch;
use super::tiles::{self, TILE_BYTES};
use super::{Link, Patch};

/// The result of a patch, as a source. Every tile that is read is checked, before and after.
pub struct Patched {
    /// What it holds. The tensors must stay as they are.
    pub catalog: Catalog,
    patch: Arc<Patch>,
    /// For a single tensor, the patches that follow. Nested stages would need a stack as deep as the chain.
    later: Vec<Link>,
    base: Option<Arc<dyn Source>>,
    /// For each tensor, its position among the patch's if it is listed, and among the base's if it has one.
    origins: Vec<(Option<usize>, Option<usize>)>,
}

/// A tile to be worked out in `bytes`, of which the base is in the cell `piece` of the tensor `base`.
struct Needed<'a> {
    tile: usize,
    base: Option<usize>,
    piece: &'a Piece,
    bytes: &'a mut [u8],
}

impl Patched {
    /// The model that `patch` makes of the whole model `base`. Names, dtypes and shapes are checked now.
    pub fn model(base: Arc<dyn Source>, patch: Arc<Patch>, control: &Control) -> Result<Self> {
        let (paired, old) = (patch.pair(&*base, None, |_| false, control)?, base.catalog());
        let listed = patch.tensors().iter().zip((0..).map(Some).zip(paired.bases));
        let unlisted = paired.unlisted.into_iter().map(|tensor| (&old.tensors[tensor], (None, Some(tensor))));
        let mut all: Vec<_> = listed.chain(unlisted).map(|(info, origin)| (info.clone(), origin)).collect();
        all.sort_by(|a, b| a.0.name.cmp(&b.0.name));
        let (tensors, origins) = all.into_iter().unzip();

        let mut catalog = Catalog { tensors, ..old.clone() };
        let changed = &patch.surroundings.files;
        catalog.metadata = patch.surroundings.metadata.clone().unwrap_or(catalog.metadata);
        catalog.side_files.retain(|file| !changed.contains_key(&file.name));
        for (name, bytes) in changed.clone() {
            catalog.side_files.extend(bytes.map(|bytes| SideFile::new(&name, move || Ok(bytes.clone()))));
        }
        catalog.side_files.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(Self { catalog, patch, later: Vec::new(), base: Some(base), origins })
    }

    /// Just the tensor at `tensor` of `patch`, after the `later` links, which [are alike](super::are_alike).
    /// `base` has just its base, in the same dtype and shape.
    pub fn tensor(base: Arc<dyn Source>, (patch, tensor): Link, later: Vec<Link>) -> Self {
        let catalog = Catalog { tensors: vec![patch.tensors()[tensor].clone()], ..Catalog::default() };
        Self { catalog, patch, later, base: Some(base), origins: vec![(Some(tensor), Some(0))] }
    }

    /// The tensors of `patch`, of which only those without a base may be read.
    pub(super) fn without_base(patch: Arc<Patch>) -> Self {
        let origins = (0..patch.tensors().len()).map(|tensor| (Some(tensor), None)).collect();
        Self { catalog: patch.catalog.clone(), patch, later: Vec::new(), base: None, origins }
    }

    fn work_out(&self, needed: &mut [Needed<'_>], scratch: &mut Scratch) -> Result<()> {
        let patch = &*self.patch;
        let mut reads: Vec<_> = (needed.iter_mut())
            .filter_map(|Needed { tile, base, piece, bytes }| {
                Some(Read { tensor: (*base)?, piece, offset: patch.tiles[*tile].range.start, out: bytes })
            })
            .collect();
        self.base.iter().try_for_each(|base| base.fill(&mut reads, scratch))?;
        let (mut coder, mut buffer) = (Coder::default(), Vec::new());
        let mut tiles: Vec<_> = needed.iter().map(|each| (patch, each.tile)).collect();
        // After the first link, a tile's hash is the one that was just checked.
        let mut hashes = vec![None; needed.len()];
        let mut advance = |tiles: &[(&Patch, usize)]| -> Result<()> {
            let steps = tiles.iter().zip(fetch(tiles, &mut buffer)?);
            for ((Needed { bytes, .. }, hash), (&(patch, tile), payload)) in
                needed.iter_mut().zip(&mut hashes).zip(steps)
            {
                patch.check_base(tile, hash.unwrap_or_else(|| checksum::of_block(bytes)))?;
                if !payload.is_empty() {
                    patch.advance(tile, payload, bytes, &mut coder)?;
                }
                *hash = Some(patch.tiles[tile].result);
            }
            Ok(())
        };
        advance(&tiles)?;
        for (next, tensor) in &self.later {
            for (patch, tile) in &mut tiles {
                let cells = &patch.cells[patch.tiles[*tile].tensor];
                let cell = cells.partition_point(|(_, own)| own.end <= *tile);
                (*patch, *tile) = (next, next.cells[*tensor][cell].1.start + *tile - cells[cell].1.start);
            }
            advance(&tiles)?;
        }
        Ok(())
    }

    /// Serves the reads of whole tiles in their own buffers, and returns the rest as reads.
    fn fill_whole_tiles<'a>(
        &'a self,
        reads: &'a mut [Read<'_>],
        scratch: &mut Scratch,
    ) -> Result<Vec<Read<'a>>> {
        let (mut needed, mut unlisted, mut rest) = (Vec::new(), Vec::new(), Vec::new());
        for Read { tensor, piece, offset, out } in reads {
            let (tensor, piece, mut offset, mut out) = (*tensor, *piece, *offset, &mut **out);
            let (Some(entry), base) = self.origins[tensor] else {
                unlisted.extend(self.origins[tensor].1.map(|tensor| Read { tensor, piece, offset, out }));
                continue;
            };
            let Some((_, tiles)) = self.patch.cells[entry].iter().find(|(cell, _)| cell == piece) else {
                rest.push(Read { tensor, piece, offset, out });
                continue;
            };
            while !out.is_empty() {
                let tile = Patch::tile_at(tiles, offset);
                let range = &self.patch.tiles[tile].range;
                let len = out.len().min((range.end - offset) as usize);
                let bytes = take(&mut out, len);
                match *range == (offset..offset + len as u64) {
                    true => needed.push(Needed { tile, base, piece, bytes }),
                    false => rest.push(Read { tensor, piece, offset, out: bytes }),
                }
                offset += len as u64;
            }
        }
        self.base.iter().try_for_each(|base| base.fill(&mut unlisted, scratch))?;
        self.work_out(&mut needed, scratch)?;
        Ok(rest)
    }
}

/// Where a tile's base is, and the copies from its result into reads.
type Uses<'a> = (Option<usize>, &'a Piece, Vec<(usize, StridedCopy)>);

impl Source for Patched {
    fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    fn fill(&self, reads: &mut [Read<'_>], scratch: &mut Scratch) -> Result<()> {
        let (mut reads, patch) = (self.fill_whole_tiles(reads, scratch)?, &*self.patch);
        let mut uses = BTreeMap::<usize, Uses<'_>>::new();
        for (index, read) in reads.iter().enumerate() {
            let (Some(entry), base) = self.origins[read.tensor] else { continue };
            for (cell, tiles) in &patch.cells[entry] {
                let mut copies = Vec::new();
                copies_for(&patch.tensors()[entry], (read.piece, read.range()), (cell, None), |copy| {
                    copies.push(copy)
                })?;
                let mut note = |mut copy: StridedCopy| {
                    let tile = Patch::tile_at(tiles, copy.from);
                    copy.from %= TILE_BYTES;
                    uses.entry(tile).or_insert((base, cell, Vec::new())).2.push((index, copy));
                    Ok::<_, weightplane_base::Error>(())
                };
                copies
                    .into_iter()
                    .try_for_each(|copy| copy.split_reads(TILE_BYTES, TILE_BYTES, &mut note))?;
            }
        }
        let len = |(tile, _): &(usize, Uses<'_>)| patch.tiles[*tile].len();
        for job in tiles::jobs(&Vec::from_iter(uses), |each| len(each) as u64) {
            scratch.with_buffer(job.iter().map(len).sum(), |mut free, scratch| {
                let mut needed: Vec<_> = (job.iter())
                    .map(|each @ &(tile, (base, piece, _))| Needed {
                        tile,
                        base,
                        piece,
                        bytes: take(&mut free, len(each)),
                    })
                    .collect();
                self.work_out(&mut needed, scratch).map(|()| {
                    for (done, (_, (.., copies))) in needed.iter().zip(job) {
                        copies.iter().for_each(|(read, copy)| copy.apply(done.bytes, reads[*read].out));
                    }
                })
            })?;
        }
        Ok(())
    }

    fn stored(&self) -> Vec<&StoredSource> {
        self.base.iter().flat_map(|base| base.stored()).collect()
    }
}
