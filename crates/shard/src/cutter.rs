//! Tensor and expert parallelism: which piece of each tensor goes to which rank of a stage.

use std::collections::{BTreeMap, HashSet};

use smallvec::SmallVec;
use weightplane_base::Result;
use weightplane_plan::{Catalog, TensorInfo};
use weightplane_tensor::Piece;

use crate::balance::spread;
use crate::config::Config;
use crate::family::{Experts, Family, Part, Rule};
use crate::quantised::{Along, Quantisation};
use crate::yaml::Strings;
use crate::{Degrees, LayoutError};

/// One part of an axis: `len` indexes, shared out in units of `unit`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Run {
    part: Part,
    len: u64,
    unit: u64,
}

/// How tensor parallelism cuts a tensor, at any degree.
#[derive(Clone, PartialEq, Eq, Hash)]
struct AxisCut {
    runs: SmallVec<[Run; 3]>,
    along: Along,
    /// Routed experts are cut only among the ranks that share them.
    is_expert: bool,
}

#[derive(Clone, Copy)]
enum ExpertCut {
    Numbered(u64),
    Stacked { axis: usize },
}

#[derive(Default)]
struct TensorCut {
    axis: Option<AxisCut>,
    experts: Option<ExpertCut>,
}

/// A family's rules, applied to one model and checked against its config.
pub(crate) struct Cutter {
    degrees: Degrees,
    cuts: Vec<TensorCut>,
    experts: u64,
    /// The group sizes of the GPTQ group indexes that are renumbered when cut.
    pub(crate) ordered_groups: BTreeMap<usize, u64>,
}

impl Cutter {
    pub(crate) fn new(catalog: &Catalog, config: &Config, family: &Family, degrees: Degrees) -> Result<Self> {
        let quantisation = Quantisation::new(catalog, config);
        let sizes = ModelSizes { config, family, expert_granule: quantisation.expert_granule() };
        let mut cutter = Self { degrees, cuts: Vec::new(), experts: 0, ordered_groups: BTreeMap::new() };
        let (mut uncovered, mut disagreement) = (Vec::new(), Ok(()));
        for (tensor, info) in catalog.tensors.iter().enumerate() {
            let companion =
                if family.rule(&info.name).is_some() { None } else { quantisation.companion(info)? };
            let Some((rule, number)) = family.rule(companion.as_ref().map_or(&info.name, |of| &of.weight))
            else {
                uncovered.push(info.name.clone());
                continue;
            };
            let plain =
                || (info.shape.clone(), (0..info.shape.len()).map(|axis| Some(Along::plain(axis))).collect());
            let (mut shape, mut axes) =
                companion.as_ref().map_or_else(plain, |of| (of.shape.clone(), of.axes.clone()));
            if let Some(companion) = companion {
                cutter.ordered_groups.extend(companion.ordered_groups.map(|size| (tensor, size)));
                if let Some(outputs) =
                    shape.len().checked_sub(2).filter(|_| companion.is_linear && rule.inputs_first)
                {
                    shape.swap(outputs, outputs + 1);
                    axes.swap(outputs, outputs + 1);
                }
            }
            match sizes.apply(rule, number, info, &shape, &axes) {
                Ok(cut) => cutter.cuts.push(cut),
                // Packed weights of an unknown kind have odd shapes too, and their scales say more.
                Err(error) => disagreement = disagreement.and(Err(error)),
            }
        }
        if !uncovered.is_empty() {
            return Err(LayoutError::Uncovered { family: family.name.clone(), tensors: uncovered }.into());
        }
        disagreement?;
        if cutter.cuts.iter().any(|cut| cut.experts.is_some()) {
            cutter.experts = sizes.experts()?;
        }
        if degrees.ep > 1 && degrees.ep as u64 > cutter.experts {
            return Err(LayoutError::TooFewExperts { ep: degrees.ep, experts: cutter.experts }.into());
        }
        cutter.check_degree(catalog)?;
        Ok(cutter)
    }

