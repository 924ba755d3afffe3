use std::sync::atomic::Ordering::Relaxed;

use serde_json::json;
use weightplane_base::Control;
use weightplane_base::ErrorKind::{Corrupt, NotFound};
use weightplane_formats::{OpenOptions, open};
use weightplane_plan::{Source, Wanted, load};
use weightplane_tensor::Piece;

use crate::memory::{folder, read_all};
use crate::support::*;

#[test]
fn both_forms_give_the_weights_and_list_the_rest() {
    for name in ["torch/zip.pt", "torch/legacy.pt"] {
        let source = open_file(&fixture(name)).unwrap();
        assert_eq!(read_all(&source).unwrap(), fixture_weights());
        assert_eq!(source.catalog.left_out, ["optimizer (1 tensor)", "epoch", "args (argparse.Namespace)"]);
        assert_eq!(json!(source.catalog.values), json!({"epoch": 3}));
    }
}

#[test]
fn a_distributed_checkpoint_needs_all_its_files() {
    let (metadata, data) = (fixture("torch/dcp/.metadata"), fixture("torch/dcp/__0_0.distcp"));
    let files = [(".metadata", &metadata[..]), ("__0_0.distcp", &data)];
    assert_eq!(read_all(&open_folder(&files, None).unwrap()).unwrap(), fixture_weights());
    assert_fails(open_folder(&files[..1], None), NotFound, "lacks __0_0.distcp");
    assert_fails(open_folder(&files[1..], None), NotFound, "no .metadata");
}

#[test]
fn a_failed_download_is_named_in_a_distributed_checkpoint_too() {
    let pointer = &b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"[..];
    for files in [
        &[(".metadata", pointer)][..],
        &[(".metadata", &fixture("torch/dcp/.metadata")), ("__0_0.distcp", pointer)],
        &[("shard-00001-model-00001-of-00001.safetensors", pointer)],
    ] {
        assert_fails(open_folder(files, None), Corrupt, "Git LFS pointer");
    }
}

#[test]
fn a_nemo_archive_brings_its_config() {
    let source = open_file(&fixture("torch/toy.nemo")).unwrap();
    assert_eq!(read_all(&source).unwrap(), fixture_weights());
    assert_eq!(source.catalog.side_file("model_config.yaml").unwrap().read().unwrap(), b"hidden_size: 4\n");
}

#[test]
fn python_2_pickles_are_read() {
    let pairs = [b"](](U\x01w", &tensor_pickle(1, 3, 2)[..], b"ee"].concat();
    let file = legacy_file(&[b"ccollections\nOrderedDict\n", &pairs[..], b"\x85R"].concat());
    assert_eq!(read_all(&open_file(&file).unwrap()).unwrap()["w"], [1, 3, 5]);
}

#[test]
fn a_view_must_stay_inside_its_storage() {
    for (offset, extent, stride) in [(0, 9, 1), (8, 1, 1), (1, 2, 7), (u64::MAX, 1, 1), (0, 3, 1 << 63)] {
        let file = legacy_file(&tensor_pickle(offset, extent, stride));
        assert_fails(open_file(&file), Corrupt, "reaches outside its storage");
    }
}

#[test]
fn a_file_cut_off_anywhere_is_named_as_such() {
    // The rest of the archive is padding.
    let nemo = fixture("torch/toy.nemo")[..3000].to_vec();
    for (file, shortest) in [(fixture("torch/zip.pt"), 4), (fixture("torch/legacy.pt"), 15), (nemo, 262)] {
        for len in shortest..file.len() {
            assert_fails(open_file(&file[..len]), Corrupt, "truncated");
        }
    }
}

#[test]
fn a_flipped_bit_fails_the_crc_even_where_a_read_skips_it() {
    let mut file = written("a.pt", &[("w".into(), byte_tensor(3 << 20, 0))]).unwrap();
    file[2 << 20] ^= 1;
    assert_fails(read_all(&open_file(&file).unwrap()), Corrupt, "(tensor \"w\")");

    let (source, control): (&dyn Source, _) = (&open_file(&file).unwrap(), Control::default());
    let start = Wanted::piece(source.catalog(), 0, Piece::WHOLE.cut(&[3 << 20], 0, [(0, 100)])).unwrap();
    assert_fails(source.read_whole(&control, || load(source, vec![start], &control)), Corrupt, "checksum");
}

#[test]
fn opening_takes_a_few_requests_and_reading_fetches_each_byte_once() {
    let tensors: Vec<_> = (0..1000).map(|seed| (format!("w{seed:03}"), byte_tensor(8192, seed))).collect();
    let file = written("a.pt", &tensors).unwrap();
    let (location, traffic) = folder(&[("a.pt", &file)]);
    let source = open(&location, &OpenOptions::default()).unwrap();
    assert!(traffic.requests.load(Relaxed) <= 8, "{} requests", traffic.requests.load(Relaxed));
    assert!(traffic.bytes.swap(0, Relaxed) < file.len() as u64 / 20);
    read_all(&source).unwrap();
    assert!(traffic.bytes.load(Relaxed) < file.len() as u64);
}
