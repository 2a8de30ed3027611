//! Backpressure: whether a table can take these rows now.

use arrow::array::RecordBatch;

use super::ShardBatch;
use crate::shard_writer::resolve::has_sequenced_delete;
use crate::{Catalog, Error, LiveTable, Reservation, Result};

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
    let (budget, bytes) = (catalog.budget(), bytes.max(min_bytes));
    budget.reserve_rows(table.name(), memory, bytes).await
}

/// Refuses parts that the table cannot take now. When remembered deletes fill their memory, new deletes
/// are refused: forgetting an old one early would let a late write bring its row back.
pub(crate) async fn admit<'a>(
    catalog: &Catalog,
    table: &LiveTable,
    parts: impl Iterator<Item = &'a ShardBatch> + Clone,
) -> Result<()> {
    let parts = parts.filter(|part| table.writer(part.shard).is_ok());
    let shards: Vec<_> = parts.clone().map(|part| part.shard).collect();
    if catalog.is_outdated(table) {
        // The shards have moved. The parts will be routed to their new owners, and admitted there.
        return Ok(());
    }
    if let Some(sequence) = table.base().sequence()? {
        table.forget_old_deletes();
        let is_full = || catalog.resources().deletes_memory.is_full();
        let has_delete = |batch: &RecordBatch| has_sequenced_delete(batch, sequence.name());
        if is_full() && parts.flat_map(|part| &part.batches).any(has_delete) {
            for open in catalog.open_tables() {
                open.forget_old_deletes();
            }
            if is_full() {
                return Err(Error::Overloaded(
                    "no more deletes can be remembered until `remember_deletes` is lower or `--memory` higher",
                ));
            }
        }
    }
    table.admit(&shards).await
}
