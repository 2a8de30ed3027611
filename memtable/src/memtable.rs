//! The batches a shard has logged but not yet flushed.

use std::sync::atomic::{AtomicU64, Ordering};

use arrow::array::{AsArray, RecordBatch};
use roaring::RoaringBitmap;

use crate::{Key, KeyMap, Keys, RowRef};

/// The specification's column that marks a row as the deletion of its key.
const TOMBSTONE: &str = "_tombstone";

/// The key map grows to `expected_keys` once the rows reach that number divided by this.
const EXPECTATION_FACTOR: usize = 16;

/// Batches in arrival order. Rows are never moved: a newer row of a key masks the older one.
#[derive(Debug, Default)]
pub struct MemTable {
    id: MemTableId,
    contents: Snapshot,
    /// The offset of each batch's first row.
    starts: Vec<u32>,
    /// Each batch's keys, unless the table is append-only. Batch n is run n of `newest`.
    keys: Vec<Keys>,
    newest: KeyMap,
    tombstones: RoaringBitmap,
    rows: u32,
    last_entry: u64,
    /// The number of keys to make room for, once it seems that they will come.
    expected_keys: usize,
}

/// Unique among the MemTables of a process.
#[derive(Debug)]
struct MemTableId(u64);

impl Default for MemTableId {
    fn default() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

/// What a MemTable held at one moment. It shares the batches' buffers.
#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    pub batches: Vec<RecordBatch>,
    /// Rows that a later row replaces, as offsets from the start of the first batch.
    pub superseded: RoaringBitmap,
}

impl MemTable {
    /// An empty MemTable that expects as many keys as this one has, and so hashes each only once.
    pub(crate) fn successor(&self) -> Self {
        Self {
            expected_keys: self.rows() - self.contents.superseded.len() as usize,
            ..Self::default()
        }
    }

    /// Appends a batch. `keys` holds its rows' keys, or is `None` in an append-only table.
    pub fn insert(&mut self, batch: RecordBatch, keys: Option<Keys>) {
        self.starts.push(self.rows);
        if let Some(keys) = keys {
            if (self.rows() + batch.num_rows()) * EXPECTATION_FACTOR >= self.expected_keys {
                self.newest.reserve(
                    std::mem::take(&mut self.expected_keys).saturating_sub(self.rows as usize),
                );
            }
            let run = self.newest.add_run(keys.clone());
            let (starts, superseded) = (&self.starts, &mut self.contents.superseded);
            self.newest.replace_all(run, 0..keys.rows(), |older, _| {
                superseded.insert(offset(starts, older));
            });
            self.keys.push(keys);
        }
        if let Some(flags) = batch
            .column_by_name(TOMBSTONE)
            .and_then(|flags| flags.as_boolean_opt())
        {
            self.tombstones
                .extend(flags.values().set_indices_u32().map(|row| self.rows + row));
        }
        self.rows += batch.num_rows() as u32;
        self.contents.batches.push(batch);
    }

    /// Records the position of the log entry whose rows were inserted last.
    pub fn set_last_entry(&mut self, position: u64) {
        self.last_entry = position;
    }

    pub fn id(&self) -> u64 {
        self.id.0
    }

    pub fn last_entry(&self) -> u64 {
        self.last_entry
    }

    /// Counts superseded rows and tombstones too.
    pub fn rows(&self) -> usize {
        self.rows as usize
    }

    pub fn snapshot(&self) -> Snapshot {
        self.contents.clone()
    }

    /// The offset of the key's newest row, and whether that row is a delete.
    pub fn find(&self, key: Key<'_>) -> Option<(u32, bool)> {
        let offset = offset(&self.starts, self.newest.find(key).next()?);
        Some((offset, self.tombstones.contains(offset)))
    }

    /// Like [`Self::find`] for these rows of `keys`, and faster. `found` gets each row whose key is here.
    pub fn find_all(
        &self,
        keys: &Keys,
        rows: impl Iterator<Item = u32>,
        mut found: impl FnMut(u32, u32, bool),
    ) {
        self.newest.find_all(keys, rows, |row, at| {
            let offset = offset(&self.starts, at);
            found(row, offset, self.tombstones.contains(offset));
        });
    }

    /// The superseded rows and the tombstones.
    pub fn dead_rows(&self) -> RoaringBitmap {
        &self.contents.superseded | &self.tombstones
    }

    /// The batch that holds a row, and the offset of that batch's first row.
    pub fn batch_of(&self, offset: u32) -> (&RecordBatch, u32) {
        let index = self.starts.partition_point(|start| *start <= offset) - 1;
        (&self.contents.batches[index], self.starts[index])
    }

    /// The batches that there were when [`Self::rows`] was `rows`.
    pub fn batches_before(&self, rows: u32) -> &[RecordBatch] {
        &self.contents.batches[..self.starts.partition_point(|start| *start < rows)]
    }

    /// The keys of the batches that have come since [`Self::rows`] was `rows`.
    pub fn keys_after(&self, rows: u32) -> Vec<Keys> {
        self.keys
            .iter()
            .skip(self.batches_before(rows).len())
            .cloned()
            .collect()
    }
}

fn offset(starts: &[u32], at: RowRef) -> u32 {
    starts[at.run.index()] + at.row
}
