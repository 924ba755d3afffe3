//! The weighted mean of clients that come one at a time.
//!
//! A client that sends weights `x` and is clipped by `s` stands for `s x + (1 - s) r`, where `r` is the
//! reference. One that sends a diff `d` stands for `s d + r`. So only `s x` and `s d` are summed by
//! element, and each tensor keeps one number for how much of `r` belongs to it.

mod pass;

use std::collections::BTreeMap;

use serde::Deserialize;
use weightplane_base::{Control, Result};
use weightplane_plan::{Catalog, MemorySource, Source, TensorInfo};
use weightplane_tensor::{Dtype, Pages, Tensor, exact};

use self::pass::Pass;
use crate::AverageError;
use crate::derived::{Block, Derived};
use crate::diff::diff_dtype;
use crate::error::usage;
use crate::fetch::{Values, count};
use crate::mean::{Mean, check_weight, divide};
use crate::pairing::{Leeway, check_dtype, of_a_kind, pair};

/// What a client sends, or what is asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// A model.
    Weights,
    /// A model minus the reference.
    Diff,
}

/// Options of an [`Aggregator`].
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default)]
pub struct AggregatorOptions {
    /// Scale down each client's diff to at most this L2 norm, over all of its floats.
    pub clip: Option<f64>,
    /// Let clients lack tensors. Each is then averaged over those that sent it.
    pub partial: bool,
}

/// Holds 8 bytes for each element of the model, however many clients there are.
pub struct Aggregator {
    reference: Option<Vec<(String, Tensor)>>,
    options: AggregatorOptions,
    round: Option<Round>,
    spoilt_by: Option<String>,
}

struct Round {
    /// The reference, or else the first client.
    layout: Catalog,
    form: Form,
    tallies: Vec<Tally>,
    /// Sums as f64, and the maxima of integers as i64 or u64.
    sums: Pages,
    clients: usize,
}

#[derive(Clone, Copy)]
struct Tally {
    start: usize,
    mean: Mean,
    /// The weight of the reference in the sum of weights, and in the sum of diffs.
    reference: [f64; 2],
}

fn held_as(dtype: Dtype) -> Dtype {
    if dtype == Dtype::U64 { dtype } else { Dtype::I64 }
}

impl Round {
    fn new(model: &Catalog, form: Form) -> Result<Self> {
        let (mut tallies, mut end) = (Vec::new(), 0);
        for (tensor, info) in model.tensors.iter().enumerate() {
            tallies.push(Tally {
                start: end,
                mean: Mean::of(check_dtype(model, tensor)?),
                reference: [0.0; 2],
            });
            end += count(info) as usize;
        }
        let layout =
            Catalog { name: model.name.clone(), tensors: model.tensors.clone(), ..Catalog::default() };
        Ok(Self { layout, form, tallies, sums: Pages::recycled(end as u64 * 8)?, clients: 0 })
    }
}

impl Aggregator {
    /// The `reference` is the model that clients started from. It is needed to mix weights and diffs, to
    /// clip weights, and for partial clients.
    pub fn new(reference: Option<Vec<(String, Tensor)>>, options: AggregatorOptions) -> Result<Self> {
        if options.clip.is_some_and(|clip| !(clip > 0.0 && clip.is_finite())) {
            return Err(usage("the norm to clip to must be above 0"));
        }
        if options.partial && reference.is_none() {
            return Err(usage("partial clients need a reference, which says what tensors there are"));
        }
        Ok(Self { reference, options, round: None, spoilt_by: None })
    }

    /// The number of clients that have been added.
    pub fn clients(&self) -> usize {
        self.round.as_ref().map_or(0, |round| round.clients)
    }

    /// Forgets all clients.
    pub fn reset(&mut self) {
        (self.round, self.spoilt_by) = (None, None);
    }

