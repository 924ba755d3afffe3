use serde::{Deserialize, Serialize};

use crate::yaml::Strings;

/// How one kind of tensor is cut. The default cuts nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Rule {
    /// The axis that tensor parallelism cuts.
    pub(crate) axis: Option<usize>,
    /// What lies along that axis, part after part. Each rank gets its slice of every part.
    pub(crate) by: Strings,
    /// The size of a head in this tensor, if not the family's.
    pub(crate) head_size: Option<Strings>,
    pub(crate) experts: Option<Experts>,
    /// Whether the matrix is stored as [inputs, outputs]. Quantised forms of it are not.
    pub(crate) inputs_first: bool,
}

/// How a tensor holds routed experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Experts {
    /// One, whose number is the last in the name.
    Numbered,
    /// All of them, along the first axis.
    Stacked,
}

/// One part of an axis that is cut.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Part {
    /// Query heads, which must divide evenly.
    Heads,
    /// Key or value heads, which are repeated when there are fewer than ranks.
    KvHeads,
    /// Anything that may be cut anywhere, such as a vocabulary or an MLP's width.
    Width,
    /// Two widths, interleaved.
    Pairs,
}

impl Rule {
    pub(crate) fn parts(&self) -> impl Iterator<Item = Part> {
        self.by.0.iter().filter_map(|name| match name.as_str() {
            "heads" => Some(Part::Heads),
            "kv_heads" => Some(Part::KvHeads),
            "width" => Some(Part::Width),
            "pairs" => Some(Part::Pairs),
            _ => None,
        })
    }

    /// What is wrong with the rule, if anything.
    pub(crate) fn problem(&self) -> Option<&'static str> {
        if self.parts().count() != self.by.0.len() {
            Some("`by` may name only heads, kv_heads, width and pairs")
        } else if self.axis.is_some() == self.by.0.is_empty() {
            Some("`axis` and `by` go together")
        } else if self.experts == Some(Experts::Stacked) && self.axis == Some(0) {
            Some("axis 0 holds the stacked experts, so `axis` must be another")
        } else {
            None
        }
    }
}
