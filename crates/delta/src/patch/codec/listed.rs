//! The sparse coding of a tile that stays on a GPU, from and to the changes that its kernels list.

use weightplane_cuda::tiles::{Change, Tile};
use weightplane_tensor::Dtype;

use super::classes::CLASSES;
use super::element::{Element, advance, step};
use super::{Coder, SPARSE, body_of, checksum_of, sparse};

/// What the kernels need to know of a tile, if they take it.
pub(crate) fn describe(dtype: Dtype, len: usize) -> Option<Tile> {
    let element = Element::of(dtype);
    Tile::new(len, element.width, element.exponent_field())
}

/// The highest exponent that changed, if `payload` has the sparse coding. It has not been checked yet.
pub(crate) fn top_of(payload: &[u8]) -> Option<u32> {
    payload.strip_prefix(&[SPARSE]).map(|coded| sparse::top_of(coded).into())
}

fn step_of<const N: usize>(difference: u32) -> u64 {
    step::<N>([0; N], std::array::from_fn(|byte| u64::from(difference).to_le_bytes()[byte]))
}

impl Coder {
    /// Appends the payload that [`encode`](Self::encode) would. The changes are few, and at least one.
    pub(crate) fn encode_listed(
        &mut self,
        dtype: Dtype,
        tile: &Tile,
        changes: [&[Change]; CLASSES],
        out: &mut Vec<u8>,
    ) {
        let width = Element::of(dtype).width;
        for (own, listed) in self.sparse.changes.iter_mut().zip(changes) {
            own.clear();
            own.extend(
                listed.iter().map(|change| (change.rank, by_width!(width, step_of(change.difference)) - 1)),
            );
        }
        let (len, start) =
            (sparse::write(tile.top as u16, &self.sparse.changes, &tile.sizes, &mut self.coded), out.len());
        out.push(SPARSE);
        out.extend_from_slice(&self.coded[..len]);
        out.extend(checksum_of(&out[start..]));
    }

    /// Appends the changes in a sparse `payload`, and returns their number in each class. `tile` has the
    /// sizes of those. `None` if the payload is damaged.
    pub(crate) fn decode_listed(
        &mut self,
        payload: &[u8],
        tile: &Tile,
        out: &mut Vec<Change>,
    ) -> Option<[u32; CLASSES]> {
        let (coded, mut counts) = (body_of(payload)?.strip_prefix(&[SPARSE])?, [0; CLASSES]);
        sparse::read(coded, &tile.sizes, &mut self.sparse.positions, |class, ranks, steps| {
            counts[class] = ranks.len() as u32;
            out.extend(ranks.iter().map(|&rank| {
                let mut difference = [0; 4];
                advance(&mut difference, steps.next());
                Change { rank, difference: u32::from_le_bytes(difference) }
            }));
        })?;
        Some(counts)
    }
}
