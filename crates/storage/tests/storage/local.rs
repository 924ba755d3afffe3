//! What local disk promises beyond the conformance suite.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use weightplane_base::ErrorKind;
use weightplane_storage::EntryKind::{File, Folder};
use weightplane_storage::{Blob, CheckedBlob, Output};
use weightplane_tensor::checksum;

use crate::hub::FakeHub;
use crate::site::Site;
use crate::support::{assert_fails, entries, pattern, read, read_range};

#[test]
fn abandoned_stages_are_cleared_and_live_ones_are_not() {
    let site = Site::local().unwrap();
    let live = site.staged("live", &[("x", b"1")]);
    // A killed run leaves the same lock file as a live one, but nobody holds it.
    let this_host = fs::read(entries(site.scratch.path())[0].join("lock")).unwrap();
    let [killed, elsewhere] =
        [("killed", &*this_host), ("elsewhere", b"another host")].map(|(name, host)| {
            let staging = site.scratch.path().join(format!(".weightplane-partial-{name}"));
            fs::create_dir(&staging).unwrap();
            fs::write(staging.join("lock"), host).unwrap();
            staging
        });
    site.write_file("other", b"");
    assert!(!killed.exists() && elsewhere.exists());
    live.commit().unwrap();
    assert_eq!(read(&site.at("live/x")), b"1");
}

#[test]
fn a_link_to_a_file_is_replaced_and_one_to_a_folder_is_followed() {
    let site = Site::local().unwrap();
    site.staged("disk", &[("blob", b"shared")]).commit().unwrap();
    let root = site.scratch.path();
    symlink("disk/blob", root.join("file")).unwrap();
    site.write_file("file", b"new");
    assert_eq!((read(&site.at("file")), read(&site.at("disk/blob"))), (b"new".into(), b"shared".into()));

    symlink("disk", root.join("folder")).unwrap();
    site.staged("folder", &[("x", b"1")]).commit().unwrap();
    assert!(root.join("folder").is_symlink() && root.join("disk/x").exists());
}

#[test]
fn an_input_is_found_through_links() {
    let site = Site::local().unwrap();
    site.staged("real", &[("file", b"1")]).commit().unwrap();
    for (target, link) in [("real", "alias"), ("real/file", "hop"), ("hop", "input")] {
        symlink(target, site.scratch.path().join(link)).unwrap();
    }
    let inputs = &[site.at("input")];
    for (path, kind) in [("alias", Folder), ("alias/file", File), ("hop", File)] {
        let output =
            Output { location: &site.at(path), kind, force: true, inputs, is_earlier_output: &|_| true };
        assert_fails(output.check(), ErrorKind::Exists, "would replace the input");
    }
}

#[test]
fn force_spares_other_files_and_keeps_permissions() {
    let site = Site::local().unwrap();
    site.staged("out", &[("thesis.tex", b"1")]).commit().unwrap();
    let location = &site.at("out");
    let output = Output { location, kind: Folder, force: true, inputs: &[], is_earlier_output: &|_| false };
    assert_fails(output.check(), ErrorKind::Exists, "thesis.tex");

    let path = site.scratch.path().join("out");
    fs::set_permissions(&path, fs::Permissions::from_mode(0o700)).unwrap();
    site.staged("out", &[("x", b"1")]).commit().unwrap();
    assert_eq!(fs::metadata(path).unwrap().permissions().mode() & 0o777, 0o700);
}

#[test]
fn a_file_cut_while_open_is_an_error() {
    let site = Site::local().unwrap();
    site.write_file("file", b"12345678");
    let blob = site.at("file").open().unwrap();
    fs::write(site.scratch.path().join("file"), "12").unwrap();
    assert_fails(read_range(&*blob, 4, 4), ErrorKind::Io, "changed while");
}

#[test]
fn a_checked_blob_returns_no_byte_of_a_damaged_block() {
    let site = Site::local().unwrap();
    let mut bytes = pattern(10_000, 1);
    let sums: Vec<_> = bytes.chunks(4096).map(checksum::of_block).collect();
    bytes[5000] ^= 1;
    site.write_file("file", &bytes);
    let open = |sums: &[u64]| {
        CheckedBlob::new(
            site.at("file").open().unwrap(),
            4096,
            &sums.iter().flat_map(|sum| sum.to_le_bytes()).collect::<Vec<_>>(),
        )
    };
    assert_fails(open(&sums[..2]), ErrorKind::Corrupt, "3 blocks but 2 checksums");

    let blob = open(&sums).unwrap();
    assert_eq!(read_range(&blob, 10, 100).unwrap(), bytes[10..110]);
    assert_eq!(read_range(&blob, 9000, 1000).unwrap(), bytes[9000..]);
    assert_fails(read_range(&blob, 4000, 100), ErrorKind::Corrupt, "bytes 4096 to 8192");
    assert_fails(blob.check_unread(&site.control), ErrorKind::Corrupt, "bytes 4096 to 8192");
}

#[test]
fn a_checked_blob_is_as_remote_as_its_file() {
    let fake = FakeHub::start();
    let file = fake.weights().open().unwrap();
    let checked = CheckedBlob::new(file.clone(), 1 << 30, &[0; 8]).unwrap();
    assert!(checked.is_remote() && checked.remote_id().is_some_and(|id| file.remote_id() == Some(id)));
}
