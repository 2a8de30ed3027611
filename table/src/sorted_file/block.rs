//! The entries of a sorted file, and their encoding in blocks. There is no I/O here.

use std::marker::PhantomData;

use arrow::datatypes::Schema;
use memwal_memtable::{Key, Keys};
use serde::{Deserialize, Serialize};

/// A lookup reads about one block for each key, and memory holds eight bytes for each block.
pub(super) const BLOCK_BYTES: usize = 1024;
/// The rest of a block is its CRC-32.
const PAYLOAD_BYTES: usize = BLOCK_BYTES - 4;

/// Stands for a key. An integer stands for itself, so keys that count up stay together. Any other key is
/// hashed with BLAKE3, for whose first 128 bits nobody can find a collision.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Digest {
    pub(super) high: u64,
    low: u64,
}

pub(crate) trait Value: Copy + Send + Sync {
    const BYTES: usize;

    fn encode(self, out: &mut Vec<u8>);

    /// Reads the first [`Self::BYTES`].
    fn decode(bytes: &[u8]) -> Self;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Entry<V> {
    pub(crate) digest: Digest,
    pub(crate) value: V,
}

/// How much of a digest is stored.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Width {
    Integer,
    Hash,
}

/// The entries of a block whose checksum is right.
pub(super) struct Block<'a, V> {
    bytes: &'a [u8],
    width: Width,
    values: PhantomData<V>,
}

impl Value for u32 {
    const BYTES: usize = 4;

    fn encode(self, out: &mut Vec<u8>) {
        out.extend(self.to_le_bytes());
    }

    fn decode(bytes: &[u8]) -> Self {
        Self::from_le_bytes(array(bytes, 0))
    }
}

impl Digest {
    pub(crate) fn of(key: Key<'_>) -> Self {
        match key {
            Key::Word(high) => Self { high, low: 0 },
            Key::Bytes(bytes) => {
                let hash = blake3::hash(bytes);
                Self {
                    high: u64::from_le_bytes(array(hash.as_bytes(), 0)),
                    low: u64::from_le_bytes(array(hash.as_bytes(), 8)),
                }
            }
        }
    }
}

impl Width {
    pub(crate) fn of(key: &Schema) -> Self {
        match &key.fields()[..] {
            [only] if Keys::are_words(only.data_type()) => Self::Integer,
            _ => Self::Hash,
        }
    }

    fn digest_bytes(self) -> usize {
        match self {
            Self::Integer => 8,
            Self::Hash => 16,
        }
    }

    pub(super) fn block_entries<V: Value>(self) -> usize {
        PAYLOAD_BYTES / (self.digest_bytes() + V::BYTES)
    }
}

impl<'a, V: Value> Block<'a, V> {
    /// Appends the block numbered `number`. Only a file's last one has fewer entries than fit.
    pub(super) fn encode(width: Width, number: usize, entries: &[Entry<V>], out: &mut Vec<u8>) {
        let start = out.len();
        for Entry { digest, value } in entries {
            out.extend(digest.high.to_le_bytes());
            if width == Width::Hash {
                out.extend(digest.low.to_le_bytes());
            }
            value.encode(out);
        }
        out.resize(start + PAYLOAD_BYTES, 0);
        let checksum = checksum(number, &out[start..]);
        out.extend(checksum.to_le_bytes());
    }

    /// The first `count` entries of a block. `None` if it is damaged.
    pub(super) fn decode(
        width: Width,
        number: usize,
        bytes: &'a [u8],
        count: usize,
    ) -> Option<Self> {
        let (payload, stored) = bytes.split_at_checked(PAYLOAD_BYTES)?;
        let is_intact = stored == checksum(number, payload).to_le_bytes();
        is_intact.then(|| Self {
            bytes: &payload[..count * (width.digest_bytes() + V::BYTES)],
            width,
            values: PhantomData,
        })
    }

    fn entry_bytes(&self) -> usize {
        self.width.digest_bytes() + V::BYTES
    }

    fn len(&self) -> usize {
        self.bytes.len() / self.entry_bytes()
    }

    fn get(&self, index: usize) -> Entry<V> {
        let bytes = &self.bytes[index * self.entry_bytes()..];
        let high = u64::from_le_bytes(array(bytes, 0));
        let low = match self.width {
            Width::Integer => 0,
            Width::Hash => u64::from_le_bytes(array(bytes, 8)),
        };
        Entry {
            digest: Digest { high, low },
            value: V::decode(&bytes[self.width.digest_bytes()..]),
        }
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = Entry<V>> {
        (0..self.len()).map(|index| self.get(index))
    }

    pub(super) fn values_of(&self, digest: Digest) -> impl Iterator<Item = V> {
        let (mut first, mut end) = (0, self.len());
        while first < end {
            let middle = first.midpoint(end);
            match self.get(middle).digest < digest {
                true => first = middle + 1,
                false => end = middle,
            }
        }
        let rest = (first..self.len()).map(|index| self.get(index));
        rest.map_while(move |entry| (entry.digest == digest).then_some(entry.value))
    }
}

/// It covers the block's number too, so that a block in the wrong place fails.
fn checksum(number: usize, payload: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new_with_initial(number as u32);
    hasher.update(payload);
    hasher.finalize()
}

pub(crate) fn array<const N: usize>(bytes: &[u8], start: usize) -> [u8; N] {
    let mut array = [0; N];
    array.copy_from_slice(&bytes[start..start + N]);
    array
}
