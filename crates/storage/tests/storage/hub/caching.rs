use std::{fs, thread};

use weightplane_base::ErrorKind;
use weightplane_storage::{EntryKind, Output};

use super::*;
use crate::support::{assert_fails, entries, names, read, read_range};

#[test]
fn listing_follows_pages_and_resolves_the_revision_once() {
    let fake = FakeHub::start();
    let root = fake.at("hf://org/name@refs/pr/1");
    assert_eq!(names(&root), ["config.json", "empty", "sub"]);
    assert_eq!(names(&root.join("sub")), ["model.bin"]);
    assert_eq!(root.join("sub").kind().unwrap(), Some(EntryKind::Folder));
    assert_eq!(root.join("su").kind().unwrap(), None);
    assert_eq!(read(&root.join("config.json")), CONFIG);
    assert_eq!(read(&root.join("empty")), b"");
    assert_eq!(
        fake.hub.take_requests().iter().filter(|request| request.target.contains("/revision/")).count(),
        1
    );
    assert_eq!(fs::read_to_string(fake.cached("refs/refs/pr/1")).unwrap(), COMMIT);
}

#[test]
fn ranges_fetch_only_themselves_and_are_redirected_once() {
    let fake = FakeHub::start();
    let blob = fake.weights().open().unwrap();
    assert!(blob.is_remote() && fake.content.take_requests().is_empty());
    fake.hub.take_requests();
    for offset in [0, 1000, WEIGHTS.len() - 10] {
        assert_eq!(read_range(&*blob, offset as u64, 10).unwrap(), WEIGHTS[offset..][..10]);
    }
    assert_eq!((fake.hub.take_requests().len(), fake.content.take_requests().len()), (1, 3));
    assert_fails(read_range(&*blob, blob.size() - 1, 2), ErrorKind::Corrupt, "truncated");
    assert!(entries(&fake.cached("blobs")).is_empty());
}

#[test]
fn a_full_read_fills_the_usual_layout() {
    let fake = FakeHub::start();
    let blob = fake.weights().open().unwrap();
    blob.prepare_full_read(&fake.control).unwrap();
    assert!(!blob.is_remote() && blob.access().depth == 1);
    assert_eq!(blob.remote_id(), Some(&**WEIGHTS_ID));
    let link = fake.cached(&format!("snapshots/{COMMIT}/sub/model.bin"));
    assert_eq!(fs::read_link(&link).unwrap(), Path::new("../../../blobs").join(&*WEIGHTS_ID));
    assert!(fs::read(link).unwrap() == *WEIGHTS);
    assert_eq!(fs::read_to_string(fake.cached("refs/main")).unwrap(), COMMIT);

    fake.hub.take_requests();
    assert!(read(&fake.at(&format!("hf://org/name@{COMMIT}/sub/model.bin"))) == *WEIGHTS);
    assert!(fake.hub.take_requests().is_empty());
}

#[test]
fn readers_at_once_download_once() {
    let fake = FakeHub::start();
    thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| assert!(read(&fake.weights()) == *WEIGHTS));
        }
    });
    assert_eq!(fake.content.take_requests().len(), 3);
}

#[test]
fn the_cache_serves_when_the_hub_does_not() {
    let mut fake = FakeHub::start();
    read(&fake.at("hf://org/name/config.json"));
    fake.tamper("", |_| Reply::new(503, ""));
    assert_eq!(read(&fake.at("hf://org/name/config.json")), CONFIG);

    fake.set("TRANSFORMERS_OFFLINE", "yes");
    fake.hub.take_requests();
    assert_eq!(read(&fake.at("hf://org/name/config.json")), CONFIG);
    assert_fails(read_range(&*fake.weights().open().unwrap(), 0, 1), ErrorKind::NotFound, "HF_HUB_OFFLINE");
    assert_fails(fake.at("hf://org/other").kind(), ErrorKind::NotFound, "HF_HUB_OFFLINE");

    // Single downloads by huggingface_hub leave no tree.
    fs::remove_dir_all(fake.cached("trees")).unwrap();
    assert_eq!(names(&fake.at("hf://org/name")), ["config.json"]);
    assert_eq!(fake.at("hf://org/name/config.json").open().unwrap().remote_id(), Some(CONFIG_ID));
    assert_fails(fake.weights().kind(), ErrorKind::NotFound, "not in the cache");
    assert!(fake.hub.take_requests().is_empty());
}

#[test]
fn a_cut_cached_file_is_named() {
    let fake = FakeHub::start();
    read(&fake.at("hf://org/name/config.json"));
    fs::write(fake.cached("blobs").join(CONFIG_ID), "{").unwrap();
    assert_fails(fake.at("hf://org/name/config.json").open(), ErrorKind::Corrupt, CONFIG_ID);
}

#[test]
fn neither_the_hub_nor_its_cache_is_an_output() {
    let fake = FakeHub::start();
    let inputs = [fake.at("hf://org/name/config.json")];
    read(&inputs[0]);
    let check = |location: &Location, kind| {
        Output { location, kind, force: true, inputs: &inputs, is_earlier_output: &|_| true }.check()
    };
    assert_fails(check(&fake.at("hf://org/new"), EntryKind::Folder), ErrorKind::Usage, "read-only");
    for (path, kind) in [
        (format!("snapshots/{COMMIT}"), EntryKind::Folder),
        (format!("snapshots/{COMMIT}/config.json"), EntryKind::File),
        (format!("blobs/{CONFIG_ID}"), EntryKind::File),
    ] {
        assert_fails(check(&Location::local(fake.cached(&path)), kind), ErrorKind::Exists, "the input");
    }
}
