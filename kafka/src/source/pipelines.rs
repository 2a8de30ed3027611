//! Gives each table its own pipeline, in which one batch is loaded while the next is filled. A table that
//! fails, hangs or must wait holds up no other. It runs on the polling thread.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::{replace, take};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::{Duration, Instant};

use futures::FutureExt;
use memwal_storage::{Backoff, TableName};

use super::backlog::{Backlog, TopicsRequest};
use super::batch::Batch;
use super::status::{Component, report, stop_table};
use crate::offsets::partition::SourcePartition;
use crate::{Context, Error, Result};

/// How long a batch may load before its partitions are paused. Pausing discards what librdkafka has prefetched.
const SLOW_BATCH: Duration = Duration::from_secs(2);
const MAX_RETRY_WAIT: Duration = Duration::from_secs(2);
/// Batches halve each time that so many batches' worth of records are held up. So the memory grows only with
/// the logarithm of the number of tables that hang.
const HELD_UP_BATCHES_PER_HALVING: usize = 3;

pub(crate) struct Pipelines {
    context: Arc<Context>,
    pipelines: Vec<Pipeline>,
    /// The index in `pipelines` of each partition's table, by partition index.
    pipeline_indexes: Vec<usize>,
    /// The bytes that can be polled before the pipelines are full.
    room: usize,
    finished: (SyncSender<Attempt>, Receiver<Attempt>),
}

struct Pipeline {
    table: TableName,
    partition_indexes: Vec<usize>,
    filling: Batch,
    state: State,
    /// The partitions whose records must wait, and the size of all that the last attempt has left.
    waiting: Vec<usize>,
    left_bytes: usize,
    backoff: Backoff,
    /// Why the last attempt failed, and when the next is due.
    failure: Option<(String, Instant)>,
}

enum State {
    Idle(Box<Backlog>),
    Loading { since: Instant, bytes: usize },
}

/// A pipeline's index, its backlog, and the outcome.
type Attempt = (usize, Box<Backlog>, Result<()>);

impl Pipelines {
    pub(crate) fn new(context: Arc<Context>, partitions: &Arc<[SourcePartition]>) -> Self {
        let mut by_table = BTreeMap::<_, Vec<_>>::new();
        for (index, partition) in partitions.iter().enumerate() {
            by_table.entry(&partition.table).or_default().push(index);
        }
        let (mut pipelines, mut pipeline_indexes) = (Vec::new(), vec![0; partitions.len()]);
        for (table, partition_indexes) in by_table {
            for &index in &partition_indexes {
                pipeline_indexes[index] = pipelines.len();
            }
            pipelines.push(Pipeline {
                table: table.clone(),
                partition_indexes,
                filling: Batch::default(),
                state: State::Idle(Backlog::new(context.clone(), table, partitions.clone()).into()),
                waiting: Vec::new(),
                left_bytes: 0,
                backoff: Backoff::up_to(MAX_RETRY_WAIT),
                failure: None,
            });
        }
        Self {
            room: context.settings.batch_bytes,
            finished: mpsc::sync_channel(pipelines.len()),
            context,
            pipelines,
            pipeline_indexes,
        }
    }

    /// Has `add` add to the batch that is being filled for a partition's table.
    pub(crate) fn fill(&mut self, partition_index: usize, add: impl FnOnce(&mut Batch)) {
        let batch = &mut self.pipelines[self.pipeline_indexes[partition_index]].filling;
        let before = batch.size_bytes();
        add(batch);
        self.room = self.room.saturating_sub(batch.size_bytes() - before);
    }

    pub(crate) fn is_full(&self) -> bool {
        self.room == 0
    }

    /// Starts what can be started. While the pipelines are full, it waits for one to finish or to count as slow.
    pub(crate) fn advance(&mut self) -> Result<()> {
        loop {
            while let Ok(attempt) = self.finished.1.try_recv() {
                self.note(attempt)?;
            }
            self.start_due();
            self.measure_room();
            if !self.is_full() || !self.await_one()? {
                break;
            }
        }
        self.free_spares();
        let failure = self
            .pipelines
            .iter()
            .find_map(|pipeline| Some(pipeline.failure.as_ref()?.0.clone()));
        report(&self.context, Component::Load, failure);
        let slow = self.pipelines.iter().find(|pipeline| pipeline.is_slow());
        let trouble = slow.map(|pipeline| {
            format!(
                "table `{}`: a batch is waiting for storage or memory",
                pipeline.table
            )
        });
        report(&self.context, Component::Backpressure, trouble);
        Ok(())
    }

    /// Waits for the batches in flight, except those that are slow. They go on by themselves.
    pub(crate) fn finish(&mut self) -> Result<()> {
        let mut outcome = Ok(());
        loop {
            match self.await_one() {
                Ok(true) => {}
                Ok(false) => return outcome,
                Err(error) => outcome = outcome.and(Err(error)),
            }
        }
    }

    /// The partitions that must not be read for now, since too many of their records are held.
    pub(crate) fn to_pause(&self) -> BTreeSet<usize> {
        let (mut indexes, mut held_bytes) = (BTreeSet::new(), 0);
        for pipeline in &self.pipelines {
            if pipeline.is_held_up() {
                indexes.extend(&pipeline.partition_indexes);
                held_bytes += pipeline.size_bytes();
            } else {
                // A wait ends only if the table's other partitions are read, so those are never paused.
                indexes.extend(&pipeline.waiting);
                held_bytes += pipeline.left_bytes;
            }
        }
        if held_bytes < self.context.settings.batch_bytes {
            indexes.clear();
        }
        indexes
    }

