//! A store of checkpoints that cannot be half-written. `docs/store-format.md` specifies it.
//!
//! A save writes immutable files and a manifest, and then commits by creating the next numbered file
//! of the log. Each commit lists the *line*: the versions that are kept, in order of step.

mod background;
mod check;
mod data;
mod error;
mod follow;
mod log;
mod mail;
mod manifest;
mod model;
mod pairing;
mod parts;
mod patches;
mod peers;
mod restore;
mod save;
mod state;
mod store;
mod table;
mod upkeep;
mod version;

pub use check::StepHealth;
pub use error::CheckpointError;
pub use follow::{Followed, Follower, Relay};
pub use log::{Kind, VersionRecord};
pub use manifest::{Block, Body, Chain, Item};
pub use restore::Restore;
pub use save::{Differences, SaveOptions, Saved};
pub use state::{Batches, Entry, Key, Leaf, Shard, State};
pub use store::{Checkpoints, Ranks};
pub use table::TableReader;
pub use upkeep::{Pruned, Retention};
pub use version::Version;
