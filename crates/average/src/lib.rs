//! Arithmetic on whole models: diffs, averages and outer optimizers.
//!
//! Tensors are matched by name, and no shape is broadcast. Floats are computed in f64 and rounded
//! once, integers are exact, and a value that is not finite is an error. Each result is a
//! [`Derived`] source, which is computed a piece at a time as it is loaded or written.

mod aggregator;
mod average;
mod derived;
mod diff;
mod error;
mod fetch;
mod load;
mod mean;
mod outer;
mod pairing;
mod sorting;

pub use aggregator::{Aggregator, AggregatorOptions, Form};
pub use average::{AverageOptions, Rule, average};
pub use derived::Derived;
pub use diff::{add_diff, diff};
pub use error::AverageError;
pub use load::{FillOptions, Loaded, load_into};
pub use outer::{Method, Moments, OuterOptimizer};

/// A model to compute with. Messages call it by its catalog's name.
pub type Input<'a> = Box<dyn weightplane_plan::Source + 'a>;
