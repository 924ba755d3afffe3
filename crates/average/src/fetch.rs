//! The same stretch of several tensors at once, in bounded memory.

use std::ops::Range;

use weightplane_base::{Error, Result};
use weightplane_plan::{Read, Scratch, Source, TensorInfo, take};
use weightplane_tensor::{Dtype, Piece, exact};

use crate::AverageError;

/// Kernels work on this many values at a time, whose f64 form stays in the L1 cache.
pub(crate) const BLOCK: usize = 2048;
/// What a thread reads of all inputs before it computes.
const MOST_BYTES: u64 = 4 << 20;

/// Room for a block, on cache lines: a vector that straddles two takes twice as long.
#[repr(align(64))]
pub(crate) struct Wide(pub(crate) [f64; BLOCK]);

impl Wide {
    pub(crate) fn new() -> Self {
        Self([0.0; BLOCK])
    }
}

/// An input, and a tensor in its catalog.
pub(crate) type Origin = (usize, usize);

/// The dtype that arithmetic sees: a complex number is two floats.
pub(crate) fn lane(dtype: Dtype) -> Dtype {
    if dtype == Dtype::C64 { Dtype::F32 } else { dtype }
}

pub(crate) fn size(dtype: Dtype) -> usize {
    lane(dtype).bits() as usize / 8
}

pub(crate) fn count(info: &TensorInfo) -> u64 {
    info.bytes / size(info.dtype) as u64
}

/// Some values of one input.
#[derive(Clone, Copy)]
pub(crate) struct Values<'a> {
    pub(crate) input: usize,
    pub(crate) dtype: Dtype,
    pub(crate) bytes: &'a [u8],
}

impl Values<'_> {
    pub(crate) fn len(&self) -> usize {
        self.bytes.len() / size(self.dtype)
    }

    pub(crate) fn widen(&self, wide: &mut [f64]) {
        exact::widen(self.dtype, self.bytes, wide);
    }

    pub(crate) fn integers(&self) -> impl Iterator<Item = i128> {
        exact::integers(self.dtype, self.bytes)
    }
}

/// A range of values of the tensors that one result comes from.
pub(crate) struct Stretch<'a> {
    pub(crate) origins: &'a [Origin],
    pub(crate) range: Range<u64>,
}

pub(crate) struct Inputs<'a> {
    sources: Vec<&'a dyn Source>,
    /// The values in one batch: few enough to stay in the cache, unless storage wants larger reads.
    pub(crate) batch: u64,
}

impl<'a> Inputs<'a> {
    pub(crate) fn new(sources: Vec<&'a dyn Source>, batch: u64) -> Self {
        Self { sources, batch }
    }

    pub(crate) fn batch_for(sources: &[&dyn Source]) -> u64 {
        let windows = sources.iter().flat_map(|source| source.blobs()).map(|blob| blob.access().window);
        let bytes = windows.fold(256 << 10, u64::max).min(MOST_BYTES / sources.len().max(1) as u64);
        (bytes / 4).next_multiple_of(BLOCK as u64).max(BLOCK as u64)
    }

