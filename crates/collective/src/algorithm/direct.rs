//! Every rank talks to every other, in one step.

use std::ops::Range;

use weightplane_base::Result;
use weightplane_tensor::{Operand, Outcome, Reduction};

use super::{Operands, Shares};
use crate::topology::Team;
use crate::wire::{Step, Wire};

pub(super) fn all_gather(wire: &mut Wire, team: &Team, pieces: &mut [&mut [u8]]) -> Result<()> {
    let (mut step, own) = (Step::default(), &*std::mem::take(&mut pieces[team.own]));
    for place in team.others() {
        step.send(team.ranks[place], own).receive(team.ranks[place], std::mem::take(&mut pieces[place]));
    }
    wire.run(&mut step)
}

pub(super) fn reduce_scatter(
    wire: &mut Wire,
    team: &Team,
    shares: Shares<'_>,
    window: &Range<usize>,
    output: &mut [u8],
) -> Result<()> {
    let (mut step, len) = (Step::default(), output.len() / shares.output_size() * shares.size());
    for place in team.others() {
        step.send(team.ranks[place], shares.part(place, window)).hold(team.ranks[place], len);
    }
    wire.run(&mut step)?;
    let operands = in_order(team, shares.own(team, window), |rank| shares.operand(wire.held(rank)));
    shares.reduction.apply(&operands, output, shares.outcome);
    Ok(())
}

/// An all-reduce of one piece in one step: every rank gets all of it from every other.
pub(super) fn swap(wire: &mut Wire, team: &Team, reduction: Reduction, piece: &mut [u8]) -> Result<()> {
    let mut step = Step::default();
    for place in team.others() {
        step.send(team.ranks[place], piece).hold(team.ranks[place], piece.len());
    }
    wire.run(&mut step)?;
    drop(step);
    let operands = in_order(team, Operand::Output, |rank| Operand::Values(wire.held(rank)));
    reduction.apply(&operands, piece, Outcome::Final { contributions: team.len() });
    Ok(())
}

fn in_order<'a>(team: &Team, own: Operand<'a>, from: impl Fn(usize) -> Operand<'a>) -> Operands<'a> {
    team.ranks
        .iter()
        .enumerate()
        .map(|(place, &rank)| if place == team.own { own } else { from(rank) })
        .collect()
}
