//! The files that a model needs beside its weights: config, tokenizer, code and licence.

use std::sync::Arc;

use serde_json::{Map, Value};
use weightplane_base::Result;
use weightplane_plan::{Catalog, SideFile};
use weightplane_storage::{Blob, Entry, EntryKind, Location, TEXT_LIMIT, is_plain_name};

use crate::{index, json};

/// The file that describes a model's architecture.
pub const CONFIG: &str = "config.json";
/// The one sub-folder that transformers reads with a tokenizer.
const TEMPLATES: &str = "additional_chat_templates";

/// Whether a file of this name travels with the weights. It is a list of what does, so that logs,
/// optimizer states and secrets in the same folder never reach a worker.
pub fn is_side_file(name: &str) -> bool {
    const STARTS: &[&str] =
        &["tokenizer", "vocab", "chat_template", "license", "licence", "notice", "use_policy"];
    const ENDS: &[&str] =
        &["_config.json", ".model", ".tiktoken", ".spm", "vocab.json", "vocab.txt", "merges.txt"];
    const CODE_STARTS: &[&str] =
        &["configuration_", "modeling_", "tokenization_", "processing_", "image_processing_"];
    const NAMES: &[&str] = &[
        CONFIG,
        "added_tokens.json",
        "bpe.codes",
        "normalizer.json",
        "params.json",
        "readme.md",
        "special_tokens_map.json",
        "tekken.json",
        "model_config.yaml",
    ];
    if let Some(template) = name.strip_prefix(TEMPLATES).and_then(|rest| rest.strip_prefix('/')) {
        return is_plain_name(template) && template.ends_with(".jinja");
    }
    let name = name.to_ascii_lowercase();
    let starts_with = |starts: &[&str]| starts.iter().any(|start| name.starts_with(start));
    let is_code = name.ends_with(".py") && starts_with(CODE_STARTS);
    is_plain_name(&name)
        && !name.starts_with('.')
        && !name.ends_with(index::SUFFIX)
        && (NAMES.contains(&&*name)
            || starts_with(STARTS)
            || is_code
            || ENDS.iter().any(|end| name.ends_with(end)))
}

/// Whether a file of this name can be a side file of some model: one with its own code takes along
/// every module, since they import one another under any names.
pub fn may_be_side_file(name: &str) -> bool {
    is_side_file(name) || (is_plain_name(name) && !name.starts_with('.') && name.ends_with(".py"))
}

/// Whether `entry` of a model's folder is the sub-folder that holds side files.
pub fn is_side_folder(entry: &Entry) -> bool {
    entry.kind == EntryKind::Folder && entry.name == TEMPLATES
}

/// Adds the side files among `entries` of `folder`, and notes what else there is that was not read.
pub fn add_all(catalog: &mut Catalog, folder: &Location, entries: &[Entry]) -> Result<()> {
    let (side_files, others) = sort_out(folder, entries)?;
    let read: std::collections::HashSet<_> =
        catalog.inputs.iter().map(|input| input.file_name().to_owned()).collect();
    catalog.left_out.extend(others.into_iter().filter(|name| !read.contains(name)));
    for name in side_files.iter().filter(|&name| !read.contains(name)) {
        set(catalog, name, folder.join(name));
    }
    Ok(())
}

/// The names of the side files among `entries` of `folder`, and of all else that is not hidden.
pub(crate) fn sort_out(folder: &Location, entries: &[Entry]) -> Result<(Vec<String>, Vec<String>)> {
    let mut names = Vec::new();
    for entry in entries.iter().filter(|entry| !entry.name.starts_with('.')) {
        match entry.kind {
            EntryKind::Folder if is_side_folder(entry) => {
                names.extend(
                    folder.join(TEMPLATES).list()?.iter().map(|file| format!("{TEMPLATES}/{}", file.name)),
                );
            }
            EntryKind::Folder => names.push(format!("{}/", entry.name)),
            EntryKind::File => names.push(entry.name.clone()),
        }
    }
    let has_own_code = names.iter().any(|name| may_be_side_file(name) && !is_side_file(name))
        && names.iter().any(|name| name == CONFIG)
        && parse_config(&read(&folder.join(CONFIG).open()?, true)?, CONFIG)
            .is_ok_and(|config| config.contains_key("auto_map"));
    let travels = if has_own_code { may_be_side_file } else { is_side_file };
    Ok(names.into_iter().partition(|name| travels(name)))
}

/// The model's `config.json`, if it has one.
pub fn config(catalog: &Catalog) -> Result<Option<Map<String, Value>>> {
    let parse = |file: &SideFile| parse_config(&file.read()?, &format!("{CONFIG} of {}", catalog.name));
    catalog.side_file(CONFIG).map(parse).transpose()
}

fn parse_config(bytes: &[u8], path: &str) -> Result<Map<String, Value>> {
    // Python writes these words, which JSON lacks. No value that we read can be one of them.
    let text = String::from_utf8_lossy(bytes).replace("-Infinity", "null");
    json::parse(text.replace("Infinity", "null").replace("NaN", "null").as_bytes(), path, "model config")
}

/// Makes the file at `location` the side file `name`, in place of any other.
pub fn set(catalog: &mut Catalog, name: &str, location: Location) {
    catalog.inputs.push(location.clone());
    let is_json = name.ends_with(".json");
    insert(catalog, SideFile::new(name, move || read(&location.open()?, is_json)));
}

/// Adds `file`, in place of any other of its name.
pub fn insert(catalog: &mut Catalog, file: SideFile) {
    match catalog.side_files.binary_search_by(|other| other.name.cmp(&file.name)) {
        Ok(index) => catalog.side_files[index] = file,
        Err(index) => catalog.side_files.insert(index, file),
    }
}

/// JSON is carried as clean text, because transformers refuses a byte-order mark. In other files,
/// such as a vocabulary or a template, any byte may matter.
fn read(blob: &Arc<dyn Blob>, is_json: bool) -> Result<Vec<u8>> {
    if is_json { blob.read_text(TEXT_LIMIT).map(String::into_bytes) } else { blob.read_all(TEXT_LIMIT) }
}
