//! Random runs against a plain map.

use std::collections::BTreeMap;
use std::num::NonZeroU64;

use weightplane_checkpoint::{Batches, Checkpoints, Entry, Kind, Restore, Retention, Shard, State};
use weightplane_delta::{Modulo, Rows, Sharding};
use weightplane_storage::Location;
use weightplane_tensor::Dtype;

use crate::disk::Disk;
use crate::support::*;

const RULES: [Modulo; 3] = [Modulo::Python, Modulo::Recsdk, Modulo::Unsigned];
const EXTREMES: [i64; 5] = [i64::MIN, i64::MIN + 1, -1, i64::MAX - 1, i64::MAX];

pub(crate) struct Dice(pub(crate) u64);

impl Dice {
    pub(crate) fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 33) as usize % bound
    }

    fn key(&mut self) -> i64 {
        if self.below(12) == 0 { EXTREMES[self.below(5)] } else { self.below(600) as i64 - 300 }
    }

    fn pairs(&mut self, at_most: usize) -> Map {
        (0..self.below(at_most + 1)).map(|_| (self.key(), self.below(256) as u8)).collect()
    }

    fn sharding(&mut self, world: usize) -> Sharding {
        match self.below(5) {
            3 => Sharding::Replicated,
            4 => {
                let mut bounds: Vec<_> = (1..world).map(|_| self.key()).collect();
                bounds.sort_unstable();
                Sharding::Ranges(bounds)
            }
            rule => Sharding::Modulo(RULES[rule]),
        }
    }
}

fn owns(sharding: &Sharding, key: i64, rank: usize, world: usize) -> bool {
    let (key, count) = (i128::from(key), world as i128);
    rank == match sharding {
        Sharding::Replicated => rank,
        Sharding::Ranges(bounds) => bounds.iter().filter(|&&bound| i128::from(bound) <= key).count(),
        Sharding::Modulo(Modulo::Python) => ((key % count + count) % count) as usize,
        Sharding::Modulo(Modulo::Recsdk) => (key % count).unsigned_abs() as usize,
        Sharding::Modulo(Modulo::Unsigned) => ((key + (1 << 64)) % (1 << 64) % count) as usize,
    }
}

/// What one step should hold. The dense tensors are made from `dense`.
#[derive(Clone, Default)]
struct Expected {
    table: Map,
    dense: u8,
}

/// A rank's dense tensors, with the 6 x 4 matrix cut along `axis`. If `blank`, they are to be filled.
fn dense_state(dense: u8, (rank, world): (usize, usize), axis: usize, blank: bool) -> State {
    let fill = |value: u8| if blank { 0xee } else { value };
    let mut ranges = [0..6, 0..4];
    let extent = ranges[axis].end;
    ranges[axis] = extent * rank as u64 / world as u64..extent * (rank as u64 + 1) / world as u64;
    let cells = ranges[0].clone().flat_map(|row| ranges[1].clone().map(move |column| row * 4 + column));
    let tensor = bytes(
        &ranges.clone().map(|range| range.end - range.start),
        cells.map(|cell| fill(dense ^ cell as u8)).collect(),
    );
    let shards = vec![Shard { offsets: ranges.iter().map(|range| range.start).collect(), tensor }];
    let mut state = State::default();
    state.insert(&["sharded"], Entry::Tensor { dtype: Dtype::U8, shape: [6, 4][..].into(), shards });
    state.insert(&["tied", "a"], bytes(&[9], vec![fill(dense); 9]));
    state.insert(&["tied", "b"], bytes(&[3, 3], vec![fill(dense); 9]));
    state.insert(&["frozen"], bytes(&[300], vec![fill(1); 300]));
    state.insert(&["scalar"], bytes(&[], vec![fill(dense / 2)]));
    state.insert(&["empty"], bytes(&[0, 3], vec![]));
    state
}

pub(crate) fn dense_bytes(state: &State) -> Vec<Vec<u8>> {
    let shards = state.leaves.iter().flat_map(|leaf| match &leaf.entry {
        Entry::Tensor { shards, .. } => &shards[..],
        _ => &[],
    });
    shards.map(|shard| shard.tensor.bytes().unwrap().to_vec()).collect()
}

/// `pairs` in the odd rows of larger buffers, backwards.
fn in_slots(pairs: &[(i64, u8)]) -> Rows {
    let buffer: Vec<_> = pairs.iter().rev().flat_map(|&pair| [(7, 7), pair]).collect();
    let slots: Vec<_> = (0..pairs.len() as i64).rev().map(|row| 2 * row + 1).collect();
    Rows { keys: rows(pairs).keys, columns: rows(&buffer).columns, slots: Some(integers(&slots)) }
}

struct Run {
    dice: Dice,
    /// One for shared storage, and otherwise one for each host. Ranks take them in turn.
    roots: Vec<Location>,
    retention: Retention,
    handles: Vec<Checkpoints>,
    sharding: Sharding,
    kept: BTreeMap<u64, Expected>,
    /// The step that the next save follows.
    position: Option<u64>,
    /// The number of saves that folded their deltas into one, and into a base.
    folds: [usize; 2],
}

