//! Every rank passes pieces to the next, in one step less than there are ranks.

use std::ops::Range;

use weightplane_base::Result;
use weightplane_tensor::{Operand, Outcome};

use super::Shares;
use crate::topology::Team;
use crate::wire::{Step, Wire};

fn next_and_previous(team: &Team) -> (usize, usize) {
    (team.ranks[team.before(team.len() - 1)], team.ranks[team.before(1)])
}

pub(super) fn all_gather(wire: &mut Wire, team: &Team, pieces: &mut [&mut [u8]]) -> Result<()> {
    let (next, previous) = next_and_previous(team);
    for hop in 1..team.len() {
        let (known, new) = (std::mem::take(&mut pieces[team.before(hop - 1)]), &mut pieces[team.before(hop)]);
        wire.run(Step::default().send(next, known).receive(previous, new))?;
    }
    Ok(())
}

/// Each part starts at the rank after its owner. From the second hop on, it travels unrounded.
pub(super) fn reduce_scatter(
    wire: &mut Wire,
    team: &Team,
    shares: Shares<'_>,
    window: &Range<usize>,
    output: &mut [u8],
    carry: &mut [u8],
) -> Result<()> {
    let ((next, previous), wide) = (next_and_previous(team), shares.reduction.partial_size());
    let mut carried = 0;
    for hop in 1..team.len() {
        let place = team.before(hop + 1);
        let is_last = place == team.own;
        let count = if is_last {
            output.len() / shares.output_size()
        } else {
            shares.part(place, window).len() / shares.size()
        };
        let (sent, size) = if hop == 1 {
            (shares.part(team.before(1), window), shares.size())
        } else {
            (&carry[..carried], wide)
        };
        wire.run(Step::default().send(next, sent).hold(previous, count * size))?;

        let theirs = if hop == 1 {
            shares.operand(wire.held(previous))
        } else {
            Operand::Partial(wire.held(previous))
        };
        if is_last {
            shares.reduction.apply(&[theirs, shares.own(team, window)], output, shares.outcome);
        } else {
            carried = count * wide;
            let operands = [theirs, shares.operand(shares.part(place, window))];
            shares.reduction.apply(&operands, &mut carry[..carried], Outcome::Partial);
        }
    }
    Ok(())
}
