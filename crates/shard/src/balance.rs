//! Divides a row of layers into consecutive runs, one for each worker.

/// The sizes of a model's parts. A division is given by its bounds: worker `k` holds the layers
/// from `bounds[k]` up to `bounds[k + 1]`, the first also the front and the last also the back.
pub(crate) struct Sizes {
    front: u64,
    back: u64,
    /// What the front and the back have in common, and a lone worker holds once.
    shared: u64,
    /// The bytes before each layer, and then of all layers.
    before: Vec<u64>,
}

impl Sizes {
    pub(crate) fn new(front: u64, layers: impl Iterator<Item = u64>, back: u64, shared: u64) -> Self {
        let sums = layers.scan(0u64, |sum, bytes| {
            *sum = sum.saturating_add(bytes);
            Some(*sum)
        });
        Self { front, back, shared, before: [0].into_iter().chain(sums).collect() }
    }

    /// What each worker holds under `bounds`.
    pub(crate) fn loads(&self, bounds: &[usize]) -> Vec<u64> {
        let workers = bounds.len() - 1;
        let layers = |worker: usize| self.before[bounds[worker + 1]] - self.before[bounds[worker]];
        (0..workers).map(|worker| self.fixed(worker, workers).saturating_add(layers(worker))).collect()
    }

    /// The division with the smallest largest load in which every worker has a layer. There must
    /// be as many layers as workers.
    pub(crate) fn evenly(&self, workers: usize) -> Vec<usize> {
        least(|limit| self.within(&vec![limit; workers], &vec![1; workers], 1))
    }

    /// The division that fills the fullest worker least, unless that leaves a worker idle who has
    /// room for a layer. If none fits, the one that overfills least.
    pub(crate) fn by_capacity(&self, capacities: &[u64]) -> Vec<usize> {
        let with = |limit: &dyn Fn(u64) -> u64| {
            self.within(
                &capacities.iter().map(|&capacity| limit(capacity)).collect::<Vec<_>>(),
                capacities,
                0,
            )
        };
        let Some(fitting) = with(&|capacity| capacity) else {
            return least(|excess| with(&|capacity| capacity.saturating_add(excess)));
        };
        // `share` is a fraction of the largest `u64`.
        let lightest = least(|share| {
            with(&|capacity| (u128::from(capacity) * u128::from(share) / u128::from(u64::MAX)) as u64)
        });
        let idle = |bounds: &[usize]| bounds.array_windows().filter(|[start, end]| start == end).count();
        if idle(&fitting) < idle(&lightest) { fitting } else { lightest }
    }

    fn fixed(&self, worker: usize, workers: usize) -> u64 {
        match (worker == 0, worker + 1 == workers) {
            (true, true) => self.front.saturating_add(self.back - self.shared),
            (true, false) => self.front,
            (false, true) => self.back,
            (false, false) => 0,
        }
    }

    /// A division that keeps to `limits` and gives each worker `at_least` layers, if there is one.
    /// Where there is a choice, loads are kept in proportion to `weights`.
    fn within(&self, limits: &[u64], weights: &[u64], at_least: usize) -> Option<Vec<usize>> {
        let (workers, layers) = (limits.len(), self.before.len() - 1);
        let room = |worker: usize| limits[worker].checked_sub(self.fixed(worker, workers));

        // From the back: the earliest layer at which each worker could start.
        let mut earliest = vec![layers; workers + 1];
        for worker in (0..workers).rev() {
            let floor = self.before[earliest[worker + 1]].saturating_sub(room(worker)?);
            earliest[worker] = self.before.partition_point(|&bytes| bytes < floor).max(worker * at_least);
            if earliest[worker] + at_least > earliest[worker + 1] {
                return None;
            }
        }
        if earliest[0] > 0 {
            return None;
        }

        let mut bounds = vec![0];
        let mut weight_left: f64 = weights.iter().map(|&weight| weight as f64).sum();
        for worker in 0..workers - 1 {
            let start = bounds[worker];
            let ceiling = self.before[start].saturating_add(room(worker)?);
            let last = (self.before.partition_point(|&bytes| bytes <= ceiling) - 1)
                .min(layers - (workers - worker - 1) * at_least);
            let first = earliest[worker + 1].max(start + 1).min(last);
            let fixed = self.fixed(worker, workers) as f64;
            let bytes_left = fixed + (self.before[layers] - self.before[start]) as f64 + self.back as f64;
            let ideal = self.before[start] as f64
                + bytes_left * weights[worker] as f64 / weight_left.max(1.0)
                - fixed;
            let above = self.before.partition_point(|&bytes| (bytes as f64) < ideal).clamp(first, last);
            let below = above.saturating_sub(1).max(first);
            let miss = |end: usize| (self.before[end] as f64 - ideal).abs();
            bounds.push(if miss(below) < miss(above) { below } else { above });
            weight_left -= weights[worker] as f64;
        }
        bounds.push(layers);
        Some(bounds)
    }
}

/// The result of `attempt` at the least value for which it has one. It must have one at the largest.
fn least(attempt: impl Fn(u64) -> Option<Vec<usize>>) -> Vec<usize> {
    let (mut low, mut high) = (0, u64::MAX);
    while low < high {
        let middle = low + (high - low) / 2;
        if attempt(middle).is_some() { high = middle } else { low = middle + 1 }
    }
    attempt(high).unwrap_or_default()
}

/// The range of `count` things that `part` of `parts` gets, when the first parts take the spare ones.
pub(crate) fn spread(count: u64, parts: usize, part: usize) -> (u64, u64) {
    let start = |part: u64| part * (count / parts as u64) + part.min(count % parts as u64);
    (start(part as u64), start(part as u64 + 1))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn all_bounds(layers: usize, workers: usize, at_least: usize) -> Vec<Vec<usize>> {
        let extend = |all: Vec<Vec<usize>>, _| {
            let longer = |bounds: Vec<usize>| {
                (bounds[bounds.len() - 1] + at_least..=layers).map(move |end| [&bounds[..], &[end]].concat())
            };
            all.into_iter().flat_map(longer).collect()
        };
        (0..workers)
            .fold(vec![vec![0]], extend)
            .into_iter()
            .filter(|bounds| bounds[workers] == layers)
            .collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(2), cases: 500, failure_persistence: None, ..Default::default() })]

        #[test]
        fn divisions_match_exhaustive_search(
            layers in prop::collection::vec(0u64..40, 0..8),
            (front, back) in (0u64..90, 0u64..90),
            capacities in prop::collection::vec(1u64..200, 1..5),
        ) {
            let sizes = Sizes::new(front, layers.iter().copied(), back, front.min(back));
            let workers = capacities.len();
            if workers <= layers.len() {
                let largest = |bounds: &Vec<usize>| sizes.loads(bounds).into_iter().max();
                let (all, found) = (all_bounds(layers.len(), workers, 1), sizes.evenly(workers));
                prop_assert!(all.contains(&found));
                prop_assert_eq!(largest(&found), all.iter().map(largest).min().unwrap());
            }
            let excess = |bounds: &Vec<usize>| {
                sizes.loads(bounds).iter().zip(&capacities).map(|(load, capacity)| load.saturating_sub(*capacity)).max()
            };
            let (all, found) = (all_bounds(layers.len(), workers, 0), sizes.by_capacity(&capacities));
            prop_assert!(all.contains(&found));
            prop_assert_eq!(excess(&found), all.iter().map(excess).min().unwrap());
        }
    }
}
