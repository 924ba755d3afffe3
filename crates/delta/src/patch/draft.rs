//! A patch whose tiles are coded, and of which tensors can still be left out.

use std::ops::Range;
use std::sync::Arc;

use serde::Serialize;
use weightplane_base::{Control, Result};
use weightplane_plan::{Catalog, Source, StoredSource, TensorInfo, Wanted, source_of_blob};
use weightplane_storage::{Access, Blob};
use weightplane_tensor::{Dtype, Shape, checksum};

use super::PatchError;
use super::codec::Coder;
use super::format::{self, Cell, Entry, Origin, Outline, Record, Surroundings};
use super::on_gpu::{GpuWorker, JOB_FACTOR, shared_stream};
use super::shares::Cells;
use super::spill::{Held, Spill};
use super::tiles::{self, TileReader};

/// Four terabytes of them, whose hashes still fit in a header.
const MAX_TILES: usize = 1 << 24;

/// A coded tile, and where its payload is held.
pub(super) struct Coded {
    pub(super) tensor: usize,
    pub(super) record: Record,
    job: usize,
    offset: u64,
}

impl Coded {
    fn payload_bytes(&self) -> u64 {
        self.record.change.map_or(0, |(_, len)| len.into())
    }
}

/// The coded tiles of every tensor of a new version.
pub struct Draft<'a> {
    pub(super) tensors: &'a [TensorInfo],
    pub(super) origins: Vec<Origin>,
    cells: Vec<Cell>,
    pub(super) tiles: Vec<Coded>,
    held: Vec<Held>,
    pub(super) surroundings: Surroundings,
}

impl<'a> Draft<'a> {
    /// Codes each tensor of `new`, cut into `cells`, against the one of that name in `old`. Payloads
    /// beyond `in_memory` bytes go to the temporary folder.
    pub fn new(
        [old, new]: [&'a dyn Source; 2],
        cells: impl Fn(usize) -> Cells,
        in_memory: u64,
        control: &Control,
    ) -> Result<Self> {
        let catalog = new.catalog();
        let (origins, bases): (Vec<_>, Vec<_>) =
            catalog.tensors.iter().map(|info| origin(old.catalog(), info)).unzip();
        let with_bytes = (0..catalog.tensors.len()).filter(|&tensor| catalog.tensors[tensor].bytes > 0);
        let mut cut: Vec<_> = with_bytes
            .flat_map(|tensor| {
                cells(tensor).into_iter().map(move |(holders, piece)| (holders, Cell { tensor, piece }))
            })
            .collect();
        // What a rank holds then lies in few runs, and takes few requests.
        cut.sort_by(|a, b| a.0.cmp(&b.0));
        let cells: Vec<_> = cut.into_iter().map(|(_, cell)| cell).collect();
        let mut places = Vec::new();
        for Cell { tensor, piece } in &cells {
            let bytes = Wanted::piece(catalog, *tensor, piece.clone())?.bytes;
            places.extend(tiles::ranges(bytes).map(|range| (*tensor, piece, range)));
            if places.len() > MAX_TILES {
                return Err(PatchError::TooLarge { model: catalog.name.clone(), limit: MAX_TILES }.into());
            }
        }

        let (spill, phase) = (Spill::new(in_memory), control.phase("comparing", catalog.bytes()));
        let code = |(coder, [old_reader, new_reader], payloads, gpu): &mut Worker,
                    job: &&[tiles::Place<'_>]| {
            let on_gpu = gpu.encode([old, new], &bases, job)?;
            let left = job.iter().zip(&on_gpu).filter(|(_, coded)| coded.is_none());
            let left: Vec<_> = left.map(|(place, _)| place.clone()).collect();
            let in_old = left
                .iter()
                .filter_map(|(tensor, piece, range)| Some((bases[*tensor]?, *piece, range.clone())));
            let mut olds = old_reader.read(old, &in_old.collect::<Vec<_>>())?.into_iter();
            let (mut news, mut coded) =
                (new_reader.read(new, &left)?.into_iter(), Vec::with_capacity(job.len()));
            payloads.clear();
            for (&(tensor, _, ref range), on_gpu) in job.iter().zip(on_gpu) {
                let start = payloads.len();
                let record = if let Some((record, payload)) = on_gpu {
                    payloads.extend(payload);
                    record
                } else {
                    let (old, new) =
                        (bases[tensor].and_then(|_| olds.next()), news.next().unwrap_or_default());
                    // Hashing comes first, since it keeps up with the memory and leaves the tiles in the cache.
                    let hash = |bytes| checksum::of_block(bytes).to_le_bytes();
                    let (base, result) = (old.map(hash), hash(new));
                    let has_changed = coder.encode(catalog.tensors[tensor].dtype, old, new, payloads);
                    Record { base, change: has_changed.then(|| (result, (payloads.len() - start) as u32)) }
                };
                coded.push(Coded { tensor, record, job: 0, offset: start as u64 });
                phase.advance(range.end - range.start);
            }
            Ok((coded, spill.keep(payloads)?))
        };
        let cost = |(tensor, _, range): &tiles::Place<'_>| {
            let stream = bases[*tensor].and_then(|base| shared_stream([old, new], [base, *tensor]));
            (range.end - range.start).div_ceil(stream.map_or(1, |_| JOB_FACTOR))
        };
        let (jobs, blobs) = (tiles::jobs(&places, cost), || old.blobs().chain(new.blobs()));
        let done = tiles::map_jobs(&jobs, tiles::threads(blobs(), control), control, code)?;
        blobs().try_for_each(Blob::check_unchanged)?;
        let (coded, held): (Vec<Vec<_>>, _) = done.into_iter().unzip();
        let of_job =
            |(job, coded): (usize, Vec<Coded>)| coded.into_iter().map(move |tile| Coded { job, ..tile });
        let tiles = coded.into_iter().enumerate().flat_map(of_job).collect();
        Ok(Self {
            tensors: &catalog.tensors,
            origins,
            cells,
            tiles,
            held,
            surroundings: Surroundings::default(),
        })
    }

