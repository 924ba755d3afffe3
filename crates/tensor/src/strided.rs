use std::cmp::Reverse;
use std::ops::Range;

use smallvec::SmallVec;

/// One axis of a [`StridedCopy`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Step {
    /// How many times the inner axes repeat.
    pub count: u64,
    /// The stride on the side that is read.
    pub from: u64,
    /// The stride on the side that is written.
    pub to: u64,
}

/// A copy of equal runs of bytes, laid out on a grid on both sides. It knows nothing of dtypes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StridedCopy {
    /// Where the first run is read.
    pub from: u64,
    /// Where the first run is written.
    pub to: u64,
    run: u64,
    /// Outermost first, in bytes, each with a count of two or more.
    steps: SmallVec<[Step; 2]>,
}

impl StridedCopy {
    /// A copy of one run.
    pub fn contiguous(from: u64, to: u64, len: u64) -> Self {
        Self { from, to, run: len, steps: SmallVec::new() }
    }

    /// A copy of a box whose offsets and strides count elements of `bits`, with as few and as long
    /// runs as possible. `None` if a run would start or end inside a byte, or a size overflows.
    pub fn of_elements(bits: u64, from: u64, to: u64, axes: &[Step]) -> Option<Self> {
        if axes.iter().any(|axis| axis.count == 0) {
            return Some(Self::contiguous(0, 0, 0));
        }
        let mut run = 1;
        let mut steps = SmallVec::<[Step; 2]>::new();
        for &axis in axes.iter().rev().filter(|axis| axis.count > 1) {
            match steps.last_mut() {
                None if axis.from == run && axis.to == run => run = run.checked_mul(axis.count)?,
                Some(inner)
                    if inner.from.checked_mul(inner.count) == Some(axis.from)
                        && inner.to.checked_mul(inner.count) == Some(axis.to) =>
                {
                    inner.count = inner.count.checked_mul(axis.count)?;
                }
                _ => steps.push(axis),
            }
        }
        let bytes = |elements: u64| elements.checked_mul(bits).filter(|n| n.is_multiple_of(8)).map(|n| n / 8);
        steps.reverse();
        for step in &mut steps {
            (step.from, step.to) = (bytes(step.from)?, bytes(step.to)?);
        }
        Some(Self { from: bytes(from)?, to: bytes(to)?, run: bytes(run)?, steps })
    }

    /// The bytes of each run.
    pub fn run(&self) -> u64 {
        self.run
    }

    /// The axes of the grid, outermost first and in bytes.
    pub fn steps(&self) -> &[Step] {
        &self.steps
    }

    /// The copy that reads the same runs, and writes them one after another from 0.
    #[must_use]
    pub fn packed(&self) -> Self {
        let mut packed = Self::contiguous(self.from, 0, self.run);
        let mut to = self.run;
        for step in self.steps.iter().rev() {
            match packed.is_contiguous() && step.from == packed.run {
                true => packed.run *= step.count,
                false => packed.steps.insert(0, Step { to, ..*step }),
            }
            to *= step.count;
        }
        packed
    }

    /// Whether this is a single run.
    pub fn is_contiguous(&self) -> bool {
        self.steps.is_empty()
    }

    /// The bytes from the first one read to the last.
    pub fn read_range(&self) -> Range<u64> {
        self.from..self.from.saturating_add(self.span(|step| step.from))
    }

    /// The bytes from the first one written to the last.
    pub fn write_range(&self) -> Range<u64> {
        self.to..self.to.saturating_add(self.span(|step| step.to))
    }

    /// The same copy in the other direction.
    #[must_use]
    pub fn reversed(mut self) -> Self {
        std::mem::swap(&mut self.from, &mut self.to);
        self.steps.iter_mut().for_each(|step| std::mem::swap(&mut step.from, &mut step.to));
        self
    }