impl Run {
    fn new(seed: u64, roots: Vec<Location>, world: usize, retention: Retention) -> Self {
        let (dice, sharding) = (Dice(seed), Sharding::Replicated);
        let (handles, kept) = Default::default();
        let mut run = Self { dice, roots, retention, handles, sharding, kept, position: None, folds: [0; 2] };
        run.restart(world);
        run
    }

    fn restart(&mut self, world: usize) {
        let handle =
            |rank: usize| Checkpoints::new(self.roots[rank % self.roots.len()].clone(), self.retention);
        self.handles = (0..world).map(handle).collect();
        self.sharding = self.dice.sharding(world);
    }

    fn retain(&mut self, retention: Retention) {
        let Some(keep) = retention.keep else { return };
        let recent: Vec<_> = self.kept.keys().rev().take(keep.get() as usize).copied().collect();
        let is_round = |step: u64| retention.keep_every.is_some_and(|every| step % every == 0);
        self.kept.retain(|step, _| recent.contains(step) || is_round(*step));
    }

    /// Saves up to `at_most` random rows, as an update if there is a step to follow.
    fn save(&mut self, at_most: usize, whole: bool) {
        let before = self.position.map(|step| self.kept[&step].clone());
        let whole = whole || before.is_none();
        let mut next = before.filter(|_| !whole).unwrap_or_default();
        let touched = self.dice.pairs(at_most);
        let mut removed: Vec<_> = self.dice.pairs(at_most).into_keys().collect();
        removed.extend(next.table.keys().nth(self.dice.below(200)));
        removed.retain(|key| !touched.contains_key(key));
        next.table.retain(|key, _| !removed.contains(key));
        next.table.extend(&touched);
        next.dense = next.dense.wrapping_add(self.dice.below(2) as u8 * 37);
        let step = self.position.map_or(0, |step| step + 1 + self.dice.below(2) as u64);
        let (world, form, axis) = (self.handles.len(), self.dice.below(3), self.dice.below(2));

        on_ranks(world, |rank, ranks| {
            let is_own = |key: &i64| owns(&self.sharding, *key, rank, world);
            let mut own: Vec<_> = touched.clone().into_iter().filter(|pair| is_own(&pair.0)).collect();
            own.sort_by_key(|pair| pair.1);
            let given = if form == 0 { in_slots(&own) } else { rows(&own) };
            let entry = if !whole {
                let removed: Vec<_> = removed.iter().copied().filter(is_own).collect();
                Entry::TableUpdate { rows: given, removed: Some(integers(&removed)) }
            } else if form == 1 && self.sharding != Sharding::Replicated {
                let batches: Vec<_> = own.chunks(17).chain([&[][..]]).map(|part| Ok(rows(part))).collect();
                Entry::TableBatches(Batches::new(batches.into_iter()))
            } else {
                given.into()
            };
            let mut state = dense_state(next.dense, (rank, world), axis, false);
            state.insert(&["users"], entry);
            let saved =
                self.handles[rank].save(step, &state, &Default::default(), ranks, &control()).unwrap();
            assert_eq!((saved.record.parent, saved.warning), (self.position, None));
        });

        if !whole {
            let version = self.handles[0].version(None, &control()).unwrap();
            let manifest = self.roots[0].join("versions").join(&version.record.folder).join("manifest.json");
            let text = manifest.open().unwrap().read_all(u64::MAX).unwrap();
            let outline = text.split(|&byte| byte == b'\n').next().unwrap();
            let manifest: serde_json::Value = serde_json::from_slice(outline).unwrap();
            let layers = manifest["body"]["items"][6]["body"]["table"]["layers"].as_array().unwrap().len();
            assert!(layers <= 33 || self.roots.len() > 1);
            let is_long = |parent: &u64| self.kept.range(..*parent).count() > 30;
            self.folds[0] += usize::from(layers == 2 && self.position.as_ref().is_some_and(is_long));
            self.folds[1] += usize::from(layers == 1);
        }
        self.kept.retain(|kept, _| Some(*kept) <= self.position);
        self.kept.insert(step, next);
        self.position = Some(step);
        self.retain(self.retention);
    }

    fn any_step(&mut self) -> u64 {
        *self.kept.keys().nth(self.dice.below(self.kept.len())).unwrap()
    }

    fn resume(&mut self, step: u64) {
        if self.roots.len() == 1 {
            let world = 1 + self.dice.below(3);
            self.restart(world);
        }
        on_ranks(self.handles.len(), |rank, ranks| {
            let resumed = self.handles[rank].resume_with(Some(step), ranks, &control(), |_| Ok(()));
            assert_eq!(resumed.unwrap(), Some(step));
        });
        self.position = Some(step);
    }

