//! Who holds what. A [`Scheme`] says how to divide a model; a [`Layout`] applies it to a catalog,
//! as a pure function; [`bundle`] stores each worker's share so that it describes itself.

mod balance;
pub mod bundle;
mod config;
mod cutter;
mod error;
mod family;
mod group_index;
mod layers;
mod layout;
mod outline;
mod quantised;
mod role;
mod scales;
mod scheme;
mod stacks;
mod topology;
mod yaml;

pub use error::LayoutError;
pub use family::{Families, Family};
pub use group_index::Renumbered;
pub use layout::{Layout, Stage};
pub use scales::quantised_tensors;
pub use scheme::{Degrees, Scheme, SchemeSummary};
pub use topology::{Topology, TopologyError};
