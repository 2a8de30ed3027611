//! The entries of a key file, and their encoding in blocks. There is no I/O here.

use arrow::datatypes::Schema;
use memwal_memtable::{Key, Keys};
use serde::{Deserialize, Serialize};

/// A lookup reads about one block for each key, and memory holds eight bytes for each block.
pub(super) const BLOCK_BYTES: usize = 1024;
/// The rest of a block is its CRC-32. Entries of either width fill this exactly.
const PAYLOAD_BYTES: usize = BLOCK_BYTES - 4;

/// Stands for a key. An integer stands for itself, so keys that count up stay together. Any other key is
/// hashed with BLAKE3, for whose first 128 bits nobody can find a collision.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Digest {
    pub(super) high: u64,
    low: u64,
}

/// A key, and a row that has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Entry {
    pub(super) digest: Digest,
    /// Counts through the rows of all the file's fragments.
    pub(super) row: u32,
}

/// How much of a digest is stored.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Width {
    Integer,
    Hash,
}

/// The entries of a block whose checksum is right.
pub(super) struct Block<'a> {
    bytes: &'a [u8],
    width: Width,
}

impl Digest {
    pub(super) fn of(key: Key<'_>) -> Self {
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
    pub(super) fn of(key: &Schema) -> Self {
        match &key.fields()[..] {
            [only] if Keys::are_words(only.data_type()) => Self::Integer,
            _ => Self::Hash,
        }
    }

    fn entry_bytes(self) -> usize {
        match self {
            Self::Integer => 12,
            Self::Hash => 20,
        }
    }

    pub(super) fn block_entries(self) -> usize {
        PAYLOAD_BYTES / self.entry_bytes()
    }

    /// Appends the block numbered `number`. Only a file's last one has fewer entries than fit.
    pub(super) fn encode_block(self, number: usize, entries: &[Entry], out: &mut Vec<u8>) {
        let start = out.len();
        for Entry { digest, row } in entries {
            out.extend(digest.high.to_le_bytes());
            if self == Self::Hash {
                out.extend(digest.low.to_le_bytes());
            }
            out.extend(row.to_le_bytes());
        }
        out.resize(start + PAYLOAD_BYTES, 0);
        let checksum = checksum(number, &out[start..]);
        out.extend(checksum.to_le_bytes());
    }

    /// The first `count` entries of a block. `None` if it is damaged.
    pub(super) fn decode_block(
        self,
        number: usize,
        bytes: &[u8],
        count: usize,
    ) -> Option<Block<'_>> {
        let (payload, stored) = bytes.split_at_checked(PAYLOAD_BYTES)?;
        let is_intact = stored == checksum(number, payload).to_le_bytes();
        is_intact.then(|| Block {
            bytes: &payload[..count * self.entry_bytes()],
            width: self,
        })
    }
}

impl Block<'_> {
    fn len(&self) -> usize {
        self.bytes.len() / self.width.entry_bytes()
    }

    fn get(&self, index: usize) -> Entry {
        let (bytes, size) = (self.bytes, self.width.entry_bytes());
        let start = index * size;
        let low = match self.width {
            Width::Integer => 0,
            Width::Hash => u64::from_le_bytes(array(bytes, start + 8)),
        };
        let high = u64::from_le_bytes(array(bytes, start));
        Entry {
            digest: Digest { high, low },
            row: u32::from_le_bytes(array(bytes, start + size - 4)),
        }
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = Entry> {
        (0..self.len()).map(|index| self.get(index))
    }

    /// The rows of the entries with this digest.
    pub(super) fn rows_of(&self, digest: Digest) -> impl Iterator<Item = u32> {
        let (mut first, mut end) = (0, self.len());
        while first < end {
            let middle = first.midpoint(end);
            match self.get(middle).digest < digest {
                true => first = middle + 1,
                false => end = middle,
            }
        }
        let rest = (first..self.len()).map(|index| self.get(index));
        rest.map_while(move |entry| (entry.digest == digest).then_some(entry.row))
    }
}

/// It covers the block's number too, so that a block in the wrong place fails.
fn checksum(number: usize, payload: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new_with_initial(number as u32);
    hasher.update(payload);
    hasher.finalize()
}

pub(super) fn array<const N: usize>(bytes: &[u8], start: usize) -> [u8; N] {
    let mut array = [0; N];
    array.copy_from_slice(&bytes[start..start + N]);
    array
}
