//! Replays a chain: a merge by key of all its segments, in which the newest layer wins.

use std::collections::BinaryHeap;
use std::sync::Arc;

use weightplane_base::{Control, Result};
use weightplane_plan::Scratch;
use weightplane_storage::{Access, Blob};
use weightplane_tensor::long_list;

use crate::segment::KEY_BYTES;
use crate::{Column, Ownership, Picked, RowReader, Segment, TableError};

/// A pick is a segment's position in its upper bits, and a row of it in these.
const ROW_BITS: u32 = 40;
/// What all cursors together hold of their keys, unless each would have less than one block.
const KEY_BUFFERS_BYTES: u64 = 16 << 20;
/// Rows are sorted by segment this many at a time.
const PICKS_AT_ONCE: usize = 1 << 17;
/// A run of this many keys is worth copying at once.
const LONG_RUN: usize = 16;

/// A segment and its file.
pub struct StoredSegment {
    /// Its place in the chain: 0 for the base, and one more for each delta.
    pub layer: usize,
    /// What it holds.
    pub segment: Segment,
    /// Its bytes.
    pub blob: Arc<dyn Blob>,
}

/// The rows of some segments.
#[derive(Clone)]
pub struct StoredRows(Arc<[SegmentBytes]>);

/// A segment's file, and where each array starts in it.
type SegmentBytes = (Arc<dyn Blob>, Vec<u64>);

/// One ascending list of keys, read a little at a time.
struct Cursor {
    segment: usize,
    /// Of equal keys the greatest priority wins: a later layer's, and within a layer a row's.
    priority: usize,
    is_removal: bool,
    count: u64,
    /// The position in the list of `keys[0]`, and in `keys` of the next one.
    start: u64,
    next: usize,
    keys: Vec<i64>,
}

/// A cursor's place in the queue, as one number so that comparing takes no branch. The greatest has
/// the least key, and of equal keys the greatest priority.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Turn(i128);

impl Turn {
    fn new(key: i64, priority: usize, cursor: usize) -> Self {
        Self(i128::from(!key) << 64 | i128::from(priority as u32) << 32 | i128::from(cursor as u32))
    }

    fn key(self) -> i64 {
        !((self.0 >> 64) as i64)
    }

    fn cursor(self) -> usize {
        self.0 as u32 as usize
    }
}

/// The rows that a chain leaves, in ascending order of key and in batches.
pub struct Merge {
    rows: StoredRows,
    columns: Vec<Column>,
    ownership: Ownership,
    cursors: Vec<Cursor>,
    /// Each cursor by its next key, or before it has read any, by a bound on that.
    queue: BinaryHeap<Turn>,
    previous: Option<(i64, usize)>,
    keys_at_once: u64,
}

impl Merge {
    /// Merges `segments`, keeping the keys of `ownership`.
    pub fn new(columns: Vec<Column>, segments: Vec<StoredSegment>, ownership: Ownership) -> Result<Self> {
        let (mut files, mut cursors, mut queue) = (Vec::new(), Vec::new(), BinaryHeap::new());
        for StoredSegment { layer, segment, blob } in segments {
            let offsets = segment.offsets(&columns);
            if let Some(&expected) = offsets.last().filter(|&&end| end != blob.size()) {
                return Err(
                    TableError::WrongSize { file: blob.name().into(), expected, found: blob.size() }.into()
                );
            }
            for (is_removal, count) in
                [(false, segment.rows), (true, segment.removed)].into_iter().filter(|list| list.1 > 0)
            {
                let priority = 2 * layer + usize::from(!is_removal);
                queue.push(Turn::new(segment.keys.first, priority, cursors.len()));
                cursors.push(Cursor {
                    segment: files.len(),
                    priority,
                    is_removal,
                    count,
                    start: 0,
                    next: 0,
                    keys: Vec::new(),
                });
            }
            files.push((blob, offsets));
        }
        let keys_at_once = (KEY_BUFFERS_BYTES / cursors.len().next_power_of_two() as u64)
            .clamp(64 << 10, 256 << 10)
            / KEY_BYTES;
        Ok(Self {
            rows: StoredRows(files.into()),
            columns,
            ownership,
            cursors,
            queue,
            previous: None,
            keys_at_once,
        })
    }

