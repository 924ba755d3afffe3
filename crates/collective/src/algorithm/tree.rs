//! Calls with a root: pieces flow down a tree, or up it.

use smallvec::SmallVec;
use weightplane_base::Result;
use weightplane_tensor::{Operand, Outcome, Reduction};

use super::{Engine, Operands, SMALL, clip, windows};
use crate::Algorithm;
use crate::wire::Step;

impl Engine<'_> {
    /// In a chain each byte leaves each host once, and a tree has the fewest hops.
    fn shape(&self, len: usize) -> Algorithm {
        match self.algorithm {
            Algorithm::Auto if self.topology.hosts().len() == 1 => Algorithm::Direct,
            Algorithm::Auto if len <= SMALL => Algorithm::Tree,
            Algorithm::Auto => Algorithm::Ring,
            chosen => chosen,
        }
    }

    pub(crate) fn broadcast(&mut self, data: &mut [u8], root: usize) -> Result<()> {
        let branch = self.topology.branch(self.wire.rank(), root, self.shape(data.len()));
        for piece in data.chunks_mut(self.topology.piece) {
            if let Some(parent) = branch.parent {
                self.wire.run(Step::default().receive(parent, piece))?;
            }
            let mut step = Step::default();
            branch.children.iter().for_each(|&child| _ = step.send(child, piece));
            self.wire.run(&mut step)?;
        }
        Ok(())
    }

    /// Only the root's data changes. Each rank adds itself and its children in the order of their ranks.
    pub(crate) fn reduce(&mut self, reduction: Reduction, data: &mut [u8], root: usize) -> Result<()> {
        let (rank, shape) = (self.wire.rank(), self.shape(data.len()));
        let (narrow, wide) = (reduction.value_size(), reduction.partial_size());
        let branch = self.topology.branch(rank, root, shape);
        let is_leaf = |child| self.topology.branch(child, root, shape).children.is_empty();
        let mut children: SmallVec<[_; 8]> =
            branch.children.iter().map(|&child| (child, is_leaf(child))).collect();
        children.sort_unstable();

        for window in windows(data.len() / narrow, self.topology.piece / wide) {
            let piece = clip(&window, narrow, data.len());
            let piece = &mut data[piece];
            if let (Some(parent), true) = (branch.parent, children.is_empty()) {
                self.wire.run(Step::default().send(parent, piece))?;
                continue;
            }
            let mut step = Step::default();
            for &(child, is_leaf) in &children {
                step.hold(child, window.len() * if is_leaf { narrow } else { wide });
            }
            self.wire.run(&mut step)?;

            let held = |&(child, is_leaf): &(usize, bool)| {
                if is_leaf {
                    Operand::Values(self.wire.held(child))
                } else {
                    Operand::Partial(self.wire.held(child))
                }
            };
            let mut operands: Operands<'_> = children.iter().map(held).collect();
            let place = children.partition_point(|&(child, _)| child < rank);
            let Some(parent) = branch.parent else {
                operands.insert(place, Operand::Output);
                reduction.apply(&operands, piece, self.last());
                continue;
            };
            let carry = &mut self.carry[..window.len() * wide];
            operands.insert(place, Operand::Values(piece));
            reduction.apply(&operands, carry, Outcome::Partial);
            drop(operands);
            self.wire.run(Step::default().send(parent, carry))?;
        }
        Ok(())
    }
}
