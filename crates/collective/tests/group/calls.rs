use weightplane_collective::{Group, ReduceOp, Transport, Values, ValuesMut};
use weightplane_tensor::Dtype;

use crate::support::{ALGORITHMS, everywhere, on_hosts, on_ranks};

/// None, fewer than ranks, odd, and several pieces of 8 bytes each.
const COUNTS: [usize; 5] = [0, 1, 3, 1001, 70_001];

fn of(rank: usize, count: usize) -> Vec<i64> {
    (0..count as i64).map(|index| index * 100 + rank as i64).collect()
}

fn total(size: usize, count: usize) -> Vec<i64> {
    (0..count).map(|index| (index * 100 * size + size * (size - 1) / 2) as i64).collect()
}

#[test]
fn reductions_give_the_total() {
    everywhere(|group| {
        let (rank, size) = (group.rank(), group.size());
        for count in COUNTS {
            let mut data = of(rank, count);
            group.all_reduce(&mut data, ReduceOp::Sum).unwrap();
            assert!(data == total(size, count));

            let (mut data, root) = (of(rank, count), count % size);
            group.reduce(&mut data, root, ReduceOp::Sum).unwrap();
            assert!(data == if rank == root { total(size, count) } else { of(rank, count) });

            group.reduce_scatter(&of(rank, count * size), &mut data, ReduceOp::Sum).unwrap();
            assert!(data == total(size, count * size)[rank * count..][..count]);
        }
    });
}

#[test]
fn data_arrives_where_it_belongs() {
    everywhere(|group| {
        let (rank, size) = (group.rank(), group.size());
        for count in COUNTS {
            let (mut own, root) = (of(rank, count), (count + 1) % size);
            let expected: Vec<_> = (0..size).flat_map(|rank| of(rank, count)).collect();
            let mut all = vec![-1; count * size];
            group.all_gather(&own, &mut all).unwrap();
            assert!(all == expected);

            all.fill(-1);
            group.gather(&own, (rank == root).then(|| (&mut all).into()), root).unwrap();
            assert!(rank != root || all == expected);

            group.broadcast(&mut own, root).unwrap();
            assert!(own == of(root, count));

            group.scatter((rank == root).then(|| (&all).into()), &mut own, root).unwrap();
            assert!(own == of(rank, count));
        }
    });
}

#[test]
fn parts_may_be_uneven_or_empty() {
    everywhere(|group| {
        let (rank, size) = (group.rank(), group.size());
        let counts = |to: usize| (0..size).map(|from| (from + 2 * to) % 3 * 20_000).collect::<Vec<_>>();
        let sent: Vec<_> = (0..size).map(|to| counts(to)[rank]).collect();
        let input: Vec<_> = sent.iter().flat_map(|&count| of(rank, count)).collect();
        let expected = |counts: &[usize]| {
            counts.iter().enumerate().flat_map(|(from, &count)| of(from, count)).collect::<Vec<_>>()
        };
        let mut output = vec![-1_i64; counts(rank).iter().sum()];
        let parts = ValuesMut::from(&mut output).split(&counts(rank)).unwrap();
        group.all_to_all(Values::from(&input).split(&sent).unwrap(), parts).unwrap();
        assert!(output == expected(&counts(rank)));

        let (counts, mut own) = (counts(0), of(rank, counts(0)[rank]));
        let mut all = vec![-1_i64; counts.iter().sum()];
        group.all_gather(&own, ValuesMut::from(&mut all).split(&counts).unwrap()).unwrap();
        assert!(all == expected(&counts));
        group.reduce_scatter(Values::from(&all).split(&counts).unwrap(), &mut own, ReduceOp::Sum).unwrap();
        assert!(own.iter().zip(of(rank, counts[rank])).all(|(sum, one)| *sum == one * size as i64));
    });
}

