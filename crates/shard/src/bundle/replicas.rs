//! Several ranks may hold the same elements: a whole norm, or only the key-value part of a fused
//! weight. A source needs each element once.

use std::collections::{BTreeMap, HashMap};

use weightplane_plan::{Chunk, Chunks, TensorInfo};
use weightplane_tensor::{Piece, packed_strides};

/// Keeps of each packed chunk what no earlier one holds.
pub(super) fn without_replicas(info: &TensorInfo, mut chunks: Chunks) -> Chunks {
    let shape = &info.shape;
    // Experts are cut along the first axis and never overlap; all else is cut along one other.
    let Some(axis) = chunks.iter().flat_map(|chunk| chunk.piece.cuts()).map(|cut| cut.axis).max() else {
        chunks.truncate(1);
        return chunks;
    };
    let mut held = HashMap::<Piece, BTreeMap<u64, u64>>::new();
    let mut kept = Chunks::new();
    for chunk in chunks {
        let held = held.entry(chunk.piece.clone().cut(shape, axis, [(0, shape[axis])])).or_default();
        let ranges = chunk.piece.ranges(shape, axis);
        // Each new range, and the index along the axis at which the chunk stores it.
        let (mut new, mut stored_at) = (Vec::new(), 0);
        for &(start, end) in &ranges {
            new.extend(
                subtract((start, end), held).into_iter().map(|range| (range, stored_at + range.0 - start)),
            );
            stored_at += end - start;
        }
        held.extend(new.iter().map(|&(range, _)| range));
        if new.iter().map(|(range, _)| range).eq(&ranges) {
            kept.push(chunk);
            continue;
        }
        let strides = packed_strides(&chunk.piece.shape(shape));
        kept.extend(new.into_iter().map(|(range, stored_at)| Chunk {
            piece: chunk.piece.clone().cut(shape, axis, [range]),
            blob: chunk.blob,
            offset: chunk.offset + stored_at * strides[axis] * info.dtype.bits() / 8,
            strides: Some(strides[..].into()),
        }));
    }
    kept
}

/// The parts of `range` outside `held`, which maps the starts of separate ranges to their ends.
fn subtract((start, mut end): (u64, u64), held: &BTreeMap<u64, u64>) -> Vec<(u64, u64)> {
    let mut parts = Vec::new();
    for (&held_start, &held_end) in held.range(..end).rev().take_while(|&(_, &held_end)| held_end > start) {
        parts.push((held_end, end));
        end = held_start;
    }
    parts.push((start, end));
    parts.into_iter().rev().filter(|(start, end)| start < end).collect()
}
