//! A patch whose header has been read and checked.

use std::ops::Range;
use std::sync::Arc;

use weightplane_base::{Error, Result};
use weightplane_plan::{Catalog, TensorInfo, Wanted};
use weightplane_storage::{Access, Blob, is_plain_name};
use weightplane_tensor::{Dtype, Piece, check_cover, checksum};

use super::PatchError;
use super::codec::{Coder, OVERHEAD};
use super::format::{self, Cell, Entry, Origin, Outline, Record, Surroundings};
use super::tiles::{self, TILE_BYTES};

/// A patch, of which only the header has been read. Payloads are fetched as they are needed.
pub struct Patch {
    pub(super) blob: Arc<dyn Blob>,
    /// The same, if it is in memory. Its payloads are then not copied, and cannot change once checked.
    memory: Option<Arc<dyn AsRef<[u8]> + Send + Sync>>,
    /// The listed tensors of the result.
    pub(super) catalog: Catalog,
    pub(super) origins: Vec<Origin>,
    /// By tensor, its cells and the positions of their tiles.
    pub(super) cells: Vec<Vec<(Piece, Range<usize>)>>,
    pub(super) tiles: Vec<Tile>,
    pub(super) surroundings: Surroundings,
}

pub(super) struct Tile {
    pub(super) tensor: usize,
    /// Its bytes within its packed cell.
    pub(super) range: Range<u64>,
    pub(super) base: Option<u64>,
    pub(super) result: u64,
    /// Where its payload is in the patch. Empty if it has not changed.
    pub(super) payload: Range<u64>,
}

impl Tile {
    pub(super) fn len(&self) -> usize {
        (self.range.end - self.range.start) as usize
    }
}

impl Patch {
    /// The patch in `bytes`.
    pub fn from_bytes(bytes: impl AsRef<[u8]> + Send + Sync + 'static) -> Result<Self> {
        let memory = Arc::new(bytes);
        Ok(Self { memory: Some(memory.clone()), ..Self::open(Arc::new(InMemory(memory)))? })
    }

    /// The patch in the file `blob`.
    pub fn open(blob: Arc<dyn Blob>) -> Result<Self> {
        let (Outline { tensors, cells, surroundings }, records, start) = format::read_header(&*blob)?;
        let catalog = Catalog { name: blob.name().into(), ..Catalog::default() };
        let mut patch = Self {
            blob,
            memory: None,
            catalog,
            origins: Vec::new(),
            cells: Vec::new(),
            tiles: Vec::new(),
            surroundings,
        };
        let end = patch.list(tensors).and_then(|()| patch.lay_out(cells, records, start));
        match end.ok_or_else(|| patch.damaged("its header describes tensors or tiles that cannot exist"))? {
            end if end == patch.blob.size() => Ok(patch),
            end => {
                Err(patch.damaged(&format!("it has {} bytes, and its tiles end at {end}", patch.blob.size())))
            }
        }
    }

    fn list(&mut self, entries: Vec<Entry>) -> Option<()> {
        for Entry { name, dtype, shape, origin } in entries {
            let dtype = Dtype::ALL.iter().find(|known| known.name() == dtype)?;
            self.catalog.tensors.push(TensorInfo::new(name, *dtype, shape).ok()?);
            self.origins.push(origin);
        }
        self.cells.resize(self.origins.len(), Vec::new());
        let Surroundings { removed, files, .. } = &self.surroundings;
        let is_sound = self.catalog.tensors.is_sorted_by(|a, b| a.name < b.name)
            && removed.is_sorted_by(|a, b| a < b)
            && removed.iter().all(|name| self.catalog.find(name).is_none())
            && files.keys().all(|name| name.split('/').all(is_plain_name));
        is_sound.then_some(())
    }

    /// Gives each tile its place, and returns where the last payload ends.
    fn lay_out(&mut self, cells: Vec<Cell>, records: Vec<Record>, mut at: u64) -> Option<u64> {
        let mut records = records.into_iter();
        for Cell { tensor, piece } in cells {
            let is_box = piece.cuts().iter().all(|cut| cut.ranges.len() == 1);
            self.catalog.tensors.get(tensor).filter(|info| is_box && piece.fits(&info.shape))?;
            let (first, cell) = (self.tiles.len(), Wanted::piece(&self.catalog, tensor, piece).ok()?);
            for range in tiles::ranges(cell.bytes) {
                let Record { base, change } = records.next()?;
                let (result, len) = change.or(base.map(|base| (base, 0)))?;
                let longest = OVERHEAD as u64 + range.end - range.start;
                let shortest = if base.is_none() { longest } else { change.map_or(0, |_| OVERHEAD as u64) };
                if base.is_some() != (self.origins[tensor] == Origin::Patched)
                    || !(shortest..=longest).contains(&len.into())
                {
                    return None;
                }
                let (base, result) = (base.map(u64::from_le_bytes), u64::from_le_bytes(result));
                self.tiles.push(Tile { tensor, range, base, result, payload: at..at + u64::from(len) });
                at += u64::from(len);
            }
            self.cells[tensor].push((cell.piece, first..self.tiles.len()));
        }
        let is_covered = |(info, cells): (&TensorInfo, &Vec<(Piece, _)>)| match &cells[..] {
            [] => info.bytes == 0,
            [(only, _)] if only.is_whole() => true,
            _ => check_cover(&info.shape, cells.iter().map(|cell| &cell.0)).is_ok(),
        };
        (records.len() == 0 && self.catalog.tensors.iter().zip(&self.cells).all(is_covered)).then_some(at)
    }

