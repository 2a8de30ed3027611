//! Applies a Debezium truncate, in order with the records of all partitions.
//!
//! The event is in one partition. By the time it is read, others may have been applied beyond it, or may still
//! hold rows from before it. So:
//!
//! 1. [`begin`] moves every partition back to a record from before the truncate. One compare-and-swap of the
//!    start offsets stores these new rounds, and the truncate's position in the source's log.
//! 2. [`finish`] runs in whichever plan comes next, on any node. One commit empties the table and starts its
//!    applied offsets in the new rounds, which fences off the consumers of the old ones.
//! 3. From then on, readers drop the events whose position precedes the truncate's.

use std::collections::BTreeMap;
use std::sync::Arc;

use memwal_ingest::offsets::AppliedOffsets;
use memwal_storage::TableName;
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

use super::plan::{SourcePartition, applied_offsets};
use super::starts::{StartOffsets, group_id};
use crate::config::OnTruncate;
use crate::format::convert::Converter;
use crate::format::debezium::lineage::Lineage;
use crate::format::debezium::position::SourcePosition;
use crate::format::message::Message;
use crate::source::batch::Batch;
use crate::source::brokers::OffsetSpec;
use crate::source::fetcher::Fetcher;
use crate::source::native::Topic;
use crate::{Context, Error, Result, dead_letters};

const ADVICE: &str = "to keep the rows and go on, set `on_truncate = \"ignore\"`";

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub(crate) struct Truncate {
    pub(crate) position: SourcePosition,
    /// Where its event is.
    partition: i32,
    offset: i64,
    /// The lowest of the rounds that it began, until the table is known to have been emptied.
    pending_round: Option<u64>,
    /// By partition, how far the dead letters had come. The records before that are read again.
    letters_ends: BTreeMap<i32, i64>,
}

impl Truncate {
    /// `None` if the event will be read, and so applied, again.
    pub(super) fn after_reset(mut self, partition: i32, next: i64) -> Option<Self> {
        self.letters_ends.remove(&partition);
        (partition != self.partition || next > self.offset).then_some(self)
    }

    pub(crate) fn letters_end(&self, partition: i32) -> Option<i64> {
        self.letters_ends.get(&partition).copied()
    }
}

/// Stores the truncate that `event` holds. `partitions` are all that feed its table, and must then be planned again.
pub(crate) async fn begin(
    context: &Arc<Context>,
    partitions: &[&SourcePartition],
    position: SourcePosition,
    event: &Message<'_>,
) -> Result<()> {
    let SourcePartition { table, topic, .. } = partitions[0];
    let rows = applied_offsets(&context.engine, table).await?;
    check_applicable(context, partitions, &rows, &position, event).await?;
    let stored = StartOffsets::read(context, table, &topic.name).await?;
    let mut starts = stored.for_topic(topic.id).ok_or(Error::OutOfStep)?;
    starts.check_rounds(partitions)?;
    let letters = applied_offsets(&context.engine, &dead_letters::table_name(table)?).await?;
    let earliest = context
        .brokers
        .topic_offsets(topic, OffsetSpec::Earliest)
        .await?;

    let mut truncate = Truncate {
        position,
        partition: event.partition,
        offset: event.offset,
        pending_round: Some(starts.next_round()),
        letters_ends: BTreeMap::new(),
    };
    let mut search = Search::new(context, position).await?;
    for partition in partitions {
        let number = partition.number();
        let next = if number == event.partition {
            event.offset + 1
        } else {
            let held_from = earliest.get(&partition.key()).copied().unwrap_or(0);
            let applied = partition.highest(&rows).next.max(starts.of(number).next);
            // The start offset is no limit: after a reset or a rewind, the table has rows from before it.
            let lowest = held_from.min(applied);
            search.restart_offset(partition, lowest, applied).await?
        };
        let lettered = partition.highest(&letters);
        let earlier = partition
            .truncate
            .as_ref()
            .and_then(|earlier| earlier.letters_end(number));
        let end = earlier.max((lettered != partition.start).then_some(lettered.next));
        truncate
            .letters_ends
            .extend(end.filter(|end| *end > next).map(|end| (number, end)));
        starts.reset(number, next);
    }
    starts.truncate = Some(truncate);
    stored.replace(&starts).await
}