    /// Only a table that has most of the records keeps the memory of its batches.
    fn free_spares(&mut self) {
        let much = self.context.settings.batch_bytes / 4;
        for pipeline in self
            .pipelines
            .iter_mut()
            .filter(|pipeline| pipeline.loading_bytes() + pipeline.filling.size_bytes() < much)
        {
            pipeline.filling.shrink_to_fit();
            if let State::Idle(backlog) = &mut pipeline.state {
                backlog.spare = Batch::default();
            }
        }
    }

    /// Sets how many more bytes may be polled. The tables that are not held up share two batches, one loading
    /// and one filling. Those shrink as held-up or waiting records grow, since a partition is paused only after
    /// its records are in memory.
    fn measure_room(&mut self) {
        let moving = || {
            self.pipelines
                .iter()
                .filter(|pipeline| !pipeline.is_held_up())
        };
        let filling: usize = moving().map(|pipeline| pipeline.filling.size_bytes()).sum();
        let loading: usize = moving().map(Pipeline::loading_bytes).sum();
        let waiting: usize = moving().map(|pipeline| pipeline.left_bytes).sum();
        let full_bytes = self.context.settings.batch_bytes;
        let held_up = self
            .pipelines
            .iter()
            .filter(|pipeline| pipeline.is_held_up());
        let held_up_batches = held_up.map(Pipeline::size_bytes).sum::<usize>() / full_bytes;
        let halvings =
            (held_up_batches / HELD_UP_BATCHES_PER_HALVING).min(full_bytes.ilog2() as usize);
        let batch_bytes = (full_bytes >> halvings).div_ceil(1 + waiting / full_bytes);
        self.room = batch_bytes
            .min((2 * batch_bytes).saturating_sub(loading))
            .saturating_sub(filling);
    }

    fn start_due(&mut self) {
        let due: Vec<_> = (0..self.pipelines.len())
            .filter(|index| self.pipelines[*index].is_due())
            .collect();
        let described = self.describe_topics(&due);
        for index in due {
            let pipeline = &mut self.pipelines[index];
            let loading = State::Loading {
                since: Instant::now(),
                bytes: pipeline.filling.size_bytes(),
            };
            let State::Idle(mut backlog) = replace(&mut pipeline.state, loading) else {
                continue;
            };
            let (batch, described, finished) = (
                replace(&mut pipeline.filling, take(&mut backlog.spare)),
                described.clone(),
                self.finished.0.clone(),
            );
            self.context.tasks.spawn(&pipeline.table, async move {
                let outcome = AssertUnwindSafe(backlog.attempt(batch, described))
                    .catch_unwind()
                    .await;
                let outcome = outcome.unwrap_or_else(|_| Err(Error::crashed()));
                drop(finished.try_send((index, backlog, outcome)));
            });
        }
    }

    fn describe_topics(&self, pipeline_indexes: &[usize]) -> TopicsRequest {
        let mut names = Vec::new();
        for &index in pipeline_indexes {
            if let State::Idle(backlog) = &self.pipelines[index].state {
                names.extend(backlog.topics().iter().map(|topic| topic.name.clone()));
            }
        }
        let context = self.context.clone();
        let describe = async move {
            let described = context.brokers.describe(names).await;
            described
                .map(|found| found.topics.into())
                .map_err(|error| error.to_string())
        };
        describe.boxed().shared()
    }

    /// Waits until a batch has finished or become slow. False if there is none to wait for.
    fn await_one(&mut self) -> Result<bool> {
        let waits = self
            .pipelines
            .iter()
            .filter_map(|pipeline| match pipeline.state {
                State::Loading { since, .. } => SLOW_BATCH.checked_sub(since.elapsed()),
                State::Idle(_) => None,
            });
        let Some(wait) = waits.min() else {
            return Ok(false);
        };
        if let Ok(attempt) = self.finished.1.recv_timeout(wait) {
            self.note(attempt)?;
        }
        Ok(true)
    }

    fn note(&mut self, (index, backlog, outcome): Attempt) -> Result<()> {
        let pipeline = &mut self.pipelines[index];
        (pipeline.waiting, pipeline.left_bytes) = (
            backlog.waiting.partition_indexes(),
            backlog.left.size_bytes(),
        );
        (pipeline.state, pipeline.failure) = (State::Idle(backlog), None);
        match outcome
            .map_err(|error| error.in_table(self.context.engine.catalog(), &pipeline.table))
        {
            Ok(()) => pipeline.backoff.reset(),
            Err(error) if error.is_transient() => {
                pipeline.failure = Some((
                    error.to_string(),
                    Instant::now() + pipeline.backoff.failed(),
                ));
            }
            Err(error) => {
                stop_table(&self.context, &pipeline.table, &error);
                return Err(Error::OutOfStep);
            }
        }
        Ok(())
    }
}

impl Pipeline {
    fn is_due(&self) -> bool {
        let has_records = !self.filling.is_empty() || self.left_bytes > 0;
        let is_time = self
            .failure
            .as_ref()
            .is_none_or(|(_, retry_at)| *retry_at <= Instant::now());
        matches!(self.state, State::Idle(_)) && has_records && is_time
    }

    fn is_slow(&self) -> bool {
        matches!(self.state, State::Loading { since, .. } if since.elapsed() > SLOW_BATCH)
    }

    fn is_held_up(&self) -> bool {
        self.failure.is_some() || self.is_slow()
    }

    fn size_bytes(&self) -> usize {
        self.left_bytes + self.filling.size_bytes() + self.loading_bytes()
    }

    fn loading_bytes(&self) -> usize {
        match self.state {
            State::Loading { bytes, .. } => bytes,
            State::Idle(_) => 0,
        }
    }
}
