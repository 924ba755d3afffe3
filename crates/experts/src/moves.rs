use serde::Serialize;

use crate::{Cluster, EMPTY, Placement, Table};

/// Where the weights of a [`Move`] are nearest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    /// On a live GPU of the same node.
    SameNode,
    /// On a live GPU of another node.
    OtherNode,
    /// Only in host memory.
    Host,
}

/// One expert to copy into one slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Move {
    /// The row of the placement.
    pub layer: usize,
    /// The expert that arrives.
    pub expert: usize,
    /// The slot that it arrives in.
    pub slot: usize,
    /// That slot's GPU.
    pub gpu: usize,
    /// How far it travels.
    pub source: Source,
    /// Its slot in the old placement, which another move may overwrite.
    pub source_slot: Option<usize>,
    /// That slot's GPU.
    pub source_gpu: Option<usize>,
}

/// The moves that turn `old` into `new`. Of equally near sources, the one that has sent least is taken.
pub(crate) fn between(old: &Placement, new: &Placement, experts: usize, cluster: &Cluster) -> Vec<Move> {
    let (per_gpu, mut sent, mut moves) = (cluster.per_gpu(), vec![0usize; cluster.gpus], Vec::new());
    for (layer, (old, new)) in old.rows().zip(new.rows()).enumerate() {
        let holders = Table::of(old, experts);
        for slot in (0..new.len()).filter(|&slot| new[slot] != old[slot] && new[slot] != EMPTY) {
            let (expert, gpu) = (new[slot] as usize, slot / per_gpu);
            let distance = |from: usize| match cluster.node_of(from) == cluster.node_of(gpu) {
                true => Source::SameNode,
                false => Source::OtherNode,
            };
            let source_slot = (holders.slots_of(expert).iter().map(|&slot| slot as usize))
                .min_by_key(|slot| (distance(slot / per_gpu), sent[slot / per_gpu]));
            let source_gpu = source_slot.map(|slot| slot / per_gpu);
            source_gpu.inspect(|&from| sent[from] += 1);
            let source = source_gpu.map_or(Source::Host, distance);
            moves.push(Move { layer, expert, slot, gpu, source, source_slot, source_gpu });
        }
    }
    moves
}
