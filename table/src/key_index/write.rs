//! Writes key files: from the key columns of some fragments, or by merging other key files.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;

use futures::TryStreamExt;
use memwal_storage::Storage;
use object_store::buffered::BufWriter;
use object_store::path::Path;
use tokio::io::AsyncWriteExt;

use super::entry::{Digest, Entry, Width};
use super::file::{FileError, Header, KeyFile};
use super::source::KeySource;
use crate::fragment::keys::{StoredKeys, stream_keys};
use crate::{Base, Error, Result};

/// The smallest part that S3 takes.
const PART_BYTES: usize = 5 << 20;
const PIECE_BYTES: usize = 1 << 20;
const BLOCKS_PER_READ: usize = 512;

/// Where a new key file goes, and what its header says of it.
pub(super) struct Target<'a> {
    pub(super) storage: &'a Storage,
    pub(super) path: Path,
    pub(super) version: u64,
    pub(super) rank: u64,
}

/// Takes entries in ascending order.
struct Writer<'a> {
    target: Target<'a>,
    out: BufWriter,
    width: Width,
    block: Vec<Entry>,
    encoded: Vec<u8>,
    fences: Vec<u8>,
    entries: usize,
}

/// A key file to merge, and for each of its fragments whether to keep it.
pub(super) struct MergeInput<'a> {
    pub(super) file: &'a KeyFile,
    pub(super) kept: Vec<bool>,
}

pub(super) enum MergeError {
    /// The input at this index could not be read.
    Input(usize, FileError),
    Output(Error),
}

/// The entries of one input that the output keeps, with the output's row numbers.
struct Cursor<'a> {
    file: &'a KeyFile,
    /// For each fragment, the number of its first row in the output.
    first_rows: Vec<Option<u32>>,
    next_block: usize,
    entries: std::vec::IntoIter<Entry>,
}

/// Sorts at most `capacity` entries at a time. Fragments with more rows than that are read several times.
pub(super) async fn from_fragments(
    target: Target<'_>,
    base: &Base,
    sources: &[KeySource],
    capacity: usize,
) -> Result<()> {
    let mut pass = Pass::read(base, sources, None, capacity).await?;
    let mut writer = Writer::new(target, Width::of(base.layout().key()));
    loop {
        for entry in &pass.entries {
            if writer.push(*entry) {
                writer.send().await?;
            }
        }
        let Some(last) = pass.ceiling else {
            return writer.finish(pass.fragments).await;
        };
        drop(pass);
        pass = Pass::read(base, sources, Some(last), capacity).await?;
    }
}

/// The lowest entries of some fragments above a floor, sorted.
struct Pass {
    entries: Vec<Entry>,
    /// The last of `entries`, if higher ones were left out.
    ceiling: Option<Entry>,
    fragments: Vec<(u128, u32)>,
}

impl Pass {
    async fn read(
        base: &Base,
        sources: &[KeySource],
        floor: Option<Entry>,
        capacity: usize,
    ) -> Result<Self> {
        let rows: usize = sources.iter().map(|source| source.rows).sum();
        let mut pass = Self {
            entries: Vec::with_capacity(rows.min(capacity)),
            ceiling: None,
            fragments: Vec::new(),
        };
        let mut next_row = 0;
        for source in sources {
            let (fragment, first_row) = (source.open(base)?, next_row);
            let mut batches = stream_keys(&fragment, base.layout()).await?;
            while let Some(stored) = batches.try_next().await? {
                pass.add(&stored, next_row, floor, capacity);
                next_row += stored.keys.rows();
            }
            pass.fragments.push((source.identity, next_row - first_row));
        }
        pass.entries.sort_unstable();
        Ok(pass)
    }

    fn add(&mut self, stored: &StoredKeys, first_row: u32, floor: Option<Entry>, capacity: usize) {
        for index in stored.rows() {
            let key = stored.keys.get(index);
            let (digest, row) = (Digest::of(key), first_row + index);
            let entry = Entry { digest, row };
            if self.entries.len() == capacity {
                let (_, middle, _) = self.entries.select_nth_unstable(capacity / 2);
                self.ceiling = Some(*middle);
                self.entries.truncate(capacity / 2 + 1);
            }
            if Some(entry) > floor && self.ceiling.is_none_or(|ceiling| entry < ceiling) {
                self.entries.push(entry);
            }
        }
    }
}

