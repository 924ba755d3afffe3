//! Checkpoints and following.

use std::collections::BTreeMap;

use weightplane::checkpoint::{self, Entry, Restore, Rows, SaveOptions, State};
use weightplane::{Control, Device, Dtype, Tensor, to_device};

use crate::patches::trained;
use crate::support::{LIES, Lie, matrix, noise, queue_copy, same_on_both, values};

fn integers(numbers: impl IntoIterator<Item = i64>, device: Device) -> Tensor {
    let bytes: Vec<_> = numbers.into_iter().flat_map(i64::to_le_bytes).collect();
    to_device(&Tensor::new(Dtype::I64, &[bytes.len() as u64 / 8], bytes).unwrap(), device).unwrap()
}

fn rows(keys: Tensor, (count, lie): (u64, Lie), seed: u64, slots: Option<Tensor>) -> Rows {
    let column = matrix(Dtype::F16, [count, 9], lie, &noise(seed, count as usize * 18), keys.device());
    Rows { keys, columns: BTreeMap::from([("embedding".into(), column)]), slots }
}

fn state_with(step: u64, table: Entry, device: Device) -> State {
    let mut state = State::default();
    for (name, lie) in [("a", Lie::Packed), ("b", Lie::Transposed)] {
        let columns = 700 + lie as u64;
        state.insert(
            &[name],
            matrix(Dtype::BF16, [200, columns], lie, &trained(400 * columns as usize, 300, step), device),
        );
    }
    state.insert(&["users"], table);
    state
}

/// A base, updates of rows from all over a larger buffer, and at step 4 keys that come and go.
fn state_at(step: u64, device: Device) -> State {
    let table = match step {
        0 => rows(integers(0..500, device), (500, Lie::Pitched), 0, None).into(),
        _ => {
            let keys = (0..40).map(|at| at * if step == 4 { 13 } else { 11 } + step as i64);
            let slots = integers((0..40).map(|at| at * 37 % 100), device);
            let removed = (step == 4).then(|| integers([1, 2, 3], device));
            Entry::TableUpdate {
                rows: rows(integers(keys, device), (100, LIES[step as usize % 4]), step, Some(slots)),
                removed,
            }
        }
    };
    state_with(step, table, device)
}

fn replica(device: Device) -> State {
    state_with(
        9,
        Entry::Table { rows: rows(integers(0..600, device), (600, Lie::Packed), 9, None), len: None },
        device,
    )
}

fn contents(state: &State) -> Vec<Vec<u8>> {
    let of_entry = |entry: &Entry| match entry {
        Entry::Table { rows, .. } => [values(&rows.keys), values(&rows.columns["embedding"])].concat(),
        _ => entry.as_tensor().map(values).unwrap_or_default(),
    };
    state.leaves.iter().map(|leaf| of_entry(&leaf.entry)).collect()
}

#[test]
fn a_replica_follows_saves_in_the_background() {
    same_on_both(|device| {
        let (folder, control) = (tempfile::tempdir().unwrap(), Control::default());
        let store = checkpoint::open(folder.path(), &Default::default()).unwrap();
        let (options, restore) = (
            SaveOptions { patches: true, ..Default::default() },
            Restore { pad: true, ..Default::default() },
        );
        let (follower, mut following, mut seen) = (store.follow(None), replica(device), Vec::new());
        for step in 0..5 {
            let (state, later) = (state_at(step, device), state_at(step + 7, device));
            store.save_async(step, &state, &options, &Default::default(), &control).unwrap();
            // Training goes on.
            let [own, next] =
                [&state, &later].map(|state| state.get("a").unwrap().as_tensor().unwrap().buffer());
            queue_copy(next, own);
            store.wait(&control).unwrap();
            // Step 3 is reached through two patches.
            if step != 2 {
                let followed = follower.poll(&mut following, &restore, None, &control).unwrap().unwrap();
                assert!(followed.patched >= if step == 0 { 0 } else { 2 });
                assert!(contents(&following)[..2] == contents(&state_at(step, Device::Cpu))[..2]);
                seen.push(contents(&following));
            }
        }
        let mut restored = replica(device);
        store.version(None, &control).unwrap().load_into(&mut restored, &restore, &control).unwrap();
        assert!(Some(&contents(&restored)) == seen.last());
        seen
    });
}