    /// Adds a client, all of it or nothing. Returns the norm of its diff before clipping, if that is known.
    pub fn add(
        &mut self,
        client: &dyn Source,
        form: Form,
        weight: f64,
        control: &Control,
    ) -> Result<Option<f64>> {
        self.check_unspoilt()?;
        let (name, reference) = (&client.catalog().name, source_of(&self.reference)?);
        check_weight(weight, name)?;
        if reference.is_none() && form == Form::Weights && self.options.clip.is_some() {
            return Err(usage("clipping weights needs a reference"));
        }
        if self.round.as_ref().is_none_or(|round| round.clients == 0) {
            self.round =
                Some(Round::new(reference.as_ref().map_or(client.catalog(), Source::catalog), form)?);
        }
        let Some(round) = self.round.as_mut().filter(|round| reference.is_some() || round.form == form)
        else {
            return Err(usage("mixing weights and diffs needs a reference"));
        };
        let dtypes = if form == Form::Diff && reference.is_some() { of_a_kind } else { Leeway::NONE.dtypes };
        let leeway = Leeway { missing: self.options.partial, dtypes, ..Leeway::NONE };
        let positions = pair(client.catalog(), &round.layout, leeway)?;
        let pass = Pass::new(client, reference.as_ref(), &round.layout, &positions, form);

        let norm = client.read_whole(control, || pass.check(self.options.clip.is_some(), control))?;
        let scale = self.options.clip.filter(|&clip| norm > clip).map_or(1.0, |clip| clip / norm);
        if weight > 0.0 {
            // Stopping half way would spoil the sum.
            let unstoppable = Control { threads: control.threads, ..Control::default() };
            let added = pass.add(
                bytemuck::cast_slice_mut(&mut round.sums),
                &round.tallies,
                (weight, scale),
                &unstoppable,
            );
            added.inspect_err(|_| self.spoilt_by = Some(name.clone()))?;
        }
        let share = if form == Form::Diff { [1.0, 0.0] } else { [1.0 - scale, -scale] };
        for (tally, _) in round.tallies.iter_mut().zip(&positions).filter(|(_, position)| position.is_some())
        {
            tally.mean.total += weight;
            tally.reference = [0, 1].map(|side| tally.reference[side] + weight * share[side]);
        }
        round.clients += 1;
        Ok((reference.is_some() || form == Form::Diff).then_some(norm))
    }

    /// The mean so far, by default as weights if there is a reference, and otherwise as the clients came.
    /// A tensor that no client sent is as in the reference.
    pub fn result(&self, form: Option<Form>, control: &Control) -> Result<BTreeMap<String, Tensor>> {
        self.check_unspoilt()?;
        let round =
            self.round.as_ref().filter(|round| round.tallies.iter().any(|tally| tally.mean.total > 0.0));
        let round = round.ok_or_else(|| usage("no client with a weight above zero has been added"))?;
        let reference = source_of(&self.reference)?;
        if reference.is_none() && form.is_some_and(|form| form != round.form) {
            return Err(usage("turning weights into a diff, or back, needs a reference"));
        }
        let is_diff = reference.is_some() && form == Some(Form::Diff);
        let describe = |(tensor, info): (usize, &TensorInfo)| {
            let dtype = if is_diff { diff_dtype(info.dtype, info.dtype) } else { info.dtype };
            Ok((
                TensorInfo::new(info.name.clone(), dtype, info.shape.clone())?,
                reference.iter().map(|_| (0, tensor)).collect(),
            ))
        };
        let tensors = round.layout.tensors.iter().enumerate().map(describe).collect::<Result<_>>()?;
        let kernel = |reference: &[Values<'_>], block: &mut Block<'_>| {
            let (tally, reference) = (round.tallies[block.tensor], reference.first());
            let sums = &round.sums[(tally.start + block.first) * 8..][..block.wide.len() * 8];
            if let Some(reference) = reference.filter(|_| tally.mean.total == 0.0) {
                if is_diff {
                    block.bytes.fill(0)
                } else {
                    block.bytes.copy_from_slice(reference.bytes)
                }
                return true;
            }
            if block.dtype.is_whole() {
                let greatest = exact::integers(held_as(round.layout.tensors[block.tensor].dtype), sums);
                return match reference.filter(|_| is_diff) {
                    Some(reference) => block.put(greatest.zip(reference.integers()).map(|(a, b)| a - b)),
                    None => block.put(greatest),
                };
            }
            block.wide.copy_from_slice(bytemuck::cast_slice(sums));
            divide(block.wide, tally.mean.divisor());
            let factor = tally.reference[usize::from(is_diff)] / tally.mean.total;
            if let Some(reference) = reference.filter(|_| factor != 0.0) {
                exact::add_scaled(reference.dtype, reference.bytes, factor, block.wide);
            }
            block.finish()
        };
        Derived::new(reference.into_iter().map(|source| Box::new(source) as _).collect(), tensors, kernel)
            .load(control)
    }

    fn check_unspoilt(&self) -> Result<()> {
        self.spoilt_by.clone().map_or(Ok(()), |input| Err(AverageError::Spoilt { input }.into()))
    }
}

fn source_of(reference: &Option<Vec<(String, Tensor)>>) -> Result<Option<MemorySource<'_>>> {
    let source = |tensors| {
        MemorySource::new(
            <&Vec<_>>::into_iter(tensors).map(|(name, tensor): &(String, _)| (name.clone(), tensor)),
            BTreeMap::new(),
        )
    };
    Ok(reference.as_ref().map(source).transpose()?.map(|source| source.named("the reference")))
}
