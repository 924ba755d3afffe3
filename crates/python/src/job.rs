//! Runs a call without the GIL, while Ctrl-C still works.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use pyo3::prelude::*;
use serde::Serialize;
use serde::de::DeserializeOwned;
use weightplane::{Control, ErrorKind};

use crate::errors::{exception, raise};

pub(crate) type Object<'py> = Bound<'py, PyAny>;

const SIGNAL_CHECK: Duration = Duration::from_millis(50);

/// Reads a struct from dicts and lists.
pub(crate) fn options<Options: DeserializeOwned>(options: &Object<'_>) -> PyResult<Options> {
    pythonize::depythonize(options)
        .map_err(|error| raise(options.py(), ErrorKind::Usage, format!("bad argument: {error}")))
}

/// Runs `work` with the options in the dict `given`, which hold its `control`.
pub(crate) fn run<Options: DeserializeOwned + Send, T: Send>(
    given: &Object<'_>,
    control: fn(&mut Options) -> &mut Control,
    work: impl FnOnce(&Options) -> weightplane::Result<T> + Send,
) -> PyResult<T> {
    let mut options = options(given)?;
    run_with(given.py(), move |own| {
        *control(&mut options) = own.clone();
        work(&options)
    })
}

/// Python handles signals only on its main thread, so `work` goes to another while this one looks for them.
pub(crate) fn run_with<T: Send>(
    py: Python<'_>,
    work: impl FnOnce(&Control) -> weightplane::Result<T> + Send,
) -> PyResult<T> {
    let control = Control::default();
    let (result, signal) = py.detach(|| {
        thread::scope(|scope| {
            let (running, finished) = mpsc::channel::<()>();
            let worker = scope.spawn(|| {
                let _running = running;
                work(&control)
            });
            let mut signal = None;
            while signal.is_none() && finished.recv_timeout(SIGNAL_CHECK) == Err(RecvTimeoutError::Timeout) {
                // An interpreter that is shutting down has no signals to give.
                signal = Python::try_attach(|py| py.check_signals().err()).flatten();
            }
            control.stop.store(signal.is_some(), Relaxed);
            (worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), signal)
        })
    });
    let Some(signal) = signal else { return result.map_err(|error| exception(py, error)) };
    let partial = result.err().filter(|error| error.kind() == ErrorKind::PartialWrite);
    signal.set_cause(py, partial.map(|error| exception(py, error)));
    Err(signal)
}

/// As [`run`], with the result as a dict.
pub(crate) fn report<'py, Options: DeserializeOwned + Send, T: Serialize + Send>(
    options: &Object<'py>,
    control: fn(&mut Options) -> &mut Control,
    work: impl FnOnce(&Options) -> weightplane::Result<T> + Send,
) -> PyResult<Object<'py>> {
    Ok(pythonize::pythonize(options.py(), &run(options, control, work)?)?)
}

/// As [`run_with`], with the result as a dict.
pub(crate) fn report_with<'py, T: Serialize + Send>(
    py: Python<'py>,
    work: impl FnOnce(&Control) -> weightplane::Result<T> + Send,
) -> PyResult<Object<'py>> {
    Ok(pythonize::pythonize(py, &run_with(py, work)?)?)
}
