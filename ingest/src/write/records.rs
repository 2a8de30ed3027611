//! Exactly-once writes for a source: every shard gets its rows, with the offsets that they account for.

use std::time::Instant;

use arrow::array::{RecordBatch, UInt32Array};
use arrow::compute::{filter_record_batch, take_record_batch};
use memwal_memtable::batch_bytes;
use memwal_table::{Base, Router};
use xxhash_rust::xxh3::xxh3_64;

use super::ShardBatch;
use super::admit::admit_and_reserve;
use super::route::{log_parts, split_request, unlogged_rows};
use crate::dedup::carried_over::ShardingEpoch;
use crate::dedup::idempotency::IdempotencyRecord;
use crate::dedup::offsets::{AppliedOffsets, OffsetRange, RowSource, TopicPartition};
use crate::shard_writer::Origin;
use crate::{Catalog, Entered, LiveTable, Paused, Reservation, Result, compute, now_ms};

impl Paused {
    /// Writes rows in the stored form while no other write can come between. Returns once they are durable.
    pub async fn write(&self, rows: RecordBatch, memory: Reservation) -> Result<()> {
        let (parts, _) = split_request(self, &self.base(), vec![rows], None)?;
        let parts = parts.into_iter().map(|part| (part, Origin::Anonymous));
        self.log_parts(parts.collect(), memory).await.map(drop)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Records<'a> {
    pub(super) catalog: &'a Catalog,
}

impl Records<'_> {
    /// The offsets of each shard that rows are routed to. Unless they are confirmed, they may be those
    /// of a former owner, and so too low.
    pub async fn applied_offsets(
        self,
        table: &LiveTable,
        must_confirm: bool,
    ) -> Result<Vec<AppliedOffsets>> {
        self.catalog
            .placement()
            .applied_offsets(self.catalog, table, must_confirm)
            .await
    }

    /// Returns once all shards have passed `offset_ranges`, also those that got no rows. It is safe to
    /// repeat. `sources` names the record of each row.
    pub async fn deliver(
        self,
        table: &Entered,
        offset_ranges: &[OffsetRange],
        rows: &RecordBatch,
        sources: &[RowSource],
    ) -> Result<()> {
        let (base, started) = (table.base(), Instant::now());
        let parts = compute(batch_bytes(rows), || {
            let (mut rows, mut sources) = (rows.clone(), sources.to_vec());
            for past in table.past_sharding_epochs() {
                leave_out_applied(past, &base, offset_ranges, &mut rows, &mut sources)?;
            }
            split(&base, offset_ranges, rows, sources)
        })?;
        let mut memory = Reservation::default();
        let rows_of_parts = parts.iter().map(|(part, _)| part);
        admit_and_reserve(self.catalog, table, rows_of_parts, &mut memory, 0).await?;

        let with_origin =
            |(part, sources)| (part, Origin::Records(offset_ranges.to_vec(), sources));
        let parts = parts.into_iter().map(with_origin).collect();
        for applied in log_parts(self.catalog, table, parts, memory).await? {
            table.counters.stale.increment(applied.stale as u64);
            if applied.had_nothing_to_keep > 0 {
                let count = applied.had_nothing_to_keep;
                tracing::warn!(table = %table.name(), "{count} events left out an unchanged value of a row that the table lacks; the value is null, or if it cannot be, the row is left out");
                metrics::counter!("memwal_source_unavailable_values_total", "table" => table.name().to_string()).increment(count as u64);
            }
        }
        if rows.num_rows() > 0 {
            table.counters.acknowledged.record(started.elapsed());
        }
        Ok(())
    }

