//! The batches a shard has logged but not yet flushed.

use arrow::array::RecordBatch;
use roaring::RoaringBitmap;

use crate::{KeyMap, Keys, RowRef};

/// Batches in arrival order. Rows are never moved: a newer row of a key masks the older one.
#[derive(Debug, Default)]
pub struct MemTable {
    contents: Snapshot,
    newest: KeyMap,
    /// The offset of each keyed batch's first row, by run.
    run_starts: Vec<u32>,
    rows: u32,
}

/// What a MemTable held at one moment. It shares the batches' buffers.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Snapshot {
    pub batches: Vec<RecordBatch>,
    /// Rows that a later row replaces, as offsets from the start of the first batch.
    pub superseded: RoaringBitmap,
}

impl MemTable {
    /// Appends a batch. `keys` holds its rows' keys, or is `None` in an append-only table.
    pub fn insert(&mut self, batch: RecordBatch, keys: Option<Keys>) {
        if let Some(keys) = keys {
            let rows = keys.rows();
            let run = self.newest.add_run(keys);
            self.run_starts.push(self.rows);
            for row in 0..rows {
                if let Some(older) = self.newest.replace(RowRef { run, row }) {
                    let offset = self.run_starts[older.run.index()] + older.row;
                    self.contents.superseded.insert(offset);
                }
            }
        }
        self.rows += batch.num_rows() as u32;
        self.contents.batches.push(batch);
    }

    /// Counts superseded rows and tombstones too.
    pub fn rows(&self) -> usize {
        self.rows as usize
    }

    pub fn snapshot(&self) -> Snapshot {
        self.contents.clone()
    }
}
