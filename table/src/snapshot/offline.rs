//! Reading from storage alone, beside a running server or without one. Nothing is written, and
//! nobody is fenced.

use std::sync::Arc;

use memwal_memory::Accountant;
use memwal_memtable::MemTables;
use memwal_storage::{Storage, TableName};

use super::TableReader;
use super::error::Result;
use super::reader::{MAX_ATTEMPTS, keeps_changing};
use crate::{Error as TableError, KeyIndex, LogTail, Shard, Table};

/// Opens the table and replays the tails of its logs. `None` if there is no such table.
pub async fn open_offline(storage: &Storage, name: &TableName) -> Result<Option<TableReader>> {
    for _ in 0..MAX_ATTEMPTS {
        let Some(table) = Table::peek(storage, name).await? else {
            return Ok(None);
        };
        if let Some(memtables) = read_tails(&table).await? {
            // One read is not worth loading every key for.
            let memory = Accountant::new(0);
            let key_index = KeyIndex::new(&table, &memory);
            let mut reader = TableReader::new(table.into(), memtables, key_index, &memory);
            reader.is_live = false;
            return Ok(Some(reader));
        }
    }
    Err(keeps_changing())
}

/// `None` if a merge, a flush or a change of columns has overtaken us.
async fn read_tails(table: &Table) -> Result<Option<Vec<Arc<MemTables>>>> {
    let base = table.base();
    let mut all = Vec::new();
    for (index, shard) in table.shards().iter().enumerate() {
        if shard.manifest().oldest_generation() > base.merged(shard.id()).next() {
            // This fails if the cause is a restore rather than a merge.
            table.refresh().await?;
            return Ok(None);
        }
        let Some(memtables) = read_tail(table, shard).await? else {
            return Ok(None);
        };
        let has_rows = memtables.active().read().rows() > 0
            || shard.manifest().next_generation() > base.merged(shard.id()).next();
        if has_rows && index >= base.settings().shards as usize {
            let problem =
                "another program's shard has unmerged rows; start the server to merge them";
            return Err(TableError::Conflict(problem.into()).into());
        }
        all.push(memtables.into());
    }
    // The tails may have rows with a column that was added since we began.
    Ok(table.has_latest_columns().await?.then_some(all))
}

async fn read_tail(table: &Table, shard: &Shard) -> Result<Option<MemTables>> {
    let (log, flushed) = (shard.log(), shard.manifest().replay_after());
    let last = shard.last_durable_entry().await?.max(flushed);
    let memtables = MemTables::default();
    let replay = async {
        let layout = table.base().layout().clone();
        let mut entries = LogTail::between(log, flushed, last);
        while let Some((position, entry)) = entries.next().await? {
            layout.insert(&mut memtables.active().write(), position, &entry.batches)?;
        }
        Ok::<_, TableError>(())
    };
    let replayed = replay.await;
    // Only flushed entries are deleted. So unless a flush has passed `last`, the replay missed nothing.
    let flushed_now = shard.peek_manifest().await?.replay_after();
    match replayed {
        Ok(()) => Ok((flushed_now <= last).then_some(memtables)),
        Err(_) if flushed_now > flushed => Ok(None),
        Err(error) => Err(error.into()),
    }
}
