use weightplane_base::{ErrorKind, Fault};

/// Why a GPU could not be used.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says what its variant and fields mean")]
pub enum CudaError {
    #[error("a GPU was asked for, but this machine has no NVIDIA driver (libcuda.so); use the CPU")]
    NoDriver,
    #[error("the NVIDIA driver is for CUDA {}.{}; update it to one for 12.4 or later", found / 1000, found % 1000 / 10)]
    OldDriver { found: i32 },
    #[error("there is no cuda:{index}: this process sees {count} GPUs")]
    NoDevice { index: u32, count: usize },
    #[error("CUDA failed in {call}: {cause}")]
    Driver { call: &'static str, cause: String },
    #[error("this call waits for the GPU, so a CUDA graph cannot capture it; make it outside the capture")]
    Capturing,
    #[error("a view on a GPU has over {limit} axes that cannot be merged; make it contiguous")]
    TooManyAxes { limit: usize },
}

impl Fault for CudaError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::Driver { .. } => ErrorKind::Io,
            Self::Capturing => ErrorKind::Usage,
            _ => ErrorKind::Unsupported,
        }
    }
}
