use std::collections::{BTreeMap, HashMap};
use std::str::FromStr;

use serde::Deserialize;
use weightplane_base::Result;
use weightplane_plan::Catalog;
use weightplane_tensor::Dtype;

use crate::derived::{Block, Derived, Origins};
use crate::error::usage;
use crate::fetch::Values;
use crate::mean::{Mean, check_weight, divide, empty};
use crate::pairing::{Leeway, check_dtype, pair};
use crate::sorting::Network;
use crate::{AverageError, Input};

/// Beyond this a thread's share of all inputs would not fit the memory that is promised.
const MAX_INPUTS: usize = 4096;

/// How the floats at one position become one. Integers and booleans always take their maximum.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Rule {
    /// The weighted mean.
    #[default]
    Mean,
    /// The middle value, or the mean of the middle two.
    Median,
    /// The mean of what is left without the lowest and the highest.
    Trimmed,
}

impl FromStr for Rule {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name {
            "mean" => Ok(Self::Mean),
            "median" => Ok(Self::Median),
            "trimmed" => Ok(Self::Trimmed),
            _ => Err("use mean, median or trimmed"),
        }
    }
}

/// Options of [`average`].
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct AverageOptions {
    /// One for each input, for the mean; equal by default. They need not add up to 1.
    pub weights: Option<Vec<f64>>,
    /// How floats are combined.
    pub rule: Rule,
    /// The share of the inputs that the trimmed mean drops at each end, rounded down; 0.2 by default.
    pub trim: Option<f64>,
    /// Let inputs lack tensors. Each is then averaged over those that have it.
    pub partial: bool,
}

impl AverageOptions {
    fn checked_weights(&self, inputs: &[&Catalog]) -> Result<Vec<f64>> {
        if !(1..=MAX_INPUTS).contains(&inputs.len()) {
            return Err(usage(format!(
                "give from 1 to {MAX_INPUTS} models to average; an aggregator takes any number"
            )));
        }
        if self.trim.is_some_and(|trim| self.rule != Rule::Trimmed || !(0.0..0.5).contains(&trim)) {
            return Err(usage("trim is for the trimmed mean, and must be at least 0 and under 0.5"));
        }
        match &self.weights {
            None => Ok(vec![1.0; inputs.len()]),
            Some(_) if self.rule != Rule::Mean => {
                Err(usage("only the mean takes weights; leave out the weights or the rule"))
            }
            Some(weights) if weights.len() != inputs.len() => Err(usage(format!(
                "there are {} weights for {} models; give one for each",
                weights.len(),
                inputs.len()
            ))),
            Some(weights) => {
                weights
                    .iter()
                    .zip(inputs)
                    .try_for_each(|(&weight, input)| check_weight(weight, &input.name))?;
                Ok(weights.clone())
            }
        }
    }
}

/// The average of `inputs`, with their dtypes.
pub fn average<'a>(inputs: Vec<Input<'a>>, options: &AverageOptions) -> Result<Derived<'a>> {
    let catalogs: Vec<_> = inputs.iter().map(|input| input.catalog()).collect();
    let (weights, all) = (options.checked_weights(&catalogs)?, union(&catalogs, options.partial));
    let mut origins = vec![Origins::new(); all.tensors.len()];
    for (input, catalog) in catalogs.iter().enumerate() {
        let positions = pair(catalog, &all, Leeway { missing: options.partial, ..Leeway::NONE })?;
        origins
            .iter_mut()
            .zip(positions)
            .for_each(|(origins, tensor)| origins.extend(tensor.map(|tensor| (input, tensor))));
    }

    let mut networks = HashMap::new();
    for (info, origins) in all.tensors.iter().zip(&origins) {
        let ((input, tensor), rows) = (origins[0], origins.len());
        if check_dtype(catalogs[input], tensor)? == Dtype::C64 && options.rule != Rule::Mean {
            return Err(AverageError::Dtype {
                input: catalogs[input].name.clone(),
                tensor: info.name.clone(),
                dtype: info.dtype,
            }
            .into());
        }
        if origins.iter().all(|&(input, _)| weights[input] == 0.0) {
            return Err(usage(format!(
                "the weights of all models that have tensor {:?} are zero",
                info.name
            )));
        }
        let dropped = match options.rule {
            Rule::Mean => continue,
            Rule::Median => (rows - 1) / 2,
            Rule::Trimmed => (options.trim.unwrap_or(0.2) * rows as f64) as usize,
        };
        networks.entry(rows).or_insert_with(|| Network::new(rows, dropped.min((rows - 1) / 2)));
    }

    let kernel = move |inputs: &[Values<'_>], block: &mut Block<'_>| {
        if block.dtype.is_whole() {
            let mut greatest = vec![i128::MIN; block.wide.len()];
            for input in inputs.iter().filter(|values| weights[values.input] > 0.0) {
                greatest
                    .iter_mut()
                    .zip(input.integers())
                    .for_each(|(greatest, value)| *greatest = value.max(*greatest));
            }
            return block.put(greatest.into_iter());
        }
        if let Some(network) = networks.get(&inputs.len()) {
            return network.middle(inputs, block.spare, block.wide) && block.finish();
        }
        empty(block.wide);
        let add = |mean: Mean, values: &Values<'_>| mean.add(values, weights[values.input], 1.0, block.wide);
        let mean = inputs.iter().fold(Mean::of(block.dtype), add);
        divide(block.wide, mean.divisor());
        block.finish()
    };
    Ok(Derived::new(inputs, all.tensors.into_iter().zip(origins).collect(), kernel))
}

/// The tensors of the first model, and if `partial` also the first of each name that it lacks.
fn union(catalogs: &[&Catalog], partial: bool) -> Catalog {
    if !partial {
        return Catalog {
            name: catalogs[0].name.clone(),
            tensors: catalogs[0].tensors.clone(),
            ..Catalog::default()
        };
    }
    let tensors: BTreeMap<_, _> =
        catalogs.iter().rev().flat_map(|catalog| &catalog.tensors).map(|info| (&info.name, info)).collect();
    Catalog {
        name: "the other models".into(),
        tensors: tensors.into_values().cloned().collect(),
        ..Catalog::default()
    }
}