    /// Whether every key has been passed.
    pub fn is_done(&self) -> bool {
        self.queue.is_empty()
    }

    /// Before the first batch: the number of rows and the least key, if no key needs reading to know them.
    pub fn known_rows(&self) -> Option<(u64, i64)> {
        let first = self.cursors.first().filter(|_| self.previous.is_none() && self.ownership.is_all())?;
        let is_one_layer = self.cursors.iter().all(|it| it.priority == first.priority && !it.is_removal);
        let rows = self.cursors.iter().fold(0, |sum, cursor| cursor.count.saturating_add(sum));
        is_one_layer.then_some((rows, self.queue.peek()?.key()))
    }

    /// The next `limit` rows and removals, or as many as are left. Without `removals`, a removed key
    /// is simply absent.
    pub fn next_batch(
        &mut self,
        limit: usize,
        removals: bool,
        control: &Control,
    ) -> Result<Picked<StoredRows>> {
        // Growing these would copy them several times. What is not used is never touched.
        let most = self
            .cursors
            .iter()
            .fold(0, |sum, cursor| cursor.count.saturating_add(sum))
            .min(limit.min(1 << 27) as u64);
        let (mut keys, mut picks, mut removed) =
            (long_list(most as usize), long_list(most as usize), Vec::new());
        let mut next = self.queue.pop();
        while let Some(turn) = next.take_if(|_| keys.len() + removed.len() < limit) {
            let cursor = &mut self.cursors[turn.cursor()];
            let (key, priority) = (turn.key(), cursor.priority);
            if cursor.next < cursor.keys.len() {
                // Everything before the next cursor's key is this one's alone, and needs no queue.
                let bound = self.queue.peek().map_or(i64::MAX, |next| next.key());
                let ahead = &cursor.keys[cursor.next..];
                let room = limit - keys.len() - removed.len();
                let ahead = &ahead[..ahead.len().min(room)];
                let run = match ahead.last().is_some_and(|&last| last < bound) {
                    true => ahead,
                    false => &ahead[..1 + ahead[1..].iter().take_while(|&&key| key < bound).count()],
                };
                if self.previous == Some((key, priority)) && !cursor.is_removal {
                    return Err(TableError::SharedKey { key }.into());
                }
                let superseded = usize::from(self.previous.is_some_and(|previous| previous.0 == key));
                let first_pick = ((cursor.segment as u64) << ROW_BITS) + cursor.start + cursor.next as u64;
                let (new, first_pick) = (&run[superseded..], first_pick + superseded as u64);
                let own = new.iter().zip(first_pick..).filter(|(key, _)| self.ownership.has(**key));
                if cursor.is_removal {
                    removed.extend(own.map(|(key, _)| key).filter(|_| removals));
                } else if new.len() >= LONG_RUN && self.ownership.is_all() {
                    keys.extend_from_slice(new);
                    picks.extend(first_pick..first_pick + new.len() as u64);
                } else {
                    for (&key, pick) in own {
                        keys.push(key);
                        picks.push(pick);
                    }
                }
                self.previous = run.last().map(|&key| (key, priority));
                cursor.next += run.len();
            }
            if cursor.next == cursor.keys.len() {
                control.check()?;
                cursor.read_on(&self.rows, self.keys_at_once)?;
            }
            // Taking the top's place sifts once, where a push and a pop would twice.
            next = match cursor.keys.get(cursor.next).map(|&key| Turn::new(key, priority, turn.cursor())) {
                None => self.queue.pop(),
                Some(own) => Some(
                    self.queue
                        .peek_mut()
                        .filter(|top| **top > own)
                        .map_or(own, |mut top| std::mem::replace(&mut *top, own)),
                ),
            };
        }
        self.queue.extend(next);
        Picked::new(self.rows.clone(), self.columns.clone(), keys, picks, removed)
    }
}

