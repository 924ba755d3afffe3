//! Flattens nested dicts, lists and tuples into items with dotted names.

use std::borrow::Cow;
use std::collections::HashMap;

use smallvec::SmallVec;
use weightplane_base::Result;

use super::view::is_tensor;
use crate::pickle::{Pickle, Value};
use crate::select::Item;
use crate::{TorchError, limits};

/// The name of what a file holds, if that is not a container.
const ROOT_NAME: &str = "tensor";

/// The tensors in `pickle`, and the largest things beside them that hold none.
pub(super) fn flatten<'a>(pickle: &'a Pickle<'_>, path: &str) -> Result<Vec<Item<Value<'a>>>> {
    let root = pickle.root();
    let mut tree = Tree {
        path,
        most_items: limits::unfolded_items(pickle.len),
        states: HashMap::new(),
        items: Vec::new(),
    };
    if children(root).is_none() {
        tree.add(root, ROOT_NAME, &[]);
        return Ok(tree.items);
    }
    // Measured first, since a few bytes can unfold into more items than any memory holds.
    let size = tree.measure(root, 0)?;
    limits::unfolded_name_bytes(pickle.len).check(path, size.name_bytes)?;
    tree.items.reserve(size.items as usize);
    tree.unfold(root, &mut String::new(), &mut Vec::new())?;
    Ok(tree.items)
}

type Children<'a> = Box<dyn Iterator<Item = (Cow<'a, str>, Value<'a>)> + 'a>;

/// What a container holds, by key. A key that has no plain spelling is named by its position.
fn children(value: Value<'_>) -> Option<Children<'_>> {
    if let Some(pairs) = value.pairs() {
        return Some(Box::new(pairs.enumerate().map(|(index, (key, child))| {
            (key.key_text().unwrap_or_else(|| format!("#{index}").into()), child)
        })));
    }
    Some(Box::new(value.items()?.enumerate().map(|(index, child)| (index.to_string().into(), child))))
}

/// What a container unfolds into.
#[derive(Clone, Copy, Default)]
struct Size {
    has_tensors: bool,
    items: u64,
    name_bytes: u64,
}

enum State {
    Measuring { contains_itself: bool },
    Measured(Size),
}

struct Tree<'a, 'p> {
    path: &'p str,
    most_items: limits::Limit,
    /// Of each container, by its identity.
    states: HashMap<u32, State>,
    items: Vec<Item<Value<'a>>>,
}

impl<'a> Tree<'a, '_> {
    fn measure(&mut self, value: Value<'a>, depth: u64) -> Result<Size> {
        let Some(children) = children(value) else {
            return Ok(Size { has_tensors: is_tensor(value), items: 1, name_bytes: 0 });
        };
        match self.states.get_mut(&value.identity()) {
            Some(State::Measured(size)) => return Ok(*size),
            Some(State::Measuring { contains_itself }) => {
                *contains_itself = true;
                return Ok(Size::default());
            }
            None => limits::NESTING.check(self.path, depth)?,
        }
        limits::ITEMS.check(self.path, self.states.len() as u64)?;
        self.states.insert(value.identity(), State::Measuring { contains_itself: false });
        let mut size = Size::default();
        for (key, child) in children {
            let inner = self.measure(child, depth + 1)?;
            let (items, name_bytes) =
                if inner.has_tensors { (inner.items, inner.name_bytes) } else { (1, 0) };
            let own_key = items.saturating_mul(key.len() as u64 + 1);
            size.has_tensors |= inner.has_tensors;
            size.items = size.items.saturating_add(items);
            size.name_bytes = size.name_bytes.saturating_add(name_bytes).saturating_add(own_key);
            // A container with no tensors is one item, unless it is the root.
            if size.has_tensors || depth == 0 {
                self.most_items.check(self.path, size.items)?;
            }
        }
        match self.states.insert(value.identity(), State::Measured(size)) {
            Some(State::Measuring { contains_itself: true }) if size.has_tensors => {
                Err(TorchError::Cycle { path: self.path.into() }.into())
            }
            _ => Ok(size),
        }
    }

    /// `name` is empty or ends in a dot, and is left as it was.
    fn unfold(&mut self, container: Value<'a>, name: &mut String, ends: &mut Vec<usize>) -> Result<()> {
        limits::NESTING.check(self.path, ends.len() as u64)?;
        let prefix = name.len();
        for (key, child) in children(container).into_iter().flatten() {
            name.push_str(&key);
            if matches!(self.states.get(&child.identity()), Some(State::Measured(size)) if size.has_tensors) {
                ends.push(name.len());
                name.push('.');
                self.unfold(child, name, ends)?;
                ends.pop();
            } else {
                self.add(child, name, ends);
            }
            name.truncate(prefix);
        }
        Ok(())
    }

    fn add(&mut self, value: Value<'a>, name: &str, ends: &[usize]) {
        let containers = SmallVec::from_slice(ends);
        self.items.push(Item { name: name.into(), containers, is_tensor: is_tensor(value), payload: value });
    }
}
