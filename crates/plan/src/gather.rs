//! Turns many strided copies into few reads. Copies are cut at window boundaries and sorted by
//! position; those that lie close together, whichever output they are for, share one read.

use std::ops::Range;

use weightplane_base::{Error, ErrorKind, Result};
use weightplane_storage::{Access, StorageError};
use weightplane_tensor::StridedCopy;

use crate::{PlanError, Read, Scratch, StoredSource};

/// Bounds the memory of a tile that is made of very many short runs.
const MAX_PENDING: usize = 1 << 14;

/// A copy that reads within one window of one blob.
struct Part {
    blob: usize,
    /// The bytes that it needs, widened to whole blocks.
    needs: Range<u64>,
    read: usize,
    copy: StridedCopy,
}

pub(crate) struct Gather<'a, 'r> {
    source: &'a StoredSource,
    reads: &'a mut [Read<'r>],
    scratch: &'a mut Scratch,
    pending: Vec<Part>,
}

impl<'a, 'r> Gather<'a, 'r> {
    pub(crate) fn new(source: &'a StoredSource, reads: &'a mut [Read<'r>], scratch: &'a mut Scratch) -> Self {
        Self { source, pending: Vec::with_capacity(reads.len()), reads, scratch }
    }

    /// Queues a copy from a blob into the buffer of the read at position `read`.
    pub(crate) fn add(&mut self, blob: usize, read: usize, copy: StridedCopy) -> Result<()> {
        let file = &self.source.blobs()[blob];
        let (Access { window, gap, block, .. }, size) = (file.access(), file.size());
        copy.split_reads(window, gap, &mut |copy| {
            let Range { start, end } = copy.read_range();
            let needs = start - start % block..end.next_multiple_of(block).min(size);
            self.pending.push(Part { blob, needs, read, copy });
            if self.pending.len() < MAX_PENDING { Ok(()) } else { self.flush() }
        })
    }

    /// Runs all queued copies.
    pub(crate) fn flush(&mut self) -> Result<()> {
        let mut parts = std::mem::take(&mut self.pending);
        parts.sort_by_key(|part| (part.blob, part.needs.start));
        let mut rest = &mut parts[..];
        while let Some(first) = rest.first() {
            let (blob, mut range) = (first.blob, first.needs.clone());
            let Access { window, gap, .. } = self.source.blobs()[blob].access();
            let window_end = (range.start / window + 1) * window;
            let mut count = 0;
            while let Some(part) = rest.get(count).filter(|part| {
                part.blob == blob && part.needs.start < window_end && part.needs.start <= range.end + gap
            }) {
                range.end = range.end.max(part.needs.end);
                count += 1;
            }
            let group;
            (group, rest) = rest.split_at_mut(count);
            self.read_group(blob, range, group).map_err(|cause| self.name_tensor(cause, group))?;
        }
        parts.clear();
        self.pending = parts;
        Ok(())
    }

    fn read_group(&mut self, blob: usize, range: Range<u64>, group: &mut [Part]) -> Result<()> {
        let blob = &self.source.blobs()[blob];
        let len = (range.end - range.start) as usize;
        if let [Part { copy, read, .. }] = group
            && copy.is_contiguous()
            && copy.read_range() == range
        {
            return blob.read_at(range.start, &mut self.reads[*read].out[copy.to as usize..][..len]);
        }
        self.scratch.with_buffer(len, |window, _| {
            blob.read_at(range.start, window)?;
            for part in group {
                part.copy.from -= range.start;
                part.copy.apply(window, self.reads[part.read].out);
            }
            Ok(())
        })
    }

    /// Adds the name of a tensor that a failed read touches.
    fn name_tensor(&self, cause: Error, group: &[Part]) -> Error {
        if cause.kind() == ErrorKind::Interrupted {
            return cause;
        }
        let damage = match cause.downcast_ref() {
            Some(StorageError::Checksum { start, .. }) => *start,
            _ => 0,
        };
        let part = group.iter().find(|part| part.needs.end > damage).unwrap_or(&group[0]);
        let tensor = self.source.catalog.tensors[self.reads[part.read].tensor].name.clone();
        PlanError::InTensor { tensor, cause }.into()
    }
}
