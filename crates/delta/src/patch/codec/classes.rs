//! Sorts a tile's elements into classes by their old exponents, which both ends know. A step of
//! training is about as large for every weight, so each class changes at a rate of its own.

use super::element::Element;
use super::simd::{GROUP, Simd};

const PLANES: usize = 4;
/// Class 0 is above the highest exponent that changed. Class 1 is that one, and the last is all far below.
pub(super) const CLASSES: usize = 1 << PLANES;

/// Turns positions in a tile into ranks within a class, and back.
#[derive(Default)]
pub(super) struct Classes {
    /// For each group, the bits of its elements' classes.
    planes: Vec<[u64; PLANES]>,
    /// For each group, how many of each class come before it.
    before: Vec<Counts>,
    pub(super) sizes: [u32; CLASSES],
}

#[derive(Clone, Copy, Default)]
#[repr(align(64))]
struct Counts([u32; CLASSES]);

#[inline(always)]
pub(super) fn class_of(exponent: u16, top: u16) -> u8 {
    (top + 1).saturating_sub(exponent).min(CLASSES as u16 - 1) as u8
}

/// The elements of a group that are of `class`.
#[inline(always)]
fn members(planes: &[u64; PLANES], class: usize) -> u64 {
    let matches = |bit: usize| planes[bit] ^ (class as u64 >> bit & 1).wrapping_sub(1);
    matches(0) & matches(1) & matches(2) & matches(3)
}

impl Classes {
    /// `top` is the highest exponent that changed.
    #[inline(always)]
    pub(super) fn sort<const N: usize>(&mut self, simd: Simd, element: Element, old: &[[u8; N]], top: u16) {
        let groups = old.len().div_ceil(GROUP);
        self.planes.resize(groups, [0; PLANES]);
        self.before.resize(groups, Counts::default());
        let (whole, rest) = old.as_chunks::<GROUP>();
        for (group, planes) in whole.iter().zip(&mut self.planes) {
            *planes = planes_of(simd, element, group, top);
        }
        if !rest.is_empty() {
            self.planes[whole.len()] = planes_of(simd, element, rest, top);
        }
        let mut sizes = [0; CLASSES];
        for (planes, before) in self.planes.iter().zip(&mut self.before) {
            before.0 = sizes;
            for (class, size) in sizes.iter_mut().enumerate() {
                *size += members(planes, class).count_ones();
            }
        }
        self.sizes = sizes;
    }

    /// How many of `class` come before `position`.
    #[inline(always)]
    pub(super) fn rank(&self, class: usize, position: u32) -> u32 {
        let (group, bit) = (position as usize / GROUP, position as usize % GROUP);
        self.before[group].0[class] + (members(&self.planes[group], class) & ((1 << bit) - 1)).count_ones()
    }

    /// Replaces `ranks`, each below the size of `class`, by their positions.
    #[inline(always)]
    pub(super) fn locate(&self, simd: Simd, class: usize, ranks: &mut [u32]) {
        // No search branches, so the CPU runs several side by side. Two levels of marks, each
        // compared at once, find a stretch of groups, and halving finds the group.
        const FAN: usize = 16;
        let before =
            |group: usize| self.before.get(group).map_or(u32::MAX, |counts| counts.0[class % CLASSES]);
        let stretch = self.before.len().div_ceil(FAN * FAN).next_power_of_two();
        if ranks.len() < FAN * FAN / 8 {
            let levels = self.before.len().next_power_of_two();
            return self.finish_search(simd, class, ranks, levels, |_| 0);
        }
        let (mut coarse, mut fine) = ([0; FAN], [[0; FAN]; FAN]);
        for (mark, count) in fine.as_flattened_mut().iter_mut().enumerate() {
            *count = before(mark * stretch);
        }
        coarse.iter_mut().zip(&fine).for_each(|(coarse, fine)| *coarse = fine[0]);
        self.finish_search(
            simd,
            class,
            ranks,
            stretch,
            #[inline(always)]
            |rank| {
                let row = (simd.count_at_most(&coarse, rank) - 1) % FAN;
                (row * FAN + simd.count_at_most(&fine[row], rank) - 1) * stretch
            },
        );
    }

    /// Each rank is in the `stretch` groups, a power of two, from its `start`.
    #[inline(always)]
    fn finish_search(
        &self,
        simd: Simd,
        class: usize,
        ranks: &mut [u32],
        stretch: usize,
        start: impl Fn(u32) -> usize,
    ) {
        const ABREAST: usize = 32;
        let last = self.before.len() - 1;
        let before = |group: usize| self.before[group].0[class % CLASSES];
        for ranks in ranks.chunks_mut(ABREAST) {
            let mut groups = [0; ABREAST];
            for (group, rank) in groups.iter_mut().zip(&*ranks) {
                *group = start(*rank);
            }
            let mut half = stretch / 2;
            while half > 0 {
                for (group, &rank) in groups.iter_mut().zip(&*ranks) {
                    let later = last.min(*group + half);
                    *group = std::hint::select_unpredictable(before(later) <= rank, later, *group);
                }
                half /= 2;
            }
            for (rank, group) in ranks.iter_mut().zip(groups) {
                let bit = simd.select(members(&self.planes[group], class), *rank - before(group));
                *rank = (group * GROUP) as u32 + bit;
            }
        }
    }
}

/// Places past the end of a short `group` are of class 0.
#[inline(always)]
fn planes_of<const N: usize>(simd: Simd, element: Element, group: &[[u8; N]], top: u16) -> [u64; PLANES] {
    let mut classes = [0; GROUP];
    for (class, old) in classes.iter_mut().zip(group) {
        *class = class_of(element.exponent(*old), top);
    }
    [simd.plane(&classes, 0), simd.plane(&classes, 1), simd.plane(&classes, 2), simd.plane(&classes, 3)]
}
