//! A manifest as a file: an outline, and then parts that hold the blocks of tensors with many. A rank that
//! restores reads the outline and its own few parts, and not the blocks of every other rank.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::io::BufRead;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use weightplane_base::Result;
use weightplane_formats::json::{self, check_digest};
use weightplane_storage::Blob;
use weightplane_tensor::{Shape, checksum};

use crate::manifest::{Block, Manifest, Place, SEAL, blocks_of};
use crate::patches::Patches;
use crate::{Body, CheckpointError, Shard};

/// A tensor of up to this many blocks has them in the outline.
const FEW_BLOCKS: usize = 2;
/// Far more than the outline of any model, or a part of it.
const LINE_LIMIT: u64 = 4 << 30;
const FIRST_READ: u64 = 64 << 10;

/// Tensors that are cut into the same boxes. Part `n` has the block of box `n` of each.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Cut {
    /// Their positions among the items.
    items: Vec<usize>,
    /// Offsets and shapes.
    boxes: Vec<(Shape, Shape)>,
}

#[derive(Serialize, Deserialize)]
struct Part {
    /// Digests, with the file and offset of each copy: cut by cut and item by item, and then the bases of
    /// `patched`. A file is given by its position in the outline.
    blocks: Vec<(String, Vec<(usize, u64)>)>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    patched: BTreeMap<String, Patches>,
}

impl Manifest {
    /// Its file, and the digest of the outline in that.
    pub(crate) fn into_file(mut self) -> (Vec<u8>, String) {
        let mut cuts = BTreeMap::<Vec<_>, Vec<_>>::new();
        for (position, item) in self.items.iter_mut().enumerate() {
            if let Body::Tensor { blocks, .. } = &mut item.body
                && blocks.len() > FEW_BLOCKS
            {
                let (boxes, digests): (_, Vec<_>) =
                    blocks.drain(..).map(|block| ((block.offsets, block.shape), block.digest)).unzip();
                cuts.entry(boxes).or_default().push((position, digests));
            }
        }
        let (files, mut lines) = (self.files.keys().zip(0..).collect(), Vec::new());
        for number in 0..cuts.keys().map(Vec::len).max().unwrap_or(0) {
            let digests = cuts.values().flatten().filter_map(|(_, digests)| digests.get(number));
            let start = lines.len();
            json::append(&mut lines, &self.part(digests.collect(), &files));
            lines.push(b'\n');
            self.parts.push(((lines.len() - start) as u64, checksum::digest(&lines[start..])));
        }
        if !cuts.is_empty() {
            (self.blocks, self.patched) = self.storage_of(self.items.iter().flat_map(blocks_of));
        }
        let cut = |(boxes, tensors): (_, Vec<(usize, _)>)| Cut {
            items: tensors.into_iter().map(|tensor| tensor.0).collect(),
            boxes,
        };
        self.cuts = cuts.into_iter().map(cut).collect();
        let mut text = SEAL.close(&self);
        let digest = checksum::digest(&text);
        text.extend(lines);
        (text, digest)
    }

    fn part(&self, digests: Vec<&String>, files: &HashMap<&String, usize>) -> Part {
        let patched = self.patches_of(digests.iter().copied());
        let with_places = |digest: &String| {
            let places = self.blocks.get(digest).into_iter().flatten();
            (digest.clone(), places.map(|place| (files[&place.file], place.offset)).collect())
        };
        let bases = patched.values().map(|patches| &patches.base);
        Part { blocks: digests.into_iter().chain(bases).map(with_places).collect(), patched }
    }