impl Cursor {
    fn read_on(&mut self, rows: &StoredRows, at_once: u64) -> Result<()> {
        let (blob, offsets) = &rows.0[self.segment];
        (self.start, self.next) = (self.start + self.keys.len() as u64, 0);
        self.keys.resize(at_once.min(self.count - self.start) as usize, 0);
        if self.keys.is_empty() {
            self.keys = Vec::new();
            return Ok(());
        }
        blob.read_at(
            offsets[usize::from(self.is_removal)] + self.start * KEY_BYTES,
            bytemuck::cast_slice_mut(&mut self.keys),
        )
    }
}

impl RowReader for StoredRows {
    /// Picks from one segment ascend, so each segment is read once, from front to back.
    fn read(&self, column: usize, picks: &[u64], out: &mut [u8], scratch: &mut Scratch) -> Result<()> {
        let width = out.len() / picks.len();
        let mut runs = vec![Vec::new(); self.0.len()];
        for (picks, out) in picks.chunks(PICKS_AT_ONCE).zip(out.chunks_mut(PICKS_AT_ONCE * width)) {
            let mut to = 0;
            for run in picks.chunk_by(|a, b| a + 1 == *b) {
                let (segment, row) = ((run[0] >> ROW_BITS) as usize, run[0] % (1 << ROW_BITS));
                let from = self.0[segment].1[Picked::<Self>::FIRST_COLUMN + column] + row * width as u64;
                runs[segment].push(Run { from, to, len: run.len() * width });
                to += run.len() * width;
            }
            for ((blob, _), runs) in self.0.iter().zip(&mut runs) {
                copy_runs(&**blob, runs, out, scratch)?;
                runs.clear();
            }
        }
        Ok(())
    }
}

/// Consecutive rows of a file, and where they go.
#[derive(Clone, Copy)]
struct Run {
    from: u64,
    to: usize,
    len: usize,
}

impl Run {
    fn advance(&mut self, len: usize) {
        *self = Self { from: self.from + len as u64, to: self.to + len, len: self.len - len };
    }
}

/// Reads a window at a time, so that it stays in the cache and no block is read twice.
fn copy_runs(blob: &dyn Blob, mut runs: &mut [Run], out: &mut [u8], scratch: &mut Scratch) -> Result<()> {
    while let Some(first) = runs.first() {
        let Access { window, gap, block, .. } = blob.access();
        let (start, window_end) = (first.from - first.from % block, (first.from / window + 1) * window);
        let mut end = first.from;
        let joins = |run: &&Run| {
            let is_near = run.from <= end + gap && run.from < window_end;
            end = if is_near { window_end.min(run.from + run.len as u64) } else { end };
            is_near
        };
        let count = runs.iter().take_while(joins).count();
        let len = (end.next_multiple_of(block).min(blob.size()) - start) as usize;
        match &mut runs[..count] {
            // Whole blocks of one run need no copy.
            [run] if run.from == start && end == start + len as u64 => {
                blob.read_at(start, &mut out[run.to..][..len])?;
                run.advance(len);
            }
            joined => scratch.with_buffer(len, |bytes, _| {
                blob.read_at(start, bytes).map(|()| {
                    for run in joined {
                        let len = run.len.min((end - run.from) as usize);
                        out[run.to..][..len].copy_from_slice(&bytes[(run.from - start) as usize..][..len]);
                        run.advance(len);
                    }
                })
            })?,
        }
        // The last run may go on in the next window.
        let done = count - usize::from(runs[count - 1].len > 0);
        runs = &mut runs[done..];
    }
    Ok(())
}
