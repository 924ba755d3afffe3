//! What crosses the network.

use std::sync::atomic::Ordering::Relaxed;

use weightplane_formats::{OpenOptions, open};

use crate::memory::{folder, read_all};
use crate::support::*;

#[test]
fn a_file_is_cached_only_if_most_of_it_is_wanted() {
    let tensors = [("encoder.w".into(), byte_tensor(3 << 20, 1)), ("pooler.w".into(), byte_tensor(100, 2))];
    let file = written("model.safetensors", &tensors).unwrap();
    for (key, downloads) in [("pooler", 0), ("encoder", 1), ("", 1)] {
        let (location, traffic) = folder(&[("model.safetensors", &file)]);
        read_all(&open(&location, &OpenOptions { key: Some(key.into()), ..Default::default() }).unwrap())
            .unwrap();
        assert_eq!(traffic.downloads.load(Relaxed), downloads, "{key}");
    }
}

#[test]
fn a_transposed_view_is_fetched_once() {
    let (rows, columns) = (4100, 2500);
    let data = noise(rows * columns, 1);
    let storage = format!("(U\x07storagectorch\nByteStorage\nU\x010U\x03cpuI{}\nNtQ", data.len());
    let view =
        format!("ctorch._utils\n_rebuild_tensor\n({storage}I0\n(I{rows}\nI{columns}\nt(I1\nI{rows}\nttR");
    let mut file = legacy_file(view.as_bytes());
    file.truncate(file.len() - 16);
    file.extend([&(data.len() as u64).to_le_bytes(), &data[..]].concat());

    let (location, traffic) = folder(&[("model.pt", &file)]);
    let found = read_all(&open(&location, &OpenOptions::default()).unwrap()).unwrap();
    let expected = (0..data.len()).map(|at| data[at % columns * rows + at / columns]);
    assert!(found["tensor"].iter().copied().eq(expected));
    assert!(traffic.bytes.load(Relaxed) < file.len() as u64 * 11 / 10);
}