    /// The parts of this outline that have blocks of the given shards, each of the item at a position.
    pub(crate) fn parts_for<'a>(&self, shards: impl Iterator<Item = (usize, &'a Shard)>) -> BTreeSet<usize> {
        let cuts = self.cuts.iter().enumerate();
        let cut_of: HashMap<_, _> =
            cuts.flat_map(|(at, cut)| cut.items.iter().map(move |it| (*it, at))).collect();
        let wanted: HashSet<_> = shards
            .filter_map(|(item, shard)| Some((*cut_of.get(&item)?, &shard.offsets, shard.tensor.shape())))
            .collect();
        let mut parts = BTreeSet::new();
        for (cut, offsets, shape) in wanted {
            let overlaps = |(starts, lengths): &(Shape, Shape)| {
                let mut axes = starts.iter().zip(lengths).zip(offsets.iter().zip(shape));
                axes.all(|((&a, &a_len), (&b, &b_len))| {
                    a < b.saturating_add(b_len) && b < a.saturating_add(a_len)
                })
            };
            parts.extend(self.cuts[cut].boxes.iter().enumerate().filter(|it| overlaps(it.1)).map(|it| it.0));
        }
        parts
    }

    /// Adds the blocks of part `number`. `None` if they do not fit the outline, whose `files` are given in order.
    fn add_part(&mut self, number: usize, part: Part, files: &[String]) -> Option<()> {
        let mut digests = part.blocks.iter().map(|block| block.0.clone());
        for cut in &self.cuts {
            let Some((offsets, shape)) = cut.boxes.get(number) else { continue };
            for &item in &cut.items {
                let Body::Tensor { blocks, .. } = &mut self.items.get_mut(item)?.body else { return None };
                blocks.push(Block {
                    offsets: offsets.clone(),
                    shape: shape.clone(),
                    digest: digests.next()?,
                });
            }
        }
        let place = |(file, offset): (usize, u64)| Some(Place { file: files.get(file)?.clone(), offset });
        for (digest, places) in part.blocks.into_iter().filter(|block| !block.1.is_empty()) {
            self.blocks.insert(digest, places.into_iter().map(place).collect::<Option<_>>()?);
        }
        self.patched.extend(part.patched);
        Some(())
    }
}

/// A manifest's file, of which the outline has been read.
pub(crate) struct ManifestFile {
    blob: Arc<dyn Blob>,
    /// Where each part starts, and then where the last one ends.
    bounds: Vec<u64>,
}

impl ManifestFile {
    /// Reads the outline, which must have `digest`.
    pub(crate) fn open(blob: Arc<dyn Blob>, digest: &str) -> Result<(Self, Manifest)> {
        let (mut text, size) = (Vec::new(), blob.size());
        while text.last() != Some(&b'\n') && (text.len() as u64) < size.min(LINE_LIMIT) {
            let start = text.len();
            text.resize(size.min(2 * start as u64 + FIRST_READ) as usize, 0);
            blob.read_at(start as u64, &mut text[start..])?;
            let line = (&text[start..]).skip_until(b'\n').unwrap_or_default();
            text.truncate(start + line);
        }
        check_digest(&text, digest, blob.name())?;
        let outline: Manifest = SEAL.open(&text, blob.name())?;
        let mut bounds = vec![text.len() as u64];
        for (index, &(bytes, _)) in outline.parts.iter().enumerate() {
            bounds.push(bounds[index].saturating_add(bytes));
        }
        let (expected, file) = (bounds[outline.parts.len()], Self { blob, bounds });
        if expected != size {
            return Err(
                file.damaged(format!("it is truncated or extended: expected {expected} bytes, found {size}"))
            );
        }
        let most_boxes = outline.cuts.iter().map(|cut| cut.boxes.len()).max().unwrap_or(0);
        if most_boxes != outline.parts.len() || outline.parts.iter().any(|part| part.0 > LINE_LIMIT) {
            return Err(file.damaged("its parts cannot exist".into()));
        }
        let outline = file.checked(outline)?;
        Ok((file, outline))
    }

    /// `outline`, with the blocks of the parts `numbers`, which ascend.
    pub(crate) fn read(&self, mut outline: Manifest, numbers: &[usize]) -> Result<Manifest> {
        let (files, path) = (Vec::from_iter(outline.files.keys().cloned()), self.blob.name());
        for run in numbers.chunk_by(|a, b| a + 1 == *b).flat_map(|run| run.chunks(64)) {
            let start = self.bounds[run[0]];
            let mut text = vec![0; (self.bounds[run[0] + run.len()] - start) as usize];
            self.blob.read_at(start, &mut text)?;
            for &number in run {
                let (bytes, digest) = &outline.parts[number];
                let line = &text[(self.bounds[number] - start) as usize..][..*bytes as usize];
                check_digest(line, digest, path)?;
                let added = outline.add_part(number, json::parse(line, path, SEAL.what)?, &files);
                added.ok_or_else(|| self.damaged(format!("its part {number} cannot exist")))?;
            }
        }
        self.checked(Manifest { cuts: Vec::new(), parts: Vec::new(), ..outline })
    }

    fn checked(&self, manifest: Manifest) -> Result<Manifest> {
        manifest.problem().map_or(Ok(manifest), |problem| Err(self.damaged(problem)))
    }

    fn damaged(&self, problem: String) -> weightplane_base::Error {
        CheckpointError::Inconsistent { path: self.blob.name().into(), problem }.into()
    }
}
