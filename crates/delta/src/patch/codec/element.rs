//! Elements as integers. No arithmetic is done on floats, so every bit pattern survives.

use weightplane_tensor::Dtype;

/// What the coder knows of a dtype.
#[derive(Clone, Copy)]
pub(super) struct Element {
    /// In bytes. Narrower values go by the byte, and a complex number is two floats.
    pub(super) width: usize,
    /// Where the exponent is in the top 16 bits, or in the only 8.
    shift: u32,
    mask: u16,
}

impl Element {
    pub(super) fn of(dtype: Dtype) -> Self {
        let (shift, exponent_bits) = match dtype {
            Dtype::BF16 | Dtype::F32 | Dtype::C64 => (7, 8),
            Dtype::F16 => (10, 5),
            Dtype::F64 => (4, 11),
            Dtype::F8E4M3 | Dtype::F8E4M3Fnuz => (3, 4),
            Dtype::F8E5M2 | Dtype::F8E5M2Fnuz => (2, 5),
            _ => (0, 0),
        };
        let width = if dtype == Dtype::C64 { 4 } else { dtype.bits().div_ceil(8) as usize };
        Self { width, shift, mask: (1 << exponent_bits) - 1 }
    }

    /// The shift and the mask that take the exponent from a whole element.
    pub(super) fn exponent_field(self) -> (u32, u32) {
        ((8 * self.width as u32).saturating_sub(16) + self.shift, self.mask.into())
    }

    /// Zero for what is no float.
    #[inline(always)]
    pub(super) fn exponent<const N: usize>(self, element: [u8; N]) -> u16 {
        (widen(element) >> (8 * N).saturating_sub(16)) as u16 >> (self.shift & 15) & self.mask
    }
}

#[inline(always)]
pub(super) fn widen<const N: usize>(element: [u8; N]) -> u64 {
    let mut bytes = [0; 8];
    bytes[..N].copy_from_slice(&element);
    u64::from_le_bytes(bytes)
}

/// The difference of two elements, with 0, -1, 1, -2 and so on counted as 0, 1, 2, 3.
#[inline(always)]
pub(super) fn step<const N: usize>(old: [u8; N], new: [u8; N]) -> u64 {
    let spare = 64 - 8 * N;
    let difference = (widen(new).wrapping_sub(widen(old)) << spare) as i64 >> spare;
    (difference << 1 ^ difference >> 63) as u64
}

/// Undoes [`step`].
#[inline(always)]
pub(super) fn advance<const N: usize>(element: &mut [u8; N], step: u64) {
    let sum = widen(*element).wrapping_add(step >> 1 ^ (step & 1).wrapping_neg());
    element.copy_from_slice(&sum.to_le_bytes()[..N]);
}
