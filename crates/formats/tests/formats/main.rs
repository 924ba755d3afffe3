//! The formats, through their public API. The comparisons with torch itself are in Python.

#![allow(clippy::unwrap_used, clippy::panic, reason = "helpers of tests fail as tests do")]

mod folders;
mod limits;
mod memory;
mod mutation;
mod remote;
mod safetensors_files;
mod support;
mod torch_read;
mod torch_write;
