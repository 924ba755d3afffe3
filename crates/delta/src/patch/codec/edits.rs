//! What a check has decoded, kept for the write.

use weightplane_tensor::Dtype;

use super::element::Element;
use super::simd::GROUP;

/// Some elements of a tile, with their new values.
pub(crate) struct Edits {
    places: Places,
    values: Vec<u8>,
}

/// Whichever takes less memory.
enum Places {
    Listed(Vec<u32>),
    /// A bit for each element.
    Marked(Vec<u64>),
}

impl Places {
    #[inline(always)]
    fn each(&self, mut visit: impl FnMut(usize, usize)) {
        match self {
            Self::Listed(positions) => {
                positions.iter().enumerate().for_each(|(nth, &at)| visit(nth, at as usize))
            }
            Self::Marked(groups) => {
                let mut nth = 0;
                for (group, mut marks) in groups.iter().copied().enumerate() {
                    while marks != 0 {
                        visit(nth, group * GROUP + marks.trailing_zeros() as usize);
                        (nth, marks) = (nth + 1, marks & (marks - 1));
                    }
                }
            }
        }
    }
}

fn gather<const N: usize>(places: &Places, tile: &[u8], values: &mut [u8]) {
    let (elements, values) = (tile.as_chunks::<N>().0, values.as_chunks_mut::<N>().0);
    places.each(|nth, at| values[nth] = elements[at]);
}

fn scatter<const N: usize>(places: &Places, values: &[u8], tile: &mut [u8]) {
    let (values, elements) = (values.as_chunks::<N>().0, tile.as_chunks_mut::<N>().0);
    places.each(|nth, at| elements[at] = values[nth]);
}

impl Edits {
    /// The elements of `tile` at these different `positions`.
    pub(super) fn new(dtype: Dtype, positions: &[u32], tile: &[u8]) -> Self {
        let width = Element::of(dtype).width;
        let groups = (tile.len() / width).div_ceil(GROUP);
        let places = if size_of_val(positions) <= groups * size_of::<u64>() {
            Places::Listed(positions.into())
        } else {
            let mut marks = vec![0; groups];
            positions.iter().for_each(|&at| marks[at as usize / GROUP] |= 1 << (at as usize % GROUP));
            Places::Marked(marks)
        };
        let mut values = vec![0; positions.len() * width];
        by_width!(width, gather(&places, tile, &mut values));
        Self { places, values }
    }

    /// The memory that they take.
    pub(crate) fn bytes(&self) -> usize {
        let places = match &self.places {
            Places::Listed(positions) => size_of_val(&positions[..]),
            Places::Marked(groups) => size_of_val(&groups[..]),
        };
        places + self.values.len()
    }

    pub(crate) fn write(&self, dtype: Dtype, tile: &mut [u8]) {
        by_width!(Element::of(dtype).width, scatter(&self.places, &self.values, tile));
    }
}
