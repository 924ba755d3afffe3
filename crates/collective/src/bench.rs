//! Times a collective, and reports it as nccl-tests does.

use std::time::Instant;

use serde::Serialize;
use weightplane_base::Result;
use weightplane_tensor::{Dtype, Pages, ReduceOp, cast};

use crate::error::{broken, usage};
use crate::{Group, Values, ValuesMut};

/// Each size is timed in this many batches of about this many seconds. The median batch counts.
const BATCHES: usize = 7;
const BATCH: f64 = 0.02;
/// Inputs repeat after this many elements, which divides no size of a piece.
const PERIOD: usize = 5;

/// What can be timed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
#[allow(missing_docs, reason = "each is the method of `Group` with that name")]
pub enum Collective {
    AllReduce,
    Reduce,
    Broadcast,
    AllGather,
    Gather,
    Scatter,
    ReduceScatter,
    AllToAll,
    Barrier,
    /// Each rank sends to its partner, and gets an answer of the same size.
    SendRecv,
}

/// The speed at one size.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Timing {
    /// Of the largest buffer on a rank.
    pub bytes: usize,
    /// For one call, on the slowest rank.
    pub seconds: f64,
    /// `bytes` over `seconds`.
    pub algorithm_bandwidth: f64,
    /// What each rank's link carries per second, which compares across numbers of ranks.
    pub bus_bandwidth: f64,
}

/// Checks one call on floats of `dtype`, and times more. Every rank must call this.
pub fn time(group: &Group, collective: Collective, dtype: Dtype, bytes: usize) -> Result<Timing> {
    use Collective::*;
    if !dtype.is_castable() {
        return Err(usage(format!("only floats can be timed, and {dtype} is not one")));
    }
    let (rank, ranks, size) = (group.rank(), group.size(), dtype.bits() as usize / 8);
    let parts = if matches!(collective, AllReduce | Reduce | Broadcast | SendRecv) { 1 } else { ranks };
    let part = if collective == Barrier { 0 } else { (bytes / size / parts).max(1) };
    let value = |rank: usize, index: usize| ((index + rank) % PERIOD) as f32 / 4.0;
    let total = |index: usize| (0..ranks).map(|rank| value(rank, index)).sum();
    let partner = Some(rank ^ 1).filter(|&partner| partner < ranks);

    let mut input = Pages::zeroed((part * parts * size) as u64)?;
    let mut output = Pages::zeroed(input.len() as u64)?;
    fill(dtype, &mut input, |index| value(rank, index));
    output.copy_from_slice(&input);
    let call = |output: &mut [u8]| {
        let (all, one) = (Values::new(dtype, &input[..]), Values::new(dtype, &input[..part * size]));
        let len = if matches!(collective, Scatter | ReduceScatter) { part * size } else { output.len() };
        let output = ValuesMut::new(dtype, &mut output[..len]);
        match (collective, partner) {
            (AllReduce, _) => group.all_reduce(output, ReduceOp::Sum),
            (Reduce, _) => group.reduce(output, 0, ReduceOp::Sum),
            (Broadcast, _) => group.broadcast(output, 0),
            (AllGather, _) => group.all_gather(one, output),
            (Gather, _) => group.gather(one, Some(output), 0),
            (Scatter, _) => group.scatter(Some(all), output, 0),
            (ReduceScatter, _) => group.reduce_scatter(all, output, ReduceOp::Sum),
            (AllToAll, _) => group.all_to_all(all, output),
            (Barrier, _) => group.barrier(),
            (SendRecv, Some(to)) if rank < to => {
                group.send(all, to, 0).and(group.recv(output, partner, 0).map(drop))
            }
            (SendRecv, Some(to)) => group.recv(output, partner, 0).and(group.send(all, to, 0)),
            (SendRecv, None) => Ok(()),
        }
    };

    call(&mut output)?;
    let filled = if matches!(collective, Scatter | ReduceScatter) { 1 } else { parts };
    for (from, found) in output.chunks((part * size).max(1)).take(filled).enumerate() {
        let mut expected = Pages::zeroed(found.len() as u64)?;
        fill(dtype, &mut expected, |index| match collective {
            Reduce | Gather if rank != 0 => value(rank, from * part + index),
            AllReduce | Reduce => total(index),
            ReduceScatter => total(rank * part + index),
            Scatter => value(0, rank * part + index),
            AllToAll => value(from, rank * part + index),
            SendRecv => value(partner.unwrap_or(rank), index),
            _ => value(from, index),
        });
        if *expected != *found {
            return Err(broken(format!(
                "rank {rank} got a wrong result from {collective:?} of {bytes} bytes"
            )));
        }
    }

    let mut batch = |calls: usize| {
        group.barrier()?;
        let started = Instant::now();
        (0..calls).try_for_each(|_| call(&mut output))?;
        let mut seconds = [started.elapsed().as_secs_f64() / calls as f64];
        group.all_reduce(&mut seconds, ReduceOp::Max).map(|()| seconds[0])
    };
    let calls = (BATCH / batch(3)?).clamp(1.0, 10_000.0) as usize;
    let mut batches = (0..BATCHES).map(|_| batch(calls)).collect::<Result<Vec<_>>>()?;
    batches.sort_by(f64::total_cmp);
    let (seconds, bytes, others) = (batches[BATCHES / 2], output.len(), (ranks - 1) as f64 / ranks as f64);
    let algorithm_bandwidth = bytes as f64 / seconds;
    let factor = match collective {
        AllReduce => 2.0 * others,
        Reduce | Broadcast => 1.0,
        SendRecv => 2.0,
        _ => others,
    };
    Ok(Timing { bytes, seconds, algorithm_bandwidth, bus_bandwidth: algorithm_bandwidth * factor })
}

fn fill(dtype: Dtype, bytes: &mut [u8], value: impl Fn(usize) -> f32) {
    let values: Vec<_> = (0..PERIOD * 256).map(value).collect();
    let mut pattern = vec![0; values.len() * dtype.bits() as usize / 8];
    // A total beyond an 8-bit float's range becomes here what it becomes in a reduction.
    let _ = cast(Dtype::F32, bytemuck::cast_slice(&values), dtype, &mut pattern);
    bytes.chunks_mut(pattern.len()).for_each(|chunk| chunk.copy_from_slice(&pattern[..chunk.len()]));
}
