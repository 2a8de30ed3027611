//! A key file: a sorted file with an entry for every row of some fragments, deleted rows too.

use memwal_memory::{Charge, Pool};
use memwal_storage::Storage;
use object_store::ObjectMeta;
use serde::{Deserialize, Serialize};

use crate::sorted_file::{FileError, SortedFile};

#[derive(Debug, Deserialize, Serialize)]
pub(super) struct Header {
    /// The version of the base table that it was written for.
    pub(super) version: u64,
    /// Higher than that of any file that it replaces.
    pub(super) rank: u64,
    /// The identity of each fragment, and its number of rows.
    pub(super) fragments: Vec<(u128, u32)>,
}

#[derive(Debug)]
pub(super) struct KeyFile {
    /// Each value is a row number, which counts through the fragments in the header's order.
    pub(super) rows: SortedFile<u32>,
    pub(super) header: Header,
    /// The number of each fragment's first row.
    first_rows: Vec<u32>,
    _memory: Charge,
}

/// A row by the index of its fragment in the header, and its offset there.
#[derive(Clone, Copy, Debug)]
pub(super) struct FileRow {
    pub(super) slot: usize,
    pub(super) offset: u32,
}

impl KeyFile {
    pub(super) async fn open(
        storage: &Storage,
        meta: ObjectMeta,
        memory: &Pool,
    ) -> Result<Self, FileError> {
        let (rows, header): (_, Header) = SortedFile::open(storage, meta).await?;
        let (mut first_rows, mut next_row) = (Vec::new(), 0);
        for (_, count) in &header.fragments {
            first_rows.push(next_row);
            next_row += count;
        }
        Ok(Self {
            _memory: memory.charge(rows.memory_bytes()),
            rows,
            header,
            first_rows,
        })
    }

    pub(super) fn locate(&self, row: u32) -> FileRow {
        let slot = self.first_rows.partition_point(|first| *first <= row) - 1;
        let offset = row - self.first_rows[slot];
        FileRow { slot, offset }
    }
}
