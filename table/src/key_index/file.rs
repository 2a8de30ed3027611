//! Reads a key file: the sorted entries of every row of some fragments, deleted rows too. It never changes.
//!
//! | part | holds |
//! |---|---|
//! | blocks | the entries |
//! | fence pointers | for each block, the high half of its first digest |
//! | header | JSON |
//! | trailer | the number of blocks (8 bytes), the header's length (4), and a CRC-32 of the two parts above |

use std::ops::Range;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use memwal_storage::Storage;
use object_store::{ObjectMeta, ObjectStoreExt};
use serde::{Deserialize, Serialize};

use super::entry::{BLOCK_BYTES, Block, Entry, Width, array};
use super::memory::{Charge, KeyIndexMemory};

pub(super) const TRAILER_BYTES: usize = 16;

pub(super) type Result<T> = std::result::Result<T, FileError>;

#[derive(Debug)]
pub(super) enum FileError {
    Damaged,
    /// The file may have been deleted.
    Failed(object_store::Error),
}

#[derive(Debug, Deserialize, Serialize)]
pub(super) struct Header {
    pub(super) width: Width,
    /// The version of the base table that it was written for.
    pub(super) version: u64,
    /// Higher than that of any file that it replaces.
    pub(super) rank: u64,
    /// A row with a null in its key has no entry.
    pub(super) entries: usize,
    /// The identity of each fragment and its number of rows, in the order in which entries count them.
    pub(super) fragments: Vec<(u128, u32)>,
}

#[derive(Debug)]
pub(super) struct KeyFile {
    pub(super) meta: ObjectMeta,
    pub(super) header: Header,
    /// For each fragment, the number that entries give its first row.
    first_rows: Vec<u32>,
    fences: Vec<u64>,
    _memory: Charge,
}

/// A row by the index of its fragment in the header, and its offset there.
#[derive(Clone, Copy, Debug)]
pub(super) struct FileRow {
    pub(super) slot: usize,
    pub(super) offset: u32,
}

/// How to divide the blocks that a lookup needs among calls to storage.
struct ReadPolicy {
    /// Reading this many needless blocks costs less than another read.
    gap_blocks: usize,
    call_blocks: usize,
    calls_at_once: usize,
}

const ON_DISK: ReadPolicy = ReadPolicy {
    gap_blocks: 4,
    call_blocks: 512,
    calls_at_once: 2,
};
/// The gap is the one below which `object_store` would join two ranges anyway.
const IN_BUCKET: ReadPolicy = ReadPolicy {
    gap_blocks: 1024,
    call_blocks: 2048,
    calls_at_once: 4,
};

impl From<object_store::Error> for FileError {
    fn from(error: object_store::Error) -> Self {
        Self::Failed(error)
    }
}

impl KeyFile {
    pub(super) async fn open(
        storage: &Storage,
        meta: ObjectMeta,
        memory: &Arc<KeyIndexMemory>,
    ) -> Result<Self> {
        let (store, path) = (storage.store(), &meta.location);
        let end = meta.size.checked_sub(TRAILER_BYTES as u64);
        let end = end.ok_or(FileError::Damaged)?;
        let trailer = store.get_range(path, end..meta.size).await?;
        check(trailer.len() == TRAILER_BYTES)?;
        let blocks = u64::from_le_bytes(array(&trailer, 0));
        let header_bytes = u32::from_le_bytes(array(&trailer, 8));
        let expected = u128::from(blocks) * (BLOCK_BYTES as u128 + 8) + u128::from(header_bytes);
        check(header_bytes > 0 && expected == u128::from(end))?;

        let footer = store
            .get_range(path, blocks * BLOCK_BYTES as u64..end)
            .await?;
        check(crc32fast::hash(&footer).to_le_bytes() == array(&trailer, 12))?;
        let (fences, header) = footer.split_at(blocks as usize * 8);
        let header: Header = serde_json::from_slice(header).map_err(|_| FileError::Damaged)?;
        let (mut first_rows, mut next_row) = (Vec::new(), 0);
        for (_, rows) in &header.fragments {
            first_rows.push(next_row);
            next_row += rows;
        }
        check(header.entries.div_ceil(header.width.block_entries()) == blocks as usize)?;
        let fence = |bytes: &[u8]| u64::from_le_bytes(array(bytes, 0));
        Ok(Self {
            _memory: memory.charge(footer.len()),
            fences: fences.chunks_exact(8).map(fence).collect(),
            meta,
            header,
            first_rows,
        })
    }

    pub(super) fn blocks(&self) -> usize {
        self.fences.len()
    }

    pub(super) fn locate(&self, row: u32) -> FileRow {
        let slot = self.first_rows.partition_point(|first| *first <= row) - 1;
        let offset = row - self.first_rows[slot];
        FileRow { slot, offset }
    }

