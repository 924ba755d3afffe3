use weightplane_base::{ErrorKind, Fault, abridged};
use weightplane_tensor::{Dtype, Shape};

/// A `torch.save` file, distributed checkpoint or NeMo archive that cannot be read or written.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says what its variant and fields mean")]
pub enum TorchError {
    #[error("{path} is truncated, as if its download or its writing was cut off; fetch or save it again")]
    CutOff { path: String },
    #[error("{path} is a damaged {kind} archive: {cause}; fetch or save it again")]
    Archive { path: String, kind: &'static str, cause: String },
    #[error("{path} is damaged: at byte {offset} of its pickle, {cause}; fetch or save it again")]
    Pickle { path: String, offset: u64, cause: &'static str },
    #[error("{path} is damaged: {part} is not as torch writes it; fetch or save it again")]
    Malformed { path: String, part: String },
    #[error("{path} is damaged: tensor {tensor:?} {fault}; fetch or save it again")]
    DamagedTensor { path: String, tensor: String, fault: &'static str },
    #[error(
        "{path} has a compressed or encrypted entry, {entry:?}, which torch.save never writes; if it is a \
         checkpoint that was zipped again, unzip it, or load it with torch and save it again"
    )]
    Compressed { path: String, entry: String },
    #[error(
        "{path} was saved on a big-endian machine; load it with torch on a little-endian one and save it again"
    )]
    BigEndian { path: String },
    #[error("{path} holds a container of tensors that contains itself; save only the state_dict()")]
    Cycle { path: String },
    #[error(
        "{path} holds a whole pickled model ({class}), which only its code can open; save its state_dict(), \
         or choose other tensors with --key (key=)"
    )]
    PickledModule { path: String, class: String },
    #[error(
        "{path} has no readable tensors under {key:?}, where weights are kept; save a plain dict of torch tensors \
         there, or choose other tensors with --key (key=)"
    )]
    UnreadableWeights { path: String, key: String },
    #[error("{path} holds no tensors, only {}", abridged(.found))]
    NoTensors { path: String, found: Vec<String> },
    #[error("tensor {tensor:?} of {path} cannot be read: it is {what}; {remedy}, and save it again")]
    UnsupportedTensor { path: String, tensor: String, what: String, remedy: &'static str },
    #[error("tensor {tensor:?} is {dtype} {shape:?}, which torch cannot hold; write a .safetensors file")]
    NotInTorch { tensor: String, dtype: Dtype, shape: Shape },
    #[error("the distributed checkpoint {folder} lacks {missing}; copy the files of every rank there")]
    MissingShard { folder: String, missing: String },
    #[error(
        "the distributed checkpoint {folder} has no .metadata file: its saving did not finish, or the hidden file was not copied"
    )]
    NoMetadata { folder: String },
    #[error("the files of {folder} disagree about {what}; they are not one checkpoint of one model")]
    ShardsDisagree { folder: String, what: String },
    #[error(
        "tensor {tensor:?} of {path} was saved through the extension {extension:?}; save it without extensions"
    )]
    Transformed { path: String, tensor: String, extension: String },
    #[error("{path} is {what}, which Weightplane does not read in place; {remedy}")]
    UnsupportedArchive { path: String, what: &'static str, remedy: &'static str },
}

impl Fault for TorchError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::CutOff { .. }
            | Self::Archive { .. }
            | Self::Pickle { .. }
            | Self::Malformed { .. }
            | Self::DamagedTensor { .. } => ErrorKind::Corrupt,
            Self::MissingShard { .. } | Self::NoMetadata { .. } => ErrorKind::NotFound,
            Self::NoTensors { .. } | Self::ShardsDisagree { .. } => ErrorKind::Mismatch,
            Self::Compressed { .. }
            | Self::BigEndian { .. }
            | Self::Cycle { .. }
            | Self::PickledModule { .. }
            | Self::UnreadableWeights { .. }
            | Self::UnsupportedTensor { .. }
            | Self::NotInTorch { .. }
            | Self::Transformed { .. }
            | Self::UnsupportedArchive { .. } => ErrorKind::Unsupported,
        }
    }
}
