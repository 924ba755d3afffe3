//! The classes behind `wp.Checkpoints`.

mod follow;

use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use pyo3::prelude::*;
use serde::Serialize;
use weightplane::checkpoint::{self, Body, Entry, Key, Restore, SaveOptions, State, TableReader};
use weightplane::patch::{self, ShareOptions};
use weightplane::{Checkpoints, Control, LayoutOptions, Shape};

use self::follow::Follower;
use crate::callback::{attached, ranks};
use crate::errors::exception;
use crate::job::{self, Object, options};
use crate::state;

#[pyclass(frozen)]
pub(crate) struct Store(Checkpoints);

#[pymethods]
impl Store {
    #[new]
    fn new(path: PathBuf, settings: &Object<'_>) -> PyResult<Self> {
        checkpoint::open(path, &options(settings)?).map(Self).map_err(|error| exception(settings.py(), error))
    }

    /// Returns the report, or `None` if the save goes on in the `background`.
    fn save<'py>(
        &self,
        step: u64,
        flat: &Object<'py>,
        settings: &Object<'py>,
        board: Option<&Object<'py>>,
        background: bool,
    ) -> PyResult<Object<'py>> {
        let (py, ranks) = (flat.py(), ranks(board)?);
        let given = save_options(settings).and_then(|settings| Ok((settings, state::import(flat, false)?)));
        let (settings, state) = given.inspect_err(|error| drop(Self::fail(py, board, &error.to_string())))?;
        job::report_with(py, |control| match background {
            true => self.0.save_async(step, &state, &settings, &ranks, control).map(|()| None),
            false => self.0.save(step, &state, &settings, &ranks, control).map(Some),
        })
    }

    /// Tells the other ranks that this one cannot take part in their call.
    #[staticmethod]
    fn fail(py: Python<'_>, board: Option<&Object<'_>>, message: &str) -> PyResult<()> {
        let ranks = ranks(board)?;
        job::run_with(py, |control| {
            ranks.fail(message, control);
            Ok(())
        })
    }

    fn follow(&self, share: &Object<'_>) -> PyResult<Follower> {
        let (py, share): (_, ShareOptions) = (share.py(), options(share)?);
        job::run_with(py, |control| share.resolve(control)).map(|share| Follower(self.0.follow(share)))
    }

    fn wait<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        job::report_with(py, |control| self.0.wait(control))
    }

    fn list<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        job::report_with(py, |control| self.0.list(control))
    }

    fn prune<'py>(&self, retention: &Object<'py>) -> PyResult<Object<'py>> {
        let (py, retention) = (retention.py(), options(retention)?);
        job::report_with(py, |control| self.0.prune(retention, control))
    }

    fn compact<'py>(&self, py: Python<'py>, step: Option<u64>) -> PyResult<Object<'py>> {
        job::report_with(py, |control| self.0.compact(step, control))
    }

    fn version(&self, py: Python<'_>, step: Option<u64>) -> PyResult<Version> {
        job::run_with(py, |control| self.0.version(step, control)).map(Version)
    }

    /// It stays on this thread, so that `restore` runs with torch's settings for it and sees signals.
    fn resume(
        &self,
        py: Python<'_>,
        step: Option<u64>,
        board: Option<&Object<'_>>,
        restore: Py<PyAny>,
    ) -> PyResult<Option<u64>> {
        let ranks = ranks(board)?;
        let restore = |version| attached(|py| restore.call1(py, (Version(version),)).map(drop));
        py.detach(|| self.0.resume_with(step, &ranks, &Control::default(), restore))
            .map_err(|error| exception(py, error))
    }
}

/// From a pair of the options and the followers' layouts.
fn save_options(settings: &Object<'_>) -> PyResult<SaveOptions> {
    let (py, (own, layouts)): (_, (SaveOptions, Vec<LayoutOptions>)) = (settings.py(), options(settings)?);
    let layouts = py.detach(|| patch::receivers(&layouts, &Control::default()));
    Ok(SaveOptions { layouts: layouts.map_err(|error| exception(py, error))?, ..own })
}

