//! The engine's settings, and how they divide its memory.

use std::collections::BTreeMap;
use std::time::Duration;

use arrow::datatypes::Schema;
use memwal_decode::Limits;
use memwal_schema::{Definition, columns_for_key, extended};
use memwal_storage::TableName;

use crate::{Result, Role};

#[derive(Clone, Debug)]
pub struct Options {
    /// The one budget that all buffers and caches come out of.
    pub memory_bytes: usize,
    /// A MemTable is flushed once it is this large.
    pub memtable_bytes: usize,
    pub request_bytes: usize,
    /// Replaces the shares of key indexes and of remembered deletes, so that a simulation of few rows has
    /// files of both.
    pub spill_bytes: Option<usize>,
    pub limits: Limits,
    /// How long a file stays after nothing refers to it, for readers in other processes.
    pub gc_grace: Duration,
    /// Tables to have. One whose columns are left out is created from its first rows.
    pub tables: BTreeMap<TableName, Definition>,
    pub role: Role,
    /// The least time between two entries of a shard. In a bucket, each is a request that is paid for.
    pub write_interval: Duration,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            memory_bytes: 1 << 30,
            memtable_bytes: 32 << 20,
            request_bytes: 128 << 20,
            spill_bytes: None,
            limits: Limits::default(),
            gc_grace: Duration::from_secs(60),
            tables: BTreeMap::new(),
            role: Role::All,
            write_interval: Duration::ZERO,
        }
    }
}

impl Options {
    /// For rows, from the socket until they are flushed. Key indexes take a quarter, queries an
    /// eighth and Lance's caches a sixteenth. The rest is left for encoding, merging and decoding,
    /// whose working memory is bounded by the size of what they work on.
    pub(crate) fn row_bytes(&self) -> usize {
        self.memory_bytes / 2
    }

    pub(crate) fn key_index_bytes(&self) -> usize {
        self.spill_bytes.unwrap_or(self.memory_bytes / 4)
    }

    /// For the deletes that tables with a sequence column remember.
    pub(crate) fn deletes_bytes(&self) -> usize {
        self.spill_bytes.unwrap_or(self.memory_bytes / 8)
    }

    pub fn query_bytes(&self) -> usize {
        self.memory_bytes / 8
    }

    /// For the entries that a node reads from the logs of the others.
    pub(crate) fn tail_bytes(&self) -> usize {
        self.memory_bytes / 4
    }

    /// For [`memwal_storage::Storage`].
    pub fn cache_bytes(&self) -> usize {
        self.memory_bytes / 16
    }

    /// The key that a table will have when its first rows create it.
    pub fn declared_key(&self, name: &TableName) -> &[String] {
        let declared = self.tables.get(name).and_then(|table| table.key.as_deref());
        declared.unwrap_or_default()
    }

    pub fn declared_columns(&self, name: &TableName) -> Result<Schema> {
        let declared = self.tables.get(name);
        Ok(declared.map_or(Ok(Schema::empty()), Definition::schema)?)
    }

    /// What is declared about the table, plus the columns that only its first rows have.
    pub fn definition_for(
        &self,
        name: &TableName,
        inferred: &Schema,
        key: &[String],
    ) -> Result<Definition> {
        let key = if key.is_empty() {
            self.declared_key(name)
        } else {
            key
        };
        let mut definition = self.tables.get(name).cloned().unwrap_or_default();
        let schema = columns_for_key(&extended(&definition.schema()?, inferred), key)?;
        definition.key = Some(key.to_vec());
        Ok(definition.with_columns(&schema))
    }

    /// Lowers the sizes that a small budget cannot afford.
    pub(crate) fn fitted(mut self) -> Self {
        let most = self.row_bytes() / 2;
        self.memtable_bytes = self.memtable_bytes.min(most / 4);
        self.request_bytes = self.request_bytes.min(most);
        self.limits.decoded_bytes = self.request_bytes.saturating_mul(2).min(most);
        self
    }
}
