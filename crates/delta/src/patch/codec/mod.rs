//! The codec of one tile. Nothing is carried from one tile to the next but spare buffers.

mod bits;
mod classes;
mod element;
mod packed;
mod simd;
mod sparse;

use multiversion::multiversion;
use multiversion::target::target_cfg_f;
use weightplane_tensor::{Dtype, checksum};

pub(super) use self::edits::Edits;
use self::element::Element;
pub(super) use self::listed::{describe, top_of};
use self::simd::Simd;
use self::sparse::Sparse;

const PLAIN: u8 = 0;
const SPARSE: u8 = 1;
const PACKED: u8 = 2;
const CHECKSUM_BYTES: usize = 4;
/// A payload is a coding, the coded bytes and a checksum. It is never more than this above its tile's size.
pub(crate) const OVERHEAD: usize = 1 + CHECKSUM_BYTES;

/// One thread's buffers.
#[derive(Default)]
pub(crate) struct Coder {
    sparse: Sparse,
    coded: Vec<u8>,
}

/// Calls a function that is generic over the width of an element.
macro_rules! by_width {
    ($width:expr, $function:ident($($argument:expr),*)) => {
        match $width {
            1 => $function::<1>($($argument),*),
            2 => $function::<2>($($argument),*),
            4 => $function::<4>($($argument),*),
            _ => $function::<8>($($argument),*),
        }
    };
}

// After the macro, which they use.
mod edits;
mod listed;

/// Compiles `$kernel` for each kind of CPU, as a function that picks among them at run time.
macro_rules! dispatched {
    ($name:ident = $kernel:ident($($argument:ident: $type:ty),*) -> $result:ty) => {
        #[multiversion(targets(
            "x86_64+avx512f+avx512bw+avx512vl+avx512vpopcntdq+avx2+bmi1+bmi2+lzcnt+popcnt",
            "x86_64+avx2+bmi1+bmi2+lzcnt+popcnt"
        ))]
        fn $name<const N: usize>($($argument: $type),*) -> $result {
            let avx2 = target_cfg_f!(all(target_feature = "avx2", target_feature = "bmi2"));
            // SAFETY: this form of the function runs only on a CPU with the features that it was built for.
            let simd = unsafe { Simd::new(avx2, target_cfg_f!(target_feature = "avx512bw")) };
            $kernel::<N>(simd, $($argument),*)
        }
    };
}

dispatched!(encode = encode_with(coder: &mut Coder, element: Element, old: &[u8], new: &[u8]) -> Option<(u8, usize)>);
dispatched!(decode = decode_with(coder: &mut Coder, element: Element, body: &[u8], tile: &mut [u8]) -> Option<()>);

/// The coding and its size in the coder's buffer. `None` if nothing changed.
#[inline(always)]
fn encode_with<const N: usize>(
    simd: Simd,
    coder: &mut Coder,
    element: Element,
    old: &[u8],
    new: &[u8],
) -> Option<(u8, usize)> {
    let (old, new) = (old.as_chunks::<N>().0, new.as_chunks::<N>().0);
    let coded = match coder.sparse.compare(simd, old, new) {
        0 => return None,
        count if count <= old.len() / 2 => {
            Some((SPARSE, coder.sparse.encode(simd, element, [old, new], count, &mut coder.coded)))
        }
        _ => packed::encode(old, new, &mut coder.coded).map(|len| (PACKED, len)),
    };
    Some(coded.filter(|&(_, len)| len < N * old.len()).unwrap_or((PLAIN, 0)))
}

#[inline(always)]
fn decode_with<const N: usize>(
    simd: Simd,
    coder: &mut Coder,
    element: Element,
    body: &[u8],
    tile: &mut [u8],
) -> Option<()> {
    match body.split_first()? {
        (&PLAIN, bytes) => (bytes.len() == tile.len()).then(|| tile.copy_from_slice(bytes)),
        (&SPARSE, coded) => coder.sparse.decode(simd, element, coded, tile.as_chunks_mut::<N>().0),
        (&PACKED, coded) => packed::decode(coded, tile.as_chunks_mut::<N>().0),
        _ => None,
    }
}

fn checksum_of(body: &[u8]) -> [u8; CHECKSUM_BYTES] {
    (checksum::of_block(body) as u32).to_le_bytes()
}

/// A payload without its checksum, if that holds.
fn body_of(payload: &[u8]) -> Option<&[u8]> {
    payload.split_last_chunk().filter(|(body, sum)| checksum_of(body) == **sum).map(|(body, _)| body)
}

impl Coder {
    /// Appends the payload that leads from `old`, if there is one, to `new`. False if they are equal.
    pub(crate) fn encode(&mut self, dtype: Dtype, old: Option<&[u8]>, new: &[u8], out: &mut Vec<u8>) -> bool {
        let (element, start) = (Element::of(dtype), out.len());
        let coded =
            old.map_or(Some((PLAIN, 0)), |old| by_width!(element.width, encode(self, element, old, new)));
        let Some((coding, len)) = coded else { return false };
        out.push(coding);
        out.extend_from_slice(if coding == PLAIN { new } else { &self.coded[..len] });
        out.extend(checksum_of(&out[start..]));
        true
    }

    /// Turns `tile` from its base into its result, and says whether only a few elements changed.
    /// `None` if the payload is damaged.
    pub(crate) fn decode(&mut self, dtype: Dtype, payload: &[u8], tile: &mut [u8]) -> Option<bool> {
        let (element, body) = (Element::of(dtype), body_of(payload)?);
        by_width!(element.width, decode(self, element, body, tile))?;
        Some(body[0] == SPARSE)
    }

    /// Repeats a [`decode`](Self::decode) that has succeeded. An empty payload changes nothing.
    pub(crate) fn redo(&mut self, dtype: Dtype, payload: &[u8], tile: &mut [u8]) {
        let (element, body) = (Element::of(dtype), &payload[..payload.len().saturating_sub(CHECKSUM_BYTES)]);
        by_width!(element.width, decode(self, element, body, tile));
    }

    /// The few elements of `tile` that the last [`decode`](Self::decode) changed.
    pub(crate) fn edits(&self, dtype: Dtype, tile: &[u8]) -> Edits {
        Edits::new(dtype, &self.sparse.positions, tile)
    }
}

#[cfg(test)]
mod tests;
