//! The coding for tiles that mostly changed: every element's step, in as many bits as the largest of
//! its run needs.

use super::bits::{Reader, Writer, bit_length, low};
use super::element::{advance, step};

const RUN: usize = 16;

#[inline(always)]
fn width_of<const N: usize>(old: &[[u8; N]], new: &[[u8; N]]) -> u8 {
    let mut any = 0;
    for (old, new) in old.iter().zip(new) {
        any |= step(*old, *new);
    }
    bit_length(any) as u8
}

/// Returns the size in `out`, or `None` if that would spare less than a sixteenth.
#[inline(always)]
pub(super) fn encode<const N: usize>(old: &[[u8; N]], new: &[[u8; N]], out: &mut Vec<u8>) -> Option<usize> {
    let (runs, plain) = (old.len().div_ceil(RUN), N * old.len());
    out.resize(out.len().max(runs + plain + 8), 0);
    let (widths, steps) = out.split_at_mut(runs);
    let ((old_runs, old_rest), (new_runs, new_rest)) = (old.as_chunks::<RUN>(), new.as_chunks::<RUN>());
    widths[runs - 1] = width_of(old_rest, new_rest);
    for ((width, old), new) in widths.iter_mut().zip(old_runs).zip(new_runs) {
        *width = width_of(old, new);
    }
    if runs + widths.iter().map(|&width| usize::from(width)).sum::<usize>() * RUN / 8 > plain - plain / 16 {
        return None;
    }
    let mut writer = Writer::new(steps);
    for ((&width, old), new) in widths.iter().zip(old.chunks(RUN)).zip(new.chunks(RUN)) {
        for (old, new) in old.iter().zip(new) {
            writer.put_wide(step(*old, *new), width.into());
        }
    }
    Some(runs + writer.finish())
}

#[inline(always)]
pub(super) fn decode<const N: usize>(coded: &[u8], tile: &mut [[u8; N]]) -> Option<()> {
    let (widths, steps) = coded.split_at_checked(tile.len().div_ceil(RUN))?;
    let ((runs, rest), mut start) = (tile.as_chunks_mut::<RUN>(), 0);
    // A whole run fills whole bytes, so each of its steps can be loaded without waiting for the one before.
    let mut done = 0;
    for (&width, run) in widths.iter().zip(runs.iter_mut()).take_while(|_| N <= 4) {
        let width = usize::from(width);
        let Some(window) = steps.get(start..start + RUN * N + 8).filter(|_| width <= 8 * N) else { break };
        for (index, element) in run.iter_mut().enumerate() {
            let bit = index * width;
            let word = u64::from_le_bytes(*window.get(bit / 8..)?.first_chunk()?);
            advance(element, low(word >> (bit % 8), width as u32));
        }
        (start, done) = (start + RUN * width / 8, done + 1);
    }
    let mut reader = Reader::new(&steps[start..]);
    for (&width, run) in
        widths[done..].iter().zip(runs[done..].iter_mut().map(|run| &mut run[..]).chain([rest]))
    {
        if usize::from(width) > 8 * N {
            return None;
        }
        for element in run {
            advance(element, reader.take_wide(width.into()));
        }
    }
    reader.finish()
}
