//! `weightplane._native.patch`.

#[pyo3::pymodule(submodule)]
pub(crate) mod patch {
    use std::collections::{BTreeMap, HashMap};
    use std::num::NonZeroUsize;
    use std::path::PathBuf;

    use pyo3::prelude::*;
    use pyo3::pybacked::PyBackedBytes;
    use pyo3::types::{PyBytes, PyDict};
    use weightplane::ErrorKind;
    use weightplane::patch::{self, ApplyFileOptions, ApplyOptions, MakeOptions, Patch};

    use crate::errors::{exception, raise};
    use crate::job::{self, Object};
    use crate::tensors;

    /// Tensors by name, and the true dtypes of those that come as integers.
    type Lent<'py> = (Bound<'py, PyDict>, HashMap<String, String>);

    #[derive(FromPyObject)]
    enum Given {
        Bytes(PyBackedBytes),
        File(PathBuf),
    }

    #[pyfunction]
    fn make<'py>(
        old: Lent<'py>,
        new: Lent<'py>,
        threads: Option<NonZeroUsize>,
        options: &Object<'py>,
    ) -> PyResult<Bound<'py, PyBytes>> {
        let (old, new) = (tensors::import(&old.0, &old.1, false)?, tensors::import(&new.0, &new.1, false)?);
        let make = |all: &MakeOptions| {
            let mut all = all.clone();
            all.open.control.threads = threads;
            patch::make_in_parts(old.0.iter().zip(&old.1), new.0.iter().zip(&new.1), &all)
        };
        let (py, made) =
            (options.py(), job::run(options, |all: &mut MakeOptions| &mut all.open.control, make)?);
        PyBytes::new_with(py, made.summary.bytes as usize, |out| {
            py.detach(|| made.copy_to(out)).map_err(|error| exception(py, error))
        })
    }

    /// Returns the tensors that are new, as `tensors::export` gives them, and the names that are gone.
    #[pyfunction]
    fn apply<'py>(
        lent: Lent<'py>,
        given: Given,
        like: Option<&Object<'py>>,
        threads: Option<NonZeroUsize>,
        options: &Object<'py>,
    ) -> PyResult<(Bound<'py, PyDict>, Vec<String>)> {
        let (names, tensors) = tensors::import(&lent.0, &lent.1, true)?;
        let mut tensors: BTreeMap<_, _> = names.into_iter().zip(tensors).collect();
        let apply = |all: &ApplyOptions| {
            let mut all = all.clone();
            all.control.threads = threads;
            let opened = match given {
                Given::Bytes(bytes) => Patch::from_bytes(bytes)?.into(),
                Given::File(path) => patch::open(path, &all.control)?,
            };
            patch::apply(&mut tensors, &opened, &all)
        };
        let applied = job::run(options, |all: &mut ApplyOptions| &mut all.control, apply)?;
        let added = applied.added.iter().filter_map(|name| tensors.remove_entry(name)).collect();
        let late =
            |error| raise(options.py(), ErrorKind::PartialWrite, format!("{error}; the others were patched"));
        Ok((tensors::export(options.py(), added, like).map_err(late)?, applied.removed))
    }

    #[pyfunction]
    fn make_file<'py>(
        old: PathBuf,
        new: PathBuf,
        output: PathBuf,
        options: &Object<'py>,
    ) -> PyResult<Object<'py>> {
        job::report(
            options,
            |all: &mut MakeOptions| &mut all.open.control,
            |all| patch::make_file(old, new, output, all),
        )
    }

    #[pyfunction]
    fn apply_file<'py>(
        old: PathBuf,
        file: PathBuf,
        output: PathBuf,
        options: &Object<'py>,
    ) -> PyResult<Object<'py>> {
        job::report(
            options,
            |all: &mut ApplyFileOptions| &mut all.open.control,
            |all| patch::apply_file(old, file, output, all),
        )
    }
}
