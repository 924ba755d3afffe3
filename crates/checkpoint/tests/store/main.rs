//! The store, through its public API.

#![allow(clippy::unwrap_used, clippy::panic, reason = "helpers of tests fail as tests do")]

mod damage;
mod disk;
mod failures;
mod following;
mod model;
mod patches;
mod races;
mod ranks;
mod support;
