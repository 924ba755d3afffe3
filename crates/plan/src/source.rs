use std::ops::Range;

use weightplane_base::{Control, Result};
use weightplane_tensor::{Piece, StridedCopy, Tensor};

use crate::{Catalog, PlanError, TensorInfo};

/// A request for some consecutive bytes of a packed piece.
pub struct Read<'a> {
    /// The tensor's position in the catalog.
    pub tensor: usize,
    /// The piece of it.
    pub piece: &'a Piece,
    /// The first byte wanted.
    pub offset: u64,
    /// Where the bytes go.
    pub out: &'a mut [u8],
}

impl Read<'_> {
    /// The bytes wanted.
    pub fn range(&self) -> Range<u64> {
        self.offset..self.offset + self.out.len() as u64
    }
}

/// Emits the copies that fill `range` of the packed piece `wanted` from `held`, stored with `strides`.
pub fn copies_for(
    info: &TensorInfo,
    (wanted, range): (&Piece, Range<u64>),
    (held, strides): (&Piece, Option<&[u64]>),
    mut emit: impl FnMut(StridedCopy),
) -> Result<()> {
    wanted
        .copies_from(held, strides, info.dtype, &info.shape, |copy| copy.clip(&range, &mut emit))
        .ok_or_else(|| PlanError::SplitsByte { tensor: info.name.clone(), dtype: info.dtype }.into())
}

/// One thread's spare buffers, kept between tiles.
#[derive(Default)]
pub struct Scratch(Vec<Vec<u8>>);

impl Scratch {
    /// Lends `work` a buffer of `len` bytes with arbitrary contents. Loans may nest.
    pub fn with_buffer<T>(&mut self, len: usize, work: impl FnOnce(&mut [u8], &mut Self) -> T) -> T {
        let mut buffer = self.0.pop().unwrap_or_default();
        if buffer.len() < len {
            buffer = vec![0; len];
        }
        let result = work(&mut buffer[..len], self);
        self.0.push(buffer);
        result
    }
}

/// Something that lists its tensors and fills buffers with any piece of them.
pub trait Source: Send + Sync {
    /// What it holds.
    fn catalog(&self) -> &Catalog;

    /// Serves all of `reads`. They come together so that neighbours can share one request.
    fn fill(&self, reads: &mut [Read<'_>], scratch: &mut Scratch) -> Result<()>;

    /// The stored sources that this one reads, itself included if it is one. A stage passes on
    /// those of the sources that it wraps.
    fn stored(&self) -> Vec<&crate::StoredSource>;

    /// The one chunk that is all of `tensor`, packed, if this source gives its bytes unchanged. Its
    /// file is at that position among [`blobs`](#method.blobs).
    fn packed_chunk(&self, _tensor: usize) -> Option<&crate::Chunk> {
        None
    }

    /// All of `tensor`, packed, if it lies so in memory and can be read where it is.
    fn in_memory(&self, _tensor: usize) -> Option<&[u8]> {
        None
    }

    /// All of `tensor`, if it lies on a GPU.
    fn on_gpu(&self, _tensor: usize) -> Option<&Tensor> {
        None
    }

    /// Whether it offers only some of the tensors that are stored.
    fn leaves_tensors_out(&self) -> bool {
        false
    }
}

impl dyn Source + '_ {
    /// Runs a `job` that reads the whole model. Files that it mostly reads are cached before it, and
    /// afterwards the bytes that it had no need of, such as replicas, are checked too.
    pub fn read_whole<T>(&self, control: &Control, job: impl FnOnce() -> Result<T>) -> Result<T> {
        if self.leaves_tensors_out() {
            return job();
        }
        let mut worth_caching = self.stored().into_iter().flat_map(crate::StoredSource::mostly_used_blobs);
        worth_caching.try_for_each(|blob| blob.prepare_full_read(control))?;
        let result = job()?;
        self.blobs().try_for_each(|blob| blob.check_unread(control))?;
        Ok(result)
    }

    /// The files that hold the tensors.
    pub fn blobs(&self) -> impl Iterator<Item = &dyn weightplane_storage::Blob> {
        self.stored().into_iter().flat_map(|stored| stored.blobs().iter().map(|blob| &**blob))
    }
}