    /// Emits the parts that write inside `window`, with `to` counted from its start. The written
    /// side must be row-major, as a packed piece is.
    pub fn clip(self, window: &Range<u64>, emit: &mut impl FnMut(Self)) {
        let written = self.write_range();
        let (start, end) = (written.start.max(window.start), written.end.min(window.end));
        if start >= end {
            return;
        }
        if written == (start..end) {
            return emit(Self { to: start - window.start, ..self });
        }
        let Some(&outer) = self.steps.first() else {
            return emit(Self::contiguous(self.from + start - self.to, start - window.start, end - start));
        };
        let row_span = self.rows(0..1).span(|step| step.to);
        let first_whole = (start - self.to).div_ceil(outer.to);
        let past_whole = (end - self.to).checked_sub(row_span).map_or(0, |room| room / outer.to + 1);
        let last = past_whole.max(first_whole);
        for rows in [first_whole.saturating_sub(1)..first_whole, first_whole..last, last..last + 1] {
            if !rows.is_empty() && rows.end <= outer.count {
                self.rows(rows).clip(window, emit);
            }
        }
    }

    /// Emits parts that each read within one aligned `cell` of the source. Rows more than `gap`
    /// bytes apart become parts of their own, so that what lies between them need not be read.
    pub fn split_reads<E>(
        mut self,
        cell: u64,
        gap: u64,
        emit: &mut impl FnMut(Self) -> Result<(), E>,
    ) -> Result<(), E> {
        self.steps.sort_unstable_by_key(|step| Reverse(step.from));
        let room_after = |offset: u64| cell - offset % cell;
        let Some(&outer) = self.steps.first() else {
            let mut done = 0;
            while done < self.run {
                let len = room_after(self.from + done).min(self.run - done);
                emit(Self::contiguous(self.from + done, self.to + done, len))?;
                done += len;
            }
            return Ok(());
        };
        let row_span = self.rows(0..1).span(|step| step.from);
        let sparse = outer.from > row_span + gap;
        let mut row = 0;
        while row < outer.count {
            match room_after(self.from + row * outer.from).checked_sub(row_span) {
                Some(spare) if !sparse => {
                    let more = spare.checked_div(outer.from).unwrap_or(u64::MAX);
                    let end = (row + 1).saturating_add(more).min(outer.count);
                    emit(self.rows(row..end))?;
                    row = end;
                }
                _ => {
                    self.rows(row..row + 1).split_reads(cell, gap, emit)?;
                    row += 1;
                }
            }
        }
        Ok(())
    }

    /// Runs the copy.
    ///
    /// # Panics
    /// If it reaches outside either slice. Callers check layouts when they open them.
    pub fn apply(&self, source: &[u8], target: &mut [u8]) {
        // SAFETY: the target is one exclusive slice of that length, so it cannot overlap the source.
        unsafe { self.apply_shared(source, target.as_mut_ptr(), target.len()) }
    }

    /// Runs the copy into memory that other threads may be writing elsewhere.
    ///
    /// # Safety
    /// `target` must be valid for `target_len` bytes and not overlap `source`, and nothing else may
    /// use the bytes that this copy writes.
    ///
    /// # Panics
    /// If it reaches outside either side.
    pub unsafe fn apply_shared(&self, source: &[u8], target: *mut u8, target_len: usize) {
        assert!(self.read_range().end <= source.len() as u64 && self.write_range().end <= target_len as u64);
        // SAFETY: both ranges were just checked, and the caller vouches for the rest.
        unsafe {
            let (from, to) = (source.as_ptr().add(self.from as usize), target.add(self.to as usize));
            // A constant length turns each copy of one element into a single move.
            match self.run {
                1 => walk(from, to, &self.steps, |from, to| to.copy_from_nonoverlapping(from, 1)),
                2 => walk(from, to, &self.steps, |from, to| to.copy_from_nonoverlapping(from, 2)),
                4 => walk(from, to, &self.steps, |from, to| to.copy_from_nonoverlapping(from, 4)),
                8 => walk(from, to, &self.steps, |from, to| to.copy_from_nonoverlapping(from, 8)),
                run => {
                    walk(from, to, &self.steps, |from, to| to.copy_from_nonoverlapping(from, run as usize))
                }
            }
        }
    }

    fn span(&self, stride: impl Fn(&Step) -> u64) -> u64 {
        let reach = |step: &Step| (step.count - 1).saturating_mul(stride(step));
        self.steps.iter().map(reach).fold(self.run, u64::saturating_add)
    }

