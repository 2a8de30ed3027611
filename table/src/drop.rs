//! Dropping a table.
//!
//! A marker file makes the drop atomic: once it is durable, whoever opens the table finishes the
//! job. Each shard keeps its manifests and fences, a few small files, because a writer that is
//! paused right now must still collide with them when it wakes.

use futures::{StreamExt, TryStreamExt, stream};
use object_store::path::Path;

use crate::shard::{SHARDS_AT_ONCE, SHARDS_DIR, shards_on_disk};
use crate::{Result, Shard, Storage, Table, TableName};

impl Table {
    /// Deletes the table's rows for good. It need not be able to open.
    pub async fn delete(storage: &Storage, name: &TableName) -> Result<()> {
        storage.create(&marker(storage, name), Vec::new()).await?;
        finish_if_begun(storage, name).await
    }

    /// Whether a drop of this table is under way, or was cut off.
    pub async fn is_being_deleted(storage: &Storage, name: &TableName) -> Result<bool> {
        is_begun(storage, name).await
    }

    /// The part of [`Self::delete`] that other processes notice. It leaves the base table's files.
    pub async fn begin_delete(storage: &Storage, name: &TableName) -> Result<()> {
        storage.create(&marker(storage, name), Vec::new()).await?;
        retire_shards(storage, &storage.table_dir(name)).await
    }
}

pub(crate) async fn is_begun(storage: &Storage, name: &TableName) -> Result<bool> {
    Ok(storage.read(&marker(storage, name)).await?.is_some())
}

pub(crate) async fn finish_if_begun(storage: &Storage, name: &TableName) -> Result<()> {
    if !is_begun(storage, name).await? {
        return Ok(());
    }
    let dir = storage.table_dir(name);
    retire_shards(storage, &dir).await?;
    for child in storage.list_dirs(&dir).await? {
        if child != SHARDS_DIR {
            storage.delete_dir(&dir.clone().join(child)).await?;
        }
    }
    storage.forget_cached();
    // The marker must outlast the base table, and its removal must outlast a power cut.
    storage.sync_dir(&dir).await?;
    storage.delete([marker(storage, name)]).await?;
    storage.sync_dir(&dir).await
}

async fn retire_shards(storage: &Storage, dir: &Path) -> Result<()> {
    stream::iter(shards_on_disk(storage, dir).await?)
        .map(|id| Shard::retire(storage, dir, id))
        .buffer_unordered(SHARDS_AT_ONCE)
        .try_collect()
        .await
}

fn marker(storage: &Storage, name: &TableName) -> Path {
    storage.table_dir(name).join("_memwal_dropping")
}
