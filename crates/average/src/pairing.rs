//! Which tensors of two models belong together.

use std::collections::{BTreeMap, HashMap};

use weightplane_base::Result;
use weightplane_plan::{Catalog, Mismatch, PlanError, Signature, TensorInfo, match_tensors};
use weightplane_tensor::{Dtype, element_count};

use crate::AverageError;

/// What may differ between the model that is found and the one expected.
#[derive(Clone, Copy)]
pub(crate) struct Leeway {
    pub(crate) missing: bool,
    pub(crate) surplus: bool,
    /// Whether a tensor of one axis stands for one of any shape with as many elements.
    pub(crate) flattened: bool,
    /// Whether a tensor that is found with the first dtype will do for the second.
    pub(crate) dtypes: fn(Dtype, Dtype) -> bool,
}

impl Leeway {
    pub(crate) const NONE: Self =
        Self { missing: false, surplus: false, flattened: false, dtypes: |_, _| false };
}

/// Floats go with floats, and integers with integers.
pub(crate) fn of_a_kind(a: Dtype, b: Dtype) -> bool {
    (a.is_castable() && b.is_castable()) || (a.is_whole() && b.is_whole())
}

/// For each tensor expected, its position among those found.
pub(crate) fn pair(found: &Catalog, expected: &Catalog, leeway: Leeway) -> Result<Vec<Option<usize>>> {
    if !found.tensors.is_empty() && found.tensors == expected.tensors {
        return Ok((0..found.tensors.len()).map(Some).collect());
    }
    let is_flattened = |flat: &TensorInfo, other: &TensorInfo| {
        leeway.flattened && flat.shape.len() == 1 && Some(flat.shape[0]) == element_count(&other.shape)
    };
    let (mut seen, wanted) = (signatures(found), signatures(expected));
    let mut named = 0;
    for (seen, info) in seen.iter_mut().zip(&found.tensors) {
        let Some(other) = expected.find(&info.name).map(|index| &expected.tensors[index]) else { continue };
        named += 1;
        let fits = info.shape == other.shape || is_flattened(info, other) || is_flattened(other, info);
        if fits && (info.dtype == other.dtype || (leeway.dtypes)(info.dtype, other.dtype)) {
            (seen.dtype, seen.shape) = (other.dtype, other.shape.clone());
        }
    }
    let (found_name, expected_name) = (found.name.clone(), expected.name.clone());
    if named == 0 {
        return Err(AverageError::NoMatch {
            found: found_name,
            expected: expected_name,
            hint: hint(found, expected),
        }
        .into());
    }
    let (pairs, mut mismatches) = match_tensors(&seen, &wanted);
    mismatches.retain(|mismatch| match mismatch {
        Mismatch::Missing { .. } => !leeway.missing,
        Mismatch::Surplus { .. } => !leeway.surplus,
        _ => true,
    });
    if !mismatches.is_empty() {
        return Err(PlanError::Mismatch { found: found_name, expected: expected_name, mismatches }.into());
    }
    let mut positions = vec![None; wanted.len()];
    pairs
        .into_iter()
        .zip(0..)
        .filter_map(|(pair, index)| Some((pair?, index)))
        .for_each(|(pair, index)| positions[pair] = Some(index));
    Ok(positions)
}

fn signatures(catalog: &Catalog) -> Vec<Signature<'_>> {
    catalog
        .tensors
        .iter()
        .map(|info| Signature { name: &info.name, dtype: info.dtype, shape: info.shape.clone() })
        .collect()
}

/// Suggests the change of prefix that would match the most names.
fn hint(found: &Catalog, expected: &Catalog) -> String {
    fn cuts(name: &str) -> impl Iterator<Item = (&str, &str)> {
        [0].into_iter()
            .chain(name.match_indices('.').map(|(at, _)| at + 1))
            .take(4)
            .map(|at| name.split_at(at))
    }
    let mut prefixes = HashMap::<&str, Vec<&str>>::new();
    for (prefix, rest) in expected.tensors.iter().flat_map(|info| cuts(&info.name)) {
        prefixes.entry(rest).or_default().push(prefix);
    }
    let mut votes = BTreeMap::<(&str, &str), usize>::new();
    for (own, rest) in found.tensors.iter().flat_map(|info| cuts(&info.name)) {
        // An ending that very many names share says little, and would take quadratic time.
        for theirs in prefixes.get(rest).into_iter().flatten().take(8) {
            *votes.entry((own, theirs)).or_default() += 1;
        }
    }
    let best = votes
        .into_iter()
        .max_by_key(|&((own, theirs), votes)| (votes, std::cmp::Reverse(own.len() + theirs.len())));
    match (best.map(|best| best.0), found.tensors.first(), expected.tensors.first()) {
        (Some((own, "")), ..) => format!("; they would match without the prefix {own:?}"),
        (Some(("", theirs)), ..) => format!("; they would match with the prefix {theirs:?}"),
        (Some((own, theirs)), ..) => {
            format!("; they would match with {theirs:?} in place of the prefix {own:?}")
        }
        (None, Some(own), Some(theirs)) => {
            format!("; one has {:?}, and the other {:?}", own.name, theirs.name)
        }
        _ => "; one of them has no tensors".into(),
    }
}

pub(crate) fn check_dtype(catalog: &Catalog, tensor: usize) -> Result<Dtype> {
    let TensorInfo { name, dtype, .. } = &catalog.tensors[tensor];
    if dtype.is_castable() || dtype.is_whole() || *dtype == Dtype::C64 {
        return Ok(*dtype);
    }
    Err(AverageError::Dtype { input: catalog.name.clone(), tensor: name.clone(), dtype: *dtype }.into())
}
