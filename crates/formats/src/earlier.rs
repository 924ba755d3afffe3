//! What becomes of a folder's contents when a model is written over it.

use weightplane_base::Result;
use weightplane_plan::SideFile;
use weightplane_storage::{COMMIT_MARKER, Entry, EntryKind, Location, TEXT_LIMIT};

use crate::{index, side_files};

/// The folder that a model is to be written to, as it is now.
#[derive(Default)]
pub(crate) struct Earlier {
    /// Whether a model was written there, or begun. A README or a config alone is the user's.
    is_model: bool,
    /// What the new folder has beside its weights.
    pub(crate) side_files: Vec<SideFile>,
}

impl Earlier {
    /// Looks at `folder`. If the new model brings no `side_files`, those of the folder stay.
    pub(crate) fn find(folder: &Location, side_files: &[SideFile]) -> Result<Self> {
        let is_folder = folder.kind()? == Some(EntryKind::Folder);
        let entries = if is_folder { folder.list_even_if_unfinished()? } else { Vec::new() };
        let is_model = entries.iter().any(|entry| is_weights(entry) || entry.name == COMMIT_MARKER);
        if !is_model || !side_files.is_empty() {
            return Ok(Self { is_model, side_files: side_files.to_vec() });
        }
        let keep = |name: &String| {
            let location = folder.join(name);
            SideFile::new(name, move || location.open()?.read_all(TEXT_LIMIT))
        };
        Ok(Self {
            is_model,
            side_files: side_files::sort_out(folder, &entries)?.0.iter().map(keep).collect(),
        })
    }

    /// Whether `entry` is weights of ours, or is written again.
    pub(crate) fn may_replace(&self, entry: &Entry) -> bool {
        let is_written =
            || entry.kind == EntryKind::File && self.side_files.iter().any(|file| file.name == entry.name);
        self.is_model && (is_weights(entry) || side_files::is_side_folder(entry) || is_written())
    }
}

fn is_weights(entry: &Entry) -> bool {
    let name = &entry.name;
    let numbers =
        name.strip_prefix("model-").and_then(|rest| rest.strip_suffix(".safetensors")?.split_once("-of-"));
    let is_shard =
        numbers.is_some_and(|(number, count)| number.parse::<u32>().is_ok() && count.parse::<u32>().is_ok());
    entry.kind == EntryKind::File && (is_shard || name == "model.safetensors" || name == index::FILE_NAME)
}
