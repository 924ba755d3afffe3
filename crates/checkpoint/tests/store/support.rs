//! Tables as plain maps, ranks as threads, and a small run to start from.

use std::collections::{BTreeMap, HashMap};
use std::num::NonZeroU64;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use weightplane_base::{Control, Result};
use weightplane_checkpoint::{Checkpoints, Entry, Ranks, Retention, Saved, State};
use weightplane_delta::Rows;
use weightplane_plan::Coordinator;
use weightplane_storage::StorageError;
use weightplane_tensor::{Dtype, Tensor};

use crate::disk::Disk;

/// By key, the number that its rows are made from.
pub(crate) type Map = BTreeMap<i64, u8>;

const COLUMNS: [(&str, Dtype, &[u64]); 3] =
    [("count", Dtype::I32, &[]), ("nothing", Dtype::F32, &[0]), ("wide", Dtype::F16, &[5, 7])];

pub(crate) fn control() -> Control {
    Control::default()
}

pub(crate) fn keep(count: u64) -> Retention {
    Retention { keep: NonZeroU64::new(count), keep_every: None }
}

pub(crate) fn integers(values: &[i64]) -> Tensor {
    let bytes: Vec<_> = values.iter().flat_map(|value| value.to_le_bytes()).collect();
    Tensor::new(Dtype::I64, &[values.len() as u64], bytes).unwrap()
}

pub(crate) fn bytes(shape: &[u64], bytes: Vec<u8>) -> Tensor {
    Tensor::new(Dtype::U8, shape, bytes).unwrap()
}

fn row(key: i64, value: u8, width: u64) -> impl Iterator<Item = u8> {
    (0..width as u8).map(move |at| value.wrapping_add(at) ^ (at % 2 * key as u8))
}

pub(crate) fn rows(pairs: &[(i64, u8)]) -> Rows {
    let column = |&(name, dtype, row_shape): &(&str, Dtype, &[u64])| {
        let width = dtype.byte_len(row_shape).unwrap();
        let bytes: Vec<_> = pairs.iter().flat_map(|&(key, value)| row(key, value, width)).collect();
        (name.into(), Tensor::new(dtype, &[&[pairs.len() as u64], row_shape].concat(), bytes).unwrap())
    };
    let keys: Vec<_> = pairs.iter().map(|pair| pair.0).collect();
    Rows { keys: integers(&keys), columns: COLUMNS.iter().map(column).collect(), slots: None }
}

pub(crate) fn keys_of(tensor: &Tensor) -> Vec<i64> {
    tensor.bytes().unwrap().as_chunks().0.iter().copied().map(i64::from_le_bytes).collect()
}

/// The reverse of [`rows`], which checks every byte.
pub(crate) fn pairs_of(found: &Rows) -> Vec<(i64, u8)> {
    let values = found.columns["count"].bytes().unwrap().iter().step_by(4).copied();
    let pairs: Vec<_> = keys_of(&found.keys).into_iter().zip(values).collect();
    for (name, expected) in rows(&pairs).columns {
        let column = &found.columns[&name];
        assert_eq!((column.shape(), column.bytes().unwrap()), (expected.shape(), expected.bytes().unwrap()));
    }
    pairs
}

pub(crate) fn table_of(state: &State) -> Vec<(i64, u8)> {
    let Some(Entry::Table { rows, .. }) = state.get("users") else { panic!("there is no table") };
    pairs_of(rows)
}

pub(crate) fn update(pairs: &[(i64, u8)], removed: &[i64]) -> Entry {
    Entry::TableUpdate { rows: rows(pairs), removed: Some(integers(removed)) }
}

/// Step 0 has keys 0 to 9. Each later step `n` removes key `n`, and sets keys 0 and `-n`.
pub(crate) fn state_at(step: u8) -> State {
    let mut state = State::default();
    state.insert(&["frozen"], bytes(&[100], vec![200; 100]));
    state.insert(&["weight"], bytes(&[50], vec![step; 50]));
    state.insert(
        &["users"],
        match step {
            0 => rows(&(0..10).map(|key| (key, 0)).collect::<Vec<_>>()).into(),
            _ => update(&[(0, step), (-i64::from(step), step)], &[step.into()]),
        },
    );
    state
}

