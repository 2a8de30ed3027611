//! Looks for bytes eight at a time. Fields are too short for a call to `memchr` to pay.

const ONES: u64 = u64::MAX / 0xff;

/// A search gives a mask, whose lowest bit is in the first byte found. Masks can be joined with `|`.
#[derive(Clone, Copy)]
pub(crate) struct Word(u64);

impl Word {
    /// The position of the first byte that `search` finds. It must not find 0xff, which pads the last word.
    #[inline(always)]
    pub(crate) fn find(bytes: &[u8], search: impl Fn(Self) -> u64) -> Option<usize> {
        let in_word = |index: usize, word: [u8; 8]| {
            let mask = search(Self(u64::from_le_bytes(word)));
            (mask != 0).then(|| index * 8 + mask.trailing_zeros() as usize / 8)
        };
        let (words, rest) = bytes.as_chunks::<8>();
        let last = || std::array::from_fn(|at| *rest.get(at).unwrap_or(&0xff));
        let mut whole = words.iter().enumerate();
        let found = whole.find_map(|(index, word)| in_word(index, *word));
        found.or_else(|| in_word(words.len(), last()))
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
