//! Looks for bytes eight at a time. Fields are too short for a call to `memchr` to pay.

const ONES: u64 = u64::MAX / 0xff;

/// A search gives a mask, whose lowest bit is in the first byte found. Masks can be joined with `|`.
#[derive(Clone, Copy)]
pub(crate) struct Word(u64);

impl Word {
    #[inline(always)]
    pub(crate) fn new(bytes: &[u8; 8]) -> Self {
        Self(u64::from_le_bytes(*bytes))
    }

    /// `bound` is at most 128.
    #[inline(always)]
    pub(crate) fn below(self, bound: u8) -> u64 {
        self.0.wrapping_sub(ONES * u64::from(bound)) & !self.0 & (ONES * 0x80)
    }

    #[inline(always)]
    pub(crate) fn equal(self, byte: u8) -> u64 {
        Self(self.0 ^ (ONES * u64::from(byte))).below(1)
    }

    #[inline(always)]
    pub(crate) fn first(mask: u64) -> Option<usize> {
        (mask != 0).then(|| mask.trailing_zeros() as usize / 8)
    }
}
