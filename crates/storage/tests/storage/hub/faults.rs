use std::fs;

use weightplane_base::ErrorKind;

use super::*;
use crate::http::Ending;
use crate::support::{assert_fails, assert_stops, entries, read, read_range};

#[test]
fn only_the_hub_sees_the_token() {
    let mut fake = FakeHub::start();
    let sent = |server: &Server| -> Vec<_> {
        let mut sent: Vec<_> = server
            .take_requests()
            .into_iter()
            .map(|mut request| request.headers.remove("authorization"))
            .collect();
        sent.dedup();
        sent
    };
    read(&fake.weights());
    assert_eq!(sent(&fake.hub), [Some(format!("Bearer {TOKEN}"))]);
    assert_eq!(sent(&fake.content), [None]);

    fake.set("HF_TOKEN", "");
    fs::write(fake.home.path().join("token"), "from_file\r\n").unwrap();
    fake.weights().kind().unwrap();
    assert_eq!(sent(&fake.hub), [Some("Bearer from_file".into())]);

    fake.set("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1");
    fake.weights().kind().unwrap();
    assert_eq!(sent(&fake.hub), [None]);
}

#[test]
fn what_is_missing_or_closed_is_named() {
    let fake = FakeHub::start();
    assert_fails(fake.at("hf://org/other").kind(), ErrorKind::NotFound, "no model org/other");
    assert_fails(fake.at("hf://org/name@v9").kind(), ErrorKind::NotFound, "commit \"v9\"");
    assert_fails(fake.at("hf://org/name/nope").open(), ErrorKind::NotFound, "hf://org/name/nope does not");
    fake.tamper("/resolve/", |_| Reply::new(403, "").header("x-error-code", "GatedRepo"));
    let message = assert_fails(fake.at("hf://org/name/config.json").open(), ErrorKind::Io, "gated");
    assert!(message.contains("HF_TOKEN") && !message.contains(TOKEN));
}

#[test]
fn a_bad_download_leaves_nothing() {
    type Change = fn(Reply) -> Reply;
    let cases: [(Change, _, _); 5] = [
        (|reply| Reply { ending: Ending::Stalled, ..reply }, ErrorKind::Io, "silent for 1s"),
        (|reply| Reply { ending: Ending::CutOff, ..reply }, ErrorKind::Io, "cannot read hf://org/name/sub"),
        (|reply| Reply { body: vec![0; reply.body.len()], ..reply }, ErrorKind::Corrupt, "has hash"),
        (|_| Reply::new(200, "ranges are ignored"), ErrorKind::Io, "the whole file"),
        (|_| Reply::new(302, "").header("location", "/content"), ErrorKind::Io, "loop"),
    ];
    for (change, kind, words) in cases {
        let mut fake = FakeHub::start();
        if words.contains("silent") {
            fake.set("HF_HUB_DOWNLOAD_TIMEOUT", "1");
        }
        fake.tamper("/content", change);
        let message =
            assert_fails(fake.weights().open().unwrap().prepare_full_read(&fake.control), kind, words);
        assert!(!message.contains("secret") && !message.contains(TOKEN), "{message}");
        assert!(entries(&fake.cached("blobs")).is_empty() && entries(&fake.cached("snapshots")).is_empty());
    }
}

#[test]
fn an_expired_redirect_is_renewed() {
    let fake = FakeHub::start();
    let blob = fake.weights().open().unwrap();
    read_range(&*blob, 0, 8).unwrap();
    fake.hub.take_requests();
    let mut expired = Some(Reply::new(403, ""));
    fake.tamper("/content", move |reply| expired.take().unwrap_or(reply));
    assert_eq!(read_range(&*blob, 8, 8).unwrap(), WEIGHTS[8..16]);
    assert_eq!(fake.hub.take_requests().len(), 1);
}

#[test]
fn a_stop_ends_a_stalled_download() {
    let mut fake = FakeHub::start();
    fake.set("HF_HUB_DOWNLOAD_TIMEOUT", "300");
    fake.tamper("/content", |reply| Reply { ending: Ending::Stalled, ..reply });
    let blob = fake.weights().open().unwrap();
    assert_stops(&fake.control, || blob.prepare_full_read(&fake.control));
    assert!(entries(&fake.cached("blobs")).is_empty());
}

#[test]
fn names_from_the_server_cannot_leave_the_cache() {
    let listing = |path, oid| json!([{"type": "file", "path": path, "oid": oid, "size": 3}]).to_string();
    for (part, body) in [
        ("/revision/", json!({"sha": "../../outside"}).to_string()),
        ("/revision/", "<html>log in to the network</html>".into()),
        ("/tree/", listing("../../../outside", CONFIG_ID)),
        ("/tree/", listing("/outside", CONFIG_ID)),
        ("/tree/", listing("config.json", "../../outside")),
    ] {
        let fake = FakeHub::start();
        fake.tamper(part, move |_| Reply::new(200, body.clone()));
        assert_fails(fake.at("hf://org/name").list(), ErrorKind::Io, "unusable");
        assert!(entries(fake.home.path()).is_empty());
    }
}
