//! Each test body runs on the host and on a GPU, and the results must be the same bits. Without a GPU, the
//! second run is on the stand-in for the driver in `simulator/`, which runs the kernels' source on the CPU.

#![allow(clippy::unwrap_used, reason = "helpers of tests fail as tests do")]

mod experts;
mod files;
mod patches;
mod stores;
mod support;
