//! The collectives, as steps on the wire. All work on bytes, a piece at a time.

mod all_reduce;
mod direct;
mod ring;
mod tree;

use std::ops::Range;

use smallvec::SmallVec;
use weightplane_base::Result;
use weightplane_tensor::{Operand, Outcome, Reduction};

use crate::Algorithm;
use crate::topology::{Team, Topology};
use crate::wire::{Step, Wire};

/// Up to this size, the number of steps matters more than the bytes.
const SMALL: usize = 32 << 10;
/// Up to this many ranks or hosts, each can talk to all the others.
const FEW: usize = 16;

type Operands<'a> = SmallVec<[Operand<'a>; 8]>;

/// What a call works with.
pub(crate) struct Engine<'a> {
    pub(crate) wire: &'a mut Wire,
    pub(crate) topology: &'a Topology,
    /// As the user set it.
    pub(crate) algorithm: Algorithm,
    /// One piece of partial values.
    pub(crate) carry: &'a mut [u8],
}

/// The inputs of a reduce-scatter: one part for each place in the team.
#[derive(Clone, Copy)]
pub(crate) struct Shares<'a> {
    pub(crate) reduction: Reduction,
    pub(crate) parts: &'a [&'a [u8]],
    pub(crate) are_partial: bool,
    /// Whether this rank's own part is in the output, and not in `parts`.
    pub(crate) is_in_place: bool,
    pub(crate) outcome: Outcome,
}

impl<'a> Shares<'a> {
    fn size(&self) -> usize {
        if self.are_partial { self.reduction.partial_size() } else { self.reduction.value_size() }
    }

    fn output_size(&self) -> usize {
        if self.outcome == Outcome::Partial {
            self.reduction.partial_size()
        } else {
            self.reduction.value_size()
        }
    }

    /// Runs of elements that cover the longest part, and each fit a piece as partial values.
    fn windows(&self, piece: usize, output: &[u8]) -> impl Iterator<Item = Range<usize>> + use<> {
        let longest = self.parts.iter().map(|part| part.len() / self.size()).max().unwrap_or(0);
        windows(longest.max(output.len() / self.output_size()), piece / self.reduction.partial_size())
    }

    fn part(&self, place: usize, window: &Range<usize>) -> &'a [u8] {
        &self.parts[place][clip(window, self.size(), self.parts[place].len())]
    }

    fn operand<'b>(&self, bytes: &'b [u8]) -> Operand<'b> {
        if self.are_partial { Operand::Partial(bytes) } else { Operand::Values(bytes) }
    }

    fn own(&self, team: &Team, window: &Range<usize>) -> Operand<'a> {
        if self.is_in_place { Operand::Output } else { self.operand(self.part(team.own, window)) }
    }
}

fn windows(len: usize, width: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len).step_by(width).map(move |start| start..len.min(start + width))
}

/// The bytes of a window of elements of `size`, within `len` bytes.
fn clip(window: &Range<usize>, size: usize, len: usize) -> Range<usize> {
    len.min(window.start * size)..len.min(window.end * size)
}

impl Engine<'_> {
    /// For calls where every rank has a part of up to `longest` bytes. They have no use for a tree.
    fn is_ring(&self, longest: usize) -> bool {
        let topology = self.topology;
        match self.algorithm {
            Algorithm::Ring => true,
            Algorithm::Direct => false,
            _ if topology.is_flat() => topology.hosts().len() > FEW,
            _ => longest > SMALL || topology.ring.len() > FEW,
        }
    }

    /// `parts` are by rank. Without `input`, this rank's is filled already.
    pub(crate) fn all_gather(&mut self, input: Option<&[u8]>, parts: &mut [&mut [u8]]) -> Result<()> {
        let team = &self.topology.ring;
        let mut placed: SmallVec<[_; 8]> =
            team.ranks.iter().map(|&rank| std::mem::take(&mut parts[rank])).collect();
        let is_ring = self.is_ring(placed.iter().map(|part| part.len()).max().unwrap_or(0));
        self.all_gather_among(team, is_ring, input, &mut placed)
    }

    /// `parts` are by rank.
    pub(crate) fn reduce_scatter(
        &mut self,
        reduction: Reduction,
        parts: &[&[u8]],
        output: &mut [u8],
    ) -> Result<()> {
        let team = &self.topology.ring;
        let placed: SmallVec<[_; 8]> = team.ranks.iter().map(|&rank| parts[rank]).collect();
        let shares = Shares {
            reduction,
            parts: &placed,
            are_partial: false,
            is_in_place: false,
            outcome: self.last(),
        };
        let is_ring = self.is_ring(placed.iter().map(|part| part.len()).max().unwrap_or(0));
        self.reduce_scatter_among(team, is_ring, shares, output)
    }

    /// Runs `step`, and copies this rank's part for itself. That comes last, as no other rank waits for it.
    pub(crate) fn run_beside_copy(
        &mut self,
        step: &mut Step<'_>,
        own: Option<(&[u8], &mut [u8])>,
    ) -> Result<()> {
        self.wire.run(step)?;
        own.into_iter().for_each(|(from, to)| to.copy_from_slice(from));
        Ok(())
    }

    fn last(&self) -> Outcome {
        Outcome::Final { contributions: self.topology.ring.len() }
    }

    fn all_gather_among(
        &mut self,
        team: &Team,
        is_ring: bool,
        input: Option<&[u8]>,
        parts: &mut [&mut [u8]],
    ) -> Result<()> {
        for window in windows(parts.iter().map(|part| part.len()).max().unwrap_or(0), self.topology.piece) {
            if let Some(input) = input {
                let own = clip(&window, 1, input.len());
                parts[team.own][own.clone()].copy_from_slice(&input[own]);
            }
            let mut pieces: SmallVec<[_; 8]> = parts
                .iter_mut()
                .map(|part| {
                    let len = part.len();
                    &mut part[clip(&window, 1, len)]
                })
                .collect();
            if is_ring {
                ring::all_gather(self.wire, team, &mut pieces)
            } else {
                direct::all_gather(self.wire, team, &mut pieces)
            }?;
        }
        Ok(())
    }

    fn reduce_scatter_among(
        &mut self,
        team: &Team,
        is_ring: bool,
        shares: Shares<'_>,
        output: &mut [u8],
    ) -> Result<()> {
        for window in shares.windows(self.topology.piece, output) {
            let own = clip(&window, shares.output_size(), output.len());
            if is_ring && team.len() > 1 {
                ring::reduce_scatter(self.wire, team, shares, &window, &mut output[own], self.carry)?;
            } else {
                direct::reduce_scatter(self.wire, team, shares, &window, &mut output[own])?;
            }
        }
        Ok(())
    }
}
