//! Bundles: one folder for each worker, in cake's layout, with a manifest and checksums added.
//! `docs/bundles.md` specifies the format.

mod destination;
mod error;
mod manifest;
mod read;
mod replicas;
mod set;
mod write;

pub use destination::Destination;
pub use error::BundleError;
pub use manifest::{Manifest, SetRecord, TensorRecord};
pub use read::Bundle;
pub use set::BundleSet;
pub use write::{folder_name, write};

const FOLDER_SUFFIX: &str = "-node";
const TOPOLOGY: &str = "topology.yml";
/// The sub-folder that holds all of the following.
const MODEL: &str = "model";
const WEIGHTS: &str = "reduced.safetensors";
const CHECKSUMS: &str = "reduced.checksums";
const MANIFEST: &str = "bundle.json";