    /// The piece of a tensor that `rank` of its stage holds, unless it is another rank's expert.
    pub(crate) fn piece(&self, tensor: usize, shape: &[u64], rank: usize) -> Option<Piece> {
        let cut = &self.cuts[tensor];
        let mut piece = Piece::WHOLE;
        let group = rank / (self.degrees.ranks_per_stage() / self.degrees.ep);
        let (first, end) = spread(self.experts, self.degrees.ep, group);
        match cut.experts {
            Some(ExpertCut::Numbered(expert)) if !(first..end).contains(&expert) => return None,
            Some(ExpertCut::Stacked { axis }) => piece = piece.cut(shape, axis, [(first, end)]),
            _ => {}
        }
        if let Some(cut) = &cut.axis {
            let ranks = cut.ranks(self.degrees);
            piece = piece.cut(shape, cut.along.axis, cut.ranges(ranks, rank % ranks).ok()?);
        }
        Some(piece)
    }

    /// Fails if the degree cuts through a head or a block for any rank.
    fn check_degree(&self, catalog: &Catalog) -> Result<()> {
        let mut seen = HashSet::new();
        let cuts =
            self.cuts.iter().enumerate().filter_map(|(tensor, cut)| Some((tensor, cut.axis.as_ref()?)));
        let mut distinct: Vec<_> = cuts.filter(|(_, cut)| seen.insert(*cut)).collect();
        // A head is the likelier cause, and the one that users know.
        distinct.sort_by_key(|(_, cut)| cut.runs.iter().map(|run| run.part as u8).min());
        let first_fault = |degrees| {
            distinct.iter().find_map(|&(tensor, cut)| {
                let ranks = cut.ranks(degrees);
                (0..ranks).find_map(|rank| cut.ranges(ranks, rank).err()).map(|what| (tensor, what))
            })
        };
        let Some((tensor, what)) = first_fault(self.degrees) else { return Ok(()) };
        let heads = distinct.iter().flat_map(|(_, cut)| &cut.runs).filter(|run| run.part == Part::Heads);
        let most = heads.map(|run| run.len / run.unit).min().unwrap_or(64).min(1024) as usize;
        let candidates =
            (1..=most).map(|tp| Degrees { tp, ..self.degrees }).filter(Degrees::experts_divide_ranks);
        let working =
            candidates.filter(|&degrees| first_fault(degrees).is_none()).map(|degrees| degrees.tp).collect();
        let (asked, tensor) = (self.degrees.to_string(), catalog.tensors[tensor].name.clone());
        Err(LayoutError::CutsThrough { asked, what, tensor, working }.into())
    }
}

impl AxisCut {
    fn ranks(&self, degrees: Degrees) -> usize {
        if self.is_expert { degrees.ranks_per_stage() / degrees.ep } else { degrees.tp }
    }

    /// The stored indexes for `rank` of `ranks`. An error is what the cut would go through.
    fn ranges(&self, ranks: usize, rank: usize) -> Result<SmallVec<[(u64, u64); 3]>, String> {
        let (ranks, rank) = (ranks as u64, rank as u64);
        let total: u64 = self.runs.iter().map(|run| run.len).sum();
        let mut ranges = SmallVec::new();
        let mut offset = 0;
        for &Run { part, len, unit } in &self.runs {
            let units = len.div_ceil(unit);
            // As `torch.chunk` does it: where the ranks do not divide a width, the last are short.
            let each = units.div_ceil(ranks);
            let first = match part {
                Part::KvHeads if units < ranks && ranks.is_multiple_of(units) => rank / (ranks / units),
                Part::Heads if !units.is_multiple_of(ranks) => {
                    return Err(format!("one of the {units} heads"));
                }
                Part::KvHeads if !units.is_multiple_of(ranks) => {
                    return Err(format!("one of the {units} key-value heads"));
                }
                _ if self.along.block > 1 && rank * each >= units => return Err(self.block()),
                _ => rank * each,
            };
            let [start, end] =
                [first, first + each].map(|index| offset + index.saturating_mul(unit).min(len));
            if [start, end].iter().any(|&index| index != total && !index.is_multiple_of(self.along.block)) {
                return Err(self.block());
            }
            ranges.push((self.along.position(start), self.along.position(end)));
            offset += len;
        }
        Ok(ranges)
    }

