//! What is saved and restored.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Mutex;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use weightplane_base::Result;
use weightplane_delta::Rows;
use weightplane_tensor::{Dtype, Shape, Tensor};

use crate::CheckpointError;

/// One step down into a nested state.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(untagged)]
#[allow(missing_docs, reason = "the fields are positions")]
pub enum Key {
    /// A key of a dict.
    Text(String),
    /// A key of a dict, as in an optimizer's state.
    Number(i64),
    /// A position in a list.
    List { list: u64 },
    /// A position in a tuple.
    Tuple { tuple: u64 },
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Text(text) => f.write_str(text),
            Self::Number(number) => number.fmt(f),
            Self::List { list: index } | Self::Tuple { tuple: index } => index.fmt(f),
        }
    }
}

/// The keys of `path`, joined by dots.
pub(crate) fn name_of(path: &[Key]) -> String {
    path.iter().map(Key::to_string).collect::<Vec<_>>().join(".")
}

/// A box of a larger tensor.
#[derive(Debug)]
pub struct Shard {
    /// Where it starts along each axis of the whole.
    pub offsets: Shape,
    /// Its elements.
    pub tensor: Tensor,
}

/// The parts of a table that is larger than memory. A save uses them up.
pub struct Batches {
    pub(crate) rows: Mutex<Box<dyn Iterator<Item = Result<Rows>> + Send>>,
    pub(crate) is_update: bool,
}

impl Batches {
    /// Each batch is written before the next is asked for.
    pub fn new(batches: impl Iterator<Item = Result<Rows>> + Send + 'static) -> Self {
        Self { rows: Mutex::new(Box::new(batches)), is_update: false }
    }

    /// Makes them the rows touched since the previous save, and not the whole table. If that save
    /// fails, nothing checks that the next has their keys.
    #[must_use]
    pub fn into_update(self) -> Self {
        Self { is_update: true, ..self }
    }
}

/// One thing in a state.
#[allow(missing_docs, reason = "each variant says what its fields mean")]
pub enum Entry {
    /// A plain value, as JSON.
    Value(Box<RawValue>),
    /// This rank's boxes of a tensor of `shape`. All ranks' together must cover it.
    Tensor { dtype: Dtype, shape: Shape, shards: Vec<Shard> },
    /// This rank's rows of a table. After a restore, only the first `len` of them are occupied.
    Table { rows: Rows, len: Option<u64> },
    /// The rows touched and the keys removed since the previous save.
    TableUpdate { rows: Rows, removed: Option<Tensor> },
    /// This rank's rows of a table, in parts.
    TableBatches(Batches),
}

impl Entry {
    /// Anything that serde can write as JSON.
    pub fn value(value: &impl Serialize) -> Result<Self> {
        let failed = |cause: serde_json::Error| CheckpointError::System {
            what: "encode a value",
            cause: cause.to_string(),
        };
        Ok(Self::Value(serde_json::value::to_raw_value(value).map_err(failed)?))
    }

    /// The tensor, if this is one that is held whole.
    pub fn as_tensor(&self) -> Option<&Tensor> {
        match self {
            Self::Tensor { shape, shards, .. } => {
                shards.iter().map(|shard| &shard.tensor).find(|it| it.shape() == &shape[..])
            }
            _ => None,
        }
    }
}

impl From<Tensor> for Entry {
    fn from(tensor: Tensor) -> Self {
        let (dtype, shape) = (tensor.dtype(), Shape::from_slice(tensor.shape()));
        Self::Tensor {
            dtype,
            shards: vec![Shard { offsets: Shape::from_elem(0, shape.len()), tensor }],
            shape,
        }
    }
}

impl From<Rows> for Entry {
    fn from(rows: Rows) -> Self {
        Self::Table { rows, len: None }
    }
}

/// An entry at its place.
pub struct Leaf {
    /// The keys that lead to it. Joined by dots they are its name.
    pub path: Vec<Key>,
    /// Set if each rank has a value of its own: to the rank whose this is. A save needs only that it
    /// is set.
    pub rank: Option<usize>,
    /// The entry.
    pub entry: Entry,
}

/// A nested dict, as the list of its leaves, and the files that go with it.
#[derive(Default)]
pub struct State {
    /// The leaves, in order.
    pub leaves: Vec<Leaf>,
    /// Side files such as `config.json`, by name. A restore leaves them out.
    pub files: BTreeMap<String, Vec<u8>>,
    /// The positions of the leaves that Python should give back as NumPy arrays.
    pub numpy: BTreeSet<usize>,
}

impl State {
    /// Adds `entry` under the dict keys `path`.
    pub fn insert(&mut self, path: &[&str], entry: impl Into<Entry>) {
        let path = path.iter().map(|&key| Key::Text(key.into())).collect();
        self.leaves.push(Leaf { path, rank: None, entry: entry.into() });
    }

    /// The first entry with the dotted `name`.
    pub fn get(&self, name: &str) -> Option<&Entry> {
        self.leaves.iter().find(|leaf| name_of(&leaf.path) == name).map(|leaf| &leaf.entry)
    }
}
