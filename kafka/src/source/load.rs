//! Applies one batch to its tables. For each, in this order: the columns that the records need, the dead
//! letters, the rows. So an applied offset never passes a bad record before its dead letter is durable.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use memwal_ingest::offsets::{AppliedOffset, OffsetRange, RowSource};
use memwal_ingest::{Entered, Error, Result};
use memwal_storage::{Backoff, TableName};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::batch::Batch;
use super::config::OnBadRecord;
use super::share::{End, Ends, Share};
use super::status::Component;
use super::waiting::Waiting;
use crate::format::convert::Converted;
use crate::format::departures::Departures;
use crate::format::message::{KeyChange, Message};
use crate::offsets::plan::SourcePartition;
use crate::offsets::redelivery::Past;
use crate::{Context, dead_letters};

const MAX_RETRY_WAIT: Duration = Duration::from_secs(2);

pub(crate) struct Loader {
    context: Arc<Context>,
    source_partitions: Arc<[SourcePartition]>,
    ending: CancellationToken,
    cursors: Mutex<Vec<Cursor>>,
    pasts: Mutex<BTreeMap<TableName, Arc<Past>>>,
    /// Only locked for long by the one batch that is being loaded.
    waiting: tokio::sync::Mutex<Waiting>,
}

#[derive(Clone, Copy)]
struct Cursor {
    /// All records before this offset have had their effect.
    applied: i64,
    /// The table's applied offset. It lags `applied` while no record has been able to create the table.
    stored: i64,
}

impl Loader {
    pub(crate) fn new(
        context: Arc<Context>,
        source_partitions: Arc<[SourcePartition]>,
        ending: CancellationToken,
    ) -> Self {
        let cursors = source_partitions.iter().map(|source_partition| Cursor {
            applied: source_partition.resume,
            stored: source_partition.resume,
        });
        Self {
            context,
            cursors: Mutex::new(cursors.collect()),
            pasts: Mutex::default(),
            waiting: Default::default(),
            source_partitions,
            ending,
        }
    }

    pub(crate) fn applied(&self, source_partition: usize) -> i64 {
        self.cursors.lock()[source_partition]
            .applied
            .max(self.source_partitions[source_partition].passed())
    }

    /// The partitions that wait for another partition, and the bytes of their records. Call it between batches.
    pub(crate) fn waiting(&self) -> (Vec<usize>, usize) {
        let waiting = self.waiting.blocking_lock();
        (waiting.source_partitions(), waiting.records.size_bytes())
    }

    /// Applies the records that have waited and then those of `batch`, and keeps those that must wait.
    #[tracing::instrument(name = "batch", level = "debug", skip_all, fields(source = self.context.settings.name))]
    pub(crate) async fn load(&self, batch: &Batch) -> Result<()> {
        let mut waiting = self.waiting.lock().await;
        let earlier = std::mem::take(&mut waiting.records);
        let mut shares: BTreeMap<&TableName, Share<'_>> = BTreeMap::new();
        for batch in [&earlier, batch] {
            for (source_partition, mut message) in batch.messages(&self.source_partitions) {
                if message.key_change == KeyChange::Create
                    && message.offset < self.source_partitions[source_partition].passed()
                {
                    // Another node has applied this create, and deleted the saved row that it would wait for.
                    continue;
                }
                if message.key_change == KeyChange::Create
                    && waiting.is_overdue(source_partition, &message)
                {
                    message.key_change = KeyChange::Overdue;
                }
                shares
                    .entry(&self.source_partitions[source_partition].table)
                    .or_default()
                    .push(source_partition, message);
            }
            for &(source_partition, offset) in &batch.reached {
                shares
                    .entry(&self.source_partitions[source_partition].table)
                    .or_default()
                    .reached
                    .push((source_partition, offset));
            }
        }
        self.persevere(&mut shares).await?;
        let mut left = Batch::default();
        shares.values().for_each(|share| share.copy_to(&mut left));
        waiting
            .hold(
                &self.context,
                &self.source_partitions,
                left,
                |source_partition| self.applied(source_partition),
            )
            .await
    }

    /// Retries transient failures with backoff, until the session ends.
    async fn persevere(&self, shares: &mut BTreeMap<&TableName, Share<'_>>) -> Result<()> {
        let mut backoff = Backoff::up_to(MAX_RETRY_WAIT);
        loop {
            match self.attempt(shares).await {
                Err(error) if error.is_transient() => {
                    self.pasts.lock().clear();
                    self.context
                        .report(Component::Load, Some(error.to_string()))
                }
                outcome => {
                    self.context.report(Component::Load, None);

                    return outcome;
                }
            }
            if self
                .ending
                .run_until_cancelled(tokio::time::sleep(backoff.failed()))
                .await
                .is_none()
            {
                return Err(Error::OutOfStep);
            }
        }
    }

