//! Plans whose target is new memory.

use std::collections::BTreeMap;

use weightplane_base::{Control, Result};
use weightplane_tensor::{Buffer, Device, Pages, Piece, StridedCopy, Tensor};

use crate::scatter::Scatter;
use crate::source::copies_for;
use crate::{Chunk, Content, MemorySource, Plan, Source, Stream, Target, Wanted, execute};

/// Small tensors share an allocation up to this size, which any one of them keeps alive.
const SLAB_BYTES: u64 = 16 << 20;
/// As torch aligns its own tensors, on the host and on a GPU.
const TENSOR_ALIGN: [u64; 2] = [64, 512];

/// Reads `pieces` into new tensors, in that order.
pub fn load(source: &dyn Source, pieces: Vec<Wanted>, control: &Control) -> Result<Vec<Tensor>> {
    load_on(source, pieces, Device::Cpu, control)
}

/// As [`load`], on `device`.
pub fn load_on(
    source: &dyn Source,
    pieces: Vec<Wanted>,
    device: Device,
    control: &Control,
) -> Result<Vec<Tensor>> {
    let allocate = |len| weightplane_cuda::allocate(len, device);
    load_slabs(source, pieces, TENSOR_ALIGN[usize::from(device != Device::Cpu)], allocate, control)
}

/// As [`load`], in memory from `allocate`. All of that is written before any is read.
pub fn load_in(
    source: &dyn Source,
    pieces: Vec<Wanted>,
    allocate: fn(u64) -> Result<Pages>,
    control: &Control,
) -> Result<Vec<Tensor>> {
    load_slabs(source, pieces, TENSOR_ALIGN[0], |len| allocate(len).map(Buffer::from), control)
}

fn load_slabs(
    source: &dyn Source,
    pieces: Vec<Wanted>,
    align: u64,
    allocate: impl Fn(u64) -> Result<Buffer>,
    control: &Control,
) -> Result<Vec<Tensor>> {
    let mut tensors = Vec::with_capacity(pieces.len());
    let mut slabs: Vec<Stream> = Vec::new();
    for wanted in pieces {
        if slabs.last().is_none_or(|slab| slab.size().saturating_add(wanted.bytes) > SLAB_BYTES) {
            slabs.push(Stream::default());
        }
        slabs.last_mut().map(|slab| slab.push(Content::Piece(wanted), align));
    }
    let plan = Plan::new(slabs);
    let mut memory = plan.streams.iter().map(|slab| allocate(slab.size())).collect::<Result<Vec<_>>>()?;
    let sink = |slab: &Buffer| {
        // SAFETY: the memory is new.
        slab.device()
            .gpu()
            .map(|_| unsafe { Scatter::new(slab, StridedCopy::contiguous(0, 0, slab.len() as u64)) })
    };
    let sinks: Vec<_> = memory.iter().map(sink).collect();
    let targets = memory.iter_mut().zip(&sinks).map(|(slab, sink)| match sink {
        Some(sink) => Ok(Target::Sink(sink)),
        None => slab.host_mut().map(Target::Memory),
    });
    execute(source, &plan, targets.collect::<Result<_>>()?, "loading", control)?;

    let catalog = source.catalog();
    for (slab, whole) in plan.streams.iter().zip(memory) {
        let ranges = slab.pieces().map(|(offset, wanted)| offset as usize..(offset + wanted.bytes) as usize);
        for ((_, wanted), buffer) in slab.pieces().zip(whole.share(ranges)) {
            tensors.push(Tensor::new(catalog.tensors[wanted.tensor].dtype, &wanted.shape(catalog), buffer)?);
        }
    }
    Ok(tensors)
}

/// As [`load`], for `pieces` in the catalog's order. Those that lie in one run of a file that can be
/// mapped are not copied; they are copy-on-write views of it.
///
/// # Safety
/// The source's files must not be written or truncated while any of the tensors lives.
pub unsafe fn load_mapped(
    source: &dyn Source,
    pieces: Vec<Wanted>,
    control: &Control,
) -> Result<Vec<Tensor>> {
    let catalog = source.catalog();
    // By file: where each tensor's bytes are, its place in `pieces`, and whether they are just the piece.
    let mut places = BTreeMap::<usize, Vec<_>>::new();
    for (index, wanted) in pieces.iter().enumerate().filter(|(_, wanted)| wanted.bytes > 0) {
        let info = &catalog.tensors[wanted.tensor];
        let is_aligned = |chunk: &&Chunk| chunk.offset.is_multiple_of(info.dtype.bits().div_ceil(8));
        let Some(chunk) = source.packed_chunk(wanted.tensor).filter(is_aligned) else { continue };
        let mut copies = Vec::new();
        copies_for(info, (&wanted.piece, 0..u64::MAX), (&Piece::WHOLE, None), |copy| copies.push(copy))?;
        let run = copies
            .pop()
            .filter(|copy| copies.is_empty() && copy.is_contiguous())
            .map(|copy| copy.read_range());
        let bytes = run.clone().unwrap_or(0..info.bytes);
        let range = (chunk.offset + bytes.start) as usize..(chunk.offset + bytes.end) as usize;
        places.entry(chunk.blob).or_default().push((range, index, run.is_some()));
    }

    let mut tensors: Vec<_> = pieces.iter().map(|_| None).collect();
    let mut to_cut = BTreeMap::new();
    let blobs: Vec<_> = source.blobs().collect();
    for (blob, mut places) in places {
        // SAFETY: the caller keeps the file as it is.
        let Some(pages) = (unsafe { blobs[blob].map() }).transpose()? else { continue };
        places.sort_by_key(|(range, ..)| range.start);
        for (&(_, index, is_piece), buffer) in
            places.iter().zip(Buffer::from(pages).share(places.iter().map(|place| place.0.clone())))
        {
            let info = &catalog.tensors[pieces[index].tensor];
            if is_piece {
                tensors[index] = Some(Tensor::new(info.dtype, &pieces[index].shape(catalog), buffer)?);
            } else {
                to_cut.insert(index, Tensor::new(info.dtype, &info.shape, buffer)?);
            }
        }
    }

    // Cutting from the map touches only the bytes that are kept, where a read would copy whole rows.
    let named =
        to_cut.iter().map(|(&index, whole)| (catalog.tensors[pieces[index].tensor].name.clone(), whole));
    let cuts = to_cut.keys().zip(0..).map(|(&index, tensor)| Wanted { tensor, ..pieces[index].clone() });
    let cut = load(&MemorySource::new(named, BTreeMap::new())?, cuts.collect(), control)?;
    to_cut.keys().zip(cut).for_each(|(&index, tensor)| tensors[index] = Some(tensor));

    let rest =
        pieces.into_iter().zip(&tensors).filter(|(_, tensor)| tensor.is_none()).map(|(wanted, _)| wanted);
    let mut read = load(source, rest.collect(), control)?.into_iter();
    Ok(tensors.into_iter().filter_map(|tensor| tensor.or_else(|| read.next())).collect())
}
