//! Weight files and model folders. Reading a format means saying where its tensors lie; writing one
//! means laying out a stream. The executor moves the bytes.

mod dcp;
mod earlier;
mod error;
mod file;
mod folder;
pub mod index;
pub mod json;
mod limits;
mod nemo;
mod pickle;
mod region;
pub mod safetensors;
pub mod select;
pub mod side_files;
mod torch;
mod write;
mod zip;

pub use error::FormatError;
pub use folder::{OpenOptions, holds_model, open};
pub use torch::TorchError;
pub use write::{WriteOptions, Written, write_model};
