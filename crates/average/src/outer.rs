//! Optimizers that take the clients' mean diff as their gradient, with the opposite sign.

use std::collections::{BTreeMap, HashSet};

use serde::Deserialize;
use weightplane_base::{Control, Result};
use weightplane_plan::{Catalog, MemorySource, Source, TensorInfo};
use weightplane_tensor::{Tensor, exact};

use crate::Form;
use crate::derived::{Block, Borrowed, Derived, Origins};
use crate::diff::{combine, diff_dtype};
use crate::error::usage;
use crate::fetch::Values;
use crate::pairing::{Leeway, check_dtype, of_a_kind, pair};

/// The statistics of torch's and Keras's normalisation layers.
const BUFFER_NAMES: [&str; 4] = ["running_mean", "running_var", "moving_mean", "moving_variance"];

/// How a step is made from the diff `d`. Moments start at zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Method {
    /// `m = momentum m + d`, and the step is `m`.
    FedAvgM,
    /// DiLoCo's: the same `m`, and the step is `d + momentum m`.
    Nesterov,
    /// `m` and `v` are moving means of `d` and `d²`. The step is `m / (√v + tau)`, with Flower's correction.
    FedAdam,
    /// As FedAdam, but `v` moves towards `d²` by `(1 - beta2) d²`, and there is no correction.
    FedYogi,
    /// `v` is the sum of `d²`, and the step is `d / (√v + tau)`.
    FedAdagrad,
}

/// What an optimizer remembers: tensors in f32, or in f64 for weights of that type.
#[derive(Debug, Default)]
pub struct Moments {
    /// The steps made so far.
    pub round: u64,
    /// `m`, by name.
    pub first: BTreeMap<String, Tensor>,
    /// `v`, by name.
    pub second: BTreeMap<String, Tensor>,
}

/// A method and its settings. Those left out are Flower's defaults, or DiLoCo's.
#[derive(Clone, Debug, Deserialize)]
pub struct OuterOptimizer {
    /// How steps are made.
    pub method: Method,
    /// What each step is multiplied by.
    pub lr: Option<f64>,
    /// The decay of `m`.
    pub momentum: Option<f64>,
    /// The decay of `v`.
    pub beta2: Option<f64>,
    /// What keeps the divisor from zero.
    pub tau: Option<f64>,
    /// The floats that are averaged and not stepped, besides integers and those whose names are those
    /// of a normalisation layer's statistics.
    pub buffers: Option<Vec<String>>,
}

#[derive(Clone, Copy)]
struct Settings {
    method: Method,
    lr: f64,
    momentum: f64,
    beta2: f64,
    tau: f64,
}

impl OuterOptimizer {
    /// `method` with its default settings.
    pub fn new(method: Method) -> Self {
        Self { method, lr: None, momentum: None, beta2: None, tau: None, buffers: None }
    }

    /// Fails if a setting is out of its range.
    pub fn check(&self) -> Result<()> {
        self.settings(1).map(drop)
    }

    fn settings(&self, round: u64) -> Result<Settings> {
        let (lr, momentum) = match self.method {
            Method::FedAvgM => (1.0, 0.0),
            Method::Nesterov => (0.7, 0.9),
            Method::FedAdam | Method::FedAdagrad => (0.1, 0.9),
            Method::FedYogi => (0.01, 0.9),
        };
        let (mut lr, momentum) = (self.lr.unwrap_or(lr), self.momentum.unwrap_or(momentum));
        let (beta2, tau) = (self.beta2.unwrap_or(0.99), self.tau.unwrap_or(1e-3));
        if !(lr >= 0.0
            && lr.is_finite()
            && (0.0..1.0).contains(&momentum)
            && (0.0..1.0).contains(&beta2)
            && tau > 0.0)
        {
            return Err(usage(
                "lr must be at least 0, momentum and beta2 from 0 to under 1, and tau above 0",
            ));
        }
        if self.method == Method::FedAdam {
            // Flower counts one round ahead.
            let power = round as f64 + 1.0;
            lr *= (1.0 - beta2.powf(power)).sqrt() / (1.0 - momentum.powf(power));
        }
        Ok(Settings { method: self.method, lr, momentum, beta2, tau })
    }

    /// For each tensor, whether it is stepped.
    fn stepped(&self, model: &Catalog) -> Result<Vec<bool>> {
        let is_number = |info: &TensorInfo| info.name.bytes().all(|byte| byte.is_ascii_digit());
        if self.buffers.is_none() && model.tensors.iter().all(is_number) {
            return Err(usage(
                "the tensors have numbers for names, so say which are buffers, even if none is",
            ));
        }
        if let Some(name) = self.buffers.iter().flatten().find(|name| model.find(name).is_none()) {
            return Err(usage(format!("{} has no tensor {name:?}, which is listed as a buffer", model.name)));
        }
        let listed: HashSet<_> = self.buffers.iter().flatten().collect();
        let is_buffer =
            |name: &String| listed.contains(name) || BUFFER_NAMES.iter().any(|ending| name.ends_with(ending));
        let is_stepped = |(tensor, info): (usize, &TensorInfo)| {
            Ok(!check_dtype(model, tensor)?.is_whole() && !is_buffer(&info.name))
        };
        model.tensors.iter().enumerate().map(is_stepped).collect()
    }

