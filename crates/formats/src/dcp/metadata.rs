//! The pickle that describes a native checkpoint.

use std::collections::HashMap;
use std::ops::Range;

use smallvec::SmallVec;
use weightplane_base::{Error, Result};
use weightplane_storage::is_plain_name;
use weightplane_tensor::{Dtype, Shape};

use crate::pickle::{Pickle, Value};
use crate::select::Item;
use crate::torch::Subject;
use crate::{TorchError, limits};

/// One `.metadata` file.
pub(super) struct Metadata<'a> {
    path: &'a str,
    root: Value<'a>,
    /// The record of where each box is, by its item's name and its origin.
    places: HashMap<(&'a str, Shape), Value<'a>>,
    /// Counts the chunks read, as tensors could share one list of them to multiply the work.
    chunks: u64,
    pickle_bytes: u64,
}

/// A tensor as the metadata has it, in our elements.
pub(super) struct Described<'a> {
    pub(super) dtype: Dtype,
    pub(super) shape: Shape,
    pub(super) boxes: Vec<StoredBox<'a>>,
}

/// A box that is not empty, saved as a `torch.save` file within a rank's file.
pub(super) struct StoredBox<'a> {
    pub(super) origin: Shape,
    pub(super) extents: Shape,
    pub(super) file: &'a str,
    pub(super) bytes: Range<u64>,
}

/// An item's full name and its record.
pub(super) type Record<'a> = (&'a str, Value<'a>);

fn attribute<'a>(object: Value<'a>, name: &str) -> Option<Value<'a>> {
    object.state()?.field(name)
}

impl<'a> Metadata<'a> {
    pub(super) fn new(pickle: &'a Pickle<'_>, path: &'a str) -> Result<Self> {
        let mut metadata =
            Self { path, root: pickle.root(), places: HashMap::new(), chunks: 0, pickle_bytes: pickle.len };
        for (index, place) in metadata.table("storage_data")? {
            let tensor = metadata.name(attribute(index, "fqn"))?;
            let origin = attribute(index, "offset").filter(|origin| !origin.is_none());
            let origin = origin.map(|origin| Subject { path, tensor }.per_axis(Some(origin))).transpose()?;
            metadata.places.insert((tensor, origin.unwrap_or_default()), place);
        }
        Ok(metadata)
    }

    fn malformed(&self, part: &str) -> Error {
        TorchError::Malformed { path: self.path.into(), part: part.into() }.into()
    }

    fn table(&self, name: &str) -> Result<impl Iterator<Item = (Value<'a>, Value<'a>)> + use<'a>> {
        let pairs = attribute(self.root, name).and_then(Value::pairs).ok_or_else(|| self.malformed(name))?;
        limits::ITEMS.check(self.path, pairs.len() as u64)?;
        Ok(pairs)
    }

    fn name(&self, value: Option<Value<'a>>) -> Result<&'a str> {
        let name = value.and_then(Value::str).ok_or_else(|| self.malformed("a name"))?;
        limits::NAME_BYTES.check(self.path, name.len() as u64)?;
        Ok(name)
    }

    fn file(&self, place: Value<'a>) -> Result<&'a str> {
        let file = self.name(attribute(place, "relative_path"))?;
        if is_plain_name(file) { Ok(file) } else { Err(self.malformed(&format!("the file name {file:?}"))) }
    }

    /// The files that hold anything, with repeats.
    pub(super) fn files(&self) -> impl Iterator<Item = Result<&'a str>> {
        self.places.values().map(|&place| self.file(place))
    }

    /// All that was saved, nested as it was before torch flattened it.
    pub(super) fn items(&self) -> Result<Vec<Item<Record<'a>>>> {
        let mut paths = HashMap::new();
        for (name, keys) in attribute(self.root, "planner_data").and_then(Value::pairs).into_iter().flatten()
        {
            paths.insert(self.name(Some(name))?, keys);
        }
        let (mut items, mut name_bytes) = (Vec::new(), 0);
        for (name, record) in self.table("state_dict_metadata")? {
            let name = self.name(Some(name))?;
            name_bytes += name.len() as u64;
            limits::unfolded_name_bytes(self.pickle_bytes).check(self.path, name_bytes)?;
            let containers = paths.get(name).and_then(|&keys| container_ends(name, keys)).unwrap_or_default();
            let is_tensor = match record.call().and_then(|(class, _)| class.global()) {
                Some((_, "TensorStorageMetadata")) => true,
                Some((_, "BytesStorageMetadata")) => false,
                _ => return Err(self.malformed(&format!("the record of {name:?}"))),
            };
            items.push(Item { name: name.into(), containers, is_tensor, payload: (name, record) });
        }
        Ok(items)
    }

    /// Reads a tensor's record.
    pub(super) fn describe(&mut self, (tensor, record): Record<'a>) -> Result<Described<'a>> {
        let subject = Subject { path: self.path, tensor };
        // The properties were a dict in the first releases, and have been a tuple since.
        let properties = attribute(record, "properties").and_then(Value::state);
        let dtype = properties.and_then(|it| it.item(0).or_else(|| it.field("dtype"))?.global());
        let dtype = subject.dtype(dtype.ok_or_else(|| subject.malformed())?.1)?;
        let shape = subject.in_our_elements(dtype, subject.per_axis(attribute(record, "size"))?)?;
        let mut boxes = Vec::new();
        for chunk in attribute(record, "chunks").and_then(Value::items).ok_or_else(|| subject.malformed())? {
            let origin = subject.per_axis(attribute(chunk, "offsets"))?;
            let extents = subject.in_our_elements(dtype, subject.per_axis(attribute(chunk, "sizes"))?)?;
            if origin.len() != shape.len() || extents.len() != shape.len() {
                return Err(subject.malformed());
            }
            self.chunks += 1;
            limits::unfolded_items(self.pickle_bytes).check(self.path, self.chunks)?;
            // Ranks that get none of a short axis all save the same empty box.
            if extents.contains(&0) {
                continue;
            }
            let place = self.places.get(&(tensor, origin.clone()));
            let place = *place.ok_or_else(|| subject.damaged("has a piece that no file is said to hold"))?;
            if let Some(extension) = attribute(place, "transform_descriptors").and_then(|all| all.item(0)) {
                let (path, extension) = (self.path.into(), self.name(Some(extension))?.into());
                return Err(TorchError::Transformed { path, tensor: tensor.into(), extension }.into());
            }
            let number =
                |name| attribute(place, name).and_then(Value::uint).ok_or_else(|| subject.malformed());
            let (start, len) = (number("offset")?, number("length")?);
            let (origin, bytes) = (subject.in_our_elements(dtype, origin)?, start..start.saturating_add(len));
            boxes.push(StoredBox { origin, extents, file: self.file(place)?, bytes });
        }
        Ok(Described { dtype, shape, boxes })
    }
}

/// Where in `name` each of `keys` but the last ends, if `name` is those keys joined by dots.
fn container_ends(name: &str, keys: Value<'_>) -> Option<SmallVec<[usize; 2]>> {
    let keys = keys.items()?;
    let (containers, mut rest) = (keys.len().checked_sub(1)?, name);
    let end = |key: Value<'_>| {
        rest = rest.strip_prefix(&*key.key_text()?)?.strip_prefix('.')?;
        Some(name.len() - rest.len() - 1)
    };
    keys.take(containers).map(end).collect()
}