    /// Each row whose digest is among `wanted`, with the `row` of that entry of `wanted`, which is sorted.
    pub(super) async fn find(
        &self,
        storage: &Storage,
        wanted: &[Entry],
    ) -> Result<Vec<(u32, FileRow)>> {
        let policy = match storage.is_bucket() {
            true => IN_BUCKET,
            false => ON_DISK,
        };
        let calls = plan_calls(needed_blocks(&self.fences, wanted), &policy);
        let searches: Vec<_> = calls
            .iter()
            .map(|ranges| self.search(storage, ranges, wanted))
            .collect();
        let searches = stream::iter(searches).buffer_unordered(policy.calls_at_once);
        searches.try_concat().await
    }

    async fn search(
        &self,
        storage: &Storage,
        ranges: &[Range<usize>],
        mut wanted: &[Entry],
    ) -> Result<Vec<(u32, FileRow)>> {
        let in_bytes: Vec<_> = ranges.iter().map(byte_range).collect();
        let store = storage.store();
        let buffers = store.get_ranges(&self.meta.location, &in_bytes).await?;
        let lowest = self.fences[ranges[0].start];
        wanted = &wanted[wanted.partition_point(|entry| entry.digest.high < lowest)..];
        let mut found = Vec::new();
        for (range, buffer) in ranges.iter().zip(&buffers) {
            check(buffer.len() == range.len() * BLOCK_BYTES)?;
            for (number, bytes) in range.clone().zip(buffer.chunks(BLOCK_BYTES)) {
                // Entries with one high half can lie on both sides of a fence, so both bounds are inclusive.
                let low = self.fences[number];
                let high = self.fences.get(number + 1).copied().unwrap_or(u64::MAX);
                let passed = wanted.iter().take_while(|entry| entry.digest.high < low);
                wanted = &wanted[passed.count()..];
                let inside = wanted.iter().take_while(|entry| entry.digest.high <= high);
                let inside = &wanted[..inside.count()];
                if inside.is_empty() {
                    continue;
                }
                let block = self.decode(number, bytes)?;
                for Entry { digest, row } in inside {
                    found.extend(block.rows_of(*digest).map(|hit| (*row, self.locate(hit))));
                }
            }
        }
        Ok(found)
    }

    /// The entries of these blocks, in order.
    pub(super) async fn read(&self, storage: &Storage, blocks: Range<usize>) -> Result<Vec<Entry>> {
        let store = storage.store();
        let buffer = store.get_range(&self.meta.location, byte_range(&blocks));
        let buffer = buffer.await?;
        check(buffer.len() == blocks.len() * BLOCK_BYTES)?;
        let mut entries = Vec::with_capacity(blocks.len() * self.header.width.block_entries());
        for (number, bytes) in blocks.zip(buffer.chunks(BLOCK_BYTES)) {
            entries.extend(self.decode(number, bytes)?.entries());
        }
        Ok(entries)
    }

    fn decode<'a>(&self, number: usize, bytes: &'a [u8]) -> Result<Block<'a>> {
        let (width, full) = (self.header.width, self.header.width.block_entries());
        let count = full.min(self.header.entries - number * full);
        let block = width.decode_block(number, bytes, count);
        block.ok_or(FileError::Damaged)
    }
}

fn check(is_intact: bool) -> Result<()> {
    is_intact.then_some(()).ok_or(FileError::Damaged)
}

fn byte_range(blocks: &Range<usize>) -> Range<u64> {
    (blocks.start * BLOCK_BYTES) as u64..(blocks.end * BLOCK_BYTES) as u64
}

/// The blocks that may hold any of the sorted entries, ascending, each once.
fn needed_blocks(fences: &[u64], wanted: &[Entry]) -> impl Iterator<Item = usize> {
    let (mut below, mut next) = (0, 0);
    wanted.iter().flat_map(move |entry| {
        let high = entry.digest.high;
        below += gallop(&fences[below..], |fence| fence < high);
        let end = below + gallop(&fences[below..], |fence| fence == high);
        let blocks = below.saturating_sub(1).max(next)..end;
        next = next.max(end);
        blocks
    })
}

/// Like `partition_point`, at a cost that grows with the answer rather than with the slice.
fn gallop(fences: &[u64], is_before: impl Fn(u64) -> bool) -> usize {
    let mut end = 1;
    while fences.get(end - 1).is_some_and(|fence| is_before(*fence)) {
        end *= 2;
    }
    fences[..end.min(fences.len())].partition_point(|fence| is_before(*fence))
}

/// Joins ascending blocks into ranges, and those into calls.
fn plan_calls(blocks: impl Iterator<Item = usize>, policy: &ReadPolicy) -> Vec<Vec<Range<usize>>> {
    let (mut calls, mut call, mut size) = (Vec::new(), Vec::<Range<usize>>::new(), 0);
    for block in blocks {
        if size >= policy.call_blocks {
            calls.push(std::mem::take(&mut call));
            size = 0;
        }
        match call.last_mut() {
            Some(range) if block - range.end <= policy.gap_blocks => {
                size += block + 1 - range.end;
                range.end = block + 1;
            }
            _ => {
                size += 1;
                call.push(block..block + 1);
            }
        }
    }
    if !call.is_empty() {
        calls.push(call);
    }
    calls
}
