//! Saves and restores on ranks that are threads. Every tensor is cut among all of them, as FSDP cuts it, which
//! gives the most blocks. Only the rows are narrower than a real model's.

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use serde::Serialize;
use weightplane::checkpoint::{Entry, Ranks, Restore, Rows, Shard, State};
use weightplane::{Checkpoints, Control, Dtype, Result, Shape, Tensor};
use weightplane_storage::Location;

use super::meter::{Board, Disk, Meter, RANKS_PER_HOST, cpu_seconds, on_threads};

/// Of each tensor, and of the table, for each rank that saves.
const ROWS: usize = 3;
/// One tensor in this many changes from step 1 to step 2.
const CHANGING: usize = 10;

/// What one call cost one rank.
#[derive(Clone, Copy, Default, Serialize)]
pub(crate) struct Cost {
    pub(crate) board_bytes: u64,
    pub(crate) largest_value: u64,
    pub(crate) manifest_bytes: u64,
    pub(crate) files: u64,
    pub(crate) cpu_seconds: f64,
    /// From the last rank's data being synced to the commit being on every disk.
    pub(crate) commit_seconds: f64,
}

#[derive(Serialize)]
pub(crate) struct Call {
    pub(crate) name: &'static str,
    pub(crate) seconds: f64,
    /// By rank.
    pub(crate) costs: Vec<Cost>,
}

/// Saves in `folder` on `world` ranks, a multiple of 8, restores, and checks every byte.
pub(crate) fn run(folder: &Path, world: usize, tensors: usize) -> Result<Vec<Call>> {
    let model = Model { rows: ROWS * world, tensors };
    let shared = |_| folder.join("shared");
    let own = |rank: usize| folder.join(format!("host{}", rank / RANKS_PER_HOST));
    let save = |step| {
        move |store: &Checkpoints, place, ranks: &Ranks, control: &Control| {
            let saved = store.save(step, &model.state(step, place)?, &Default::default(), ranks, control)?;
            let phases = saved.phases.iter().filter(|phase| ["compact", "commit"].contains(&phase.0));
            Ok(phases.map(|phase| phase.1).sum())
        }
    };
    let restore = |store: &Checkpoints, place, ranks: &Ranks, control: &Control| {
        let (mut state, expected) = (model.state(0, place)?, model.state(2, place)?);
        let restore = Restore { rank_and_world: Some(place), ..Restore::default() };
        assert_eq!(store.resume(None, &mut state, &restore, ranks, control)?, Some(2));
        for (found, expected) in state.leaves.iter().zip(&expected.leaves) {
            assert_eq!(bytes_of(&found.entry)?, bytes_of(&expected.entry)?, "{:?} of {place:?}", found.path);
        }
        Ok(0.0)
    };
    Ok(vec![
        call("save", world, shared, save(1))?,
        call("save a delta", world, shared, save(2))?,
        call("restore", world, shared, restore)?,
        call("restore on 3/4 of the ranks", world / 4 * 3, shared, restore)?,
        call("save to each host's disk", world, own, save(1))?,
    ])
}

/// `work` is given a rank and the world, and returns the seconds of its commit.
fn call(
    name: &'static str,
    world: usize,
    folder: impl Fn(usize) -> PathBuf + Sync,
    work: impl Fn(&Checkpoints, (usize, usize), &Ranks, &Control) -> Result<f64> + Sync,
) -> Result<Call> {
    let (posts, started) = (Arc::new(Mutex::new(HashMap::new())), Instant::now());
    let costs = on_threads(0..world, |rank| {
        let meter = Arc::new(Meter::default());
        let board = Board { rank, world, posts: posts.clone(), meter: meter.clone() };
        let store =
            Checkpoints::new(Location::new(Arc::new(Disk(meter.clone())), folder(rank)), Default::default());
        let ranks = Ranks { coordinator: Some(Arc::new(board)), ..Ranks::default() };
        let control = Control { threads: NonZeroUsize::new(1), ..Control::default() };
        let commit_seconds = work(&store, (rank, world), &ranks, &control)?;
        let [board_bytes, largest_value, manifest_bytes, files] =
            [&meter.board, &meter.largest_value, &meter.manifest, &meter.files].map(|it| it.load(Relaxed));
        Ok(Cost {
            board_bytes,
            largest_value,
            manifest_bytes,
            files,
            cpu_seconds: cpu_seconds(),
            commit_seconds,
        })
    })?;
    Ok(Call { name, seconds: started.elapsed().as_secs_f64(), costs })
}

#[derive(Clone, Copy)]
struct Model {
    rows: usize,
    tensors: usize,
}

impl Model {
    /// A rank's share at `step`: 0 to be filled, 1 as a base, or 2 as the update after it.
    fn state(self, step: u64, (rank, world): (usize, usize)) -> Result<State> {
        let (mut state, own) = (State::default(), self.rows / world);
        for tensor in 0..self.tensors {
            let version = if tensor % CHANGING == 0 { step } else { step.min(1) } as usize;
            let values =
                (rank * own..).take(own).map(|row| (version * self.tensors + tensor) * self.rows + row);
            let shard =
                Shard { offsets: Shape::from_slice(&[(rank * own) as u64, 0]), tensor: column(values)? };
            let name = format!("layers.{}.mlp.experts.projection{}.weight", tensor / 12, tensor % 12);
            let shape = Shape::from_slice(&[self.rows as u64, 1]);
            state.insert(&["model", &name], Entry::Tensor { dtype: Dtype::I64, shape, shards: vec![shard] });
        }
        let keys = (rank..self.rows).step_by(world);
        let columns = [("embedding".into(), column(keys.clone().map(|key| key * step as usize))?)].into();
        let keys = Tensor::new(Dtype::I64, &[own as u64], column(keys)?.bytes()?.to_vec())?;
        let rows = Rows { keys, columns, slots: None };
        state.insert(
            &["users"],
            if step == 2 { Entry::TableUpdate { rows, removed: None } } else { rows.into() },
        );
        Ok(state)
    }
}

fn column(values: impl Iterator<Item = usize>) -> Result<Tensor> {
    let bytes: Vec<_> = values.flat_map(|value| (value as u64).to_le_bytes()).collect();
    Tensor::new(Dtype::I64, &[bytes.len() as u64 / 8, 1], bytes)
}

fn bytes_of(entry: &Entry) -> Result<Vec<&[u8]>> {
    match entry {
        Entry::Tensor { shards, .. } => shards.iter().map(|shard| shard.tensor.bytes()).collect(),
        Entry::Table { rows, .. } | Entry::TableUpdate { rows, .. } => {
            rows.columns.values().chain([&rows.keys]).map(Tensor::bytes).collect()
        }
        _ => Ok(Vec::new()),
    }
}
