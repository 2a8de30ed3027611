//! Writes some columns of existing rows straight into the base table.
//!
//! The table is paused meanwhile. So a backfill overrides every write acknowledged before it, and later
//! writes override the backfill.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::filter_record_batch;
use arrow::datatypes::FieldRef;
use memwal_decode::{Error as DecodeError, write_json_row};
use memwal_memtable::batch_bytes;
use memwal_table::{
    Base, CommitLock, Error as TableError, MAX_COMMIT_ATTEMPTS, conform_column, ddl,
    retry_on_conflict,
};

use super::ShardBatch;
use crate::dedup::carried_over::ShardingEpoch;
use crate::dedup::idempotency::{DuplicateCheck, IdempotencyRecord, Remarks};
use crate::shard_writer::Origin;
use crate::shard_writer::resolve::Changes;
use crate::{Catalog, Entered, Error, Paused, Reservation, Result, WriteRequest};

const MAX_LISTED_KEYS: usize = 1000;

struct Backfilled {
    stale: usize,
    unknown_keys: Vec<String>,
    unknown_count: usize,
    /// The number that it was committed under, or 0 if it had nothing to commit.
    number: u64,
}

/// Returns the number of stale rows, and adds the unknown keys to `remarks`.
pub(crate) async fn backfill(
    catalog: &Catalog,
    table: Entered,
    mut request: WriteRequest,
    record: Option<IdempotencyRecord>,
    batches: Vec<RecordBatch>,
    remarks: &mut Remarks,
) -> Result<usize> {
    let decoded_for = table.base().layout().clone();
    if !request.is_admitted {
        let bytes = request.memory.bytes() + batches.iter().map(batch_bytes).sum::<usize>();
        let (row_pool, memory) = (catalog.row_pool(), &mut request.memory);
        row_pool.reserve_rows(table.name(), memory, bytes).await?;
    }
    let table = Paused::new(catalog, table.leave()).await?;
    let now = table.base().layout().clone();
    // While we waited, a column may have been dropped and its id given to another.
    let is_same = |old: &FieldRef| {
        let found = now.columns().fields().find(old.name());
        found.is_some_and(|(_, new)| new.metadata() == old.metadata())
    };
    if !decoded_for.columns().fields().iter().all(is_same) {
        return Err(Error::Overloaded("the table's columns have just changed"));
    }

    let earlier = record.as_ref().map(|record| table.earlier_backfill(record));
    let earlier = earlier.transpose()?.flatten();
    let is_new = earlier.is_none();
    let attempt = || async { overwrite(catalog, &table, &batches, is_new).await.map(Some) };
    let done: Backfilled = retry_on_conflict(MAX_COMMIT_ATTEMPTS, attempt).await?;
    (remarks.unknown_keys, remarks.unknown_count) = (done.unknown_keys, done.unknown_count);
    // A crash before this record is logged is safe: nothing was acknowledged, so a retry runs the
    // backfill again.
    if let Some(record) = record.filter(|_| is_new) {
        let home = ShardBatch::empty(record.home(table.base().settings().shards));
        let rows = batches.iter().map(RecordBatch::num_rows).sum();
        let origin = Origin::Request(IdempotencyRecord {
            stale: done.stale as u32,
            parts: 1,
            backfill: done.number,
            ..record.with_reply(rows, remarks)
        });
        let parts = vec![(home, origin)];
        table.log_parts(parts, Reservation::default()).await?;
    }
    Ok(earlier.map_or(done.stale, |record| record.stale as usize))
}

/// Counts the stale rows and the unknown keys, and with `is_new` writes the others.
async fn overwrite(
    catalog: &Catalog,
    table: &Paused,
    batches: &[RecordBatch],
    is_new: bool,
) -> Result<Backfilled> {
    let lock = CommitLock::acquire(table.table()).await;
    let base = table.table().refresh().await?;
    let changes = Changes::look_up(table.reader(), &base, batches).await?;
    if changes.found.base().version() != base.version() {
        return Err(TableError::CommitLost.into());
    }
    let order = changes.order(&base, &[]).await?;
    let (known, unknown): (Vec<_>, Vec<_>) =
        (0..order.is_stale.len()).partition(|row| changes.found.has_row(*row));
    let as_json = |row: &usize| {
        let mut key = String::new();
        write_json_row(&mut key, &changes.key_rows, *row);
        key
    };
    let counts = Backfilled {
        stale: known.iter().filter(|row| order.is_stale[**row]).count(),
        unknown_keys: unknown.iter().take(MAX_LISTED_KEYS).map(as_json).collect(),
        unknown_count: unknown.len(),
        number: 0,
    };

    let given = given_columns(&base, batches)?;
    if !is_new || given.is_empty() || known.len() == counts.stale {
        return Ok(counts);
    }
    let columns = Arc::new(base.layout().nullable().project(&given)?);
    let limit_bytes = catalog.options().limits.decoded_bytes;
    let Some(completed) = changes
        .complete(&order, &columns, limit_bytes, &catalog.options().memory)
        .await?
    else {
        let advice = "these columns would not fit in memory; send fewer rows at a time";
        return Err(DecodeError::TooLarge(advice.into()).into());
    };
    let address_of = |row: &usize| changes.found.address(*row);
    let addresses: Vec<_> = completed.rows.iter().map(address_of).collect();
    let has_row = addresses.iter().map(Option::is_some);
    let values = filter_record_batch(&completed.cells, &has_row.collect())?;
    let addresses: Vec<_> = addresses.into_iter().flatten().collect();
    let number = table.next_backfill(&base);
    ddl::overwrite_cells(&lock, &base, &addresses, &values, Some(number)).await?;
    table.shared.merger.wake();
    Ok(Backfilled { number, ..counts })
}

impl Paused {
    /// A backfill number that no idempotency record has, not even that of a backfill which a restore has
    /// undone.
    fn next_backfill(&self, base: &Base) -> u64 {
        let past = self.past_sharding_epochs();
        let inherited = past.iter().map(ShardingEpoch::last_backfill);
        let present = self.shared.records.lock().last_backfill();
        inherited.fold(present.max(base.last_backfill()), u64::max) + 1
    }

    /// The duplicate check of a backfill. It can bypass the shard's writer, since a paused table has no
    /// pending writes.
    fn earlier_backfill(&self, offered: &IdempotencyRecord) -> Result<Option<IdempotencyRecord>> {
        let home = offered.home(self.base().settings().shards) as u32;
        let past = self.past_sharding_epochs();
        let check = match past.iter().find_map(|past| past.request(offered)) {
            Some(logged) => logged.record.clone().check_duplicate(offered, true),
            None => self.shared.records.lock().check_duplicate(home, offered),
        };
        match check {
            DuplicateCheck::Write(_) => Ok(None),
            DuplicateCheck::Repeat(record) => Ok(Some(record)),
            DuplicateCheck::OtherBody => Err(Error::KeyReused),
        }
    }
}

/// The positions of the columns, outside the key, that some row gives.
fn given_columns(base: &Base, batches: &[RecordBatch]) -> Result<Vec<usize>> {
    let mut given = Vec::new();
    for (position, column) in base.layout().nullable().fields().iter().enumerate() {
        let mut is_given = false;
        for batch in batches {
            is_given |= conform_column(batch, column)?.is_some();
        }
        if is_given && !base.settings().key.contains(column.name()) {
            given.push(position);
        }
    }
    Ok(given)
}
