//! What leads from one version to the next: a [`patch`] of dense tensors, or an update of a table.
//!
//! Keyed tables are kept as a base and deltas. Each is stored as segments that are sorted by key, so a chain
//! of any size is replayed by one streaming [`Merge`].

mod error;
mod merge;
pub mod patch;
mod picked;
mod rows;
mod segment;
mod sharding;
mod upsert;

pub use error::TableError;
pub use merge::{Merge, StoredRows, StoredSegment};
pub use picked::{Picked, RowReader};
pub use rows::{Column, Rows};
pub use segment::{KeySummary, Segment};
pub use sharding::{Modulo, Ownership, Sharding};
pub use upsert::Upsert;
