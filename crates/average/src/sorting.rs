//! The mean of the middle values at each position, by a sorting network: the same comparisons at
//! every position, so they are made on whole rows at once.

use std::ops::Range;

use multiversion::multiversion;
use weightplane_tensor::Dtype;

use crate::fetch::{Values, size};
use crate::mean::{Mean, divide, empty};

/// The positions that are sorted together.
const WIDTH: usize = 128;

pub(crate) struct Network {
    /// Pairs of rows to put in order.
    comparisons: Vec<(u32, u32)>,
    kept: Range<usize>,
}

impl Network {
    /// Batcher's merge exchange for `rows` values, less the comparisons that do not bear on which of
    /// them are left when `dropped` go from each end.
    pub(crate) fn new(rows: usize, dropped: usize) -> Self {
        let (mut all, top) = (Vec::new(), rows.next_power_of_two() / 2);
        for p in std::iter::successors(Some(top), |p| Some(p / 2)).take_while(|&p| p > 0) {
            let (mut q, mut r, mut distance) = (top, 0, p);
            while distance > 0 {
                let lower = (0..rows.saturating_sub(distance)).filter(|row| row & p == r);
                all.extend(lower.map(|row| (row as u32, (row + distance) as u32)));
                (distance, q, r) = (q.saturating_sub(p), q / 2, p);
            }
        }
        let kept = dropped..rows - dropped;
        let mut matters: Vec<_> = (0..rows).map(|row| kept.contains(&row)).collect();
        let mut bears = |&(low, high): &(u32, u32)| {
            let bears = matters[low as usize] || matters[high as usize];
            (matters[low as usize], matters[high as usize]) = (bears, bears);
            bears
        };
        let mut comparisons: Vec<_> = all.into_iter().rev().filter(&mut bears).collect();
        comparisons.reverse();
        Self { comparisons, kept }
    }

    /// Returns whether all inputs were finite.
    pub(crate) fn middle(&self, inputs: &[Values<'_>], rows: &mut Vec<f64>, means: &mut [f64]) -> bool {
        rows.resize((inputs.len() + 1) * WIDTH, 0.0);
        let aligned = rows.as_ptr().align_offset(64).min(WIDTH);
        let rows = &mut rows[aligned..].as_chunks_mut::<WIDTH>().0[..inputs.len()];
        let (dtype, mut is_finite) = (inputs[0].dtype, true);
        for (means, start) in means.chunks_mut(WIDTH).zip((0..).step_by(WIDTH)) {
            for (row, input) in rows.iter_mut().zip(inputs) {
                Values { bytes: &input.bytes[start * size(dtype)..], ..*input }
                    .widen(&mut row[..means.len()]);
                row[means.len()..].fill(0.0);
            }
            is_finite &= sort(&self.comparisons, rows);
            empty(means);
            let mean = rows[self.kept.clone()].iter().fold(Mean::of(dtype), |mean, row| {
                mean.add(
                    &Values { input: 0, dtype: Dtype::F64, bytes: bytemuck::cast_slice(row) },
                    1.0,
                    1.0,
                    means,
                )
            });
            divide(means, mean.divisor());
        }
        is_finite
    }
}

/// Returns whether all values are finite.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512vl", "x86_64+avx2"))]
fn sort(comparisons: &[(u32, u32)], rows: &mut [[f64; WIDTH]]) -> bool {
    let is_finite = rows.as_flattened().iter().fold(true, |all, value| all & value.is_finite());
    for &(low, high) in comparisons {
        let (before, after) = rows.split_at_mut(high as usize);
        for (low, high) in before[low as usize].iter_mut().zip(&mut after[0]) {
            let (a, b) = (*low, *high);
            (*low, *high) = (if b < a { b } else { a }, if a > b { a } else { b });
        }
    }
    is_finite
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A network that sorts all lists of zeros and ones sorts every list.
    #[test]
    fn every_pattern_of_zeros_and_ones_gets_its_middle() {
        for rows in 1..=13_usize {
            for dropped in 0..rows.div_ceil(2) {
                let Network { comparisons, kept } = Network::new(rows, dropped);
                for pattern in 0..1_u32 << rows {
                    let swap = |bits: u32, &(low, high): &(u32, u32)| {
                        if bits >> low & 1 > bits >> high & 1 { bits ^ (1 << low | 1 << high) } else { bits }
                    };
                    let (bits, zeros) =
                        (comparisons.iter().fold(pattern, swap), rows - pattern.count_ones() as usize);
                    assert!(kept.clone().all(|row| (bits >> row & 1 == 1) == (row >= zeros)));
                }
            }
        }
    }
}
