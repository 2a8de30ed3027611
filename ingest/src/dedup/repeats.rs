//! Recognises a repeated request before it is decoded. The table may have changed since the first
//! attempt, so decoding it again could judge its rows differently, or change the table back.

use xxhash_rust::xxh3::xxh3_128_with_seed;

use super::idempotency::IdempotencyRecord;
use crate::placement::cluster::{Reply, Task};
use crate::write::route::ShardBatch;
use crate::{Engine, Error, LiveTable, Result};

/// What the shards have of an earlier attempt.
pub(crate) struct Earlier {
    pub(crate) record: IdempotencyRecord,
    /// The stale rows of all parts, if every shard has logged its part.
    pub(crate) stale_if_complete: Option<usize>,
}

impl Engine {
    /// Fails if the key was used for another request.
    ///
    /// The receipt of a backfill that a restore has undone stays in the log. So `offered` then gets a
    /// new key, which every repeat derives in the same way.
    pub(crate) async fn earlier_attempt(
        &self,
        table: &LiveTable,
        offered: &mut IdempotencyRecord,
    ) -> Result<Option<Earlier>> {
        while let Some(earlier) = self.attempt_with_key(table, offered).await? {
            let IdempotencyRecord {
                backfill,
                body,
                parts,
                ..
            } = earlier.record;
            if backfill > 0 && !table.table().refresh().await?.has_backfill(backfill) {
                offered.key = xxh3_128_with_seed(&offered.key.to_le_bytes(), backfill);
                continue;
            }
            if body != offered.body {
                return Err(Error::KeyReused);
            }
            return Ok((parts > 0).then_some(earlier));
        }
        Ok(None)
    }

    async fn attempt_with_key(
        &self,
        table: &LiveTable,
        offered: &IdempotencyRecord,
    ) -> Result<Option<Earlier>> {
        // For each number of shards that the table has had: the receipt, and the parts and stale rows logged.
        let sharding_epochs = table.shared.carried_over.sharding_epochs.iter();
        let mut attempts: Vec<_> = sharding_epochs
            .filter_map(|sharding_epoch| sharding_epoch.request(offered))
            .map(|logged| (logged.record.clone(), logged.shards.len(), logged.stale()))
            .collect();
        let present = self.records_of_shards(table, offered).await?;
        let stale = present.iter().map(|record| record.stale as usize).sum();
        let parts = present.len();
        attempts.extend(
            present
                .into_iter()
                .next()
                .map(|record| (record, parts, stale)),
        );

        let Some((record, ..)) = attempts.first() else {
            return Ok(None);
        };
        let is_complete = attempts
            .iter()
            .any(|(record, logged, _)| (1..=*logged).contains(&(record.parts as usize)));
        Ok(Some(Earlier {
            record: record.clone(),
            stale_if_complete: is_complete.then(|| attempts.iter().map(|(.., stale)| stale).sum()),
        }))
    }

    /// The receipts with this key, that of its home shard first. If that has none, neither have the others.
    async fn records_of_shards(
        &self,
        table: &LiveTable,
        offered: &IdempotencyRecord,
    ) -> Result<Vec<IdempotencyRecord>> {
        let home = offered.home(table.routed_shards() as u32);
        let mut records = self.recall(table, vec![home], offered).await?;
        if records.iter().any(|record| record.parts != 1) {
            let others = (0..table.routed_shards()).filter(|shard| *shard != home);
            records.extend(self.recall(table, others.collect(), offered).await?);
        }
        Ok(records)
    }

    async fn recall(
        &self,
        table: &LiveTable,
        shards: Vec<usize>,
        offered: &IdempotencyRecord,
    ) -> Result<Vec<IdempotencyRecord>> {
        let Some(cluster) = &self.cluster else {
            return Ok(shards
                .into_iter()
                .filter_map(|shard| table.record_of(shard, offered))
                .collect());
        };
        let tasks = shards
            .into_iter()
            .map(|shard| (ShardBatch::empty(shard), Task::Recall(offered.clone())));
        let fingerprint = table.table().base().fingerprint();
        let replies = Box::pin(self.route(
            &**cluster,
            table,
            fingerprint,
            tasks.collect(),
            Default::default(),
        ))
        .await?;
        let found = replies.into_iter().filter_map(|reply| match reply {
            Reply::Recalled(record) => record,
            _ => None,
        });
        Ok(found.collect())
    }
}

impl LiveTable {
    pub(crate) fn record_of(
        &self,
        shard: usize,
        offered: &IdempotencyRecord,
    ) -> Option<IdempotencyRecord> {
        self.shared
            .records
            .lock()
            .find(offered)?
            .of_shard(shard as u32)
    }
}
