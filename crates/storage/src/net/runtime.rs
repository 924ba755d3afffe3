use std::pin::pin;
use std::sync::{Arc, LazyLock};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use tokio::runtime::{Builder, Runtime};
use weightplane_base::{Control, Result, cores};

use super::PerProcess;
use crate::StorageError;

/// How long a stop can go unnoticed.
const STOP_LATENCY: Duration = Duration::from_millis(25);

/// The threads that drive sockets and timers. They start with the first remote request.
pub(crate) fn runtime() -> Result<&'static Runtime> {
    static RUNTIME: LazyLock<PerProcess<Runtime>> = LazyLock::new(PerProcess::new);
    RUNTIME.get_or_make(|| {
        let mut builder = Builder::new_multi_thread();
        builder.worker_threads(cores().min(8)).thread_name("weightplane-net").enable_all();
        builder.build().map_err(StorageError::io("start", "the network threads".as_ref()))
    })
}

/// Runs `future` on this thread until it ends or the job is stopped. Unlike tokio's `block_on`, this
/// does not panic when the caller is itself inside a runtime.
pub(crate) fn wait<T>(control: &Control, future: impl Future<Output = T>) -> Result<T> {
    wait_with_grace(control, Duration::ZERO, future)
}

/// Like [`wait`], but a stop does not end the wait before it has lasted for `grace`.
pub(crate) fn wait_with_grace<T>(
    control: &Control,
    grace: Duration,
    future: impl Future<Output = T>,
) -> Result<T> {
    let (_context, start) = (runtime()?.enter(), Instant::now());
    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    let mut future = pin!(tokio::task::unconstrained(future));
    loop {
        if start.elapsed() >= grace {
            control.check()?;
        }
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return Ok(output);
        }
        thread::park_timeout(STOP_LATENCY);
    }
}

/// Sleeps, unless the job is stopped.
pub(crate) fn pause(control: &Control, duration: Duration) -> Result<()> {
    // A timer can only be made inside the runtime.
    wait(control, async { tokio::time::sleep(duration).await })
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}
