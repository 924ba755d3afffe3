//! Small cases, against every placement that there is.

use proptest::collection::vec;
use proptest::prelude::*;
use weightplane_experts::{Cluster, PlanOptions, plan};

use crate::support::{arrivals, fresh, imbalance, one_layer, options, row, seeded};

/// Experts, GPUs, and slots on each.
const SHAPES: &[(usize, usize, usize)] =
    &[(4, 2, 2), (4, 2, 3), (6, 2, 3), (6, 2, 4), (4, 3, 2), (5, 3, 2), (6, 3, 3), (3, 5, 1), (5, 4, 2)];

fn all_placements(experts: usize, cluster: &Cluster) -> Vec<Vec<i32>> {
    let masks =
        (0u32..1 << experts).filter(|mask| mask.count_ones() as usize == cluster.slots / cluster.gpus);
    let sets: Vec<Vec<_>> =
        masks.map(|mask| (0..experts as i32).filter(|id| mask >> id & 1 == 1).collect()).collect();
    let mut rows = vec![Vec::new()];
    for _ in 0..cluster.gpus {
        rows = rows.iter().flat_map(|row| sets.iter().map(move |set| [&row[..], set].concat())).collect();
    }
    rows.retain(|row| (0..experts as i32).all(|expert| row.contains(&expert)));
    rows
}

fn case() -> impl Strategy<Value = (Cluster, Vec<f64>, Vec<f64>)> {
    prop::sample::select(SHAPES).prop_flat_map(|(experts, gpus, per_gpu)| {
        let loads = || vec((1..30u32).prop_map(|root| f64::from(root * root)), experts);
        (Just(Cluster::new(gpus, gpus * per_gpu)), loads(), loads())
    })
}

proptest! {
    #![proptest_config(seeded(60))]

    #[test]
    fn no_placement_is_better((cluster, earlier, loads) in case(), tolerance in 0.0..0.2, budget in 0..4usize) {
        let old = fresh(&earlier, &cluster);
        let scored = |each: &Vec<i32>| (imbalance(each, &loads, &cluster), arrivals(row(&old), each, &cluster));
        let all: Vec<_> = all_placements(loads.len(), &cluster).iter().map(scored).collect();
        let lowest = |budget: usize| all.iter().filter(|each| each.1 <= budget).map(|each| each.0).fold(f64::MAX, f64::min);
        let best = lowest(usize::MAX);
        prop_assert!((fresh(&loads, &cluster).imbalance.mean - best).abs() < 1e-9);

        let replan = options(&cluster, Some(row(&old)));
        let tolerant = plan(&one_layer(&loads), &PlanOptions { tolerance: Some(tolerance), ..replan.clone() }).unwrap();
        let fewest = all.iter().filter(|each| each.0 <= best * (1.0 + tolerance)).map(|each| each.1).min();
        prop_assert_eq!(Some(tolerant.moves.len()), fewest);

        let frugal = plan(&one_layer(&loads), &PlanOptions { budget: Some(budget), ..replan }).unwrap();
        prop_assert!(frugal.moves.len() <= budget);
        prop_assert!((frugal.imbalance.mean - lowest(budget)).abs() < 1e-4);
    }
}

#[test]
fn the_cases_that_the_greedy_planner_gets_wrong() {
    let mut spread = row(&fresh(&[90.0, 10.0, 10.0, 10.0], &Cluster::new(2, 6))).to_vec();
    spread.retain(|&expert| expert == 0);
    assert_eq!(spread.len(), 2);
    assert!((fresh(&[8.0, 7.0, 6.0, 5.0, 4.0, 0.0], &Cluster::new(2, 6)).imbalance.mean - 1.0).abs() < 1e-12);

    let cluster = Cluster::new(2, 4);
    let old = fresh(&[40.0, 39.0, 20.0, 10.0], &cluster);
    assert_eq!(
        plan(&one_layer(&[39.0, 40.0, 10.0, 20.0]), &options(&cluster, Some(row(&old)))).unwrap().moves,
        []
    );
}
