use std::collections::BTreeMap;
use std::sync::Arc;

use weightplane_base::Result;
use weightplane_storage::Location;
use weightplane_tensor::{Dtype, Shape};

use crate::PlanError;

/// As many axes as torch allows.
const MAX_AXES: usize = 64;

/// A tensor's name, dtype and shape.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorInfo {
    /// The name, unique within its model.
    pub name: String,
    /// The type of the elements.
    pub dtype: Dtype,
    /// The shape of the whole tensor.
    pub shape: Shape,
    /// The packed size.
    pub bytes: u64,
}

impl TensorInfo {
    /// Checks that such a tensor can exist.
    pub fn new(name: String, dtype: Dtype, shape: Shape) -> Result<Self> {
        if shape.len() > MAX_AXES {
            return Err(PlanError::TooManyAxes { tensor: name, axes: shape.len(), limit: MAX_AXES }.into());
        }
        match dtype.byte_len(&shape) {
            Some(bytes) => Ok(Self { name, dtype, shape, bytes }),
            None => Err(PlanError::ImpossibleSize { tensor: name, dtype, shape }.into()),
        }
    }
}

/// A config, tokenizer or other small file that travels with the weights. It is read on demand.
#[derive(Clone)]
pub struct SideFile {
    /// Its name in a model's folder.
    pub name: String,
    read: Arc<dyn Fn() -> Result<Vec<u8>> + Send + Sync>,
}

impl SideFile {
    /// A file whose contents come from `read`.
    pub fn new(name: &str, read: impl Fn() -> Result<Vec<u8>> + Send + Sync + 'static) -> Self {
        Self { name: name.into(), read: Arc::new(read) }
    }

    /// The contents.
    pub fn read(&self) -> Result<Vec<u8>> {
        (self.read)()
    }
}

/// All that a source can say without reading tensor data.
#[derive(Clone, Default)]
pub struct Catalog {
    /// The model as the user would name it.
    pub name: String,
    /// The part of a nested source that was asked for, if one was.
    pub selection: Option<String>,
    /// The tensors, sorted by name. Plans refer to them by position.
    pub tensors: Vec<TensorInfo>,
    /// Free text, as in a safetensors header.
    pub metadata: BTreeMap<String, String>,
    /// The files that travel with the weights, sorted by name.
    pub side_files: Vec<SideFile>,
    /// What was found beside the weights and is not carried, for reports.
    pub left_out: Vec<String>,
    /// Those of them that may be weights, where no key was given: tensors and arrays that are not
    /// known as an optimizer's or a training loop's.
    pub passed_over: Vec<String>,
    /// The small plain values among what is left out, such as an epoch or a training config.
    pub values: BTreeMap<String, serde_json::Value>,
    /// The files and folders that are read, which no output may replace.
    pub inputs: Vec<Location>,
}

impl Catalog {
    /// The position of the tensor called `name`.
    pub fn find(&self, name: &str) -> Option<usize> {
        self.tensors.binary_search_by(|tensor| tensor.name.as_str().cmp(name)).ok()
    }

    /// The side file called `name`.
    pub fn side_file(&self, name: &str) -> Option<&SideFile> {
        self.side_files.iter().find(|file| file.name == name)
    }

    /// The size of all tensors.
    pub fn bytes(&self) -> u64 {
        self.tensors.iter().fold(0, |sum, tensor| sum.saturating_add(tensor.bytes))
    }

    /// Takes `tensors` in the order of their names, and returns what came with each in that order.
    pub(crate) fn set_tensors<T>(&mut self, mut tensors: Vec<(TensorInfo, T)>) -> Result<Vec<T>> {
        if !tensors.is_sorted_by(|a, b| a.0.name < b.0.name) {
            // Sorting references is several times faster than moving the entries about.
            let mut order: Vec<(&str, usize)> =
                tensors.iter().map(|(info, _)| &*info.name).zip(0..).collect();
            order.sort();
            if let Some(pair) = order.windows(2).find(|pair| pair[0].0 == pair[1].0) {
                return Err(PlanError::DuplicateTensor {
                    model: self.name.clone(),
                    tensor: pair[0].0.into(),
                }
                .into());
            }
            let order: Vec<usize> = order.into_iter().map(|(_, index)| index).collect();
            let mut unsorted: Vec<_> = tensors.into_iter().map(Some).collect();
            tensors = order.into_iter().filter_map(|index| unsorted[index].take()).collect();
        }
        let rest;
        (self.tensors, rest) = tensors.into_iter().unzip();
        Ok(rest)
    }
}
