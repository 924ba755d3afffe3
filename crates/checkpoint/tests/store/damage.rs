//! Files that are damaged, or that another program wrote.

use serde_json::{Value, json};
use weightplane_checkpoint::Restore;
use weightplane_formats::json::Seal;
use weightplane_tensor::checksum;

use crate::disk::Disk;
use crate::support::*;

const SEAL: Seal = Seal { format: "weightplane_store", version: 1, body: "body", what: "file" };

#[test]
fn damage_to_any_file_is_named() {
    let start = run_of(3);
    let head = start.paths().into_iter().rfind(|path| path.contains("commits")).unwrap();
    for path in start.paths() {
        let good = start.read(&path);
        let flipped = |at: usize| {
            let mut bytes = good.clone();
            bytes[at] ^= 1;
            Some(bytes)
        };
        let mut cases = vec![flipped(0), flipped(good.len() / 2), flipped(good.len() - 1)];
        cases.extend([Some(good[..good.len() / 2].to_vec()), Some(Vec::new())]);
        // Without the last commit, a store is exactly what it was before that.
        cases.extend((path != head).then_some(None));
        for bytes in cases {
            let disk = start.copy();
            disk.replace(&path, bytes.as_deref());
            let store = open(&disk);
            let errors: Vec<_> = (0..3).map(|step| check_step(&store, step).err()).collect();
            assert!(errors.iter().any(Option::is_some), "{path}");
            errors.iter().flatten().for_each(|error| assert!(error.to_string().contains(&path), "{error}"));
            assert!(store.version(None, &control()).map_or(true, |latest| latest.record.step == 2));

            let report = store.verify(&control()).unwrap();
            let mut faults = report.iter().filter_map(|health| health.fault.as_ref());
            assert!(faults.all(|fault| fault.contains(&path)), "{report:?}");
            let whole: Vec<_> = report.iter().map(|health| health.fault.is_none()).collect();
            let loads = errors.iter().map(Option::is_none).collect();
            assert_eq!(whole, if path == head { vec![true, true, false] } else { loads }, "{path}");
        }
    }
}

/// The pointer of every value in `value`.
fn pointers(value: &Value, at: String) -> Vec<String> {
    let children: Vec<(String, &Value)> = match value {
        Value::Array(items) => items.iter().enumerate().map(|(at, item)| (at.to_string(), item)).collect(),
        Value::Object(fields) => fields.iter().map(|(key, item)| (key.replace('/', "~1"), item)).collect(),
        _ => Vec::new(),
    };
    let below = children.into_iter().flat_map(|(key, child)| pointers(child, format!("{at}/{key}")));
    below.chain([at.clone()]).collect()
}

fn variants(body: &Value) -> Vec<Value> {
    let mut variants = Vec::new();
    for pointer in pointers(body, String::new()) {
        let others = match body.pointer(&pointer).unwrap() {
            Value::Number(_) => vec![json!(0), json!(3), json!(1u64 << 62), json!(u64::MAX)],
            Value::String(_) => vec![json!("../outside")],
            Value::Array(items) => vec![json!([]), json!([&items[..], items].concat()), json!([u64::MAX, 0])],
            _ => Vec::new(),
        };
        for other in others {
            variants.push(body.clone());
            *variants.last_mut().unwrap().pointer_mut(&pointer).unwrap() = other;
        }
    }
    variants
}

/// Whether all that can be done with a store succeeds.
fn use_in_every_way(disk: &Disk) -> bool {
    let (store, control) = (open(disk), control());
    let on_two = Restore { rank_and_world: Some((1, 2)), ..Restore::default() };
    let version = || store.version(None, &control);
    let results = [
        version().and_then(|version| version.load(&on_two, &control)).is_ok(),
        version().and_then(|version| version.load_into(&mut state_at(0), &on_two, &control)).is_ok(),
        version().and_then(|version| version.as_model(None, &control)).is_ok(),
        store.verify(&control).is_ok(),
        open(&disk.copy()).compact(None, &control).is_ok(),
        save(&store, 9, &state_at(2)).is_ok(),
        store.prune(keep(1), &control).is_ok(),
    ];
    !results.contains(&false)
}

#[test]
fn crafted_files_with_good_checksums_never_panic() {
    let start = run_of(2);
    assert!(use_in_every_way(&start.copy()));
    let head = "store/commits/0000000002.json";
    let commit: Value = SEAL.open(&start.read(head), head).unwrap();
    let path = format!("store/versions/{}/manifest.json", commit["version"]["folder"].as_str().unwrap());
    let manifest: Value = SEAL.open(&start.read(&path), &path).unwrap();
    let is_refused = |mut commit: Value, manifest: Option<&Value>| {
        let disk = start.copy();
        if let Some(text) = manifest.map(|manifest| SEAL.close(manifest)) {
            commit["version"]["manifest"] = checksum::digest(&text).into();
            disk.replace(&path, Some(&text));
        }
        disk.replace(head, Some(&SEAL.close(&commit)));
        !use_in_every_way(&disk)
    };
    assert!(variants(&manifest).iter().filter(|it| is_refused(commit.clone(), Some(it))).count() > 100);
    assert!(variants(&commit).into_iter().filter(|it| is_refused(it.clone(), None)).count() > 10);
}