    /// Appends rows to a table with no key, apart from any offsets. Each has the idempotency key in `keys`
    /// at its index, so this is safe to repeat.
    pub async fn write_once(
        self,
        table: &Entered,
        rows: &RecordBatch,
        keys: &[u128],
    ) -> Result<()> {
        let (base, mut writes) = (table.base(), Vec::new());
        for (row, &key) in keys.iter().enumerate() {
            let record = IdempotencyRecord {
                key,
                at_ms: now_ms(),
                ..IdempotencyRecord::default()
            };
            let (parts, _) = split_request(table, &base, vec![rows.slice(row, 1)], Some(&record))?;
            let with_rows = parts.into_iter().filter(|part| !part.batches.is_empty());
            writes.extend(with_rows.map(|part| (part, Origin::Request(record.clone()))));
        }
        drop(base);
        if writes.is_empty() {
            return Ok(());
        }
        let mut memory = Reservation::default();
        let bytes = writes.iter().map(|(part, _)| part.memory_bytes()).sum();
        let (row_pool, name) = (self.catalog.row_pool(), table.name());
        row_pool.reserve_rows(name, &mut memory, bytes).await?;
        log_parts(self.catalog, table, writes, memory)
            .await
            .map(drop)
    }
}

/// Drops the rows that some shard had applied before the table was resharded.
fn leave_out_applied(
    sharding_epoch: &ShardingEpoch,
    base: &Base,
    offset_ranges: &[OffsetRange],
    rows: &mut RecordBatch,
    sources: &mut Vec<RowSource>,
) -> Result<()> {
    if let Some(firsts) = sharding_epoch.first_new(offset_ranges) {
        let had = |shard: usize, row: usize| {
            sources[row].offset < firsts[shard][sources[row].range_index as usize]
        };
        let indices_by_shard = route(base, sharding_epoch.shards(), offset_ranges, rows, sources)?;
        let is_new = unlogged_rows(&indices_by_shard, had);
        *sources = sources
            .iter()
            .zip(&is_new)
            .filter_map(|(source, is_new)| is_new.then_some(*source))
            .collect();
        *rows = filter_record_batch(rows, &is_new.into())?;
    }
    Ok(())
}

fn route(
    base: &Base,
    shards: u32,
    offset_ranges: &[OffsetRange],
    rows: &RecordBatch,
    sources: &[RowSource],
) -> Result<Vec<UInt32Array>> {
    if base.layout().is_keyed() {
        return Ok(Router::with_shards(base, shards).route(rows)?);
    }
    let partition_of = |source: &RowSource| &offset_ranges[source.range_index as usize].partition;
    Ok(route_by_partition(sources.iter().map(partition_of), shards))
}

fn split(
    base: &Base,
    offset_ranges: &[OffsetRange],
    rows: RecordBatch,
    sources: Vec<RowSource>,
) -> Result<Vec<(ShardBatch, Vec<RowSource>)>> {
    let shards = base.settings().shards;
    if shards == 1 {
        return Ok(vec![(ShardBatch::new(0, vec![rows]), sources)]);
    }
    let indices_by_shard = route(base, shards, offset_ranges, &rows, &sources)?;
    let mut parts = Vec::with_capacity(indices_by_shard.len());
    for (shard, indices) in indices_by_shard.into_iter().enumerate() {
        let mut part = ShardBatch::empty(shard);
        if !indices.is_empty() {
            part.batches = vec![take_record_batch(&rows, &indices)?];
        }
        let own_sources = indices.values().iter().map(|row| sources[*row as usize]);
        parts.push((part, own_sources.collect()));
    }
    Ok(parts)
}

/// A record that is read again must reach the shard that knows whether it has it. So stored applied
/// offsets depend on this function, and it must never change.
pub fn route_by_partition<'a>(
    of_rows: impl Iterator<Item = &'a TopicPartition>,
    shards: u32,
) -> Vec<UInt32Array> {
    let mut indices = vec![Vec::new(); shards as usize];
    for (TopicPartition { topic, partition }, row) in of_rows.zip(0..) {
        let hash = xxh3_64(topic.as_bytes()).wrapping_add(*partition as u64);
        indices[(hash % u64::from(shards)) as usize].push(row);
    }
    indices.into_iter().map(UInt32Array::from).collect()
}
