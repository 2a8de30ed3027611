//! Rows saved between the two halves of a change of key: deleted under the old key, not yet under the new.
//!
//! Debezium sends a change of key as a delete and a create, in the partitions of their keys, and the
//! create lacks the large values that did not change. So the delete first stores the row here, where the
//! create finds it on any node and after any crash.

use std::io::Cursor;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow_ipc::reader::StreamReader;
use arrow_ipc::writer::StreamWriter;
use chrono::{TimeDelta, Utc};
use futures::TryStreamExt;
use memwal_ingest::{Engine, LiveTable, Result};
use memwal_storage::{Storage, TableName};
use memwal_table::blob::with_bytes;
use memwal_table::{Base, Error as TableError, conform};
use object_store::path::Path;

use crate::offsets::stored::{file_name, source_dir};

/// A create that became a dead letter can be replayed for this long.
const MAX_AGE: TimeDelta = TimeDelta::days(30);

/// One file for each saved row, named for the source position that the delete and the create share.
pub(crate) struct Departures<'a> {
    storage: &'a Storage,
    dir: Path,
}

impl<'a> Departures<'a> {
    pub(crate) fn of(engine: &'a Engine, table: &TableName) -> Self {
        let storage = engine.catalog().storage();
        let dir = source_dir(storage, Some(table), "departures");
        Self { storage, dir }
    }

    /// Saves `row`, which is empty if the table had none. The first write wins, since a redelivered delete
    /// may find the row already gone.
    pub(crate) async fn keep(&self, position: &str, row: &RecordBatch) -> Result<()> {
        let mut writer = StreamWriter::try_new(Vec::new(), row.schema_ref())?;
        writer.write(row)?;
        let bytes = writer.into_inner()?;
        self.storage.create(&self.path(position), bytes).await?;
        Ok(())
    }

    pub(crate) async fn find(&self, position: &str) -> Result<Option<RecordBatch>> {
        let Some(bytes) = self.storage.read(&self.path(position)).await? else {
            return Ok(None);
        };
        let mut batches = StreamReader::try_new(Cursor::new(bytes), None)?;
        Ok(batches.next().transpose()?)
    }

    /// Deletes a saved row once it is durable under its new key. After a failure, [`Self::sweep`] deletes it.
    pub(crate) async fn forget(&self, position: &str) {
        if let Err(error) = self.storage.delete([self.path(position)]).await {
            tracing::debug!(%error, "could not delete a departed row");
        }
    }

    pub(crate) async fn sweep(&self) -> Result<()> {
        let mut files = self.storage.list(&self.dir).await?;
        files.retain(|file| Utc::now() - file.last_modified > MAX_AGE);
        let paths: Vec<_> = files.into_iter().map(|file| file.location).collect();
        Ok(self.storage.delete(paths).await?)
    }

    fn path(&self, position: &str) -> Path {
        self.dir.clone().join(file_name("row", position))
    }
}

/// The stored row that `delete` is about to remove. Empty if `delete` is empty or its key has no row.
/// It has the bytes of its blobs, whose files may be deleted once the row is.
pub(crate) async fn stored_row(
    table: &LiveTable,
    base: &Arc<Base>,
    delete: &RecordBatch,
) -> Result<RecordBatch> {
    let keys = conform(delete, base.layout().key())?;
    let columns = base.layout().nullable();
    let reading = async {
        if keys.num_rows() == 0 {
            return Ok(None);
        }
        table.reader().catch_up(Some(&keys)).await?;
        let found = table.reader().find(&keys).await?;
        found.rows(&[0], columns).try_next().await
    };
    let row = match reading.await.map_err(TableError::from)? {
        Some(row) => with_bytes(base.clone(), row).try_next().await?,
        None => None,
    };
    Ok(row.unwrap_or_else(|| RecordBatch::new_empty(columns.clone())))
}
