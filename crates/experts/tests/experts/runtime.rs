//! Ranks as threads, whose slots are checked in every pass while the experts move.

use std::collections::BTreeMap;
use std::sync::{Arc, Barrier, Mutex};
use std::thread;

use weightplane_base::{Control, Result};
use weightplane_experts::{
    Balancer, BalancerOptions, Cluster, Holder, Loads, Policy, ReplayOptions, Switches, replay,
};
use weightplane_tensor::{Buffer, Device, Dtype, Tensor};

const RANKS: usize = 3;
const LAYERS: usize = 3;
const EXPERTS: usize = 8;
const LOCAL: usize = 4;
const STEPS: usize = 24;
/// A weight's rows, their bytes, and a slot's pitch.
const SIZE: (usize, usize, usize) = (64, 100, 128);
const PADDING: u8 = 0xee;

/// One slot's memory, which the test reads as a forward pass would.
struct Slot(Arc<Buffer>);

impl Slot {
    fn new() -> (Self, Tensor) {
        let (rows, width, pitch) = SIZE;
        let memory = Arc::new(Buffer::from(vec![PADDING; rows * pitch]));
        // SAFETY: the span is inside the memory, which the test reads only while its layer is entered.
        let buffer = unsafe {
            Buffer::from_raw(memory.as_ptr(), (rows - 1) * pitch + width, Device::Cpu, memory.clone())
        };
        let tensor =
            Tensor::strided(Dtype::U8, &[rows as u64, width as u64], Some(&[pitch as u64, 1]), buffer);
        (Self(memory), tensor.unwrap())
    }

    fn holds(&self, value: u8) -> bool {
        let row = [vec![value; SIZE.1], vec![PADDING; SIZE.2 - SIZE.1]].concat();
        self.0.host().unwrap().chunks(SIZE.2).all(|each| each == row)
    }
}

fn weight(value: usize) -> Tensor {
    Tensor::new(Dtype::U8, &[SIZE.0 as u64, SIZE.1 as u64], vec![value as u8; SIZE.0 * SIZE.1]).unwrap()
}

/// The favourite expert changes every few steps.
fn picks(step: usize, layer: usize, rank: usize) -> Vec<i32> {
    (0..600)
        .map(|at| if at % 2 == 0 { step / 5 + layer } else { at / 2 * (rank + 1) } % EXPERTS)
        .map(|id| id as i32)
        .collect()
}

fn settings() -> (Cluster, Policy) {
    (
        Cluster::new(RANKS, RANKS * LOCAL),
        Policy { decay: 0.5, updates_per_iteration: 2, warmup: 2, ..Policy::default() },
    )
}

/// Gives the rows that each pass used, and the experts copied.
fn run_rank(
    rank: usize,
    sum: &mut dyn FnMut(&mut [i64]) -> Result<()>,
) -> Result<(Vec<Vec<i32>>, u64, bool)> {
    let ((cluster, policy), control) = (settings(), Control::default());
    let mut balancer = Balancer::new(BalancerOptions {
        layers: LAYERS,
        experts: EXPERTS,
        cluster,
        policy,
        rank,
        ..Default::default()
    })?;
    let mut slots = Vec::new();
    for layer in 0..LAYERS {
        for slot in 0..LOCAL {
            let (memory, tensor) = Slot::new();
            slots.push(memory);
            balancer.register(layer, "weight", Holder::Slot(slot), tensor)?;
        }
        (0..EXPERTS).try_for_each(|expert| {
            balancer.register(layer, "weight", Holder::Expert(expert), weight(expert))
        })?;
    }
    balancer.start(sum)?;
    // A rank that panicked would leave the others waiting, so the verdict is returned.
    let (mut rows, mut is_right) = (Vec::new(), true);
    for step in 0..STEPS {
        if step == STEPS / 2 {
            let named = BTreeMap::from([("weight".into(), (100..100 + EXPERTS).map(weight).collect())]);
            balancer.refresh(Some(BTreeMap::from([(1, named)])))?;
        }
        balancer.begin(step as u64, Switches::default())?;
        for layer in 0..LAYERS {
            balancer.enter(layer, &control)?;
            let (row, picks) = (balancer.row(layer, &control)?.to_vec(), picks(step, layer, rank));
            let base = if layer == 1 && step >= STEPS / 2 { 100 } else { 0 };
            is_right &= (0..LOCAL)
                .all(|slot| slots[layer * LOCAL + slot].holds(base + row[rank * LOCAL + slot] as u8));
            let bytes: Vec<_> = picks.iter().flat_map(|id| id.to_le_bytes()).collect();
            let routed = balancer.route(layer, &Tensor::new(Dtype::I32, &[picks.len() as u64], bytes)?)?;
            is_right &= routed
                .bytes()?
                .as_chunks()
                .0
                .iter()
                .map(|&slot| row[i32::from_le_bytes(slot) as usize])
                .eq(picks);
            balancer.leave(layer)?;
            rows.push(row);
        }
        balancer.end(step as u64, sum, &control)?;
    }
    Ok((rows, balancer.copied(&control)?.0, is_right))
}

#[test]
fn ranks_switch_together_and_as_a_replay_says() {
    let (posted, barrier) = (Mutex::new(vec![Vec::new(); RANKS]), Barrier::new(RANKS));
    let results = thread::scope(|scope| {
        let (posted, barrier) = (&posted, &barrier);
        let start = |rank: usize| {
            let mut sum = move |values: &mut [i64]| {
                posted.lock().unwrap()[rank] = values.to_vec();
                barrier.wait();
                let all = posted.lock().unwrap().clone();
                values
                    .iter_mut()
                    .enumerate()
                    .for_each(|(at, value)| *value = all.iter().map(|each| each[at]).sum());
                barrier.wait();
                Ok(())
            };
            scope.spawn(move || run_rank(rank, &mut sum).unwrap())
        };
        [0, 1, 2].map(start).map(|rank| rank.join().unwrap())
    });
    let (_, copies, is_right) = results[0];
    assert!(is_right && copies > 10);
    assert!(results.iter().all(|each| *each == results[0]));

    let mut counts = vec![0.0; STEPS * LAYERS * EXPERTS];
    for (at, counts) in counts.chunks_mut(EXPERTS).enumerate() {
        (0..RANKS)
            .flat_map(|rank| picks(at / LAYERS, at % LAYERS, rank))
            .for_each(|id| counts[id as usize] += 1.0);
    }
    let trace = Loads::new(&[STEPS, LAYERS, EXPERTS].map(|extent| extent as u64), counts).unwrap();
    let (cluster, policy) = settings();
    assert_eq!(
        replay(&trace, &ReplayOptions { cluster, policy, ..Default::default() }).unwrap().copies,
        copies
    );
}

#[test]
fn slots_can_be_read_without_unsafe_code() -> Result<()> {
    let options =
        BalancerOptions { layers: 1, experts: 2, cluster: Cluster::new(1, 2), ..Default::default() };
    let (mut balancer, control) = (Balancer::new(options)?, Control::default());
    for index in 0..2 {
        balancer.register(0, "weight", Holder::Slot(index), weight(9))?;
        balancer.register(0, "weight", Holder::Expert(index), weight(index))?;
    }
    balancer.start(&mut |_| Ok(()))?;
    assert_eq!(balancer.slot(0, "weight", 1, &control)?.bytes()?, weight(1).bytes()?);
    assert!(
        balancer.slot(0, "weight", 2, &control).is_err() && balancer.slot(0, "scale", 0, &control).is_err()
    );
    Ok(())
}
