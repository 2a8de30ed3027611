//! Writes a sorted file, from entries or by merging other sorted files.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;

use memwal_storage::Storage;
use object_store::buffered::BufWriter;
use object_store::path::Path;
use serde::Serialize;
use tokio::io::AsyncWriteExt;
use tokio::runtime::Handle;

use super::block::Block;
use super::{Entry, FileError, Header, SortedFile, Value, Width};
use crate::{Error, Result};

/// The smallest part that S3 takes.
const PART_BYTES: usize = 5 << 20;
const PIECE_BYTES: usize = 1 << 20;

/// Takes entries in the order of their digests. The file appears, whole, when it is finished.
pub(crate) struct Writer<V> {
    out: Upload,
    width: Width,
    block: Vec<Entry<V>>,
    encoded: Vec<u8>,
    fences: Vec<u8>,
    entries: usize,
}

/// Aborts when it is dropped unfinished, since a bucket would keep its parts and bill for them.
struct Upload(Option<BufWriter>);

pub(crate) enum MergeError {
    /// The input at this index could not be read.
    Input(usize, FileError),
    Output(Error),
}

/// How far a merge has read one input.
struct Cursor<'a, V> {
    file: &'a SortedFile<V>,
    next_block: usize,
    entries: Vec<Entry<V>>,
    next_entry: usize,
}

impl From<Error> for MergeError {
    fn from(error: Error) -> Self {
        Self::Output(error)
    }
}

impl<V: Value> Writer<V> {
    pub(crate) fn new(storage: &Storage, path: Path, width: Width) -> Self {
        let out = BufWriter::with_capacity(storage.store(), path, PART_BYTES);
        Self {
            out: Upload(Some(out.with_max_concurrency(2))),
            width,
            block: Vec::new(),
            encoded: Vec::new(),
            fences: Vec::new(),
            entries: 0,
        }
    }

    pub(crate) async fn write(&mut self, entries: &[Entry<V>]) -> Result<()> {
        for entry in entries {
            if self.push(*entry) {
                self.send().await?;
            }
        }
        Ok(())
    }

    /// Writes what `keep` makes of each entry of `inputs`. It gets the index of the entry's input too, and
    /// sees the entries of one digest in the order of their inputs.
    pub(crate) async fn merge(
        &mut self,
        inputs: &[&SortedFile<V>],
        mut keep: impl FnMut(usize, Entry<V>) -> Option<V>,
    ) -> std::result::Result<(), MergeError> {
        let (mut cursors, mut heads) = (Vec::new(), BinaryHeap::new());
        for (index, file) in inputs.iter().enumerate() {
            let mut cursor = Cursor {
                file,
                next_block: 0,
                entries: Vec::new(),
                next_entry: 0,
            };
            cursor.refill(index).await?;
            heads.extend(cursor.head().map(|entry| Reverse((entry.digest, index))));
            cursors.push(cursor);
        }
        while let Some(mut head) = heads.peek_mut() {
            let Reverse((digest, index)) = *head;
            let cursor = &mut cursors[index];
            if let Some(value) = keep(index, cursor.entries[cursor.next_entry])
                && self.push(Entry { digest, value })
            {
                self.send().await?;
            }
            cursor.next_entry += 1;
            if cursor.head().is_none() {
                cursor.refill(index).await?;
            }
            match cursor.head() {
                Some(entry) => *head = Reverse((entry.digest, index)),
                None => drop(PeekMut::pop(head)),
            }
        }
        Ok(())
    }

    /// Returns once the file is durable.
    pub(crate) async fn finish(mut self, details: impl Serialize) -> Result<()> {
        self.end_block();
        let (width, entries) = (self.width, self.entries);
        let mut footer = std::mem::take(&mut self.fences);
        let fence_bytes = footer.len();
        let header = Header {
            width,
            entries,
            details,
        };
        serde_json::to_writer(&mut footer, &header).map_err(std::io::Error::from)?;
        let (header_bytes, checksum) = (footer.len() - fence_bytes, crc32fast::hash(&footer));
        footer.extend((fence_bytes as u64 / 8).to_le_bytes());
        footer.extend((header_bytes as u32).to_le_bytes());
        footer.extend(checksum.to_le_bytes());
        self.out.put(self.encoded).await?;
        self.out.put(footer).await?;
        self.out.finish().await
    }

    /// Returns whether it is time to call [`Self::send`].
    #[inline]
    fn push(&mut self, entry: Entry<V>) -> bool {
        self.block.push(entry);
        if self.block.len() == self.width.block_entries::<V>() {
            self.end_block();
        }
        self.encoded.len() >= PIECE_BYTES
    }

    fn end_block(&mut self) {
        if let Some(first) = self.block.first() {
            let number = self.fences.len() / 8;
            self.fences.extend(first.digest.high.to_le_bytes());
            Block::encode(self.width, number, &self.block, &mut self.encoded);
            self.entries += self.block.len();
            self.block.clear();
        }
    }

    async fn send(&mut self) -> Result<()> {
        let piece = std::mem::replace(&mut self.encoded, Vec::with_capacity(PIECE_BYTES));
        self.out.put(piece).await
    }
}

impl Upload {
    async fn put(&mut self, bytes: Vec<u8>) -> Result<()> {
        let out = self.0.as_mut().ok_or(Error::Closed)?;
        Ok(out.put(bytes.into()).await?)
    }

    async fn finish(mut self) -> Result<()> {
        let mut out = self.0.take().ok_or(Error::Closed)?;
        Ok(out.shutdown().await?)
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        if let (Some(mut out), Ok(runtime)) = (self.0.take(), Handle::try_current()) {
            runtime.spawn(async move { out.abort().await });
        }
    }
}

impl<V: Value> Cursor<'_, V> {
    fn head(&self) -> Option<&Entry<V>> {
        self.entries.get(self.next_entry)
    }

    async fn refill(&mut self, index: usize) -> std::result::Result<(), MergeError> {
        let read = self.file.read_on(&mut self.next_block).await;
        let entries = read.map_err(|error| MergeError::Input(index, error))?;
        (self.entries, self.next_entry) = (entries.unwrap_or_default(), 0);
        Ok(())
    }
}
