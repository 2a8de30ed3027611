//! Splits a request's rows among the shards, and waits until all parts are durable.

use arrow::array::{RecordBatch, UInt32Array};
use arrow::compute::{filter_record_batch, take_record_batch};
use memwal_memtable::batch_bytes;
use memwal_table::{Base, Router};
use serde::{Deserialize, Serialize};

use crate::dedup::idempotency::IdempotencyRecord;
use crate::shard_writer::{Applied, Origin, Write};
use crate::{Catalog, Entered, Error, Expected, LiveTable, Reservation, Result};

/// What a row takes in its MemTable's hash table, and a batch's column besides its values.
const BYTES_PER_ROW: usize = 16;
const BYTES_PER_COLUMN: usize = 128;

/// One shard's rows, in the stored form or partial.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(crate) struct ShardBatch {
    pub(crate) shard: usize,
    /// Between nodes, these travel in frames of their own.
    #[serde(skip)]
    pub(crate) batches: Vec<RecordBatch>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) expected: Option<Box<Expected>>,
}

impl ShardBatch {
    pub(crate) fn new(shard: usize, batches: Vec<RecordBatch>) -> Self {
        Self {
            shard,
            batches,
            expected: None,
        }
    }

    pub(crate) fn empty(shard: usize) -> Self {
        Self::new(shard, Vec::new())
    }

    pub(crate) fn memory_bytes(&self) -> usize {
        let size = |batch: &RecordBatch| {
            batch_bytes(batch)
                + batch.num_rows() * BYTES_PER_ROW
                + batch.num_columns() * BYTES_PER_COLUMN
        };
        let bytes: usize = self.batches.iter().map(size).sum();
        bytes.max(BYTES_PER_COLUMN)
    }

    pub(crate) fn into_write(self, origin: Origin, memory: &mut Reservation) -> Write {
        let memory = memory.split(self.memory_bytes());
        Write {
            batches: self.batches,
            expected: self.expected,
            origin,
            memory,
        }
    }
}

/// The parts that have rows, and first the part of shard `home`, even if it has none. Rows
/// without a key all go there.
fn split(
    base: &Base,
    batches: Vec<RecordBatch>,
    home: Option<usize>,
    fallback: usize,
) -> Result<Vec<ShardBatch>> {
    let shards = base.settings().shards as usize;
    if shards == 1 || !base.layout().is_keyed() {
        return Ok(vec![ShardBatch::new(home.unwrap_or(fallback), batches)]);
    }
    let mut parts: Vec<_> = (0..shards).map(ShardBatch::empty).collect();
    let router = Router::new(base);
    for batch in &batches {
        for (part, rows) in parts.iter_mut().zip(router.route(batch)?) {
            if !rows.is_empty() {
                part.batches.push(take_record_batch(batch, &rows)?);
            }
        }
    }
    parts.swap(0, home.unwrap_or(0));
    parts.retain(|part| !part.batches.is_empty() || Some(part.shard) == home);
    Ok(parts)
}

/// For each row, whether it is still to be written. `had` says whether its shard of a past sharding epoch
/// logged it.
pub(super) fn unlogged_rows(
    indices_by_shard: &[UInt32Array],
    had: impl Fn(usize, usize) -> bool,
) -> Vec<bool> {
    let mut is_new = vec![true; indices_by_shard.iter().map(UInt32Array::len).sum()];
    for (shard, indices) in indices_by_shard.iter().enumerate() {
        for &row in indices.values().iter() {
            is_new[row as usize] = !had(shard, row as usize);
        }
    }
    is_new
}

/// A request's parts. If it is a repeat from before a resharding, the rows that were written then
/// are left out, and the number of those that were stale is returned too.
pub(super) fn split_request(
    table: &LiveTable,
    base: &Base,
    mut batches: Vec<RecordBatch>,
    record: Option<&IdempotencyRecord>,
) -> Result<(Vec<ShardBatch>, usize)> {
    let mut stale = 0;
    for past in table.past_sharding_epochs() {
        let Some(offered) = record else { break };
        let Some(logged) = past.request(offered) else {
            continue;
        };
        if logged.record.body != offered.body {
            return Err(Error::KeyReused);
        }
        stale += logged.stale();
        if !base.layout().is_keyed() {
            batches.clear();
        }
        let router = Router::with_shards(base, past.shards());
        for batch in &mut batches {
            let had = |shard: usize, _row: usize| logged.has_shard(shard as u32);
            let is_new = unlogged_rows(&router.route(batch)?, had);
            *batch = filter_record_batch(batch, &is_new.into())?;
        }
        batches.retain(|batch| batch.num_rows() > 0);
    }
    let home = record.map(|record| record.home(base.settings().shards));
    Ok((split(base, batches, home, table.any_shard())?, stale))
}

/// Returns once every part is durable, with what became of each, in any order.
pub(super) async fn log_parts(
    catalog: &Catalog,
    table: &Entered,
    parts: Vec<(ShardBatch, Origin)>,
    memory: Reservation,
) -> Result<Vec<Applied>> {
    catalog
        .placement()
        .log_parts(catalog, table, parts, memory)
        .await
}

/// Returns what became of each part, once all are durable. With an idempotency key, the first
/// part is that of the key's home shard: it is written alone first, so that its duplicate check
/// decides before any other shard writes.
pub(super) async fn write_parts(
    catalog: &Catalog,
    table: &Entered,
    mut parts: Vec<ShardBatch>,
    mut origin: Origin,
    mut memory: Reservation,
) -> Result<Vec<Applied>> {
    let mut applied = Vec::new();
    if matches!(origin, Origin::Request(_)) && parts.len() > 1 {
        let home = parts.remove(0);
        let of_home = memory.split(home.memory_bytes());
        let first = vec![(home, origin.clone())];
        applied = log_parts(catalog, table, first, of_home).await?;
        origin = applied.first().map_or(origin, |home| home.origin.clone());
        if let Origin::Request(record) = &mut origin {
            // Each shard counts its own rows, and only the home shard logs the remarks.
            (record.stale, record.deletions, record.remarks) = Default::default();
        }
    }
    let parts = parts.into_iter().map(|part| (part, origin.clone()));
    applied.extend(log_parts(catalog, table, parts.collect(), memory).await?);
    Ok(applied)
}