    fn block(&self) -> String {
        format!("a quantisation block of {}", self.along.block)
    }
}

/// The sizes that rules refer to.
struct ModelSizes<'a> {
    config: &'a Config,
    family: &'a Family,
    expert_granule: u64,
}

impl ModelSizes<'_> {
    fn get(&self, size: &'static str, formulas: Option<&Strings>) -> Result<u64> {
        let formulas = formulas.map_or(&[][..], |formulas| &formulas.0);
        self.config.size(formulas).ok_or_else(|| {
            let keys = if formulas.is_empty() {
                "key (the family names none)".into()
            } else {
                formulas.join(" or ")
            };
            LayoutError::ConfigLacks { size, keys }.into()
        })
    }

    fn experts(&self) -> Result<u64> {
        self.get("number of experts", self.family.sizes.experts.as_ref())
    }

    /// Applies `rule` to the tensor `info`, which stands for a plain weight of `shape`.
    fn apply(
        &self,
        rule: &Rule,
        number: Option<u64>,
        info: &TensorInfo,
        shape: &[u64],
        axes: &[Option<Along>],
    ) -> Result<TensorCut> {
        let disagrees = |expected| LayoutError::ShapeDisagrees {
            tensor: info.name.clone(),
            shape: info.shape.clone(),
            expected,
        };
        let mut cut = TensorCut::default();
        if let Some(layout) = rule.experts {
            let experts = self.experts()?;
            cut.experts = match layout {
                Experts::Stacked if shape.first() == Some(&experts) => {
                    axes[0].map(|along| ExpertCut::Stacked { axis: along.axis })
                }
                Experts::Stacked => return Err(disagrees(format!("{experts} experts along axis 0")).into()),
                Experts::Numbered => {
                    let number = number.filter(|&number| number < experts);
                    Some(ExpertCut::Numbered(
                        number.ok_or_else(|| disagrees(format!("an expert's number below {experts}")))?,
                    ))
                }
            };
        }
        let Some(axis) = rule.axis else { return Ok(cut) };
        let extent = *shape.get(axis).ok_or_else(|| disagrees(format!("an axis {axis}")))?;

        let sizes = &self.family.sizes;
        let granule = if rule.experts.is_some() { self.expert_granule } else { 1 };
        let heads = |part, size, formulas| -> Result<Run> {
            let unit = self.get("size of a head", rule.head_size.as_ref().or(sizes.head_size.as_ref()))?;
            Ok(Run { part, len: self.get(size, formulas)?.saturating_mul(unit), unit })
        };
        let run = |part| match part {
            Part::Heads => heads(part, "number of heads", sizes.heads.as_ref()),
            Part::KvHeads => heads(part, "number of key-value heads", sizes.kv_heads.as_ref()),
            Part::Width => Ok(Run { part, len: 0, unit: granule }),
            Part::Pairs => Ok(Run { part, len: 0, unit: 2 * granule }),
        };
        let mut runs: SmallVec<[Run; 3]> = rule.parts().map(run).collect::<Result<_>>()?;

        // The widths share equally what the heads leave.
        let for_heads = runs.iter().fold(0u64, |sum, run| sum.saturating_add(run.len));
        let widths = runs.iter().filter(|run| run.len == 0).count() as u64;
        let width = extent.saturating_sub(for_heads).checked_div(widths).unwrap_or(0);
        let has_odd_pairs = width % 2 == 1 && runs.iter().any(|run| run.part == Part::Pairs);
        if for_heads.saturating_add(width * widths) != extent || has_odd_pairs {
            let describe = |run: &Run| match run.part {
                Part::Width => "a width".to_owned(),
                Part::Pairs => "pairs".to_owned(),
                _ => format!("{} heads of {}", run.len / run.unit, run.unit),
            };
            let parts: Vec<_> = runs.iter().map(describe).collect();
            return Err(disagrees(format!("{} along axis {axis}", parts.join(", then "))).into());
        }
        runs.iter_mut().filter(|run| run.len == 0).for_each(|run| run.len = width);
        cut.axis = axes[axis].map(|along| AxisCut { runs, along, is_expert: rule.experts.is_some() });
        Ok(cut)
    }
}
