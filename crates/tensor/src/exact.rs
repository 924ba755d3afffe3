//! Arithmetic on stored values in types that hold them exactly: f64 for floats, i128 for integers.

use multiversion::multiversion;

use crate::{Dtype, cast};

/// The values that are held in registers at once.
const RUN: usize = 64;
/// Callers take a few KiB from each of many tensors in turn, which is too little for the processor to
/// start reading ahead by itself. So what lies this many bytes on is asked for.
const AHEAD: usize = 8 << 10;

/// Fills `wide` from `bytes`.
pub fn widen(dtype: Dtype, bytes: &[u8], wide: &mut [f64]) {
    each(dtype, bytes, wide, |_, value| value);
}

/// Adds `factor` times each value in `bytes` to `sums`.
pub fn add_scaled(dtype: Dtype, bytes: &[u8], factor: f64, sums: &mut [f64]) {
    each(dtype, bytes, sums, move |sum, value| sum + factor * value);
}

/// Sets each of `wide` to `op` of itself and a value in `bytes`. Integers over 2^53 are rounded.
///
/// # Panics
/// If `bytes` holds fewer values, or `dtype` is neither [castable](Dtype::is_castable) nor [whole](Dtype::is_whole).
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512vl", "x86_64+avx2"))]
pub fn each<Op: Fn(f64, f64) -> f64>(dtype: Dtype, bytes: &[u8], wide: &mut [f64], op: Op) {
    let bytes = &bytes[..wide.len() * dtype.bits() as usize / 8];
    match dtype {
        Dtype::F64 => zip(bytes, wide, f64::from_le_bytes, &op),
        Dtype::F32 => zip(bytes, wide, |bytes| f32::from_le_bytes(bytes).into(), &op),
        Dtype::BF16 => zip(bytes, wide, |bytes| cast::widen_bf16(bytes).into(), &op),
        _ if dtype.is_castable() => {
            let batches = bytes.chunks(cast::BATCH * dtype.bits() as usize / 8);
            let mut values = [0.0; cast::BATCH];
            for (bytes, wide) in batches.zip(wide.chunks_mut(cast::BATCH)) {
                cast::widen(dtype, bytes, &mut values[..wide.len()], Dtype::F32);
                zip(bytemuck::cast_slice(&values), wide, |bytes| f32::from_le_bytes(bytes).into(), &op);
            }
        }
        _ => {
            for (wide, value) in wide.iter_mut().zip(integers(dtype, bytes)) {
                *wide = op(*wide, value as f64);
            }
        }
    }
}

#[inline(always)]
fn zip<const SIZE: usize>(
    bytes: &[u8],
    wide: &mut [f64],
    read: impl Fn([u8; SIZE]) -> f64,
    op: &impl Fn(f64, f64) -> f64,
) {
    let ((runs, rest), (values, _)) = (wide.as_chunks_mut::<RUN>(), bytes.as_chunks::<SIZE>());
    for (wide, last) in rest.iter_mut().zip(&values[runs.len() * RUN..]) {
        *wide = op(*wide, read(*last));
    }
    for (wide, values) in runs.iter_mut().zip(values.as_chunks::<RUN>().0) {
        for line in 0..RUN * SIZE / 64 {
            prefetch(values.as_ptr().cast::<u8>().wrapping_add(AHEAD + line * 64));
        }
        let (mut run, values) = (*wide, *values);
        for (wide, bytes) in run.iter_mut().zip(values) {
            *wide = op(*wide, read(bytes));
        }
        *wide = run;
    }
}

#[inline(always)]
fn prefetch(_address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch is only a hint, and never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch(_address.cast(), std::arch::x86_64::_MM_HINT_T1);
    }
}

/// Rounds `wide` once into `bytes`. Returns whether all that it wrote is finite.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512vl", "x86_64+avx2"))]
#[must_use]
pub fn narrow(wide: &[f64], dtype: Dtype, bytes: &mut [u8]) -> bool {
    // As for the inputs. Without this the stores wait for memory while nothing else goes on.
    (0..bytes.len()).step_by(64).for_each(|line| prefetch(bytes.as_ptr().wrapping_add(AHEAD + line)));
    let mut is_finite = true;
    match dtype {
        Dtype::F64 => {
            bytes.copy_from_slice(bytemuck::cast_slice(wide));
            wide.iter().for_each(|value| is_finite &= value.is_finite());
        }
        Dtype::F32 => {
            for (&value, bytes) in wide.iter().zip(bytes.as_chunks_mut().0) {
                *bytes = (value as f32).to_le_bytes();
                is_finite &= (value as f32).is_finite();
            }
        }
        Dtype::BF16 => {
            for (&value, bytes) in wide.iter().zip(bytes.as_chunks_mut().0) {
                let code = cast::narrow_bf16(cast::round_to_odd(value));
                *bytes = code.to_le_bytes();
                is_finite &= code & 0x7f80 != 0x7f80;
            }
        }
        _ => {
            is_finite = cast(Dtype::F64, bytemuck::cast_slice(wide), dtype, bytes).is_ok();
            wide.iter().for_each(|value| is_finite &= value.is_finite());
        }
    }
    is_finite
}

/// The values in `bytes`, which are of a [whole](Dtype::is_whole) dtype.
pub fn integers(dtype: Dtype, bytes: &[u8]) -> impl Iterator<Item = i128> {
    let (size, unused) = (dtype.bits() as usize / 8, 128 - dtype.bits());
    bytes.chunks_exact(size).map(move |bytes| {
        let mut all = [0; 16];
        all[..size].copy_from_slice(bytes);
        match i128::from_le_bytes(all) {
            value if dtype == Dtype::Bool => value.min(1),
            value if is_signed(dtype) => value << unused >> unused,
            value => value,
        }
    })
}

/// Writes `value` as one element. Returns whether `dtype` holds it.
#[must_use]
pub fn put_integer(value: i128, dtype: Dtype, element: &mut [u8]) -> bool {
    element.copy_from_slice(&value.to_le_bytes()[..element.len()]);
    integers(dtype, element).next() == Some(value)
}

fn is_signed(dtype: Dtype) -> bool {
    dtype.dlpack_code() == Dtype::I8.dlpack_code()
}
