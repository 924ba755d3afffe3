//! A pass that reads its slots on its own stream while the experts move.

use std::collections::BTreeMap;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys;
use weightplane::experts::{Balancer, BalancerOptions, Cluster, Holder, Policy, Switches};
use weightplane::{Buffer, Control, Device, Dtype, ErrorKind, Tensor};
use weightplane_cuda::{HostMemory, allocate};

use crate::support::{LIES, Lie, counts, gpu, matrix, queue_copy, raw_stream, run_ahead, values};

const LAYERS: usize = 2;
const EXPERTS: usize = 6;
/// All ranks' slots. This is rank 1 of 2, and the other's picks are taken to be the same.
const SLOTS: usize = 10;
const SHAPE: [u64; 2] = [5, 300];
const PICKS: u64 = 1300;

fn sum(values: &mut [i64]) -> weightplane::Result<()> {
    values.iter_mut().for_each(|value| *value *= 2);
    Ok(())
}

fn host_weight(value: usize, is_pinned: bool, device: Device) -> Tensor {
    let len = SHAPE[0] * SHAPE[1];
    let mut memory = HostMemory::zeroed(len, if is_pinned { device } else { Device::Cpu }).unwrap();
    memory.iter_mut().enumerate().for_each(|(at, byte)| *byte = (at + value * 31) as u8);
    // SAFETY: the buffer is the memory's only owner.
    let buffer =
        unsafe { Buffer::from_raw(memory.as_mut_ptr(), len as usize, Device::Cpu, Arc::new(memory)) };
    Tensor::new(Dtype::U8, &SHAPE, buffer).unwrap()
}

fn like(tensor: &Tensor, buffer: Buffer) -> Tensor {
    Tensor::strided(tensor.dtype(), tensor.shape(), tensor.strides(), buffer).unwrap()
}

fn blank(tensor: &Tensor) -> Tensor {
    like(tensor, allocate(tensor.buffer().len() as u64, tensor.device()).unwrap())
}

/// The favourite expert changes every few steps, and some ids are no expert's.
fn picks(step: usize, layer: usize, device: Device) -> Tensor {
    let id = |at: i64| if at % 3 > 0 { ((step / 3 + layer) % EXPERTS) as i64 } else { at / 3 % 8 - 1 };
    let (dtype, width) = [(Dtype::I32, 4), (Dtype::I64, 8)][layer];
    let bytes: Vec<_> =
        (0..PICKS as i64).flat_map(|at| id(at).to_le_bytes().into_iter().take(width)).collect();
    matrix(dtype, [PICKS / 4, 4], Lie::Packed, &bytes, device)
}

/// One layer's tensors. A pass copies the slots to `seen`.
struct Layer {
    slots: Vec<Tensor>,
    seen: Vec<Tensor>,
    picks: Tensor,
    routed: Tensor,
}

struct Model {
    balancer: Balancer,
    layers: Vec<Layer>,
}

impl Model {
    fn new(device: Device, is_pinned: bool) -> Self {
        let policy = Policy { decay: 0.3, ..Policy::default() };
        let options = BalancerOptions {
            layers: LAYERS,
            experts: EXPERTS,
            cluster: Cluster::new(2, SLOTS),
            policy,
            rank: 1,
            ..Default::default()
        };
        let (mut balancer, mut layers) = (Balancer::new(options).unwrap(), Vec::new());
        for layer in 0..LAYERS {
            let slots =
                (0..SLOTS / 2).map(|slot| matrix(Dtype::U8, SHAPE, LIES[slot % 4], &[0; 1500], device));
            let (slots, picks): (Vec<_>, _) = (slots.collect(), picks(0, layer, device));
            for (slot, tensor) in slots.iter().enumerate() {
                // SAFETY: the pass reads the slot only while its layer is entered.
                let lent = like(tensor, unsafe { tensor.buffer().alias_on(device) });
                balancer.register(layer, "w", Holder::Slot(slot), lent).unwrap();
            }
            for expert in 0..EXPERTS {
                balancer
                    .register(layer, "w", Holder::Expert(expert), host_weight(expert, is_pinned, device))
                    .unwrap();
            }
            layers.push(Layer {
                seen: slots.iter().map(blank).collect(),
                slots,
                routed: blank(&picks),
                picks,
            });
        }
        balancer.start(&mut sum).unwrap();
        Self { balancer, layers }
    }

    fn pass(&mut self) {
        for (index, Layer { slots, seen, picks, routed }) in self.layers.iter_mut().enumerate() {
            self.balancer.enter(index, &Control::default()).unwrap();
            self.balancer.route_into(index, picks, routed).unwrap();
            slots.iter().zip(&*seen).for_each(|(slot, seen)| queue_copy(slot.buffer(), seen.buffer()));
            self.balancer.leave(index).unwrap();
        }
    }

    fn capture(&mut self, device: Device) -> sys::CUgraphExec {
        let (stream, mut graph, mut runnable) = (raw_stream(device), null_mut(), null_mut());
        // SAFETY: the stream is live, and each call writes one handle.
        unsafe {
            sys::cuStreamBeginCapture_v2(stream, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)
                .result()
                .unwrap();
            self.pass();
            sys::cuStreamEndCapture(stream, &mut graph).result().unwrap();
            sys::cuGraphInstantiateWithFlags(&mut runnable, graph, 0).result().unwrap();
        }
        runnable
    }
}

