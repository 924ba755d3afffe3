//! Runs a load, and warns of the weights that it leaves out.

use std::ffi::CString;
use std::sync::{Arc, OnceLock};

use pyo3::exceptions::PyUserWarning;
use pyo3::prelude::*;
use weightplane::{LoadOptions, abridged};

use crate::job::{self, Object};

/// As [`job::run`]. The user's call is `stack_level` Python frames up.
pub(crate) fn run<T: Send>(
    options: &Object<'_>,
    stack_level: i32,
    load: impl FnOnce(&LoadOptions) -> weightplane::Result<T> + Send,
) -> PyResult<T> {
    let passed_over = Arc::new(OnceLock::new());
    let noted = passed_over.clone();
    let note = Arc::new(move |names: &[String]| drop(noted.set(abridged(names))));
    let loaded = job::run(
        options,
        |all: &mut LoadOptions| &mut all.open.control,
        |all| load(&LoadOptions { on_passed_over: Some(note), ..all.clone() }),
    )?;
    if let Some(names) = passed_over.get() {
        let message = format!(
            "left out {names}, which may be weights; say what to load with key=, or take every tensor with \
             key=\"\" (arrays and objects must be saved as plain tensors)"
        );
        let (py, message) = (options.py(), CString::new(message.replace('\0', " "))?);
        PyErr::warn(py, &py.get_type::<PyUserWarning>(), &message, stack_level)?;
    }
    Ok(loaded)
}
