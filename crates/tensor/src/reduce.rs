//! The reduce kernel. Operands are combined from left to right, and floats of under 32 bits are
//! combined in f32 and rounded once, so the result is the same on every CPU.

use std::fmt;
use std::str::FromStr;

use multiversion::multiversion;

use crate::lanes::{Bf16, Bool, Codec, Native, Small, Wide};
use crate::{Dtype, TensorError};

/// How values are combined.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReduceOp {
    /// Integers wrap around, and booleans are or-ed.
    Sum,
    /// The sum, divided by the number of contributions.
    Mean,
    /// Integers wrap around, and booleans are and-ed.
    Product,
    /// The least value, or NaN if there is one.
    Min,
    /// The greatest value, or NaN if there is one.
    Max,
    /// Bitwise and.
    And,
    /// Bitwise or.
    Or,
    /// Bitwise exclusive or.
    Xor,
}

impl ReduceOp {
    /// Every operation.
    pub const ALL: [Self; 8] =
        [Self::Sum, Self::Mean, Self::Product, Self::Min, Self::Max, Self::And, Self::Or, Self::Xor];

    /// The name in lower case.
    pub fn name(self) -> &'static str {
        ["sum", "mean", "product", "min", "max", "and", "or", "xor"][self as usize]
    }
}

impl fmt::Display for ReduceOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for ReduceOp {
    type Err = TensorError;

    fn from_str(name: &str) -> Result<Self, TensorError> {
        let op = Self::ALL.into_iter().find(|op| op.name() == name);
        op.ok_or_else(|| TensorError::UnknownOp { name: name.into() })
    }
}

/// Values to combine, as many as the output takes.
#[derive(Clone, Copy)]
pub enum Operand<'a> {
    /// Values of the tensor's dtype.
    Values(&'a [u8]),
    /// What an earlier step wrote as [`Outcome::Partial`].
    Partial(&'a [u8]),
    /// The values that the output holds now, which must be [`Outcome::Final`].
    Output,
}

/// What a step of a reduction writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// Unrounded values, for a later step.
    Partial,
    /// Values of the tensor's dtype.
    Final {
        /// What a mean is divided by.
        contributions: usize,
    },
}

/// An operation, and a dtype that it makes sense for.
#[derive(Clone, Copy, Debug)]
pub struct Reduction {
    dtype: Dtype,
    op: ReduceOp,
}

impl Reduction {
    /// Fails for such as the mean of integers, or the bitwise or of floats.
    pub fn new(dtype: Dtype, op: ReduceOp) -> Result<Self, TensorError> {
        let is_defined = match dtype {
            Dtype::C64 => matches!(op, ReduceOp::Sum | ReduceOp::Mean),
            _ if dtype.is_castable() => !matches!(op, ReduceOp::And | ReduceOp::Or | ReduceOp::Xor),
            _ => dtype.is_whole() && op != ReduceOp::Mean,
        };
        if is_defined { Ok(Self { dtype, op }) } else { Err(TensorError::UndefinedOp { dtype, op }) }
    }

    /// The bytes of one value.
    pub fn value_size(self) -> usize {
        self.dtype.bits() as usize / 8
    }

    /// The bytes of one partial value.
    pub fn partial_size(self) -> usize {
        if self.dtype.is_castable() { self.value_size().max(4) } else { self.value_size() }
    }

    /// Combines `operands` into `output`.
    ///
    /// # Panics
    /// If there is no operand, or one holds fewer values than `output`.
    pub fn apply(self, operands: &[Operand<'_>], output: &mut [u8], outcome: Outcome) {
        let job = Job { op: self.op, operands, outcome };
        match self.dtype {
            Dtype::Bool => job.whole(Bool, output),
            Dtype::U8 => job.whole(Native::<u8>::CODEC, output),
            Dtype::I8 => job.whole(Native::<i8>::CODEC, output),
            Dtype::U16 => job.whole(Native::<u16>::CODEC, output),
            Dtype::I16 => job.whole(Native::<i16>::CODEC, output),
            Dtype::U32 => job.whole(Native::<u32>::CODEC, output),
            Dtype::I32 => job.whole(Native::<i32>::CODEC, output),
            Dtype::U64 => job.whole(Native::<u64>::CODEC, output),
            Dtype::I64 => job.whole(Native::<i64>::CODEC, output),
            Dtype::F64 => job.run::<_, 32>(Native::<f64>::CODEC, output),
            Dtype::F32 | Dtype::C64 => job.run::<_, 64>(Native::<f32>::CODEC, output),
            Dtype::BF16 => job.run::<_, 64>(Bf16, output),
            small => job.run::<_, { Small::BLOCK }>(Small(small), output),
        }
    }
}

#[derive(Clone, Copy)]
struct Job<'a> {
    op: ReduceOp,
    operands: &'a [Operand<'a>],
    outcome: Outcome,
}