/// What each pass saw and routed, the loads, and the number of copies.
fn serve(device: Device, is_pinned: bool, is_graph: bool) -> (Vec<Vec<u8>>, Vec<f64>, u64) {
    let (mut model, control) = (Model::new(device, is_pinned), Control::default());
    let (mut graph, mut record) = (None, Vec::new());
    for step in 0..18 {
        if step == 11 {
            let named = BTreeMap::from([(
                "w".into(),
                (50..50 + EXPERTS).map(|it| host_weight(it, is_pinned, device)).collect(),
            )]);
            model.balancer.refresh(Some(BTreeMap::from([(1, named)]))).unwrap();
        }
        graph = graph.or_else(|| (is_graph && step == 2).then(|| model.capture(device)));
        let next: Vec<_> = (0..LAYERS).map(|layer| picks(step, layer, device)).collect();
        model
            .layers
            .iter()
            .zip(&next)
            .for_each(|(layer, next)| queue_copy(next.buffer(), layer.picks.buffer()));
        model.balancer.begin(step as u64, Switches { statistics: step % 4 != 3, updates: true }).unwrap();
        match graph.filter(|_| step != 7) {
            // SAFETY: all that the graph uses is alive.
            Some(graph) => unsafe { sys::cuGraphLaunch(graph, raw_stream(device)) }.result().unwrap(),
            None => model.pass(),
        }
        model.balancer.end(step as u64, &mut sum, &control).unwrap();
        // Lets the updater queue its copies before the pass is looked at.
        model.balancer.copied(&control).unwrap();
        record.extend(
            model.layers.iter().flat_map(|layer| layer.seen.iter().chain([&layer.routed])).map(values),
        );
        // Freeing them would wait for the side stream too.
        std::mem::forget(next);
    }
    let loads = model.balancer.loads().unwrap().steps().flatten().copied().collect();
    (record, loads, model.balancer.copied(&control).unwrap().1)
}

#[test]
fn passes_and_replays_see_what_a_pass_on_the_host_does() {
    let (device, _turn) = gpu();
    let expected = serve(Device::Cpu, false, false);
    assert!(expected.2 >= 4 * SHAPE[0] * SHAPE[1]);
    for case in 0..8 {
        let [is_early, is_pinned, is_graph] = [1, 2, 4].map(|bit| case & bit != 0);
        run_ahead(is_early);
        assert!(
            serve(device, is_pinned, is_graph) == expected,
            "early {is_early}, pinned {is_pinned}, graph {is_graph}"
        );
    }
}

#[test]
fn experts_move_only_after_a_backward_pass_that_is_queued() {
    let (device, _turn) = gpu();
    run_ahead(true);
    let (mut model, control, mut moves) = (Model::new(device, true), Control::default(), 0);
    for step in 0..6 {
        for (index, layer) in model.layers.iter_mut().enumerate() {
            layer.picks = picks(3 * step as usize, index, device);
        }
        model.balancer.begin(2 * step, Switches { statistics: true, updates: false }).unwrap();
        model.pass();
        model.balancer.end(2 * step, &mut sum, &control).unwrap();
        let slots = || model.layers.iter().flat_map(|layer| &layer.slots);
        let (before, read): (Vec<_>, Vec<_>) = slots().map(|slot| (values(slot), blank(slot))).unzip();
        slots().zip(&read).for_each(|(slot, read)| queue_copy(slot.buffer(), read.buffer()));
        model.balancer.begin(2 * step + 1, Switches { statistics: false, updates: true }).unwrap();
        model.balancer.end(2 * step + 1, &mut sum, &control).unwrap();
        moves = model.balancer.copied(&control).unwrap().1;
        assert!(read.iter().map(values).eq(before));
    }
    assert!(moves > 0);
}

#[test]
fn a_pass_does_not_wait_for_the_gpu() {
    let (device, _turn) = gpu();
    let (mut model, before) = (Model::new(device, true), counts());
    model.balancer.begin(0, Switches { statistics: false, updates: false }).unwrap();
    model.pass();
    model.balancer.end(0, &mut sum, &Control::default()).unwrap();
    assert_eq!(counts(), before);
}

#[test]
fn slots_share_a_device_and_experts_are_on_the_host() {
    let (device, _turn) = gpu();
    let options =
        BalancerOptions { layers: 1, experts: 2, cluster: Cluster::new(1, 2), ..Default::default() };
    let (mut balancer, on) =
        (Balancer::new(options).unwrap(), |device| matrix(Dtype::U8, [1, 1], Lie::Packed, &[0], device));
    assert_eq!(
        balancer.register(0, "w", Holder::Expert(0), on(device)).unwrap_err().kind(),
        ErrorKind::Unsupported
    );
    for (index, device) in [device, Device::Cpu].into_iter().enumerate() {
        balancer.register(0, "w", Holder::Slot(index), on(device)).unwrap();
        balancer.register(0, "w", Holder::Expert(index), on(Device::Cpu)).unwrap();
    }
    assert!(balancer.start(&mut sum).unwrap_err().to_string().contains("both cuda:0 and cpu"));
}