    /// Returns the new weights and moments, and changes neither of those given. `average` is the clients'
    /// mean, as weights or as a diff.
    pub fn step(
        &self,
        weights: &dyn Source,
        (average, form): (&dyn Source, Form),
        moments: &Moments,
        control: &Control,
    ) -> Result<(BTreeMap<String, Tensor>, Moments)> {
        let (model, round) = (weights.catalog(), moments.round.saturating_add(1));
        let (settings, stepped) = (self.settings(round)?, self.stepped(model)?);
        let positions = pair(average.catalog(), model, Leeway { dtypes: of_a_kind, ..Leeway::NONE })?;
        let positions: Vec<_> = positions.into_iter().flatten().collect();
        let origins = |tensor: usize| Origins::from_slice(&[(0, tensor), (1, positions[tensor])]);
        let diff = move |inputs: &[Values<'_>], wide: &mut [f64]| {
            inputs[1].widen(wide);
            if form == Form::Weights {
                exact::add_scaled(inputs[0].dtype, inputs[0].bytes, -1.0, wide);
            }
        };

        let (tensors, mut forms) = ((0..stepped.len()).filter(|&tensor| stepped[tensor]), Catalog::default());
        let form_of = |info: &TensorInfo| {
            TensorInfo::new(info.name.clone(), diff_dtype(info.dtype, info.dtype), info.shape.clone())
        };
        forms.tensors =
            tensors.clone().map(|tensor| form_of(&model.tensors[tensor])).collect::<Result<_>>()?;
        forms.name = format!("the parameters of {}", model.name);
        let advance = |old: &BTreeMap<String, Tensor>, update: fn(Settings, f64, f64) -> f64| {
            let (old, is_fresh) = (source_of(old)?, moments.round == 0 || forms.tensors.is_empty());
            if !is_fresh {
                pair(old.catalog(), &forms, Leeway::NONE)?;
            }
            let with_old = |(tensor, place): (usize, usize)| {
                origins(tensor).into_iter().chain((!is_fresh).then_some((2, place))).collect()
            };
            let tensors = forms.tensors.iter().cloned().zip(tensors.clone().zip(0..).map(with_old)).collect();
            let kernel = |inputs: &[Values<'_>], block: &mut Block<'_>| {
                diff(inputs, block.wide);
                match inputs.get(2) {
                    Some(old) => {
                        exact::each(old.dtype, old.bytes, block.wide, |diff, old| update(settings, old, diff))
                    }
                    None => block.wide.iter_mut().for_each(|diff| *diff = update(settings, 0.0, *diff)),
                }
                block.finish()
            };
            Derived::new(
                vec![Box::new(Borrowed(weights)), Box::new(Borrowed(average)), Box::new(old)],
                tensors,
                kernel,
            )
            .load(control)
        };
        let is_adaptive = !matches!(self.method, Method::FedAvgM | Method::Nesterov);
        let first = if self.method == Method::FedAdagrad {
            BTreeMap::new()
        } else {
            advance(&moments.first, Settings::first)?
        };
        let second = if is_adaptive { advance(&moments.second, Settings::second)? } else { BTreeMap::new() };

        let describe = |(tensor, info): (usize, &TensorInfo)| {
            let of_moments = [(2, !first.is_empty()), (3, is_adaptive)].into_iter().filter(|each| each.1);
            let place = forms
                .find(&info.name)
                .into_iter()
                .flat_map(|place| of_moments.clone().map(move |(input, _)| (input, place)));
            (info.clone(), origins(tensor).into_iter().chain(place).collect())
        };
        let kernel = |inputs: &[Values<'_>], block: &mut Block<'_>| {
            if inputs.len() > 2 {
                diff(inputs, block.wide);
                settings.apply(inputs, block.wide);
            } else if form == Form::Diff {
                return combine(inputs, 1, block);
            } else if block.dtype.is_whole() {
                return block.put(inputs[1].integers());
            } else {
                inputs[1].widen(block.wide);
            }
            block.finish()
        };
        let inputs: Vec<crate::Input<'_>> = vec![
            Box::new(Borrowed(weights)),
            Box::new(Borrowed(average)),
            Box::new(source_of(&first)?),
            Box::new(source_of(&second)?),
        ];
        let stepped = Derived::new(inputs, model.tensors.iter().enumerate().map(describe).collect(), kernel)
            .load(control)?;
        Ok((stepped, Moments { round, first, second }))
    }
}

fn source_of(moments: &BTreeMap<String, Tensor>) -> Result<MemorySource<'_>> {
    Ok(MemorySource::new(moments.iter().map(|(name, tensor)| (name.clone(), tensor)), BTreeMap::new())?
        .named("the optimizer's state"))
}

impl Settings {
    fn first(self, old: f64, diff: f64) -> f64 {
        let is_sum = matches!(self.method, Method::FedAvgM | Method::Nesterov);
        self.momentum * old + if is_sum { diff } else { (1.0 - self.momentum) * diff }
    }

    fn second(self, old: f64, diff: f64) -> f64 {
        let square = diff * diff;
        match self.method {
            Method::FedAdam => self.beta2 * old + (1.0 - self.beta2) * square,
            Method::FedYogi if old == square => old,
            Method::FedYogi => old - (1.0 - self.beta2) * square.copysign(old - square),
            _ => old + square,
        }
    }

    /// Turns the diff in `wide` into the new weights. `inputs` are the weights, the average and the new moments.
    fn apply(self, inputs: &[Values<'_>], wide: &mut [f64]) {
        let (weights, first, last) = (&inputs[0], &inputs[2], &inputs[inputs.len() - 1]);
        match self.method {
            Method::Nesterov => exact::add_scaled(first.dtype, first.bytes, self.momentum, wide),
            Method::FedAdagrad => {}
            _ => first.widen(wide),
        }
        if matches!(self.method, Method::FedAdam | Method::FedYogi | Method::FedAdagrad) {
            exact::each(last.dtype, last.bytes, wide, |step, second| step / (second.sqrt() + self.tau));
        }
        exact::each(weights.dtype, weights.bytes, wide, |step, weight| weight + self.lr * step);
    }
}