    /// The size of each tensor's payloads.
    pub fn sizes(&self) -> Vec<u64> {
        let mut sizes = vec![0; self.tensors.len()];
        self.tiles.iter().for_each(|tile| sizes[tile.tensor] += tile.payload_bytes());
        sizes
    }

    /// The patch of the tensors that are `listed`.
    pub fn finish(self, listed: &[bool]) -> Made {
        let sizes = self.sizes();
        let Self { tensors, origins, mut cells, mut tiles, held, surroundings } = self;
        let (mut entries, mut positions) = (Vec::new(), Vec::new());
        for ((info, &origin), &is_listed) in tensors.iter().zip(&origins).zip(listed) {
            positions.push(entries.len());
            let (name, dtype) = (|| info.name.clone(), info.dtype.name());
            entries.extend(is_listed.then(|| Entry {
                name: name(),
                dtype: dtype.into(),
                shape: info.shape.clone(),
                origin,
            }));
        }
        cells.retain(|cell| listed[cell.tensor]);
        cells.iter_mut().for_each(|cell| cell.tensor = positions[cell.tensor]);
        tiles.retain(|tile| listed[tile.tensor]);

        let named = |wanted| tensors.iter().zip(&origins).filter(move |(_, origin)| **origin == wanted);
        let [added, replaced] = [Origin::Added, Origin::Replaced]
            .map(|wanted| named(wanted).map(|(info, _)| info.name.clone()).collect());
        let removed = surroundings.removed.clone();
        let records: Vec<_> = tiles.iter().map(|tile| tile.record).collect();
        let header = format::header(&Outline { tensors: entries, cells, surroundings }, &records);
        let mut made = Made {
            summary: Summary {
                bytes: header.len() as u64,
                model_bytes: tensors.iter().map(|info| info.bytes).sum(),
                tensors: tensors.len(),
                changed: origins
                    .iter()
                    .zip(sizes)
                    .filter(|&(&origin, size)| origin == Origin::Patched && size > 0)
                    .count(),
                added,
                replaced,
                removed,
            },
            parts: vec![(0..header.len() as u64, held.len(), 0)],
            held,
        };
        made.held.push(Held::Memory(Box::new(header)));
        for run in tiles.chunk_by(|a, b| (a.job, a.offset + a.payload_bytes()) == (b.job, b.offset)) {
            let start = made.summary.bytes;
            made.summary.bytes += run.iter().map(Coded::payload_bytes).sum::<u64>();
            made.parts.push((start..made.summary.bytes, run[0].job, run[0].offset));
        }
        made
    }
}

type Worker = (Coder, [TileReader; 2], Vec<u8>, GpuWorker);

/// What `old` has in place of `info`, and where if that is its base.
fn origin(old: &Catalog, info: &TensorInfo) -> (Origin, Option<usize>) {
    match old.find(&info.name) {
        Some(base) if old.tensors[base] == *info => (Origin::Patched, Some(base)),
        Some(_) => (Origin::Replaced, None),
        None => (Origin::Added, None),
    }
}

/// What a patch does.
#[derive(Clone, Debug, Serialize)]
pub struct Summary {
    /// Its size.
    pub bytes: u64,
    /// The size of the new version's tensors.
    pub model_bytes: u64,
    /// Their number.
    pub tensors: usize,
    /// How many of them changed in value alone.
    pub changed: usize,
    /// Those that are new.
    pub added: Vec<String>,
    /// Those that have another dtype or shape.
    pub replaced: Vec<String>,
    /// Those that the new version lacks.
    pub removed: Vec<String>,
}

/// A finished patch, to be read as a file.
pub struct Made {
    /// What it does.
    pub summary: Summary,
    /// Its bytes in order: each range, and in which of `held` and where there it starts.
    parts: Vec<(Range<u64>, usize, u64)>,
    held: Vec<Held>,
}

impl Made {
    /// Fills `out`, which is as long as the patch.
    pub fn copy_to(&self, out: &mut [u8]) -> Result<()> {
        self.read_at(0, out)
    }

    /// Its bytes as the one tensor of a source, for the executor to write.
    pub fn into_source(self) -> Result<StoredSource> {
        let info = TensorInfo::new("patch".into(), Dtype::U8, Shape::from_slice(&[self.size()]))?;
        source_of_blob(info, Arc::new(self), 0)
    }
}

impl Blob for Made {
    fn name(&self) -> &str {
        "the new patch"
    }

    fn size(&self) -> u64 {
        self.summary.bytes
    }

    fn access(&self) -> Access {
        tiles::IN_MEMORY
    }

    fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let end = offset + out.len() as u64;
        let first = self.parts.partition_point(|(range, ..)| range.end <= offset);
        self.parts[first..].iter().take_while(|(range, ..)| range.start < end).try_for_each(
            |(range, held, at)| {
                let shared = range.start.max(offset)..range.end.min(end);
                let out = &mut out[(shared.start - offset) as usize..(shared.end - offset) as usize];
                self.held[*held].read_at(at + shared.start - range.start, out)
            },
        )
    }
}