impl Job<'_> {
    fn whole<C: Codec>(self, codec: C, output: &mut [u8]) {
        self.run::<C, 64>(codec, output);
    }

    fn run<C: Codec, const BLOCK: usize>(self, codec: C, output: &mut [u8]) {
        let size = if self.outcome == Outcome::Partial { size_of::<C::Wide>() } else { codec.size() };
        let count = output.len() / size;
        let (blocks, rest) = output.split_at_mut((count - count % BLOCK) * size);
        fold_blocks::<C, BLOCK>(self, codec, blocks, size);
        if !rest.is_empty() {
            let (sum, next) = (&mut [C::Wide::default(); BLOCK], &mut [C::Wide::default(); BLOCK]);
            let len = count % BLOCK;
            self.fold(codec, count - len, rest, &mut sum[..len], &mut next[..len]);
        }
    }

    /// Reduces the values from position `first` on, through two scratch slices of their number.
    #[inline(always)]
    fn fold<C: Codec>(
        self,
        codec: C,
        first: usize,
        output: &mut [u8],
        sum: &mut [C::Wide],
        next: &mut [C::Wide],
    ) {
        load(codec, self.operands[0], first, output, sum);
        for &operand in &self.operands[1..] {
            load(codec, operand, first, output, next);
            C::combine(self.op, sum, next);
        }
        match self.outcome {
            Outcome::Partial => output.copy_from_slice(bytemuck::cast_slice(sum)),
            Outcome::Final { contributions } => {
                if self.op == ReduceOp::Mean {
                    sum.iter_mut().for_each(|sum| *sum = sum.divided(contributions));
                }
                codec.narrow(sum, output);
            }
        }
    }
}

#[inline(always)]
fn load<C: Codec>(codec: C, operand: Operand<'_>, first: usize, output: &[u8], wide: &mut [C::Wide]) {
    match operand {
        Operand::Values(bytes) => codec.widen(&bytes[first * codec.size()..], wide),
        Operand::Partial(bytes) => Native::CODEC.widen(&bytes[first * size_of::<C::Wide>()..], wide),
        Operand::Output => codec.widen(output, wide),
    }
}

/// A block of constant length stays in registers.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512vl", "x86_64+avx2"))]
fn fold_blocks<C: Codec, const BLOCK: usize>(job: Job<'_>, codec: C, output: &mut [u8], size: usize) {
    for (index, output) in output.chunks_exact_mut(BLOCK * size).enumerate() {
        let (mut sum, mut next) = ([C::Wide::default(); BLOCK], [C::Wide::default(); BLOCK]);
        job.fold(codec, index * BLOCK, output, &mut sum, &mut next);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cast;

    fn of(dtype: Dtype, values: &[f32]) -> Vec<u8> {
        let mut bytes = vec![0; values.len() * dtype.bits() as usize / 8];
        cast(Dtype::F32, bytemuck::cast_slice(values), dtype, &mut bytes).unwrap();
        bytes
    }

    #[test]
    fn small_floats_are_rounded_once_even_in_two_steps() {
        for (dtype, large) in [(Dtype::BF16, 256.0), (Dtype::F16, 2048.0), (Dtype::F8E4M3, 16.0)] {
            for count in [1, 64, 1500] {
                let sum = Reduction::new(dtype, ReduceOp::Sum).unwrap();
                let (mut output, one) = (of(dtype, &vec![large; count]), of(dtype, &vec![1.0; count]));
                let (one, mut partial) = (Operand::Values(&one), vec![0; count * 4]);
                sum.apply(&[Operand::Values(&output), one], &mut partial, Outcome::Partial);
                let operands = [Operand::Partial(&partial), one, one];
                sum.apply(&operands, &mut output, Outcome::Final { contributions: 4 });
                assert_eq!(output, of(dtype, &vec![large + 4.0; count]), "{dtype} x {count}");
            }
        }
    }

    #[test]
    fn a_nan_survives_min_and_max_on_either_side() {
        for op in [ReduceOp::Min, ReduceOp::Max] {
            let (mut output, other) = (of(Dtype::F32, &[f32::NAN, 1.0]), of(Dtype::F32, &[1.0, -f32::NAN]));
            let operands = [Operand::Output, Operand::Values(&other)];
            let reduction = Reduction::new(Dtype::F32, op).unwrap();
            reduction.apply(&operands, &mut output, Outcome::Final { contributions: 2 });
            assert_eq!(output, of(Dtype::F32, &[f32::NAN; 2]));
        }
    }
}
