//! Puts weights into a model's own tensors, all or nothing.

use std::collections::{HashMap, HashSet};

use serde::{Deserialize, Serialize};
use smallvec::smallvec;
use weightplane_base::{Control, Result};
use weightplane_plan::{
    Catalog, Comparison, MemorySource, Mismatch, PlanError, Source, TensorInfo, Wanted, load, read_through,
    view_of,
};
use weightplane_tensor::{Dtype, Tensor, cast};

use crate::Input;
use crate::derived::{Block, Borrowed, Derived};
use crate::fetch::Values;
use crate::pairing::{Leeway, pair};

/// Options of [`load_into`].
#[derive(Clone, Copy, Deserialize)]
#[serde(default)]
pub struct FillOptions {
    /// Whether a name that only one side has is an error. It is by default.
    pub strict: bool,
    /// Round floats to the target's dtype, and take integers from any type that holds them exactly.
    pub cast: bool,
}

impl Default for FillOptions {
    fn default() -> Self {
        Self { strict: true, cast: false }
    }
}

/// What [`load_into`] did, as sorted names.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Loaded {
    /// The targets that were filled.
    pub loaded: Vec<String>,
    /// The weights that have no target.
    pub skipped: Vec<String>,
    /// The targets that have no weights.
    pub missing: Vec<String>,
}

/// Copies `weights` into the targets of the same names. A tensor of one axis takes its target's shape.
/// All is read and checked before anything is written.
pub fn load_into(
    targets: &mut [(&str, &mut Tensor)],
    weights: Input<'_>,
    options: FillOptions,
    control: &Control,
) -> Result<Loaded> {
    targets.sort_by_key(|target| target.0);
    let named = targets.iter().map(|(name, tensor)| (name.to_string(), &**tensor));
    let expected = Catalog {
        name: "the target".into(),
        ..MemorySource::new(named, Default::default())?.catalog().clone()
    };
    let found = weights.catalog();
    let castable = |a: Dtype, b: Dtype| [a, b].iter().all(|dtype| dtype.is_castable() || dtype.is_whole());
    let dtypes = if options.cast { castable } else { Leeway::NONE.dtypes };
    let positions = pair(found, &expected, Leeway { missing: true, surplus: true, flattened: true, dtypes })?;

    let filled: Vec<_> =
        positions.iter().zip(0..).filter_map(|(position, target)| Some((target, (*position)?))).collect();
    let mut mismatches = Vec::new();
    for &(target, position) in &filled {
        let (from, to): (&TensorInfo, &TensorInfo) = (&found.tensors[position], &expected.tensors[target]);
        if from.shape != to.shape && from.shape.len() != 1 {
            let (found, expected) = ((from.dtype, from.shape.clone()), (to.dtype, to.shape.clone()));
            mismatches.push(Mismatch::Form { tensor: to.name.clone(), found, expected });
        }
    }
    // One name fills a tied tensor under all of them.
    let views: HashSet<_> = filled
        .iter()
        .filter(|&&(target, _)| expected.tensors[target].bytes > 0)
        .map(|&(target, _)| view_of(targets[target].1))
        .collect();
    let mut report = Loaded::default();
    for ((name, tensor), position) in targets.iter().zip(&positions) {
        let list = if position.is_some() || views.contains(&view_of(tensor)) {
            &mut report.loaded
        } else {
            &mut report.missing
        };
        list.push(name.to_string());
    }
    report.skipped = found
        .tensors
        .iter()
        .filter(|info| expected.find(&info.name).is_none())
        .map(|info| info.name.clone())
        .collect();
    if options.strict {
        mismatches.extend(report.skipped.iter().map(|name| Mismatch::Surplus { tensor: name.clone() }));
        mismatches.extend(report.missing.iter().map(|name| Mismatch::Missing { tensor: name.clone() }));
    }
    if !mismatches.is_empty() {
        return Err(
            PlanError::Mismatch { found: found.name.clone(), expected: expected.name, mismatches }.into()
        );
    }
    drop(views);

    let describe =
        |&(target, position): &(usize, usize)| (expected.tensors[target].clone(), smallvec![(0, position)]);
    let converted =
        Derived::new(vec![Box::new(Borrowed(&*weights))], filled.iter().map(describe).collect(), convert);
    let pieces = Wanted::everything(&converted.catalog);
    let mut targets: Vec<_> = targets
        .iter_mut()
        .zip(&positions)
        .filter(|(_, position)| position.is_some())
        .map(|((name, tensor), _)| (*name, &mut **tensor))
        .collect();
    check_tied(&converted, &pieces, &targets, control)?;

    if may_overlap(&*weights, &targets) {
        let copies = load(&converted, pieces.clone(), control)?;
        let named = converted.catalog.tensors.iter().map(|info| info.name.clone()).zip(&copies);
        weightplane_plan::load_into(
            &MemorySource::new(named, Default::default())?,
            &pieces,
            &mut targets,
            control,
        )?;
        return Ok(report);
    }
    let is_cast = |&(target, position): &(usize, usize)| {
        found.tensors[position].dtype != expected.tensors[target].dtype
    };
    let may_fail =
        pieces.iter().zip(&filled).filter(|(_, pair)| is_cast(pair) || !weights.stored().is_empty());
    let source: &dyn Source = &converted;
    source.read_whole(control, || {
        read_through(source, may_fail.map(|(piece, _)| piece.clone()).collect(), "checking", control)
    })?;
    weightplane_plan::load_into(source, &pieces, &mut targets, control)?;
    Ok(report)
}

