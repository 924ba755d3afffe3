//! Groups whose ranks are threads, over real sockets and shared memory. Faults of whole processes are
//! in `tests/test_group_faults.py`.
#![allow(clippy::unwrap_used, reason = "these are tests")]

mod calls;
mod disagreement;
mod joining;
mod messages;
mod support;
