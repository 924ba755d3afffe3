//! Loads from a file of any kind, which is told by its content.

use serde_json::Value;
use weightplane_base::{Control, Result};
use weightplane_formats::OpenOptions;
use weightplane_plan::{StoredSource, Wanted};
use weightplane_storage::{EntryKind, Location};

use super::{npy, read_text, tensorrt};
use crate::Loads;
use crate::error::malformed;

/// What the array is called in our JSON, and in SGLang's files.
const KEYS: [&str; 2] = ["loads", "logical_count"];

/// Reads JSON, a `.npy` file, a dump of SGLang's recorder, or a folder of TensorRT-LLM's statistics.
pub fn read_loads(location: &Location, control: &Control) -> Result<Loads> {
    if location.existing_kind()? == EntryKind::Folder {
        return tensorrt::read(location, control);
    }
    let blob = location.open()?;
    let mut start = vec![0; blob.size().min(npy::MAGIC.len() as u64) as usize];
    blob.read_at(0, &mut start)?;
    match start.as_slice() {
        npy::MAGIC => npy::read(&*blob),
        [b'P', b'K', ..] if location.file_name().ends_with(".npz") => {
            Err(malformed(blob.name(), "loads", "it is an .npz archive; save one array with numpy.save")
                .into())
        }
        // `torch.save` writes a zip archive, or once a pickle.
        [b'P', b'K', ..] | [0x80, ..] => from_recorder(location, control),
        _ => from_json(&read_text(location)?, blob.name()),
    }
}

pub(super) fn open_tensors(location: &Location, control: &Control) -> Result<StoredSource> {
    weightplane_formats::open(location, &OpenOptions { key: Some(String::new()), control: control.clone() })
}

fn from_recorder(location: &Location, control: &Control) -> Result<Loads> {
    let source = open_tensors(location, control)?;
    let catalog = &source.catalog;
    let Some(found) = KEYS.iter().find_map(|key| catalog.find(key)) else {
        let why =
            "it has no tensor called logical_count; record with --expert-distribution-recorder-mode stat";
        return Err(malformed(&catalog.name, "loads", why).into());
    };
    Loads::check_shape(&catalog.name, &catalog.tensors[found].shape)?;
    let mut wanted = Wanted::everything(catalog);
    let tensors = weightplane_plan::load(&source, vec![wanted.swap_remove(found)], control)?;
    Loads::of_tensor(&catalog.name, &tensors[0])
}

fn from_json(text: &str, name: &str) -> Result<Loads> {
    let refuse = |why: String| malformed(name, "loads", why);
    let value: Value = serde_json::from_str(text).map_err(|cause| {
        // Python writes these, though JSON has no such words.
        match ["NaN", "Infinity"].iter().find(|word| text.contains(*word)) {
            Some(word) => refuse(format!("it has {word} in it, and loads must be finite ({cause})")),
            None => refuse(format!("it is not .npy, nor from torch.save, nor valid JSON ({cause})")),
        }
    })?;
    let array = if value.is_object() { KEYS.iter().find_map(|key| value.get(key)) } else { Some(&value) };
    let array = array.ok_or_else(|| refuse(format!("it has neither of the keys {KEYS:?}")))?;
    let firsts = std::iter::successors(array.as_array(), |list| list.first()?.as_array());
    let shape: Vec<_> = firsts.map(|list| list.len() as u64).collect();
    Loads::check_shape(name, &shape)?;
    let mut values = Vec::new();
    flatten(array, &shape, &mut values).map_err(|why| refuse(format!("entry {why}")))?;
    let loads = Loads::named(name, &shape, values)?;
    let Some(ids) = value.get("layer_ids").filter(|ids| !ids.is_null()) else { return Ok(loads) };
    loads.with_layer_ids(
        serde::Deserialize::deserialize(ids).map_err(|cause| refuse(format!("layer_ids: {cause}")))?,
    )
}

/// The error starts with the indices of the entry at fault.
fn flatten(value: &Value, shape: &[u64], out: &mut Vec<f64>) -> Result<(), String> {
    match (value, shape) {
        (Value::Number(number), []) => {
            out.extend(number.as_f64());
            Ok(())
        }
        (Value::Array(list), [len, inner @ ..]) if list.len() as u64 == *len => (list.iter().enumerate())
            .try_for_each(|(at, each)| flatten(each, inner, out).map_err(|why| format!("[{at}]{why}"))),
        (Value::Array(list), [len, ..]) => {
            Err(format!(" has {} values, but the first has {len}", list.len()))
        }
        (other, []) => Err(format!(" is {:.40}, not a number", other.to_string())),
        (other, _) => Err(format!(" is {:.40}, not a list", other.to_string())),
    }
}