    async fn attempt(&self, shares: &mut BTreeMap<&TableName, Share<'_>>) -> Result<()> {
        self.confirm_topics(shares).await?;
        let loading: Vec<_> = shares
            .iter_mut()
            .map(|(table, share)| self.load_share(table, share))
            .collect();
        let outcomes = join_all(loading).await;
        outcomes
            .into_iter()
            .zip(shares.keys())
            .try_for_each(|(outcome, table)| {
                outcome.map_err(|error| {
                    self.context
                        .engine
                        .catalog()
                        .map_to_retryable(error)
                        .in_table(table)
                })
            })
    }

    /// Checks the topic ids after the fetch, so that records of a topic that was deleted and created again
    /// are not taken for those of the old one at the same offsets.
    async fn confirm_topics(&self, shares: &BTreeMap<&TableName, Share<'_>>) -> Result<()> {
        let source_partitions = shares
            .values()
            .flat_map(|share| share.ends(share.messages.len()).0);
        let expected: BTreeSet<_> = source_partitions
            .map(
                |End {
                     source_partition, ..
                 }| {
                    (
                        &self.source_partitions[source_partition].topic.name,
                        self.source_partitions[source_partition].topic.id,
                    )
                },
            )
            .collect();
        let names = expected.iter().map(|(name, _)| (*name).clone()).collect();
        let found = self.context.brokers.describe(names).await?;
        let found: BTreeSet<_> = found.iter().map(|topic| (&topic.name, topic.id)).collect();
        (found == expected).then_some(()).ok_or(Error::OutOfStep)
    }

    /// Applies what it can of `share`, and leaves in it the records of the partitions that must wait.
    async fn load_share(&self, table: &TableName, share: &mut Share<'_>) -> Result<()> {
        let past = self.past(table).await?;
        past.annotate(&self.source_partitions, share);
        loop {
            let (mut held, count) = (Share::default(), share.messages.len());
            let outcome = self.load_ready(table, &past, share, &mut held).await;
            share.append(held);
            outcome?;
            if share.is_empty() || share.messages.len() == count {
                return Ok(());
            }
        }
    }

    async fn past(&self, table: &TableName) -> Result<Arc<Past>> {
        let source_partitions = self
            .source_partitions
            .iter()
            .filter(|source_partition| &source_partition.table == table);
        let is_outdated = source_partitions
            .filter(|source_partition| source_partition.take_doubt())
            .count()
            > 0;
        if let Some(past) = self.pasts.lock().get(table).filter(|_| !is_outdated) {
            return Ok(past.clone());
        }
        let past = Arc::new(Past::read(&self.context, table, &self.source_partitions).await?);
        self.pasts.lock().insert(table.clone(), past.clone());
        Ok(past)
    }

