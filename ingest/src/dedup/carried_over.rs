//! The deduplication state that is carried over from one sharding epoch to the next. There is no I/O here.
//!
//! After a crash, a request or a batch of records may have reached only some shards. A repeat must add
//! exactly the rest, but the new shards divide the keys differently. So a repeat's rows are first routed
//! as in the old epoch, and those that their old shard had logged are left out.

use std::collections::{BTreeSet, HashMap};

use serde::{Deserialize, Serialize};

use super::deletes::Delete;
use super::idempotency::{IdempotencyRecord, LoggedRequest, last_backfill};
use super::offsets::{AppliedOffset, AppliedOffsets, OffsetRange, TopicPartition};

#[derive(Debug, Default, Deserialize, Serialize)]
pub(crate) struct CarriedOver {
    /// What every old shard had applied. The new ones start from here.
    #[serde(rename = "marks")]
    pub(crate) applied_offsets: AppliedOffsets,
    pub(crate) deletes: Vec<Delete>,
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
        deletes: Vec<Delete>,
        now_ms: u64,
    ) -> Self {
        let partitions: BTreeSet<_> = applied_offsets
            .iter()
            .flat_map(AppliedOffsets::iter)
            .map(|(partition, _)| partition)
            .collect();
        let lowest = |partition: &TopicPartition| {
            Some((
                partition.clone(),
                applied_offsets
                    .iter()
                    .map(|applied_offsets| applied_offsets.stored(partition))
                    .min()??,
            ))
        };
        let common = AppliedOffsets::from(
            partitions
                .into_iter()
                .filter_map(lowest)
                .collect::<Vec<_>>(),
        );
        sharding_epochs.push(ShardingEpoch {
            ahead: applied_offsets,
            records,
        });
        for sharding_epoch in &mut sharding_epochs {
            sharding_epoch
                .records
                .retain(|_, logged| logged.record.is_valid_at(now_ms));
            sharding_epoch.ahead.iter_mut().for_each(|applied_offsets| {
                applied_offsets.retain(|partition, applied_offset| {
                    Some(applied_offset) > common.stored(partition)
                })
            });
        }
        sharding_epochs.retain(|sharding_epoch| {
            !sharding_epoch.records.is_empty()
                || sharding_epoch
                    .ahead
                    .iter()
                    .any(|applied_offsets| !applied_offsets.is_empty())
        });
        Self {
            applied_offsets: common,
            deletes,
            sharding_epochs,
        }
    }
}

impl ShardingEpoch {
    pub(crate) fn shards(&self) -> u32 {
        self.ahead.len() as u32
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
    pub(crate) fn first_new(&self, offset_ranges: &[OffsetRange]) -> Option<Vec<Vec<i64>>> {
        let first =
            |applied_offsets: &AppliedOffsets, offset_range: &OffsetRange| match applied_offsets
                .stored(&offset_range.partition)
            {
                Some(AppliedOffset { round, next, .. }) if round == offset_range.start.round => {
                    next.max(offset_range.offsets.start)
                }
                _ => offset_range.offsets.start,
            };
        let is_ahead = |applied_offsets: &AppliedOffsets| {
            offset_ranges.iter().any(|offset_range| {
                first(applied_offsets, offset_range) > offset_range.offsets.start
            })
        };
        let of_shard = |applied_offsets: &AppliedOffsets| {
            offset_ranges
                .iter()
                .map(|offset_range| first(applied_offsets, offset_range))
                .collect()
        };
        self.ahead
            .iter()
            .any(is_ahead)
            .then(|| self.ahead.iter().map(of_shard).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn partition() -> TopicPartition {
        TopicPartition {
            topic: "t".into(),
            partition: 0,
        }
    }

    fn inherit(sharding_epochs: Vec<ShardingEpoch>, nexts: &[i64]) -> CarriedOver {
        let applied_offsets = nexts
            .iter()
            .map(|next| vec![(partition(), AppliedOffset::at(1, *next))].into());
        CarriedOver::new(
            sharding_epochs,
            applied_offsets.collect(),
            HashMap::new(),
            Vec::new(),
            0,
        )
    }

    #[test]
    fn a_shard_that_was_ahead_is_remembered_until_all_have_passed_it() {
        let first = inherit(Vec::new(), &[10, 30]);
        assert_eq!(
            first
                .applied_offsets
                .stored(&partition())
                .map(|applied_offset| applied_offset.next),
            Some(10)
        );
        let offset_range = |round| {
            [OffsetRange {
                partition: partition(),
                start: AppliedOffset::at(round, 0),
                offsets: 10..40,
                last: None,
            }]
        };
        assert_eq!(
            first.sharding_epochs[0].first_new(&offset_range(1)),
            Some(vec![vec![10], vec![30]])
        );
        assert_eq!(first.sharding_epochs[0].first_new(&offset_range(2)), None);

        let second = inherit(first.sharding_epochs, &[20, 20, 20]);
        assert_eq!(
            second
                .sharding_epochs
                .iter()
                .map(ShardingEpoch::shards)
                .collect::<Vec<_>>(),
            [2]
        );
        assert!(
            inherit(second.sharding_epochs, &[30])
                .sharding_epochs
                .is_empty()
        );
    }
}
