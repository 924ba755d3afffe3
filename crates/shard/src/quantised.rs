//! Relates each stored tensor of a quantised weight to the plain weight that it stands for, so that
//! a family's rule for the one cuts all of them alike.

use serde_json::Value;
use smallvec::SmallVec;
use weightplane_base::Result;
use weightplane_plan::{Catalog, TensorInfo};
use weightplane_tensor::{Dtype, Shape};

use crate::LayoutError;
use crate::config::Config;

/// The values that share one scale in MXFP4.
const MX_BLOCK: u64 = 32;
/// Scales of a layer's inputs or outputs, with one value for the tensor or for each expert.
const ACTIVATION_SCALES: &[&str] = &["input_scale", "activation_scale", "output_scale", "input_scale_ub"];

/// How an axis of the plain weight appears in a stored tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Along {
    /// The stored tensor's axis.
    pub(crate) axis: usize,
    /// This many indexes of the plain weight cannot be parted...
    pub(crate) block: u64,
    /// ...and take this many indexes here.
    pub(crate) stored: u64,
}

impl Along {
    pub(crate) fn plain(axis: usize) -> Self {
        Self { axis, block: 1, stored: 1 }
    }

    fn blocks(axis: usize, block: u64) -> Self {
        Self { axis, block, stored: 1 }
    }

    /// Values of `bits` packed into 32-bit words.
    fn packed(axis: usize, bits: u64) -> Self {
        let common = 1 << bits.trailing_zeros();
        Self { axis, block: 32 / common, stored: bits / common }
    }

    /// The stored index at which the plain `index` starts, or ends if it is the last.
    pub(crate) fn position(self, index: u64) -> u64 {
        index.div_ceil(self.block).saturating_mul(self.stored)
    }
}

/// A stored tensor that is part of a quantised weight.
pub(crate) struct Companion {
    /// The plain weight's name.
    pub(crate) weight: String,
    /// The plain weight's shape, with outputs before inputs if `is_linear`.
    pub(crate) shape: Shape,
    /// Whether the last two axes are [outputs, inputs], however the plain weight is stored.
    pub(crate) is_linear: bool,
    /// For each axis of the plain weight. Where there is none, a cut leaves this tensor whole.
    pub(crate) axes: SmallVec<[Option<Along>; 3]>,
    /// For GPTQ's `g_idx` when its groups are in order, their size.
    pub(crate) ordered_groups: Option<u64>,
}

/// A model's `quantization_config`.
pub(crate) struct Quantisation<'a> {
    catalog: &'a Catalog,
    settings: &'a Value,
}

impl<'a> Quantisation<'a> {
    pub(crate) fn new(catalog: &'a Catalog, config: &'a Config) -> Self {
        Self { catalog, settings: config.get("quantization_config").unwrap_or(&Value::Null) }
    }

    /// MXFP4 experts are shared out in whole blocks, even if ranks then differ, as vLLM does it:
    /// gpt-oss has 90 blocks, which few degrees divide.
    pub(crate) fn expert_granule(&self) -> u64 {
        let has_blocks = self.catalog.tensors.iter().any(|tensor| tensor.name.ends_with("_blocks"));
        if has_blocks { MX_BLOCK } else { 1 }
    }

    /// What `info` is to a quantised weight, if anything.
    pub(crate) fn companion(&self, info: &TensorInfo) -> Result<Option<Companion>> {
        let (module, leaf) = info.name.rsplit_once('.').unwrap_or_default();
        let found = if matches!(leaf, "qweight" | "qzeros" | "scales" | "g_idx") {
            self.sibling(&format!("{module}.qweight")).map(|packed| self.integer(module, leaf, packed))
        } else if let Some(weight) = ["_blocks", "_scales"].iter().find_map(|end| info.name.strip_suffix(end))
        {
            self.sibling(&format!("{weight}_blocks")).map(|blocks| mxfp4(weight, blocks))
        } else if let Some(stem) = ACTIVATION_SCALES.iter().find_map(|end| info.name.strip_suffix(end)) {
            let weight =
                self.sibling(&format!("{stem}weight")).or_else(|| self.sibling(stem.strip_suffix('_')?));
            weight.map(|weight| scale(info, weight, None))
        } else if let Some(weight) =
            ["_scale_inv", "_scale"].iter().find_map(|end| info.name.strip_suffix(end))
        {
            self.sibling(weight).map(|weight| scale(info, weight, self.block_size()))
        } else {
            None
        };
        let refuse = |why| LayoutError::Quantisation { tensor: info.name.clone(), why };
        let Some(companion) = found.transpose().map_err(refuse)? else { return Ok(None) };
        for (along, &extent) in companion.axes.iter().zip(&companion.shape) {
            if let Some(along) =
                along.filter(|along| info.shape.get(along.axis) != Some(&along.position(extent)))
            {
                let (axis, expected) = (along.axis, along.position(extent));
                let why = format!(
                    "its shape is {:?}, but by quantization_config axis {axis} should be {expected}",
                    info.shape
                );
                return Err(refuse(why).into());
            }
        }
        Ok(Some(companion))
    }

