use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;

use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;
use weightplane_base::Result;

use crate::Interrupt;
use crate::error::{broken, cannot};
use crate::link::NAP;

/// A thread for all that is not data: connecting, proving membership, and watching. Dropping this
/// ends its tasks.
pub(crate) struct Reactor {
    pub(crate) handle: Handle,
    _running: oneshot::Sender<()>,
}

impl Reactor {
    pub(crate) fn start() -> Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build().map_err(cannot("start a group"))?;
        let (handle, (running, stopped)) = (runtime.handle().clone(), oneshot::channel());
        let thread = thread::Builder::new().name("weightplane-watch".into());
        thread.spawn(move || runtime.block_on(stopped)).map_err(cannot("start a thread"))?;
        Ok(Self { handle, _running: running })
    }

    /// Waits for `task`, which must have a deadline of its own.
    pub(crate) fn run<T: Send + 'static>(
        &self,
        interrupt: &Interrupt,
        task: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let (done, outcome) = mpsc::channel();
        self.handle.spawn(async move { _ = done.send(task.await) });
        loop {
            match outcome.recv_timeout(NAP) {
                Ok(result) => return result,
                Err(RecvTimeoutError::Timeout) => interrupt()?,
                Err(RecvTimeoutError::Disconnected) => return Err(broken("the group's thread has ended")),
            }
        }
    }
}
