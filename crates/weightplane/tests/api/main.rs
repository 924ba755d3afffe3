//! Tests of the public Rust API, in one binary so that they link once.
#![cfg(test)]

mod follow;
mod model;
mod reshard;
mod scale;
