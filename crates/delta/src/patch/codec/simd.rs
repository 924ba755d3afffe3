//! The operations that a compiler does not find in plain code.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64 as x86;

/// The elements that one word of bits stands for.
pub(super) const GROUP: usize = 64;

/// The instructions that may be used. It is a constant in each compiled form of a kernel.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Simd {
    avx2: bool,
    avx512: bool,
}

impl Simd {
    #[cfg(test)]
    pub(super) const NONE: Self = Self { avx2: false, avx512: false };

    /// # Safety
    /// With `avx2` the CPU must have AVX2 and BMI2, and with `avx512` also AVX-512 F and BW.
    #[inline(always)]
    pub(super) unsafe fn new(avx2: bool, avx512: bool) -> Self {
        Self { avx2, avx512 }
    }

    /// Bit `bit` of each of `bytes`.
    #[inline(always)]
    pub(super) fn plane(self, bytes: &[u8; GROUP], bit: u32) -> u64 {
        #[cfg(target_arch = "x86_64")]
        if self.avx2 {
            // SAFETY: the CPU has the instructions, as `new` requires, and the loads stay within `bytes`.
            return unsafe {
                let start = bytes.as_ptr();
                if self.avx512 {
                    let all = x86::_mm512_loadu_si512(start.cast());
                    return x86::_mm512_test_epi8_mask(all, x86::_mm512_set1_epi8(1 << bit));
                }
                let shift = x86::_mm_cvtsi32_si128(7 - bit as i32);
                let first = x86::_mm256_sll_epi16(x86::_mm256_loadu_si256(start.cast()), shift);
                let second = x86::_mm256_sll_epi16(x86::_mm256_loadu_si256(start.add(32).cast()), shift);
                u64::from(x86::_mm256_movemask_epi8(first) as u32)
                    | u64::from(x86::_mm256_movemask_epi8(second) as u32) << 32
            };
        }
        // The product gathers the lowest bit of each byte in its top byte.
        bytes.as_chunks().0.iter().rev().fold(0, |plane, eight| {
            let bits = u64::from_le_bytes(*eight) >> bit & 0x0101_0101_0101_0101;
            plane << 8 | bits.wrapping_mul(0x0102_0408_1020_4080) >> 56
        })
    }

    /// How many of `numbers` are at most `limit`.
    #[inline(always)]
    pub(super) fn count_at_most(self, numbers: &[u32; 16], limit: u32) -> usize {
        #[cfg(target_arch = "x86_64")]
        if self.avx512 {
            // SAFETY: the CPU has the instructions, as `new` requires, and the load is of just `numbers`.
            let mask = unsafe {
                let all = x86::_mm512_loadu_si512(numbers.as_ptr().cast());
                x86::_mm512_cmple_epu32_mask(all, x86::_mm512_set1_epi32(limit as i32))
            };
            return mask.count_ones() as usize;
        }
        numbers.iter().map(|&number| u32::from(number <= limit)).sum::<u32>() as usize
    }

    /// The position of the set bit of `word` that has `rank` others below it. `rank` is below 64.
    #[inline(always)]
    pub(super) fn select(self, word: u64, rank: u32) -> u32 {
        #[cfg(target_arch = "x86_64")]
        if self.avx2 {
            // SAFETY: the CPU has BMI2, as `new` requires.
            return unsafe { x86::_pdep_u64(1 << rank, word) }.trailing_zeros();
        }
        (0..rank).fold(word, |rest, _| rest & rest.wrapping_sub(1)).trailing_zeros()
    }
}
