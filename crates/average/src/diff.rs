use smallvec::smallvec;
use weightplane_base::Result;
use weightplane_plan::TensorInfo;
use weightplane_tensor::{Dtype, exact};

use crate::Input;
use crate::derived::{Block, Derived};
use crate::fetch::Values;
use crate::pairing::{Leeway, check_dtype, of_a_kind, pair};

/// The dtype of the difference of two tensors.
pub(crate) fn diff_dtype(a: Dtype, b: Dtype) -> Dtype {
    match (a, b) {
        _ if a.is_whole() && b.is_whole() => Dtype::I64,
        (Dtype::C64, _) => Dtype::C64,
        (Dtype::F64, _) | (_, Dtype::F64) => Dtype::F64,
        _ => Dtype::F32,
    }
}

/// `local` minus `reference`, for each tensor of `reference`, or unless `strict` for those that both have.
pub fn diff<'a>(local: Input<'a>, reference: Input<'a>, strict: bool) -> Result<Derived<'a>> {
    // Other tools hand integer counters back as floats.
    let dtypes = |a: Dtype, b: Dtype| [a, b].iter().all(|dtype| dtype.is_castable() || dtype.is_whole());
    let (own, theirs) = (local.catalog(), reference.catalog());
    let positions = pair(own, theirs, Leeway { missing: !strict, surplus: true, flattened: true, dtypes })?;
    let describe = |(position, tensor): (usize, usize)| {
        let (info, other) = (&own.tensors[position], &theirs.tensors[tensor]);
        let shape = if info.shape.len() == 1 && other.shape.len() != 1 { &other.shape } else { &info.shape };
        let dtype = diff_dtype(check_dtype(own, position)?, other.dtype);
        Ok((TensorInfo::new(info.name.clone(), dtype, shape.clone())?, smallvec![(0, position), (1, tensor)]))
    };
    let pairs = positions.into_iter().zip(0..).filter_map(|(position, tensor)| Some((position?, tensor)));
    let tensors = pairs.map(describe).collect::<Result<_>>()?;
    let mut derived =
        Derived::new(vec![local, reference], tensors, |inputs, block| combine(inputs, -1, block));
    // A diff is no model to load.
    derived.catalog.side_files.clear();
    Ok(derived)
}

/// `reference` plus `diff`, with the dtypes and shapes of `reference`. Unless `strict`, tensors that
/// only `reference` has stay as they are, and those that only `diff` has are left out.
pub fn add_diff<'a>(reference: Input<'a>, diff: Input<'a>, strict: bool) -> Result<Derived<'a>> {
    let leeway = Leeway { missing: !strict, surplus: !strict, flattened: true, dtypes: of_a_kind };
    let (own, positions) = (reference.catalog(), pair(diff.catalog(), reference.catalog(), leeway)?);
    let describe = |(tensor, position): (usize, Option<usize>)| {
        check_dtype(own, tensor)?;
        Ok((
            own.tensors[tensor].clone(),
            [(0, tensor)].into_iter().chain(position.map(|position| (1, position))).collect(),
        ))
    };
    let tensors = positions.into_iter().enumerate().map(describe).collect::<Result<_>>()?;
    Ok(Derived::new(vec![reference, diff], tensors, |inputs, block| combine(inputs, 1, block)))
}

/// The first input plus `sign` times the second, if there is one.
pub(crate) fn combine(inputs: &[Values<'_>], sign: i8, block: &mut Block<'_>) -> bool {
    let [first, second] = inputs else {
        block.bytes.copy_from_slice(inputs[0].bytes);
        return true;
    };
    if block.dtype.is_whole() {
        return block.put(first.integers().zip(second.integers()).map(|(a, b)| a + i128::from(sign) * b));
    }
    first.widen(block.wide);
    exact::add_scaled(second.dtype, second.bytes, sign.into(), block.wide);
    block.finish()
}
