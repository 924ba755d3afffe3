//! A stretch of the data goes through both the reduce-scatter and the all-gather before the next
//! starts, so it is read from memory once.

use smallvec::SmallVec;
use weightplane_base::Result;
use weightplane_tensor::{Outcome, Reduction};

use super::{Engine, FEW, SMALL, Shares, direct};
use crate::Algorithm;
use crate::topology::Team;

/// Cuts `data` into `places` parts. The first `owners` share its elements evenly, and the rest are empty.
fn cut(mut data: &mut [u8], size: usize, owners: usize, places: usize) -> SmallVec<[&mut [u8]; 8]> {
    let width = (data.len() / size).div_ceil(owners) * size;
    (0..places).map(|_| data.split_off_mut(..width.min(data.len())).unwrap_or_default()).collect()
}

impl Engine<'_> {
    /// `sums` is scratch space for the totals of this host.
    pub(crate) fn all_reduce(
        &mut self,
        reduction: Reduction,
        data: &mut [u8],
        sums: &mut Vec<u8>,
    ) -> Result<()> {
        let topology = self.topology;
        let (hosts, ranks) = (topology.hosts().len(), topology.ring.len());
        let algorithm = match self.algorithm {
            Algorithm::Auto if hosts == 1 || (topology.is_flat() && hosts <= FEW) => Algorithm::Direct,
            Algorithm::Auto if data.len() <= SMALL => Algorithm::Tree,
            Algorithm::Auto if hosts <= FEW => Algorithm::Direct,
            Algorithm::Auto => Algorithm::Ring,
            chosen => chosen,
        };
        if algorithm == Algorithm::Tree {
            self.reduce(reduction, data, topology.ring.ranks[0])?;
            return self.broadcast(data, topology.ring.ranks[0]);
        }
        let is_ring = algorithm == Algorithm::Ring;
        // Two ranks send no more bytes by swapping, but add twice as many. The order of the sum is the same.
        let most_to_swap = if ranks > 2 { SMALL / (ranks - 2) } else { 4 * SMALL };
        if topology.is_flat() && !is_ring && data.len() <= most_to_swap {
            let mut pieces = data.chunks_mut(topology.piece);
            return pieces.try_for_each(|piece| direct::swap(self.wire, &topology.ring, reduction, piece));
        }
        let piece = topology.piece / reduction.partial_size() * reduction.value_size();
        if topology.is_flat() {
            let mut stretches = data.chunks_mut(piece * ranks);
            return stretches
                .try_for_each(|stretch| self.among(&topology.ring, is_ring, reduction, None, stretch));
        }
        sums.resize(topology.piece * hosts, 0);
        let mut stretches = data.chunks_mut(piece * hosts * topology.lanes);
        stretches.try_for_each(|stretch| self.in_two_levels(is_ring, reduction, stretch, sums))
    }

    /// Each host totals its own ranks, so that one sum leaves it and not one for each rank.
    fn in_two_levels(
        &mut self,
        is_ring: bool,
        reduction: Reduction,
        data: &mut [u8],
        sums: &mut [u8],
    ) -> Result<()> {
        let (topology, size) = (self.topology, reduction.value_size());
        let local = &topology.local;
        let mut slices = cut(data, size, topology.lanes, local.len());
        let sums = &mut sums[..slices[local.own].len() / size * reduction.partial_size()];
        {
            let parts: SmallVec<[&[u8]; 8]> = slices.iter().map(|slice| &**slice).collect();
            let shares = Shares {
                reduction,
                parts: &parts,
                are_partial: false,
                is_in_place: false,
                outcome: Outcome::Partial,
            };
            self.reduce_scatter_among(local, false, shares, sums)?;
        }
        if let Some(lane) = &topology.lane {
            self.among(lane, is_ring, reduction, Some(sums), slices[local.own])?;
        }
        self.all_gather_among(local, false, None, &mut slices)
    }

    /// Leaves in `data` the team's total of `partials`, or else of `data` itself.
    fn among(
        &mut self,
        team: &Team,
        is_ring: bool,
        reduction: Reduction,
        partials: Option<&mut [u8]>,
        data: &mut [u8],
    ) -> Result<()> {
        let mut slices = cut(data, reduction.value_size(), team.len(), team.len());
        let own = std::mem::take(&mut slices[team.own]);
        {
            let partials =
                partials.map(|partials| cut(partials, reduction.partial_size(), team.len(), team.len()));
            let parts: SmallVec<[&[u8]; 8]> =
                partials.as_ref().unwrap_or(&slices).iter().map(|part| &**part).collect();
            let are_partial = partials.is_some();
            let shares = Shares {
                reduction,
                parts: &parts,
                are_partial,
                is_in_place: !are_partial,
                outcome: self.last(),
            };
            self.reduce_scatter_among(team, is_ring, shares, own)?;
        }
        slices[team.own] = own;
        self.all_gather_among(team, is_ring, None, &mut slices)
    }
}
