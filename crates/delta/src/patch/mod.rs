//! Exact patches of dense tensors. `docs/patch-format.md` specifies them.
//!
//! A tensor is cut into *cells* at the boundaries of the receivers' shares, and a cell's packed bytes
//! into *tiles*. Each tile is coded alone, and has the hashes of its base and its result.

mod apply;
mod codec;
mod draft;
mod error;
mod format;
mod in_place;
mod make;
mod matching;
mod on_gpu;
mod read;
mod shares;
mod spill;
mod stage;
mod targets;
mod tiles;

pub use apply::{Applied, apply};
pub use draft::{Draft, Made, Summary};
pub use error::PatchError;
pub use in_place::Checked;
pub use make::make;
pub use read::Patch;
pub use shares::{Cuts, Holding, Receivers, Share};
pub use stage::Patched;
pub use targets::{Link, Target, Update, are_alike};
pub use tiles::TILE_BYTES;
