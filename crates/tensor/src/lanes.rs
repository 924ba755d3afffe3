//! Stored values as numbers to compute with. All is inlined into the kernel, and becomes SIMD there.

use std::marker::PhantomData;

use bytemuck::Pod;

use crate::{Dtype, ReduceOp, cast};

/// A type that arithmetic is done in.
pub(crate) trait Wide: Pod + Default {
    fn combine(op: ReduceOp, into: &mut [Self], other: &[Self]);

    #[inline(always)]
    fn divided(self, _by: usize) -> Self {
        self
    }

    #[inline(always)]
    fn canonical(self) -> Self {
        self
    }
}

#[inline(always)]
fn zip<T: Copy>(into: &mut [T], other: &[T], op: impl Fn(T, T) -> T) {
    for (left, &right) in into.iter_mut().zip(other) {
        *left = op(*left, right);
    }
}

macro_rules! whole {
    ($($int:ty)*) => {$(
        impl Wide for $int {
            #[inline(always)]
            fn combine(op: ReduceOp, into: &mut [Self], other: &[Self]) {
                match op {
                    ReduceOp::Sum | ReduceOp::Mean => zip(into, other, Self::wrapping_add),
                    ReduceOp::Product => zip(into, other, Self::wrapping_mul),
                    ReduceOp::Min => zip(into, other, Self::min),
                    ReduceOp::Max => zip(into, other, Self::max),
                    ReduceOp::And => zip(into, other, |a, b| a & b),
                    ReduceOp::Or => zip(into, other, |a, b| a | b),
                    ReduceOp::Xor => zip(into, other, |a, b| a ^ b),
                }
            }
        }
    )*};
}
whole!(u8 i8 u16 i16 u32 i32 u64 i64);

macro_rules! float {
    ($($float:ty)*) => {$(
        impl Wide for $float {
            #[inline(always)]
            fn combine(op: ReduceOp, into: &mut [Self], other: &[Self]) {
                match op {
                    ReduceOp::Product => zip(into, other, |a, b| a * b),
                    ReduceOp::Min => zip(into, other, |a, b| if b < a || b.is_nan() { b } else { a }),
                    ReduceOp::Max => zip(into, other, |a, b| if b > a || b.is_nan() { b } else { a }),
                    _ => zip(into, other, |a, b| a + b),
                }
            }

            #[inline(always)]
            fn divided(self, by: usize) -> Self {
                self / by as Self
            }

            /// Which NaN comes out of arithmetic depends on the CPU.
            #[inline(always)]
            fn canonical(self) -> Self {
                if self.is_nan() { Self::NAN } else { self }
            }
        }
    )*};
}
float!(f32 f64);

/// How a dtype is stored.
pub(crate) trait Codec: Copy {
    type Wide: Wide;

    fn size(self) -> usize;

    /// Fills `wide` from the start of `bytes`.
    fn widen(self, bytes: &[u8], wide: &mut [Self::Wide]);

    /// Writes all of `wide` to the start of `bytes`.
    fn narrow(self, wide: &[Self::Wide], bytes: &mut [u8]);

    #[inline(always)]
    fn combine(op: ReduceOp, into: &mut [Self::Wide], other: &[Self::Wide]) {
        Self::Wide::combine(op, into, other);
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Native<T>(PhantomData<T>);

impl<T> Native<T> {
    pub(crate) const CODEC: Self = Self(PhantomData);
}

impl<T: Wide> Codec for Native<T> {
    type Wide = T;

    #[inline(always)]
    fn size(self) -> usize {
        size_of::<T>()
    }

    #[inline(always)]
    fn widen(self, bytes: &[u8], wide: &mut [T]) {
        let bytes = &bytes[..size_of_val(wide)];
        bytemuck::cast_slice_mut(wide).copy_from_slice(bytes);
    }

    #[inline(always)]
    fn narrow(self, wide: &[T], bytes: &mut [u8]) {
        for (value, bytes) in wide.iter().zip(bytes[..size_of_val(wide)].chunks_exact_mut(size_of::<T>())) {
            bytes.copy_from_slice(bytemuck::bytes_of(&value.canonical()));
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Bool;

impl Codec for Bool {
    type Wide = u8;

    #[inline(always)]
    fn size(self) -> usize {
        1
    }

    #[inline(always)]
    fn widen(self, bytes: &[u8], wide: &mut [u8]) {
        zip(wide, &bytes[..wide.len()], |_, byte| u8::from(byte != 0));
    }

    #[inline(always)]
    fn narrow(self, wide: &[u8], bytes: &mut [u8]) {
        Native::CODEC.narrow(wide, bytes);
    }

    #[inline(always)]
    fn combine(op: ReduceOp, into: &mut [u8], other: &[u8]) {
        u8::combine(if op == ReduceOp::Sum { ReduceOp::Or } else { op }, into, other);
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Bf16;

impl Codec for Bf16 {
    type Wide = f32;

    #[inline(always)]
    fn size(self) -> usize {
        2
    }

    #[inline(always)]
    fn widen(self, bytes: &[u8], wide: &mut [f32]) {
        let codes = &bytes.as_chunks().0[..wide.len()];
        wide.iter_mut().zip(codes).for_each(|(value, code)| *value = cast::widen_bf16(*code));
    }

    #[inline(always)]
    fn narrow(self, wide: &[f32], bytes: &mut [u8]) {
        let codes = &mut bytes.as_chunks_mut().0[..wide.len()];
        wide.iter().zip(codes).for_each(|(&value, code)| *code = cast::narrow_bf16(value).to_le_bytes());
    }
}

/// f16 and the 8-bit floats, through the cast.
#[derive(Clone, Copy)]
pub(crate) struct Small(pub(crate) Dtype);

impl Small {
    pub(crate) const BLOCK: usize = cast::BATCH;
}

impl Codec for Small {
    type Wide = f32;

    #[inline(always)]
    fn size(self) -> usize {
        self.0.bits() as usize / 8
    }

    #[inline(always)]
    fn widen(self, bytes: &[u8], wide: &mut [f32]) {
        cast::widen(self.0, &bytes[..wide.len() * self.size()], wide, Dtype::F32);
    }

    #[inline(always)]
    fn narrow(self, wide: &[f32], bytes: &mut [u8]) {
        let canonical = &mut [0.0; Self::BLOCK][..wide.len()];
        zip(canonical, wide, |_, value| value.canonical());
        // What overflows becomes infinity, or NaN where the type has none.
        cast::narrow(canonical, self.0, bytes);
    }
}
