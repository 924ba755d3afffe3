//! The weighted mean, one contribution at a time.

use weightplane_base::Result;
use weightplane_tensor::{Dtype, exact};

use crate::error::usage;
use crate::fetch::Values;

/// What a sum starts from, so that the mean of negative zeros is one.
const EMPTY: f64 = -0.0;

/// Within these bounds no weighted sum of f32 values overflows or underflows.
pub(crate) fn check_weight(weight: f64, input: &str) -> Result<()> {
    if weight == 0.0 || (1e-100..=1e100).contains(&weight) {
        return Ok(());
    }
    Err(usage(format!("the weight of {input} is {weight:?}; it must be 0, or from 1e-100 to 1e100")))
}

/// The weights so far of a tensor of `dtype`. Nothing is wider than f64, so for that the sums are
/// running means instead, which also leave equal inputs unchanged.
#[derive(Clone, Copy)]
pub(crate) struct Mean {
    is_running: bool,
    pub(crate) total: f64,
}

impl Mean {
    pub(crate) fn of(dtype: Dtype) -> Self {
        Self { is_running: dtype == Dtype::F64, total: 0.0 }
    }

    /// Adds `values`, times `scale`, to `sums`, and returns the weights with this one. A value that is
    /// not finite spoils its sum even at weight 0.
    #[must_use]
    pub(crate) fn add(self, values: &Values<'_>, weight: f64, scale: f64, sums: &mut [f64]) -> Self {
        let total = self.total + weight;
        if !self.is_running {
            exact::add_scaled(values.dtype, values.bytes, weight * scale, sums);
        } else {
            let share = if weight > 0.0 { weight / total } else { 0.0 };
            exact::each(values.dtype, values.bytes, sums, move |mean, value| {
                mean - share * (mean - scale * value)
            });
        }
        Self { total, ..self }
    }

    /// What turns a sum into the mean, by division.
    pub(crate) fn divisor(self) -> f64 {
        if self.is_running { 1.0 } else { self.total }
    }
}

#[multiversion::multiversion(targets("x86_64+avx512f", "x86_64+avx2"))]
pub(crate) fn empty(sums: &mut [f64]) {
    sums.fill(EMPTY);
}

#[multiversion::multiversion(targets("x86_64+avx512f", "x86_64+avx2"))]
pub(crate) fn divide(sums: &mut [f64], divisor: f64) {
    sums.iter_mut().for_each(|sum| *sum /= divisor);
}
