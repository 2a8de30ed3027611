//! Generations: flushed MemTables, each a Lance dataset of one fragment.

pub(crate) mod read;
mod sidecars;
pub(crate) mod verify;
pub(crate) mod write;

use std::fmt;

use lance_table::system_index::mem_wal::SsTable;

pub use read::{StoredGeneration, first_write_of, open_generation};
pub use verify::verify_generation;
pub use write::write_generation;

/// In a generation's table metadata: when its oldest row was acknowledged.
const FIRST_WRITE_KEY: &str = "memwal.first_write";

/// Numbers a shard's generations from 1. Higher is newer, and 0 stands for the base table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Generation(pub u64);

impl Generation {
    pub fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }
}

impl fmt::Display for Generation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A generation as the shard manifest lists it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GenerationRef {
    pub number: Generation,
    /// The name of its directory within the shard's.
    pub dir_name: String,
    /// Counts superseded rows and tombstones too. 0 if its writer did not say.
    pub rows: u64,
    pub memory_bytes: u64,
}

impl From<&SsTable> for GenerationRef {
    fn from(listed: &SsTable) -> Self {
        Self {
            number: Generation(listed.generation),
            dir_name: listed.path.clone(),
            rows: listed.physical_rows.unwrap_or(0),
            memory_bytes: listed.in_memory_bytes.unwrap_or(0),
        }
    }
}

impl From<&GenerationRef> for SsTable {
    fn from(generation: &GenerationRef) -> Self {
        Self {
            physical_rows: Some(generation.rows),
            in_memory_bytes: Some(generation.memory_bytes),
            ..Self::unmeasured(generation.number.0, generation.dir_name.clone())
        }
    }
}