#[test]
fn bf16_is_rounded_once() {
    const ONE: u16 = 0x3f80;
    const LARGE: u16 = 0x4380;
    // 256 + 1 + 1 + 1 is 259, and the nearest bf16 is 260.
    const TOTAL: u16 = 0x4382;
    for (hosts, transport) in [
        ("aaaa", Transport::Auto),
        ("aaaa", Transport::Tcp),
        ("aabb", Transport::Auto),
        ("abbb", Transport::Auto),
        ("abcd", Transport::Auto),
    ] {
        on_hosts(hosts, transport, |group| {
            for (algorithm, count) in
                ALGORITHMS.into_iter().flat_map(|each| [1, 5000, 300_001].map(|count| (each, count)))
            {
                group.set_algorithm(algorithm).unwrap();
                let mut data = vec![if group.rank() == 0 { LARGE } else { ONE }; count];
                let values = ValuesMut::new(Dtype::BF16, bytemuck::cast_slice_mut(&mut data));
                group.all_reduce(values, ReduceOp::Sum).unwrap();
                assert!(data.iter().all(|&code| code == TOTAL), "{hosts} {algorithm:?} {count}");
            }
        });
    }
}

#[test]
fn bits_are_the_same_on_every_rank_run_and_transport() {
    let sums = |group: Group| {
        ALGORITHMS.map(|algorithm| {
            group.set_algorithm(algorithm).unwrap();
            let mut data: Vec<_> =
                (1..90_000).map(|index| ((index * (group.rank() + 3)) as f32).sin()).collect();
            group.all_reduce(&mut data, ReduceOp::Mean).unwrap();
            data
        })
    };
    for hosts in ["aaa", "ababb"] {
        let runs =
            [Transport::Auto, Transport::Tcp].map(|transport| on_hosts(hosts, transport, sums)).concat();
        assert!(runs.iter().all(|run| *run == runs[0]));
    }
}

#[test]
fn background_calls_keep_their_order() {
    on_ranks(3, |group| {
        let sum = |round: i64| {
            move |group: &Group| {
                let mut data = [round];
                group.all_reduce(&mut data, ReduceOp::Sum).map(|()| data[0])
            }
        };
        let started: Vec<_> = (0..20).map(|round| group.start(sum(round)).unwrap()).collect();
        let nested = group.start(move |group| group.start(sum(20))?.wait()).unwrap();
        assert_eq!(sum(21)(&group).unwrap(), 63);
        assert!(
            started.iter().chain([&nested]).zip(0..).all(|(each, round)| each.wait().unwrap() == 3 * round)
        );
    });
}

#[test]
fn one_call_cuts_a_group_into_subgroups() {
    on_hosts("aabbb", Transport::Auto, |group| {
        let ranks: &[usize] = if group.rank() % 2 == 0 { &[4, 0] } else { &[1, 3] };
        let Some(part) = group.subgroup(ranks).unwrap() else { return assert_eq!(group.rank(), 2) };
        let mut all = [0_u64; 2];
        part.all_gather(&[group.rank() as u64], &mut all).unwrap();
        assert_eq!((&all.map(|rank| rank as usize)[..], part.parent_ranks()), (ranks, ranks));
    });
}

#[test]
fn more_ranks_than_hear_each_other_at_once() {
    on_hosts("abcdefghijklmnopqra", Transport::Auto, |group| {
        let (rank, size) = (group.rank(), group.size());
        for count in [1, 9000] {
            let (mut data, mut all) = (of(rank, count), vec![0_i64; count * size]);
            group.all_gather(&data, &mut all).unwrap();
            assert!(all[count * 7..][..count] == of(7, count));
            group.all_reduce(&mut data, ReduceOp::Sum).unwrap();
            assert!(data == total(size, count));
        }
        let error = group.broadcast(&mut vec![0_u8; 1 + usize::from(rank == 17)], 0).unwrap_err();
        assert!(error.to_string().contains("rank 17 has 2"), "{error}");
    });
}
