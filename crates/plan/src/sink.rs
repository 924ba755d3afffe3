use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use weightplane_base::Result;
use weightplane_storage::FileWriter;
use weightplane_tensor::{Device, checksum};

/// Takes the tiles of one stream, from any thread.
pub trait Sink: Send + Sync {
    /// Whether tiles must come one at a time and in order.
    fn appends_only(&self) -> bool {
        false
    }

    /// A power of two that every tile's offset must be a multiple of.
    fn tile_multiple(&self) -> u64 {
        1
    }

    /// Where the tiles go. Those for a GPU come in pinned memory.
    fn device(&self) -> Device {
        Device::Cpu
    }

    /// Takes the bytes at `offset`. It may change them, as the buffer is not used again.
    fn write(&self, offset: u64, tile: &mut [u8]) -> Result<()>;

    /// Called once, after the last tile.
    fn finish(&self) -> Result<()> {
        Ok(())
    }
}

/// Where one stream goes.
pub enum Target<'a> {
    /// Memory as long as the stream, which is filled with no copy in between.
    Memory(&'a mut [u8]),
    /// A sink.
    Sink(&'a dyn Sink),
}

/// Drops its tiles, for jobs that only read.
pub struct Discard;

impl Sink for Discard {
    fn write(&self, _offset: u64, _tile: &mut [u8]) -> Result<()> {
        Ok(())
    }
}

/// Writes a staged file.
pub struct FileSink(pub Box<dyn FileWriter>);

impl Sink for FileSink {
    fn appends_only(&self) -> bool {
        self.0.appends_only()
    }

    fn write(&self, offset: u64, tile: &mut [u8]) -> Result<()> {
        self.0.write_at(offset, tile)
    }

    fn finish(&self) -> Result<()> {
        self.0.finish()
    }
}

/// Takes the checksum of each block on its way to another sink.
pub struct ChecksumSink {
    inner: Box<dyn Sink>,
    block: u64,
    sums: Vec<AtomicU64>,
}

impl ChecksumSink {
    /// For a stream of `size` bytes. `block` is a power of two.
    pub fn new(inner: Box<dyn Sink>, size: u64, block: u64) -> Self {
        Self { inner, block, sums: (0..size.div_ceil(block)).map(|_| AtomicU64::new(0)).collect() }
    }

    /// The checksums as little-endian bytes, once the stream is finished.
    pub fn sums(&self) -> Vec<u8> {
        self.sums.iter().flat_map(|sum| sum.load(Relaxed).to_le_bytes()).collect()
    }
}

impl Sink for ChecksumSink {
    fn appends_only(&self) -> bool {
        self.inner.appends_only()
    }

    fn tile_multiple(&self) -> u64 {
        self.block.max(self.inner.tile_multiple())
    }

    fn write(&self, offset: u64, tile: &mut [u8]) -> Result<()> {
        for (sum, block) in
            self.sums[(offset / self.block) as usize..].iter().zip(tile.chunks(self.block as usize))
        {
            sum.store(checksum::of_block(block), Relaxed);
        }
        self.inner.write(offset, tile)
    }

    fn finish(&self) -> Result<()> {
        self.inner.finish()
    }
}
