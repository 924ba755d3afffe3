//! What only HDFS has: safe mode, mount tables, and two kinds of server that can fall silent.

use std::fs::{self, File};
use std::process::Command;

use rustix::process::{Pid, Signal, kill_process};
use weightplane_base::ErrorKind;
use weightplane_storage::{EntryKind, Output};

use crate::relay::{Fate, Relay};
use crate::site::Site;
use crate::support::{assert_fails, assert_stops, names, pattern, read, read_range};

/// Puts the cluster right again, even if the test fails.
struct Undo<F: FnMut()>(F);

impl<F: FnMut()> Drop for Undo<F> {
    fn drop(&mut self) {
        self.0();
    }
}

fn safe_mode(action: &str) {
    let admin = std::env::var("WEIGHTPLANE_TEST_HDFS_ADMIN").unwrap();
    assert!(Command::new(admin).args(["-safemode", action]).output().unwrap().status.success());
}

fn name_node(site: &Site) -> String {
    site.url.split('/').nth(2).unwrap().into()
}

#[test]
fn safe_mode_is_named_and_still_lets_files_be_read() {
    let Some(site) = Site::on_cluster(File::lock) else { return };
    site.staged("out", &[("x", b"old")]).commit().unwrap();
    let stage = site.staged("out", &[("x", b"new")]);
    let _leave = Undo(|| safe_mode("leave"));
    safe_mode("enter");
    assert_fails(stage.put("y", b"new"), ErrorKind::Io, "HDFS is in safe mode");
    assert_fails(site.stage("new", EntryKind::File, false), ErrorKind::Io, "HDFS is in safe mode");
    assert_eq!(read(&site.at("out/x")), b"old");
}

#[test]
fn a_silent_data_node_fails_reads_and_writes_and_leaves_nothing() {
    let Some(mut site) = Site::on_cluster(File::lock) else { return };
    site.write_file("file", b"1234");
    site.set("WEIGHTPLANE_TIMEOUT", "1");
    site.set("WEIGHTPLANE_RETRIES", "1");
    let (blob, stage) = (site.at("file").open().unwrap(), site.stage("new", EntryKind::File, false).unwrap());
    let file = stage.create("", 2 << 20).unwrap();
    file.write_at(0, &pattern(1 << 20, 1)).unwrap();

    let pid =
        Pid::from_raw(std::env::var("WEIGHTPLANE_TEST_HDFS_DATANODE").unwrap().parse().unwrap()).unwrap();
    let _resume = Undo(|| kill_process(pid, Signal::CONT).unwrap());
    kill_process(pid, Signal::STOP).unwrap();
    assert_fails(read_range(&*blob, 0, 4), ErrorKind::Io, "silent");
    assert_fails(
        file.write_at(1 << 20, &pattern(1 << 20, 1)).and_then(|()| file.finish()),
        ErrorKind::Io,
        "silent",
    );
    assert!(stage.commit().is_err());
    assert_eq!(site.names(), ["file"]);
}

#[test]
fn a_name_node_that_fails_is_an_error_and_a_stop_ends_the_wait() {
    let Some(mut site) = Site::hdfs() else { return };
    let relay = Relay::to(&name_node(&site));
    site.url = site.url.replace(&name_node(&site), &relay.address);
    site.set("WEIGHTPLANE_RETRIES", "0");
    relay.rule(|_| Fate::Refuse);
    assert_fails(site.at("x").kind(), ErrorKind::Io, &site.url);
    relay.rule(|_| Fate::StallAfter(0));
    assert_stops(&site.control, || site.at("x").kind());
}

#[test]
fn a_mount_table_leads_to_the_same_files() {
    let Some(mut site) = Site::hdfs() else { return };
    let property = |key, url| {
        format!("<property><name>fs.viewfs.mounttable.t.{key}</name><value>{url}</value></property>")
    };
    let links = property("link./models", site.url.clone())
        + &property("linkFallback", format!("hdfs://{}/", name_node(&site)));
    let folder = site.scratch.path().to_owned();
    fs::write(folder.join("core-site.xml"), format!("<configuration>{links}</configuration>")).unwrap();
    site.set("HADOOP_CONF_DIR", folder.to_str().unwrap());
    let direct = site.at("out/x");

    site.url = "viewfs://t/models".into();
    site.staged("out", &[("x", b"1")]).commit().unwrap();
    assert_eq!(names(&site.at("out")), ["x"]);
    assert_eq!((read(&site.at("out/x")), read(&direct)), (b"1".into(), b"1".into()));
    assert_fails(site.parse("viewfs://unknown/x").unwrap().kind(), ErrorKind::Usage, "HADOOP_CONF_DIR");
}

#[test]
fn an_input_is_found_under_another_name_of_its_cluster() {
    let Some(site) = Site::hdfs() else { return };
    site.write_file("file", b"1");
    let inputs = &[site.parse(&format!("{}/file", site.url.replace("127.0.0.1", "localhost"))).unwrap()];
    let (location, kind) = (&site.at("file"), EntryKind::File);
    let output = Output { location, kind, force: true, inputs, is_earlier_output: &|_| true };
    assert_fails(output.check(), ErrorKind::Exists, "would replace the input");
}
