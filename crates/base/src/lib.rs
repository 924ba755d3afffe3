//! What every layer of Weightplane shares: one error type, a handle to watch and stop a job, and
//! worker threads.

mod control;
mod error;
mod parallel;

pub use control::{Control, Phase, Progress};
pub use error::{Error, ErrorKind, Fault, Result, abridged};
pub use parallel::{cores, for_each_parallel, map_parallel};