    /// Empties `share`, into the table or into `held`.
    async fn load_ready<'a>(
        &self,
        table: &TableName,
        past: &Past,
        share: &mut Share<'a>,
        held: &mut Share<'a>,
    ) -> Result<()> {
        let mut count = share.messages.len();
        while !share.is_empty() {
            let mut converted = self
                .context
                .convert(table, &share.messages[..count])
                .await?;
            past.skip_applied(
                &self.context,
                &self.source_partitions,
                share,
                &mut converted,
            )
            .await?;
            match converted.bad.first() {
                _ if converted.taken == 0 && count > 0 => {
                    share.move_source_partition(share.source_partitions[0], held);
                    count = share.messages.len();
                }
                Some((0, reason)) if self.context.settings.on_error == OnBadRecord::Stop => {
                    let Message {
                        topic,
                        partition,
                        offset,
                        ..
                    } = share.messages[0];
                    return Err(Error::Halted(format!(
                        "topic `{topic}`, partition {partition}, offset {offset}: {reason}; fix the table and resume the source, or reset it past the record"
                    )));
                }
                // The records before the bad one go in first.
                Some((index, _)) if self.context.settings.on_error == OnBadRecord::Stop => {
                    count = *index
                }
                _ => match self.apply(table, past, share, &converted).await {
                    Err(Error::NoRoom) if converted.taken > 1 => count = converted.taken / 2,
                    outcome => {
                        outcome?;
                        share.remove(converted.taken);
                        count = share.messages.len();
                    }
                },
            }
        }
        Ok(())
    }

    async fn apply(
        &self,
        name: &TableName,
        past: &Past,
        share: &Share<'_>,
        converted: &Converted,
    ) -> Result<()> {
        let (context, ends) = (&self.context, share.ends(converted.taken));
        let offset_ranges = self.offset_ranges(share, &ends);
        let source_of = |index: usize| RowSource {
            range_index: ends.range_index_of(share.source_partitions[index]),
            offset: share.messages[index].offset,
        };
        let bad: Vec<_> = converted
            .bad
            .iter()
            .map(|(index, reason)| (*index, reason.as_str()))
            .collect();
        if !bad.is_empty() {
            let table = Entered::new(
                context.engine.catalog(),
                dead_letters::open(&context.engine, name).await?,
            )
            .await?;
            let to_rows = |bad: &[(usize, &str)]| {
                dead_letters::to_rows(
                    &context.settings,
                    bad.iter()
                        .map(|(index, reason)| (&share.messages[*index], *reason)),
                )
            };
            let is_late = |(index, _): &(usize, &str)| {
                share.messages[*index].offset
                    < past.letters_end(&self.source_partitions[share.source_partitions[*index]])
            };
            let (late, new): (Vec<_>, Vec<_>) = bad.iter().copied().partition(is_late);
            let messages: Vec<_> = late
                .iter()
                .map(|(index, _)| share.messages[*index])
                .collect();
            context
                .engine
                .writes()
                .write_once(
                    &table,
                    &to_rows(&late)?,
                    &dead_letters::idempotency_keys(&messages),
                )
                .await?;
            // The dead-letter table gets only the batches with bad records. So its offset ranges begin at
            // the start offset, or its shards would refuse them for leaving a gap.
            let from_start = |offset_range: &OffsetRange| OffsetRange {
                offsets: offset_range.start.next..offset_range.offsets.end,
                ..offset_range.clone()
            };
            let offset_ranges: Vec<_> = offset_ranges.iter().map(from_start).collect();
            let sources: Vec<_> = new.iter().map(|(index, _)| source_of(*index)).collect();
            context
                .engine
                .writes()
                .deliver(&table, &offset_ranges, &to_rows(&new)?, &sources)
                .await?;
        }
        if let Some((table, rows)) = &converted.rows {
            let sources: Vec<_> = converted
                .good
                .iter()
                .map(|index| source_of(*index))
                .collect();
            context
                .engine
                .writes()
                .deliver(table, &offset_ranges, rows, &sources)
                .await?;
        } else {
            for (end, offset_range) in ends.0.iter().zip(&offset_ranges) {
                let applied_offset = AppliedOffset {
                    next: end.next,
                    last: offset_range.last,
                    ..offset_range.start
                };
                context
                    .advance_start(
                        &self.source_partitions[end.source_partition],
                        applied_offset,
                    )
                    .await?;
            }
        }
        if let Some(position) = &converted.arrived {
            Departures::of(&context.engine, name).forget(position).await;
        }

        for (
            &End {
                source_partition,
                next,
                ..
            },
            offset_range,
        ) in ends.0.iter().zip(&offset_ranges)
        {
            let cursor = &mut self.cursors.lock()[source_partition];
            cursor.applied = next;
            if converted.rows.is_some() {
                cursor.stored = next;
            }
            self.source_partitions[source_partition].raise_witness(offset_range.last);
            context.state.send_modify(|state| {
                state.raise_offset(&self.source_partitions[source_partition], next)
            });
        }
        let labels = [("source", context.settings.name.clone())];
        metrics::counter!("memwal_source_records_total", &labels).increment(converted.taken as u64);
        metrics::counter!("memwal_source_dead_letters_total", &labels).increment(bad.len() as u64);
        Ok(())
    }

    fn offset_ranges(&self, share: &Share<'_>, ends: &Ends) -> Vec<OffsetRange> {
        let offset_range = |&End {
                                source_partition,
                                next,
                                last,
                            }: &End| OffsetRange {
            partition: self.source_partitions[source_partition].stored_as.clone(),
            start: self.source_partitions[source_partition].start,
            offsets: self.cursors.lock()[source_partition].stored..next,
            last: last.map(|index| share.messages[index].witness()),
        };
        ends.0.iter().map(offset_range).collect()
    }
}
