//! The stage that gathers rows.

use weightplane_base::Result;
use weightplane_plan::{Catalog, Content, Read, Scratch, Source, StoredSource, Stream, TensorInfo, Wanted};
use weightplane_tensor::{Dtype, Shape, long_list};

use crate::segment::ALIGN;
use crate::{Column, Segment, TableError};

/// Somewhere that rows can be fetched from by number.
pub trait RowReader: Send + Sync {
    /// Fills `out` with the rows `picks` of the column at that position. Neither is empty.
    fn read(&self, column: usize, picks: &[u64], out: &mut [u8], scratch: &mut Scratch) -> Result<()>;
}

/// Some rows of a table, as a source of whole tensors: the keys, the removed keys, then each column.
pub struct Picked<Reader> {
    reader: Reader,
    columns: Vec<Column>,
    keys: Vec<i64>,
    picks: Vec<u64>,
    removed: Vec<i64>,
    catalog: Catalog,
}

impl<Reader: RowReader> Picked<Reader> {
    /// The position of the first column among the tensors.
    pub const FIRST_COLUMN: usize = 2;

    pub(crate) fn new(
        reader: Reader,
        columns: Vec<Column>,
        keys: Vec<i64>,
        picks: Vec<u64>,
        removed: Vec<i64>,
    ) -> Result<Self> {
        let list = |name: &str, keys: &[i64]| {
            TensorInfo::new(name.into(), Dtype::I64, Shape::from_slice(&[keys.len() as u64]))
        };
        let column = |column: &Column| {
            TensorInfo::new(column.name.clone(), column.dtype, column.shape(keys.len() as u64))
        };
        let tensors =
            [list("keys", &keys), list("removed", &removed)].into_iter().chain(columns.iter().map(column));
        let catalog = Catalog { tensors: tensors.collect::<Result<_>>()?, ..Catalog::default() };
        Ok(Self { reader, columns, keys, picks, removed, catalog })
    }

    /// The columns.
    pub fn columns(&self) -> &[Column] {
        &self.columns
    }

    /// The rows' keys.
    pub fn keys(&self) -> &[i64] {
        &self.keys
    }

    /// The removed keys.
    pub fn removed(&self) -> &[i64] {
        &self.removed
    }

    /// Orders the rows by key. Fails if a key is there twice, or is removed as well.
    pub fn sorted(mut self) -> Result<Self> {
        if !self.keys.is_sorted() {
            let mut pairs = long_list(self.keys.len());
            pairs.extend(self.keys.iter().copied().zip(self.picks.iter().copied()));
            pairs.sort_unstable_by_key(|pair| pair.0);
            for ((key, pick), pair) in self.keys.iter_mut().zip(&mut self.picks).zip(pairs) {
                (*key, *pick) = pair;
            }
        }
        if let Some(&[key, _]) = self.keys.array_windows().find(|[a, b]| a == b) {
            return Err(TableError::DuplicateKey { key }.into());
        }
        self.removed.sort_unstable();
        self.removed.dedup();
        if let Some(&key) = self.removed.iter().find(|key| self.keys.binary_search(key).is_ok()) {
            return Err(TableError::UpdatedAndRemoved { key }.into());
        }
        Self::new(self.reader, self.columns, self.keys, self.picks, self.removed)
    }

    /// Describes sorted rows as the segment that `rank` of `world` writes. `None` if it is empty.
    pub fn segment(&self, rank: usize, world: usize) -> Option<Segment> {
        Segment::of(&self.keys, &self.removed, rank, world)
    }

    /// The bytes of that segment.
    pub fn stream(&self) -> Stream {
        let mut stream = Stream::default();
        for wanted in Wanted::everything(&self.catalog) {
            stream.push(Content::Piece(wanted), ALIGN);
        }
        stream
    }

    /// Fills `out` from byte `offset` of the tensor at position `tensor`.
    pub fn read_at(
        &self,
        tensor: usize,
        mut offset: u64,
        mut out: &mut [u8],
        scratch: &mut Scratch,
    ) -> Result<()> {
        let Some(column) = tensor.checked_sub(Self::FIRST_COLUMN) else {
            let keys: &[u8] = bytemuck::cast_slice(if tensor == 0 { &self.keys } else { &self.removed });
            out.copy_from_slice(&keys[offset as usize..][..out.len()]);
            return Ok(());
        };
        let width = self.columns[column].row_bytes() as usize;
        while !out.is_empty() {
            let (row, skip) = (offset as usize / width, offset as usize % width);
            let is_partial = skip > 0 || out.len() < width;
            let now;
            (now, out) = out.split_at_mut(if is_partial {
                out.len().min(width - skip)
            } else {
                out.len() / width * width
            });
            offset += now.len() as u64;
            if is_partial {
                let mut whole = vec![0; width];
                self.reader.read(column, &self.picks[row..=row], &mut whole, scratch)?;
                now.copy_from_slice(&whole[skip..][..now.len()]);
            } else {
                self.reader.read(column, &self.picks[row..][..now.len() / width], now, scratch)?;
            }
        }
        Ok(())
    }
}

impl<Reader: RowReader> Source for Picked<Reader> {
    fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    fn fill(&self, reads: &mut [Read<'_>], scratch: &mut Scratch) -> Result<()> {
        reads.iter_mut().try_for_each(|read| {
            debug_assert!(read.piece.is_whole());
            self.read_at(read.tensor, read.offset, read.out, scratch)
        })
    }

    fn stored(&self) -> Vec<&StoredSource> {
        Vec::new()
    }
}
