//! Tells by names and dtypes which tensors a cast must leave alone.

use std::collections::HashSet;

use weightplane_plan::{Catalog, TensorInfo};
use weightplane_tensor::Dtype;

const SCALE_WORDS: &[&str] = &["scale", "absmax", "_amax", "_shift", "quant_map", "zero", "SCB", "biases"];
/// These scale attention's activations and its cache, and so lie beside no weight.
const ATTENTION_SCALES: &[&str] = &["q_scale", "k_scale", "v_scale", "kv_scale", "prob_scale"];

/// For each tensor, whether it is a quantised weight or one of the scales that go with one, in any
/// scheme. A scale beside no packed weight is an ordinary parameter.
pub fn quantised_tensors(catalog: &Catalog) -> Vec<bool> {
    // bitsandbytes puts its scales under the weight's own name, and not beside it.
    let packed = catalog.tensors.iter().filter(|info| is_packed(info));
    let with_packed: HashSet<_> = packed.flat_map(|info| [module(info), &info.name]).collect();
    let with_scales: HashSet<_> = catalog.tensors.iter().filter(|info| is_scale(info)).map(module).collect();
    let is_quantised = |info| {
        ATTENTION_SCALES.contains(&leaf(info))
            || (is_scale(info) && with_packed.contains(module(info)))
            || (is_packed(info) && with_scales.contains(module(info)))
    };
    catalog.tensors.iter().map(is_quantised).collect()
}

fn leaf(info: &TensorInfo) -> &str {
    info.name.rsplit('.').next().unwrap_or_default()
}

/// The layer that a tensor belongs to. quanto and ModelOpt nest tensors further, as in
/// `weight._data._data` and `weight_quantizer._scale`.
fn module(info: &TensorInfo) -> &str {
    let mut rest = info.name.rsplit_once('.').unwrap_or_default().0;
    loop {
        let (outer, part) = rest.rsplit_once('.').unwrap_or(("", rest));
        if !(["weight", "_data"].contains(&part) || part.ends_with("_quantizer")) {
            return rest;
        }
        rest = outer;
    }
}

fn is_scale(info: &TensorInfo) -> bool {
    // CLIP's learnt temperature.
    leaf(info) != "logit_scale" && SCALE_WORDS.iter().any(|word| leaf(info).contains(word))
}

fn is_packed(info: &TensorInfo) -> bool {
    let is_narrow = info.dtype.bits() <= 8 && info.dtype != Dtype::Bool;
    !is_scale(info)
        && !leaf(info).contains("rng")
        && (is_narrow || matches!(info.dtype, Dtype::I32 | Dtype::U32))
}
