//! A tensor as a file, and a file as a tensor.

use std::sync::Arc;

use weightplane_base::Result;
use weightplane_storage::{Access, Blob};
use weightplane_tensor::Piece;

use crate::{Chunk, Chunks, Inventory, Read, Scratch, Source, StoredSource, TensorInfo};

/// The packed bytes of one tensor of a source that checks what it reads, as if they were a file.
pub struct TensorBlob {
    /// The source.
    pub source: Arc<dyn Source>,
    /// The tensor's position in its catalog.
    pub tensor: usize,
    /// Reads are cheapest when they start and end on multiples of this.
    pub block: u64,
}

impl Blob for TensorBlob {
    fn name(&self) -> &str {
        &self.source.catalog().tensors[self.tensor].name
    }

    fn size(&self) -> u64 {
        self.source.catalog().tensors[self.tensor].bytes
    }

    fn access(&self) -> Access {
        let depth = self.source.blobs().map(|blob| blob.access().depth).fold(1, usize::max);
        Access { window: 4 << 20, gap: self.block.max(64 << 10), block: self.block, depth }
    }

    fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let read = Read { tensor: self.tensor, piece: &Piece::WHOLE, offset, out };
        self.source.fill(&mut [read], &mut Scratch::default())
    }

    fn has_checksums(&self) -> bool {
        true
    }
}

/// A source of the one tensor that lies packed in `blob` from `offset`.
pub fn source_of_blob(info: TensorInfo, blob: Arc<dyn Blob>, offset: u64) -> Result<StoredSource> {
    let tensors = vec![(info, Chunks::from_iter([Chunk::whole(0, offset)]))];
    StoredSource::new(Inventory { blobs: vec![blob], tensors, ..Inventory::default() })
}
