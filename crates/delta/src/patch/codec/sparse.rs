//! The coding for tiles of which up to half changed: class by class, the gaps between the elements
//! that changed, and then their steps.

use super::bits::{Reader, Writer, bit_length};
use super::classes::{CLASSES, Classes, class_of};
use super::element::{Element, advance, step};
use super::simd::{GROUP, Simd};

const TOP_BITS: u32 = 11;
const COUNT_ORDER: u32 = 4;

#[derive(Default)]
pub(super) struct Sparse {
    classes: Classes,
    /// The groups with changes: where each starts, and which of its elements changed.
    groups: Vec<(u32, u64)>,
    /// The elements that changed.
    pub(super) positions: Vec<u32>,
    /// By class, the rank of each of them, and its step less one.
    pub(super) changes: Changes,
}

type Changes = [Vec<(u32, u64)>; CLASSES];

/// The order of Rice's code that suits `count` changes among `size` elements.
#[inline(always)]
fn gap_order(count: u64, size: u64) -> u32 {
    bit_length((12 * size - 6 * count) / (25 * count))
}

#[inline(always)]
fn differing<const N: usize>(simd: Simd, old: &[[u8; N]], new: &[[u8; N]]) -> u64 {
    let mut flags = [0; GROUP];
    for ((flag, old), new) in flags.iter_mut().zip(old).zip(new) {
        *flag = u8::from(old != new);
    }
    simd.plane(&flags, 0)
}

impl Sparse {
    /// Compares, and counts the elements that changed.
    #[inline(always)]
    pub(super) fn compare<const N: usize>(&mut self, simd: Simd, old: &[[u8; N]], new: &[[u8; N]]) -> usize {
        let ((old_groups, old_rest), (new_groups, new_rest)) =
            (old.as_chunks::<GROUP>(), new.as_chunks::<GROUP>());
        self.groups.resize(old_groups.len() + 1, (0, 0));
        let (groups, mut kept, mut count) = (&mut self.groups[..], 0, 0);
        // Every group is written and the unchanged ones are written over, which takes no branch.
        for (index, (old, new)) in old_groups.iter().zip(new_groups).enumerate() {
            let changed = differing(simd, old, new);
            groups[kept] = ((index * GROUP) as u32, changed);
            kept += usize::from(changed != 0);
            count += changed.count_ones() as usize;
        }
        let changed = differing(simd, old_rest, new_rest);
        groups[kept] = ((old_groups.len() * GROUP) as u32, changed);
        self.groups.truncate(kept + 1);
        count + changed.count_ones() as usize
    }

    #[inline(always)]
    fn list_positions(&mut self, count: usize) {
        // A fixed number at a time, so that the loop mostly runs once.
        const AT_ONCE: usize = 4;
        self.positions.resize(count + AT_ONCE, 0);
        let (positions, mut listed) = (&mut self.positions[..], 0);
        for &(start, mut changed) in &self.groups {
            let end = listed + changed.count_ones() as usize;
            while listed < end {
                for position in &mut positions[listed..listed + AT_ONCE] {
                    *position = start + changed.trailing_zeros();
                    changed &= changed.wrapping_sub(1);
                }
                listed += AT_ONCE;
            }
            listed = end;
        }
        self.positions.truncate(count);
    }

    /// Codes the `count` changes that [`compare`](Self::compare) found, and returns their size in `out`.
    #[inline(always)]
    pub(super) fn encode<const N: usize>(
        &mut self,
        simd: Simd,
        element: Element,
        [old, new]: [&[[u8; N]]; 2],
        count: usize,
        out: &mut Vec<u8>,
    ) -> usize {
        self.list_positions(count);
        let mut top = 0;
        for &position in &self.positions {
            top = top.max(element.exponent(old[position as usize]));
        }
        self.classes.sort(simd, element, old, top);
        self.changes.iter_mut().for_each(Vec::clear);
        for &position in &self.positions {
            let (old, new) = (old[position as usize], new[position as usize]);
            let class = usize::from(class_of(element.exponent(old), top));
            self.changes[class].push((self.classes.rank(class, position), step(old, new) - 1));
        }
        write(top, &self.changes, &self.classes.sizes, out)
    }

    /// Changes `tile`, and notes the positions. `None` if `coded` makes no sense for it.
    #[inline(always)]
    pub(super) fn decode<const N: usize>(
        &mut self,
        simd: Simd,
        element: Element,
        coded: &[u8],
        tile: &mut [[u8; N]],
    ) -> Option<()> {
        self.classes.sort(simd, element, tile, top_of(coded));
        let classes = &self.classes;
        read(
            coded,
            &classes.sizes,
            &mut self.positions,
            #[inline(always)]
            |class, positions, steps| {
                classes.locate(simd, class, positions);
                for &position in &*positions {
                    advance(&mut tile[position as usize], steps.next());
                }
            },
        )
    }
}

