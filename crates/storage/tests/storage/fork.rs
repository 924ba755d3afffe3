//! Python's data loaders fork a process that has already used the network.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Command;
use std::{env, thread};

use crate::hub::FakeHub;
use crate::support::read_range;

const IS_ALONE: &str = "WEIGHTPLANE_TEST_IS_ALONE";

/// Runs the calling test again in a process of its own, where no other test holds a lock at the fork.
fn alone(test: impl FnOnce()) {
    if env::var_os(IS_ALONE).is_some() {
        return test();
    }
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", "--nocapture", thread::current().name().unwrap()]).env(IS_ALONE, "1");
    let output = command.stderr(std::io::stderr()).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains("ok. 1 passed"));
}

fn in_child(work: impl FnOnce()) {
    let mut status = -1;
    // SAFETY: the parent's other threads are idle, so the child inherits no held lock. The child leaves
    // by `_exit` or by the alarm, and never returns into the harness. `status` outlives its use.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(60);
            libc::_exit(catch_unwind(AssertUnwindSafe(work)).is_err().into());
        }
        assert!(child > 0 && libc::waitpid(child, &mut status, 0) == child);
    }
    assert_eq!(status, 0);
}

#[test]
fn the_hub_works_in_child_and_parent() {
    alone(|| {
        let fake = FakeHub::start();
        let mut blob = fake.weights().open().ok();
        let expected = read_range(&**blob.as_ref().unwrap(), 100, 100).unwrap();
        // The child also drops its copy, which must not disturb the parent's connections.
        in_child(|| assert_eq!(read_range(&*blob.take().unwrap(), 100, 100).unwrap(), expected));
        assert_eq!(read_range(&*blob.unwrap(), 100, 100).unwrap(), expected);
    });
}

#[test]
#[cfg(feature = "s3")]
fn s3_works_in_child_and_parent() {
    alone(|| {
        let Some(site) = crate::site::Site::s3() else { return };
        site.write_file("parent", b"1");
        let blob = site.at("parent").open().unwrap();
        in_child(|| site.write_file("child", &blob.read_all(1).unwrap()));
        assert_eq!(crate::support::read(&site.at("child")), blob.read_all(1).unwrap());
    });
}

#[test]
#[cfg(feature = "hdfs")]
fn hdfs_is_refused_in_the_child_and_still_works_in_the_parent() {
    alone(|| {
        let Some(site) = crate::site::Site::hdfs() else { return };
        site.write_file("file", b"1");
        let blob = site.at("file").open().unwrap();
        in_child(|| assert!(blob.read_all(1).unwrap_err().to_string().contains("`spawn`")));
        assert_eq!(blob.read_all(1).unwrap(), b"1");
    });
}
