//! Puts every tensor of a model before, in or after its layers.

use weightplane_plan::Catalog;

use crate::config::Config;
use crate::family::Family;
use crate::layers::{Layer, find_layers};
use crate::role::Role;
use crate::stacks::StackNames;

/// A model in the order in which it runs. Tensors are given by their positions in the catalog.
pub(crate) struct Outline<'a> {
    pub(crate) front: Vec<usize>,
    pub(crate) layers: Vec<Layer<'a>>,
    pub(crate) back: Vec<usize>,
    /// The one stored tensor that is both the embedding and the head.
    pub(crate) tied: Option<usize>,
    /// For each tensor, a number that grows from the front to the back. A tied one goes by its name.
    pub(crate) places: Vec<usize>,
}

impl<'a> Outline<'a> {
    pub(crate) fn of(catalog: &'a Catalog, config: Option<&Config>, family: Option<&Family>) -> Self {
        let vocabulary = config.and_then(|config| config.get("vocab_size")?.as_u64());
        let has_row_per_token = |tensor: usize| match (&catalog.tensors[tensor].shape[..], vocabulary) {
            ([rows, _], Some(size)) => *rows == size,
            // Gemma 3's config leaves the size to a default.
            ([_, _], None) => catalog.tensors[tensor].name.ends_with("embed_tokens.weight"),
            _ => false,
        };
        let role = |tensor: usize| match Role::of(&catalog.tensors[tensor].name, family) {
            Role::Input if has_row_per_token(tensor) => Role::Tokens,
            role => role,
        };

        let (mut layers, loose) = find_layers(catalog);
        let names = StackNames::new(&layers);
        let (mut front, mut back) = (Vec::new(), Vec::new());
        for tensor in loose {
            // A decoder's positions, say, go with its first layer, and an encoder's final norm with its last.
            let (role, stacks) = (role(tensor), names.most_like(&catalog.tensors[tensor].name));
            let layer = stacks.and_then(|stacks| match role {
                Role::Input => Some(stacks.first).filter(|&first| first > 0),
                Role::Bridge => Some(stacks.first_main.unwrap_or(stacks.last)),
                Role::Other => Some(stacks.last).filter(|last| last + 1 < layers.len()),
                Role::Tokens | Role::Head => None,
            });
            match layer {
                Some(layer) => layers[layer].tensors.push(tensor),
                None if role < Role::Other => front.push(tensor),
                None => back.push(tensor),
            }
        }
        let mut places = vec![0; catalog.tensors.len()];
        for (tensors, place) in layers.iter().map(|layer| &layer.tensors).chain([&back]).zip(1..) {
            tensors.iter().for_each(|&tensor| places[tensor] = place);
        }

        let table = |tensors: &[usize], wanted| {
            let is_table = |&tensor: &usize| role(tensor) == wanted && has_row_per_token(tensor);
            tensors.iter().copied().filter(is_table).max_by_key(|&tensor| catalog.tensors[tensor].bytes)
        };
        // With no vocabulary size to know a stored head by, any matrix there may be one.
        let may_have_head = vocabulary.is_none()
            && back
                .iter()
                .any(|&tensor| role(tensor) == Role::Head && catalog.tensors[tensor].shape.len() == 2);
        let tied = table(&front, Role::Tokens)
            .xor(table(&back, Role::Head))
            .filter(|_| !may_have_head && config.is_some_and(Config::ties_embeddings));
        for end in [&mut front, &mut back] {
            end.extend(tied.filter(|tied| !end.contains(tied)));
        }
        Self { front, layers, back, tied, places }
    }
}
