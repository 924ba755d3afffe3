//! CUDA memory for the other crates. The driver is loaded when a GPU is first asked for, and the kernels
//! are embedded as PTX, so neither building nor importing needs CUDA.
//!
//! Work on a buffer is queued on that buffer's stream, behind whatever the caller has queued there, and
//! is over when the call returns. The functions at the top level take buffers on the host too.

mod copy;
mod driver;
mod error;
mod memory;
mod route;
mod stream;
pub mod tiles;
mod transfer;

pub use error::CudaError;
pub use memory::{HostMemory, allocate};
pub use route::Routing;
pub use stream::{Event, SideStream, Stream, set_aside};
pub use transfer::{
    fill, packed_bytes, queue_write, read, read_rows, to_device, to_host, write, write_back, write_rows,
};
