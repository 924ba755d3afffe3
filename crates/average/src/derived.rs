//! The stage behind every result.

use std::collections::BTreeMap;

use smallvec::SmallVec;
use weightplane_base::{Control, Result};
use weightplane_plan::{Catalog, Read, Scratch, Source, StoredSource, TensorInfo, Wanted, load_in};
use weightplane_tensor::{Dtype, Pages, Piece, Tensor, exact};

use crate::error::usage;
use crate::fetch::{Inputs, Origin, Stretch, Values, Wide, batches, lane, size};
use crate::{AverageError, Input};

pub(crate) type Origins = SmallVec<[Origin; 4]>;

/// Where a kernel writes one block.
pub(crate) struct Block<'a> {
    /// The tensor's position in the result.
    pub(crate) tensor: usize,
    /// The position of the block's first value in it.
    pub(crate) first: usize,
    pub(crate) dtype: Dtype,
    pub(crate) bytes: &'a mut [u8],
    /// As many as the block has values, with arbitrary contents.
    pub(crate) wide: &'a mut [f64],
    /// More room, for a kernel to size as it needs.
    pub(crate) spare: &'a mut Vec<f64>,
}

impl Block<'_> {
    /// Rounds [`wide`](Self::wide) into the result. Returns whether that is finite.
    pub(crate) fn finish(&mut self) -> bool {
        exact::narrow(self.wide, self.dtype, self.bytes)
    }

    /// Returns whether all fit.
    pub(crate) fn put(&mut self, integers: impl Iterator<Item = i128>) -> bool {
        let elements = self.bytes.chunks_exact_mut(size(self.dtype));
        integers.zip(elements).all(|(value, element)| exact::put_integer(value, self.dtype, element))
    }
}

type Kernel<'a> = Box<dyn Fn(&[Values<'_>], &mut Block<'_>) -> bool + Send + Sync + 'a>;

/// A model that is computed from others as it is read, in whole tensors.
pub struct Derived<'a> {
    /// What it holds. The tensors must stay as they are.
    pub catalog: Catalog,
    inputs: Vec<Input<'a>>,
    origins: Vec<Origins>,
    kernel: Kernel<'a>,
    batch: u64,
    leaves_tensors_out: bool,
}

impl<'a> Derived<'a> {
    /// `tensors` are sorted by name. All else that the result holds is as in the first input.
    pub(crate) fn new(
        inputs: Vec<Input<'a>>,
        tensors: Vec<(TensorInfo, Origins)>,
        kernel: impl Fn(&[Values<'_>], &mut Block<'_>) -> bool + Send + Sync + 'a,
    ) -> Self {
        let sources: Vec<&dyn Source> = inputs.iter().map(|input| &**input as _).collect();
        let (tensors, origins): (_, Vec<Origins>) = tensors.into_iter().unzip();
        let mut catalog = Catalog { tensors, ..Catalog::default() };
        catalog.inputs = sources.iter().flat_map(|source| source.catalog().inputs.clone()).collect();
        if let Some(first) = sources.first().map(|source| source.catalog()) {
            (catalog.name, catalog.metadata) = (first.name.clone(), first.metadata.clone());
            (catalog.side_files, catalog.left_out) = (first.side_files.clone(), first.left_out.clone());
        }
        let held: usize = sources.iter().map(|source| source.catalog().tensors.len()).sum();
        let leaves_tensors_out = origins.iter().map(Origins::len).sum::<usize>() < held;
        let batch = Inputs::batch_for(&sources);
        Self { catalog, inputs, origins, kernel: Box::new(kernel), batch, leaves_tensors_out }
    }

    /// Computes all of it, into new tensors.
    pub fn load(&self, control: &Control) -> Result<BTreeMap<String, Tensor>> {
        let source: &dyn Source = self;
        let tensors = source.read_whole(control, || {
            load_in(self, Wanted::everything(&self.catalog), Pages::recycled, control)
        })?;
        Ok(self.catalog.tensors.iter().map(|info| info.name.clone()).zip(tensors).collect())
    }
}

impl Source for Derived<'_> {
    fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    fn fill(&self, reads: &mut [Read<'_>], scratch: &mut Scratch) -> Result<()> {
        if reads.iter().any(|read| *read.piece != Piece::WHOLE) {
            return Err(usage("a computed model is read in whole tensors; write it first"));
        }
        let inputs = Inputs::new(self.inputs.iter().map(|input| &**input as _).collect(), self.batch);
        let in_values = |(index, read): (usize, &Read<'_>)| {
            let (bytes, size) = (read.range(), size(self.catalog.tensors[read.tensor].dtype) as u64);
            ((index, read.tensor, bytes.start / size), bytes.start / size..bytes.end / size)
        };
        let ranges: Vec<_> = reads.iter().enumerate().map(in_values).collect();
        let (mut wide, mut spare) = (Wide::new(), Vec::new());
        for batch in batches(ranges.into_iter(), inputs.batch) {
            let stretch = |((_, tensor, _), range): &((usize, usize, u64), std::ops::Range<u64>)| Stretch {
                origins: &self.origins[*tensor],
                range: range.clone(),
            };
            let stretches: Vec<_> = batch.iter().map(stretch).collect();
            let work = |index: usize, place: std::ops::Range<usize>, values: &[Values<'_>]| {
                let ((read, tensor, start), ref range) = batch[index];
                let (dtype, first) =
                    (lane(self.catalog.tensors[tensor].dtype), range.start as usize + place.start);
                let bytes = &mut reads[read].out[(first - start as usize) * size(dtype)..]
                    [..place.len() * size(dtype)];
                (self.kernel)(
                    values,
                    &mut Block {
                        tensor,
                        first,
                        dtype,
                        bytes,
                        wide: &mut wide.0[..place.len()],
                        spare: &mut spare,
                    },
                )
            };
            inputs.visit(&stretches, scratch, work, |index, element| {
                let TensorInfo { name, dtype, .. } = &self.catalog.tensors[batch[index].0.1];
                AverageError::OutOfRange { tensor: name.clone(), dtype: *dtype, element }.into()
            })?;
        }
        Ok(())
    }

    fn stored(&self) -> Vec<&StoredSource> {
        self.inputs.iter().flat_map(|input| input.stored()).collect()
    }

    fn leaves_tensors_out(&self) -> bool {
        self.leaves_tensors_out
    }
}

/// Lends a source to a [`Derived`].
pub(crate) struct Borrowed<'a>(pub(crate) &'a dyn Source);

impl Source for Borrowed<'_> {
    fn catalog(&self) -> &Catalog {
        self.0.catalog()
    }

    fn fill(&self, reads: &mut [Read<'_>], scratch: &mut Scratch) -> Result<()> {
        self.0.fill(reads, scratch)
    }

    fn in_memory(&self, tensor: usize) -> Option<&[u8]> {
        self.0.in_memory(tensor)
    }

    fn stored(&self) -> Vec<&StoredSource> {
        self.0.stored()
    }
}
