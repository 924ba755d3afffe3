use std::collections::BTreeMap;
use std::sync::Arc;

use weightplane::patch::{self, Patch};
use weightplane::{Device, Dtype, ErrorKind, Tensor};

use crate::support::{LIES, Lie, counts, gpu, matrix, noise, same_on_both, values};

/// Noise in which one byte in `rarity` has changed at each step.
pub(crate) fn trained(len: usize, rarity: u64, step: u64) -> Vec<u8> {
    let mut bytes = noise(len as u64, len);
    for step in 1..=step {
        for dice in noise(step, len.div_ceil(rarity as usize) * 8).as_chunks().0 {
            let dice = u64::from_le_bytes(*dice);
            bytes[dice as usize % len] ^= 1 << (dice >> 62);
        }
    }
    bytes
}

/// Tiles around each of the hash's boundaries, in every width, from unchanged to mostly changed.
fn model(step: u64, device: Device) -> BTreeMap<String, Tensor> {
    let short =
        [1, 240, 241, 256, 1023, 1024, 1025, 1088, 2048, 5001].map(|len| (Dtype::F8E4M3, [1, len], 100));
    let others = [
        (Dtype::BF16, [300, 1001], 150),
        (Dtype::BF16, [256, 512], 5000),
        (Dtype::BF16, [70, 99], 12),
        (Dtype::BF16, [70, 100], 1),
        (Dtype::F16, [65, 130], 60),
        (Dtype::F32, [301, 257], 200),
        (Dtype::C64, [30, 50], 90),
        (Dtype::I32, [40, 40], 70),
        (Dtype::F64, [50, 50], 80),
    ];
    let mut tensors = BTreeMap::new();
    for (index, (dtype, shape, rarity)) in short.into_iter().chain(others).enumerate() {
        let bytes = |step| trained(dtype.byte_len(&shape).unwrap() as usize, rarity, step);
        let lie = |shift| LIES[(index + shift) % 4];
        tensors.insert(
            format!("{index} changed"),
            matrix(dtype, shape, lie(step as usize), &bytes(step), device),
        );
        tensors.insert(format!("{index} idle"), matrix(dtype, shape, lie(2), &bytes(0), device));
    }
    tensors
}

fn contents(tensors: &BTreeMap<String, Tensor>) -> Vec<Vec<u8>> {
    tensors.values().map(values).collect()
}

fn opened(bytes: &[u8]) -> Arc<Patch> {
    Patch::from_bytes(bytes.to_vec()).unwrap().into()
}

#[test]
fn a_patch_has_the_same_bytes_and_result() {
    same_on_both(|device| {
        let (new, mut replica) = (model(1, device), model(0, device));
        let bytes = patch::make(&model(0, device), &new, &Default::default()).unwrap();
        patch::apply(&mut replica, &opened(&bytes), &Default::default()).unwrap();
        assert!(contents(&replica) == contents(&new));
        bytes
    });
}

#[test]
fn a_refused_patch_changes_nothing() {
    let bytes = patch::make(&model(0, Device::Cpu), &model(1, Device::Cpu), &Default::default()).unwrap();
    let mut damaged = bytes.clone();
    damaged[bytes.len() / 2] ^= 4;
    same_on_both(|device| {
        [
            (1, &bytes, ErrorKind::Mismatch),
            (2, &bytes, ErrorKind::Mismatch),
            (0, &damaged, ErrorKind::Corrupt),
        ]
        .map(|(step, bytes, kind)| {
            let mut replica = model(step, device);
            let error = patch::apply(&mut replica, &opened(bytes), &Default::default()).unwrap_err();
            assert_eq!(error.kind(), kind, "{error}");
            assert!(contents(&replica) == contents(&model(step, Device::Cpu)));
        })
    });
}

#[test]
fn only_the_changes_cross_the_link() {
    const BYTES: usize = 4 << 20;
    let (device, _turn) = gpu();
    let version = |step| {
        let tensor = matrix(Dtype::BF16, [1024, 2048], Lie::Packed, &trained(BYTES, 200, step), device);
        BTreeMap::from([("w".to_owned(), tensor)])
    };
    let (mut replica, new, before) = (version(0), version(1), counts());
    let bytes = patch::make(&replica, &new, &Default::default()).unwrap();
    patch::apply(&mut replica, &opened(&bytes), &Default::default()).unwrap();
    // 8 bytes for each change: out once, and in for the check and for the write.
    assert!(before.zip(counts()).is_none_or(|(before, after)| after[0] - before[0] < BYTES as u64 / 7));
    assert!(contents(&replica) == contents(&new));
}
