//! The vocabulary of Weightplane: dtypes, shapes, pieces of tensors, the strided copy that moves
//! them, the checksum that guards them, and the memory that holds them.

mod buffer;
mod cast;
pub mod checksum;
mod cover;
mod dtype;
mod error;
pub mod exact;
mod lanes;
mod pages;
mod piece;
mod recycling;
mod reduce;
mod strided;
mod tensor;

pub use buffer::{Buffer, Device, StreamId};
pub use cast::{Overflow, cast};
pub use cover::{CoverFault, check_cover};
pub use dtype::Dtype;
pub use error::TensorError;
pub use pages::{Pages, long_list};
pub use piece::{Cut, Piece, Shape, element_count, packed_strides};
pub use reduce::{Operand, Outcome, ReduceOp, Reduction};
pub use strided::{Step, StridedCopy};
pub use tensor::Tensor;
