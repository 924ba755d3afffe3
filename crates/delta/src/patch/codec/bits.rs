//! Streams of bits, lowest first, and the two codes for numbers in them.

/// The most bits that one call moves.
const STEP: u32 = 56;

#[inline(always)]
pub(super) fn bit_length(number: u64) -> u32 {
    u64::BITS - number.leading_zeros()
}

/// The lowest `count` bits of `bits`, for a `count` below 64.
#[inline(always)]
pub(super) fn low(bits: u64, count: u32) -> u64 {
    bits & ((1 << count) - 1)
}

/// Writes into a buffer that has room for all of it, and eight bytes more.
pub(super) struct Writer<'a> {
    out: &'a mut [u8],
    whole_bytes: usize,
    pending: u64,
    pending_bits: u32,
}

impl<'a> Writer<'a> {
    pub(super) fn new(out: &'a mut [u8]) -> Self {
        Self { out, whole_bytes: 0, pending: 0, pending_bits: 0 }
    }

    /// The bytes written, the last one padded with zeros.
    #[inline(always)]
    pub(super) fn finish(mut self) -> usize {
        self.put(0, 7);
        self.whole_bytes
    }

    #[inline(always)]
    pub(super) fn put(&mut self, bits: u64, count: u32) {
        self.pending |= bits << self.pending_bits;
        self.pending_bits += count;
        self.out[self.whole_bytes..self.whole_bytes + 8].copy_from_slice(&self.pending.to_le_bytes());
        self.whole_bytes += self.pending_bits as usize / 8;
        self.pending >>= self.pending_bits & !7;
        self.pending_bits &= 7;
    }

    /// As [`put`](Self::put), for up to 64 bits.
    #[inline(always)]
    pub(super) fn put_wide(&mut self, bits: u64, count: u32) {
        if count <= STEP {
            return self.put(bits, count);
        }
        self.put(low(bits, 32), 32);
        self.put(bits >> 32, count - 32);
    }

    /// `zeros` zeros, a one, and then `count` `bits`.
    #[inline(always)]
    fn put_marked(&mut self, mut zeros: u32, bits: u64, count: u32) {
        if zeros + count < STEP {
            return self.put((bits << 1 | 1) << zeros, zeros + 1 + count);
        }
        while zeros >= 32 {
            self.put(0, 32);
            zeros -= 32;
        }
        self.put(1 << zeros, zeros + 1);
        self.put_wide(bits, count);
    }

    /// Rice's code: the best for gaps between independent events.
    #[inline(always)]
    pub(super) fn rice(&mut self, number: u32, order: u32) {
        self.put_marked(number >> order, low(number.into(), order), order);
    }

    /// A code whose length grows only with the logarithm, for numbers with outliers.
    #[inline(always)]
    pub(super) fn elias(&mut self, number: u64, order: u32) {
        let excess = bit_length(number >> order);
        let count = order + excess.saturating_sub(1);
        self.put_marked(excess, low(number, count), count);
    }
}

/// Reads any bytes without failing: past their end there are zeros, and [`finish`](Self::finish) says so.
pub(super) struct Reader<'a> {
    bytes: &'a [u8],
    position: usize,
}

impl<'a> Reader<'a> {
    pub(super) fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, position: 0 }
    }

    /// `None` unless just the bytes were read.
    pub(super) fn finish(self) -> Option<()> {
        (self.position.div_ceil(8) == self.bytes.len()).then_some(())
    }

    #[inline(always)]
    fn peek(&self) -> u64 {
        let start = self.position / 8;
        let word = match self.bytes.get(start..start + 8).and_then(<[u8]>::first_chunk) {
            Some(word) => u64::from_le_bytes(*word),
            None => last_word(self.bytes.get(start..).unwrap_or_default()),
        };
        word >> (self.position % 8)
    }

    #[inline(always)]
    pub(super) fn take(&mut self, count: u32) -> u64 {
        let bits = low(self.peek(), count);
        self.position += count as usize;
        bits
    }

    /// As [`take`](Self::take), for up to 64 bits.
    #[inline(always)]
    pub(super) fn take_wide(&mut self, count: u32) -> u64 {
        if count <= STEP { self.take(count) } else { self.take(32) | self.take(count - 32) << 32 }
    }

    /// Passes some zeros and a one, and counts the zeros.
    #[inline(always)]
    fn zeros(&mut self) -> u64 {
        let start = self.position;
        while low(self.peek(), STEP) == 0 && self.position < 8 * self.bytes.len() {
            self.position += STEP as usize;
        }
        self.position += self.peek().trailing_zeros() as usize + 1;
        (self.position - start - 1) as u64
    }

    /// `order` is below 24.
    #[inline(always)]
    pub(super) fn rice(&mut self, order: u32) -> u64 {
        let bits = self.peek();
        let zeros = bits.trailing_zeros();
        if zeros < 32 {
            self.position += (zeros + 1 + order) as usize;
            return u64::from(zeros) << order | low(bits >> (zeros + 1), order);
        }
        self.zeros() << order | self.take(order)
    }

    /// `order` is below 64.
    #[inline(always)]
    pub(super) fn elias(&mut self, order: u32) -> u64 {
        let bits = self.peek();
        let excess = bits.trailing_zeros();
        let count = order + excess.saturating_sub(1);
        if excess + count < STEP {
            self.position += (excess + 1 + count) as usize;
            return u64::from(excess > 0) << count | low(bits >> (excess + 1), count);
        }
        let excess = self.zeros().min((64 - order).into()) as u32;
        let count = order + excess.saturating_sub(1);
        u64::from(excess > 0) << count | self.take_wide(count)
    }
}

#[cold]
fn last_word(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte))
}
