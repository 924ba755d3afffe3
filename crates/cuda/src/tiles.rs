//! The part of a patch's coding that reads whole tiles: hashes, and the elements that changed as ranks
//! within classes. Only those cross the link.

use std::ffi::CStr;

use bytemuck::{Pod, Zeroable};
use weightplane_base::Result;
use weightplane_tensor::{Buffer, Device, StridedCopy};

use crate::{Stream, allocate, read, write};

/// The classes of exponents.
pub const CLASSES: usize = 16;
const THREADS: u32 = 256;
const SEGMENT: usize = 1024;
/// XXH3 has other rules for shorter inputs.
const SHORTEST: usize = 241;
const ALIGN: u64 = 16;

/// A tile in a buffer on a GPU.
pub struct Site<'a> {
    /// The memory.
    pub buffer: &'a Buffer,
    /// From there to the packed tile.
    pub copies: &'a [StridedCopy],
    /// Its size and elements, with the rest zero.
    pub tile: Tile,
}

/// What the kernels know of a tile. It is the twin of `Tile` in `tile.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Tile {
    addresses: [u64; 2],
    /// Of the base and the result.
    pub hashes: [u64; 2],
    len: u32,
    width: u32,
    shift: u32,
    mask: u32,
    /// The highest exponent that changed.
    pub top: u32,
    count: u32,
    first: u32,
    is_listed: u32,
    /// The elements of each class.
    pub sizes: [u32; CLASSES],
    changed: [u32; CLASSES],
}

/// The twin of `Change` in `tile.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Change {
    /// The element's rank within its class.
    pub rank: u32,
    /// The new value less the old, in the element's low bytes.
    pub difference: u32,
}

impl Tile {
    /// One of `len` bytes, whose elements have `width` bytes and the exponent `element >> shift & mask`.
    /// `None` if the kernels do not take such tiles.
    pub fn new(len: usize, width: usize, (shift, mask): (u32, u32)) -> Option<Self> {
        let fits = (SHORTEST..=THREADS as usize * SEGMENT).contains(&len) && len.is_multiple_of(width);
        (fits && [1, 2, 4].contains(&width)).then(|| Self {
            len: len as u32,
            width: width as u32,
            shift,
            mask,
            ..Self::zeroed()
        })
    }

    /// Its changes among `all`, by class. `None` if they were too many to list.
    pub fn changes<'a>(&self, all: &'a [Change]) -> Option<[&'a [Change]; CLASSES]> {
        let mut own = all.get(self.first as usize..).filter(|_| self.is_listed == 1)?;
        Some(self.changed.map(|count| own.split_off(..count as usize).unwrap_or_default()))
    }
}

/// Device memory that grows as it is needed.
#[derive(Default)]
struct Room(Option<Buffer>);

impl Room {
    fn of(&mut self, len: usize, device: Device) -> Result<&Buffer> {
        let kept = self.0.take().filter(|buffer| buffer.len() >= len && buffer.device() == device);
        Ok(self.0.insert(kept.map_or_else(|| allocate(len.next_power_of_two() as u64, device), Ok)?))
    }
}

/// One thread's memory on a GPU, and the tiles that it is working on. These must all be on one device.
#[derive(Default)]
pub struct Batch {
    tiles: Vec<Tile>,
    copies: [Room; 2],
    /// The tiles, and after them the number of changes listed.
    list: Room,
    changes: Room,
}

