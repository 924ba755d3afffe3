//! `weightplane._native`. It only converts: options and reports as dicts, tensors through DLPack.

mod average;
mod callback;
mod errors;
mod experts;
mod group;
mod job;
mod loading;
mod patch;
mod state;
mod store;
mod tensors;

#[pyo3::pymodule]
mod _native {
    use std::collections::{BTreeMap, HashMap};
    use std::ffi::OsString;
    use std::path::PathBuf;

    use pyo3::prelude::*;
    use pyo3::types::PyDict;
    use weightplane::checkpoint::{self, ExportOptions, ImportOptions};
    use weightplane::{
        ConvertOptions, LoadOptions, MergeOptions, OpenOptions, SaveOptions, SplitOptions, VerifyOptions,
    };

    #[pymodule_export]
    use crate::average::average;
    #[pymodule_export]
    use crate::experts::experts;
    #[pymodule_export]
    use crate::group::group;
    use crate::job::{self, Object};
    #[pymodule_export]
    use crate::patch::patch;
    #[pymodule_export]
    use crate::store::{Store, Version};
    use crate::tensors;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pyfunction]
    fn main(py: Python<'_>, args: Vec<OsString>) -> u8 {
        py.detach(|| weightplane::cli::run(args))
    }

    #[pyfunction]
    fn inspect<'py>(model: PathBuf, options: &Object<'py>) -> PyResult<Object<'py>> {
        job::report(options, |all: &mut OpenOptions| &mut all.control, |all| weightplane::inspect(model, all))
    }

    #[pyfunction]
    fn side_files(py: Python<'_>, folder: PathBuf) -> PyResult<BTreeMap<String, Vec<u8>>> {
        job::run_with(py, |control| weightplane::side_files(folder, control))
    }

    #[pyfunction]
    fn verify<'py>(model: PathBuf, options: &Object<'py>) -> PyResult<Object<'py>> {
        job::report(
            options,
            |all: &mut VerifyOptions| &mut all.open.control,
            |all| weightplane::verify(model, all),
        )
    }

    #[pyfunction]
    fn split<'py>(model: PathBuf, output: PathBuf, options: &Object<'py>) -> PyResult<Object<'py>> {
        job::report(
            options,
            |all: &mut SplitOptions| &mut all.open.control,
            |all| weightplane::split(model, output, all),
        )
    }

    #[pyfunction]
    fn merge<'py>(bundles: Vec<PathBuf>, output: PathBuf, options: &Object<'py>) -> PyResult<Object<'py>> {
        job::report(
            options,
            |all: &mut MergeOptions| &mut all.control,
            |all| weightplane::merge(&bundles, output, all),
        )
    }

    #[pyfunction]
    fn convert<'py>(model: PathBuf, output: PathBuf, options: &Object<'py>) -> PyResult<Object<'py>> {
        job::report(
            options,
            |all: &mut ConvertOptions| &mut all.open.control,
            |all| weightplane::convert(model, output, all),
        )
    }

    #[pyfunction]
    fn import_recsdk<'py>(folder: PathBuf, store: PathBuf, options: &Object<'py>) -> PyResult<Object<'py>> {
        job::report(
            options,
            |all: &mut ImportOptions| &mut all.control,
            |all| checkpoint::import_recsdk(folder, store, all),
        )
    }

    #[pyfunction]
    fn export_recsdk<'py>(store: PathBuf, output: PathBuf, options: &Object<'py>) -> PyResult<Object<'py>> {
        job::report(
            options,
            |all: &mut ExportOptions| &mut all.control,
            |all| checkpoint::export_recsdk(store, output, all),
        )
    }

    #[pyfunction]
    fn save<'py>(
        tensors: &Bound<'py, PyDict>,
        dtypes: HashMap<String, String>,
        output: PathBuf,
        options: &Object<'py>,
    ) -> PyResult<Object<'py>> {
        let (names, tensors) = tensors::import(tensors, &dtypes, false)?;
        let named = names.into_iter().zip(&tensors);
        job::report(
            options,
            |all: &mut SaveOptions| &mut all.control,
            |all| weightplane::save(named, output, all),
        )
    }

    #[pyfunction]
    fn load<'py>(
        model: PathBuf,
        like: Option<&Object<'py>>,
        mmap: bool,
        options: &Object<'py>,
    ) -> PyResult<Bound<'py, PyDict>> {
        let device = tensors::device_of(like)?;
        let load = |all: &LoadOptions| {
            let all = &LoadOptions { device, ..all.clone() };
            if !mmap {
                return weightplane::load(model, all);
            }
            // SAFETY: `mmap=True` is the caller's promise to leave the files as they are.
            unsafe { weightplane::load_mapped(model, all) }
        };
        let loaded = crate::loading::run(options, 3, load)?;
        tensors::export(options.py(), loaded, like)
    }

    #[pyfunction]
    fn load_into<'py>(
        model: PathBuf,
        tensors: &Bound<'py, PyDict>,
        dtypes: HashMap<String, String>,
        options: &Object<'py>,
    ) -> PyResult<()> {
        let (names, mut tensors) = tensors::import(tensors, &dtypes, true)?;
        let named = names.iter().zip(&mut tensors);
        crate::loading::run(options, 2, |all| weightplane::load_into(model, named, all))
    }
}
