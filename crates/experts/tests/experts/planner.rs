//! What every plan promises, on clusters and placements of all kinds.

use std::collections::BTreeSet;

use proptest::collection::vec;
use proptest::prelude::*;
use weightplane_experts::{Cluster, EMPTY, Loads, Plan, PlanOptions, Source, plan};

use crate::support::{arrivals, fresh, imbalance, one_layer, options, row, seeded};

/// A cluster that can hold the loads' experts, and any contents for its slots.
fn case() -> impl Strategy<Value = (Cluster, Vec<f64>, Vec<i32>)> {
    let sizes = (1..4usize, 1..6usize, 1..7usize, 1..7usize, 0..4usize, vec(0..40usize, 0..3));
    sizes.prop_flat_map(|(nodes, per_node, groups, size, spare, mut dead)| {
        let (gpus, experts) = (nodes * per_node, groups * size);
        dead.retain(|&gpu| (1..gpus).contains(&gpu));
        let live = (0..gpus).filter(|gpu| !dead.contains(gpu)).count();
        let slots = gpus * (experts.div_ceil(live) + spare);
        let load = prop_oneof![1 => Just(0.0), 2 => Just(7.0), 8 => 0.0..100.0, 1 => 0.0..1e4];
        let cluster = Cluster { gpus, slots, nodes: Some(nodes), groups: Some(groups), dead };
        (Just(cluster), vec(load, experts), vec(EMPTY..experts as i32, slots))
    })
}

fn check_rules(plan: &Plan, experts: usize, cluster: &Cluster) {
    let (per_gpu, per_node) = (cluster.slots / cluster.gpus, cluster.slots / cluster.nodes.unwrap());
    let distinct =
        |held: &[i32]| held.iter().filter(|&&expert| expert != EMPTY).collect::<BTreeSet<_>>().len();
    assert_eq!(distinct(row(plan)), experts);
    for (gpu, held) in row(plan).chunks(per_gpu).enumerate() {
        assert!(held.iter().all(|&expert| (expert == EMPTY) == cluster.dead.contains(&gpu)));
        let node = row(plan).chunks(per_node).nth(gpu * per_gpu / per_node).unwrap();
        let within_reach = if plan.by_node { distinct(node) } else { experts };
        assert!(held[0] == EMPTY || per_gpu > within_reach || distinct(held) == per_gpu);
    }
    if plan.by_node {
        let size = (experts / cluster.groups.unwrap()) as i32;
        let held = row(plan).iter().enumerate().filter(|(_, expert)| **expert != EMPTY);
        let homes: BTreeSet<_> = held.map(|(slot, expert)| (expert / size, slot / per_node)).collect();
        assert_eq!(Some(homes.len()), cluster.groups);
    }
}

fn check_moves(plan: &Plan, old: &[i32], cluster: &Cluster) {
    let (per_gpu, per_node) = (cluster.slots / cluster.gpus, cluster.slots / cluster.nodes.unwrap());
    let is_live = |slot: &usize| !cluster.dead.contains(&(slot / per_gpu));
    let mut moved: Vec<_> =
        (0..old.len()).map(|slot| if is_live(&slot) { old[slot] } else { EMPTY }).collect();
    for each in &plan.moves {
        let holders: Vec<_> =
            (0..old.len()).filter(is_live).filter(|&slot| old[slot] == each.expert as i32).collect();
        let distance = |slot: &usize| {
            if slot / per_node == each.slot / per_node { Source::SameNode } else { Source::OtherNode }
        };
        assert_eq!(each.source, holders.iter().map(distance).min().unwrap_or(Source::Host));
        assert!(
            each.source_slot
                .map_or(holders.is_empty(), |slot| holders.contains(&slot) && distance(&slot) == each.source)
        );
        // No slot on this GPU lost the expert that arrives here.
        assert!(holders.iter().all(|&slot| slot / per_gpu != each.gpu || row(plan)[slot] == old[slot]));
        moved[each.slot] = each.expert as i32;
    }
    assert_eq!(moved, row(plan));
}

proptest! {
    #![proptest_config(seeded(400))]

    #[test]
    fn plans_keep_the_rules((cluster, loads, old) in case(), tolerance in prop_oneof![Just(0.0), 0.0..0.1]) {
        let first = fresh(&loads, &cluster);
        check_rules(&first, loads.len(), &cluster);
        prop_assert!(loads.iter().all(|&load| load == 0.0) || (first.imbalance.mean - imbalance(row(&first), &loads, &cluster)).abs() < 1e-9);

        let replan = |old: &[i32], tolerance| {
            plan(&one_layer(&loads), &PlanOptions { tolerance, ..options(&cluster, Some(old)) }).unwrap()
        };
        for tolerance in [Some(tolerance), None] {
            let next = replan(&old, tolerance);
            check_rules(&next, loads.len(), &cluster);
            check_moves(&next, &old, &cluster);
            let bound = first.imbalance.mean * (1.0 + tolerance.unwrap_or(f64::INFINITY));
            prop_assert!(next.imbalance.mean <= bound + 1e-9);
            prop_assert_eq!(replan(row(&next), tolerance).moves, []);
            prop_assert_eq!(replan(row(&first), tolerance).moves, []);
        }
    }

    #[test]
    fn a_budget_is_kept_and_never_makes_things_worse((cluster, loads, _) in case(), budget in 0..12usize) {
        let reversed: Vec<_> = loads.iter().rev().copied().collect();
        let old = fresh(&reversed, &cluster);
        let options = PlanOptions { budget: Some(budget), ..options(&cluster, Some(row(&old))) };
        let next = plan(&one_layer(&loads), &options).unwrap();
        check_rules(&next, loads.len(), &cluster);
        prop_assert!(arrivals(row(&old), row(&next), &cluster) <= next.moves.len() && next.moves.len() <= budget);
        prop_assert!(next.imbalance.mean <= next.previous_imbalance.unwrap().mean + 1e-9);
    }
}

#[test]
fn no_load_gets_an_even_plan() {
    for (experts, gpus, slots) in
        [(8, 4, 12), (256, 32, 288), (256, 144, 288), (4, 2, 10), (5, 3, 15), (3, 8, 8)]
    {
        let plan = fresh(&vec![0.0; experts], &Cluster::new(gpus, slots));
        let replicas = |expert: usize| row(&plan).iter().filter(|&&held| held == expert as i32).count();
        assert!(
            (0..experts)
                .map(replicas)
                .all(|count| (slots / experts..=slots.div_ceil(experts)).contains(&count))
        );
    }
}

#[test]
fn threads_do_not_change_the_plan() {
    let loads = |step: u64| {
        Loads::new(&[9, 64], (0..9 * 64).map(|at| (at * at * step % 1009) as f64 * 1e3).collect()).unwrap()
    };
    let with = |threads: usize| {
        let mut options = options(&Cluster::new(8, 80), None);
        options.control.threads = threads.try_into().ok();
        options.current = Some(plan(&loads(7), &options).unwrap().placement);
        plan(&loads(11), &options).unwrap()
    };
    assert!(!with(1).moves.is_empty());
    assert_eq!(with(1), with(5));
}
