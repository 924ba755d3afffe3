//! Picks the weights out of all that a file holds: by the user's key, or else by convention.

use std::collections::{BTreeMap, BTreeSet};

use smallvec::SmallVec;
use weightplane_base::Result;
use weightplane_plan::Inventory;

use crate::FormatError;

/// The keys under which training code keeps a model's weights.
pub(crate) const WRAPPERS: [&str; 4] = ["model", "state_dict", "model_state_dict", "module"];

/// Whether a key's name says that it holds the state of an optimizer, a scheduler, a random
/// generator or a training loop, which nobody takes for weights.
pub(crate) fn is_training_state(name: &str) -> bool {
    const STARTS: &[&str] =
        &["optim", "sched", "rng", "random", "loop", "callback", "epoch", "loss", "metric"];
    const WORDS: &[&str] = &[
        "opt",
        "lr",
        "scaler",
        "amp",
        "seed",
        "step",
        "steps",
        "iter",
        "iteration",
        "acc",
        "acc1",
        "accuracy",
        "score",
        "history",
        "args",
        "hparams",
        "hyper",
        "sampler",
        "dataloader",
    ];
    let is_state = |word: &str| WORDS.contains(&word) || STARTS.iter().any(|start| word.starts_with(start));
    name.to_ascii_lowercase().split(|c: char| !c.is_ascii_alphanumeric()).any(is_state)
}

/// A tensor, or something else that has no tensors in it.
pub struct Item<T> {
    /// The keys that lead to it, joined by dots.
    pub name: String,
    /// Where in `name` the key of each enclosing container ends. Other dots are part of a key:
    /// `{"model": {"w": ..}}` wraps its weights, and `{"model.w": ..}` does not.
    pub containers: SmallVec<[usize; 2]>,
    /// Whether it is a tensor.
    pub is_tensor: bool,
    /// The caller's own.
    pub payload: T,
}

/// The weights, and all the rest.
pub struct Selection<T> {
    /// The key that the weights were under; empty for the top.
    pub key: String,
    /// The weights, named from that key down.
    pub tensors: Vec<(String, T)>,
    /// The items beside or among the weights that are not tensors, by their full names.
    pub others: Vec<(String, T)>,
    /// A line for each tensor or container beside the weights.
    pub left_out: Vec<String>,
    /// If no key was given, those of the lines that may stand for weights too.
    pub passed_over: Vec<String>,
}

/// Takes the tensors under `key`. The empty key takes all, and `None` looks for the weights.
pub fn select<T>(items: Vec<Item<T>>, key: Option<&str>, model: &str) -> Result<Selection<T>> {
    let is_guess = key.is_none();
    let key = key.map_or_else(|| find_weights(&items, model), Ok)?.to_owned();
    let prefix = if key.is_empty() { String::new() } else { format!("{key}.") };
    let (mut tensors, mut others) = (Vec::with_capacity(items.len()), Vec::new());
    let mut branches = BTreeMap::<String, usize>::new();
    for mut item in items {
        let inside = item.name.starts_with(&prefix);
        if inside && item.is_tensor {
            item.name.drain(..prefix.len());
            tensors.push((item.name, item.payload));
        } else if let Some(end) = branch_end(&item, &prefix).filter(|_| !inside) {
            item.name.truncate(end);
            *branches.entry(item.name).or_default() += usize::from(item.is_tensor);
        } else {
            others.push((item.name, item.payload));
        }
    }
    let line = |(name, &tensors): (&String, &usize)| match tensors {
        0 => name.clone(),
        1 => format!("{name} (1 tensor)"),
        _ => format!("{name} ({tensors} tensors)"),
    };
    let may_be_weights =
        |&(name, &tensors): &(&String, &usize)| is_guess && tensors > 0 && !is_training_state(name);
    let passed_over = branches.iter().filter(may_be_weights).map(line).collect();
    let mut left_out: Vec<_> = branches.iter().map(line).collect();
    if tensors.is_empty() && !key.is_empty() {
        left_out.extend(others.into_iter().map(|(name, _)| name));
        return Err(FormatError::NoSuchKey { model: model.into(), key, found: left_out }.into());
    }
    Ok(Selection { key, tensors, others, left_out, passed_over })
}

/// Keeps the tensors under `key` of a format that has names but no nesting.
pub(crate) fn select_flat(inventory: &mut Inventory, key: Option<&str>) -> Result<()> {
    if key.is_none_or(str::is_empty) {
        return Ok(());
    }
    let items = std::mem::take(&mut inventory.tensors).into_iter().map(|(mut info, chunks)| Item {
        name: std::mem::take(&mut info.name),
        containers: SmallVec::new(),
        is_tensor: true,
        payload: (info, chunks),
    });
    let selection = select(items.collect(), key, &inventory.catalog.name)?;
    inventory.catalog.left_out.extend(selection.left_out);
    for (name, (mut info, chunks)) in selection.tensors {
        info.name = name;
        inventory.tensors.push((info, chunks));
    }
    Ok(())
}

/// How much of an item's name stands for the branch on which it parts from `prefix`. `None` for
/// an item that is no tensor and is a branch by itself.
fn branch_end<T>(item: &Item<T>, prefix: &str) -> Option<usize> {
    let keys = item.name.split_inclusive('.').zip(prefix.split_inclusive('.'));
    let shared: usize = keys.take_while(|(a, b)| a == b).map(|(key, _)| key.len()).sum();
    let next_dot = || item.name[shared..].find('.').map_or(item.name.len(), |dot| shared + dot);
    item.containers.iter().copied().find(|&end| end >= shared).or_else(|| item.is_tensor.then(next_dot))
}

/// The key of the one wrapper that holds tensors, or the empty key if there is none. Containers
/// that hold all the tensors are looked through, both around that wrapper and inside it.
fn find_weights<'a, T>(items: &'a [Item<T>], model: &str) -> Result<&'a str> {
    let mut inside: Vec<_> = items.iter().filter(|item| item.is_tensor).collect();
    let (mut found, mut key_start) = (None, 0);
    for level in 0.. {
        let branch = |item: &'a Item<T>| item.containers.get(level).map(|&end| &item.name[..end]);
        let branches: BTreeSet<_> = inside.iter().map(|item| branch(item)).collect();
        let is_wrapper = |branch: &&str| WRAPPERS.contains(&&branch[key_start..]);
        let wrappers: Vec<&str> = branches.iter().flatten().copied().filter(is_wrapper).collect();
        let sole = branches.first().copied().flatten().filter(|_| branches.len() == 1);
        let next = match (&wrappers[..], sole, found) {
            (&[wrapper], Some(_), _) | (&[wrapper], _, None) => *found.insert(wrapper),
            ([], Some(sole), None) => sole,
            ([_, _, ..], _, None) => {
                let candidates = wrappers.into_iter().map(str::to_owned).collect();
                return Err(FormatError::AmbiguousKey { model: model.into(), candidates }.into());
            }
            _ => break,
        };
        inside.retain(|item| branch(item) == Some(next));
        key_start = next.len() + 1;
    }
    Ok(found.unwrap_or_default())
}