    /// Calls `work` on each block of each stretch, with the stretch's position and the block's place in it.
    /// `work` returns whether its result is sound; if not, `fault` is asked what to say.
    pub(crate) fn visit(
        &self,
        stretches: &[Stretch<'_>],
        scratch: &mut Scratch,
        mut work: impl FnMut(usize, Range<usize>, &[Values<'_>]) -> bool,
        fault: impl Fn(usize, u64) -> Error,
    ) -> Result<()> {
        let info = |&(input, tensor): &Origin| &self.sources[input].catalog().tensors[tensor];
        let span = |origin: &Origin, range: &Range<u64>| {
            let size = size(info(origin).dtype);
            range.start as usize * size..range.end as usize * size
        };
        let all = || {
            stretches.iter().flat_map(|stretch| stretch.origins.iter().map(|origin| (origin, &stretch.range)))
        };
        let in_memory = |&(input, tensor): &Origin| self.sources[input].in_memory(tensor);
        let needed = all()
            .filter(|(origin, _)| in_memory(origin).is_none())
            .map(|(origin, range)| span(origin, range).len())
            .sum();

        let piece = &Piece::WHOLE;
        scratch.with_buffer(needed, |buffer, scratch| {
            if needed > 0 {
                let (mut free, mut reads) =
                    (&mut *buffer, Vec::from_iter(self.sources.iter().map(|_| Vec::new())));
                for (origin, range) in all().filter(|(origin, _)| in_memory(origin).is_none()) {
                    let bytes = span(origin, range);
                    reads[origin.0].push(Read {
                        tensor: origin.1,
                        piece,
                        offset: bytes.start as u64,
                        out: take(&mut free, bytes.len()),
                    });
                }
                self.sources
                    .iter()
                    .zip(&mut reads)
                    .try_for_each(|(source, reads)| source.fill(reads, scratch))?;
            }
            let (mut fetched, mut whole, mut block) = (&*buffer, Vec::new(), Vec::new());
            for (index, Stretch { origins, range }) in stretches.iter().enumerate() {
                whole.clear();
                whole.extend(origins.iter().map(|origin| {
                    let bytes = span(origin, range);
                    let bytes = match in_memory(origin) {
                        Some(all) => &all[bytes],
                        None => fetched.split_off(..bytes.len()).unwrap_or_default(),
                    };
                    Values { input: origin.0, dtype: lane(info(origin).dtype), bytes }
                }));
                let len = (range.end - range.start) as usize;
                for start in (0..len).step_by(BLOCK) {
                    let place = start..len.min(start + BLOCK);
                    if work(index, place.clone(), cut(&whole, &place, &mut block)) {
                        continue;
                    }
                    let first = range.start + start as u64;
                    if let Some(error) = origins
                        .iter()
                        .zip(&block)
                        .find_map(|(origin, values)| self.not_finite(origin, values, first))
                    {
                        return Err(error);
                    }
                    let at = place
                        .clone()
                        .find(|&at| !work(index, at..at + 1, cut(&whole, &(at..at + 1), &mut block)));
                    return Err(fault(index, range.start + at.unwrap_or(start) as u64));
                }
            }
            Ok(())
        })
    }

    fn not_finite(&self, &(input, tensor): &Origin, values: &Values<'_>, first: u64) -> Option<Error> {
        let (catalog, mut wide) = (self.sources[input].catalog(), vec![0.0; values.len()]);
        values.widen(&mut wide);
        let (at, &value) = wide.iter().enumerate().find(|(_, value)| !value.is_finite())?;
        let info = &catalog.tensors[tensor];
        let element = (first + at as u64) * values.dtype.bits() / info.dtype.bits();
        Some(
            AverageError::NotFinite {
                input: catalog.name.clone(),
                tensor: info.name.clone(),
                element,
                value,
            }
            .into(),
        )
    }
}

fn cut<'a, 'b>(
    whole: &[Values<'a>],
    place: &Range<usize>,
    block: &'b mut Vec<Values<'a>>,
) -> &'b [Values<'a>] {
    block.clear();
    block.extend(whole.iter().map(|values| {
        let size = size(values.dtype);
        Values { bytes: &values.bytes[place.start * size..place.end * size], ..*values }
    }));
    block
}

/// Cuts ranges of tensors, and groups them into batches of up to `most` values.
pub(crate) fn batches<T: Copy>(
    ranges: impl Iterator<Item = (T, Range<u64>)>,
    most: u64,
) -> impl Iterator<Item = Vec<(T, Range<u64>)>> {
    let pieces = ranges.flat_map(move |(id, range)| {
        range.clone().step_by(most as usize).map(move |start| (id, start..range.end.min(start + most)))
    });
    let mut pieces = pieces.peekable();
    std::iter::from_fn(move || {
        let (mut batch, mut room) = (Vec::new(), most);
        while let Some((id, range)) = pieces.next_if(|(_, range)| range.end - range.start <= room) {
            room -= range.end - range.start;
            batch.push((id, range));
        }
        (!batch.is_empty()).then_some(batch)
    })
}
