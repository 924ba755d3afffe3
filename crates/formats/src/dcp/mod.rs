//! PyTorch's distributed checkpoints (DCP): a folder in which each rank has saved its boxes.

mod metadata;
pub(crate) mod native;
pub(crate) mod shards;

use weightplane_base::{Control, Result, map_parallel};
use weightplane_tensor::Piece;

/// What a file is that cannot be read without the others.
pub(crate) const ONE_PART: &str = "one rank's part of a distributed checkpoint; name its folder";
/// Reported among the plain values where a checkpoint does not say how many ranks saved it.
const RANKS_FOUND: &str = "dcp_ranks_found";
/// Opening a file is mostly waiting, and a large job leaves thousands.
const FILES_AT_ONCE: usize = 8;

fn map_files<T: Sync, U: Send>(files: &[T], work: impl Fn(&T) -> Result<U> + Sync) -> Result<Vec<U>> {
    map_parallel(files, FILES_AT_ONCE, &Control::default(), work)
}

/// The box of `extents` at `origin` in a tensor of `shape`. All have the same number of axes.
fn box_at(shape: &[u64], origin: &[u64], extents: &[u64]) -> Piece {
    origin.iter().zip(extents).enumerate().fold(Piece::WHOLE, |piece, (axis, (&start, &extent))| {
        piece.cut(shape, axis, [(start, start.saturating_add(extent))])
    })
}
