//! Saving, loading, averaging and collectives.

use std::collections::BTreeMap;

use weightplane::average::{self, AverageOptions, Weights};
use weightplane::collective::{Call, Launch};
use weightplane::{Device, Dtype, ErrorKind, Group, GroupOptions, LoadOptions, ReduceOp, Tensor};

use crate::support::{LIES, Lie, enter_context, gpu, matrix, noise, same_on_both, values};

/// Every way to lie, at sizes from nothing to over a pinned buffer.
fn model(seed: u64, device: Device) -> BTreeMap<String, Tensor> {
    let forms =
        [(Dtype::U8, [0, 4]), (Dtype::U8, [7, 3]), (Dtype::F64, [33, 65]), (Dtype::BF16, [1100, 2001])];
    let mut tensors = BTreeMap::new();
    for (dtype, shape) in forms {
        for lie in LIES {
            let bytes = noise(seed + tensors.len() as u64, dtype.byte_len(&shape).unwrap() as usize);
            tensors.insert(format!("{shape:?} {lie:?}"), matrix(dtype, shape, lie, &bytes, device));
        }
    }
    tensors
}

fn contents(tensors: &BTreeMap<String, Tensor>) -> Vec<Vec<u8>> {
    tensors.values().map(values).collect()
}

#[test]
fn tensors_that_are_still_being_written_are_saved_and_loaded() {
    same_on_both(|device| {
        let (folder, saved, mut filled) = (tempfile::tempdir().unwrap(), model(1, device), model(50, device));
        let path = folder.path().join("model.safetensors");
        weightplane::save(&saved, &path, &Default::default()).unwrap();
        let loaded = weightplane::load(&path, &LoadOptions { device, ..Default::default() }).unwrap();
        weightplane::load_into(&path, &mut filled, &Default::default()).unwrap();
        assert!(loaded.values().all(|tensor| tensor.device() == device));
        assert!(contents(&loaded) == contents(&saved) && contents(&filled) == contents(&saved));
        std::fs::read(path).unwrap()
    });
}

#[test]
fn a_gpu_that_is_not_there_is_named() {
    let _turn = gpu();
    let error = weightplane::load("unread", &LoadOptions { device: Device::cuda(99), ..Default::default() });
    let error = error.err().unwrap();
    assert!(error.kind() == ErrorKind::Unsupported && error.to_string().starts_with("there is no cuda:99"));
}

fn floats(factor: f32, lie: Lie, device: Device) -> Tensor {
    let bytes: Vec<_> = (0..3000u16).flat_map(|at| (f32::from(at) * factor).to_le_bytes()).collect();
    matrix(Dtype::F32, [30, 100], lie, &bytes, device)
}

#[test]
fn averages_and_diffs() {
    same_on_both(|device| {
        let clients = LIES.map(|lie| floats(lie as u8 as f32 + 0.1, lie, device));
        let weights = |index: usize| Weights::Tensors(vec![("w".into(), &clients[index])]);
        let (open, control) = (Default::default(), Default::default());
        let mean = average::average((0..4).map(weights), &AverageOptions::default(), &open).unwrap();
        let diff = average::diff(weights(3), weights(2), true, &open).unwrap();
        [mean, diff].map(|result| contents(&result.load(&control).unwrap()))
    });
}

#[test]
fn collectives_and_messages() {
    same_on_both(|device| {
        let run = |rank: usize| {
            enter_context();
            let launch = Launch {
                rank,
                size: 2,
                job: format!("{device}-{}", std::process::id()),
                ..Launch::default()
            };
            let group = Group::join(&launch, GroupOptions::default()).unwrap();
            let mut summed =
                [weightplane::set_aside(floats(rank as f32 + 1.0, LIES[3 * rank], device)).unwrap()];
            group.call(&Call::AllReduce { op: ReduceOp::Sum }, &[], &mut summed).unwrap();
            let mut gathered = [Lie::Packed, Lie::Pitched].map(|lie| floats(0.0, lie, device));
            group
                .call(&Call::AllGather, &[floats(rank as f32 + 5.0, Lie::Shifted, device)], &mut gathered)
                .unwrap();
            let message = floats(7.0 * rank as f32, Lie::Packed, device);
            let message = if rank == 1 {
                group.send_tensor(message, 0, 0)
            } else {
                group.recv_tensor(message, None, 0)
            };
            group.close().unwrap();
            [&summed[0], &gathered[0], &gathered[1], &message.unwrap().tensor].map(values)
        };
        let [own, other] = std::thread::scope(|scope| {
            [0, 1].map(|rank| scope.spawn(move || run(rank))).map(|it| it.join().unwrap())
        });
        assert!(own == other && own[0] == values(&floats(3.0, Lie::Packed, Device::Cpu)));
        own
    });
}
