//! The records of the partitions that wait, at the create of a change of key, for its delete.
//!
//! The two halves come in the order of the source's changes, so partitions never wait for each other in
//! a circle. But a delete may never come: the connector may skip deletes, or the source may have started
//! after it. That is known once the other partitions have been read to their ends.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use memwal_ingest::{Result, now_ms};

use super::batch::Batch;
use super::brokers::{OffsetSpec, Offsets};
use crate::Context;
use crate::format::message::Message;
use crate::offsets::plan::SourcePartition;

/// How much later than its create a delete may reach its broker.
const GRACE: Duration = Duration::from_secs(30);
/// A partition that waits on another node never reaches its end.
const MAX_WAIT: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(crate) struct Waiting {
    /// What a waiting lane had in the batches so far. Once that is much, it is no longer fetched.
    pub(crate) records: Batch,
    /// The first record of each waiting lane: its timestamp and its offset.
    heads: BTreeMap<usize, (Option<i64>, i64)>,
    /// The oldest of the heads, which is the first to give up.
    oldest: Option<Wait>,
    /// The ends as of the last wait that took the longest allowed. No create before them waits again.
    given_up: Offsets,
}

struct Wait {
    source_partition: usize,
    offset: i64,
    since: Instant,
    /// Those of its topic, once the grace was over.
    ends: Option<Offsets>,
    /// How many rounds in a row no lane has had anything to go on with. The first may have just missed
    /// the work of another node.
    stuck_rounds: u32,
}

impl Waiting {
    pub(crate) fn source_partitions(&self) -> Vec<usize> {
        self.heads.keys().copied().collect()
    }

    pub(crate) fn is_overdue(&self, source_partition: usize, message: &Message<'_>) -> bool {
        let is_stuck = |wait: &Wait| {
            (wait.source_partition, wait.offset) == (source_partition, message.offset)
                && wait.stuck_rounds > 1
        };
        let end = self
            .given_up
            .get(&(message.topic.into(), message.partition));
        self.oldest.as_ref().is_some_and(is_stuck) || end.is_some_and(|end| message.offset < *end)
    }

    /// Takes what a round of loading has left. `applied` says how far a lane has come.
    pub(crate) async fn hold(
        &mut self,
        context: &Context,
        source_partitions: &[SourcePartition],
        records: Batch,
        applied: impl Fn(usize) -> i64,
    ) -> Result<()> {
        let mut heads = BTreeMap::new();
        for (source_partition, message) in records.messages(source_partitions) {
            heads
                .entry(source_partition)
                .or_insert((message.timestamp_ms, message.offset));
        }
        let has_moved = heads != self.heads;
        (self.records, self.heads) = (records, heads);
        let Some((&source_partition, &(timestamp_ms, offset))) =
            self.heads.iter().min_by_key(|(_, head)| **head)
        else {
            self.oldest = None;
            return Ok(());
        };
        self.oldest
            .take_if(|wait| (wait.source_partition, wait.offset) != (source_partition, offset));
        let new = || Wait {
            source_partition,
            offset,
            since: Instant::now(),
            ends: None,
            stuck_rounds: 0,
        };
        let (wait, topic) = (
            self.oldest.get_or_insert_with(new),
            &source_partitions[source_partition].topic,
        );

        let age_ms = timestamp_ms.map_or(0, |written| {
            now_ms().saturating_add_signed(written.saturating_neg())
        });
        if wait.ends.is_none() && wait.since.elapsed().max(Duration::from_millis(age_ms)) > GRACE {
            wait.ends = Some(
                context
                    .brokers
                    .offsets(std::slice::from_ref(topic), OffsetSpec::Latest)
                    .await?,
            );
        }
        if wait.since.elapsed() > MAX_WAIT {
            self.given_up.extend(wait.ends.clone().unwrap_or_default());
        }
        let is_stuck = wait.ends.as_ref().is_some_and(|ends| {
            source_partitions.iter().enumerate().all(|(index, other)| {
                let end = ends.get(&(other.topic.name.clone(), other.number()));
                self.heads.contains_key(&index) || end.is_none_or(|end| applied(index) >= *end)
            })
        });
        wait.stuck_rounds = if is_stuck && !has_moved {
            wait.stuck_rounds + 1
        } else {
            0
        };
        Ok(())
    }
}