    /// The tensors that it lists, by name.
    pub fn tensors(&self) -> &[TensorInfo] {
        &self.catalog.tensors
    }

    pub(super) fn name(&self) -> String {
        self.blob.name().into()
    }

    pub(super) fn damaged(&self, problem: &str) -> Error {
        PatchError::Damaged { patch: self.name(), problem: problem.into() }.into()
    }

    /// The tile of the cell with `tiles` in which the byte at `offset` is.
    pub(super) fn tile_at(tiles: &Range<usize>, offset: u64) -> usize {
        tiles.start + (offset / TILE_BYTES) as usize
    }

    /// Fails unless `found` is the hash of the base of the tile at `index`.
    pub(super) fn check_base(&self, index: usize, found: u64) -> Result<()> {
        let own = &self.tiles[index];
        let Some(expected) = own.base.filter(|&base| base != found) else { return Ok(()) };
        let (patch, tensor) = (self.name(), self.catalog.tensors[own.tensor].name.clone());
        Err(match found == own.result {
            true => PatchError::AppliedAlready { patch, tensor, tile: index },
            false => PatchError::WrongBase { patch, tensor, tile: index, found, expected },
        }
        .into())
    }

    /// Turns `bytes` from the base of the changed tile at `index` into its result, and checks that.
    /// Says whether only a few elements changed.
    pub(super) fn advance(
        &self,
        index: usize,
        payload: &[u8],
        bytes: &mut [u8],
        coder: &mut Coder,
    ) -> Result<bool> {
        let (tile, tensors) = (&self.tiles[index], &self.catalog.tensors);
        let info = &tensors[tile.tensor];
        let decoded =
            coder.decode(info.dtype, payload, bytes).filter(|_| checksum::of_block(bytes) == tile.result);
        decoded.ok_or_else(|| self.damaged_tile(index))
    }

    /// The payload of the tile at `index`, if the patch is in memory.
    pub(super) fn lent(&self, index: usize) -> Option<&[u8]> {
        let payload = &self.tiles[index].payload;
        Some(&self.memory.as_deref()?.as_ref()[payload.start as usize..payload.end as usize])
    }

    pub(super) fn damaged_tile(&self, index: usize) -> weightplane_base::Error {
        let name = &self.catalog.tensors[self.tiles[index].tensor].name;
        self.damaged(&format!("tile {index}, of tensor {name:?}, fails its checksum"))
    }
}

/// The payloads of `tiles`, read into `buffer`. Neighbours share a request, and nothing else is read.
pub(super) fn fetch<'a>(tiles: &[(&'a Patch, usize)], buffer: &'a mut Vec<u8>) -> Result<Vec<&'a [u8]>> {
    if let Some(lent) = tiles.iter().map(|(patch, tile)| patch.lent(*tile)).collect() {
        return Ok(lent);
    }
    let place = |position: &usize| {
        let (patch, tile) = tiles[*position];
        (std::ptr::from_ref(patch), patch.tiles[tile].payload.start, patch.tiles[tile].payload.end)
    };
    let mut order: Vec<_> =
        (0..tiles.len()).filter(|position| place(position).1 < place(position).2).collect();
    order.sort_by_key(place);
    let (mut ranges, mut used) = (vec![0..0; tiles.len()], 0);
    for run in order.chunk_by(|a, b| (place(a).0, place(a).2) == (place(b).0, place(b).1)) {
        let first = used;
        for position in run {
            let (_, start, end) = place(position);
            ranges[*position] = used..used + (end - start) as usize;
            used = ranges[*position].end;
        }
        buffer.resize(buffer.len().max(used), 0);
        tiles[run[0]].0.blob.read_at(place(&run[0]).1, &mut buffer[first..used])?;
    }
    Ok(ranges.into_iter().map(|range| &buffer[range]).collect())
}

struct InMemory(Arc<dyn AsRef<[u8]> + Send + Sync>);

impl Blob for InMemory {
    fn name(&self) -> &str {
        "the patch"
    }

    fn size(&self) -> u64 {
        (*self.0).as_ref().len() as u64
    }

    fn access(&self) -> Access {
        tiles::IN_MEMORY
    }

    fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        out.copy_from_slice(&(*self.0).as_ref()[offset as usize..][..out.len()]);
        Ok(())
    }
}
