//! An [`Interrupt`] may run any code, such as a Python signal handler, while its thread holds the
//! locks of a call. That code must not wait for them.

use std::cell::Cell;
use std::sync::Arc;

use crate::Interrupt;
use crate::watch::Service;

thread_local! {
    /// The address of the service whose call this thread has broken off, or 0.
    static INTERRUPTED: Cell<usize> = const { Cell::new(0) };
}

/// `interrupt`, for the waits of the group of `service` that hold a lock.
pub(crate) fn marked(interrupt: Interrupt, service: &Arc<Service>) -> Interrupt {
    let group = Arc::as_ptr(service).addr();
    Arc::new(move || {
        let outer = INTERRUPTED.replace(group);
        let outcome = interrupt();
        INTERRUPTED.set(outer);
        outcome
    })
}

/// Whether this thread is in the middle of a call on the group of `service`.
pub(crate) fn is_inside(service: &Arc<Service>) -> bool {
    INTERRUPTED.get() == Arc::as_ptr(service).addr()
}
