//! Diffs, averages and outer optimizers, on models in files or in memory.
//!
//! ```
//! use weightplane::average::{AverageOptions, Weights, average};
//! use weightplane::{Dtype, OpenOptions, Tensor};
//!
//! let client = |value: f32| Tensor::new(Dtype::F32, &[1], value.to_le_bytes().to_vec());
//! let (a, b) = (client(1.0)?, client(5.0)?);
//! let clients = [&a, &b].map(|tensor| Weights::Tensors(vec![("w".into(), tensor)]));
//! let options = AverageOptions { weights: Some(vec![3.0, 1.0]), ..Default::default() };
//! let mean = average(clients, &options, &OpenOptions::default())?.load(&Default::default())?;
//! assert_eq!(mean["w"].bytes()?, 2_f32.to_le_bytes());
//! # Ok::<(), weightplane::Error>(())
//! ```

use std::path::{Path, PathBuf};

use weightplane_average as arithmetic;
pub use weightplane_average::{
    Aggregator, AggregatorOptions, AverageError, AverageOptions, Derived, FillOptions, Form, Input, Loaded,
    Method, Moments, OuterOptimizer, Rule,
};
use weightplane_base::Result;
use weightplane_formats::{Written, write_model};
use weightplane_plan::{Catalog, MemorySource, TensorInfo};
use weightplane_tensor::{Dtype, Tensor};

use crate::open::{Model, locate};
use crate::write::write_options;
use crate::{MergeOptions, OpenOptions};

/// A model to compute with.
pub enum Weights<'a> {
    /// Any MODEL.
    Model(PathBuf),
    /// Tensors by name. They may be strided and may share memory.
    Tensors(Vec<(String, &'a Tensor)>),
}

impl<'a> Weights<'a> {
    /// Messages call tensors in memory by `role`, and a MODEL by its path.
    pub fn open(self, role: &str, options: &OpenOptions) -> Result<Input<'a>> {
        Ok(match self {
            Self::Model(path) => Box::new(Model::find(&path, options)?.open()?),
            Self::Tensors(tensors) => Box::new(MemorySource::new(tensors, Default::default())?.named(role)),
        })
    }

    /// As [`open`](Self::open), but stored tables are refused: their rows belong to other keys in each model.
    fn open_dense(self, role: &str, options: &OpenOptions) -> Result<Input<'a>> {
        let input = self.open(role, options)?;
        let catalog = input.catalog();
        if let Some(table) = keyed_table(catalog).filter(|_| !input.stored().is_empty()) {
            return Err(AverageError::Table { input: catalog.name.clone(), table: table.into() }.into());
        }
        Ok(input)
    }

    /// As [`open`](Self::open), but stored tables are refused, and so are quantised weights: their codes mean
    /// nothing without their scales.
    pub fn open_to_average(self, role: &str, options: &OpenOptions) -> Result<Input<'a>> {
        let input = self.open_dense(role, options)?;
        let catalog = input.catalog();
        if catalog.tensors.iter().all(|info| info.dtype.is_castable() && info.dtype.bits() > 8) {
            return Ok(input);
        }
        let quantised = weightplane_shard::quantised_tensors(catalog).into_iter().zip(&catalog.tensors);
        match quantised
            .into_iter()
            .find(|(is_quantised, info)| *is_quantised && (info.dtype.is_whole() || info.dtype.bits() <= 8))
        {
            Some((_, info)) => {
                Err(AverageError::Quantised { input: catalog.name.clone(), tensor: info.name.clone() }.into())
            }
            None => Ok(input),
        }
    }
}

/// As a MODEL, a table is 64-bit `NAME.keys` beside columns with as many rows.
fn keyed_table(catalog: &Catalog) -> Option<&str> {
    catalog.tensors.iter().find_map(|keys| {
        let table = keys.name.strip_suffix(".keys")?;
        let is_column = |info: &TensorInfo| {
            info.name != keys.name
                && info.name.starts_with(&keys.name[..=table.len()])
                && info.shape.first() == keys.shape.first()
        };
        let are_keys = matches!(keys.dtype, Dtype::I64 | Dtype::U64) && keys.shape.len() == 1;
        (are_keys && catalog.tensors.iter().any(is_column)).then_some(table)
    })
}

/// The average of `models`, to [load](Derived::load) or [`save`].
pub fn average<'a>(
    models: impl IntoIterator<Item = Weights<'a>>,
    options: &AverageOptions,
    open: &OpenOptions,
) -> Result<Derived<'a>> {
    let inputs = models
        .into_iter()
        .zip(0..)
        .map(|(model, index): (_, usize)| model.open_to_average(&format!("input {index}"), open));
    arithmetic::average(inputs.collect::<Result<_>>()?, options)
}

/// `local` minus `reference`, for each tensor of `reference`, or unless `strict` for those that both have.
pub fn diff<'a>(
    local: Weights<'a>,
    reference: Weights<'a>,
    strict: bool,
    open: &OpenOptions,
) -> Result<Derived<'a>> {
    arithmetic::diff(
        local.open_dense("the local model", open)?,
        reference.open_dense("the reference", open)?,
        strict,
    )
}

/// `reference` plus `diff`. Unless `strict`, tensors that only `reference` has stay as they are, and those
/// that only `diff` has are left out. The key in `open` is that of `reference`.
pub fn add_diff<'a>(
    reference: Weights<'a>,
    diff: Weights<'a>,
    strict: bool,
    open: &OpenOptions,
) -> Result<Derived<'a>> {
    let plain = OpenOptions { control: open.control.clone(), ..OpenOptions::default() };
    arithmetic::add_diff(reference.open_dense("the reference", open)?, diff.open("the diff", &plain)?, strict)
}

/// Copies `weights` into the targets of the same names, all or nothing.
pub fn load_into(
    targets: &mut [(&str, &mut Tensor)],
    weights: Weights<'_>,
    options: FillOptions,
    open: &OpenOptions,
) -> Result<Loaded> {
    arithmetic::load_into(targets, weights.open("the weights", open)?, options, &open.control)
}

/// Computes `result` into one file or a model's folder, in a fixed amount of memory.
pub fn save(result: &Derived<'_>, output: impl AsRef<Path>, options: &MergeOptions) -> Result<Written> {
    let output = locate(output.as_ref(), &options.control)?;
    write_model(result, &output, &write_options(options.force, options.max_shard_size), &options.control)
}
