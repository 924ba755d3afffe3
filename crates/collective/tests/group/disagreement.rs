use std::sync::Barrier;
use std::time::Duration;

use weightplane_base::{ErrorKind, Result};
use weightplane_collective::ReduceOp::{Max, Sum};
use weightplane_collective::{Algorithm, Group, Transport, ValuesMut};

use crate::support::{ALGORITHMS, on_hosts, on_ranks};

/// `call` is told whether it is on the rank that differs, which is 2.
fn all_refuse(words: [&str; 3], call: impl Fn(&Group, bool) -> Result<()> + Sync) {
    for (hosts, algorithm) in
        ["aaa", "abab"].into_iter().flat_map(|hosts| ALGORITHMS.map(|each| (hosts, each)))
    {
        on_hosts(hosts, Transport::Auto, |group| {
            group.set_algorithm(algorithm).unwrap();
            let error = call(&group, group.rank() == 2).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Mismatch, "{error}");
            assert!(words.iter().all(|word| error.to_string().contains(word)), "{error}");
            assert!(group.barrier().is_err());
        });
    }
}

#[test]
fn on_the_count() {
    for count in [0, 1, 200_000] {
        all_refuse(["the count", "has 5", &format!("rank 2 has {count}")], |group, is_odd| {
            group.all_reduce(&mut vec![1_f32; if is_odd { count } else { 5 }], Sum)
        });
    }
    all_refuse(["the count", "has 5", "rank 2 has 6"], |group, is_odd| {
        group.broadcast(&mut vec![1_u8; 5 + usize::from(is_odd)], 0)
    });
}

#[test]
fn on_the_dtype() {
    all_refuse(["the dtype", "has float32", "rank 2 has int32"], |group, is_odd| {
        if is_odd { group.reduce(&mut [1_i32], 1, Sum) } else { group.reduce(&mut [1_f32], 1, Sum) }
    });
}

#[test]
fn on_the_operation() {
    all_refuse(["the reduction", "has sum", "rank 2 has max"], |group, is_odd| {
        group.all_reduce(&mut [1_f32], if is_odd { Max } else { Sum })
    });
    all_refuse(["the operation", "has all_reduce", "rank 2 has barrier"], |group, is_odd| {
        if is_odd { group.barrier() } else { group.all_reduce(&mut [1_f32], Sum) }
    });
}

#[test]
fn on_the_root() {
    all_refuse(["the root", "has 0", "rank 2 has 2"], |group, is_odd| {
        group.broadcast(&mut [1_f32], if is_odd { 2 } else { 0 })
    });
}

#[test]
fn on_one_share_of_an_all_to_all() {
    all_refuse(["rank 0 sends 1", "to rank 2", "expects 2"], |group, is_odd| {
        let mut counts = vec![1; group.size()];
        counts[0] += usize::from(is_odd);
        let mut output = vec![0_u8; counts.iter().sum()];
        group.all_to_all(&vec![0_u8; group.size()], ValuesMut::from(&mut output).split(&counts)?)
    });
}

#[test]
fn a_call_that_one_rank_refused_is_not_paired_with_its_next() {
    all_refuse(["the number of the call", "has 1", "rank 2 has 2"], |group, is_odd| {
        assert!(!is_odd || group.broadcast(&mut [0_u8], 9).unwrap_err().kind() == ErrorKind::Usage);
        group.broadcast(&mut [0_u8], 0)
    });
}

#[test]
fn a_group_is_whole_again_after_shrink() {
    on_ranks(3, |group| {
        group.barrier().unwrap();
        group.set_algorithm(if group.rank() == 0 { Algorithm::Ring } else { Algorithm::Tree }).unwrap();
        assert!(group.all_reduce(&mut [1_u8], Sum).unwrap_err().to_string().contains("rank 0 has ring"));
        let (group, mut data) = (group.shrink().unwrap(), [1_u8]);
        assert_eq!(group.completed(), 1);
        group.set_algorithm(Algorithm::Auto).unwrap();
        group.all_reduce(&mut data, Sum).unwrap();
        assert_eq!(data, [3]);
    });
}

#[test]
fn a_shrink_that_timed_out_can_be_tried_again() {
    let gave_up = Barrier::new(2);
    on_ranks(2, |group| {
        let first = (group.rank() == 1).then(|| group.with_timeout(Duration::from_millis(1)).shrink());
        gave_up.wait();
        assert!(first.is_none_or(|first| first.is_err()));
        group.shrink().unwrap().barrier().unwrap();
    });
}

#[test]
fn a_second_shrink_leaves_the_new_group_alone() {
    on_ranks(2, |group| {
        let new = group.shrink().unwrap();
        if group.rank() == 1 {
            assert_eq!(group.shrink().err().unwrap().to_string(), "the group is closed");
        }
        new.barrier().unwrap();
    });
}

#[test]
fn a_rank_that_left_or_is_late_is_named() {
    on_ranks(3, |group| {
        if group.rank() != 1 {
            assert_eq!(group.barrier().unwrap_err().to_string(), "rank 1 (on a) has left the group");
        }
    });
    on_ranks(2, |group| {
        let error = if group.rank() == 0 {
            group.with_timeout(Duration::from_millis(100)).barrier().unwrap_err()
        } else {
            group.recv(&mut [0_u8], Some(0), 0).unwrap_err()
        };
        assert_eq!(
            error.to_string(),
            "call 1 (barrier) passed its timeout of 100ms: rank 0 waited for rank 1"
        );
    });
}
