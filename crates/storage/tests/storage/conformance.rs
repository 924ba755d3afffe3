//! What every writable backend promises.

use std::sync::Barrier;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use weightplane_base::{ErrorKind, for_each_parallel};
use weightplane_storage::EntryKind::{File, Folder};
use weightplane_storage::{Entry, Output, Stage};

use crate::site::Site;
use crate::support::{assert_fails, names, pattern, read, read_range};

/// Three parts on S3, and two blocks on the test cluster.
const LARGE: usize = (11 << 20) + 777;

macro_rules! on_every_backend {
    ($($test:ident),* $(,)?) => {
        on_every_backend!(@ local: $($test)*);
        #[cfg(feature = "s3")]
        on_every_backend!(@ s3: $($test)*);
        #[cfg(feature = "hdfs")]
        on_every_backend!(@ hdfs: $($test)*);
    };
    (@ $backend:ident: $($test:ident)*) => {
        mod $backend {
            $(#[test]
            fn $test() {
                if let Some(site) = super::Site::$backend() {
                    super::$test(&site);
                }
            })*
        }
    };
}

on_every_backend!(
    ranges_read_back,
    tiles_from_many_threads_make_whole_files,
    folders_list_their_children,
    what_is_not_there_is_named,
    odd_names_survive,
    nothing_shows_before_the_commit,
    a_dropped_stage_changes_nothing,
    a_stopped_job_leaves_nothing,
    replacing_leaves_only_the_new_output,
    of_racing_files_one_wins,
    of_racing_folders_one_wins,
    inputs_are_never_replaced,
    an_open_file_never_mixes_versions,
);

fn ranges_read_back(site: &Site) {
    let bytes = pattern(LARGE, 1);
    site.write_file("file", &bytes);
    let blob = site.at("file").open().unwrap();
    assert_eq!((blob.name(), blob.size()), (&*format!("{}/file", site.url), LARGE as u64));
    assert_eq!(blob.is_remote(), site.url.contains("://"));
    for (offset, len) in [(0, 1), (513, 70_000), ((5 << 20) - 3, 4 << 20), (LARGE - 5, 5), (LARGE, 0)] {
        assert!(read_range(&*blob, offset as u64, len).unwrap() == bytes[offset..][..len], "{offset}+{len}");
    }
    assert_fails(read_range(&*blob, LARGE as u64 - 1, 2), ErrorKind::Corrupt, "truncated");
    blob.check_unchanged().unwrap();
}

fn tiles_from_many_threads_make_whole_files(site: &Site) {
    const TILE: usize = 768 << 10;
    let contents = [0, 1, 5 << 20, (5 << 20) + 1, 10 << 20, LARGE].map(|len| pattern(len, len as u8));
    let stage = site.stage("out", Folder, false).unwrap();
    let create = |bytes: &Vec<u8>| stage.create(&bytes.len().to_string(), bytes.len() as u64).unwrap();
    let files: Vec<_> = contents.iter().map(create).collect();
    for_each_parallel(files.iter().zip(&contents), 6, &site.control, |(), (file, bytes)| {
        let mut tiles: Vec<_> = bytes.chunks(TILE).enumerate().collect();
        if !file.appends_only() {
            tiles.reverse();
        }
        let threads = if file.appends_only() { 1 } else { 4 };
        for_each_parallel(tiles.into_iter(), threads, &site.control, |(), (index, tile)| {
            file.write_at((index * TILE) as u64, tile)
        })?;
        file.finish()
    })
    .unwrap();
    stage.commit().unwrap();
    for bytes in contents {
        assert!(read(&site.at(&format!("out/{}", bytes.len()))) == bytes, "{} bytes", bytes.len());
    }
}

fn folders_list_their_children(site: &Site) {
    site.staged("a/out", &[("x", b"1"), ("sub/deep/y", b"2"), (".hidden", b"")]).commit().unwrap();
    site.write_file("a/outer", b"a longer name is not inside");
    let entry = |name: &str, kind| Entry { name: name.into(), kind };
    assert_eq!(
        site.at("a/out/").list().unwrap(),
        [entry(".hidden", File), entry("sub", Folder), entry("x", File)]
    );
    assert_eq!(names(&site.at("a/out/x").parent().parent()), ["out", "outer"]);
    let kinds = ["a/out/sub", "a/out/x", "a/ou", "a/out/x/y"].map(|path| site.at(path).kind().unwrap());
    assert_eq!(kinds, [Some(Folder), Some(File), None, None]);
}

fn what_is_not_there_is_named(site: &Site) {
    site.write_file("folder/file", b"1");
    assert_fails(site.at("nope").open(), ErrorKind::NotFound, &format!("{}/nope", site.url));
    assert_fails(site.at("nope").list(), ErrorKind::NotFound, &format!("{}/nope", site.url));
    assert_fails(site.at("folder").open(), ErrorKind::Io, "not a regular file");
    assert_fails(site.at("folder/file").list(), ErrorKind::Io, "folder/file");
}