    fn check(&mut self, step: u64) {
        // On their own disks, ranks can read only the shares that they wrote.
        let is_shared = self.roots.len() == 1;
        let world = if is_shared { 1 + self.dice.below(4) } else { self.handles.len() };
        let sharding = if is_shared { self.dice.sharding(world) } else { self.sharding.clone() };
        let expected = &self.kept[&step];
        for rank in 0..world {
            let store = &self.handles[rank % self.handles.len()];
            let steps: Vec<_> = store.list(&control()).unwrap().iter().map(|record| record.step).collect();
            assert_eq!(steps, self.kept.keys().copied().collect::<Vec<_>>());
            let version = store.version(Some(step), &control()).unwrap();
            let mut restore = Restore { rank_and_world: Some((rank, world)), ..Restore::default() };
            restore.sharding.insert("*".into(), sharding.clone());
            let mut own: Vec<_> = expected.table.clone().into_iter().collect();
            own.retain(|pair| owns(&sharding, pair.0, rank, world));

            let (mut reader, mut batched) = (version.table("users", &restore).unwrap(), Vec::new());
            while let Some((rows, _)) = reader.next_batch(1 + self.dice.below(60), &control()).unwrap() {
                batched.extend(pairs_of(&rows));
            }
            assert_eq!(batched, own);

            let axis = self.dice.below(2);
            let mut target = dense_state(0, (rank, world), axis, true);
            let mut wanted = dense_state(expected.dense, (rank, world), axis, false);
            if !is_shared {
                restore.only = ["tied", "frozen", "scalar", "empty", "users"].map(String::from).into();
                [&mut target, &mut wanted].into_iter().for_each(|state| drop(state.leaves.remove(0)));
            }
            target.insert(&["users"], rows(&vec![(0, 0); own.len()]));
            version.load_into(&mut target, &restore, &control()).unwrap();
            assert_eq!((table_of(&target), dense_bytes(&target)), (own, dense_bytes(&wanted)));
        }
    }

    fn act(&mut self) {
        let is_rolled_back = self.position != self.kept.keys().last().copied();
        match self.dice.below(12) {
            0 => self.save(200, true),
            1 => {
                let step = self.any_step();
                self.resume(step);
            }
            2 if self.roots.len() == 1 => {
                let step = self.any_step();
                assert_eq!(self.handles[0].compact(Some(step), &control()).unwrap().kind, Kind::Base);
            }
            3 if !is_rolled_back => {
                let keep_every = NonZeroU64::new(self.dice.below(4) as u64);
                let retention = Retention { keep_every, ..keep(1 + self.dice.below(4) as u64) };
                for store in &self.handles[..self.roots.len()] {
                    assert_eq!(store.prune(retention, &control()).unwrap().in_progress, 0);
                }
                self.retain(retention);
            }
            4 => self.save(0, false),
            _ => self.save(40, false),
        }
        let step = self.any_step();
        self.check(step);
    }

    fn play(mut self, acts: usize) {
        self.save(200, true);
        (0..acts).for_each(|_| self.act());
        self.kept.clone().into_keys().for_each(|step| self.check(step));
    }
}

fn disks(count: usize) -> Vec<Location> {
    (0..count).map(|_| Disk::default().root()).collect()
}

#[test]
fn random_runs_on_shared_storage() {
    (0..9).for_each(|seed| Run::new(seed, disks(1), 1 + seed as usize % 3, keep(seed % 2 * 3)).play(40));
}

#[test]
fn random_runs_on_a_disk_for_each_host() {
    for (seed, (hosts, world)) in (20..28).zip([(2, 2), (3, 3), (2, 3)].into_iter().cycle()) {
        let mut run = Run::new(seed, disks(hosts), world, keep(seed % 2 * 3));
        run.sharding =
            [Sharding::Modulo(RULES[seed as usize % 3]), run.sharding][seed as usize / 2 % 2].clone();
        run.play(25);
    }
}

#[test]
fn random_runs_in_real_folders() {
    for hosts in [1, 2] {
        let folder = tempfile::tempdir().unwrap();
        let roots = (0..hosts).map(|host| Location::local(folder.path().join(format!("host{host}"))));
        let mut run = Run::new(40, roots.collect(), 3, keep(3));
        run.sharding = Sharding::Modulo(Modulo::Python);
        run.play(20);
    }
}

#[test]
fn long_chains_fold_both_ways() {
    let by_rule = Sharding::Modulo(Modulo::Recsdk);
    let by_range = Sharding::Ranges(vec![0]);
    for (hosts, sharding) in [(1, by_range), (2, by_rule), (2, Sharding::Replicated)] {
        let mut run = Run::new(50, disks(hosts), 2, keep(0));
        run.sharding = sharding;
        while run.kept.values().last().is_none_or(|base| base.table.len() < 200) {
            run.save(600, true);
        }
        (0..35).for_each(|_| run.save(2, false));
        assert_eq!(run.folds, [1, 0]);
        while run.folds[1] == 0 {
            run.save(100, false);
        }
        run.kept.clone().into_keys().skip(30).for_each(|step| run.check(step));
    }
}
