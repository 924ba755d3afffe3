//! Tells a change in traffic from the luck of the sample.

use crate::placement::{gpu_loads, sum_by_gpu};

/// Whether chance explains all that the GPUs of `current` have over `target`, which is in means of
/// the `live` GPUs. `noise` is the variance of a load over that load: 1 for plain counts.
pub(super) fn explains(
    current: &[i32],
    loads: &[f64],
    per_gpu: usize,
    live: usize,
    target: f64,
    noise: f64,
) -> bool {
    let allowed = target * loads.iter().sum::<f64>() / live as f64;
    // The old plan was fitted to a sample too, which doubles the variance.
    let variance = |expert: usize, replicas: f64| 2.0 * noise * loads[expert] / (replicas * replicas);
    let variances = sum_by_gpu(current, loads.len(), per_gpu, variance);
    // The largest of n normal deviates stays under this about 99 times in 100. Unlike `ln`, `ilog2`
    // is the same on every machine.
    let deviations = (5.0 + 1.4 * f64::from(live.ilog2())).sqrt();
    let totals = gpu_loads(current, loads, per_gpu);
    totals.iter().zip(variances).all(|(&total, variance)| {
        // The question is how a GPU that is not too hot would vary. Its own luck also moves the mean.
        let variance = || variance * (allowed / total) * (1.0 - 1.0 / live as f64);
        total <= allowed || total - deviations * variance().sqrt() <= allowed
    })
}
