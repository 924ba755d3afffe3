use weightplane_base::{ErrorKind, Fault};

/// Options that make no sense together, whatever the model.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says what its variant and fields mean")]
pub enum UsageError {
    #[error("say how to divide the model: by workers, memory or topology, or by tp, pp and ep")]
    NoScheme,
    #[error("give only one of workers, memory, topology, or tp, pp and ep")]
    SeveralSchemes,
    #[error("say whose share to load, with rank or worker")]
    NoRank,
    #[error("say which rank of the layout the tensors belong to, with rank")]
    NoShareRank,
    #[error("give rank or worker, not both")]
    RankAndWorker,
    #[error("files can be mapped only into host memory; leave out mmap or the device")]
    MappedOnGpu,
    #[error("{text:?} is not a size; write it as 8GB, 1.5GiB or a number of bytes")]
    BadSize { text: String },
    #[error("{model} is not nested: bundles hold one flat model, so there is no key to choose")]
    KeyInBundles { model: String },
    #[error("{text:?} is not one of the types of floats; choose one of {known}")]
    BadDtype { text: String, known: String },
    #[error("the path is empty")]
    EmptyPath,
}

impl Fault for UsageError {
    fn kind(&self) -> ErrorKind {
        ErrorKind::Usage
    }
}
