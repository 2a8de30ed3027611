//! Start offsets: where a table starts reading a topic. They are stored before any record is applied, so
//! that all shards agree on what "latest" meant, whenever a crash comes.

use std::collections::{BTreeMap, BTreeSet};

use memwal_ingest::offsets::AppliedOffset;
use memwal_ingest::{Error, Result, now_ms};
use memwal_storage::TableName;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::plan::SourcePartition;
use super::stored::{Stored, file_name};
use crate::Context;
use crate::source::config::Subscription;
use crate::source::topic_ids::Topic;

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub(crate) struct StartOffsets {
    topic_id: Uuid,
    /// The round of the partitions that are added later. They are read from offset 0.
    first_round: u64,
    partitions: BTreeMap<i32, AppliedOffset>,
}

impl StartOffsets {
    /// Begins a new round, for a topic that is new or was deleted and created again.
    pub(crate) fn new(
        topic_id: Uuid,
        before: Option<&Self>,
        offsets: impl Iterator<Item = (i32, i64)>,
    ) -> Self {
        let round = before.map_or_else(now_ms, Self::next_round);
        let partitions = offsets
            .map(|(partition, next)| (partition, AppliedOffset::at(round, next)))
            .collect();
        Self {
            topic_id,
            first_round: round,
            partitions,
        }
    }

    /// These start offsets, if they belong to the topic `id`. Those stored without a topic id adopt it.
    pub(crate) fn for_topic(&self, id: Uuid) -> Option<Self> {
        (self.topic_id == id || self.topic_id.is_nil()).then(|| Self {
            topic_id: id,
            ..self.clone()
        })
    }

    pub(crate) fn of(&self, partition: i32) -> AppliedOffset {
        self.partitions
            .get(&partition)
            .copied()
            .unwrap_or(AppliedOffset::at(self.first_round, 0))
    }

    pub(crate) fn reset(&mut self, partition: i32, next: i64) {
        self.partitions
            .insert(partition, AppliedOffset::at(self.next_round(), next));
    }

    /// Moves a start offset forwards within its round. False if the partition is in another round.
    fn advance(&mut self, partition: i32, to: AppliedOffset) -> bool {
        let now = self.of(partition);
        if now.round == to.round {
            self.partitions.insert(partition, now.max(to));
        }
        now.round == to.round
    }

    /// Rounds follow the clock so that they also rise across a drop of the table, whose dead letters keep
    /// their applied offsets.
    fn next_round(&self) -> u64 {
        let highest = self
            .partitions
            .values()
            .map(|applied_offset| applied_offset.round)
            .fold(self.first_round, u64::max);
        now_ms().max(highest + 1)
    }
}

impl Context {
    pub(crate) async fn stored_starts(
        &self,
        table: &TableName,
        topic: &str,
    ) -> Result<Stored<StartOffsets>> {
        Stored::read(
            self,
            Some(table),
            &file_name("topic", &self.settings.stored_name(topic)),
        )
        .await
    }

    /// While there is no table to hold applied offsets, the start offset moves past the records that are
    /// done. Read again under other settings, a dead letter could otherwise become a row as well.
    pub(crate) async fn advance_start(
        &self,
        source_partition: &SourcePartition,
        to: AppliedOffset,
    ) -> Result<()> {
        let stored = self
            .stored_starts(&source_partition.table, &source_partition.topic.name)
            .await?;
        let mut starts = stored.value.clone().ok_or(Error::OutOfStep)?;
        if !starts.advance(source_partition.number(), to) {
            return Err(Error::OutOfStep);
        }
        stored.replace(&starts).await
    }

    /// The topics that existed when this subscription first ran. `start` applies only to them: all
    /// records of a topic that appears later came after that start.
    pub(crate) async fn first_topics(&self, existing: &[Topic]) -> Result<BTreeSet<String>> {
        let subscription = match &self.settings.subscription {
            Subscription::Topics(topics) => topics.join(","),
            Subscription::Pattern(pattern) => pattern.to_string(),
        };
        let name = file_name("subscription", &self.settings.stored_name(&subscription));
        self.first_value(
            &name,
            existing.iter().map(|topic| topic.name.clone()).collect(),
        )
        .await
    }

    /// The default group is unique to the data directory. Two servers with different directories
    /// in one group would each get half of the records.
    pub(crate) async fn group(&self) -> Result<String> {
        if let Some(group) = self.settings.client.get("group.id") {
            return Ok(group.into());
        }
        let id = self.first_value("directory-id", Uuid::new_v4()).await?;
        let name = self.settings.name.replace(
            |next: char| !next.is_ascii_alphanumeric() && !"._-".contains(next),
            "_",
        );
        Ok(format!("memwal-{name}-{:08x}", id.as_fields().0))
    }

    async fn first_value<T: Serialize + DeserializeOwned + PartialEq>(
        &self,
        name: &str,
        proposed: T,
    ) -> Result<T> {
        let stored = Stored::read(self, None, name).await?;
        match stored.value {
            Some(value) => Ok(value),
            None => stored.replace(&proposed).await.map(|()| proposed),
        }
    }
}