    fn sibling(&self, name: &str) -> Option<&'a TensorInfo> {
        self.catalog.find(name).map(|tensor| &self.catalog.tensors[tensor])
    }

    fn block_size(&self) -> Option<[u64; 2]> {
        let of_group = || {
            self.settings["config_groups"].as_object()?.values().next()?["weights"]["block_structure"]
                .as_array()
        };
        match &self.settings["weight_block_size"].as_array().or_else(of_group)?[..] {
            [rows, columns] => Some([rows.as_u64()?, columns.as_u64()?]).filter(|block| !block.contains(&0)),
            _ => None,
        }
    }

    /// GPTQ and AWQ, which store [inputs, outputs] and pack one of the two into words.
    fn integer(&self, module: &str, leaf: &str, packed: &TensorInfo) -> Result<Companion, String> {
        let text = |key: &str| self.settings[key].as_str().map(str::to_lowercase);
        let form = text("version").filter(|_| text("quant_method").as_deref() == Some("awq"));
        let form = form.or_else(|| text("checkpoint_format")).or_else(|| text("format"));
        let packs_inputs = match (text("quant_method").as_deref(), form.as_deref()) {
            (Some("gptq"), None | Some("gptq" | "gptq_v2")) => true,
            (Some("awq"), None | Some("gemm")) => false,
            (method, form) => {
                let named = [method.unwrap_or("no method"), form.unwrap_or_default()].join(" ");
                return Err(format!(
                    "quantization_config names {}, and only GPTQ and AWQ (GEMM) are known",
                    named.trim()
                ));
            }
        };
        let bits = self.settings["bits"].as_u64().filter(|bits| (1..=8).contains(bits));
        let (Some(bits), Some(group), Dtype::I32, &[rows, columns]) =
            (bits, self.settings["group_size"].as_i64(), packed.dtype, &packed.shape[..])
        else {
            return Err(
                "it needs `bits` and `group_size` in quantization_config, and a matrix of I32 words".into()
            );
        };
        let unpacked = |words: u64| words.saturating_mul(32) / bits;
        let (outputs, inputs) =
            if packs_inputs { (columns, unpacked(rows)) } else { (unpacked(columns), rows) };
        // With one group for all inputs, or groups in another order, every rank needs every scale.
        let reordered = self.settings["desc_act"].as_bool().unwrap_or(false);
        let group = u64::try_from(group).ok().filter(|&group| group > 0 && !reordered);
        let groups = group.map(|group| Along::blocks(0, group));
        let axes = match leaf {
            "qweight" if packs_inputs => [Some(Along::plain(1)), Some(Along::packed(0, bits))],
            "qweight" => [Some(Along::packed(1, bits)), Some(Along::plain(0))],
            "qzeros" => [Some(Along::packed(1, bits)), groups],
            "scales" => [Some(Along::plain(1)), groups],
            _ => [None, Some(Along::plain(0))],
        };
        Ok(Companion {
            weight: format!("{module}.weight"),
            shape: Shape::from_slice(&[outputs, inputs]),
            is_linear: true,
            axes: axes.into_iter().collect(),
            ordered_groups: group.filter(|_| leaf == "g_idx"),
        })
    }
}

/// `*_blocks` is [.., outputs, inputs / 32, 16], and `*_scales` lacks the last axis.
fn mxfp4(weight: &str, blocks: &TensorInfo) -> Result<Companion, String> {
    let (Dtype::U8, [outer @ .., count, 16]) = (blocks.dtype, &blocks.shape[..]) else {
        return Err("MXFP4 blocks are U8 with a last axis of 16".into());
    };
    Ok(Companion {
        weight: weight.into(),
        shape: outer.iter().copied().chain([count.saturating_mul(MX_BLOCK)]).collect(),
        is_linear: true,
        axes: (0..outer.len())
            .map(Along::plain)
            .chain([Along::blocks(outer.len(), MX_BLOCK)])
            .map(Some)
            .collect(),
        ordered_groups: None,
    })
}

/// The scales of an 8-bit weight: one for each `block`, or else for each channel, expert or tensor.
fn scale(info: &TensorInfo, weight: &TensorInfo, block: Option<[u64; 2]>) -> Result<Companion, String> {
    if weight.dtype == Dtype::U8 || weight.dtype == Dtype::I32 {
        return Err(format!("{:?} is packed into {} in a way that is not known", weight.name, weight.dtype));
    }
    let rank = weight.shape.len();
    let along =
        |axis: usize| match block.filter(|_| info.shape.len() == rank && rank >= 2 && axis + 2 >= rank) {
            Some(block) => Some(Along::blocks(axis, block[axis + 2 - rank])),
            None => info.shape.get(axis).filter(|&&extent| extent != 1).map(|_| Along::plain(axis)),
        };
    let axes = (0..rank).map(along).collect();
    Ok(Companion {
        weight: weight.name.clone(),
        shape: weight.shape.clone(),
        is_linear: false,
        axes,
        ordered_groups: None,
    })
}
