//! Reads the scattered small parts of a container in few requests, since each may cross a network.

use std::borrow::Cow;
use std::io;
use std::ops::Range;

use weightplane_base::{Control, Error, Result, map_parallel};
use weightplane_storage::{Blob, StorageError};

/// Opening a model should fetch little but headers, however cheap its storage finds a longer read.
const MAX_GAP: u64 = 64 << 10;

/// Fails unless `blob` reaches to `end`.
pub(crate) fn check_reaches(blob: &dyn Blob, end: u64) -> Result<()> {
    if end <= blob.size() {
        return Ok(());
    }
    Err(StorageError::Truncated { path: blob.name().into(), expected: end, found: blob.size() }.into())
}

/// The bytes of each of `ranges`. Neighbours in the list that lie close together share a request,
/// and requests run side by side.
pub(crate) fn read_ranges(blob: &dyn Blob, ranges: &[Range<u64>]) -> Result<Vec<Vec<u8>>> {
    let access = blob.access();
    let mut requests: Vec<(Range<u64>, Range<usize>)> = Vec::new();
    for (index, range) in ranges.iter().enumerate() {
        check_reaches(blob, range.end)?;
        match requests.last_mut() {
            Some((bytes, members))
                if (bytes.start..=bytes.end + access.gap.min(MAX_GAP)).contains(&range.start)
                    && range.end - bytes.start <= access.window =>
            {
                (bytes.end, members.end) = (bytes.end.max(range.end), index + 1);
            }
            _ => requests.push((range.clone(), index..index + 1)),
        }
    }
    let parts = map_parallel(&requests, access.depth, &Control::default(), |(bytes, members)| {
        let mut buffer = vec![0; (bytes.end - bytes.start) as usize];
        blob.read_at(bytes.start, &mut buffer)?;
        let at = |offset: u64| (offset - bytes.start) as usize;
        let part = |range: &Range<u64>| buffer[at(range.start)..at(range.end)].to_vec();
        Ok(ranges[members.clone()].iter().map(part).collect::<Vec<_>>())
    })?;
    Ok(parts.into_iter().flatten().collect())
}

/// A file, or a file within one, with both of its ends at hand: that is where formats keep their
/// headers. Offsets count from the region's start.
pub(crate) struct Region<'a> {
    pub(crate) blob: &'a dyn Blob,
    /// Where it starts in the blob.
    pub(crate) start: u64,
    pub(crate) len: u64,
    pub(crate) head: Vec<u8>,
    tail: Vec<u8>,
}

impl<'a> Region<'a> {
    /// Opens each of `ranges`, fetching `margin` bytes at either end.
    pub(crate) fn open_all(blob: &'a dyn Blob, ranges: &[Range<u64>], margin: u64) -> Result<Vec<Self>> {
        let ends = |range: &Range<u64>| {
            let margin = margin.min(range.end - range.start);
            [range.start..range.start + margin, range.end - margin..range.end]
        };
        let mut ends = read_ranges(blob, &ranges.iter().flat_map(ends).collect::<Vec<_>>())?.into_iter();
        let mut next = || ends.next().unwrap_or_default();
        let open = |range: &Range<u64>| Self {
            blob,
            start: range.start,
            len: range.end - range.start,
            head: next(),
            tail: next(),
        };
        Ok(ranges.iter().map(open).collect())
    }

    /// Opens one file.
    pub(crate) fn open(blob: &'a dyn Blob, range: Range<u64>) -> Result<Self> {
        Ok(Self::open_all(blob, &[range], 16 << 10)?.swap_remove(0))
    }

    pub(crate) fn name(&self) -> &'a str {
        self.blob.name()
    }

    /// Fails unless the region reaches to `end`.
    pub(crate) fn check_reaches(&self, end: u64) -> Result<()> {
        if end <= self.len {
            return Ok(());
        }
        let (expected, found) = (self.start.saturating_add(end), self.start + self.len);
        Err(StorageError::Truncated { path: self.name().into(), expected, found }.into())
    }

    pub(crate) fn read(&self, range: Range<u64>) -> Result<Cow<'_, [u8]>> {
        self.check_reaches(range.end)?;
        let len = (range.end - range.start) as usize;
        if range.end <= self.head.len() as u64 {
            return Ok(Cow::Borrowed(&self.head[range.start as usize..][..len]));
        }
        if let Some(skip) = range.start.checked_sub(self.len - self.tail.len() as u64) {
            return Ok(Cow::Borrowed(&self.tail[skip as usize..][..len]));
        }
        let mut bytes = vec![0; len];
        self.blob.read_at(self.start + range.start, &mut bytes)?;
        Ok(Cow::Owned(bytes))
    }
}

/// Gives back our own error from one that has passed through a library, or else explains it.
pub(crate) fn recover(error: io::Error, explain: impl FnOnce(io::Error) -> Error) -> Error {
    error.downcast().unwrap_or_else(explain)
}
