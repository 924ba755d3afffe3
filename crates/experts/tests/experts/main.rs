//! Tests of the planner and the runtime through the crate's public names.
#![allow(clippy::unwrap_used, reason = "helpers of tests may fail as tests do")]

mod exhaustive;
mod planner;
mod runtime;
mod support;
