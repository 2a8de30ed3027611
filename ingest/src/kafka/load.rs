//! Applies one batch to its tables. For each, in this order: the columns that the records need,
//! the dead letters, the rows. So a mark never passes a bad record before its letter is durable.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use memwal_merger::Backoff;
use memwal_table::TableName;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::batch::Batch;
use super::config::OnBadRecord;
use super::convert::Converted;
use super::message::Message;
use super::plan::Lane;
use super::status::Part;
use super::{Context, dead_letters};
use crate::marks::{RowSource, Span};
use crate::{Error, Result};

const MAX_RETRY_WAIT: Duration = Duration::from_secs(2);

pub(super) struct Loader {
    context: Arc<Context>,
    lanes: Arc<[Lane]>,
    ending: CancellationToken,
    cursors: Mutex<Vec<Cursor>>,
}

#[derive(Clone, Copy)]
struct Cursor {
    /// All records before this offset have had their effect.
    applied: i64,
    /// What the table's marks say. It stays behind while no record has been fit to create the table.
    marked: i64,
}

/// One table's share of a batch.
#[derive(Default)]
struct Share<'a> {
    messages: Vec<Message<'a>>,
    /// The lane of each message.
    lanes: Vec<usize>,
    reached: Vec<(usize, i64)>,
}

/// The lanes that some messages move, ascending, each with the offset that it moves to.
struct Ends(Vec<(usize, i64)>);

impl Loader {
    pub(super) fn new(
        context: Arc<Context>,
        lanes: Arc<[Lane]>,
        ending: CancellationToken,
    ) -> Self {
        let cursors = lanes.iter().map(|lane| Cursor {
            applied: lane.resume,
            marked: lane.resume,
        });
        Self {
            context,
            cursors: Mutex::new(cursors.collect()),
            lanes,
            ending,
        }
    }

    pub(super) fn applied(&self, lane: usize) -> i64 {
        self.cursors.lock()[lane]
            .applied
            .max(self.lanes[lane].passed())
    }

    /// Tries again after every failure that may pass, until the session ends.
    pub(super) async fn load(&self, batch: &Batch) -> Result<()> {
        let mut shares: BTreeMap<&TableName, Share<'_>> = BTreeMap::new();
        for (lane, message) in batch.messages(&self.lanes) {
            let share = shares.entry(&self.lanes[lane].table).or_default();
            share.messages.push(message);
            share.lanes.push(lane);
        }
        for &(lane, offset) in &batch.reached {
            shares
                .entry(&self.lanes[lane].table)
                .or_default()
                .reached
                .push((lane, offset));
        }

        let mut backoff = Backoff::up_to(MAX_RETRY_WAIT);
        loop {
            match self.attempt(&mut shares).await {
                Err(error) if error.may_pass() => {
                    self.context.report(Part::Load, Some(error.to_string()))
                }
                outcome => {
                    self.context.report(Part::Load, None);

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
                outcome.map_err(|error| self.context.engine.excuse(error).in_table(table))
            })
    }

    /// If a topic still has its id after the records were fetched, they are that topic's, and not
    /// those of a successor that happens to have the same offsets.
    async fn confirm_topics(&self, shares: &BTreeMap<&TableName, Share<'_>>) -> Result<()> {
        let lanes = shares
            .values()
            .flat_map(|share| share.ends(share.messages.len()).0);
        let expected: BTreeSet<_> = lanes
            .map(|(lane, _)| (&self.lanes[lane].topic.name, self.lanes[lane].topic.id))
            .collect();
        let names = expected.iter().map(|(name, _)| (*name).clone()).collect();
        let found = self.context.cluster.describe(names).await?;
        let found: BTreeSet<_> = found.iter().map(|topic| (&topic.name, topic.id)).collect();
        (found == expected).then_some(()).ok_or(Error::OutOfStep)
    }

    /// Takes from `share` what has been applied.
    async fn load_share(&self, table: &TableName, share: &mut Share<'_>) -> Result<()> {
        let mut count = share.messages.len();
        while !(share.messages.is_empty() && share.reached.is_empty()) {
            let converted = self
                .context
                .convert(table, &share.messages[..count])
                .await?;
            match converted.bad.first() {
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
                _ => match self.apply(table, share, &converted).await {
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
        share: &Share<'_>,
        converted: &Converted,
    ) -> Result<()> {
        let (context, ends) = (&self.context, share.ends(converted.taken));
        let source_of = |index: usize| RowSource {
            span: ends.span_of(share.lanes[index]),
            offset: share.messages[index].offset,
        };
        if !converted.bad.is_empty() {
            // Only the batches with bad records reach that table, so its spans leave no gap.
            let spans = self.spans(&ends, |lane| self.lanes[lane].start.next);
            let letters = dead_letters::to_rows(
                &context.settings,
                converted
                    .bad
                    .iter()
                    .map(|(index, reason)| (&share.messages[*index], reason.as_str())),
            )?;
            let sources: Vec<_> = converted
                .bad
                .iter()
                .map(|(index, _)| source_of(*index))
                .collect();
            let table = context
                .engine
                .enter(dead_letters::open(&context.engine, name).await?)
                .await?;
            context
                .engine
                .deliver(&table, &spans, &letters, &sources)
                .await?;
        }
        if let Some((table, rows)) = &converted.rows {
            let spans = self.spans(&ends, |lane| self.cursors.lock()[lane].marked);
            let sources: Vec<_> = converted
                .good
                .iter()
                .map(|index| source_of(*index))
                .collect();
            context
                .engine
                .deliver(table, &spans, rows, &sources)
                .await?;
        } else {
            for &(lane, end) in &ends.0 {
                context.advance_start(&self.lanes[lane], end).await?;
            }
        }

        for &(lane, end) in &ends.0 {
            let cursor = &mut self.cursors.lock()[lane];
            cursor.applied = end;
            cursor.marked = if converted.rows.is_some() {
                end
            } else {
                cursor.marked
            };
            context
                .state
                .send_modify(|state| state.raise_offset(&self.lanes[lane], end));
        }
        let labels = [("source", context.settings.name.clone())];
        metrics::counter!("memwal_source_records_total", &labels).increment(converted.taken as u64);
        metrics::counter!("memwal_source_dead_letters_total", &labels)
            .increment(converted.bad.len() as u64);
        Ok(())
    }

    fn spans(&self, ends: &Ends, from: impl Fn(usize) -> i64) -> Vec<Span> {
        let span = |&(lane, end): &(usize, i64)| Span {
            partition: self.lanes[lane].stored_as.clone(),
            start: self.lanes[lane].start,
            offsets: from(lane)..end,
        };
        ends.0.iter().map(span).collect()
    }
}

impl Share<'_> {
    /// Where the first `count` messages leave their lanes.
    fn ends(&self, count: usize) -> Ends {
        let mut ends = BTreeMap::new();
        // A lane's messages come in runs, and only the last of a run matters.
        for index in (0..count)
            .filter(|index| index + 1 == count || self.lanes[*index] != self.lanes[index + 1])
        {
            ends.insert(self.lanes[index], self.messages[index].offset + 1);
        }
        if count == self.messages.len() {
            ends.extend(self.reached.iter().copied());
        }
        Ends(ends.into_iter().collect())
    }

    fn remove(&mut self, count: usize) {
        self.messages.drain(..count);
        self.lanes.drain(..count);
        if self.messages.is_empty() {
            self.reached.clear();
        }
    }
}

impl Ends {
    fn span_of(&self, lane: usize) -> u32 {
        self.0.partition_point(|(other, _)| *other < lane) as u32
    }
}
