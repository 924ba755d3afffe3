//! The cast between float types. It rounds as torch does: once, to the nearest value, and ties
//! to even.

use half::f16;
use half::slice::HalfFloatSliceExt;
use multiversion::multiversion;

use crate::Dtype;

/// Values are widened and narrowed in batches that stay in the L1 cache.
pub(crate) const BATCH: usize = 1024;

/// A value that the new type cannot hold.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Overflow {
    /// Its position among the values given.
    pub index: usize,
    /// The value.
    pub value: f64,
}

/// The layout of an 8-bit float.
#[derive(Clone, Copy)]
struct Float8 {
    mantissa: u32,
    bias: u32,
    /// The code of the largest finite value. Those above are infinity, if there is one, and NaN.
    largest: u32,
    has_infinity: bool,
    /// Whether the code of negative zero is the only NaN instead.
    unsigned_zero: bool,
}

impl Float8 {
    fn of(dtype: Dtype) -> Option<Self> {
        let (mantissa, bias, largest) = match dtype {
            Dtype::F8E4M3 => (3, 7, 0x7e),
            Dtype::F8E5M2 => (2, 15, 0x7b),
            Dtype::F8E4M3Fnuz => (3, 8, 0x7f),
            Dtype::F8E5M2Fnuz => (2, 16, 0x7f),
            _ => return None,
        };
        Some(Self {
            mantissa,
            bias,
            largest,
            has_infinity: dtype == Dtype::F8E5M2,
            unsigned_zero: largest == 0x7f,
        })
    }

    /// A number whose last bit is worth this type's smallest value.
    #[inline(always)]
    fn subnormal_anchor(self) -> f32 {
        f32::from_bits((127 + 24 - self.bias - self.mantissa) << 23)
    }

    #[inline(always)]
    fn widen(self, code: u8) -> f32 {
        let (sign, magnitude) = (u32::from(code & 0x80) << 24, u32::from(code & 0x7f));
        let anchor = self.subnormal_anchor();
        let bits = if self.has_infinity && magnitude == self.largest + 1 {
            f32::INFINITY.to_bits()
        } else if magnitude > self.largest || (self.unsigned_zero && code == 0x80) {
            f32::NAN.to_bits()
        } else if magnitude >> self.mantissa == 0 {
            (f32::from_bits(anchor.to_bits() + magnitude) - anchor).to_bits()
        } else {
            (magnitude + ((127 - self.bias) << self.mantissa)) << (23 - self.mantissa)
        };
        f32::from_bits(sign | bits)
    }

    /// The code, and whether the value is out of range.
    #[inline(always)]
    fn narrow(self, value: f32) -> (u8, bool) {
        let (sign, size) = ((value.to_bits() >> 24) & 0x80, value.abs());
        let anchor = self.subnormal_anchor();
        let rounded = if size.to_bits() < (128 - self.bias) << 23 {
            (size + anchor).to_bits() - anchor.to_bits()
        } else {
            round_off(size.to_bits(), 23 - self.mantissa) - ((127 - self.bias) << self.mantissa)
        };
        let code = match (value.is_nan(), self.unsigned_zero) {
            (true, true) => 0x80,
            (true, false) => sign | 0x7f,
            (false, true) if rounded == 0 => 0,
            _ => sign | rounded.min(self.largest + 1),
        };
        let is_held =
            rounded <= self.largest || value.is_nan() || (self.has_infinity && size == f32::INFINITY);
        (code as u8, !is_held)
    }
}

/// Drops the lowest `dropped` bits, rounding ties to even.
#[inline(always)]
fn round_off(bits: u32, dropped: u32) -> u32 {
    bits.wrapping_add((1 << (dropped - 1)) - 1 + ((bits >> dropped) & 1)) >> dropped
}

#[inline(always)]
pub(crate) fn widen_bf16(bytes: [u8; 2]) -> f32 {
    f32::from_bits(u32::from(u16::from_le_bytes(bytes)) << 16)
}

#[inline(always)]
pub(crate) fn narrow_bf16(value: f32) -> u16 {
    (if value.is_nan() { 0x7fc0 } else { round_off(value.to_bits(), 16) }) as u16
}

/// Rounds towards zero and keeps in the last bit whether anything was lost, so that rounding this to
/// a narrower type gives what rounding `wide` would.
#[inline(always)]
pub(crate) fn round_to_odd(wide: f64) -> f32 {
    let nearest = wide as f32;
    let (is_inexact, went_up) = (f64::from(nearest) != wide, f64::from(nearest).abs() > wide.abs());
    if nearest.is_finite() {
        f32::from_bits((nearest.to_bits() - u32::from(went_up)) | u32::from(is_inexact))
    } else {
        nearest
    }
}

