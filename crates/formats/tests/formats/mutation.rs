//! The quick, seeded form of the fuzz targets: damaged files may be refused, but never panic.

use std::collections::BTreeMap;

use crate::memory::exercise;
use crate::support::*;

const ROUNDS: u64 = 3000;

fn mutate(original: &[u8], seed: u64) -> Vec<u8> {
    let mut bytes = original.to_vec();
    for edit in noise(6 * (1 + seed as usize % 3), seed).chunks(6) {
        let place = |high, low| usize::from(u16::from_be_bytes([high, low])) % original.len();
        let (at, from, value) = (place(edit[0], edit[1]), place(edit[2], edit[3]), edit[4]);
        let len = (1 + usize::from(value) % 8).min(original.len() - at.max(from));
        match edit[5] % 4 {
            0 => bytes[at] ^= 1 << (value % 8),
            1 => bytes[at] = value,
            2 => bytes[at..at + len].fill(0xff),
            _ => bytes.copy_within(from..from + len, at),
        }
    }
    bytes
}

/// What is read from each damaged form of the first of `files` that is not refused.
fn survivors(files: &[(&str, &[u8])]) -> Vec<BTreeMap<String, Vec<u8>>> {
    assert!(exercise(files).is_some());
    let attempt = |seed| {
        let damaged = mutate(files[0].1, seed);
        exercise(&[&[(files[0].0, &damaged[..])], &files[1..]].concat())
    };
    let survivors: Vec<_> = (0..ROUNDS).filter_map(attempt).collect();
    assert!((1..ROUNDS as usize).contains(&survivors.len()), "{} survive", survivors.len());
    survivors
}

#[test]
fn damage_to_a_format_with_crcs_never_changes_the_weights() {
    let metadata = fixture("torch/dcp/.metadata");
    for files in [
        &[("a.pt", &fixture("torch/zip.pt")[..])][..],
        &[("a.nemo", &fixture("torch/toy.nemo")[..4608])],
        &[("__0_0.distcp", &fixture("torch/dcp/__0_0.distcp")), (".metadata", &metadata)],
    ] {
        assert!(survivors(files).iter().all(|weights| *weights == fixture_weights()), "{}", files[0].0);
    }
}

#[test]
fn damage_to_the_other_formats_is_survived() {
    let weights = file_of("a.safetensors", &["a", "b"]);
    let index = br#"{"metadata": {"total_size": 8}, "weight_map": {"a": "part", "b": "part"}}"#;
    let data = fixture("torch/dcp/__0_0.distcp");
    for files in [
        &[("a.safetensors", &weights[..])][..],
        &[("model.safetensors.index.json", index), ("part", &weights)],
        &[("a.pt", &fixture("torch/legacy.pt"))],
        &[(".metadata", &fixture("torch/dcp/.metadata")), ("__0_0.distcp", &data)],
    ] {
        assert!(survivors(files).contains(&exercise(files).unwrap()), "{}", files[0].0);
    }
}
