//! Finds the stack of layers whose name is most like a tensor's, in time linear in that name.

use std::collections::HashMap;

use crate::layers::{Layer, split_number};
use crate::role::Phase;

/// The stacks whose names start with the same parts. Layers are given by their positions.
#[derive(Clone, Copy)]
pub(crate) struct Stacks {
    /// The first layer, or if that only prepares the input, the first that does more.
    pub(crate) first: usize,
    first_prepares: bool,
    /// The first layer after any encoders and towers.
    pub(crate) first_main: Option<usize>,
    pub(crate) last: usize,
}

/// A trie of the stacks' names.
#[derive(Default)]
pub(crate) struct StackNames<'a> {
    /// The root is the first.
    nodes: Vec<Stacks>,
    children: HashMap<(usize, &'a str), usize>,
}

impl<'a> StackNames<'a> {
    /// `layers` are in the order in which they run.
    pub(crate) fn new(layers: &[Layer<'a>]) -> Self {
        let (mut names, mut first) = (Self::default(), 0);
        for stack in layers.chunk_by(|a, b| split_number(a.name).0 == split_number(b.name).0) {
            let name = split_number(stack[0].name).0;
            let phase = Phase::of(name);
            let first_main = (phase == Phase::Main).then_some(first);
            let own = Stacks {
                first,
                first_prepares: phase == Phase::Input,
                first_main,
                last: first + stack.len() - 1,
            };
            let mut node = 0;
            names.include(node, own);
            for part in name.split_terminator('.') {
                node = *names.children.entry((node, part)).or_insert(names.nodes.len());
                names.include(node, own);
            }
            first += stack.len();
        }
        names
    }

    fn include(&mut self, node: usize, later: Stacks) {
        let Some(stacks) = self.nodes.get_mut(node) else { return self.nodes.push(later) };
        if stacks.first_prepares && !later.first_prepares {
            (stacks.first, stacks.first_prepares) = (later.first, false);
        }
        stacks.first_main = stacks.first_main.or(later.first_main);
        stacks.last = later.last;
    }

    /// The stacks that share the most leading parts with `name`, unless there are none at all.
    pub(crate) fn most_like(&self, name: &str) -> Option<Stacks> {
        let mut node = 0;
        for part in name.split('.') {
            let Some(&child) = self.children.get(&(node, part)) else { break };
            node = child;
        }
        self.nodes.get(node).copied()
    }
}