    /// Some of the outermost axis.
    fn rows(&self, rows: Range<u64>) -> Self {
        let outer = self.steps[0];
        let count = rows.end - rows.start;
        let mut steps = SmallVec::from_slice(&self.steps[usize::from(count == 1)..]);
        if count > 1 {
            let first: &mut Step = &mut steps[0];
            first.count = count;
        }
        Self {
            from: self.from + rows.start * outer.from,
            to: self.to + rows.start * outer.to,
            run: self.run,
            steps,
        }
    }
}

/// Calls `copy` at every point of the grid. The two inner axes go in square blocks, so that a
/// transpose stays in the cache on both sides.
fn walk(from: *const u8, to: *mut u8, steps: &[Step], copy: impl Fn(*const u8, *mut u8) + Copy) {
    const BLOCK: u64 = 32;
    let at = |from: *const u8, to: *mut u8, step: &Step, index: u64| {
        (from.wrapping_add((index * step.from) as usize), to.wrapping_add((index * step.to) as usize))
    };
    let line = |from, to, step: &Step, indexes: Range<u64>| {
        for index in indexes {
            let (from, to) = at(from, to, step, index);
            copy(from, to);
        }
    };
    match steps {
        [] => copy(from, to),
        [only] => line(from, to, only, 0..only.count),
        [outer, inner] => {
            for top in (0..outer.count).step_by(BLOCK as usize) {
                for left in (0..inner.count).step_by(BLOCK as usize) {
                    for row in top..outer.count.min(top + BLOCK) {
                        let (from, to) = at(from, to, outer, row);
                        line(from, to, inner, left..inner.count.min(left + BLOCK));
                    }
                }
            }
        }
        [outer, inner @ ..] => {
            for row in 0..outer.count {
                let (from, to) = at(from, to, outer, row);
                walk(from, to, inner, copy);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::packed_strides;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, failure_persistence: None, ..Default::default() })]

        #[test]
        fn clipped_and_split_copies_equal_indexing_by_hand(
            axes in prop::collection::vec((1u64..6, 0u64..30), 0..5),
            width in prop::sample::select(vec![1u64, 2, 3, 4, 8]),
            (tile, cell, gap) in (1u64..90, 1u64..200, 0u64..40),
        ) {
            let shape: Vec<u64> = axes.iter().map(|axis| axis.0).collect();
            let packed = packed_strides(&shape);
            let steps: Vec<_> = axes.iter().zip(&packed).map(|(&(count, from), &to)| Step { count, from, to }).collect();
            let source: Vec<u8> = (0..5000u32).map(|i| (i * 7 + i / 251) as u8).collect();
            let expected: Vec<u8> = (0..shape.iter().product::<u64>())
                .map(|flat| 3 + steps.iter().map(|step| flat / step.to % step.count * step.from).sum::<u64>())
                .flat_map(|element| &source[(element * width) as usize..][..width as usize])
                .copied()
                .collect();

            let copy = StridedCopy::of_elements(width * 8, 3, 0, &steps).unwrap();
            let mut actual = vec![0; expected.len()];
            for (index, out) in actual.chunks_mut(tile as usize).enumerate() {
                let start = index as u64 * tile;
                copy.clone().clip(&(start..start + out.len() as u64), &mut |clipped| {
                    clipped.split_reads(cell, gap, &mut |part| {
                        let read = part.read_range();
                        assert_eq!(read.start / cell, (read.end - 1) / cell);
                        part.apply(&source, out);
                        Ok::<(), ()>(())
                    }).unwrap();
                });
            }
            prop_assert_eq!(actual, expected);
        }
    }

    #[test]
    fn runs_of_small_elements_must_fill_whole_bytes() {
        let columns = |count| [Step { count: 4, from: 8, to: count }, Step { count, from: 1, to: 1 }];
        assert!(StridedCopy::of_elements(4, 0, 0, &columns(3)).is_none());
        assert!(StridedCopy::of_elements(4, 1, 0, &columns(2)).is_none());
        assert_eq!(StridedCopy::of_elements(6, 4, 0, &columns(4)).unwrap().read_range(), 3..24);
    }
}
