//! Backpressure: whether a table can take these rows now.

use super::ShardBatch;
use crate::{Catalog, LiveTable, Reservation, Result};

/// Admits the parts, and grows `memory` to cover them, or to `min_bytes` if that is more.
pub(super) async fn admit_and_reserve<'a>(
    catalog: &Catalog,
    table: &LiveTable,
    parts: impl Iterator<Item = &'a ShardBatch> + Clone,
    memory: &mut Reservation,
    min_bytes: usize,
) -> Result<()> {
    let bytes: usize = parts.clone().map(ShardBatch::memory_bytes).sum();
    admit(catalog, table, parts).await?;
    let (row_pool, bytes) = (catalog.row_pool(), bytes.max(min_bytes));
    row_pool.reserve_rows(table.name(), memory, bytes).await
}

/// Refuses parts that the table cannot take now.
pub(crate) async fn admit<'a>(
    catalog: &Catalog,
    table: &LiveTable,
    parts: impl Iterator<Item = &'a ShardBatch>,
) -> Result<()> {
    let parts = parts.filter(|part| table.writer(part.shard).is_ok());
    let shards: Vec<_> = parts.map(|part| part.shard).collect();
    if catalog.is_outdated(table) {
        // The shards have moved. The parts will be routed to their new owners, and admitted there.
        return Ok(());
    }
    table.admit(&shards).await
}
