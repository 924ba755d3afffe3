use proptest::test_runner::{Config, RngSeed};
use weightplane_experts::{Cluster, Loads, Placement, Plan, PlanOptions, plan};

pub(crate) fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(6), failure_persistence: None, ..Config::default() }
}

pub(crate) fn one_layer(loads: &[f64]) -> Loads {
    Loads::new(&[loads.len() as u64], loads.into()).unwrap()
}

pub(crate) fn options(cluster: &Cluster, current: Option<&[i32]>) -> PlanOptions {
    let current = current.map(|row| Placement::new(&[row]).unwrap());
    PlanOptions { cluster: cluster.clone(), current, ..PlanOptions::default() }
}

pub(crate) fn fresh(loads: &[f64], cluster: &Cluster) -> Plan {
    plan(&one_layer(loads), &options(cluster, None)).unwrap()
}

pub(crate) fn row(plan: &Plan) -> &[i32] {
    plan.placement.rows().next().unwrap()
}

/// Written apart from the crate's own measure.
pub(crate) fn imbalance(row: &[i32], loads: &[f64], cluster: &Cluster) -> f64 {
    let share =
        |&expert: &i32| loads[expert as usize] / row.iter().filter(|&&other| other == expert).count() as f64;
    let live = row.chunks(cluster.slots / cluster.gpus).filter(|held| held[0] >= 0);
    let totals: Vec<f64> = live.map(|held| held.iter().map(share).sum()).collect();
    totals.iter().fold(0.0, |top: f64, &load| top.max(load)) * totals.len() as f64 / loads.iter().sum::<f64>()
}

/// The experts that arrive on a GPU, where no GPU has one twice.
pub(crate) fn arrivals(old: &[i32], new: &[i32], cluster: &Cluster) -> usize {
    let per_gpu = cluster.slots / cluster.gpus;
    let of_gpu = |(old, new): (&[i32], &[i32])| {
        new.iter().filter(|&&expert| expert >= 0 && !old.contains(&expert)).count()
    };
    old.chunks(per_gpu).zip(new.chunks(per_gpu)).map(of_gpu).sum()
}
