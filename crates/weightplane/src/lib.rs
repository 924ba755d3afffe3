//! Keeps model weights in the right place across workers.
//!
//! Every call is right or loud: missing, surplus or damaged data is an [`Error`] that names the
//! cause. Output appears whole and synced, or not at all, and file-to-file work takes a fixed amount
//! of memory.
//!
//! A `model` is a weights file, a model's folder, one bundle or a folder of bundles, given as a
//! local path or a URL such as `hf://org/name`.
//!
//! ```
//! use weightplane::{Dtype, LayoutOptions, LoadOptions, SplitOptions, Tensor};
//!
//! # let folder = tempfile::tempdir().unwrap();
//! # let (model, bundles) = (folder.path().join("model.safetensors"), folder.path().join("bundles"));
//! let first = Tensor::new(Dtype::U8, &[2, 2], vec![1, 2, 3, 4])?;
//! let second = Tensor::new(Dtype::U8, &[2, 2], vec![5, 6, 7, 8])?;
//! weightplane::save([("layers.0.weight", &first), ("layers.1.weight", &second)], &model, &Default::default())?;
//!
//! let layout = LayoutOptions { workers: Some(2), ..Default::default() };
//! weightplane::split(&model, &bundles, &SplitOptions { layout, ..Default::default() })?;
//!
//! let share = weightplane::load(&bundles, &LoadOptions { rank: Some(1), ..Default::default() })?;
//! assert_eq!(share["layers.1.weight"].bytes()?, [5, 6, 7, 8]);
//! # Ok::<(), weightplane::Error>(())
//! ```

pub mod average;
pub mod checkpoint;
#[cfg(feature = "cli")]
pub mod cli;
mod convert;
pub mod experts;
mod inspect;
mod layout;
mod load;
mod open;
pub mod patch;
mod side_files;
mod split;
mod usage;
mod verify;
mod write;

pub use convert::{ConvertOptions, ConvertReport, FloatType, convert};
pub use inspect::{Inspection, TensorSummary, inspect};
pub use layout::{LayoutOptions, Size};
pub use load::{LoadOptions, OnPassedOver, load, load_into, load_mapped};
pub use open::OpenOptions;
pub use side_files::side_files;
pub use split::{BundleSummary, Split, SplitOptions, split};
pub use usage::UsageError;
pub use verify::{Verified, VerifyOptions, verify};
pub use weightplane_base::{Control, Error, ErrorKind, Fault, Progress, Result, abridged};
pub use weightplane_checkpoint::Checkpoints;
pub use weightplane_collective::{self as collective, Group, GroupOptions, ReduceOp};
pub use weightplane_cuda::{CudaError, set_aside, to_device, to_host};
pub use weightplane_formats::Written;
pub use weightplane_shard::bundle::SetRecord;
pub use weightplane_shard::{Degrees, SchemeSummary};
pub use weightplane_tensor::{Buffer, Device, Dtype, Piece, Shape, StreamId, Tensor};
pub use write::{MergeOptions, SaveOptions, merge, save};
