use std::path::Path;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use weightplane_base::Result;
use weightplane_formats::{Written, side_files, write_model};
use weightplane_plan::{Catalog, Conversion, Converted, SideFile, names};
use weightplane_tensor::Dtype;

use crate::open::{Model, locate};
use crate::write::write_options;
use crate::{OpenOptions, Size, UsageError};

/// Options of [`convert`].
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct ConvertOptions {
    /// How to read the model.
    pub open: OpenOptions,
    /// Cast floats to this type. Quantised weights and their scales keep theirs.
    pub dtype: Option<FloatType>,
    /// Keep only the tensors whose names match one of these globs.
    pub only: Vec<String>,
    /// Pairs of old and new text, applied in order to the names that are kept. The old text is whole
    /// parts of a name, between dots; its first occurrence is replaced. If empty, it is the start.
    pub rename: Vec<(String, String)>,
    /// The most tensor bytes in one file of a folder; 50 GB if not given.
    pub max_shard_size: Option<Size>,
    /// Replace earlier output.
    pub force: bool,
}

/// A type that floats can be cast to. As text, its name in safetensors or torch, or `fp16` or `fp32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct FloatType(pub(crate) Dtype);

impl FromStr for FloatType {
    type Err = UsageError;

    fn from_str(text: &str) -> Result<Self, UsageError> {
        let name = text.trim_start_matches("torch.").to_ascii_lowercase().replacen("fp", "f", 1);
        let castable = || Dtype::ALL.iter().copied().filter(|dtype| dtype.is_castable());
        let found =
            castable().find(|dtype| dtype.name().eq_ignore_ascii_case(&name) || dtype.python_name() == name);
        found.map(Self).ok_or_else(|| {
            let known: Vec<_> = castable().map(|dtype| dtype.name().to_ascii_lowercase()).collect();
            UsageError::BadDtype { text: text.into(), known: known.join(", ") }
        })
    }
}

impl TryFrom<String> for FloatType {
    type Error = UsageError;

    fn try_from(text: String) -> Result<Self, UsageError> {
        text.parse()
    }
}

/// What [`convert`] wrote.
#[derive(Clone, Debug, Serialize)]
pub struct ConvertReport {
    /// The output.
    #[serde(flatten)]
    pub written: Written,
    /// The number of tensors that were cast.
    pub cast: usize,
    /// The floats that were not, because they are quantised weights or their scales.
    pub kept_quantised: Vec<String>,
}

/// Writes `model` in the format that the name of `output` asks for: one `.safetensors`, `.pt` or
/// `.ckpt` file, or a folder.
pub fn convert(
    model: impl AsRef<Path>,
    output: impl AsRef<Path>,
    options: &ConvertOptions,
) -> Result<ConvertReport> {
    let control = &options.open.control;
    let output = locate(output.as_ref(), control)?;
    let source = Model::find(model.as_ref(), &options.open)?.open()?;
    let catalog = &source.catalog;
    let old_names: Vec<_> = catalog.tensors.iter().map(|info| info.name.clone()).collect();
    let kept = names::pick(&old_names, &options.only, &catalog.name)?;
    let mut new_names: Vec<_> = kept.iter().map(|&tensor| old_names[tensor].clone()).collect();
    names::rename(&mut new_names, &options.rename, &catalog.name)?;
    let conversion =
        |(tensor, name): (usize, String)| Conversion { tensor, name, dtype: catalog.tensors[tensor].dtype };
    let mut conversions: Vec<_> = kept.into_iter().zip(new_names).map(conversion).collect();

    let (mut cast, mut kept_quantised) = (0, Vec::new());
    if let Some(FloatType(dtype)) = options.dtype {
        let quantised = weightplane_shard::quantised_tensors(catalog);
        for conversion in
            conversions.iter_mut().filter(|each| each.dtype.is_castable() && each.dtype != dtype)
        {
            if quantised[conversion.tensor] {
                kept_quantised.push(conversion.name.clone());
            } else {
                conversion.dtype = dtype;
                cast += 1;
            }
        }
    }
    let mut converted = Converted::new(&source, conversions)?;
    if let Some(FloatType(dtype)) = options.dtype {
        restate_dtype(&mut converted.catalog, dtype);
    }
    let written =
        write_model(&converted, &output, &write_options(options.force, options.max_shard_size), control)?;
    Ok(ConvertReport { written, cast, kept_quantised })
}

/// transformers loads a model in the type that its config names, which would undo the cast. The
/// text is edited in place so that all else stays as it was written.
fn restate_dtype(catalog: &mut Catalog, dtype: Dtype) {
    let config = catalog.side_files.iter_mut().find(|file| file.name == side_files::CONFIG);
    let Some(config) = config.filter(|_| dtype.bits() >= 16) else { return };
    let original = config.clone();
    *config = SideFile::new(side_files::CONFIG, move || {
        let mut text = String::from_utf8_lossy(&original.read()?).into_owned();
        for key in [r#""dtype": "#, r#""dtype":"#, r#""torch_dtype": "#, r#""torch_dtype":"#] {
            for old in [Dtype::F64, Dtype::F32, Dtype::F16, Dtype::BF16] {
                text = text.replace(
                    &format!("{key}{:?}", old.python_name()),
                    &format!("{key}{:?}", dtype.python_name()),
                );
            }
        }
        Ok(text.into_bytes())
    });
}
