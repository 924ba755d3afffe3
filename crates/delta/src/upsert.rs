//! Applies an update to rows in memory that are in order of key, and keeps them so.

use std::ops::Range;

use weightplane_base::Result;
use weightplane_tensor::Tensor;

use crate::Rows;

/// Where an update's rows go, and which rows must move for that.
pub struct Upsert {
    changes: Rows,
    /// The new place of each of its rows.
    places: Vec<u64>,
    /// Runs of rows, and where each starts afterwards.
    moves: Vec<(Range<usize>, usize)>,
    /// The occupied rows, before and after.
    lens: (usize, usize),
    /// Whether any key comes or goes.
    pub changes_keys: bool,
}

fn keys_of(tensor: &Tensor) -> Result<&[[u8; 8]]> {
    Ok(tensor.bytes()?.as_chunks().0)
}

impl Upsert {
    /// For the first `len` rows of `target`. All keys ascend, and all tensors are packed.
    pub fn new(target: &Rows, len: usize, changes: Rows, removed: &Tensor) -> Result<Self> {
        let held = weightplane_cuda::packed_bytes(&target.keys)?;
        let held = &held.as_chunks().0[..len];
        let touched = keys_of(&changes.keys)?.iter().map(|key| (i64::from_le_bytes(*key), true));
        let mut events: Vec<_> =
            touched.chain(keys_of(removed)?.iter().map(|key| (i64::from_le_bytes(*key), false))).collect();
        events.sort();
        // Rows from `start` have yet to be placed, and go to `to`.
        let (mut places, mut moves, mut start, mut to) = (Vec::new(), Vec::new(), 0, 0);
        for (key, stays) in events {
            let found = held[start..].binary_search_by_key(&key, |key| i64::from_le_bytes(*key));
            let before = found.unwrap_or_else(|before| before);
            places.extend(stays.then_some((to + before) as u64));
            if found.is_ok() != stays {
                moves.push((start..start + before, to));
                (start, to) = (start + before + usize::from(!stays), to + before + usize::from(stays));
            }
        }
        let changes_keys = !moves.is_empty();
        moves.push((start..len, to));
        Ok(Self { changes, places, moves, lens: (len, to + len - start), changes_keys })
    }

    /// The rows that are occupied afterwards.
    pub fn rows(&self) -> u64 {
        self.lens.1 as u64
    }

    /// Changes `target`, which has room. With `pad`, rows that are vacated become key -1 and zeros.
    /// Only on the host can keys come or go.
    pub fn write(&self, target: &mut Rows, pad: bool) -> Result<()> {
        let keys = (&mut target.keys, &self.changes.keys, 0xff);
        let columns = target.columns.values_mut().zip(self.changes.columns.values());
        for (tensor, changed, blank) in columns.map(|(tensor, changed)| (tensor, changed, 0)).chain([keys]) {
            let width = tensor.buffer().len() / (tensor.shape()[0] as usize).max(1);
            // In this order no run lands on one that has yet to move.
            let down = self.moves.iter().filter(|(rows, to)| *to < rows.start);
            for (rows, to) in down.chain(self.moves.iter().rev().filter(|(rows, to)| *to > rows.start)) {
                tensor.bytes_mut()?.copy_within(rows.start * width..rows.end * width, to * width);
            }
            weightplane_cuda::write_rows(changed.bytes()?, &self.places, tensor)?;
            if pad && self.lens.1 < self.lens.0 {
                weightplane_cuda::fill(tensor, self.lens.1 * width..self.lens.0 * width, blank)?;
            }
        }
        Ok(())
    }
}
