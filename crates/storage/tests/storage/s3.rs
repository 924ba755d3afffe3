//! S3 when things go wrong, through a relay in front of the real server.

use std::sync::mpsc;

use weightplane_base::ErrorKind;
use weightplane_storage::EntryKind::{File, Folder};

use crate::relay::{Fate, Relay};
use crate::site::Site;
use crate::support::{assert_fails, assert_stops, names, pattern, read, read_range};

fn relayed() -> Option<(Site, Relay)> {
    let mut site = Site::s3()?;
    let relay = Relay::to(std::env::var("AWS_ENDPOINT_URL").unwrap().trim_start_matches("http://"));
    site.set("AWS_ENDPOINT_URL", &format!("http://{}", relay.address));
    site.set("WEIGHTPLANE_RETRIES", "1");
    Some((site, relay))
}

/// A rule for the requests whose first line has all of `words`.
fn when(words: &'static [&str], fate: Fate) -> impl FnMut(&str) -> Fate + Send {
    move |line| if words.iter().all(|word| line.contains(word)) { fate } else { Fate::Pass }
}

fn only_once(mut rule: impl FnMut(&str) -> Fate + Send) -> impl FnMut(&str) -> Fate + Send {
    let mut is_spent = false;
    move |line| match rule(line) {
        Fate::Pass => Fate::Pass,
        _ if std::mem::replace(&mut is_spent, true) => Fate::Pass,
        fate => fate,
    }
}

#[test]
fn bad_urls_and_settings_are_refused_before_any_request() {
    let mut site = Site::local().unwrap();
    for url in ["s3://", "s3:///key", "s3://b?x/key", "s3://bucket/a//b", "s3://bucket/a/../b"] {
        assert_fails(site.parse(url), ErrorKind::Usage, "not a valid URL");
    }
    site.set("AWS_ENDPOINT_URL", "127.0.0.1:9000");
    assert_fails(site.parse("s3://bucket"), ErrorKind::Usage, "AWS_ENDPOINT_URL");
}

#[test]
fn a_wrong_bucket_or_key_is_named() {
    let Some(mut site) = Site::s3() else { return };
    assert_fails(
        site.parse("s3://no-such-bucket/x").unwrap().kind(),
        ErrorKind::NotFound,
        "s3://no-such-bucket does",
    );
    site.set("AWS_SECRET_ACCESS_KEY", "another-dummy");
    let message = assert_fails(site.at("x").kind(), ErrorKind::Io, "AWS_ACCESS_KEY_ID");
    assert!(!message.contains("another-dummy"));
}

#[test]
fn ids_follow_contents() {
    let Some(site) = Site::s3() else { return };
    for len in [10, 6 << 20] {
        let [a, same, other] = [("a", 1), ("same", 1), ("other", 2)].map(|(name, seed)| {
            site.write_file(name, &pattern(len, seed));
            site.at(name).open().unwrap().remote_id().unwrap().to_owned()
        });
        assert!(a == same && a != other);
    }
}

#[test]
fn a_read_survives_one_fault_but_not_a_dead_server() {
    let Some((mut site, relay)) = relayed() else { return };
    let bytes = pattern(1 << 20, 1);
    site.write_file("file", &bytes);
    site.set("WEIGHTPLANE_TIMEOUT", "2");
    let blob = site.at("file").open().unwrap();
    for (fate, words) in
        [(Fate::CutAfter(100_000), "cannot read"), (Fate::StallAfter(100_000), "silent for 2s")]
    {
        relay.rule(only_once(when(&["GET /"], fate)));
        assert!(read_range(&*blob, 5, 900_000).unwrap() == bytes[5..900_005]);
        relay.rule(when(&["GET /"], fate));
        assert_fails(read_range(&*blob, 5, 900_000), ErrorKind::Io, words);
    }
}

#[test]
fn a_stop_ends_a_stalled_upload_and_aborts_it() {
    let Some((site, relay)) = relayed() else { return };
    let stage = site.stage("file", File, false).unwrap();
    relay.rule(when(&["partNumber="], Fate::StallAfter(0)));
    assert_stops(&site.control, || stage.put("", &pattern(6 << 20, 1)));
    let (log, requests) = mpsc::channel();
    relay.rule(move |line| log.send(line.to_owned()).map_or(Fate::Refuse, |()| Fate::Pass));
    drop(stage);
    assert!(requests.try_iter().any(|line| line.starts_with("DELETE") && line.contains("uploadId=")));
}

#[test]
fn a_lost_answer_does_not_fail_a_commit() {
    let Some((site, relay)) = relayed() else { return };
    let large = pattern(6 << 20, 1);
    let stage = site.staged("out", &[("large", &large), ("small", b"1")]);
    relay.rule(|line| match line.split_once(" /") {
        Some(("PUT" | "POST", target)) if !target.contains("?delete") => Fate::CutAfter(0),
        _ => Fate::Pass,
    });
    stage.commit().unwrap();
    assert_eq!(names(&site.at("out")), ["large", "small"]);
    assert!(read(&site.at("out/large")) == large);
}

#[test]
fn a_failed_first_commit_takes_back_what_it_put() {
    let Some((site, relay)) = relayed() else { return };
    let stage = site.staged("out", &[("large", &pattern(6 << 20, 1)), ("small", b"1"), ("manifest", b"2")]);
    relay.rule(when(&["PUT /", "/manifest"], Fate::Refuse));
    assert_fails(stage.commit(), ErrorKind::Io, "out/manifest");
    assert_eq!(site.at("out").kind().unwrap(), None);
}

#[test]
fn a_half_replaced_folder_is_refused_until_it_is_written_again() {
    let Some((site, relay)) = relayed() else { return };
    let files = |bytes: &'static [u8]| [("data", bytes), ("manifest", bytes)];
    site.staged("out", &files(b"old")).commit().unwrap();
    relay.rule(when(&["PUT /", "/manifest"], Fate::Refuse));
    assert_fails(site.staged("out", &files(b"new")).commit(), ErrorKind::Io, "out/manifest");
    assert_fails(site.at("out").list(), ErrorKind::Corrupt, "--force");
    assert_fails(site.stage("out", Folder, false), ErrorKind::Exists, "--force");

    relay.rule(|_| Fate::Pass);
    site.staged("out", &files(b"new")).commit().unwrap();
    assert_eq!(names(&site.at("out")), ["data", "manifest"]);
}

#[test]
fn a_file_with_a_hole_is_not_committed() {
    let Some(site) = Site::s3() else { return };
    let stage = site.stage("file", File, false).unwrap();
    stage.create("", 10).unwrap().write_at(5, b"12345").unwrap();
    assert_fails(stage.commit(), ErrorKind::Usage, "was given 5");
    assert_eq!(site.at("file").kind().unwrap(), None);
}
