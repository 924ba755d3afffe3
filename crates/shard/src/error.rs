use weightplane_base::{ErrorKind, Fault, abridged};
use weightplane_tensor::Shape;

/// Why a model cannot be divided as asked.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says what its variant and fields mean")]
pub enum LayoutError {
    #[error("{what} must be from 1 to {limit}, not {value}")]
    BadCount { what: &'static str, value: usize, limit: usize },
    #[error("ep={ep} must divide tp={tp}, because a stage's TP ranks share out its experts")]
    ExpertDegree { tp: usize, ep: usize },
    #[error("there is no {asked}; the workers are {}", abridged(.workers))]
    NoSuchWorker { asked: String, workers: Vec<String> },
    #[error(
        "{model} has {layers} numbered layers, too few for {workers} workers or stages of one layer each; ask for fewer"
    )]
    TooFewLayers { model: String, layers: usize, workers: usize },
    #[error(
        "the model does not fit: it needs {} and the workers have {} in all; in the closest split by layers, {}",
        size(*.needed), size(*.available), abridged(.shortfalls)
    )]
    DoesNotFit { needed: u64, available: u64, shortfalls: Vec<String> },
    #[error(
        "{model} has no config.json, which a cut by heads or experts needs; name the model's folder, or give \
         the file with --config"
    )]
    NoConfig { model: String },
    #[error("config.json has no usable {keys}, which gives the {size} of this model")]
    ConfigLacks { size: &'static str, keys: String },
    #[error(
        "no family has the model_type in config.json, {model_type:?}; the known types are {known}. Describe it in a file for \
         --families, or split by layers"
    )]
    UnknownFamily { model_type: String, known: String },
    #[error("{path} is not a valid {what}: {cause}")]
    Yaml { path: String, what: &'static str, cause: String },
    #[error("{path}: family {family:?} {problem}")]
    BadFamily { path: String, family: String, problem: String },
    #[error(
        "the table for family {family:?} does not cover {}. Say how to cut them in a file for --families, or \
         split by layers", abridged(.tensors)
    )]
    Uncovered { family: String, tensors: Vec<String> },
    #[error(
        "tensor {tensor:?} has shape {shape:?}, but by config.json and its family it should have {expected}"
    )]
    ShapeDisagrees { tensor: String, shape: Shape, expected: String },
    #[error("cannot cut tensor {tensor:?}: {why}; split by layers instead")]
    Quantisation { tensor: String, why: String },
    #[error("{asked} would cut through {what} of tensor {tensor:?}; {}", degrees(.working))]
    CutsThrough { asked: String, what: String, tensor: String, working: Vec<usize> },
    #[error("ep={ep} needs at least {ep} experts in a layer, and this model has {experts}")]
    TooFewExperts { ep: usize, experts: u64 },
}

impl Fault for LayoutError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::BadCount { .. } | Self::ExpertDegree { .. } | Self::NoSuchWorker { .. } => ErrorKind::Usage,
            _ => ErrorKind::Layout,
        }
    }
}

/// A size in the decimal units that `--memory` is usually given in.
pub(crate) fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).display().si().to_string()
}

fn degrees(working: &[usize]) -> String {
    let listed: Vec<_> = working.iter().map(usize::to_string).collect();
    format!("the TP degrees that work are {}", listed.join(", "))
}
