//! Random runs that save patches, with followers.

use std::collections::BTreeMap;

use weightplane_checkpoint::{Checkpoints, Entry, Restore, SaveOptions, Shard, State};
use weightplane_tensor::Dtype;

use crate::disk::Disk;
use crate::model::{Dice, dense_bytes};
use crate::support::*;

const SHAPE: [u64; 2] = [30, 24];
const LEN: usize = 720;

/// Three tensors. They may be equal, though the last has another shape.
type Values = [Vec<u8>; 3];

/// A rank's state, in which the first tensor is cut along `axis`.
fn state_of(values: &Values, (rank, world): (usize, usize), axis: usize) -> State {
    let mut ranges = SHAPE.map(|extent| 0..extent);
    ranges[axis] = SHAPE[axis] * rank as u64 / world as u64..SHAPE[axis] * (rank as u64 + 1) / world as u64;
    let cells =
        ranges[0].clone().flat_map(|row| ranges[1].clone().map(move |column| row * SHAPE[1] + column));
    let shape = ranges.clone().map(|range| range.end - range.start);
    let tensor = bytes(&shape, cells.map(|cell| values[0][cell as usize]).collect());
    let shards = vec![Shard { offsets: ranges.iter().map(|range| range.start).collect(), tensor }];
    let mut state = State::default();
    state.insert(&["sharded"], Entry::Tensor { dtype: Dtype::U8, shape: SHAPE[..].into(), shards });
    state.insert(&["whole"], bytes(&SHAPE, values[1].clone()));
    state.insert(&["flat"], bytes(&[LEN as u64], values[2].clone()));
    state
}

fn change(values: &mut Values, kept: &BTreeMap<u64, Values>, dice: &mut Dice) {
    for tensor in 0..3 {
        match dice.below(14) {
            0 | 1 => {}
            2 => values[tensor] = values[dice.below(3)].clone(),
            3 if !kept.is_empty() => {
                values[tensor] = kept.values().nth(dice.below(kept.len())).unwrap()[tensor].clone()
            }
            4 => values[tensor].fill_with(|| dice.below(256) as u8),
            _ => (0..dice.below(80)).for_each(|_| values[tensor][dice.below(LEN)] ^= 1 << dice.below(8)),
        }
    }
}

/// Returns how many tensors its followers patched.
fn play(seed: u64) -> usize {
    let (mut dice, disk, restore) = (Dice(seed), Disk::default(), Restore::default());
    let handles =
        |world| Vec::from_iter((0..world).map(|_| Checkpoints::new(disk.root(), keep(seed % 2 * 3))));
    let (mut stores, mut axis, mut values) = (handles(2), 0, [0, 0, 1].map(|value| vec![value; LEN]));
    let (reader, mut kept, mut step, mut patched) = (open(&disk), BTreeMap::new(), 0, 0);
    let mut followers = [1, 3, 11].map(|every| (every, reader.follow(None), state_of(&values, (0, 1), 0)));
    for act in 0..60 {
        match dice.below(if kept.is_empty() { 1 } else { 24 }) {
            1 => (stores, axis) = (handles(1 + dice.below(3)), dice.below(2)),
            2 => drop(stores[0].compact(None, &control()).unwrap()),
            3 => drop(stores[0].prune(keep(2), &control()).unwrap()),
            4 => {
                step = *kept.keys().nth(dice.below(kept.len())).unwrap();
                let resume = |rank: usize, ranks: &_| {
                    stores[rank].resume_with(Some(step), ranks, &control(), |_| Ok(()))
                };
                assert!(on_ranks(stores.len(), resume).iter().all(Result::is_ok));
                values.clone_from(&kept[&step]);
            }
            _ => {}
        }
        change(&mut values, &kept, &mut dice);
        step += 1;
        let options = SaveOptions { patches: dice.below(20) > 0, ..SaveOptions::default() };
        on_ranks(stores.len(), |rank, ranks| {
            let state = state_of(&values, (rank, stores.len()), axis);
            assert_eq!(stores[rank].save(step, &state, &options, ranks, &control()).unwrap().warning, None);
        });
        kept.insert(step, values.clone());
        let listed: Vec<_> = reader.list(&control()).unwrap().iter().map(|record| record.step).collect();
        kept.retain(|step, _| listed.contains(step));

        let any = listed[dice.below(listed.len())];
        let loaded = reader.version(Some(any), &control()).unwrap().load(&restore, &control()).unwrap();
        assert_eq!(dense_bytes(&loaded), kept[&any], "seed {seed}, step {any}");
        for (_, follower, target) in followers.iter_mut().filter(|(every, ..)| act % *every == 0) {
            let followed = follower.poll(target, &restore, None, &control()).unwrap().unwrap();
            assert_eq!((followed.step, dense_bytes(target)), (step, values.to_vec()), "seed {seed}");
            patched += followed.patched;
        }
    }
    assert!(reader.verify(&control()).unwrap().iter().all(|health| health.fault.is_none()));
    patched
}

#[test]
fn random_runs_with_patches_and_followers() {
    assert!((0..2).map(play).all(|patched| patched > 40));
}
