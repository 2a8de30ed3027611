//! Metadata requests to the brokers: which topics exist, and where their partitions begin and end.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::{Offset, TopicPartitionList};

use super::client::{Callbacks, create_consumer, serve_callbacks};
use super::native::{Described, Topic, describe};
use crate::Error;
use crate::config::{Settings, Subscription};

const TIMEOUT: Duration = Duration::from_secs(4);

/// An offset for each topic and partition.
pub(crate) type Offsets = HashMap<(String, i32), i64>;

/// Which offset of a partition to look up.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum OffsetSpec {
    Earliest,
    /// After the last record that no open transaction holds back.
    Latest,
    /// The first record at or after this many milliseconds since 1970.
    Time(i64),
}

impl FromStr for OffsetSpec {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match (text, chrono::DateTime::parse_from_rfc3339(text)) {
            ("earliest", _) => Ok(Self::Earliest),
            ("latest", _) => Ok(Self::Latest),
            (_, Ok(time)) => Ok(Self::Time(time.timestamp_millis().max(0))),
            _ => Err("must be \"earliest\", \"latest\" or a time such as \"2025-03-04T12:00:00Z\""),
        }
    }
}

/// A client outside the consumer group, so that it works while the source is paused.
pub(crate) struct Brokers(Arc<BaseConsumer<Callbacks>>);

impl Brokers {
    pub(crate) fn new(settings: &Settings) -> Result<Self, String> {
        let mut config = settings.client.clone();
        config.remove("group.id").remove("group.instance.id");
        let consumer = create_consumer(&config, Callbacks::new(settings), &settings.secrets)?;
        Ok(Self(consumer.into()))
    }

    /// The existing topics that the source reads, by name.
    pub(crate) async fn topics(&self, settings: &Settings) -> Result<Described, Error> {
        let mut names = match &settings.subscription {
            Subscription::Topics(names) => names.clone(),
            Subscription::Pattern(_) => self.ask(all_topic_names).await?,
        };
        names.retain(|name| settings.table_of(name).is_some());
        names.sort();
        names.dedup();
        self.describe(names).await
    }

    pub(crate) async fn describe(&self, names: Vec<String>) -> Result<Described, Error> {
        self.ask(move |client| describe(client.client(), &names, TIMEOUT))
            .await
    }

    pub(crate) async fn topic_offsets(
        &self,
        topic: &Topic,
        spec: OffsetSpec,
    ) -> Result<Offsets, Error> {
        self.offsets(std::slice::from_ref(topic), spec).await
    }

    /// The offset of `spec` in every partition of these topics.
    pub(crate) async fn offsets(
        &self,
        topics: &[Topic],
        spec: OffsetSpec,
    ) -> Result<Offsets, Error> {
        let topics = topics.to_vec();
        self.ask(move |client| {
            // A partition with no record after the time has no offset for it, so its end is used. The end
            // is requested first, so that a record which arrives between the two requests is not skipped.
            let mut offsets = Offsets::new();
            let questions: &[Offset] = match spec {
                OffsetSpec::Earliest => &[Offset::Beginning],
                OffsetSpec::Latest => &[Offset::End],
                OffsetSpec::Time(millis) => &[Offset::End, Offset::Offset(millis)],
            };
            for question in questions {
                let listed = list_offsets(client, &topics, *question);
                offsets.extend(listed.map_err(|error| error.to_string())?);
            }
            let expected: i32 = topics.iter().map(|topic| topic.partitions).sum();
            (offsets.len() == expected as usize)
                .then_some(offsets)
                .ok_or_else(|| "a partition has no leader".into())
        })
        .await
    }

    async fn ask<T: Send + 'static>(
        &self,
        question: impl FnOnce(&BaseConsumer<Callbacks>) -> Result<T, String> + Send + 'static,
    ) -> Result<T, Error> {
        let client = self.0.clone();
        let asking = tokio::task::spawn_blocking(move || {
            serve_callbacks(&client);
            let answer = question(&client);
            serve_callbacks(&client);
            client.context().explain(answer)
        });
        let answer = asking.await.map_err(|crash| crash.to_string()).flatten();
        answer.map_err(|failure| Error::Upstream(format!("Kafka: {failure}")))
    }
}

/// The earliest and latest offset that the brokers hold for each partition.
pub(crate) struct Bounds {
    earliest: Offsets,
    latest: Offsets,
}

impl Bounds {
    pub(crate) async fn read(brokers: &Brokers, topics: &[Topic]) -> Result<Self, Error> {
        Ok(Self {
            earliest: brokers.offsets(topics, OffsetSpec::Earliest).await?,
            latest: brokers.offsets(topics, OffsetSpec::Latest).await?,
        })
    }

    pub(crate) fn of(&self, topic: &Topic, partition: i32) -> RangeInclusive<i64> {
        let key = (topic.name.clone(), partition);
        let find = |offsets: &Offsets| offsets.get(&key).copied().unwrap_or(0);
        find(&self.earliest)..=find(&self.latest)
    }
}

fn all_topic_names(client: &BaseConsumer<Callbacks>) -> Result<Vec<String>, String> {
    let metadata = client.fetch_metadata(None, TIMEOUT);
    let metadata = metadata.map_err(|error| error.to_string())?;
    let names = metadata.topics().iter().map(|topic| topic.name().into());
    Ok(names.collect())
}

fn list_offsets(
    client: &BaseConsumer<Callbacks>,
    topics: &[Topic],
    question: Offset,
) -> rdkafka::error::KafkaResult<Offsets> {
    let mut asked = TopicPartitionList::new();
    for topic in topics {
        asked.add_partition_range(&topic.name, 0, topic.partitions - 1);
    }
    let mut offsets = Offsets::new();
    if asked.count() == 0 {
        return Ok(offsets);
    }
    asked.set_all_offsets(question)?;
    for answer in client.offsets_for_times(asked, TIMEOUT)?.elements() {
        answer.error()?;
        if let Offset::Offset(offset) = answer.offset() {
            offsets.insert((answer.topic().into(), answer.partition()), offset);
        }
    }
    Ok(offsets)
}
