//! Membership of the consumer group. The group decides who reads a partition, but never from which offset.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use rdkafka::client::OAuthToken;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext, RebalanceProtocol};
use rdkafka::error::{KafkaError, KafkaResult};
use rdkafka::types::RDKafkaRespErr;
use rdkafka::{ClientContext, Offset, TopicPartitionList};

use super::client::Callbacks;
use crate::format::message::Message;
use crate::offsets::log_check::LogCheck;
use crate::offsets::partition::SourcePartition;

/// Tracks how far each partition has been polled, and resumes there when it is assigned.
pub(crate) struct Member {
    callbacks: Callbacks,
    partitions: Arc<[SourcePartition]>,
    /// The index of each topic's partition 0 in `partitions`. Its other partitions follow in order.
    first_indexes: BTreeMap<String, usize>,
    next_offsets: Vec<AtomicI64>,
    /// Begun when a partition is assigned, and ended when it has been read up to its applied offset.
    checks: Mutex<Vec<Option<LogCheck>>>,
}

impl Member {
    pub(crate) fn new(callbacks: Callbacks, partitions: Arc<[SourcePartition]>) -> Self {
        let (mut first_indexes, mut next_offsets) = (BTreeMap::new(), Vec::new());
        for (index, partition) in partitions.iter().enumerate() {
            if partition.number() == 0 {
                first_indexes.insert(partition.topic.name.clone(), index);
            }
            next_offsets.push(AtomicI64::new(partition.resume));
        }
        Self {
            callbacks,
            first_indexes,
            next_offsets,
            checks: vec![None; partitions.len()].into(),
            partitions,
        }
    }

    pub(crate) fn topics(&self) -> Vec<&str> {
        self.first_indexes.keys().map(String::as_str).collect()
    }

    /// `None` for a partition that was added after the plan was made. The next plan will have it.
    pub(crate) fn index_of(&self, topic: &str, partition: i32) -> Option<usize> {
        let first = *self.first_indexes.get(topic)?;
        (0..self.partitions[first].topic.partitions)
            .contains(&partition)
            .then(|| first + partition as usize)
    }

    /// Advances a partition's polled offset to `next`. False if it was already there or past it.
    pub(crate) fn advance(&self, index: usize, next: i64) -> bool {
        self.next_offsets[index].fetch_max(next, Relaxed) < next
    }

    pub(crate) fn is_checking(&self, index: usize) -> bool {
        self.checks.lock()[index].is_some()
    }

    /// Whether this record shows that the log was truncated below the applied offset.
    pub(crate) fn is_replacement(&self, index: usize, message: &Message<'_>) -> bool {
        let mut checks = self.checks.lock();
        let check = checks[index].as_mut();
        check.is_some_and(|check| message.offset < check.next && !check.accepts(message.witness()))
    }

    /// Ends a partition's check once `position` has reached its applied offset. Returns the check if the
    /// last applied record never came.
    pub(crate) fn unconfirmed(&self, index: usize, position: i64) -> Option<LogCheck> {
        let ended = self.checks.lock()[index].take_if(|check| position >= check.next);
        ended.filter(|check| !check.is_confirmed)
    }

    /// The offset to fetch from. It includes the last applied record, to verify that the log still has it.
    fn start(&self, index: usize) -> i64 {
        let partition = &self.partitions[index];
        partition.mark_partial_batch();
        // What another node has applied need not be fetched again.
        self.advance(index, partition.passed());
        let next = self.next_offsets[index].load(Relaxed);
        let check = partition.log_check();
        self.checks.lock()[index] = check;
        check.map_or(next, |check| next.min(check.last.offset))
    }

    /// Those of the `chosen` partitions that are in the plan, each with the offset that `offset` gives.
    pub(crate) fn with_offsets(
        &self,
        chosen: &TopicPartitionList,
        offset: impl Fn(usize) -> i64,
    ) -> KafkaResult<TopicPartitionList> {
        let mut list = TopicPartitionList::new();
        for element in chosen.elements() {
            if let Some(index) = self.index_of(element.topic(), element.partition()) {
                list.add_partition(element.topic(), element.partition())
                    .set_offset(Offset::Offset(offset(index)))?;
            }
        }
        Ok(list)
    }

    fn answer(
        &self,
        consumer: &BaseConsumer<Self>,
        event: RDKafkaRespErr,
        partitions: &TopicPartitionList,
    ) -> KafkaResult<()> {
        let partitions = self.with_offsets(partitions, |index| self.start(index))?;
        let is_assigned = event == RDKafkaRespErr::RD_KAFKA_RESP_ERR__ASSIGN_PARTITIONS;
        match (is_assigned, consumer.rebalance_protocol()) {
            (true, RebalanceProtocol::Cooperative) => consumer.incremental_assign(&partitions),
            (true, _) => consumer.assign(&partitions),
            (false, RebalanceProtocol::Cooperative) => consumer.incremental_unassign(&partitions),
            (false, _) => consumer.unassign(),
        }
    }
}

impl ClientContext for Member {
    const ENABLE_REFRESH_OAUTH_TOKEN: bool = true;

    fn generate_oauth_token(
        &self,
        config: Option<&str>,
    ) -> Result<OAuthToken, Box<dyn std::error::Error>> {
        self.callbacks.generate_oauth_token(config)
    }

    fn log(&self, level: RDKafkaLogLevel, facility: &str, message: &str) {
        self.callbacks.log(level, facility, message);
    }

    fn error(&self, error: KafkaError, reason: &str) {
        self.callbacks.error(error, reason);
    }
}

impl ConsumerContext for Member {
    fn rebalance(
        &self,
        consumer: &BaseConsumer<Self>,
        event: RDKafkaRespErr,
        partitions: &mut TopicPartitionList,
    ) {
        if let Err(error) = self.answer(consumer, event, partitions) {
            tracing::warn!("could not answer a rebalance of the consumer group: {error}");
        }
    }
}
