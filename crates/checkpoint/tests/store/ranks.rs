//! Ranks that fail, die or disagree.

use std::time::{Duration, Instant};

use weightplane_base::Result;
use weightplane_checkpoint::{Entry, Ranks, Saved, Shard, State};
use weightplane_tensor::Dtype;

use crate::disk::{Disk, Event};
use crate::support::*;

fn save_on(disk: &Disk, step: u64, state: &State, ranks: &Ranks) -> Result<Saved> {
    open(disk).save(step, state, &Default::default(), ranks, &control())
}

#[test]
fn a_failure_on_one_host_is_an_error_on_all() {
    let hosts = [Disk::default(), Disk::default()];
    on_ranks(2, |rank, ranks| save_on(&hosts[rank], 0, &state_at(0), ranks).unwrap());
    for failing in 0..2 {
        for call in 0.. {
            let hosts = hosts.each_ref().map(Disk::copy);
            hosts[failing].schedule(call, Event::Fail { after: call % 2 == 0, for_good: false });
            let results = on_ranks(2, |rank, ranks| save_on(&hosts[rank], 1, &state_at(1), ranks));
            if !hosts[failing].recover() {
                break;
            }
            assert_eq!(results[0].is_ok(), results[1].is_ok());
            if let Err(error) = &results[1 - failing] {
                assert!(error.to_string().starts_with(&format!("rank {failing} failed")), "{error}");
            }
            let steps = on_ranks(2, |rank, ranks| {
                open(&hosts[rank]).resume_with(None, ranks, &control(), |_| Ok(())).unwrap()
            });
            assert!(steps == [Some(1); 2] || (steps == [Some(0); 2] && results[0].is_err()));
            assert_eq!(whole_steps(&hosts[0]), whole_steps(&hosts[1]));
        }
    }
}

#[test]
fn a_rank_that_dies_gives_the_others_an_error_in_time() {
    let start = run_of(1);
    // A save has more rounds than this.
    for (dying, life) in (0..9).map(|life| (life % 3, life)) {
        let (disk, mut lives, began) = (start.copy(), [usize::MAX; 3], Instant::now());
        lives[dying] = life;
        let timeout = Duration::from_millis(300);
        let results = on_mortal_ranks(&lives, timeout, |_, ranks| save_on(&disk, 1, &state_at(1), ranks));
        for (_, result) in results.into_iter().enumerate().filter(|(rank, _)| *rank != dying) {
            let message = result.unwrap_err().to_string();
            // A rank that is only cut off removes the folder, which the others may notice first.
            assert!(message.contains("has been silent") || message.contains("versions/step1"), "{message}");
        }
        assert!(began.elapsed() < Duration::from_secs(20));
        assert!(whole_steps(&disk).starts_with(&[0]));
    }
}

#[test]
fn ranks_that_disagree_leave_the_store_unchanged() {
    let disk = run_of(1);
    let before = disk.paths();
    let refused = |expected: &str, change: fn(usize, &mut State)| {
        for error in on_ranks(2, |rank, ranks| {
            let mut state = State::default();
            change(rank, &mut state);
            save_on(&disk, 1, &state, ranks).unwrap_err().to_string()
        }) {
            assert!(error.contains(expected), "{error}");
        }
        assert_eq!(disk.paths(), before);
    };
    refused("PerRank", |rank, state| state.insert(&["rng"], bytes(&[1], vec![rank as u8])));
    refused("duplicate key 5", |rank, state| state.insert(&["users"], update(&[(5, rank as u8)], &[])));
    refused("duplicate key 6", |rank, state| state.insert(&["users"], rows(&vec![(6, 0); 2 * rank])));
    refused("no base", |_, state| state.insert(&["items"], update(&[], &[])));
}

#[test]
fn one_host_cannot_compact_what_several_hold() {
    let hosts = [Disk::default(), Disk::default()];
    for step in 0..2 {
        on_ranks(2, |rank, ranks| save_on(&hosts[rank], step.into(), &state_at(step), ranks).unwrap());
    }
    let message = open(&hosts[0]).compact(None, &control()).unwrap_err().to_string();
    assert!(message.contains("share of rank 1"), "{message}");
    on_ranks(2, |rank, ranks| save_on(&hosts[rank], 2, &state_at(2), ranks).unwrap());
    assert_eq!(hosts.each_ref().map(whole_steps), [[0, 1, 2]; 2]);
}

#[test]
fn a_message_may_be_longer_than_one_value_of_the_board() {
    let (hosts, text) = ([Disk::default(), Disk::default()], "x".repeat(5 << 20));
    on_ranks(2, |rank, ranks| {
        let mut state = State::default();
        state.insert(&["text"], Entry::value(&text).unwrap());
        save_on(&hosts[rank], 0, &state, ranks).unwrap()
    });
    let state =
        open(&hosts[1]).version(None, &control()).unwrap().load(&Default::default(), &control()).unwrap();
    assert!(matches!(state.get("text"), Some(Entry::Value(value)) if value.get().len() == text.len() + 2));
}

/// The share of `rank` of a tensor in four blocks.
fn quarter(rank: usize, value: u8) -> State {
    let shard = Shard { offsets: [rank as u64].as_slice().into(), tensor: bytes(&[1], vec![value]) };
    let mut state = State::default();
    state.insert(
        &["cut"],
        Entry::Tensor { dtype: Dtype::U8, shape: [4].as_slice().into(), shards: vec![shard] },
    );
    state
}

#[test]
fn damage_to_any_byte_of_a_manifest_in_parts_is_an_error_for_the_ranks_that_need_it() {
    let disk = Disk::default();
    on_ranks(4, |rank, ranks| save_on(&disk, 0, &quarter(rank, 10 + rank as u8), ranks).unwrap());
    let path = disk.paths().into_iter().find(|path| path.ends_with("manifest.json")).unwrap();
    let text = disk.read(&path);
    let restores = |rank: usize| {
        let mut state = quarter(rank, 0);
        let version = open(&disk).version(None, &control());
        let restored = version.and_then(|it| it.load_into(&mut state, &Default::default(), &control()));
        let Some(Entry::Tensor { shards, .. }) = state.get("cut") else { panic!("it is a tensor") };
        assert!(restored.is_err() || shards[0].tensor.bytes().unwrap() == [10 + rank as u8]);
        restored.is_ok()
    };
    assert_eq!([0, 1, 2, 3].map(restores), [true; 4]);
    let outline = text.iter().position(|&byte| byte == b'\n').unwrap();
    for at in outline - 1..text.len() {
        let mut damaged = text.clone();
        damaged[at] ^= 1;
        disk.replace(&path, Some(&damaged));
        let line = text[..at].iter().filter(|&&byte| byte == b'\n').count();
        assert_eq!([0, 1, 2, 3].map(restores), [1, 2, 3, 4].map(|own| line != 0 && line != own));
        assert!(open(&disk).verify(&control()).unwrap()[0].fault.is_some());
    }
    for length in [text.len() - 1, text.len() + 1] {
        disk.replace(&path, Some(&[&text[..], b" "].concat()[..length]));
        assert!(!restores(0));
    }
}
