//! Looks for bytes eight at a time. Fields are too short for a call to `memchr` to pay.

const ONES: u64 = u64::MAX / 0xff;

/// A search gives a mask, whose lowest bit is in the first byte found. Masks can be joined with `|`.
#[derive(Clone, Copy)]
pub(crate) struct Word(u64);

impl Word {
    /// The position of the first byte that `search` finds. Bytes after the last whole word are not searched.
    #[inline(always)]
    pub(crate) fn find(bytes: &[u8], search: impl Fn(Self) -> u64) -> Option<usize> {
        let (chunks, _) = bytes.as_chunks::<8>();
        chunks.iter().enumerate().find_map(|(index, chunk)| {
            let mask = search(Self(u64::from_le_bytes(*chunk)));
            (mask != 0).then(|| index * 8 + mask.trailing_zeros() as usize / 8)
        })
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
}