/// For each leaf of a state that was filled, the text of its value or the number of its rows.
type Outcomes = Vec<(Option<String>, Option<u64>)>;

fn outcomes(state: &State) -> Outcomes {
    let outcome = |leaf: &checkpoint::Leaf| match &leaf.entry {
        Entry::Value(value) => (Some(value.get().into()), None),
        Entry::Table { len, .. } => (None, *len),
        _ => (None, None),
    };
    state.leaves.iter().map(outcome).collect()
}

#[pyclass(frozen)]
pub(crate) struct Version(checkpoint::Version);

/// One stored leaf, without its data.
#[derive(Serialize)]
struct Listed<'a> {
    path: Vec<Key>,
    stored_name: String,
    rank: Option<usize>,
    numpy: bool,
    value: Option<&'a str>,
    tensor: Option<(&'static str, &'a Shape)>,
}

#[pymethods]
impl Version {
    #[getter]
    fn world(&self) -> usize {
        self.0.world()
    }

    #[getter]
    fn id(&self) -> &str {
        &self.0.record.id
    }

    fn select<'py>(&self, restore: &Object<'py>) -> PyResult<Object<'py>> {
        let selected = self.0.select(&options(restore)?).map_err(|error| exception(restore.py(), error))?;
        let listed = selected.into_iter().map(|(path, item)| Listed {
            path,
            stored_name: item.name(),
            rank: item.rank,
            numpy: item.numpy,
            value: if let Body::Value(value) = &item.body { Some(value.get()) } else { None },
            tensor: if let Body::Tensor { dtype, shape, .. } = &item.body {
                Some((dtype.python_name(), shape))
            } else {
                None
            },
        });
        Ok(pythonize::pythonize(restore.py(), &listed.collect::<Vec<_>>())?)
    }

    fn load<'py>(
        &self,
        restore: &Object<'py>,
        like: Option<&Object<'py>>,
        only_torch: bool,
    ) -> PyResult<Object<'py>> {
        let (py, restore) = (restore.py(), options(restore)?);
        state::export(py, job::run_with(py, |control| self.0.load(&restore, control))?, like, only_torch)
    }

    fn load_into(&self, flat: &Object<'_>, restore: &Object<'_>) -> PyResult<Outcomes> {
        let (mut state, restore) = (state::import(flat, true)?, options(restore)?);
        job::run_with(flat.py(), |control| self.0.load_into(&mut state, &restore, control))?;
        Ok(outcomes(&state))
    }

    fn table(&self, name: &str, restore: &Object<'_>) -> PyResult<Reader> {
        let (py, restore): (_, Restore) = (restore.py(), options(restore)?);
        job::run_with(py, |_| self.0.table(name, &restore)).map(|reader| Reader(Mutex::new(reader)))
    }

    fn files(&self, py: Python<'_>) -> PyResult<Vec<(String, Option<Vec<u8>>)>> {
        let names = self.0.items().iter().filter(|item| item.is_file).map(checkpoint::Item::name);
        job::run_with(py, |control| {
            names.map(|name| self.0.file(&name, control).map(|bytes| (name, bytes))).collect()
        })
    }
}

#[pyclass(frozen)]
struct Reader(Mutex<TableReader>);

#[pymethods]
impl Reader {
    /// A state of one table, or of none at the end.
    fn next<'py>(&self, py: Python<'py>, rows: usize, like: Option<&Object<'py>>) -> PyResult<Object<'py>> {
        let batch = job::run_with(py, |control| {
            self.0.lock().unwrap_or_else(PoisonError::into_inner).next_batch(rows, control)
        })?;
        let mut state = State::default();
        batch.into_iter().for_each(|(rows, _)| state.insert(&["table"], rows));
        state::export(py, state, like, true)
    }
}
