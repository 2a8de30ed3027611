//! The thread that polls one consumer. It fills each table's next batch.
//!
//! It never waits long for storage, so it stays in its group however slow that is.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::{Offset, TopicPartitionList};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use super::client::{Callbacks, create_consumer};
use super::fetcher::Fetcher;
use super::group::Member;
use super::pipelines::Pipelines;
use super::status::{Component, report};
use crate::format::message::Message;
use crate::offsets::partition::SourcePartition;
use crate::{Context, Error, Result};

/// How long a batch that is not full waits for more records. Every batch costs each shard a log entry.
const LINGER: Duration = Duration::from_millis(50);
const MIRROR_INTERVAL: Duration = Duration::from_secs(1);
/// librdkafka does not report that a topic is authorised again, so after this long a new consumer retries.
const REFUSAL_LIFETIME: Duration = Duration::from_secs(60);

/// A consumer, from joining its group to leaving it.
pub(crate) struct Session {
    thread: Option<JoinHandle<Result<()>>>,
    ending: CancellationToken,
}

impl Session {
    pub(crate) fn start(
        context: Arc<Context>,
        group: String,
        partitions: Arc<[SourcePartition]>,
    ) -> Self {
        let ending = CancellationToken::new();
        let (has_work, token) = (!partitions.is_empty(), ending.clone());
        let poll = move || Poller::new(context, &group, partitions, token)?.run();
        Self {
            thread: has_work.then(|| tokio::task::spawn_blocking(poll)),
            ending,
        }
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.thread.as_ref().is_some_and(JoinHandle::is_finished)
    }

    /// Returns once the consumer starts no more batches, with the reason if it ended by itself. A slow batch may
    /// still be running among the [table tasks](super::table_tasks).
    pub(crate) async fn end(&mut self) -> Result<()> {
        self.ending.cancel();
        let Some(thread) = &mut self.thread else {
            return Ok(());
        };
        let outcome = thread.await.unwrap_or_else(|_| Err(Error::crashed()));
        self.thread = None;
        outcome
    }
}

struct Poller {
    context: Arc<Context>,
    consumer: BaseConsumer<Member>,
    group: String,
    partitions: Arc<[SourcePartition]>,
    pipelines: Pipelines,
    ending: CancellationToken,
    mirrored_at: Instant,
    /// A partition stays paused when it is revoked and assigned again.
    paused: BTreeSet<usize>,
    /// A record has come from a paused partition: librdkafka silently skips those of a topic that it has not met.
    must_pause_again: bool,
    /// When the brokers first refused to let a topic be read.
    refused_at: Cell<Option<Instant>>,
}

impl Poller {
    fn new(
        context: Arc<Context>,
        group: &str,
        partitions: Arc<[SourcePartition]>,
        ending: CancellationToken,
    ) -> Result<Self> {
        let settings = &context.settings;
        let member = Member::new(Callbacks::new(settings), partitions.clone());
        let mut config = settings.client.clone();
        let consumer = create_consumer(config.set("group.id", group), member, &settings.secrets)
            .map_err(Error::Halted)?;
        consumer
            .subscribe(&consumer.context().topics())
            .map_err(Error::Client)?;
        Ok(Self {
            pipelines: Pipelines::new(context.clone(), &partitions),
            partitions,
            context,
            consumer,
            group: group.into(),
            ending,
            mirrored_at: Instant::now(),
            paused: BTreeSet::new(),
            must_pause_again: false,
            refused_at: Cell::new(None),
        })
    }

    fn run(mut self) -> Result<()> {
        let mut outcome = Ok(());
        while outcome.is_ok() && !self.ending.is_cancelled() {
            outcome = self.step();
        }
        self.ending.cancel();
        let last_batch = self.pipelines.finish();
        self.mirror_offsets();
        last_batch.and(outcome)
    }

    fn step(&mut self) -> Result<()> {
        self.fill()?;
        self.note_positions()?;
        self.pipelines.advance()?;
        self.pause_only(self.pipelines.to_pause())?;
        if self.mirrored_at.elapsed() >= MIRROR_INTERVAL {
            self.mirror_offsets();
        }
        match self.refused_at.get() {
            Some(since) if since.elapsed() > REFUSAL_LIFETIME => Err(Error::OutOfStep),
            _ => Ok(()),
        }
    }

