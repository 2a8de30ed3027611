//! Reads chosen offsets again, with a consumer outside the group. Every call blocks.

use std::ops::Range;
use std::time::{Duration, Instant};

use memwal_ingest::offsets::Witness;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaError;
use rdkafka::message::BorrowedMessage;
use rdkafka::{Message as _, Offset, TopicPartitionList};

use super::batch::Batch;
use super::client::{Callbacks, create_consumer, serve_callbacks};
use crate::config::Settings;
use crate::format::message::Message;
use crate::{Error, Result};

const MAX_SILENCE: Duration = Duration::from_secs(30);
const POLL_WAIT: Duration = Duration::from_millis(100);

pub(crate) struct Fetcher(BaseConsumer<Callbacks>);

impl Fetcher {
    /// librdkafka needs a group's id even to be assigned a partition. The group is not joined.
    pub(crate) fn new(settings: &Settings, group: &str) -> Result<Self> {
        let mut config = settings.client.clone();
        config.set("group.id", group).remove("group.instance.id");
        config
            .set("enable.partition.eof", "true")
            .set("fetch.wait.max.ms", "10");
        let consumer = create_consumer(&config, Callbacks::new(settings), &settings.secrets);
        let consumer = consumer.map_err(Error::Halted)?;
        serve_callbacks(&consumer);
        Ok(Self(consumer))
    }

    /// Visits the records at these offsets. It reads one partition, since librdkafka does not say which
    /// topic has reached its end.
    fn read(
        &self,
        topic: &str,
        partition: i32,
        offsets: Range<i64>,
        mut visit: impl FnMut(&BorrowedMessage<'_>) -> Result<()>,
    ) -> Result<()> {
        let mut assigned = TopicPartitionList::new();
        assigned
            .add_partition_offset(topic, partition, Offset::Offset(offsets.start))
            .and_then(|()| self.0.assign(&assigned))
            .map_err(Error::Client)?;
        let mut heard = Instant::now();
        loop {
            match self.0.poll(POLL_WAIT) {
                Some(Ok(record)) => {
                    if offsets.contains(&record.offset()) {
                        visit(&record)?;
                    }
                    if record.offset() + 1 >= offsets.end {
                        break;
                    }
                    heard = Instant::now();
                }
                Some(Err(KafkaError::PartitionEOF(_))) => break,
                Some(Err(error)) => return Err(Error::Client(error)),
                None if heard.elapsed() > MAX_SILENCE => {
                    let problem = format!("Kafka: topic `{topic}` does not answer");
                    return Err(Error::Upstream(problem));
                }
                None => {}
            }
        }
        // It would otherwise go on fetching.
        self.0.unassign().map_err(Error::Client)
    }

    /// Reads the records at these offsets into batches of about `batch_bytes`.
    pub(crate) fn read_batches(
        &self,
        topic: &str,
        partition: i32,
        offsets: Range<i64>,
        batch_bytes: usize,
        mut visit: impl FnMut(Batch) -> Result<()>,
    ) -> Result<()> {
        let mut batch = Batch::default();
        self.read(topic, partition, offsets, |record| {
            batch.push_polled(0, Message::polled(record), record);
            match batch.size_bytes() >= batch_bytes {
                true => visit(std::mem::take(&mut batch)),
                false => Ok(()),
            }
        })?;
        visit(batch)
    }

    /// The last record before `end`. It searches backwards, in ranges that double.
    pub(crate) fn last_before(
        &self,
        topic: &str,
        partition: i32,
        mut end: i64,
    ) -> Result<Option<Witness>> {
        let held = self.0.fetch_watermarks(topic, partition, MAX_SILENCE);
        let (earliest, _) = held.map_err(Error::Client)?;
        let (mut last, mut length) = (None, 64);
        while last.is_none() && end > earliest {
            let start = earliest.max(end - length);
            self.read(topic, partition, start..end, |record| {
                last = Some(Message::polled(record).witness());
                Ok(())
            })?;
            (end, length) = (start, length * 2);
        }
        Ok(last)
    }
}
