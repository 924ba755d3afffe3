//! Load balancing of mixture-of-experts layers.
//!
//! A layer has some *experts*, and the GPUs have at least as many *slots* for them. [`Loads`] say how
//! often each expert is picked. A [`Placement`] says which expert each slot holds, and an expert in
//! several slots has its load split evenly among those *replicas*.
//!
//! [`plan`] is the pure function from loads to a placement. A [`Balancer`] applies it to a running
//! model, and [`replay()`] to a recorded trace.

mod cluster;
mod error;
mod files;
mod loads;
mod moves;
mod placement;
mod planner;
mod replay;
mod routing;
mod runtime;

pub use cluster::Cluster;
pub use error::ExpertsError;
pub use files::{Format, is_statistics_file, read_loads, read_placement};
pub use loads::Loads;
pub use moves::{Move, Source};
pub use placement::{EMPTY, Imbalance, Placement};
pub use planner::{Plan, PlanOptions, plan};
pub use replay::{Replay, ReplayOptions, ReplayStep, replay};
pub use routing::Table;
pub use runtime::{Balancer, BalancerError, BalancerOptions, Holder, Policy, SumOverRanks, Switches};

/// The most slots, and so the most experts, in one layer.
pub const MAX_SLOTS: usize = 8192;
/// The most layers in a model.
pub const MAX_LAYERS: usize = 1024;
/// The most numbers in a trace.
pub const MAX_LOADS: usize = 1 << 27;
