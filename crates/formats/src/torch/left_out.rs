//! Looks for weights in the values that are not read: modules, arrays and other objects.

use weightplane_base::Result;

use super::TorchError;
use super::view::is_tensor;
use crate::pickle::{Pickle, Value};
use crate::select::{Selection, WRAPPERS, is_training_state};

/// Fails if the weights are in a value that cannot be read. What is beside them, such as an
/// optimizer's tensors, would be taken in their place.
pub(super) fn check_weights_found(
    saved: &Pickle<'_>,
    selection: &Selection<Value<'_>>,
    path: &str,
) -> Result<()> {
    if !selection.key.is_empty() && !is_training_state(&selection.key) {
        return Ok(());
    }
    let mut search = Search::new(saved, is_module);
    if let Some(module) = selection.others.iter().find_map(|&(_, value)| search.find(value)) {
        return Err(TorchError::PickledModule {
            path: path.into(),
            class: module.kind().unwrap_or_default(),
        }
        .into());
    }
    let is_wrapper = |name: &str| name.rsplit('.').next().is_some_and(|key| WRAPPERS.contains(&key));
    match selection.others.iter().find(|(name, _)| is_wrapper(name)) {
        Some((key, _)) if !selection.tensors.is_empty() => {
            Err(TorchError::UnreadableWeights { path: path.into(), key: key.clone() }.into())
        }
        _ => Ok(()),
    }
}

/// What is left out and may be weights: tensors beside the chosen key, and values that hold arrays
/// or tensors that cannot be read.
pub(super) fn passed_over(saved: &Pickle<'_>, selection: &Selection<Value<'_>>) -> Vec<String> {
    let mut search = Search::new(saved, |value| is_tensor(value) || is_array(value));
    let is_among_weights =
        |name: &str| name.strip_prefix(&selection.key).is_some_and(|rest| rest.starts_with('.'));
    let unread = selection.others.iter().filter(|(name, value)| {
        (is_among_weights(name) || !is_training_state(name)) && search.find(*value).is_some()
    });
    selection.passed_over.iter().chain(unread.map(|(name, _)| name)).cloned().collect()
}

fn is_array(value: Value<'_>) -> bool {
    let maker = value.call().and_then(|(callable, _)| callable.global());
    matches!(maker, Some((module, "_reconstruct" | "_frombuffer")) if module.starts_with("numpy"))
}

fn is_module(value: Value<'_>) -> bool {
    value.state().is_some_and(|state| state.field("_parameters").is_some())
}

/// Searches that together visit each value once, however often the pickle mentions it.
struct Search {
    is_wanted: fn(Value<'_>) -> bool,
    seen: Vec<bool>,
}

impl Search {
    fn new(saved: &Pickle<'_>, is_wanted: fn(Value<'_>) -> bool) -> Self {
        Self { is_wanted, seen: vec![false; saved.values().len()] }
    }

    /// A wanted value in `start`, or in its items and attributes at any depth.
    fn find<'a>(&mut self, start: Value<'a>) -> Option<Value<'a>> {
        let mut is_new =
            |value: &Value<'_>| !std::mem::replace(&mut self.seen[value.identity() as usize], true);
        let (mut pending, mut found) = (Vec::from_iter(Some(start).filter(&mut is_new)), None);
        while let Some(value) = pending.pop() {
            if (self.is_wanted)(value) {
                found = found.or(Some(value));
                continue;
            }
            let values = value.pairs().into_iter().flatten().map(|(_, value)| value);
            pending.extend(
                values.chain(value.items().into_iter().flatten()).chain(value.state()).filter(&mut is_new),
            );
        }
        found
    }
}
