//! The thread that polls one consumer. It fills a batch while the one before is being loaded.
//!
//! It never waits long for storage, so it stays in its group however slow that is.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::{Message as _, Offset, TopicPartitionList};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use super::batch::Batch;
use super::client::{Callbacks, create_consumer};
use super::fetcher::Fetcher;
use super::group::Member;
use super::load::Loader;
use super::status::{Component, report};
use crate::format::message::Message;
use crate::offsets::plan::SourcePartition;
use crate::{Context, Error, Result};

/// How long a batch that is not full waits for more records. Every batch costs each shard a log entry.
const LINGER: Duration = Duration::from_millis(50);
/// Pausing throws away what librdkafka has fetched ahead, so a slow batch gets this long first.
const MAX_WAIT_BEFORE_PAUSE: Duration = Duration::from_secs(2);
const MIRROR_INTERVAL: Duration = Duration::from_secs(1);
/// librdkafka does not report that a refusal has ended, so after this long a new consumer asks again.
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

    /// Returns once nothing more is written, with the reason if the consumer ended by itself.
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
    loader: Arc<Loader>,
    ending: CancellationToken,
    batch: Batch,
    /// The outcome of the batch that is being loaded.
    loading: Option<Receiver<Result<()>>>,
    loading_since: Instant,
    mirrored_at: Instant,
    /// The assignments paused for backpressure. A partition stays paused when it is revoked and assigned again.
    paused: Vec<TopicPartitionList>,
    /// The partitions that are paused while the loader holds their records back.
    held_back: Vec<usize>,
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
            loader: Loader::new(context.clone(), partitions.clone()).into(),
            partitions,
            context,
            consumer,
            group: group.into(),
            ending,
            batch: Batch::default(),
            loading: None,
            loading_since: Instant::now(),
            mirrored_at: Instant::now(),
            paused: Vec::new(),
            held_back: Vec::new(),
            refused_at: Cell::new(None),
        })
    }

    fn run(mut self) -> Result<()> {
        let mut outcome = Ok(());
        while outcome.is_ok() && !self.ending.is_cancelled() {
            outcome = self.step();
        }
        self.ending.cancel();
        let last_batch = self.await_loader(Duration::MAX);
        self.mirror_offsets();
        last_batch.and(outcome)
    }

    fn step(&mut self) -> Result<()> {
        let got_records = self.fill()?;
        let is_full = self.is_full();
        let timeout = MAX_WAIT_BEFORE_PAUSE.saturating_sub(self.loading_since.elapsed());
        self.await_loader(if is_full { timeout } else { Duration::ZERO })?;
        if self.loading.is_none() {
            let (waiting, bytes) = self.loader.held_back();
            let is_much = bytes >= self.context.settings.batch_bytes;
            self.resume_all_but(if is_much { &waiting } else { &[] })?;
            self.hand_over(!waiting.is_empty())?;
        } else if self.loading_since.elapsed() >= MAX_WAIT_BEFORE_PAUSE {
            let trouble = "a batch is waiting for storage or memory".to_owned();
            report(&self.context, Component::Backpressure, Some(trouble));
            if is_full && got_records {
                self.pause()?;
            }
        }
        if self.mirrored_at.elapsed() >= MIRROR_INTERVAL {
            self.mirror_offsets();
        }
        match self.refused_at.get() {
            Some(since) if since.elapsed() > REFUSAL_LIFETIME => Err(Error::OutOfStep),
            _ => Ok(()),
        }
    }

    /// Polls at least once, and until the batch is full or has lingered. Returns whether it grew.
    fn fill(&mut self) -> Result<bool> {
        let (member, deadline) = (self.consumer.context(), Instant::now() + LINGER);
        let size_before = self.batch.size_bytes();
        // The clock is read only when librdkafka has nothing ready.
        let mut wait = Duration::ZERO;
        loop {
            match self.consumer.poll(wait) {
                Some(Ok(record)) => {
                    if let Some(index) = member.index_of(record.topic(), record.partition()) {
                        let message = Message::polled(&record);
                        if member.is_replacement(index, &message) {
                            return Err(self.note_truncation(index));
                        }
                        self.finish_log_check(index, message.offset)?;
                        if member.advance(index, message.offset + 1) {
                            self.batch.push_polled(index, message, &record);
                        }
                    }
                    wait = Duration::ZERO;
                    if self.is_full() {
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
        Ok(self.batch.size_bytes() > size_before)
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

    fn is_full(&self) -> bool {
        self.batch.size_bytes() >= self.context.settings.batch_bytes
    }

    fn await_loader(&mut self, timeout: Duration) -> Result<()> {
        let Some(loading) = &self.loading else {
            return Ok(());
        };
        let outcome = match loading.recv_timeout(timeout) {
            Err(RecvTimeoutError::Timeout) => return Ok(()),
            Err(RecvTimeoutError::Disconnected) => Err(Error::crashed()),
            Ok(outcome) => outcome,
        };
        self.loading = None;
        report(&self.context, Component::Backpressure, None);
        outcome
    }

    fn hand_over(&mut self, has_waiting: bool) -> Result<()> {
        let member = self.consumer.context();
        for position in self.consumer.position().map_err(Error::Client)?.elements() {
            if let Some(index) = member.index_of(position.topic(), position.partition())
                && let Offset::Offset(next) = position.offset()
            {
                self.finish_log_check(index, next)?;
                if member.advance(index, next) {
                    self.batch.reached.push((index, next));
                }
            }
        }
        if has_waiting || !self.batch.is_empty() {
            let (loader, batch) = (self.loader.clone(), self.batch.take());
            let (done, outcome) = mpsc::sync_channel(1);
            tokio::spawn(async move { done.send(loader.load(&batch).await).is_ok() });
            (self.loading, self.loading_since) = (Some(outcome), Instant::now());
        }
        Ok(())
    }

    fn pause(&mut self) -> Result<()> {
        let assigned = self.consumer.assignment().map_err(Error::Client)?;
        self.consumer.pause(&assigned).map_err(Error::Client)?;
        self.paused.push(assigned);
        Ok(())
    }

    fn resume_all_but(&mut self, held_back: &[usize]) -> Result<()> {
        if self.paused.is_empty() && self.held_back == held_back {
            return Ok(());
        }
        let list_of = |indexes: &[usize]| {
            let mut list = TopicPartitionList::new();
            for &index in indexes {
                let partition = &self.partitions[index];
                list.add_partition(&partition.topic.name, partition.number());
            }
            list
        };
        for paused in self.paused.drain(..).chain([list_of(&self.held_back)]) {
            self.consumer.resume(&paused).map_err(Error::Client)?;
        }
        self.consumer
            .pause(&list_of(held_back))
            .map_err(Error::Client)?;
        self.held_back = held_back.into();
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
