//! Loads, placements and picks, to and from Python.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyString};
use weightplane::experts::{self, Loads, Placement};
use weightplane::{Control, Dtype, ErrorKind, Result, Tensor};

use crate::errors::{exception, raise};
use crate::job::Object;
use crate::tensors;

pub(super) fn lift<T>(py: Python<'_>, result: Result<T>) -> PyResult<T> {
    result.map_err(|error| exception(py, error))
}

/// Borrows the tensors in what `_memory._lend` returns.
pub(super) fn import(lent: &Object<'_>, writable: bool) -> PyResult<Vec<Tensor>> {
    let (named, dtypes): (Bound<'_, PyDict>, HashMap<String, String>) = lent.extract()?;
    Ok(tensors::import(&named, &dtypes, writable)?.1)
}

/// One tensor, to be read.
pub(super) struct Lent(pub(super) Tensor);

impl<'py> FromPyObject<'_, 'py> for Lent {
    type Error = PyErr;

    fn extract(lent: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        import(&lent, false)?
            .pop()
            .map(Self)
            .ok_or_else(|| raise(lent.py(), ErrorKind::Usage, "expected an array"))
    }
}

/// From `(paths or array, first_layer)`.
pub(super) struct GivenLoads {
    paths: Vec<PathBuf>,
    array: Option<Tensor>,
    first_layer: Option<usize>,
}

impl<'py> FromPyObject<'_, 'py> for GivenLoads {
    type Error = PyErr;

    fn extract(given: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let (source, first_layer): (Object<'_>, _) = given.extract()?;
        Ok(match source.is_instance_of::<PyList>() {
            true => Self { paths: source.extract()?, array: None, first_layer },
            false => Self { paths: Vec::new(), array: Some(source.extract::<Lent>()?.0), first_layer },
        })
    }
}

impl GivenLoads {
    pub(super) fn paths(&self) -> &[PathBuf] {
        &self.paths
    }

    pub(super) fn read(&self, control: &Control) -> Result<Loads> {
        let loads = self
            .array
            .as_ref()
            .map_or_else(|| experts::read_loads(&self.paths, control), Loads::from_tensor)?;
        match self.first_layer {
            Some(first) => loads.starting_at(first),
            None => Ok(loads),
        }
    }
}

/// From a path, or `(array, layer_ids, gpus)`.
pub(super) enum GivenPlacement {
    File(PathBuf),
    Array(Tensor, Option<Vec<usize>>, Option<usize>),
}

impl<'py> FromPyObject<'_, 'py> for GivenPlacement {
    type Error = PyErr;

    fn extract(given: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        if given.is_instance_of::<PyString>() {
            return given.extract().map(Self::File);
        }
        let (slots, layer_ids, gpus): (Object<'_>, _, _) = given.extract()?;
        Ok(Self::Array(slots.extract::<Lent>()?.0, layer_ids, gpus))
    }
}

impl GivenPlacement {
    pub(super) fn path(&self) -> Option<&PathBuf> {
        if let Self::File(path) = self { Some(path) } else { None }
    }

    pub(super) fn read(&self, control: &Control) -> Result<Placement> {
        match self {
            Self::File(path) => experts::read_placement(path, control),
            Self::Array(slots, ids, gpus) => {
                Ok(Placement::from_tensor(slots)?.with_layer_ids(ids.clone())?.with_gpus(*gpus))
            }
        }
    }
}

pub(super) fn export<'py>(
    py: Python<'py>,
    tensor: Result<Tensor>,
    like: Option<&Object<'py>>,
) -> PyResult<Object<'py>> {
    tensors::export(py, BTreeMap::from([(String::new(), lift(py, tensor)?)]), like)?.as_any().get_item("")
}

fn tensor<const BYTES: usize>(
    dtype: Dtype,
    shape: &[usize],
    values: impl Iterator<Item = [u8; BYTES]>,
) -> Result<Tensor> {
    let shape: Vec<_> = shape.iter().map(|&extent| extent as u64).collect();
    Tensor::new(dtype, &shape, values.collect::<Vec<_>>().into_flattened())
}

pub(super) fn int32<'py>(
    py: Python<'py>,
    values: &[u32],
    like: Option<&Object<'py>>,
) -> PyResult<Object<'py>> {
    export(py, tensor(Dtype::I32, &[values.len()], values.iter().map(|value| value.to_le_bytes())), like)
}

/// `[steps, layers, experts]`.
pub(super) fn loads<'py>(
    py: Python<'py>,
    loads: &Loads,
    like: Option<&Object<'py>>,
) -> PyResult<Object<'py>> {
    let shape = [loads.steps().len(), loads.layers(), loads.experts()];
    export(py, tensor(Dtype::F64, &shape, loads.steps().flatten().map(|load| load.to_le_bytes())), like)
}

/// The fields of Python's `Placement` that need no loads.
pub(super) fn placement<'py>(
    py: Python<'py>,
    placement: &Placement,
    like: Option<&Object<'py>>,
) -> PyResult<Bound<'py, PyDict>> {
    let slots = placement.rows().flatten().map(|&expert| i64::from(expert).to_le_bytes());
    let fields = PyDict::new(py);
    fields.set_item(
        "slots",
        export(py, tensor(Dtype::I64, &[placement.layers(), placement.width()], slots), like)?,
    )?;
    fields.set_item("layer_ids", placement.layer_ids())?;
    fields.set_item("gpus", placement.gpus())?;
    Ok(fields)
}
