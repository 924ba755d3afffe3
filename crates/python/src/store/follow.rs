//! The class behind `store.follow`.

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use weightplane::checkpoint::{self, Relay};
use weightplane::{Control, Result};

use super::{Outcomes, Version, outcomes};
use crate::callback::attached;
use crate::errors::exception;
use crate::job::{self, Object, options};
use crate::state;

#[pyclass(frozen)]
pub(crate) struct Follower(pub(super) checkpoint::Follower);

#[pymethods]
impl Follower {
    #[getter]
    fn step(&self, py: Python<'_>) -> Option<u64> {
        // It waits for another thread's poll, which must not stop all others too.
        py.detach(|| self.0.step())
    }

    /// It stays on this thread, as `Store.resume` does.
    fn poll<'py>(
        &self,
        py: Python<'py>,
        group: Option<&Object<'py>>,
        fill: Py<PyAny>,
    ) -> PyResult<Object<'py>> {
        let group = group.map(Group::new).transpose()?;
        let fill = |version: &checkpoint::Version| {
            attached(|py| fill.call1(py, (Version(version.clone()),)).map(drop))
        };
        let poll = || self.0.poll_with(group.as_ref().map(|group| group as _), &Control::default(), fill);
        Ok(pythonize::pythonize(py, &py.detach(poll).map_err(|error| exception(py, error))?)?)
    }

    fn fill(&self, version: &Version, flat: &Object<'_>, restore: &Object<'_>) -> PyResult<Outcomes> {
        let (mut state, restore) = (state::import(flat, true)?, options(restore)?);
        job::run_with(flat.py(), |control| self.0.fill(&version.0, &mut state, &restore, control))?;
        Ok(outcomes(&state))
    }
}

/// A `wp.Group`.
struct Group {
    object: Py<PyAny>,
    place: (usize, usize),
}

impl Group {
    fn new(object: &Object<'_>) -> PyResult<Self> {
        let place = (object.getattr("rank")?.extract()?, object.getattr("size")?.extract()?);
        Ok(Self { object: object.clone().unbind(), place })
    }
}

impl Relay for Group {
    fn place(&self) -> (usize, usize) {
        self.place
    }

    fn broadcast(&self, bytes: Option<&[u8]>, root: usize) -> Result<Vec<u8>> {
        attached(|py| {
            let given = (bytes.map(|bytes| PyBytes::new(py, bytes)), root);
            Ok(self
                .object
                .bind(py)
                .call_method1("broadcast_bytes", given)?
                .cast::<PyBytes>()?
                .as_bytes()
                .to_vec())
        })
    }
}