impl Batch {
    /// Hashes and compares the tiles of `olds` and `news`, and lists their changes in `changes`.
    pub fn compare(
        &mut self,
        stream: Stream,
        [olds, news]: [&[Site<'_>]; 2],
        changes: &mut Vec<Change>,
    ) -> Result<&[Tile]> {
        assert!(olds.iter().map(|site| site.tile.len).eq(news.iter().map(|site| site.tile.len)));
        self.tiles = olds.iter().map(|site| site.tile).collect();
        self.gather(stream, olds, 0, true)?;
        self.gather(stream, news, 1, true)?;
        // The kernel lists no tile's changes that take over half of its bytes.
        self.changes.of(self.tiles.iter().map(|tile| tile.len as usize / 2).sum(), stream.device())?;
        let listed = self.launch(stream, &[(c"hash_tiles", 2), (c"find_changes", 1)])?;
        changes.resize(listed as usize, Change::zeroed());
        let out = bytemuck::cast_slice_mut(changes);
        read(self.changes.of(0, stream.device())?, &StridedCopy::contiguous(0, 0, out.len() as u64), out)?;
        Ok(&self.tiles)
    }

    /// Starts on copies of `sites`.
    pub fn copy(&mut self, stream: Stream, sites: &[Site<'_>]) -> Result<()> {
        self.tiles = sites.iter().map(|site| site.tile).collect();
        self.gather(stream, sites, 0, false)?;
        self.tiles.iter_mut().for_each(|tile| tile.addresses[1] = tile.addresses[0]);
        Ok(())
    }

    /// Hashes the copies, and counts their classes under `tops`.
    pub fn survey(&mut self, stream: Stream, tops: impl Iterator<Item = u32>) -> Result<Vec<Tile>> {
        self.tiles.iter_mut().zip(tops).for_each(|(tile, top)| tile.top = top);
        self.launch(stream, &[(c"hash_tiles", 1), (c"count_classes", 1)])?;
        Ok(self.tiles.clone())
    }

    /// Makes `changes` to the copies. They come by tile, class and rank, and `counts` has their numbers.
    pub fn change(&mut self, stream: Stream, counts: &[[u32; CLASSES]], changes: &[Change]) -> Result<()> {
        let mut first = 0;
        for (tile, &changed) in self.tiles.iter_mut().zip(counts) {
            (tile.first, tile.changed, tile.count) = (first, changed, changed.iter().sum());
            first += tile.count;
        }
        assert_eq!((counts.len(), first as usize), (self.tiles.len(), changes.len()));
        upload(bytemuck::cast_slice(changes), &mut self.changes, stream)?;
        self.launch(stream, &[(c"apply_changes", 1)]).map(drop)
    }

    /// Writes the copies to the `sites` that they were made of.
    ///
    /// # Safety
    /// Nothing else may use the bytes of those tiles.
    pub unsafe fn write_back(&mut self, stream: Stream, sites: &[Site<'_>]) -> Result<()> {
        let copies = joined(stream, sites.iter().zip(self.tiles.iter().map(|tile| tile.addresses[0])));
        // SAFETY: the copies are in bounds and are waited for, and the caller vouches for the targets.
        stream
            .run(|| copies.into_iter().try_for_each(|copy| unsafe { stream.copy([0; 2], &copy.reversed()) }))
    }

    /// Gives each tile its address on `side`. With `may_lend`, one that lies packed and aligned is not copied.
    fn gather(&mut self, stream: Stream, sites: &[Site<'_>], side: usize, may_lend: bool) -> Result<()> {
        let lent = |site: &Site<'_>| match site.copies {
            [only] if may_lend && only.is_contiguous() && only.run() == site.tile.len.into() => {
                check(stream, site, only);
                Some(site.buffer.as_ptr() as u64 + only.from).filter(|address| address.is_multiple_of(ALIGN))
            }
            _ => None,
        };
        let padded = |site: &Site<'_>| u64::from(site.tile.len).next_multiple_of(ALIGN);
        let needed = sites.iter().filter(|site| lent(site).is_none()).map(padded).sum::<u64>();
        let (mut free, mut copied) =
            (self.copies[side].of(needed as usize, stream.device())?.as_ptr() as u64, Vec::new());
        for (site, tile) in sites.iter().zip(&mut self.tiles) {
            tile.addresses[side] = lent(site).unwrap_or_else(|| {
                copied.push((site, free));
                free += padded(site);
                free - padded(site)
            });
        }
        let copies = joined(stream, copied.into_iter());
        // SAFETY: the copies are in bounds and are waited for, and the room is this thread's.
        stream.run(|| copies.iter().try_for_each(|copy| unsafe { stream.copy([0; 2], copy) }))
    }

    /// Runs `kernels`, each with its number of blocks for a tile. Returns how many changes they listed.
    fn launch(&mut self, stream: Stream, kernels: &[(&CStr, u32)]) -> Result<u32> {
        let size = size_of_val(&self.tiles[..]);
        let mut bytes = [bytemuck::cast_slice(&self.tiles), &[0; 4][..]].concat();
        let (list, blocks) = (upload(&bytes, &mut self.list, stream)?, self.tiles.len() as u32);
        let changes = self.changes.0.as_ref().map_or(0, |buffer| buffer.as_ptr() as u64);
        let arguments = [list.as_ptr() as u64, changes, list.as_ptr() as u64 + size as u64];
        stream.run(|| {
            for &(name, rows) in kernels.iter().filter(|_| blocks > 0) {
                // SAFETY: the tiles' addresses were checked, their changes fit the room, and this waits.
                unsafe { stream.launch(name, ([blocks, rows], THREADS), arguments) }?;
            }
            read(list, &StridedCopy::contiguous(0, 0, bytes.len() as u64), &mut bytes)
        })?;
        bytemuck::cast_slice_mut(&mut self.tiles).copy_from_slice(&bytes[..size]);
        Ok(bytemuck::pod_read_unaligned(&bytes[size..]))
    }
}

fn upload<'a>(bytes: &[u8], room: &'a mut Room, stream: Stream) -> Result<&'a Buffer> {
    let buffer = room.of(bytes.len(), stream.device())?;
    // SAFETY: the room is borrowed mutably.
    unsafe { write(bytes, &StridedCopy::contiguous(0, 0, bytes.len() as u64), buffer) }?;
    Ok(buffer)
}

fn check(stream: Stream, site: &Site<'_>, copy: &StridedCopy) {
    assert!(
        copy.read_range().end <= site.buffer.len() as u64 && copy.write_range().end <= site.tile.len.into()
    );
    assert_eq!(site.buffer.device(), stream.device());
}

/// The copies from each site to its address, counted from address 0. Runs of one buffer that touch are one.
fn joined<'a>(stream: Stream, sites: impl Iterator<Item = (&'a Site<'a>, u64)>) -> Vec<StridedCopy> {
    let (mut all, mut last_buffer) = (Vec::<StridedCopy>::new(), 0);
    for (site, address) in sites {
        let start = site.buffer.as_ptr() as u64;
        for mut copy in site.copies.iter().inspect(|copy| check(stream, site, copy)).cloned() {
            (copy.from, copy.to) = (copy.from + start, copy.to + address);
            let is_before = |last: &mut StridedCopy| {
                let ends = (last.read_range().end, last.write_range().end);
                last_buffer == start
                    && last.is_contiguous()
                    && copy.is_contiguous()
                    && ends == (copy.from, copy.to)
            };
            let last = all.pop_if(is_before);
            all.push(last.map_or(copy.clone(), |last| {
                StridedCopy::contiguous(last.from, last.to, last.run() + copy.run())
            }));
            last_buffer = start;
        }
    }
    all
}
