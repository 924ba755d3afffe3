//! Calls from Rust back into Python.

use std::sync::Arc;
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use weightplane::checkpoint::{Coordinator, Ranks};
use weightplane::{ErrorKind, Fault, Result};

use crate::job::Object;

/// An exception on its way through Rust. It is raised again as it was.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub(crate) struct Raised {
    pub(crate) exception: PyErr,
    /// Formatted while the GIL was held.
    message: String,
}

impl Fault for Raised {
    fn kind(&self) -> ErrorKind {
        ErrorKind::Io
    }
}

/// Runs `call` with the GIL, from any thread.
pub(crate) fn attached<T>(call: impl for<'py> FnOnce(Python<'py>) -> PyResult<T>) -> Result<T> {
    Python::attach(|py| {
        call(py).map_err(|exception| Raised { message: exception.to_string(), exception }.into())
    })
}

/// The ranks that a `_ranks.Board` stands for, or a single process.
pub(crate) fn ranks(board: Option<&Object<'_>>) -> PyResult<Ranks> {
    let Some(board) = board else { return Ok(Ranks::default()) };
    let (rank, world) = (board.getattr("rank")?.extract()?, board.getattr("world")?.extract()?);
    let timeout = Duration::try_from_secs_f64(board.getattr("timeout")?.extract()?).unwrap_or(Duration::MAX);
    Ok(Ranks { coordinator: Some(Arc::new(Board { object: board.clone().unbind(), rank, world })), timeout })
}

struct Board {
    object: Py<PyAny>,
    rank: usize,
    world: usize,
}

impl Coordinator for Board {
    fn rank(&self) -> usize {
        self.rank
    }

    fn world(&self) -> usize {
        self.world
    }

    fn post(&self, key: &str, value: &[u8]) -> Result<()> {
        attached(|py| self.object.call_method1(py, "post", (key, PyBytes::new(py, value))).map(drop))
    }

    fn fetch(&self, key: &str) -> Result<Option<Vec<u8>>> {
        attached(|py| self.object.call_method1(py, "fetch", (key,))?.extract(py))
    }

    fn remove(&self, key: &str) -> Result<()> {
        attached(|py| self.object.call_method1(py, "remove", (key,)).map(drop))
    }
}
