use std::process;
use std::sync::OnceLock;

use weightplane_base::Result;

/// A value made on first use, and again after a `fork`. A child has none of its parent's threads and
/// shares its sockets, so it must neither use nor drop its parent's runtime and connections.
///
/// Each generation has a link of its own in a chain, so a child never waits for a lock that some
/// thread of its parent held at the fork.
pub(crate) struct PerProcess<T> {
    owner: u32,
    value: OnceLock<T>,
    child: OnceLock<Box<Self>>,
}

impl<T> PerProcess<T> {
    pub(crate) fn new() -> Self {
        Self { owner: process::id(), value: OnceLock::new(), child: OnceLock::new() }
    }

    /// Threads that come at once may each call `make`; one result is kept.
    pub(crate) fn get_or_make(&self, make: impl FnOnce() -> Result<T>) -> Result<&T> {
        if self.owner != process::id() {
            return self.child.get_or_init(|| Box::new(Self::new())).get_or_make(make);
        }
        match self.value.get() {
            Some(value) => Ok(value),
            None => make().map(|value| self.value.get_or_init(|| value)),
        }
    }
}

impl<T> Drop for PerProcess<T> {
    fn drop(&mut self) {
        if self.owner != process::id() {
            std::mem::forget(self.value.take());
        }
    }
}
