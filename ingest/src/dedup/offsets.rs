//! How far a shard has applied each Kafka partition. There is no I/O here.
//!
//! A partition's records spread over all shards, and each logs its new applied offset with its rows. So
//! any batch can be sent again, by anyone, at any time: a shard takes only the rows at or past that
//! offset, and refuses a batch that would leave a gap or that dates from before a reset.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub struct TopicPartition {
    pub topic: String,
    pub partition: i32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub struct AppliedOffset {
    /// Rises with every reset. Offsets of different rounds have nothing to do with each other.
    pub round: u64,
    /// The first offset that is not applied.
    pub next: i64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last: Option<Witness>,
}

/// The last record that was applied. A source compares it with the broker's log, to notice a truncation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub struct Witness {
    pub offset: i64,
    pub digest: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub leader_epoch: Option<i32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timestamp_ms: Option<i64>,
    /// Identifies the settings with which the record's batch was decoded.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub decoding: Option<u64>,
}

impl AppliedOffset {
    pub const fn at(round: u64, next: i64) -> Self {
        Self {
            round,
            next,
            last: None,
        }
    }
}

/// The offsets of one partition that a batch accounts for, whether or not they hold rows.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct OffsetRange {
    pub partition: TopicPartition,
    /// Where this round starts. It is the applied offset of a shard that has seen nothing of the round.
    pub start: AppliedOffset,
    pub offsets: std::ops::Range<i64>,
    #[serde(default)]
    pub last: Option<Witness>,
}

/// The record that a row came from.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct RowSource {
    /// An index into the batch's offset ranges.
    #[serde(rename = "span")]
    pub range_index: u32,
    pub offset: i64,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(
    from = "Vec<(TopicPartition, AppliedOffset)>",
    into = "Vec<(TopicPartition, AppliedOffset)>"
)]
pub struct AppliedOffsets(BTreeMap<TopicPartition, AppliedOffset>);

impl AppliedOffsets {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn extend(&mut self, newer: Self) {
        self.0.extend(newer.0);
    }

    /// Whether none of these is behind its partition's offset in `earlier`.
    pub(crate) fn follow(&self, earlier: &Self) -> bool {
        let position = |offset: AppliedOffset| (offset.round, offset.next);
        self.iter().all(|(partition, offset)| {
            Some(position(*offset)) >= earlier.stored(partition).map(position)
        })
    }

    /// Whether these have every partition of `other`, at least as far along.
    pub(crate) fn cover(&self, other: &Self) -> bool {
        let has = |(partition, _)| self.stored(partition).is_some();
        other.iter().all(has) && self.follow(other)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&TopicPartition, &AppliedOffset)> {
        self.0.iter()
    }

    pub fn retain(&mut self, is_wanted: impl Fn(&TopicPartition, AppliedOffset) -> bool) {
        self.0
            .retain(|partition, applied_offset| is_wanted(partition, *applied_offset));
    }

    pub fn stored(&self, partition: &TopicPartition) -> Option<AppliedOffset> {
        self.0.get(partition).copied()
    }

    /// The effective applied offset, for a sender whose round began at `start`.
    pub fn get(&self, partition: &TopicPartition, start: AppliedOffset) -> AppliedOffset {
        start.max(self.stored(partition).unwrap_or(start))
    }

    /// For each offset range, the first offset that is new to the shard, or `None` if the batch is
    /// refused. `pending_delta` holds the offsets that earlier writes of the group have advanced, and
    /// gains this batch's.
    pub fn admit(&self, ranges: &[OffsetRange], pending_delta: &mut Self) -> Option<Vec<i64>> {
        let mut current = Vec::with_capacity(ranges.len());
        for range in ranges {
            let stored = self.get(&range.partition, range.start);
            let applied = pending_delta.get(&range.partition, stored);
            if applied.round != range.start.round || range.offsets.start > applied.next {
                return None;
            }
            current.push(applied);
        }
        for (range, applied) in ranges.iter().zip(&current) {
            if range.offsets.end > applied.next {
                let moved = AppliedOffset {
                    round: applied.round,
                    next: range.offsets.end,
                    last: range.last.or(applied.last),
                };
                pending_delta.0.insert(range.partition.clone(), moved);
            }
        }
        Some(current.iter().map(|applied| applied.next).collect())
    }
}

/// Where reading must resume, in the round that began at `start`, for no shard to miss a record.
pub fn lowest(
    of_shards: &[AppliedOffsets],
    partition: &TopicPartition,
    start: AppliedOffset,
) -> AppliedOffset {
    let applied = of_shards.iter().map(|shard| shard.get(partition, start));
    applied.min().unwrap_or(start)
}

/// How far the shard that is furthest ahead has come in the round that began at `start`, or in a later one.
pub fn highest(
    of_shards: &[AppliedOffsets],
    partition: &TopicPartition,
    start: AppliedOffset,
) -> AppliedOffset {
    let applied = of_shards.iter().map(|shard| shard.get(partition, start));
    applied.max().unwrap_or(start)
}

impl From<Vec<(TopicPartition, AppliedOffset)>> for AppliedOffsets {
    fn from(applied_offsets: Vec<(TopicPartition, AppliedOffset)>) -> Self {
        Self(applied_offsets.into_iter().collect())
    }
}

impl From<AppliedOffsets> for Vec<(TopicPartition, AppliedOffset)> {
    fn from(applied_offsets: AppliedOffsets) -> Self {
        applied_offsets.0.into_iter().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn offer(
        applied_offsets: &mut AppliedOffsets,
        round: u64,
        offsets: std::ops::Range<i64>,
    ) -> Option<i64> {
        let partition = TopicPartition {
            topic: "t".into(),
            partition: 0,
        };
        let offset_range = OffsetRange {
            partition,
            start: AppliedOffset::at(round, 10),
            offsets,
            last: None,
        };
        let mut pending_delta = AppliedOffsets::default();
        let firsts = applied_offsets.admit(&[offset_range], &mut pending_delta);
        applied_offsets.extend(pending_delta);
        firsts.map(|firsts| firsts[0])
    }

    #[test]
    fn a_repeat_adds_only_what_is_past_the_applied_offset() {
        let mut applied_offsets = AppliedOffsets::default();
        assert_eq!(offer(&mut applied_offsets, 1, 10..20), Some(10));
        assert_eq!(offer(&mut applied_offsets, 1, 10..15), Some(20));
        assert_eq!(offer(&mut applied_offsets, 1, 15..30), Some(20));
        assert_eq!(offer(&mut applied_offsets, 1, 30..31), Some(30));
    }

    #[test]
    fn a_shard_that_lacks_a_partitions_first_batch_does_not_cover_one_that_has_it() {
        let (mut with, without) = (AppliedOffsets::default(), AppliedOffsets::default());
        offer(&mut with, 1, 10..20);
        assert!(with.cover(&without) && !without.cover(&with));
    }

    #[test]
    fn a_gap_is_refused_and_moves_nothing() {
        let mut applied_offsets = AppliedOffsets::default();
        assert_eq!(offer(&mut applied_offsets, 1, 11..20), None);
        assert!(applied_offsets.is_empty());
    }

    #[test]
    fn a_reset_starts_over_and_shuts_out_the_old_round() {
        let mut applied_offsets = AppliedOffsets::default();
        offer(&mut applied_offsets, 1, 10..50);
        assert_eq!(offer(&mut applied_offsets, 2, 10..12), Some(10));
        assert_eq!(offer(&mut applied_offsets, 1, 10..60), None);
    }
}