/// The inputs must have one width.
pub(super) async fn merge(
    target: Target<'_>,
    inputs: &[MergeInput<'_>],
) -> std::result::Result<(), MergeError> {
    let (storage, mut cursors) = (target.storage, Vec::new());
    let (mut fragments, mut next_row) = (Vec::new(), 0);
    for MergeInput { file, kept } in inputs {
        let mut first_rows = Vec::new();
        for (fragment @ (_, rows), is_kept) in file.header.fragments.iter().zip(kept) {
            first_rows.push(is_kept.then_some(next_row));
            if *is_kept {
                fragments.push(*fragment);
                next_row += rows;
            }
        }
        cursors.push(Cursor {
            file,
            first_rows,
            next_block: 0,
            entries: Default::default(),
        });
    }
    let mut heads = BinaryHeap::new();
    for (index, cursor) in cursors.iter_mut().enumerate() {
        let first = cursor.refill(storage).await;
        if let Some(entry) = first.map_err(|error| MergeError::Input(index, error))? {
            heads.push(Reverse((entry, index)));
        }
    }
    let mut writer = Writer::new(target, inputs[0].file.header.width);
    while let Some(mut head) = heads.peek_mut() {
        let Reverse((entry, index)) = *head;
        if writer.push(entry) {
            writer.send().await.map_err(MergeError::Output)?;
        }
        let mut next = cursors[index].entries.next();
        if next.is_none() {
            let refilled = cursors[index].refill(storage).await;
            next = refilled.map_err(|error| MergeError::Input(index, error))?;
        }
        match next {
            Some(entry) => *head = Reverse((entry, index)),
            None => drop(PeekMut::pop(head)),
        }
    }
    writer.finish(fragments).await.map_err(MergeError::Output)
}

impl Cursor<'_> {
    /// Reads on to the next entry that is kept, and returns it.
    async fn refill(&mut self, storage: &Storage) -> std::result::Result<Option<Entry>, FileError> {
        while self.entries.len() == 0 && self.next_block < self.file.blocks() {
            let end = self.file.blocks().min(self.next_block + BLOCKS_PER_READ);
            let mut entries = self.file.read(storage, self.next_block..end).await?;
            entries.retain_mut(|entry| {
                let row = self.file.locate(entry.row);
                let first = self.first_rows[row.slot];
                first.map(|first| entry.row = first + row.offset).is_some()
            });
            (self.entries, self.next_block) = (entries.into_iter(), end);
        }
        Ok(self.entries.next())
    }
}

impl<'a> Writer<'a> {
    fn new(target: Target<'a>, width: Width) -> Self {
        let out = BufWriter::with_capacity(target.storage.store(), target.path.clone(), PART_BYTES);
        Self {
            target,
            out: out.with_max_concurrency(2),
            width,
            block: Vec::new(),
            encoded: Vec::new(),
            fences: Vec::new(),
            entries: 0,
        }
    }

    /// Returns whether it is time to call [`Self::send`].
    #[inline]
    fn push(&mut self, entry: Entry) -> bool {
        self.block.push(entry);
        if self.block.len() == self.width.block_entries() {
            self.end_block();
        }
        self.encoded.len() >= PIECE_BYTES
    }

    fn end_block(&mut self) {
        if let Some(first) = self.block.first() {
            let number = self.fences.len() / 8;
            self.fences.extend(first.digest.high.to_le_bytes());
            self.width
                .encode_block(number, &self.block, &mut self.encoded);
            self.entries += self.block.len();
            self.block.clear();
        }
    }

    async fn send(&mut self) -> Result<()> {
        let piece = std::mem::replace(&mut self.encoded, Vec::with_capacity(PIECE_BYTES));
        Ok(self.out.put(piece.into()).await?)
    }

    async fn finish(mut self, fragments: Vec<(u128, u32)>) -> Result<()> {
        self.end_block();
        let header = Header {
            width: self.width,
            version: self.target.version,
            rank: self.target.rank,
            entries: self.entries,
            fragments,
        };
        let mut footer = std::mem::take(&mut self.fences);
        let fence_bytes = footer.len();
        serde_json::to_writer(&mut footer, &header).map_err(std::io::Error::from)?;
        let (header_bytes, checksum) = (footer.len() - fence_bytes, crc32fast::hash(&footer));
        footer.extend((fence_bytes as u64 / 8).to_le_bytes());
        footer.extend((header_bytes as u32).to_le_bytes());
        footer.extend(checksum.to_le_bytes());
        self.out.put(self.encoded.into()).await?;
        self.out.put(footer.into()).await?;
        Ok(self.out.shutdown().await?)
    }
}