impl Dtype {
    /// Whether [`cast`] reads and writes this type.
    pub fn is_castable(self) -> bool {
        matches!(self, Self::F64 | Self::F32 | Self::F16 | Self::BF16) || Float8::of(self).is_some()
    }
}

/// Converts the little-endian values in `input` into `output`, which holds as many. It stops at a
/// finite value that would not be finite, or an infinity that the new type lacks.
///
/// # Panics
/// If either type is not [castable](Dtype::is_castable).
pub fn cast(from: Dtype, input: &[u8], to: Dtype, output: &mut [u8]) -> Result<(), Overflow> {
    assert!(from.is_castable() && to.is_castable());
    let (from_size, to_size) = (from.bits() as usize / 8, to.bits() as usize / 8);
    let mut values = [0.0; BATCH];
    let mut convert = |input: &[u8], output: &mut [u8]| {
        let values = &mut values[..input.len() / from_size];
        widen(from, input, values, to) | narrow(values, to, output)
    };
    let batches = input.chunks(BATCH * from_size).zip(output.chunks_mut(BATCH * to_size));
    for ((input, output), first) in batches.zip((0..).step_by(BATCH)) {
        if convert(input, output) {
            let mut each = input.chunks(from_size).zip(output.chunks_mut(to_size));
            let index = each.position(|(input, output)| convert(input, output)).unwrap_or(0);
            return Err(Overflow {
                index: first + index,
                value: exact(from, &input[index * from_size..][..from_size]),
            });
        }
    }
    Ok(())
}

fn exact(dtype: Dtype, bytes: &[u8]) -> f64 {
    let mut value = [0.0];
    widen(dtype, bytes, &mut value, Dtype::F32);
    bytes.try_into().map_or(f64::from(value[0]), f64::from_le_bytes)
}

/// Returns whether a value overflowed. The loops have no branches, so that they become SIMD.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512vl", "x86_64+avx2"))]
pub(crate) fn widen(dtype: Dtype, input: &[u8], values: &mut [f32], target: Dtype) -> bool {
    let mut overflowed = false;
    match (dtype, Float8::of(dtype)) {
        (_, Some(layout)) => {
            for (value, &code) in values.iter_mut().zip(input) {
                *value = layout.widen(code);
            }
        }
        (Dtype::F64, _) => {
            for (value, bytes) in values.iter_mut().zip(input.as_chunks().0) {
                let wide = f64::from_le_bytes(*bytes);
                *value = if target == Dtype::F32 { wide as f32 } else { round_to_odd(wide) };
                overflowed |= wide.is_finite() & !value.is_finite();
            }
        }
        (Dtype::BF16, _) => {
            for (value, bytes) in values.iter_mut().zip(input.as_chunks().0) {
                *value = widen_bf16(*bytes);
            }
        }
        (Dtype::F16, _) => {
            let halves = &mut [f16::ZERO; BATCH][..values.len()];
            for (half, bytes) in halves.iter_mut().zip(input.as_chunks().0) {
                *half = f16::from_le_bytes(*bytes);
            }
            halves.convert_to_f32_slice(values);
        }
        _ => {
            for (value, bytes) in values.iter_mut().zip(input.as_chunks().0) {
                *value = f32::from_le_bytes(*bytes);
            }
        }
    }
    overflowed
}

/// Returns whether a value overflowed.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512vl", "x86_64+avx2"))]
pub(crate) fn narrow(values: &[f32], dtype: Dtype, output: &mut [u8]) -> bool {
    let mut overflowed = false;
    match (dtype, Float8::of(dtype)) {
        (_, Some(layout)) => {
            for (&value, code) in values.iter().zip(output) {
                let out_of_range;
                (*code, out_of_range) = layout.narrow(value);
                overflowed |= out_of_range;
            }
        }
        (Dtype::F64, _) => {
            for (&value, bytes) in values.iter().zip(output.as_chunks_mut().0) {
                *bytes = f64::from(value).to_le_bytes();
            }
        }
        (Dtype::BF16, _) => {
            for (&value, bytes) in values.iter().zip(output.as_chunks_mut().0) {
                let code = narrow_bf16(value);
                *bytes = code.to_le_bytes();
                overflowed |= value.is_finite() & (code & 0x7fff == 0x7f80);
            }
        }
        (Dtype::F16, _) => {
            let halves = &mut [f16::ZERO; BATCH][..values.len()];
            halves.convert_from_f32_slice(values);
            for ((value, half), bytes) in values.iter().zip(halves).zip(output.as_chunks_mut().0) {
                *bytes = half.to_le_bytes();
                overflowed |= value.is_finite() & half.is_infinite();
            }
        }
        _ => {
            for (value, bytes) in values.iter().zip(output.as_chunks_mut().0) {
                *bytes = value.to_le_bytes();
            }
        }
    }
    overflowed
}
