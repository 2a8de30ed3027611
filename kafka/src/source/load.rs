//! Applies one batch to its tables. For each, in this order: the columns that the records need, the dead
//! letters, the rows. So an applied offset never passes a bad record before its dead letter is durable.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use memwal_ingest::offsets::{AppliedOffset, OffsetRange, Witness};
use memwal_ingest::{Entered, Error as IngestError};
use memwal_storage::{Backoff, TableName};
use parking_lot::Mutex;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::batch::Batch;
use super::config::OnBadRecord;
use super::share::{End, Share};
use super::status::{Component, report};
use super::waiting::Waiting;
use crate::format::convert::{Converted, Converter};
use crate::format::decoding::Decoding;
use crate::format::departures::Departures;
use crate::format::message::KeyChange;
use crate::offsets::plan::SourcePartition;
use crate::offsets::redelivery::Past;
use crate::offsets::starts;
use crate::{Context, Error, Result, dead_letters};

const MAX_RETRY_WAIT: Duration = Duration::from_secs(2);

pub(crate) struct Loader {
    context: Arc<Context>,
    partitions: Arc<[SourcePartition]>,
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
        partitions: Arc<[SourcePartition]>,
        ending: CancellationToken,
    ) -> Self {
        let cursors = partitions.iter().map(|partition| Cursor {
            applied: partition.resume,
            stored: partition.resume,
        });
        Self {
            context,
            cursors: Mutex::new(cursors.collect()),
            pasts: Mutex::default(),
            waiting: Default::default(),
            partitions,
            ending,
        }
    }

    pub(crate) fn applied(&self, partition_index: usize) -> i64 {
        let partition = &self.partitions[partition_index];
        let cursors = self.cursors.lock();
        cursors[partition_index].applied.max(partition.passed())
    }

    /// The partitions that wait for another partition, and the bytes of their records. Call it between batches.
    pub(crate) fn waiting(&self) -> (Vec<usize>, usize) {
        let waiting = self.waiting.blocking_lock();
        (waiting.partition_indexes(), waiting.records.size_bytes())
    }

    /// Applies the records that have waited and then those of `batch`, and keeps those that must wait.
    #[tracing::instrument(name = "batch", level = "debug", skip_all, fields(source = self.context.settings.name))]
    pub(crate) async fn load(&self, batch: &Batch) -> Result<()> {
        let mut waiting = self.waiting.lock().await;
        let earlier = std::mem::take(&mut waiting.records);
        let mut shares: BTreeMap<&TableName, Share<'_>> = BTreeMap::new();
        for batch in [&earlier, batch] {
            for (index, mut message) in batch.messages(&self.partitions) {
                let partition = &self.partitions[index];
                if message.key_change == KeyChange::Create {
                    if message.offset < partition.passed() {
                        // Another node has applied this create, and deleted the saved row that it would wait for.
                        continue;
                    }
                    if waiting.is_overdue(index, &message) {
                        message.key_change = KeyChange::Overdue;
                    }
                }
                let share = shares.entry(&partition.table).or_default();
                share.push(index, message);
            }
            for &(index, offset) in &batch.reached {
                let share = shares.entry(&self.partitions[index].table).or_default();
                share.reached.push((index, offset));
            }
        }
        self.load_with_retries(&mut shares).await?;
        let mut left = Batch::default();
        shares.values().for_each(|share| share.copy_to(&mut left));
        let (brokers, applied) = (&self.context.brokers, |index| self.applied(index));
        waiting.hold(brokers, &self.partitions, left, applied).await
    }

    /// Retries transient failures with backoff, until the session ends.
    async fn load_with_retries(&self, shares: &mut BTreeMap<&TableName, Share<'_>>) -> Result<()> {
        let mut backoff = Backoff::up_to(MAX_RETRY_WAIT);
        loop {
            match self.attempt(shares).await {
                Err(error) if error.is_transient() => {
                    self.pasts.lock().clear();
                    report(&self.context, Component::Load, Some(error.to_string()))
                }
                outcome => {
                    report(&self.context, Component::Load, None);
                    return outcome;
                }
            }
            let wait = sleep(backoff.failed());
            if self.ending.run_until_cancelled(wait).await.is_none() {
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
        let catalog = self.context.engine.catalog();
        for (outcome, table) in outcomes.into_iter().zip(shares.keys()) {
            outcome.map_err(|error| error.in_table(catalog, table))?;
        }
        Ok(())
    }

    /// Checks the topic ids after the fetch, so that records of a topic that was deleted and created again
    /// are not taken for those of the old one at the same offsets.
    async fn confirm_topics(&self, shares: &BTreeMap<&TableName, Share<'_>>) -> Result<()> {
        let mut expected = BTreeSet::new();
        for share in shares.values() {
            for end in share.ends(share.messages.len()) {
                let topic = &self.partitions[end.partition_index].topic;
                expected.insert((&topic.name, topic.id));
            }
        }
        let names = expected.iter().map(|(name, _)| (*name).clone()).collect();
        let found = self.context.brokers.describe(names).await?;
        let found: BTreeSet<_> = found.iter().map(|topic| (&topic.name, topic.id)).collect();
        (found == expected).then_some(()).ok_or(Error::OutOfStep)
    }

    /// Applies what it can of `share`, and leaves in it the records of the partitions that must wait.
    async fn load_share(&self, table: &TableName, share: &mut Share<'_>) -> Result<()> {
        let past = self.past(table).await?;
        past.annotate(&self.partitions, share);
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
        let mut is_outdated = false;
        for partition in self.partitions.iter() {
            is_outdated |= &partition.table == table && partition.take_doubt();
        }
        if let Some(past) = self.pasts.lock().get(table).filter(|_| !is_outdated) {
            return Ok(past.clone());
        }
        let past = Arc::new(Past::read(&self.context, table, &self.partitions).await?);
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
        let must_stop = self.context.settings.on_error == OnBadRecord::Stop;
        let mut count = share.messages.len();
        while !share.is_empty() {
            let (decoding, alike) = past.leading_decoding(&self.context.settings.decoding, share);
            let converter = Converter::new(&self.context, table).with_decoding(decoding);
            count = count.min(alike);
            let mut converted = converter.convert(&share.messages[..count]).await?;
            past.skip_applied(&converter, &self.partitions, share, &mut converted)
                .await?;
            match converted.bad.first() {
                _ if converted.taken == 0 && count > 0 => {
                    share.move_partition(share.partition_indexes[0], held);
                    count = share.messages.len();
                }
                Some((0, reason)) if must_stop => {
                    let location = share.messages[0].location();
                    return Err(Error::Halted(format!(
                        "{location}: {reason}; fix the table and resume the source, or reset it past the record"
                    )));
                }
                // The records before the bad one go in first.
                Some((index, _)) if must_stop => count = *index,
                _ => match self.apply(table, past, share, decoding, &converted).await {
                    Err(Error::Ingest(IngestError::NoRoom)) if converted.taken > 1 => {
                        count = converted.taken / 2
                    }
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
        decoding: &Decoding,
        converted: &Converted,
    ) -> Result<()> {
        let (engine, bad) = (&self.context.engine, &converted.bad);
        let ends = share.ends(converted.taken);
        let ranges = self.offset_ranges(share, &ends, decoding.id());
        if !bad.is_empty() {
            self.write_letters(name, past, share, bad, &ends, &ranges)
                .await?;
        }
        if let Some((table, rows)) = &converted.rows {
            let good = converted.good.iter();
            let sources: Vec<_> = good.map(|index| share.row_source(&ends, *index)).collect();
            let writes = engine.writes();
            writes.deliver(table, &ranges, rows, &sources).await?;
        } else {
            for (end, range) in ends.iter().zip(&ranges) {
                let to = AppliedOffset {
                    next: end.next,
                    last: range.last,
                    ..range.start
                };
                starts::advance(&self.context, &self.partitions[end.partition_index], to).await?;
            }
        }
        if let Some(position) = &converted.arrived {
            Departures::of(engine, name).forget(position).await;
        }
        self.record_progress(converted, &ends, &ranges);
        Ok(())
    }

    async fn write_letters(
        &self,
        name: &TableName,
        past: &Past,
        share: &Share<'_>,
        bad: &[(usize, String)],
        ends: &[End],
        ranges: &[OffsetRange],
    ) -> Result<()> {
        let (engine, settings) = (&self.context.engine, &self.context.settings);
        let table = Entered::new(engine.catalog(), dead_letters::open(engine, name).await?).await?;
        // A late letter is behind the dead-letter table's applied offset: see `Past::letters_end`.
        let (mut late, mut keys) = (Vec::new(), Vec::new());
        let (mut new, mut sources) = (Vec::new(), Vec::new());
        for (index, reason) in bad {
            let message = share.messages[*index];
            let partition = &self.partitions[share.partition_indexes[*index]];
            if message.offset < past.letters_end(partition) {
                late.push((message, reason.as_str()));
                keys.push(dead_letters::idempotency_key(&message));
            } else {
                new.push((message, reason.as_str()));
                sources.push(share.row_source(ends, *index));
            }
        }
        let writes = engine.writes();
        writes
            .write_once(&table, &dead_letters::to_rows(settings, &late)?, &keys)
            .await?;
        // The dead-letter table gets only the batches with bad records. So its offset ranges begin at
        // the start offset, or its shards would refuse them for leaving a gap.
        let mut ranges = ranges.to_vec();
        for range in &mut ranges {
            range.offsets.start = range.start.next;
        }
        let rows = dead_letters::to_rows(settings, &new)?;
        Ok(writes.deliver(&table, &ranges, &rows, &sources).await?)
    }

    /// Updates the cursors, the status and the metrics, once the records are durable.
    fn record_progress(&self, converted: &Converted, ends: &[End], ranges: &[OffsetRange]) {
        let (state, settings) = (&self.context.state, &self.context.settings);
        for (end, range) in ends.iter().zip(ranges) {
            let partition = &self.partitions[end.partition_index];
            let cursor = &mut self.cursors.lock()[end.partition_index];
            cursor.applied = end.next;
            if converted.rows.is_some() {
                cursor.stored = end.next;
            }
            partition.raise_foremost(end.next, range.last);
            state.send_modify(|state| state.raise_offset(partition, end.next));
        }
        let labels = [("source", settings.name.clone())];
        let (records, letters) = (converted.taken as u64, converted.bad.len() as u64);
        metrics::counter!("memwal_source_records_total", &labels).increment(records);
        metrics::counter!("memwal_source_dead_letters_total", &labels).increment(letters);
    }

    fn offset_ranges(&self, share: &Share<'_>, ends: &[End], decoding: u64) -> Vec<OffsetRange> {
        let range = |end: &End| {
            let partition = &self.partitions[end.partition_index];
            let last = end.last.map(|index| Witness {
                decoding: Some(decoding),
                ..share.messages[index].witness()
            });
            OffsetRange {
                partition: partition.stored_as.clone(),
                start: partition.start,
                offsets: self.cursors.lock()[end.partition_index].stored..end.next,
                // The range may include records from before there was a table, which no shard knows of.
                last: last.or_else(|| partition.last_applied_before(end.next)),
            }
        };
        ends.iter().map(range).collect()
    }
}
