//! How bytes move. A [`Source`] lists tensors and fills buffers with pieces of them. A [`Plan`] says
//! which pieces go where in which output streams. [`execute`] runs any plan, in parallel tiles,
//! into memory or [`Sink`]s. A stage, such as [`Comparison`], is a source that wraps others.

mod blobs;
mod catalog;
mod compare;
mod convert;
mod coordinator;
mod error;
mod execute;
mod gather;
mod load;
mod load_into;
mod matching;
mod memory;
pub mod names;
mod plan;
mod scatter;
mod sink;
mod source;
mod stored;
mod tiles;

pub use blobs::{TensorBlob, source_of_blob};
pub use catalog::{Catalog, SideFile, TensorInfo};
pub use compare::{Comparison, read_through};
pub use convert::{Conversion, Converted};
pub use coordinator::Coordinator;
pub use error::PlanError;
pub use execute::{execute, take};
pub use load::{load, load_in, load_mapped, load_on};
pub use load_into::{check_apart, load_into, view_of};
pub use matching::{Mismatch, Signature, match_tensors};
pub use memory::MemorySource;
pub use plan::{Content, Plan, Span, Stream, Wanted};
pub use scatter::fill_tensors;
pub use sink::{ChecksumSink, Discard, FileSink, Sink, Target};
pub use source::{Read, Scratch, Source, copies_for};
pub use stored::{Chunk, Chunks, Inventory, StoredSource};