/// Whether the weights may be views of the targets. Where strided ones lie cannot be told.
fn may_overlap(weights: &dyn Source, targets: &[(&str, &mut Tensor)]) -> bool {
    let mut spans: Vec<_> = targets.iter().map(|(_, tensor)| tensor.buffer().addresses()).collect();
    spans.sort_by_key(|span| span.start);
    let mut reach = 0;
    let reaches: Vec<_> = spans
        .iter()
        .map(|span| {
            reach = span.end.max(reach);
            reach
        })
        .collect();
    let overlaps = |own: std::ops::Range<usize>| {
        let before = spans.partition_point(|span| span.start < own.end);
        before > 0 && reaches[before - 1] > own.start
    };
    let addresses = |tensor| match weights.in_memory(tensor) {
        Some(bytes) => Some(bytes.as_ptr().addr()..bytes.as_ptr().addr() + bytes.len()),
        None => weights.on_gpu(tensor).map(|tensor| tensor.buffer().addresses()),
    };
    weights.stored().is_empty()
        && (0..weights.catalog().tensors.len()).any(|tensor| addresses(tensor).is_none_or(overlaps))
}

fn check_tied(
    source: &dyn Source,
    pieces: &[Wanted],
    targets: &[(&str, &mut Tensor)],
    control: &Control,
) -> Result<()> {
    let mut firsts = HashMap::new();
    let counterparts: Vec<_> = targets
        .iter()
        .enumerate()
        .map(|(index, (_, tensor))| {
            Some(&pieces[*firsts.entry(view_of(tensor)).or_insert(index)])
                .filter(|first| first.tensor != index)
        })
        .collect();
    match Comparison::run(source, source, &counterparts, control)?.pop() {
        Some(Mismatch::Values { tensor: second, .. }) => {
            let first = source
                .catalog()
                .find(&second)
                .and_then(|index| counterparts[index])
                .map_or("", |first| targets[first.tensor].0);
            Err(PlanError::TiedButDifferent { first: first.into(), second }.into())
        }
        _ => Ok(()),
    }
}

fn convert(inputs: &[Values<'_>], block: &mut Block<'_>) -> bool {
    let input = &inputs[0];
    match (input.dtype.is_whole(), block.dtype.is_whole()) {
        _ if input.dtype == block.dtype => block.bytes.copy_from_slice(input.bytes),
        (false, false) => return cast(input.dtype, input.bytes, block.dtype, block.bytes).is_ok(),
        (true, true) => return block.put(input.integers()),
        (true, false) => {
            input.widen(block.wide);
            return block.finish();
        }
        (false, true) => {
            input.widen(block.wide);
            let integers: Vec<_> = block
                .wide
                .iter()
                .take_while(|value| value.fract() == 0.0)
                .map(|&value| value as i128)
                .collect();
            return integers.len() == block.wide.len() && block.put(integers.into_iter());
        }
    }
    true
}
