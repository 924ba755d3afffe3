//! Calls and messages in the background.

use std::ops::Deref;
use std::sync::OnceLock;
use std::time::Duration;

use pyo3::prelude::*;
use weightplane::Tensor;
use weightplane::collective::{Pending, Transfer};

use super::{released, seconds};
use crate::errors::exception;

/// Drops its value without the GIL. Leaving a group waits for threads that may need it.
pub(super) struct Detached<T: Send>(Option<T>);

impl<T: Send> From<T> for Detached<T> {
    fn from(value: T) -> Self {
        Self(Some(value))
    }
}

impl<T: Send> Deref for Detached<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().unwrap_or_else(|| unreachable!("only `drop` takes the value"))
    }
}

impl<T: Send> Drop for Detached<T> {
    fn drop(&mut self) {
        let value = self.0.take();
        Python::try_attach(|py| py.detach(|| drop(value)));
    }
}

enum Underway {
    Call(Pending<[Vec<Tensor>; 2]>),
    Message(Detached<Transfer>),
}

#[pyclass(frozen)]
pub(crate) struct Work {
    underway: Underway,
    /// The other rank of a message, or the error.
    outcome: OnceLock<PyResult<usize>>,
}

impl Work {
    pub(super) fn of_call(pending: Pending<[Vec<Tensor>; 2]>) -> Self {
        Self { underway: Underway::Call(pending), outcome: OnceLock::new() }
    }

    pub(super) fn of_message(transfer: Transfer) -> Self {
        Self { underway: Underway::Message(transfer.into()), outcome: OnceLock::new() }
    }
}

#[pymethods]
impl Work {
    fn is_done(&self) -> bool {
        match &self.underway {
            Underway::Call(pending) => pending.is_done(),
            Underway::Message(transfer) => transfer.pending().is_done(),
        }
    }

    /// Returns `None` if the work goes on after `limit`.
    fn wait(&self, py: Python<'_>, limit: Option<f64>) -> PyResult<Option<usize>> {
        let limit = limit.map(|limit| seconds(py, limit)).transpose()?;
        let is_done = self.is_done()
            || released(py, || match (&self.underway, limit) {
                (Underway::Call(pending), _) => pending.wait_for(limit.unwrap_or(Duration::MAX)),
                (Underway::Message(transfer), Some(limit)) => transfer.pending().wait_for(limit),
                (Underway::Message(transfer), None) => transfer.settle().map(|()| true),
            })?;
        if !is_done {
            return Ok(None);
        }
        let take = || match &self.underway {
            Underway::Call(pending) => pending.wait().map(|_| 0),
            Underway::Message(transfer) => transfer.wait().map(|delivered| delivered.peer),
        };
        let outcome = pyo3::sync::OnceLockExt::get_or_init_py_attached(&self.outcome, py, || {
            take().map_err(|error| exception(py, error))
        });
        outcome.as_ref().map(|&peer| Some(peer)).map_err(|error| error.clone_ref(py))
    }

    /// Calls `callback` when a collective has ended, on the group's thread.
    fn then(&self, callback: Py<PyAny>) {
        if let Underway::Call(pending) = &self.underway {
            pending.then(move || {
                Python::try_attach(|py| {
                    let callback = callback.into_bound(py);
                    callback
                        .call0()
                        .map(drop)
                        .unwrap_or_else(|error| error.write_unraisable(py, Some(&callback)));
                });
            });
        }
    }
}
