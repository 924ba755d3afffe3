//! States that RecSDK has no form for. The format itself is tested from Python, against NumPy.

#![allow(clippy::unwrap_used, reason = "helpers of tests fail as tests do")]

use tempfile::TempDir;
use weightplane_base::Result;
use weightplane_checkpoint::{Checkpoints, Entry, Kind, State};
use weightplane_delta::Rows;
use weightplane_recsdk::{ExportOptions, Exported, export};
use weightplane_storage::Location;
use weightplane_tensor::{Dtype, Tensor};

fn integers(keys: &[i64]) -> Tensor {
    let bytes: Vec<_> = keys.iter().flat_map(|key| key.to_le_bytes()).collect();
    Tensor::new(Dtype::I64, &[keys.len() as u64], bytes).unwrap()
}

fn rows(keys: &[i64]) -> Rows {
    let embedding = Tensor::new(Dtype::F32, &[keys.len() as u64, 2], vec![1; 8 * keys.len()]).unwrap();
    Rows { keys: integers(keys), columns: [("embedding".into(), embedding)].into(), slots: None }
}

fn update(keys: &[i64], removed: &[i64]) -> Entry {
    Entry::TableUpdate { rows: rows(keys), removed: Some(integers(removed)) }
}

/// A folder whose `store` has each of `steps`, from 0.
fn store_of<const N: usize>(steps: [Vec<(&str, Entry)>; N]) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let store = Checkpoints::new(Location::local(folder.path().join("store")), Default::default());
    for (step, entries) in (0..).zip(steps) {
        let mut state = State::default();
        entries.into_iter().for_each(|(name, entry)| state.insert(&[name], entry));
        store.save(step, &state, &Default::default(), &Default::default(), &Default::default()).unwrap();
    }
    folder
}

fn run(folder: &TempDir, options: ExportOptions) -> Result<Exported> {
    let [store, output] = ["store", "out"].map(|name| Location::local(folder.path().join(name)));
    export(&store, &output, &ExportOptions { force: true, ..options })
}

fn kinds(exported: Result<Exported>) -> Vec<(u64, Kind, u64)> {
    exported.unwrap().steps.iter().map(|step| (step.step, step.kind, step.rows)).collect()
}

#[test]
fn a_step_that_removes_keys_becomes_a_base() {
    let entries =
        [rows(&[1, 2, 3, 4, 5, 6]).into(), update(&[7], &[]), update(&[1], &[2]), update(&[3], &[])];
    let folder = store_of(entries.map(|entry| vec![("users", entry)]));
    let all = kinds(run(&folder, ExportOptions { since: Some(0), ..Default::default() }));
    assert_eq!(all, [(0, Kind::Base, 6), (1, Kind::Delta, 1), (2, Kind::Base, 6), (3, Kind::Delta, 1)]);
    assert_eq!(kinds(run(&folder, Default::default())), all[2..]);
    let keys = std::fs::read(folder.path().join("out/sparse-model.ckpt-2/users/key/slice.data")).unwrap();
    assert_eq!(keys, integers(&[1, 3, 4, 5, 6, 7]).bytes().unwrap());
}

#[test]
fn a_step_that_drops_a_table_becomes_a_base() {
    let both = vec![("users", rows(&[1, 2]).into()), ("items", rows(&[1]).into())];
    let folder = store_of([both, vec![("users", update(&[1], &[]))]]);
    assert_eq!(kinds(run(&folder, Default::default())), [(1, Kind::Base, 2)]);
}

#[test]
fn what_recsdk_cannot_hold_is_refused_or_reported() {
    let mut counted = rows(&[1]);
    counted.columns.insert("count".into(), integers(&[9]));
    let entries = [("users", counted.into()), ("../up", rows(&[1]).into()), ("dense", integers(&[1]).into())];
    let folder = store_of([entries.into()]);
    let message = run(&folder, Default::default()).unwrap_err().to_string();
    assert!(message.contains("column (count: I64 []) of \"users\""), "{message}");
    assert!(!folder.path().join("out").exists());
    let exported = run(&folder, ExportOptions { skip_unsupported: true, ..Default::default() }).unwrap();
    assert_eq!(exported.left_out.len(), 3);
    for (left_out, name) in exported.left_out.iter().zip(["count", "dense", "../up"]) {
        assert!(left_out.contains(name), "{left_out}");
    }
}
