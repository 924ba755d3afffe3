//! Collectives over shared memory and TCP.
//!
//! - All ranks end a call with the same bits, and so does every rerun on the same hosts.
//! - No rank completes a call unless every rank made it with the same arguments.
//! - A rank that dies, freezes or is cut off is named to the others, which can go on without it.
//!
//! A *meeting* tells the ranks where the others listen. A thread of each rank then *watches* a few
//! of them, and makes *links* on demand. The caller's thread runs an *algorithm*, as steps on the
//! *wire*. Messages between two ranks go by *post*, on links of their own.

mod algorithm;
pub mod bench;
mod calls;
mod error;
mod group;
mod header;
mod interrupt;
mod launcher;
mod link;
mod meeting;
mod member;
mod net;
mod options;
mod pending;
mod post;
mod queue;
mod regroup;
mod tensors;
mod topology;
mod values;
mod watch;
mod wire;

pub use error::GroupError;
pub use group::Group;
pub use launcher::Launch;
pub use options::{Algorithm, GroupOptions, Interrupt, Transport};
pub use pending::Pending;
pub use post::{Delivered, Transfer};
pub use tensors::Call;
pub use values::{Element, Values, ValuesMut};
pub use weightplane_tensor::ReduceOp;

/// No invariant here spans a panic, so a poisoned lock is as good as any.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
