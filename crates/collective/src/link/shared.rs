//! A link through two rings in shared memory. The memory has no name, so nothing outlives the ranks.
//! A Unix socket beside it wakes a sleeping rank, and tells when the other has gone.

use std::cell::Cell;
use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{self, FallocateFlags, MemfdFlags};
use rustix::net::SendFlags;
use rustix::process::{Resource, getrlimit};

use super::{Closed, Moved, tcp};
use crate::net::fork::Private;

/// Messages start on cache lines.
const LINE: usize = 64;
/// Counters are this far apart, as processors fetch lines in pairs.
const COUNTER: usize = 128;
const COUNTERS: usize = 4096;
const PIECES_IN_A_RING: usize = 4;

/// The counters that each side has.
#[derive(Clone, Copy)]
enum Counter {
    Written,
    Consumed,
    Asleep,
}

pub(crate) struct Segment {
    map: MmapRaw,
    piece: usize,
}

impl Segment {
    /// The caller's ring comes first, so a link that only it writes to needs no more.
    fn len(piece: usize, is_two_way: bool) -> usize {
        COUNTERS + (1 + usize::from(is_two_way)) * PIECES_IN_A_RING * piece
    }

    /// Reserves every page now, so that a lack of memory is an error here and not a signal later.
    pub(crate) fn create(piece: usize, is_two_way: bool) -> io::Result<(OwnedFd, Self)> {
        let len = Self::len(piece, is_two_way) as u64;
        if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < len) {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let file = fs::memfd_create("weightplane", MemfdFlags::CLOEXEC)?;
        fs::fallocate(&file, FallocateFlags::empty(), 0, len)?;
        let segment = Self::map(&file, piece, is_two_way)?;
        Ok((file, segment))
    }

    pub(crate) fn map(file: &OwnedFd, piece: usize, is_two_way: bool) -> io::Result<Self> {
        let map = MmapOptions::new().populate().map_raw(file)?;
        if map.len() != Self::len(piece, is_two_way) {
            return Err(io::ErrorKind::InvalidData.into());
        }
        Ok(Self { map, piece })
    }

    fn counter(&self, side: usize, counter: Counter) -> &AtomicU64 {
        // SAFETY: the place is aligned and within the first page, which both sides use only as atomics.
        unsafe {
            AtomicU64::from_ptr(self.map.as_mut_ptr().add((side * 3 + counter as usize) * COUNTER).cast())
        }
    }

    fn capacity(&self) -> u64 {
        (PIECES_IN_A_RING * self.piece) as u64
    }

    /// Where a message lies that follows `position`. None wraps around the end of the ring.
    fn place(&self, position: u64, len: usize) -> Range<u64> {
        let (len, capacity) = (len.next_multiple_of(LINE) as u64, self.capacity());
        let start =
            if position % capacity + len > capacity { position.next_multiple_of(capacity) } else { position };
        start..start + len
    }

    fn bytes(&self, side: usize, position: u64, len: usize) -> *mut [u8] {
        let offset = COUNTERS + (side as u64 * self.capacity() + position % self.capacity()) as usize;
        assert!(offset + len <= self.map.len());
        std::ptr::slice_from_raw_parts_mut(self.map.as_mut_ptr().wrapping_add(offset), len)
    }
}

pub(crate) struct SharedLink {
    pub(super) socket: Private,
    segment: Segment,
    /// 0 for the rank that called, and 1 for the one that answered.
    side: usize,
    written: u64,
    /// As last seen, which saves a cache miss on most sends.
    taken_by_other: u64,
    consumed: u64,
    held: Option<(Range<u64>, usize)>,
    is_closed: Cell<bool>,
}

impl SharedLink {
    pub(crate) fn new(socket: Private, segment: Segment, is_caller: bool) -> Self {
        let (side, is_closed) = (usize::from(!is_caller), Cell::new(false));
        Self { socket, segment, side, written: 0, taken_by_other: 0, consumed: 0, held: None, is_closed }
    }

    pub(super) fn send(&mut self, head: &mut &[u8], body: &mut &[u8]) -> Moved {
        let before = self.written;
        self.write_piece(head);
        if head.is_empty() {
            self.write_piece(body);
        }
        if self.written == before {
            return self.stuck();
        }
        self.publish(Counter::Written, self.written);
        Ok(true)
    }

    fn write_piece(&mut self, rest: &mut &[u8]) {
        let (piece, later) = rest.split_at(rest.len().min(self.segment.piece));
        let place = self.segment.place(self.written, piece.len());
        if place.end > self.taken_by_other + self.segment.capacity() {
            self.taken_by_other = self.segment.counter(1 - self.side, Counter::Consumed).load(SeqCst);
        }
        if place.end <= self.taken_by_other + self.segment.capacity() {
            // SAFETY: the bytes are in the map, and the other side has finished with them.
            unsafe { &mut *self.segment.bytes(self.side, place.start, piece.len()) }.copy_from_slice(piece);
            (self.written, *rest) = (place.end, later);
        }
    }

    pub(super) fn receive(&mut self, room: &mut [u8]) -> Result<usize, Closed> {
        let len = room.len().min(self.segment.piece);
        if !self.hold(len)? {
            return Ok(0);
        }
        room[..len].copy_from_slice(self.held());
        self.release();
        Ok(len)
    }

    pub(super) fn hold(&mut self, len: usize) -> Moved {
        let place = self.segment.place(self.consumed, len);
        if self.segment.counter(1 - self.side, Counter::Written).load(SeqCst) < place.end {
            return self.stuck();
        }
        self.held = Some((place, len));
        Ok(true)
    }

    pub(super) fn held(&self) -> &[u8] {
        let Some((place, len)) = &self.held else { return &[] };
        // SAFETY: the bytes are in the map, and the other side leaves them alone until `release`.
        unsafe { &*self.segment.bytes(1 - self.side, place.start, *len) }
    }

    pub(super) fn release(&mut self) {
        if let Some((place, _)) = self.held.take() {
            self.consumed = place.end;
            self.publish(Counter::Consumed, place.end);
        }
    }

    fn stuck(&self) -> Moved {
        if self.is_closed.get() { Err(Closed) } else { Ok(false) }
    }

    /// With `arm` all sequentially consistent: either the sleeper sees the value, or this sees the sleeper.
    fn publish(&self, counter: Counter, value: u64) {
        self.segment.counter(self.side, counter).store(value, SeqCst);
        let asleep = self.segment.counter(1 - self.side, Counter::Asleep);
        if asleep.load(SeqCst) != 0 && asleep.swap(0, Relaxed) != 0 {
            // A full socket will wake it anyway, and a closed one is found by the next wait.
            let _ = rustix::net::send(&self.socket, &[0], SendFlags::NOSIGNAL);
        }
    }

    pub(super) fn arm(&self) {
        self.segment.counter(self.side, Counter::Asleep).store(1, SeqCst);
    }

    pub(super) fn take_signals(&self) {
        self.is_closed.set(tcp::read(&self.socket, &mut [0; 64]).is_err());
    }
}