fn odd_names_survive(site: &Site) {
    let mut odd = ["a b", "100%25", "q?x=1&y#z", "a+b", "模型é", "[x]{y}*", "it's \"<so>\"", "step@1", "~"];
    let files = odd.map(|name| (name, name.as_bytes()));
    site.staged("o d%d", &files).commit().unwrap();
    odd.sort_unstable();
    assert_eq!(names(&site.at("o d%d")), odd);
    for name in odd {
        assert_eq!(read(&site.at(&format!("o d%d/{name}"))), name.as_bytes());
    }
    site.staged("o d%d", &[("new", b"")]).commit().unwrap();
    assert_eq!(names(&site.at("o d%d")), ["new"]);
}

fn nothing_shows_before_the_commit(site: &Site) {
    let stage = site.staged("out", &[("large", &pattern(LARGE, 2)), ("small", b"1")]);
    assert_eq!(site.at("out").kind().unwrap(), None);
    stage.commit().unwrap();
    assert_eq!(site.names(), ["out"]);
    assert_eq!(names(&site.at("out")), ["large", "small"]);
    assert_fails(site.stage("out", Folder, false), ErrorKind::Exists, "--force");
}

fn a_dropped_stage_changes_nothing(site: &Site) {
    site.staged("out", &[("x", b"old")]).commit().unwrap();
    drop(site.staged("out", &[("x", &pattern(LARGE, 3)), ("y", b"new")]));
    let stage = site.stage("new/parents/file", File, false).unwrap();
    stage.create("", LARGE as u64).unwrap().write_at(0, &pattern(6 << 20, 4)).unwrap();
    drop(stage);
    assert_eq!((site.names(), names(&site.at("out"))), (vec!["out".into()], vec!["x".into()]));
    assert_eq!(read(&site.at("out/x")), b"old");
}

fn a_stopped_job_leaves_nothing(site: &Site) {
    let stage = site.staged("out", &[("large", &pattern(LARGE, 5))]);
    site.control.stop.store(true, Relaxed);
    drop(stage);
    site.control.stop.store(false, Relaxed);
    assert_eq!(site.names(), [""; 0]);
}

fn replacing_leaves_only_the_new_output(site: &Site) {
    site.staged("out", &[("kept", b"old"), ("stale", b"old"), ("sub/stale", b"old")]).commit().unwrap();
    site.write_file("outer", b"old");
    let large = pattern(LARGE, 6);
    let stage = site.staged("out", &[("kept", &large), ("sub/new", b"new")]);
    assert_eq!(read(&site.at("out/kept")), b"old");
    stage.commit().unwrap();
    assert_eq!(site.names(), ["out", "outer"]);
    assert_eq!(names(&site.at("out")), ["kept", "sub"]);
    assert_eq!(names(&site.at("out/sub")), ["new"]);
    assert!(read(&site.at("out/kept")) == large);
    site.write_file("outer", b"new");
    assert_eq!(read(&site.at("outer")), b"new");
}

/// Commits both stages at once, and returns which one won.
fn race(stages: [Box<dyn Stage>; 2]) -> usize {
    let start = &Barrier::new(2);
    let results = thread::scope(|scope| {
        let racers = stages.map(|stage| {
            scope.spawn(move || {
                start.wait();
                stage.commit().map_err(|error| error.kind())
            })
        });
        racers.map(|racer| racer.join().unwrap())
    });
    assert!(results.contains(&Ok(())) && results.contains(&Err(ErrorKind::Exists)), "{results:?}");
    usize::from(results[1].is_ok())
}

fn of_racing_files_one_wins(site: &Site) {
    for (name, len) in [("small", 10), ("large", 6 << 20)] {
        let winner = race([0, 1].map(|seed| {
            let stage = site.stage(name, File, false).unwrap();
            stage.put("", &pattern(len, seed)).unwrap();
            stage
        }));
        assert!(read(&site.at(name)) == pattern(len, winner as u8));
    }
    assert_eq!(site.names(), ["large", "small"]);
}

fn of_racing_folders_one_wins(site: &Site) {
    let files = ["a", "b"];
    let winner = race(files.map(|name| site.staged("out", &[(name, b"")])));
    assert_eq!(names(&site.at("out")), [files[winner]]);

    let [early, late] = files.map(|name| site.staged("other", &[(name, b"")]));
    early.commit().unwrap();
    assert_fails(late.commit(), ErrorKind::Exists, "other");
    assert_eq!((names(&site.at("other")), site.names().len()), (vec!["a".into()], 2));
}

fn inputs_are_never_replaced(site: &Site) {
    site.staged("in", &[("sub/file", b"1")]).commit().unwrap();
    site.write_file("in/su", b"1");
    let inputs = &[site.at("in/sub/file")];
    let check = |path, kind| {
        Output { location: &site.at(path), kind, force: true, inputs, is_earlier_output: &|_| true }.check()
    };
    for (path, kind) in [("in", Folder), ("in/sub/", Folder), ("in/sub/file", File)] {
        assert_fails(check(path, kind), ErrorKind::Exists, "would replace the input");
    }
    assert!(check("in/su", File).unwrap());
}

fn an_open_file_never_mixes_versions(site: &Site) {
    site.write_file("file", b"old old");
    let blob = site.at("file").open().unwrap();
    site.write_file("file", b"new new");
    match read_range(&*blob, 4, 3) {
        Ok(bytes) => assert_eq!(bytes, b"old"),
        result => drop(assert_fails(result, ErrorKind::Io, "changed while it was being read")),
    }
}
