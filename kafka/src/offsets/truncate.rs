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

use std::sync::Arc;

use memwal_ingest::offsets::AppliedOffsets;
use memwal_storage::TableName;
use serde::{Deserialize, Serialize};

use super::partition::SourcePartition;
use super::plan::applied_offsets;
use super::starts::StartOffsets;
use crate::config::{OnLostOffsets, OnTruncate};
use crate::format::convert::Converter;
use crate::format::debezium::lineage::Lineage;
use crate::format::debezium::position::SourcePosition;
use crate::format::message::Message;
use crate::source::brokers::OffsetSpec;
use crate::source::native::Topic;
use crate::source::probe::Probe;
use crate::{Context, Error, Result};

const ADVICE: &str = "to keep the rows and go on, set `on_truncate = \"ignore\"`";

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub(crate) struct Truncate {
    pub(crate) position: SourcePosition,
    /// Where its event is.
    partition: i32,
    offset: i64,
    /// The lowest of the rounds that it began, until the table is known to have been emptied.
    pending_round: Option<u64>,
}

impl Truncate {
    /// Whether a partition that is read from `next` has the event.
    pub(super) fn is_ahead_of(&self, partition: i32, next: i64) -> bool {
        partition == self.partition && next <= self.offset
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
    let earliest = context
        .brokers
        .topic_offsets(topic, OffsetSpec::Earliest)
        .await?;

    let truncate = Truncate {
        position,
        partition: event.partition,
        offset: event.offset,
        pending_round: Some(starts.next_round()),
    };
    let mut probe = Probe::new(context.clone());
    for partition in partitions {
        let number = partition.number();
        let next = if number == event.partition {
            event.offset + 1
        } else {
            let held_from = earliest.get(&partition.key()).copied().unwrap_or(0);
            let applied = partition.highest(&rows).next.max(starts.of(number).next);
            // The start offset is no limit: after a reset or a rewind, the table has rows from before it.
            let lowest = held_from.min(applied);
            match restart_offset(context, &mut probe, position, partition, lowest, applied).await? {
                Some(offset) => offset,
                None => check_nothing_lost(context, partition, lowest, event).map(|()| lowest)?,
            }
        };
        starts.reset_rows(number, next);
    }
    starts.truncate = Some(truncate);
    stored.replace(&starts).await
}

/// The table must not be emptied of later rows that cannot be read again. The broker has no record of this
/// partition from before the truncate, and none at all before `held_from`.
fn check_nothing_lost(
    context: &Context,
    partition: &SourcePartition,
    held_from: i64,
    event: &Message<'_>,
) -> Result<()> {
    if held_from <= partition.start.next
        || event
            .timestamp_ms
            .is_some_and(|time_ms| partition.were_written_by(held_from, time_ms))
        || context.settings.on_lost_offsets == OnLostOffsets::Earliest
    {
        return Ok(());
    }
    let (location, number) = (event.location(), partition.number());
    Err(Error::Halted(format!(
        "{location}: the source's table was truncated, but partition {number} no longer has its records before offset {held_from}, \
         which may hold later rows; to empty the table anyway, set `on_lost_offsets = \"earliest\"`; {ADVICE}"
    )))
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

/// An offset after `lowest`, up to `applied`, from which every change after the truncate can be read. Any
/// record from before the truncate will do: if a later change precedes it, the connector has gone back,
/// and sends that change again. The steps double, so about twice the necessary records are read again at most.
async fn restart_offset(
    context: &Context,
    probe: &mut Probe,
    truncate: SourcePosition,
    partition: &SourcePartition,
    lowest: i64,
    applied: i64,
) -> Result<Option<i64>> {
    let converter = Converter::new(context, &partition.table);
    let steps: Vec<i64> = (0..62)
        .map(|power| 1 << power)
        .take_while(|step| *step <= applied - lowest)
        .collect();
    for step in &steps {
        let offset = applied - step;
        let found = position_at(&converter, probe, partition, offset).await?;
        if found.is_some_and(|found| found.is_at_or_before(&truncate)) {
            return Ok(Some(offset + 1));
        }
    }
    // The last step may have passed over the first records.
    for step in &steps {
        let offset = lowest + step - 1;
        if let Some(found) = position_at(&converter, probe, partition, offset).await? {
            return Ok(found.is_at_or_before(&truncate).then_some(offset + 1));
        }
    }
    Ok(None)
}

async fn position_at(
    converter: &Converter<'_>,
    probe: &mut Probe,
    partition: &SourcePartition,
    offset: i64,
) -> Result<Option<SourcePosition>> {
    let batch = probe.fetch(partition, offset).await?;
    match batch
        .messages_of(&partition.topic.name, partition.number())
        .pop()
    {
        Some(message) => converter.source_position(&message).await,
        None => Ok(None),
    }
}
