//! A table's status: where its rows are, its lag and its last error.

use memwal_merger::EmbeddingStatus;
use memwal_table::{EmbeddedColumn, IndexStatus};
use serde::Serialize;

use super::LiveTable;
use crate::Error;
use crate::shard_writer::ShardWriter;

/// Where a table's rows are. Above the base table, replaced rows and deletes count too.
#[derive(Clone, Debug, Default, Serialize, schemars::JsonSchema)]
pub struct Status {
    pub state: TableState,
    pub version: u64,
    pub memtable_rows: usize,
    pub generation_rows: u64,
    pub base_rows: usize,
    pub generations: usize,
    pub fragments: usize,
    /// The age of the oldest write that this process acknowledged, and the base table lacks.
    pub lag_seconds: f64,
    /// What the MemTables and the unmerged generations hold.
    pub backlog_bytes: u64,
    pub indexes: Vec<IndexStatus>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub embeddings: Vec<EmbeddingStatus>,
    /// The base table's files that a compaction or a failed read has found damaged.
    pub damaged_files: Vec<String>,
    pub last_error: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum TableState {
    #[default]
    Running,
    /// For good in this process.
    Stopped,
}

impl Status {
    /// The status of a table that could not be opened.
    pub fn unopened(error: &Error) -> Self {
        Self {
            state: TableState::Stopped,
            last_error: Some(error.to_string()),
            ..Self::default()
        }
    }
}

impl LiveTable {
    pub fn status(&self) -> Status {
        let (table, base) = (self.table(), self.base());
        let stopped = table.check_running().err();
        let lag = self.writers().map(ShardWriter::lag).max();
        let mut status = Status {
            state: match stopped {
                Some(_) => TableState::Stopped,
                None => TableState::Running,
            },
            version: base.version(),
            memtable_rows: self.writers().map(ShardWriter::unflushed_rows).sum(),
            base_rows: base.rows(),
            fragments: base.fragments(),
            lag_seconds: lag.unwrap_or_default().as_secs_f64(),
            backlog_bytes: self.unflushed_bytes() as u64,
            indexes: base.indexes().status(),
            damaged_files: table
                .damage()
                .files()
                .iter()
                .map(|path| format!("/{path}"))
                .collect(),
            ..Status::default()
        };
        for shard in table.shards() {
            let (manifest, merged) = (shard.manifest(), base.merged(shard.id()));
            for unmerged in manifest
                .generations()
                .filter(|listed| listed.number > merged)
            {
                status.generations += 1;
                status.generation_rows += unmerged.rows;
                status.backlog_bytes += unmerged.memory_bytes;
            }
        }
        let unmerged_rows = status.memtable_rows as u64 + status.generation_rows;
        for column in EmbeddedColumn::all(&base) {
            let mut embedding = match &self.maintainer {
                Some(maintainer) => maintainer.embedding_status(&column),
                None => EmbeddingStatus::unknown(&column),
            };
            embedding.waiting_rows = embedding.waiting_rows.map(|rows| rows + unmerged_rows);
            status.embeddings.push(embedding);
        }
        let error = stopped
            .or_else(|| self.writers().find_map(ShardWriter::flush_error))
            .or_else(|| self.shared.merger.last_error());
        status.last_error = error
            .map(|error| error.to_string())
            .or_else(|| self.maintainer.as_ref()?.last_error())
            .or_else(|| self.expiry.last_error())
            .or_else(|| {
                status
                    .embeddings
                    .iter()
                    .find_map(|embedding| embedding.last_error.clone())
            });
        status
    }
}
