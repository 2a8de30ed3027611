//! Holds a partition back at the create of a Debezium change of key, until the matching delete is applied.
//!
//! The two halves come in the order of the source's changes, so partitions never wait for each other in
//! a circle. But a delete may never come: the connector may skip deletes, or the source may have started
//! after it. That is known once the other partitions have been read to their ends.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use memwal_ingest::now_ms;

use super::batch::Batch;
use super::brokers::{Brokers, OffsetSpec, Offsets};
use crate::Result;
use crate::format::message::Message;
use crate::offsets::partition::SourcePartition;

/// How much later than its create a delete may reach its broker.
const GRACE: Duration = Duration::from_secs(30);
/// Bounds a wait, since a partition that is itself held back on another node never reaches its end.
const MAX_WAIT: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(crate) struct Waiting {
    /// The timestamp and offset of each waiting partition's first record.
    heads: BTreeMap<usize, (Option<i64>, i64)>,
    /// The wait of the oldest head, which is the first to be given up.
    oldest: Option<Wait>,
    /// The end offsets of the last wait that exceeded [`MAX_WAIT`]. No create before them waits again.
    given_up: Offsets,
}

struct Wait {
    /// The partition index and offset of the create that waits.
    create: (usize, i64),
    since: Instant,
    /// The end offsets of its topic, read once [`GRACE`] had passed.
    ends: Option<Offsets>,
    /// For how many loads in a row every partition was waiting or at its end. One is not enough, since it
    /// may have just missed a delete that another node applied.
    stuck_rounds: u32,
}

impl Waiting {
    pub(crate) fn partition_indexes(&self) -> Vec<usize> {
        self.heads.keys().copied().collect()
    }

    pub(crate) fn is_overdue(&self, partition_index: usize, message: &Message<'_>) -> bool {
        let create = (partition_index, message.offset);
        let is_stuck = |wait: &Wait| wait.create == create && wait.stuck_rounds > 1;
        let key = (message.topic.to_owned(), message.partition);
        let end = self.given_up.get(&key);
        self.oldest.as_ref().is_some_and(is_stuck) || end.is_some_and(|end| message.offset < *end)
    }

    /// Notes the records that a load has left.
    pub(crate) async fn hold(
        &mut self,
        brokers: &Brokers,
        partitions: &[SourcePartition],
        records: &Batch,
    ) -> Result<()> {
        let mut heads = BTreeMap::new();
        for (index, message) in records.messages(partitions) {
            let head = (message.timestamp_ms, message.offset);
            heads.entry(index).or_insert(head);
        }
        let has_moved = heads != self.heads;
        self.heads = heads;
        let oldest = self.heads.iter().min_by_key(|(_, head)| **head);
        let Some((&index, &(timestamp_ms, offset))) = oldest else {
            self.oldest = None;
            return Ok(());
        };
        self.oldest.take_if(|wait| wait.create != (index, offset));
        let wait = self.oldest.get_or_insert_with(|| Wait {
            create: (index, offset),
            since: Instant::now(),
            ends: None,
            stuck_rounds: 0,
        });

        let age_ms = timestamp_ms.map_or(0, |written| {
            now_ms().saturating_add_signed(written.saturating_neg())
        });
        if wait.ends.is_none() && wait.since.elapsed().max(Duration::from_millis(age_ms)) > GRACE {
            let topic = &partitions[index].topic;
            wait.ends = Some(brokers.topic_offsets(topic, OffsetSpec::Latest).await?);
        }
        if wait.since.elapsed() > MAX_WAIT {
            self.given_up.extend(wait.ends.clone().unwrap_or_default());
        }
        let is_stuck = wait.ends.as_ref().is_some_and(|ends| {
            partitions.iter().enumerate().all(|(index, other)| {
                let end = ends.get(&other.key());
                self.heads.contains_key(&index) || end.is_none_or(|end| other.applied() >= *end)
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
