//! Shares a budget of copies out among the layers.

use weightplane_base::{Control, Result};

use super::layer::{Layer, Outcome};
use crate::ExpertsError;

/// The targets that are tried for each layer.
const PROBES: usize = 24;

/// Placements that lead from the fewest copies to `best`, more of them where a `budget` can pay.
pub(super) fn frontier(
    layer: &Layer<'_>,
    current: &[i32],
    (fresh, best): (&Outcome, &Outcome),
    budget: usize,
    control: &Control,
) -> Result<Vec<Outcome>> {
    // By the target that each was planned for, descending.
    let mut probes = vec![(f64::INFINITY, layer.repaired(current)), (best.top.max(fresh.top), best.clone())];
    for _ in 0..PROBES {
        control.check()?;
        let unexplored = |at: usize| {
            let ((_, cheap), (low, dear)) = (&probes[at - 1], &probes[at]);
            (cheap.top - low) * dear.copies.min(budget.saturating_add(1)).saturating_sub(cheap.copies) as f64
        };
        let widest = (1..probes.len()).max_by(|&a, &b| unexplored(a).total_cmp(&unexplored(b)));
        let Some(at) = widest.filter(|&at| unexplored(at) > 1e-5) else { break };
        let target = probes[at - 1].1.top.midpoint(probes[at].0);
        probes.insert(at, (target, layer.replan(current, target, fresh)));
    }
    Ok(probes.into_iter().map(|(_, outcome)| outcome).collect())
}

/// Picks one of each layer's `choices`: again and again the step that gains most for each copy.
pub(super) fn spend(choices: &[Vec<Outcome>], budget: usize) -> Result<Vec<Outcome>> {
    let mut chosen: Vec<_> =
        choices.iter().filter_map(|all| all.iter().min_by_key(|each| each.copies)).collect();
    let needed = chosen.iter().map(|outcome| outcome.copies).sum();
    let mut left = budget.checked_sub(needed).ok_or(ExpertsError::Budget { budget, needed })?;
    loop {
        let mut best: Option<(f64, usize, &Outcome)> = None;
        for (layer, (all, now)) in choices.iter().zip(&chosen).enumerate() {
            for next in all.iter().filter(|next| next.top < now.top && next.copies <= now.copies + left) {
                let rate = (now.top - next.top) / (next.copies as f64 - now.copies as f64).max(1e-9);
                if best.is_none_or(|(highest, ..)| rate > highest) {
                    best = Some((rate, layer, next));
                }
            }
        }
        let Some((_, layer, next)) = best else { return Ok(chosen.into_iter().cloned().collect()) };
        left = left + chosen[layer].copies - next.copies;
        chosen[layer] = next;
    }
}
