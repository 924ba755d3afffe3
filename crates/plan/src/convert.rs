use weightplane_base::Result;
use weightplane_tensor::{Dtype, cast};

use crate::execute::take;
use crate::{Catalog, PlanError, Read, Scratch, Source, StoredSource, TensorInfo};

/// What is read before it is cast stays in the L2 cache, unless the storage wants larger reads.
const MIN_BATCH_BYTES: u64 = 512 << 10;

/// One tensor of a [`Converted`] source.
pub struct Conversion {
    /// Its position in the source that is wrapped.
    pub tensor: usize,
    /// Its new name.
    pub name: String,
    /// Its new type. If that differs, both must be [castable](Dtype::is_castable).
    pub dtype: Dtype,
}

/// A stage that picks, renames and casts tensors.
pub struct Converted<'a> {
    /// What it holds. The tensors must stay as they are.
    pub catalog: Catalog,
    source: &'a dyn Source,
    /// For each tensor, its position in the wrapped source.
    origins: Vec<usize>,
    batch_bytes: usize,
}

impl<'a> Converted<'a> {
    /// Wraps `source`. The new names must differ.
    pub fn new(source: &'a dyn Source, conversions: Vec<Conversion>) -> Result<Self> {
        let mut catalog = source.catalog().clone();
        let describe = |Conversion { tensor, name, dtype }| {
            Ok((TensorInfo::new(name, dtype, source.catalog().tensors[tensor].shape.clone())?, tensor))
        };
        let origins = catalog.set_tensors(conversions.into_iter().map(describe).collect::<Result<_>>()?)?;
        let batch_bytes =
            source.blobs().map(|blob| blob.access().window).fold(MIN_BATCH_BYTES, u64::max) as usize;
        Ok(Self { catalog, source, origins, batch_bytes })
    }

    fn origin(&self, tensor: usize) -> &TensorInfo {
        &self.source.catalog().tensors[self.origins[tensor]]
    }

    /// The size in the wrapped source of what takes `bytes` of `tensor` here.
    fn unconverted(&self, tensor: usize, bytes: u64) -> u64 {
        bytes / (self.catalog.tensors[tensor].dtype.bits() / 8) * (self.origin(tensor).dtype.bits() / 8)
    }

    fn cast_batch(&self, batch: &mut [Read<'_>], scratch: &mut Scratch) -> Result<()> {
        let len = |read: &Read<'_>| self.unconverted(read.tensor, read.out.len() as u64) as usize;
        scratch.with_buffer(batch.iter().map(len).sum(), |mut free, scratch| {
            let mirror =
                |read: &Read<'_>| (self.unconverted(read.tensor, read.offset), take(&mut free, len(read)));
            let places: Vec<_> = batch.iter().map(mirror).collect();
            let mut inputs: Vec<_> = (batch.iter().zip(places))
                .map(|(read, (offset, out))| Read {
                    tensor: self.origins[read.tensor],
                    piece: read.piece,
                    offset,
                    out,
                })
                .collect();
            self.source.fill(&mut inputs, scratch)?;
            batch.iter_mut().zip(inputs).try_for_each(|(read, input)| {
                let (origin, dtype) = (self.origin(read.tensor), self.catalog.tensors[read.tensor].dtype);
                cast(origin.dtype, input.out, dtype, read.out).map_err(|overflow| {
                    let element = read.offset * 8 / dtype.bits() + overflow.index as u64;
                    PlanError::Overflow { tensor: origin.name.clone(), element, value: overflow.value, dtype }
                        .into()
                })
            })
        })
    }
}

impl Source for Converted<'_> {
    fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    fn fill(&self, reads: &mut [Read<'_>], scratch: &mut Scratch) -> Result<()> {
        let (mut unchanged, mut batch, mut batched) = (Vec::new(), Vec::new(), 0);
        for Read { tensor, piece, offset, out } in reads {
            let (tensor, piece) = (*tensor, *piece);
            let (from, to) = (self.origin(tensor).dtype, self.catalog.tensors[tensor].dtype);
            if from == to {
                unchanged.push(Read { tensor: self.origins[tensor], piece, offset: *offset, out });
                continue;
            }
            let step = self.batch_bytes / from.bits() as usize * to.bits() as usize;
            for (out, offset) in out.chunks_mut(step).zip((*offset..).step_by(step)) {
                let bytes = self.unconverted(tensor, out.len() as u64) as usize;
                if batched + bytes > self.batch_bytes {
                    self.cast_batch(&mut std::mem::take(&mut batch), scratch)?;
                    batched = 0;
                }
                batched += bytes;
                batch.push(Read { tensor, piece, offset, out });
            }
        }
        self.cast_batch(&mut batch, scratch)?;
        self.source.fill(&mut unchanged, scratch)
    }

    fn in_memory(&self, tensor: usize) -> Option<&[u8]> {
        let is_cast = self.origin(tensor).dtype != self.catalog.tensors[tensor].dtype;
        self.source.in_memory(self.origins[tensor]).filter(|_| !is_cast)
    }

    fn stored(&self) -> Vec<&StoredSource> {
        self.source.stored()
    }

    fn leaves_tensors_out(&self) -> bool {
        self.origins.len() < self.source.catalog().tensors.len()
    }
}
