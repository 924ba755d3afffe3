//! Writes a whole model as one file or as a folder that transformers loads.

use std::collections::BTreeMap;

use serde::Serialize;
use weightplane_base::{Control, Result, for_each_parallel};
use weightplane_plan::{Catalog, FileSink, Plan, Sink, Source, Stream, Target, Wanted, execute};
use weightplane_storage::{EntryKind, Location, Output};

use crate::earlier::Earlier;
use crate::torch::{self, Root};
use crate::{FormatError, index, safetensors};

/// Where transformers starts a new file.
const DEFAULT_MAX_SHARD_SIZE: u64 = 50_000_000_000;

/// How to write a model.
#[derive(Clone, Debug, Default)]
pub struct WriteOptions {
    /// Replace earlier output.
    pub force: bool,
    /// The most tensor bytes in one file of a folder; 50 GB if not given. A larger tensor gets a
    /// file to itself.
    pub max_shard_size: Option<u64>,
}

/// What was written.
#[derive(Clone, Debug, Serialize)]
pub struct Written {
    /// The file or folder.
    pub output: String,
    /// The files in it, if it is a folder.
    pub files: Vec<String>,
    /// The number of tensors.
    pub tensors: usize,
    /// Their size.
    pub bytes: u64,
    /// What the source had that the output has not.
    pub left_out: Vec<String>,
    /// The small plain values among those.
    pub values: BTreeMap<String, serde_json::Value>,
}

/// What an output's name asks for.
#[derive(Clone, Copy)]
enum Form {
    Folder,
    Safetensors,
    Torch(Root),
}

impl Form {
    fn of(location: &Location, options: &WriteOptions) -> Result<Self> {
        let path = location.to_string();
        let form = match location.file_name().rsplit_once('.').map(|(_, suffix)| suffix) {
            Some("safetensors") => Self::Safetensors,
            Some("pt" | "pth" | "bin") => Self::Torch(Root::StateDict),
            Some("ckpt") => Self::Torch(Root::Lightning),
            Some("gguf" | "nemo") => return Err(FormatError::NotWritable { path }.into()),
            _ => return Ok(Self::Folder),
        };
        options.max_shard_size.map_or(Ok(form), |_| Err(FormatError::ShardsInOneFile { path }.into()))
    }
}

/// Writes all of `source` to `location`. A name that ends in `.safetensors` is one such file; `.pt`,
/// `.pth` or `.bin` a `torch.save` state dict; `.ckpt` a Lightning checkpoint; any other a folder.
pub fn write_model(
    source: &dyn Source,
    location: &Location,
    options: &WriteOptions,
    control: &Control,
) -> Result<Written> {
    let catalog = source.catalog();
    let form = Form::of(location, options)?;
    let mut left_out = catalog.left_out.clone();
    let mut crc_fields = None;
    let plan = Plan::new(match form {
        Form::Folder => {
            let shards = shards(catalog, options.max_shard_size.unwrap_or(DEFAULT_MAX_SHARD_SIZE));
            shards.into_iter().map(|pieces| safetensors::stream(catalog, pieces)).collect::<Result<_>>()?
        }
        Form::Safetensors => vec![safetensors::stream(catalog, Wanted::everything(catalog))?],
        Form::Torch(root) => {
            let lost = catalog
                .metadata
                .iter()
                .filter(|(key, value)| (key.as_str(), value.as_str()) != torch::FORMAT_METADATA);
            left_out.extend(lost.map(|(key, _)| format!("metadata {key:?}")));
            let (stream, fields) = torch::stream(catalog, root)?;
            crc_fields = Some(fields);
            vec![stream]
        }
    });
    let (kind, mut files, earlier) = if let Form::Folder = form {
        (EntryKind::Folder, shard_names(plan.streams.len()), Earlier::find(location, &catalog.side_files)?)
    } else {
        left_out.extend(catalog.side_files.iter().map(|file| file.name.clone()));
        (EntryKind::File, vec![String::new()], Earlier::default())
    };
    let side_files = &earlier.side_files;

    let stage = Output {
        location,
        kind,
        force: options.force,
        inputs: &catalog.inputs,
        is_earlier_output: &|entry| earlier.may_replace(entry),
    }
    .stage()?;
    for_each_parallel(side_files.iter(), control.threads_or(4), control, |(), file| {
        stage.put(&file.name, &file.read()?)
    })?;
    let create = |(name, stream): (&String, &Stream)| {
        let file: Box<dyn Sink> = Box::new(FileSink(stage.create(name, stream.size())?));
        Ok(match crc_fields.take() {
            Some(fields) => fields.fill_into(file),
            None => file,
        })
    };
    let sinks: Vec<_> = files.iter().zip(&plan.streams).map(create).collect::<Result<_>>()?;
    let targets = sinks.iter().map(|sink| Target::Sink(&**sink)).collect();
    source.read_whole(control, || execute(source, &plan, targets, "writing", control))?;
    if files.len() > 1 {
        stage.put(
            index::FILE_NAME,
            &index::text(catalog, files.iter().map(String::as_str).zip(&plan.streams)),
        )?;
        files.push(index::FILE_NAME.into());
    }
    control.check()?;
    stage.commit()?;

    files.retain(|name| !name.is_empty());
    files.extend(side_files.iter().map(|file| file.name.clone()));
    Ok(Written {
        output: location.to_string(),
        files,
        tensors: catalog.tensors.len(),
        bytes: catalog.bytes(),
        left_out,
        values: catalog.values.clone(),
    })
}

fn shards(catalog: &Catalog, limit: u64) -> Vec<Vec<Wanted>> {
    let (mut shards, mut current, mut bytes) = (Vec::new(), Vec::new(), 0u64);
    for wanted in Wanted::everything(catalog) {
        if !current.is_empty() && bytes.saturating_add(wanted.bytes) > limit {
            shards.push(std::mem::take(&mut current));
            bytes = 0;
        }
        bytes = bytes.saturating_add(wanted.bytes);
        current.push(wanted);
    }
    shards.push(current);
    shards
}

fn shard_names(count: usize) -> Vec<String> {
    match count {
        1 => vec!["model.safetensors".into()],
        _ => (1..=count).map(|number| format!("model-{number:05}-of-{count:05}.safetensors")).collect(),
    }
}
