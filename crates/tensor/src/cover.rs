use smallvec::SmallVec;

use crate::{Piece, element_count};

/// Why some pieces do not add up to their tensor.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "each message says what its variant and fields mean")]
pub enum CoverFault {
    #[error("a piece lies outside the tensor")]
    Outside,
    #[error("two pieces overlap")]
    Overlap,
    #[error("its pieces hold {held} of its {total} elements")]
    Gap { held: u64, total: u64 },
}

type Bounds = SmallVec<[(u64, u64); 4]>;

/// Checks that `pieces` hold every element of a tensor of `shape` exactly once.
pub fn check_cover<'a>(shape: &[u64], pieces: impl IntoIterator<Item = &'a Piece>) -> Result<(), CoverFault> {
    let total = element_count(shape).ok_or(CoverFault::Outside)?;
    let mut boxes = Vec::new();
    for piece in pieces {
        if !piece.fits(shape) {
            return Err(CoverFault::Outside);
        }
        boxes.extend(boxes_of(piece, shape));
    }
    if any_overlap(&mut boxes, shape.len()) {
        return Err(CoverFault::Overlap);
    }
    let held =
        boxes.iter().map(|bounds| bounds.iter().map(|(start, end)| end - start).product::<u64>()).sum();
    if held == total { Ok(()) } else { Err(CoverFault::Gap { held, total }) }
}

fn boxes_of(piece: &Piece, shape: &[u64]) -> Vec<Bounds> {
    (0..shape.len()).fold(vec![Bounds::new()], |boxes, axis| {
        let ranges = piece.ranges(shape, axis);
        let kept = ranges.iter().filter(|(start, end)| start < end);
        kept.flat_map(|range| boxes.iter().map(move |outer| outer.iter().chain([range]).copied().collect()))
            .collect()
    })
}

/// Sweeps along the axis with the most distinct starts, so that few pairs need comparing.
fn any_overlap(boxes: &mut [Bounds], axes: usize) -> bool {
    if boxes.len() < 2 {
        return false;
    }
    let distinct_starts = |&axis: &usize| {
        boxes.iter().map(|bounds| bounds[axis].0).collect::<std::collections::BTreeSet<_>>().len()
    };
    let Some(axis) = (0..axes).max_by_key(distinct_starts) else { return true };
    boxes.sort_unstable_by_key(|bounds| bounds[axis]);
    boxes.iter().enumerate().any(|(index, first)| {
        boxes[index + 1..]
            .iter()
            .take_while(|second| second[axis].0 < first[axis].1)
            .any(|second| first.iter().zip(second).all(|(a, b)| a.0 < b.1 && b.0 < a.1))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gaps_overlaps_and_strays_are_told_apart() {
        let shape = [4, 6];
        let columns = |ranges: &[(u64, u64)]| Piece::WHOLE.cut(&shape, 1, ranges.iter().copied());
        let fused = [columns(&[(0, 1), (3, 4)]), columns(&[(1, 3), (4, 6)])];
        assert_eq!(check_cover(&shape, &fused), Ok(()));
        assert_eq!(check_cover(&shape, &fused[..1]), Err(CoverFault::Gap { held: 8, total: 24 }));
        assert_eq!(check_cover(&shape, &[columns(&[(0, 3)]), columns(&[(2, 5)])]), Err(CoverFault::Overlap));
        assert_eq!(check_cover(&shape, &[columns(&[(0, 7)])]), Err(CoverFault::Outside));
        assert_eq!(check_cover(&[], &[Piece::WHOLE]), Ok(()));
        assert_eq!(check_cover(&[], &[Piece::WHOLE, Piece::WHOLE]), Err(CoverFault::Overlap));
    }
}
