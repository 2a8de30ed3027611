//! Opens a sorted file, and looks batches of keys up in it.

use std::marker::PhantomData;
use std::ops::Range;

use futures::{StreamExt, TryStreamExt, stream};
use memwal_storage::{ImmutableFile, Storage};
use object_store::{ObjectMeta, ObjectStoreExt};
use serde::de::DeserializeOwned;

use super::block::{BLOCK_BYTES, Block};
use super::{Entry, Header, TRAILER_BYTES, Value, Width, array};

const BLOCKS_PER_READ: usize = 512;
/// Reading this many needless blocks costs less than another read.
const GAP_BLOCKS: usize = 4;

type Result<T> = std::result::Result<T, FileError>;

#[derive(Debug)]
pub(crate) enum FileError {
    Damaged,
    /// The file may have been deleted.
    Failed(object_store::Error),
}

#[derive(Debug)]
pub(crate) struct SortedFile<V> {
    file: ImmutableFile,
    pub(crate) entries: usize,
    pub(crate) width: Width,
    fences: Vec<u64>,
    values: PhantomData<V>,
}

/// How to divide the blocks that a lookup needs among calls to storage.
struct ReadPolicy {
    call_blocks: usize,
    calls_at_once: usize,
}

const ON_DISK: ReadPolicy = ReadPolicy {
    call_blocks: 512,
    calls_at_once: 2,
};
const IN_BUCKET: ReadPolicy = ReadPolicy {
    call_blocks: 2048,
    calls_at_once: 4,
};

impl From<object_store::Error> for FileError {
    fn from(error: object_store::Error) -> Self {
        Self::Failed(error)
    }
}

impl<V: Value> SortedFile<V> {
    /// Also returns the details that its writer has put in the header.
    pub(crate) async fn open<Details: DeserializeOwned>(
        storage: &Storage,
        meta: ObjectMeta,
    ) -> Result<(Self, Details)> {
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
        let header = serde_json::from_slice(header).map_err(|_| FileError::Damaged)?;
        let Header {
            width,
            entries,
            details,
        } = header;
        check(entries.div_ceil(width.block_entries::<V>()) == blocks as usize)?;
        let fence = |bytes: &[u8]| u64::from_le_bytes(array(bytes, 0));
        let file = Self {
            file: ImmutableFile::new(storage, meta),
            entries,
            width,
            fences: fences.chunks_exact(8).map(fence).collect(),
            values: PhantomData,
        };
        Ok((file, details))
    }

    pub(crate) fn meta(&self) -> &ObjectMeta {
        &self.file.meta
    }

    pub(crate) fn memory_bytes(&self) -> usize {
        size_of_val(self.fences.as_slice())
    }

    /// Whether a listing's `meta` is this file as it was opened.
    pub(crate) fn is(&self, meta: &ObjectMeta) -> bool {
        self.meta().location == meta.location && self.meta().size == meta.size
    }

    /// Joins the file with `wanted`, which is sorted: for each pair of entries with one digest, their values.
    pub(crate) async fn find(&self, wanted: &[Entry<u32>]) -> Result<Vec<(u32, V)>> {
        match self.find_once(wanted).await {
            Err(FileError::Damaged) if self.file.storage().is_bucket() => {
                self.file.forget_copy();
                self.find_once(wanted).await
            }
            found => found,
        }
    }

    async fn find_once(&self, wanted: &[Entry<u32>]) -> Result<Vec<(u32, V)>> {
        let policy = match self.file.storage().is_bucket() {
            true => IN_BUCKET,
            false => ON_DISK,
        };
        let calls = plan_calls(needed_blocks(&self.fences, wanted), &policy);
        let searches: Vec<_> = calls
            .iter()
            .map(|ranges| self.search(ranges, wanted))
            .collect();
        let searches = stream::iter(searches).buffer_unordered(policy.calls_at_once);
        searches.try_concat().await
    }

    async fn search(
        &self,
        ranges: &[Range<usize>],
        mut wanted: &[Entry<u32>],
    ) -> Result<Vec<(u32, V)>> {
        let in_bytes: Vec<_> = ranges.iter().map(byte_range).collect();
        let buffers = self.file.read(&in_bytes).await?;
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
                for Entry { digest, value } in inside {
                    found.extend(block.values_of(*digest).map(|stored| (*value, stored)));
                }
            }
        }
        Ok(found)
    }

    /// The entries of some blocks from `next_block` on, which it advances. `None` at the end of the file.
    pub(crate) async fn read_on(&self, next_block: &mut usize) -> Result<Option<Vec<Entry<V>>>> {
        let blocks = *next_block..self.fences.len().min(*next_block + BLOCKS_PER_READ);
        if blocks.is_empty() {
            return Ok(None);
        }
        *next_block = blocks.end;
        let store = self.file.storage().store();
        let buffer = store
            .get_range(&self.meta().location, byte_range(&blocks))
            .await?;
        check(buffer.len() == blocks.len() * BLOCK_BYTES)?;
        let mut entries = Vec::with_capacity(blocks.len() * self.width.block_entries::<V>());
        for (number, bytes) in blocks.zip(buffer.chunks(BLOCK_BYTES)) {
            entries.extend(self.decode(number, bytes)?.entries());
        }
        Ok(Some(entries))
    }

    fn decode<'a>(&self, number: usize, bytes: &'a [u8]) -> Result<Block<'a, V>> {
        let full = self.width.block_entries::<V>();
        let count = full.min(self.entries - number * full);
        Block::decode(self.width, number, bytes, count).ok_or(FileError::Damaged)
    }
}

fn check(is_intact: bool) -> Result<()> {
    is_intact.then_some(()).ok_or(FileError::Damaged)
}

fn byte_range(blocks: &Range<usize>) -> Range<u64> {
    (blocks.start * BLOCK_BYTES) as u64..(blocks.end * BLOCK_BYTES) as u64
}

/// The blocks that may hold any of the sorted entries, ascending, each once.
fn needed_blocks(fences: &[u64], wanted: &[Entry<u32>]) -> impl Iterator<Item = usize> {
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
            Some(range) if block - range.end <= GAP_BLOCKS => {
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
