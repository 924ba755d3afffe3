//! Finds the numbered layers of any model from its tensors' names.

use std::collections::HashMap;

use weightplane_plan::Catalog;

use crate::role::{Phase, Role};

/// One numbered layer.
pub(crate) struct Layer<'a> {
    /// What its tensors' names start with, such as `model.layers.7`.
    pub(crate) name: &'a str,
    pub(crate) tensors: Vec<usize>,
}

/// The layers in the order in which they run, and the tensors that are in none.
pub(crate) fn find_layers(catalog: &Catalog) -> (Vec<Layer<'_>>, Vec<usize>) {
    let (mut layers, mut loose) = group_layers(catalog, is_number);
    // A head that is an `nn.Sequential` has numbers too, as in `classifier.1`.
    let is_in_head = |layer: &Layer<'_>| {
        layer
            .name
            .rsplit('.')
            .nth(1)
            .is_some_and(|list| matches!(Role::of(list, None), Role::Head | Role::Bridge))
    };
    if layers.is_empty() {
        (layers, loose) = group_layers(catalog, |part| part.ends_with(|c: char| c.is_ascii_digit()));
    } else if !layers.iter().all(is_in_head) {
        loose.extend(layers.extract_if(.., |layer| is_in_head(layer)).flat_map(|layer| layer.tensors));
    }
    let mut ordered: Vec<_> =
        layers.into_iter().map(|layer| (Phase::of(split_number(layer.name).0), layer)).collect();
    ordered.sort_by(|a, b| a.0.cmp(&b.0).then_with(|| run_order(a.1.name, b.1.name)));
    (ordered.into_iter().map(|(_, layer)| layer).collect(), loose)
}

pub(crate) fn is_number(part: &str) -> bool {
    !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit())
}

/// `model.layers.12` as `model.layers.` and `12`.
pub(crate) fn split_number(name: &str) -> (&str, &str) {
    name.split_at(name.trim_end_matches(|c: char| c.is_ascii_digit()).len())
}

/// Orders names with their numbers by value, so that layer 2 comes before layer 10.
pub(crate) fn run_order(a: &str, b: &str) -> std::cmp::Ordering {
    natord::compare(a, b).then_with(|| a.cmp(b))
}

/// Groups tensors by their names up to the first part that `is_layer`. The rest are returned apart.
fn group_layers(catalog: &Catalog, is_layer: impl Fn(&str) -> bool) -> (Vec<Layer<'_>>, Vec<usize>) {
    let (mut layers, mut loose) = (Vec::<Layer<'_>>::new(), Vec::new());
    let mut positions = HashMap::new();
    for (tensor, info) in catalog.tensors.iter().enumerate() {
        let mut end = 0;
        let found = info.name.split('.').any(|part| {
            end += part.len() + 1;
            is_layer(part)
        });
        if !found {
            loose.push(tensor);
            continue;
        }
        let name = &info.name[..end - 1];
        let position = *positions.entry(name).or_insert_with(|| {
            layers.push(Layer { name, tensors: Vec::new() });
            layers.len() - 1
        });
        layers[position].tensors.push(tensor);
    }
    (layers, loose)
}

/// Writes consecutive layers as ranges, the way a topology file does.
pub(crate) fn as_ranges(names: &[String]) -> Vec<String> {
    let follows = |a: &String, b: &String| {
        let ((stem, first), (next_stem, second)) = (split_number(a), split_number(b));
        let numbers = first.parse::<u64>().ok().zip(second.parse::<u64>().ok());
        stem == next_stem && numbers.is_some_and(|(first, second)| second.checked_sub(first) == Some(1))
    };
    let range = |run: &[String]| match run {
        [first, .., last] => format!("{first}-{}", split_number(last).1),
        _ => run.concat(),
    };
    names.chunk_by(follows).map(range).collect()
}
