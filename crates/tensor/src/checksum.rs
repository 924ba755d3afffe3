//! The checksum: XXH3, with SIMD chosen at run time. It detects damage, not tampering.

use twox_hash::{XxHash3_64, XxHash3_128};

/// The checksum of one block of a file.
pub fn of_block(block: &[u8]) -> u64 {
    XxHash3_64::oneshot(block)
}

/// A 128-bit digest in hex, to name or check something as a whole.
pub fn digest(bytes: &[u8]) -> String {
    format!("{:032x}", XxHash3_128::oneshot(bytes))
}

/// The block size for checksums over `total` bytes: 64 KiB, and up to 1 MiB for data so large that
/// the checksums themselves would take more than 8 MiB of memory.
pub fn block_size_for(total: u64) -> u64 {
    (total >> 20).next_power_of_two().clamp(64 << 10, 1 << 20)
}

/// Whether a file may say that its blocks are of this size.
pub fn is_block_size(bytes: u64) -> bool {
    bytes.is_power_of_two() && (1 << 12..=1 << 24).contains(&bytes)
}