    /// Polls at least once, and until the batches are full or their linger time has passed.
    fn fill(&mut self) -> Result<()> {
        let (member, deadline) = (self.consumer.context(), Instant::now() + LINGER);
        // The clock is read only when librdkafka has nothing ready.
        let mut wait = Duration::ZERO;
        loop {
            match self.consumer.poll(wait) {
                Some(Ok(record)) => {
                    let message = Message::polled(&record);
                    if let Some(index) = member.index_of(message.topic, message.partition) {
                        self.must_pause_again |= self.paused.contains(&index);
                        if member.is_checking(index) {
                            self.check_log(index, &message)?;
                        }
                        if member.advance(index, message.offset + 1) {
                            self.pipelines
                                .fill(index, |batch| batch.push_polled(index, message, &record));
                        }
                    }
                    wait = Duration::ZERO;
                    if self.pipelines.is_full() {
                        break;
                    }
                    continue;
                }
                Some(Err(error)) => self.check_error(error)?,
                None => {}
            }
            wait = deadline.saturating_duration_since(Instant::now());
            if wait.is_zero() {
                break;
            }
        }
        Ok(())
    }

    /// Fails if `message` shows that its partition's log was truncated below the applied offset.
    fn check_log(&self, index: usize, message: &Message<'_>) -> Result<()> {
        if self.consumer.context().is_replacement(index, message) {
            return Err(self.note_truncation(index));
        }
        self.finish_log_check(index, message.offset)
    }

    /// If the consumer has come to `position` without meeting the last applied record, checks the nearest
    /// record before that. Compaction may have removed it, but so may a truncation.
    fn finish_log_check(&self, index: usize, position: i64) -> Result<()> {
        let Some(mut check) = self.consumer.context().unconfirmed(index, position) else {
            return Ok(());
        };
        let partition = &self.partitions[index];
        let fetcher = Fetcher::new(&self.context.settings, &self.group)?;
        match fetcher.last_before(&partition.topic.name, partition.number(), check.next)? {
            Some(found) if !check.accepts(found) => Err(self.note_truncation(index)),
            _ => Ok(()),
        }
    }

    /// Leaves it to the next plan to stop the source, or to read the partition again.
    fn note_truncation(&self, index: usize) -> Error {
        let partition = &self.partitions[index];
        let round = (partition.stored_as.clone(), partition.start.round);
        self.context.cut.lock().insert(round);
        Error::OutOfStep
    }

    /// librdkafka reconnects and rejoins by itself. Any other error may have made it skip records,
    /// such as those of a batch that it could not decompress, so the consumer ends.
    fn check_error(&self, error: KafkaError) -> Result<()> {
        use RDKafkaErrorCode::*;
        match error {
            KafkaError::MessageConsumption(AutoOffsetReset) => Err(Error::OutOfStep),
            KafkaError::MessageConsumption(
                AllBrokersDown
                | BrokerTransportFailure
                | Resolve
                | OperationTimedOut
                | PollExceeded,
            ) => Ok(()),
            // It skips no record, and the other topics can be read.
            KafkaError::MessageConsumption(TopicAuthorizationFailed) => {
                report(
                    &self.context,
                    Component::Access,
                    Some(Error::Client(error).to_string()),
                );
                self.refused_at
                    .set(self.refused_at.get().or(Some(Instant::now())));
                Ok(())
            }
            other => Err(Error::Client(other)),
        }
    }

    fn note_positions(&mut self) -> Result<()> {
        let member = self.consumer.context();
        for position in self.consumer.position().map_err(Error::Client)?.elements() {
            if let Some(index) = member.index_of(position.topic(), position.partition())
                && let Offset::Offset(next) = position.offset()
            {
                self.finish_log_check(index, next)?;
                if member.advance(index, next) {
                    self.pipelines
                        .fill(index, |batch| batch.reached.push((index, next)));
                }
            }
        }
        Ok(())
    }

    fn pause_only(&mut self, wanted: BTreeSet<usize>) -> Result<()> {
        let to_pause = match std::mem::take(&mut self.must_pause_again) {
            true => wanted.clone(),
            false if self.paused == wanted => return Ok(()),
            false => &wanted - &self.paused,
        };
        let list_of = |indexes: BTreeSet<usize>| {
            let mut list = TopicPartitionList::new();
            for index in indexes {
                let partition = &self.partitions[index];
                list.add_partition(&partition.topic.name, partition.number());
            }
            list
        };
        self.consumer
            .resume(&list_of(&self.paused - &wanted))
            .map_err(Error::Client)?;
        self.consumer
            .pause(&list_of(to_pause))
            .map_err(Error::Client)?;
        self.paused = wanted;
        Ok(())
    }

    /// Commits the applied offsets to the consumer group. Only lag tools read them, so a failure is harmless.
    fn mirror_offsets(&mut self) {
        self.mirrored_at = Instant::now();
        let member = self.consumer.context();
        let committed = self.consumer.assignment().and_then(|assigned| {
            let applied =
                member.with_offsets(&assigned, |index| self.partitions[index].applied())?;
            if applied.count() == 0 {
                return Ok(());
            }
            report(&self.context, Component::Consumer, None);
            self.consumer.commit(&applied, CommitMode::Async)
        });
        if let Err(error) = committed {
            tracing::debug!(%error, "could not mirror offsets to the group");
        }
    }
}
