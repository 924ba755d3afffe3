//! A state as `_state.py` flattens it: leaves that name their tensors by label.

use std::collections::{BTreeMap, HashMap};

use pyo3::prelude::*;
use pyo3::types::PyDict;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use weightplane::checkpoint::{Batches, Entry, Key, Leaf, Rows, Shard, State};
use weightplane::{ErrorKind, Shape, Tensor};

use crate::callback::attached;
use crate::errors::raise;
use crate::job::{self, Object};
use crate::tensors;

#[derive(Serialize, Deserialize)]
pub(crate) struct FlatLeaf {
    path: Vec<Key>,
    rank: Option<usize>,
    numpy: bool,
    entry: FlatEntry,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum FlatEntry {
    Value(String),
    Tensor(String),
    /// `like` gives the dtype, since a rank may have no shards.
    Shards {
        like: String,
        shape: Shape,
        shards: Vec<(Shape, String)>,
    },
    Table {
        rows: FlatRows,
        len: Option<u64>,
    },
    Update {
        rows: FlatRows,
        removed: Option<String>,
    },
    /// A position among the state's iterators.
    Batches(usize),
}

#[derive(Serialize, Deserialize)]
struct FlatRows {
    keys: String,
    columns: BTreeMap<String, String>,
    slots: Option<String>,
}

/// The tensors of a flat state, each to be taken once.
struct Labelled<'py>(Python<'py>, HashMap<String, Tensor>);

impl Labelled<'_> {
    fn take(&mut self, label: &str) -> PyResult<Tensor> {
        self.1
            .remove(label)
            .ok_or_else(|| raise(self.0, ErrorKind::Usage, format!("two entries are both named {label:?}")))
    }

    fn rows(&mut self, FlatRows { keys, columns, slots }: FlatRows) -> PyResult<Rows> {
        let columns = columns
            .into_iter()
            .map(|(name, label)| Ok((name, self.take(&label)?)))
            .collect::<PyResult<_>>()?;
        Ok(Rows {
            keys: self.take(&keys)?,
            columns,
            slots: slots.map(|label| self.take(&label)).transpose()?,
        })
    }
}

/// Borrows the memory of a `_state.Flat`.
pub(crate) fn import(flat: &Object<'_>, writable: bool) -> PyResult<State> {
    let py = flat.py();
    let (lent, dtypes): (Bound<'_, PyDict>, HashMap<String, String>) =
        flat.call_method1("lend", (writable,))?.extract()?;
    let (labels, tensors) = tensors::import(&lent, &dtypes, writable)?;
    let mut tensors = Labelled(py, labels.into_iter().zip(tensors).collect());
    let mut state = State { files: flat.getattr("files")?.extract()?, ..State::default() };
    for FlatLeaf { path, rank, numpy, entry } in job::options::<Vec<FlatLeaf>>(&flat.getattr("leaves")?)? {
        let entry = match entry {
            FlatEntry::Value(text) => {
                Entry::Value(RawValue::from_string(text).map_err(|error| raise(py, ErrorKind::Usage, error))?)
            }
            FlatEntry::Tensor(label) => tensors.take(&label)?.into(),
            FlatEntry::Shards { like, shape, shards } => {
                let dtype = tensors.take(&like)?.dtype();
                let shards = shards
                    .into_iter()
                    .map(|(offsets, label)| Ok(Shard { offsets, tensor: tensors.take(&label)? }));
                Entry::Tensor { dtype, shape, shards: shards.collect::<PyResult<_>>()? }
            }
            FlatEntry::Table { rows, len } => Entry::Table { rows: tensors.rows(rows)?, len },
            FlatEntry::Update { rows, removed } => Entry::TableUpdate {
                rows: tensors.rows(rows)?,
                removed: removed.map(|label| tensors.take(&label)).transpose()?,
            },
            FlatEntry::Batches(index) => {
                Entry::TableBatches(batches(flat.getattr("batches")?.get_item(index)?.unbind()))
            }
        };
        if numpy {
            state.numpy.insert(state.leaves.len());
        }
        state.leaves.push(Leaf { path, rank, entry });
    }
    Ok(state)
}

/// `next_flat` gives a flat state of one table each time that it is called, and then `None`.
fn batches(next_flat: Py<PyAny>) -> Batches {
    Batches::new(std::iter::from_fn(move || {
        let next = attached(|py| {
            let flat = next_flat.bind(py).call0()?;
            let leaf = if flat.is_none() { None } else { import(&flat, false)?.leaves.pop() };
            Ok(leaf
                .and_then(|leaf| if let Entry::Table { rows, .. } = leaf.entry { Some(rows) } else { None }))
        });
        next.transpose()
    }))
}

/// The leaves of `state`, and its tensors by label: those for torch, and those for NumPy. Without
/// `like`, a torch tensor, all are for NumPy; with `only_torch`, none is.
pub(crate) fn export<'py>(
    py: Python<'py>,
    state: State,
    like: Option<&Object<'py>>,
    only_torch: bool,
) -> PyResult<Object<'py>> {
    let (mut leaves, mut by_framework) = (Vec::new(), [BTreeMap::new(), BTreeMap::new()]);
    for (index, Leaf { path, rank, entry }) in state.leaves.into_iter().enumerate() {
        let numpy = like.is_none() || (!only_torch && state.numpy.contains(&index));
        let name: Vec<_> = path.iter().map(Key::to_string).collect();
        let mut label = |part: &str, tensor| {
            let label = format!("{}{part} (entry {index})", name.join("."));
            by_framework[usize::from(numpy)].insert(label.clone(), tensor);
            label
        };
        let entry = match entry {
            Entry::Value(value) => Some(FlatEntry::Value(value.get().into())),
            Entry::Tensor { mut shards, .. } => {
                shards.pop().map(|shard| FlatEntry::Tensor(label("", shard.tensor)))
            }
            Entry::Table { rows, len } => {
                let columns = rows
                    .columns
                    .into_iter()
                    .map(|(name, tensor)| (name.clone(), label(&format!(".{name}"), tensor)))
                    .collect();
                Some(FlatEntry::Table {
                    rows: FlatRows { keys: label("", rows.keys), columns, slots: None },
                    len,
                })
            }
            Entry::TableUpdate { .. } | Entry::TableBatches(_) => None,
        };
        leaves.extend(entry.map(|entry| FlatLeaf { path, rank, numpy, entry }));
    }
    let [for_torch, for_numpy] = by_framework;
    let parts = (
        pythonize::pythonize(py, &leaves)?,
        tensors::export(py, for_torch, like)?,
        tensors::export(py, for_numpy, None)?,
    );
    Ok(parts.into_pyobject(py)?.into_any())
}