/// Codes `changes` among classes of these `sizes`, and returns their size in `out`.
#[inline(always)]
pub(super) fn write(top: u16, changes: &Changes, sizes: &[u32; CLASSES], out: &mut Vec<u8>) -> usize {
    let (count, elements) = (changes.iter().map(Vec::len).sum::<usize>(), sizes.iter().sum::<u32>() as usize);
    // A gap takes at most 38 bits beside its share of the zeros, and a step at most 128.
    out.resize(out.len().max(21 * count + elements / 8 + 256), 0);
    let mut writer = Writer::new(out);
    writer.put(top.into(), TOP_BITS);
    for changes in &changes[1..] {
        writer.put((!changes.is_empty()).into(), 1);
    }
    for (changes, &size) in changes.iter().zip(sizes) {
        if !changes.is_empty() {
            encode_class(&mut writer, changes, size);
        }
    }
    writer.finish()
}

/// The highest exponent that changed, which the classes follow from.
#[inline(always)]
pub(super) fn top_of(coded: &[u8]) -> u16 {
    Reader::new(coded).take(TOP_BITS) as u16
}

/// The steps of one class.
pub(super) struct Steps<'a, 'b> {
    reader: &'b mut Reader<'a>,
    order: u32,
}

impl Steps<'_, '_> {
    #[inline(always)]
    pub(super) fn next(&mut self) -> u64 {
        let less_one = if self.order == 0 { self.reader.take(1) } else { self.reader.elias(self.order) };
        less_one.wrapping_add(1)
    }
}

/// Undoes [`write`]. `visit` gets each class that changed and its ranks, which are kept in `all`, and must
/// take a step for each. `None` if `coded` makes no sense for classes of these `sizes`.
#[inline(always)]
pub(super) fn read(
    coded: &[u8],
    sizes: &[u32; CLASSES],
    all: &mut Vec<u32>,
    mut visit: impl FnMut(usize, &mut [u32], &mut Steps<'_, '_>),
) -> Option<()> {
    let mut reader = Reader::new(coded);
    reader.take(TOP_BITS);
    let present = reader.take(CLASSES as u32 - 1) << 1;
    all.clear();
    for class in (1..CLASSES).filter(|class| present >> class & 1 == 1) {
        let size = u64::from(sizes[class]);
        let count = Some(reader.elias(COUNT_ORDER)).filter(|&less_one| less_one < size)? + 1;
        let (in_runs, order) = (reader.take(1) == 1, gap_order(count, size));
        let step_order = Some(reader.elias(0)).filter(|&order| order < 64)? as u32;

        let start = all.len();
        all.resize(start + count as usize, 0);
        let (ranks, mut next) = (&mut all[start..], 0u64);
        for rank in ranks.iter_mut() {
            next = next.saturating_add(if in_runs { reader.elias(0) } else { reader.rice(order) });
            *rank = next as u32;
            next = next.saturating_add(1);
        }
        if next > size {
            return None;
        }
        visit(class, ranks, &mut Steps { reader: &mut reader, order: step_order });
    }
    reader.finish()
}

#[inline(always)]
fn encode_class(writer: &mut Writer<'_>, changes: &[(u32, u64)], size: u32) {
    let count = changes.len() as u64;
    let order = gap_order(count, size.into());
    let (mut next, mut rice_bits, mut elias_bits, mut step_bits, mut any_step) = (0, 0, 0, 0, 0);
    for &(rank, less_one) in changes {
        let gap = u64::from(rank - next);
        rice_bits += (gap >> order) + u64::from(order) + 1;
        elias_bits += u64::from(2 * bit_length(gap)).max(1);
        step_bits += u64::from(bit_length(less_one | 1));
        any_step |= less_one;
        next = rank + 1;
    }
    // Whole rows of an embedding change together. And most classes only ever move to a neighbour.
    let in_runs = elias_bits < rice_bits;
    let step_order = if any_step <= 1 { 0 } else { ((step_bits + count / 4) / count).min(63) as u32 };
    writer.elias(count - 1, COUNT_ORDER);
    writer.put(in_runs.into(), 1);
    writer.elias(step_order.into(), 0);
    next = 0;
    for &(rank, _) in changes {
        if in_runs {
            writer.elias((rank - next).into(), 0)
        } else {
            writer.rice(rank - next, order)
        }
        next = rank + 1;
    }
    for &(_, less_one) in changes {
        if step_order == 0 { writer.put(less_one, 1) } else { writer.elias(less_one, step_order) }
    }
}
