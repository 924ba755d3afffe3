//! Swaps that cool the hottest GPU, whatever they copy.

use super::board::Board;
use super::fill::{index, key};

/// Smaller differences are rounding.
pub(super) const TINY: f64 = 1e-9;

impl Board<'_> {
    /// Swaps until the top load is `enough`, no swap lowers it, or `effort` pairs of slots were tried.
    pub(super) fn level(&mut self, enough: f64, mut effort: usize) {
        let pairs = self.pool.per_gpu.pow(2);
        let mut order: Vec<_> = self.totals.iter().enumerate().map(|(gpu, &load)| key(load, gpu)).collect();
        order.sort_unstable();
        while let Some(hot) = order.pop().map(index)
            && self.totals[hot] > enough
            && effort > 0
        {
            // The coolest partner that helps at all is nearly always the best, and far quicker to find.
            let mut partners = order.iter().enumerate();
            let found =
                partners.find_map(|(place, &other)| Some((place, self.evenest_swap(hot, index(other))?)));
            let Some((place, (from, to))) = found else { return };
            effort = effort.saturating_sub((place + 1) * pairs);
            self.swap(from, to);
            for gpu in [hot, index(order.remove(place))] {
                let key = key(self.totals[gpu], gpu);
                order.insert(order.partition_point(|&other| other < key), key);
            }
        }
    }

    fn evenest_swap(&self, hot: usize, cool: usize) -> Option<(usize, usize)> {
        let half = (self.totals[hot] - self.totals[cool]) / 2.0;
        let (mut best, mut miss) = (None, half - TINY);
        let theirs = self.pool.slots_of(cool);
        for from in self.pool.slots_of(hot) {
            let ideal = self.shares[from] - half;
            for (to, share) in theirs.clone().zip(&self.shares[theirs.clone()]) {
                if (share - ideal).abs() < miss && self.may_swap(from, to) {
                    (best, miss) = (Some((from, to)), (share - ideal).abs());
                }
            }
        }
        best
    }
}