/// Reads `step` of the run of [`state_at`], and fails the test if that gives anything else.
pub(crate) fn check_step(store: &Checkpoints, step: u8) -> Result<()> {
    let state = store.version(Some(step.into()), &control())?.load(&Default::default(), &control())?;
    let added = (1..=step).rev().map(|step| (-i64::from(step), step));
    let expected = added.chain([(0, step)]).chain((i64::from(step) + 1..10).map(|key| (key, 0)));
    assert_eq!(table_of(&state), expected.collect::<Vec<_>>());
    let dense = |name| state.get(name).unwrap().as_tensor().unwrap().bytes().unwrap();
    assert_eq!((dense("frozen"), dense("weight")), (&[200; 100][..], &[step; 50][..]));
    Ok(())
}

pub(crate) fn save(store: &Checkpoints, step: u8, state: &State) -> Result<Saved> {
    store.save(step.into(), state, &Default::default(), &Default::default(), &control())
}

pub(crate) fn open(disk: &Disk) -> Checkpoints {
    Checkpoints::new(disk.root(), Retention::default())
}

/// A disk with the first `steps` of [`state_at`].
pub(crate) fn run_of(steps: u8) -> Disk {
    let disk = Disk::default();
    (0..steps).for_each(|step| drop(save(&open(&disk), step, &state_at(step)).unwrap()));
    disk
}

/// The kept steps, each of which has been read back.
pub(crate) fn whole_steps(disk: &Disk) -> Vec<u8> {
    let store = open(disk);
    let steps: Vec<_> = store.list(&control()).unwrap().iter().map(|record| record.step as u8).collect();
    steps.iter().for_each(|&step| check_step(&store, step).unwrap());
    steps
}

struct Board {
    rank: usize,
    world: usize,
    posts: Arc<Mutex<HashMap<String, Vec<u8>>>>,
    /// How many more messages this rank sends before it is never heard from again.
    life: AtomicUsize,
}

impl Board {
    fn check_alive(&self) -> Result<()> {
        match self.life.load(Relaxed) {
            0 => Err(StorageError::NotFound { path: "the board".into() }.into()),
            _ => Ok(()),
        }
    }
}

impl Coordinator for Board {
    fn rank(&self) -> usize {
        self.rank
    }

    fn world(&self) -> usize {
        self.world
    }

    fn post(&self, key: &str, value: &[u8]) -> Result<()> {
        self.check_alive()?;
        self.posts.lock().unwrap().insert(key.into(), value.into());
        self.life.fetch_sub(usize::from(!key.starts_with("alive")), Relaxed);
        Ok(())
    }

    fn fetch(&self, key: &str) -> Result<Option<Vec<u8>>> {
        self.check_alive().map(|()| self.posts.lock().unwrap().get(key).cloned())
    }

    fn remove(&self, key: &str) -> Result<()> {
        self.check_alive().map(|()| drop(self.posts.lock().unwrap().remove(key)))
    }
}

/// Runs one call on `world` ranks.
pub(crate) fn on_ranks<T: Send>(world: usize, work: impl Fn(usize, &Ranks) -> T + Sync) -> Vec<T> {
    on_mortal_ranks(&vec![usize::MAX; world], Duration::from_secs(60), work)
}

/// As [`on_ranks`], where each rank dies after its number of messages in `lives`.
pub(crate) fn on_mortal_ranks<T: Send>(
    lives: &[usize],
    timeout: Duration,
    work: impl Fn(usize, &Ranks) -> T + Sync,
) -> Vec<T> {
    let (posts, work) = (Arc::default(), &work);
    std::thread::scope(|scope| {
        let start = |(rank, &life): (usize, &usize)| {
            let board = Board { rank, world: lives.len(), posts: Arc::clone(&posts), life: life.into() };
            scope.spawn(move || work(rank, &Ranks { coordinator: Some(Arc::new(board)), timeout }))
        };
        let threads: Vec<_> = lives.iter().enumerate().map(start).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}