async fn check_applicable(
    context: &Context,
    partitions: &[&SourcePartition],
    applied: &[AppliedOffsets],
    position: &SourcePosition,
    event: &Message<'_>,
) -> Result<()> {
    let SourcePartition {
        table,
        topic,
        stored_as,
        ..
    } = partitions[0];
    let has_other_topic = applied
        .iter()
        .flat_map(AppliedOffsets::iter)
        .any(|(other, _)| other.topic != stored_as.topic);
    let problem = if context.settings.on_truncate != OnTruncate::Apply {
        "to follow it, set `on_truncate = \"apply\"`"
    } else if has_other_topic
        || partitions.iter().any(|other| other.topic != *topic)
        || !Lineage::read(context, table).await?.is_only(&topic.name)
    {
        "several topics or source tables feed the mirror, so it cannot be emptied"
    } else if !position.is_known() && partitions.len() > 1 {
        "the event has no position and no time, so its order with other partitions is unknown"
    } else {
        return Ok(());
    };
    let location = event.location();
    Err(Error::Halted(format!(
        "{location}: the source's table was truncated; {problem}; {ADVICE}"
    )))
}

/// Empties the table if a truncate is pending, and notes in `starts` that it no longer is.
pub(super) async fn finish(
    context: &Context,
    name: &TableName,
    topic: &Topic,
    starts: &mut StartOffsets,
) -> Result<()> {
    let pending = starts
        .truncate
        .as_mut()
        .and_then(|truncate| truncate.pending_round.take());
    let Some(round) = pending else {
        return Ok(());
    };
    let start = |number| {
        (
            context.settings.stored_partition(&topic.name, number),
            starts.of(number),
        )
    };
    let fences: Vec<_> = (0..topic.partitions).map(start).collect();
    let is_done = |of_shards: &[AppliedOffsets]| {
        let mut applied = of_shards.iter().flat_map(AppliedOffsets::iter);
        applied.any(|(partition, at)| partition.topic == fences[0].0.topic && at.round >= round)
    };
    let (engine, catalog) = (&context.engine, context.engine.catalog());
    let emptying = async {
        match catalog.existing(name).await? {
            Some(table) => {
                engine
                    .ddl()
                    .truncate(table, fences.clone().into(), is_done)
                    .await
            }
            None => Ok(()),
        }
    };
    emptying
        .await
        .map_err(|error| Error::from(error).in_table(catalog, name))
}

/// Looks for records from before a truncate.
struct Search<'a> {
    context: &'a Arc<Context>,
    truncate: SourcePosition,
    /// It is lent to a blocking thread for each read.
    fetcher: Option<Fetcher>,
    group: String,
}

impl<'a> Search<'a> {
    async fn new(context: &'a Arc<Context>, truncate: SourcePosition) -> Result<Self> {
        Ok(Self {
            context,
            truncate,
            fetcher: None,
            group: group_id(context).await?,
        })
    }

    /// An offset from `lowest` to `applied` from which every change after the truncate can be read. Any
    /// record from before the truncate will do: if a later change precedes it, the connector has gone back,
    /// and sends that change again. The steps double, so about twice the necessary records are read again at most.
    async fn restart_offset(
        &mut self,
        partition: &SourcePartition,
        lowest: i64,
        applied: i64,
    ) -> Result<i64> {
        let converter = Converter::new(self.context, &partition.table);
        let mut step = 1;
        while applied - step >= lowest {
            let offset = applied - step;
            let batch = self.fetch(partition, offset).await?;
            for message in batch.messages_of(&partition.topic.name, partition.number()) {
                let position = converter.source_position(&message).await?;
                if position.is_some_and(|position| position.is_at_or_before(&self.truncate)) {
                    return Ok(offset + 1);
                }
            }
            step *= 2;
        }
        Ok(lowest)
    }

    /// The record at `offset`, if there is one.
    async fn fetch(&mut self, partition: &SourcePartition, offset: i64) -> Result<Batch> {
        let (context, group, lent) = (
            self.context.clone(),
            self.group.clone(),
            self.fetcher.take(),
        );
        let (topic, number) = partition.key();
        let reading = spawn_blocking(move || {
            let fetcher = lent.map_or_else(|| Fetcher::new(&context.settings, &group), Ok)?;
            let mut found = Batch::default();
            fetcher.read_batches(&topic, number, offset..offset + 1, usize::MAX, |batch| {
                found = batch;
                Ok(())
            })?;
            Ok((fetcher, found))
        });
        let (fetcher, found) = reading.await.unwrap_or_else(|_| Err(Error::crashed()))?;
        self.fetcher = Some(fetcher);
        Ok(found)
    }
}

/// Closing a consumer blocks.
impl Drop for Search<'_> {
    fn drop(&mut self) {
        let fetcher = self.fetcher.take();
        spawn_blocking(move || drop(fetcher));
    }
}
