//! Recognises a repeated request before it is decoded. The table may have changed since the first
//! attempt, so decoding it again could accept or reject other rows, or change the table back.

use super::idempotency::{Deletions, IdempotencyRecord};
use crate::{Catalog, Error, LiveTable, Result};

/// What the shards have of an earlier attempt.
pub(crate) struct Earlier {
    pub(crate) record: IdempotencyRecord,
    /// The stale rows of all parts, if every shard has logged its part.
    pub(crate) stale_if_complete: Option<usize>,
    pub(crate) deletions: Deletions,
}

/// Fails if the key was used for another request.
///
/// If a restore has undone a backfill, its idempotency record stays in the log. `offered` is then marked
/// to take its place.
pub(crate) async fn earlier_attempt(
    catalog: &Catalog,
    table: &LiveTable,
    offered: &mut IdempotencyRecord,
) -> Result<Option<Earlier>> {
    while let Some(earlier) = attempt_with_key(catalog, table, offered).await? {
        let (first, backfill) = (&earlier.record, earlier.record.backfill);
        if backfill > 0 && !table.table().refresh().await?.has_backfill(backfill) {
            offered.undone_backfill = backfill;
            // The later record of a key replaces the earlier, whichever node's clock gave its time.
            offered.at_ms = offered.at_ms.max(first.at_ms + 1);
            continue;
        }
        if first.body != offered.body {
            return Err(Error::KeyReused);
        }
        return Ok((first.parts > 0).then_some(earlier));
    }
    Ok(None)
}

async fn attempt_with_key(
    catalog: &Catalog,
    table: &LiveTable,
    offered: &IdempotencyRecord,
) -> Result<Option<Earlier>> {
    // For each sharding epoch: the idempotency record, the number of parts logged, and their stale rows.
    let mut attempts: Vec<_> = table
        .past_sharding_epochs()
        .iter()
        .filter_map(|past| past.request(offered))
        .map(|logged| (logged.record.clone(), logged.shards.len(), logged.stale()))
        .collect();
    let present = records_of_shards(catalog, table, offered).await?;
    let stale = present.iter().map(|record| record.stale as usize).sum();
    let (parts, deletions) = (present.len(), deletions_of(table, offered, &present));
    if let Some(record) = present.into_iter().next() {
        attempts.push((record, parts, stale));
    }

    let Some((record, ..)) = attempts.first() else {
        return Ok(None);
    };
    let is_complete = attempts
        .iter()
        .any(|(record, logged, _)| (1..=*logged).contains(&(record.parts as usize)));
    Ok(Some(Earlier {
        record: record.clone(),
        stale_if_complete: is_complete.then(|| attempts.iter().map(|(.., stale)| stale).sum()),
        deletions,
    }))
}

/// The sum over the request's records in the `present` shards, and in those from before a resharding.
pub(crate) fn deletions_of<'a>(
    table: &LiveTable,
    offered: &IdempotencyRecord,
    present: impl IntoIterator<Item = &'a IdempotencyRecord>,
) -> Deletions {
    let epochs = table.past_sharding_epochs().iter();
    let past = epochs.filter_map(|past| Some(past.request(offered)?.deletions()));
    past.chain(present.into_iter().map(|record| record.deletions))
        .sum()
}

/// The shards' records of this key, the home shard's first. That shard logs first, so if it has none, no
/// other has.
async fn records_of_shards(
    catalog: &Catalog,
    table: &LiveTable,
    offered: &IdempotencyRecord,
) -> Result<Vec<IdempotencyRecord>> {
    let placement = catalog.placement();
    let home = offered.home(table.routed_shards() as u32);
    let mut records = placement
        .recall(catalog, table, vec![home], offered)
        .await?;
    if records.iter().any(|record| record.parts != 1) {
        let others = (0..table.routed_shards()).filter(|shard| *shard != home);
        let others = others.collect();
        records.extend(placement.recall(catalog, table, others, offered).await?);
    }
    Ok(records)
}

/// The record that a shard of this process has under the key of `offered`.
pub(crate) fn record_of(
    table: &LiveTable,
    shard: usize,
    offered: &IdempotencyRecord,
) -> Option<IdempotencyRecord> {
    let records = table.shared.records.lock();
    records.find(offered)?.of_shard(shard as u32)
}
