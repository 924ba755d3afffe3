use weightplane_base::Control;
use weightplane_base::ErrorKind::{Corrupt, Exists, Mismatch, NotFound};
use weightplane_formats::{OpenOptions, WriteOptions, open, write_model};
use weightplane_storage::Location;

use crate::memory::read_all;
use crate::support::*;

const INDEX: &str = "model.safetensors.index.json";

fn index(weight_map: &[(&str, &str)]) -> Vec<u8> {
    let weight_map: std::collections::BTreeMap<_, _> = weight_map.iter().copied().collect();
    serde_json::json!({ "weight_map": weight_map }).to_string().into()
}

#[test]
fn an_index_joins_files_of_any_format_and_keeps_their_names() {
    let (first, second) = (file_of("a.safetensors", &["model.a"]), file_of("b.bin", &["model.b"]));
    let index = index(&[("model.a", "./one"), ("model.b", "two")]);
    let files = [(INDEX, &index[..]), ("one", &first), ("two", &second)];
    assert_eq!(names(&open_folder(&files, None).unwrap()), ["model.a", "model.b"]);
    assert_eq!(names(&open_folder(&files, Some("model")).unwrap()), ["a", "b"]);
}

#[test]
fn an_index_must_agree_with_its_files() {
    let file = file_of("a.safetensors", &["a", "b"]);
    for (index, kind, says) in [
        (index(&[("a", "one"), ("b", "one"), ("c", "one")]), Corrupt, "\"c\" in one, but that file does not"),
        (index(&[("a", "one")]), Corrupt, "one holds tensor \"b\""),
        (index(&[("a", "one"), ("b", "one"), ("c", "two")]), NotFound, "two does not exist"),
        (index(&[("a", "../one")]), Corrupt, "outside the folder"),
        (index(&[("a", "/one")]), Corrupt, "outside the folder"),
        (b"{\"weight_map\": [".into(), Corrupt, "not a valid index"),
    ] {
        assert_fails(open_folder(&[(INDEX, &index), ("one", &file)], None), kind, says);
    }
}

#[test]
fn a_folder_prefers_safetensors_and_lists_the_rest() {
    let (safe, torch) = (file_of("a.safetensors", &["safe"]), file_of("a.bin", &["torch"]));
    let files = [
        ("model.safetensors", &safe[..]),
        ("pytorch_model.bin", &torch),
        ("training_args.bin", b""),
        ("config.json", b"\xef\xbb\xbf{}\r\n"),
    ];
    let source = open_folder(&files, None).unwrap();
    assert_eq!(names(&source), ["safe"]);
    assert_eq!(source.catalog.left_out, ["pytorch_model.bin", "training_args.bin"]);
    assert_eq!(source.catalog.side_file("config.json").unwrap().read().unwrap(), b"{}\n");
    assert_eq!(names(&open_folder(&files[1..], None).unwrap()), ["torch"]);
}

#[test]
fn a_folder_without_one_clear_model_is_refused() {
    let stale = index(&[("a", "other.safetensors")]);
    for (files, kind, says) in [
        (&[("config.json", &b"{}"[..])][..], NotFound, "no model weights; it has config.json"),
        (&[("a.safetensors", b""), ("b.safetensors", b"")], Mismatch, "a.safetensors, b.safetensors"),
        (&[("last.ckpt", b""), ("optimizer.pt", b"")], Mismatch, "last.ckpt, optimizer.pt"),
        (&[("model.safetensors", b""), (INDEX, &stale)], Mismatch, "more than one set"),
        (&[("model-00001-of-00002.safetensors", b"")], NotFound, "not the index"),
        (&[("pytorch_model-00001-of-00002.bin", b"")], NotFound, "not the index"),
    ] {
        assert_fails(open_folder(files, None), kind, says);
    }
}

#[test]
fn a_sharded_folder_reads_back_and_is_replaced_only_by_force() {
    let tensors: Vec<_> = (0..3).map(|seed| (format!("w{seed}"), byte_tensor(100, seed))).collect();
    let folder = tempfile::tempdir().unwrap();
    let output = Location::local(folder.path().join("out"));
    let write = |force, max_shard_size| {
        write_model(&source(&tensors), &output, &WriteOptions { force, max_shard_size }, &Control::default())
    };
    let files = write(false, Some(200)).unwrap().files;
    assert_eq!(files, ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors", INDEX]);
    let read = read_all(&open(&output, &OpenOptions::default()).unwrap()).unwrap();
    assert!(read.values().eq(tensors.iter().map(|(_, tensor)| tensor.bytes().unwrap())));

    assert_fails(write(false, None), Exists, "already exists");
    write(true, None).unwrap();
    assert_eq!(output.list().unwrap().len(), 1);
}
