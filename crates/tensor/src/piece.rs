use serde::{Deserialize, Serialize};
use smallvec::{SmallVec, smallvec};

use crate::{Dtype, Step, StridedCopy};

/// A tensor's extent along each axis, outermost first. Also used for strides.
pub type Shape = SmallVec<[u64; 4]>;

/// The number of elements in `shape`. `None` if its non-zero extents multiply past `i64`, so that
/// the strides of a shape that passes can be computed without checks.
pub fn element_count(shape: &[u64]) -> Option<u64> {
    let bound =
        shape.iter().try_fold(1i64, |n, &extent| n.checked_mul(i64::try_from(extent.max(1)).ok()?))?;
    Some(if shape.contains(&0) { 0 } else { bound as u64 })
}

/// The strides, in elements, of a row-major tensor of `shape`.
pub fn packed_strides(shape: &[u64]) -> Shape {
    let mut strides: Shape = smallvec![1; shape.len()];
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis] * shape[axis].max(1);
    }
    strides
}

/// Half-open index ranges, ascending and apart.
type Ranges = SmallVec<[(u64, u64); 1]>;

/// The indexes that a piece keeps along one axis.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Cut {
    /// The axis.
    pub axis: usize,
    /// Half-open ranges in ascending order. A fused weight has one for each of its parts.
    pub ranges: Ranges,
}

/// Part of a tensor: a box, or several boxes side by side. Axes that it does not cut are whole.
/// Packed, a piece is a row-major tensor of its own, with the ranges of each axis laid end to end.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Piece(Vec<Cut>);

impl Piece {
    /// All of a tensor.
    pub const WHOLE: Piece = Piece(Vec::new());

    /// Keeps only `ranges` along `axis` of a tensor of `shape`. Equal selections give equal pieces.
    #[must_use]
    pub fn cut(mut self, shape: &[u64], axis: usize, ranges: impl IntoIterator<Item = (u64, u64)>) -> Self {
        let mut joined = Ranges::new();
        for (start, end) in ranges.into_iter().filter(|(start, end)| start != end) {
            match joined.last_mut() {
                Some(last) if last.1 == start => last.1 = end,
                _ => joined.push((start, end)),
            }
        }
        self.0.retain(|cut| cut.axis != axis);
        if shape.get(axis).is_none_or(|&extent| joined[..] != [(0, extent)]) {
            self.0.reserve_exact(1);
            self.0.push(Cut { axis, ranges: joined });
            self.0.sort_unstable();
        }
        self
    }

    /// Whether no axis is cut.
    pub fn is_whole(&self) -> bool {
        self.0.is_empty()
    }

    /// The axes that are cut.
    pub fn cuts(&self) -> &[Cut] {
        &self.0
    }

    /// Whether this is a well-formed piece of a tensor of `shape`. The other methods assume so.
    pub fn fits(&self, shape: &[u64]) -> bool {
        self.0.is_sorted_by(|a, b| a.axis < b.axis)
            && self.0.iter().all(|cut| {
                shape.get(cut.axis).is_some_and(|&extent| {
                    cut.ranges.iter().flat_map(|&(start, end)| [start, end]).chain([extent]).is_sorted()
                })
            })
    }

    /// The shape of this piece of a tensor of `shape`, packed.
    pub fn shape(&self, shape: &[u64]) -> Shape {
        let mut packed = Shape::from_slice(shape);
        for cut in &self.0 {
            packed[cut.axis] = cut.ranges.iter().map(|(start, end)| end - start).sum();
        }
        packed
    }

    /// The ranges kept along `axis` of a tensor of `shape`.
    pub fn ranges(&self, shape: &[u64], axis: usize) -> Ranges {
        match self.0.iter().find(|cut| cut.axis == axis) {
            Some(cut) => cut.ranges.clone(),
            None => smallvec![(0, shape[axis])],
        }
    }

    /// Emits the copies that move what `held` and this piece share into this piece's packed bytes.
    /// `held` is stored with `strides` (in elements), or packed. `None` if a copy would split a byte.
    pub fn copies_from(
        &self,
        held: &Piece,
        strides: Option<&[u64]>,
        dtype: Dtype,
        shape: &[u64],
        mut emit: impl FnMut(StridedCopy),
    ) -> Option<()> {
        if strides.is_none() && self == held {
            emit(StridedCopy::contiguous(0, 0, dtype.byte_len(&self.shape(shape))?));
            return Some(());
        }
        let from_strides = strides.map_or_else(|| packed_strides(&held.shape(shape)), Shape::from_slice);
        let to_strides = packed_strides(&self.shape(shape));
        let shared: SmallVec<[_; 4]> = (0..shape.len())
            .map(|axis| overlaps(&held.ranges(shape, axis), &self.ranges(shape, axis)))
            .collect();
        for mut choice in 0..shared.iter().map(SmallVec::len).product() {
            let (mut from, mut to) = (0, 0);
            let mut axes = SmallVec::<[Step; 4]>::new();
            for (axis, overlaps) in shared.iter().enumerate() {
                let overlap = overlaps[choice % overlaps.len()];
                choice /= overlaps.len();
                from += overlap.from * from_strides[axis];
                to += overlap.to * to_strides[axis];
                axes.push(Step { count: overlap.len, from: from_strides[axis], to: to_strides[axis] });
            }
            emit(StridedCopy::of_elements(dtype.bits(), from, to, &axes)?);
        }
        Some(())
    }
}

/// Indexes that two pieces share along one axis, by their positions in each packed piece.
#[derive(Clone, Copy)]
struct Overlap {
    from: u64,
    to: u64,
    len: u64,
}

fn overlaps(held: &[(u64, u64)], wanted: &[(u64, u64)]) -> SmallVec<[Overlap; 1]> {
    let mut found = SmallVec::new();
    let mut from = 0;
    for &(held_start, held_end) in held {
        let mut to = 0;
        for &(wanted_start, wanted_end) in wanted {
            let (start, end) = (held_start.max(wanted_start), held_end.min(wanted_end));
            if start < end {
                found.push(Overlap {
                    from: from + start - held_start,
                    to: to + start - wanted_start,
                    len: end - start,
                });
            }
            to += wanted_end - wanted_start;
        }
        from += held_end - held_start;
    }
    found
}
