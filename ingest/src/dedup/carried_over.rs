//! The deduplication state that is carried over from one sharding epoch to the next. There is no I/O here.
//!
//! After a crash, a request or a batch of records may have reached only some shards. A repeat must add
//! exactly the rest, but the new shards divide the keys differently. So a repeat's rows are first routed
//! as in the old epoch, and those that their old shard had logged are left out.

use std::collections::{BTreeSet, HashMap};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::deletes::{CarriedDeletes, Delete};
use super::idempotency::{IdempotencyRecord, LoggedRequest, last_backfill};
use super::offsets::{AppliedOffsets, OffsetRange, TopicPartition};

#[derive(Debug, Default, Deserialize, Serialize)]
pub(crate) struct CarriedOver {
    /// What every old shard had applied. The new ones start from here.
    #[serde(rename = "marks")]
    pub(crate) applied_offsets: AppliedOffsets,
    pub(crate) deletes: Vec<Delete>,
    /// The state directory that has the remembered deletes, if they were too many to list.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) delete_file: Option<Uuid>,
    #[serde(rename = "eras")]
    pub(crate) sharding_epochs: Vec<ShardingEpoch>,
}

/// What the shards of one past sharding epoch had applied.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct ShardingEpoch {
    /// By shard, the applied offsets that were ahead of some other shard's.
    ahead: Vec<AppliedOffsets>,
    #[serde(rename = "receipts")]
    records: HashMap<u128, LoggedRequest>,
}

impl CarriedOver {
    /// Ends the current sharding epoch. `applied_offsets` has an element for each of its shards.
    pub(crate) fn new(
        mut sharding_epochs: Vec<ShardingEpoch>,
        applied_offsets: Vec<AppliedOffsets>,
        records: HashMap<u128, LoggedRequest>,
        (deletes, delete_file): CarriedDeletes,
        now_ms: u64,
    ) -> Self {
        let common = applied_by_all(&applied_offsets);
        sharding_epochs.push(ShardingEpoch {
            ahead: applied_offsets,
            records,
        });
        sharding_epochs.retain_mut(|ShardingEpoch { ahead, records }| {
            records.retain(|_, logged| logged.record.is_valid_at(now_ms));
            for of_shard in ahead.iter_mut() {
                of_shard.retain(|partition, applied| Some(applied) > common.stored(partition));
            }
            !records.is_empty() || !ahead.iter().all(AppliedOffsets::is_empty)
        });
        Self {
            applied_offsets: common,
            deletes,
            delete_file,
            sharding_epochs,
        }
    }
}

/// The lowest offset of each partition that every shard has an offset for.
fn applied_by_all(of_shards: &[AppliedOffsets]) -> AppliedOffsets {
    let all = of_shards.iter().flat_map(AppliedOffsets::iter);
    let partitions: BTreeSet<_> = all.map(|(partition, _)| partition).collect();
    let lowest = |partition: &TopicPartition| {
        let stored = of_shards.iter().map(|shard| shard.stored(partition));
        Some((partition.clone(), stored.min()??))
    };
    let common: Vec<_> = partitions.into_iter().filter_map(lowest).collect();
    common.into()
}

impl ShardingEpoch {
    pub(crate) fn shards(&self) -> u32 {
        self.ahead.len() as u32
    }

    pub(crate) fn ahead(&self) -> &[AppliedOffsets] {
        &self.ahead
    }

    pub(crate) fn last_backfill(&self) -> u64 {
        last_backfill(&self.records)
    }

    pub(crate) fn request(&self, offered: &IdempotencyRecord) -> Option<&LoggedRequest> {
        self.records
            .get(&offered.key)
            .filter(|logged| logged.record.binds(offered))
    }

    /// For each shard, and in it for each offset range, the first offset that it had not applied. `None`
    /// if no shard had applied any of these.
    pub(crate) fn first_new(&self, ranges: &[OffsetRange]) -> Option<Vec<Vec<i64>>> {
        let first =
            |shard: &AppliedOffsets, range: &OffsetRange| match shard.stored(&range.partition) {
                Some(applied) if applied.round == range.start.round => {
                    applied.next.max(range.offsets.start)
                }
                _ => range.offsets.start,
            };
        let is_ahead = |shard: &AppliedOffsets| {
            ranges
                .iter()
                .any(|range| first(shard, range) > range.offsets.start)
        };
        let of_shard =
            |shard: &AppliedOffsets| ranges.iter().map(|range| first(shard, range)).collect();
        let is_any_ahead = self.ahead.iter().any(is_ahead);
        is_any_ahead.then(|| self.ahead.iter().map(of_shard).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::offsets::AppliedOffset;

    fn partition() -> TopicPartition {
        TopicPartition {
            topic: "t".into(),
            partition: 0,
        }
    }

    fn inherit(past: Vec<ShardingEpoch>, nexts: &[i64]) -> CarriedOver {
        let of_shard = |next: &i64| vec![(partition(), AppliedOffset::at(1, *next))].into();
        let applied_offsets = nexts.iter().map(of_shard).collect();
        CarriedOver::new(past, applied_offsets, HashMap::new(), Default::default(), 0)
    }

    #[test]
    fn a_shard_that_was_ahead_is_remembered_until_all_have_passed_it() {
        let first = inherit(Vec::new(), &[10, 30]);
        let common = first.applied_offsets.stored(&partition());
        assert_eq!(common.map(|applied| applied.next), Some(10));
        let offset_range = |round| {
            [OffsetRange {
                partition: partition(),
                start: AppliedOffset::at(round, 0),
                offsets: 10..40,
                last: None,
            }]
        };
        let first_new = |round| first.sharding_epochs[0].first_new(&offset_range(round));
        assert_eq!(first_new(1), Some(vec![vec![10], vec![30]]));
        assert_eq!(first_new(2), None);

        let second = inherit(first.sharding_epochs, &[20, 20, 20]);
        let shards = second.sharding_epochs.iter().map(ShardingEpoch::shards);
        assert_eq!(shards.collect::<Vec<_>>(), [2]);
        let third = inherit(second.sharding_epochs, &[30]);
        assert!(third.sharding_epochs.is_empty());
    }
}
