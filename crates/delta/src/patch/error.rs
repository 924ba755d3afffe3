use weightplane_base::{ErrorKind, Fault, abridged};

/// A patch that cannot be made or applied.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says what its variant and fields mean")]
pub enum PatchError {
    #[error("{patch} is not a Weightplane patch; give one that `patch make` wrote")]
    NotAPatch { patch: String },
    #[error("{patch} is in version {found} of the patch format, and this release reads version {supported}")]
    Version { patch: String, found: u32, supported: u32 },
    #[error("{patch} is damaged: {problem}")]
    Damaged { patch: String, problem: String },
    #[error(
        "{patch} was made from other weights: in tensor {tensor:?}, tile {tile} has the hash {found:016x} and \
         should have {expected:016x}. Was an earlier patch skipped?"
    )]
    WrongBase { patch: String, tensor: String, tile: usize, found: u64, expected: u64 },
    #[error(
        "{patch} has been applied already: in tensor {tensor:?}, tile {tile} is its result and not its base"
    )]
    AppliedAlready { patch: String, tensor: String, tile: usize },
    #[error("{patch} was made from other tensors, or has been applied already: {}", abridged(.mismatches))]
    OtherTensors { patch: String, mismatches: Vec<String> },
    #[error(
        "this share of tensor {tensor:?} would cut a tile of {patch}; name the receivers' layout when the patch is made"
    )]
    CutsTile { patch: String, tensor: String },
    #[error("{patch} was made for receivers of the whole model; name their layout when it is made")]
    OnlyWhole { patch: String },
    #[error("{patch} adds, removes or reshapes {}, which only a dict of tensors can follow", abridged(.tensors))]
    FixedNames { patch: String, tensors: Vec<String> },
    #[error("{model} is too large for one patch: it has more than {limit} tiles")]
    TooLarge { model: String, limit: usize },
    #[error("cannot keep the patch in the temporary folder while it is made: {cause}")]
    Spill { cause: std::io::Error },
}

impl Fault for PatchError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::NotAPatch { .. } | Self::Damaged { .. } => ErrorKind::Corrupt,
            Self::Version { .. } | Self::TooLarge { .. } => ErrorKind::Unsupported,
            Self::CutsTile { .. } | Self::OnlyWhole { .. } => ErrorKind::Layout,
            Self::Spill { .. } => ErrorKind::Io,
            _ => ErrorKind::Mismatch,
        }
    }
}
