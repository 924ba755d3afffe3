//! A forked child, such as a data loader's worker, inherits a rank's sockets. If it kept them, the
//! others would not learn of that rank's death while the child lives.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, Once};

use crate::lock;

static OPEN: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());
static FORKS: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static HELD: Cell<Option<MutexGuard<'static, BTreeSet<RawFd>>>> = const { Cell::new(None) };
}

/// Differs in a forked child from what it was in the parent.
pub(crate) fn generation() -> usize {
    FORKS.load(Relaxed)
}

/// A socket that forked children do not share.
pub(crate) struct Private(OwnedFd);

impl Private {
    pub(crate) fn new(socket: OwnedFd) -> Self {
        static HOOK: Once = Once::new();
        // SAFETY: the hooks are plain functions, and the child's makes only async-signal-safe calls.
        HOOK.call_once(|| _ = unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) });
        lock(&OPEN).insert(socket.as_raw_fd());
        Self(socket)
    }
}

impl Drop for Private {
    fn drop(&mut self) {
        lock(&OPEN).remove(&self.0.as_raw_fd());
    }
}

impl AsFd for Private {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsRawFd for Private {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

extern "C" fn before() {
    HELD.set(Some(lock(&OPEN)));
}

extern "C" fn in_parent() {
    HELD.take();
}

extern "C" fn in_child() {
    FORKS.fetch_add(1, Relaxed);
    let Some(open) = HELD.take() else { return };
    let Ok(blank) = rustix::event::eventfd(0, rustix::event::EventfdFlags::CLOEXEC) else { return };
    for &socket in open.iter() {
        // SAFETY: the number belongs to a `Private`, and stays open for it to close.
        unsafe { libc::dup3(blank.as_raw_fd(), socket, libc::O_CLOEXEC) };
    }
}
