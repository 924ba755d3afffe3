use std::collections::HashMap;
use std::sync::Arc;

use smallvec::SmallVec;
use weightplane_base::Result;
use weightplane_storage::{Blob, Spool};
use weightplane_tensor::{Piece, Tensor, check_cover};

use crate::gather::Gather;
use crate::source::copies_for;
use crate::{Catalog, PlanError, Read, Scratch, Source, TensorInfo};

/// So few bytes are not worth sparing the network.
const FEW_BYTES: u64 = 1 << 20;

/// Where one piece of a tensor is stored.
#[derive(Clone, Debug)]
pub struct Chunk {
    /// The piece.
    pub piece: Piece,
    /// The position of its file among the source's blobs.
    pub blob: usize,
    /// The byte at which its first element is.
    pub offset: u64,
    /// Its strides in elements, unless it is packed.
    pub strides: Option<Box<[u64]>>,
}

impl Chunk {
    /// A whole, packed tensor.
    pub fn whole(blob: usize, offset: u64) -> Self {
        Self { piece: Piece::WHOLE, blob, offset, strides: None }
    }

    /// Whether reading it in order, as a tensor of `shape`, goes back over the same bytes of its file.
    fn doubles_back(&self, shape: &[u64]) -> bool {
        let mut axes = shape
            .iter()
            .zip(self.strides.as_deref().unwrap_or_default())
            .rev()
            .filter(|&(&extent, _)| extent > 1);
        let reach = axes.try_fold(1u64, |reach, (&extent, &stride)| {
            (stride >= reach).then(|| reach.saturating_add(stride.saturating_mul(extent - 1)))
        });
        reach.is_none()
    }
}

/// The chunks of one tensor.
pub type Chunks = SmallVec<[Chunk; 1]>;

/// What a format finds in its files, not yet checked.
#[derive(Default)]
pub struct Inventory {
    /// All but the tensors.
    pub catalog: Catalog,
    /// The files that hold tensor data.
    pub blobs: Vec<Arc<dyn Blob>>,
    /// The tensors, in any order.
    pub tensors: Vec<(TensorInfo, Chunks)>,
}

impl Inventory {
    /// Adds a file, and returns the position by which chunks refer to it.
    pub fn add_blob(&mut self, blob: Arc<dyn Blob>) -> usize {
        self.blobs.push(blob);
        self.blobs.len() - 1
    }

    /// Adds the files and tensors of `other`, and what it read and left out.
    pub fn append(&mut self, mut other: Self) {
        let chunks = other.tensors.iter_mut().flat_map(|(_, chunks)| chunks);
        chunks.for_each(|chunk| chunk.blob += self.blobs.len());
        self.blobs.append(&mut other.blobs);
        self.tensors.append(&mut other.tensors);
        self.catalog.inputs.append(&mut other.catalog.inputs);
        self.catalog.left_out.append(&mut other.catalog.left_out);
    }
}

/// A source whose tensors lie in files. A format only has to say where.
pub struct StoredSource {
    /// What it holds. The tensors must stay as they are; the rest may be added to.
    pub catalog: Catalog,
    blobs: Vec<Arc<dyn Blob>>,
    /// How many bytes of each blob the chunks take.
    used: Vec<u64>,
    chunks: Vec<Chunks>,
}

impl StoredSource {
    /// Checks that names differ, and that each tensor's chunks cover it exactly once and lie inside
    /// their files.
    pub fn new(Inventory { mut catalog, mut blobs, mut tensors }: Inventory) -> Result<Self> {
        let (spool, mut used) = (Arc::new(Spool::default()), vec![0u64; blobs.len()]);
        for (info, chunks) in &mut tensors {
            let tensor = || info.name.clone();
            if !matches!(&chunks[..], [only] if only.piece.is_whole()) {
                check_cover(&info.shape, chunks.iter().map(|chunk| &chunk.piece)).map_err(|fault| {
                    PlanError::NotCovered { model: catalog.name.clone(), tensor: tensor(), fault }
                })?;
            }
            for chunk in chunks {
                let (blob, shape) = (&blobs[chunk.blob], chunk.piece.shape(&info.shape));
                let span = Tensor::span(info.dtype, &shape, chunk.strides.as_deref());
                let end = span.and_then(|span| span.checked_add(chunk.offset));
                let Some(end) = end.filter(|&end| end <= blob.size()) else {
                    let (file, size) = (blob.name().into(), blob.size());
                    return Err(PlanError::OutsideFile { file, tensor: tensor(), size }.into());
                };
                used[chunk.blob] = used[chunk.blob].saturating_add(end - chunk.offset);
                // Every tile of a transposed view reads all of its span. The blobs name a set of
                // bundles, so they must not depend on whether the hub's cache has the file.
                if end - chunk.offset > FEW_BYTES
                    && chunk.doubles_back(&shape)
                    && (blob.is_remote() || blob.remote_id().is_some())
                {
                    blobs.push(spool.keep(blob.clone(), chunk.offset..end));
                    chunk.blob = blobs.len() - 1;
                }
            }
        }
        let chunks = catalog.set_tensors(tensors)?;
        Ok(Self { catalog, blobs, used, chunks })
    }

    /// The files.
    pub fn blobs(&self) -> &[Arc<dyn Blob>] {
        &self.blobs
    }

    /// The files of which the tensors take the greater part, or all but a little.
    pub(crate) fn mostly_used_blobs(&self) -> impl Iterator<Item = &dyn Blob> {
        // Several blobs may be views of one file.
        let mut files = HashMap::<&str, u64>::new();
        for (blob, &used) in self.blobs.iter().zip(&self.used) {
            let total = files.entry(blob.name()).or_default();
            *total = total.saturating_add(used);
        }
        self.blobs.iter().map(|blob| &**blob).filter(move |blob| {
            let used = files[blob.name()];
            blob.size().saturating_sub(used) <= used.max(FEW_BYTES)
        })
    }
}

impl Source for StoredSource {
    fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    fn fill(&self, reads: &mut [Read<'_>], scratch: &mut Scratch) -> Result<()> {
        let mut copies = Vec::with_capacity(reads.len());
        for (index, read) in reads.iter().enumerate() {
            let info = &self.catalog.tensors[read.tensor];
            for chunk in &self.chunks[read.tensor] {
                copies_for(
                    info,
                    (read.piece, read.range()),
                    (&chunk.piece, chunk.strides.as_deref()),
                    |mut copy| {
                        copy.from += chunk.offset;
                        copies.push((chunk.blob, index, copy));
                    },
                )?;
            }
        }
        let mut gather = Gather::new(self, reads, scratch);
        copies.into_iter().try_for_each(|(blob, read, copy)| gather.add(blob, read, copy))?;
        gather.flush()
    }

    fn packed_chunk(&self, tensor: usize) -> Option<&Chunk> {
        match &self.chunks[tensor][..] {
            [only] if only.piece.is_whole() && only.strides.is_none() => Some(only),
            _ => None,
        }
    }

    fn stored(&self) -> Vec<&StoredSource> {
        vec![self]
    }
}
