//! Keeps the outcome of each record the same when an interrupted batch is read again.
//!
//! Such a batch may have reached the dead letters and some shards. The second read may decide otherwise
//! whether a record is bad, since the settings or the table may have changed. Where the first decision took
//! effect, it stands.

use std::collections::HashSet;

use futures::TryStreamExt;
use memwal_ingest::offsets::{self, AppliedOffsets};
use memwal_ingest::{Result, route_by_partition};
use memwal_storage::TableName;

use super::plan::SourcePartition;
use crate::format::convert::Converted;
use crate::format::message::Seen;
use crate::source::share::Share;
use crate::{Context, dead_letters};

/// The applied offsets of a table and of its dead letters, before any record was read again.
pub(crate) struct Past {
    rows: Vec<AppliedOffsets>,
    letters: Vec<AppliedOffsets>,
    /// The partition index and offset of each dead letter that some shard of the table has not passed.
    lettered: HashSet<(usize, i64)>,
}

impl Past {
    pub(crate) async fn read(
        context: &Context,
        table: &TableName,
        source_partitions: &[SourcePartition],
    ) -> Result<Self> {
        let name = dead_letters::table_name(table)?;
        let (rows, letters) = (
            context.applied_offsets(table).await?,
            context.applied_offsets(&name).await?,
        );
        let mut past = Self {
            rows,
            letters,
            lettered: HashSet::new(),
        };
        let resume = |source_partition: &SourcePartition| {
            offsets::lowest(
                &past.rows,
                &source_partition.stored_as,
                source_partition.start,
            )
            .next
            .max(source_partition.passed())
        };
        let behind = source_partitions
            .iter()
            .enumerate()
            .filter(|(_, source_partition)| &source_partition.table == table);
        let behind: Vec<_> = behind
            .map(|(index, source_partition)| {
                (
                    index,
                    source_partition,
                    resume(source_partition)..past.letters_end(source_partition),
                )
            })
            .filter(|(.., offsets)| !offsets.is_empty())
            .collect();
        if behind.is_empty() {
            return Ok(past);
        }
        context.engine.sync(&name).await?;
        let base = context
            .engine
            .catalog()
            .table(&name)
            .await?
            .table()
            .refresh()
            .await?;
        let mut scan = memwal_table::scan_rows(&base);
        while let Some(rows) = scan.try_next().await? {
            for letter in dead_letters::messages(&context.settings, &rows.batch).flatten() {
                let source_partition = behind.iter().find(|(_, source_partition, offsets)| {
                    source_partition.number() == letter.partition
                        && source_partition.topic.name == letter.topic
                        && offsets.contains(&letter.offset)
                });
                past.lettered
                    .extend(source_partition.map(|(index, ..)| (*index, letter.offset)));
            }
        }
        Ok(past)
    }

    /// The dead-letter table's highest applied offset. It would drop an earlier record as a duplicate, so a
    /// letter for one is written under an idempotency key instead.
    pub(crate) fn letters_end(&self, source_partition: &SourcePartition) -> i64 {
        offsets::highest(
            &self.letters,
            &source_partition.stored_as,
            source_partition.start,
        )
        .next
    }

    pub(crate) fn annotate(&self, source_partitions: &[SourcePartition], share: &mut Share<'_>) {
        let end = |source_partition: &SourcePartition| {
            offsets::highest(
                &self.rows,
                &source_partition.stored_as,
                source_partition.start,
            )
            .next
            .max(self.letters_end(source_partition))
        };
        let mut current = None;
        for (&source_partition, message) in share.source_partitions.iter().zip(&mut share.messages)
        {
            current.take_if(|(known, _)| *known != source_partition);
            if message.offset
                < current
                    .get_or_insert_with(|| {
                        (source_partition, end(&source_partitions[source_partition]))
                    })
                    .1
            {
                message.seen = match self.lettered.contains(&(source_partition, message.offset)) {
                    true => Seen::Lettered,
                    false => Seen::Passed,
                };
            }
        }
    }

    /// Removes from `converted.bad` the messages that their shard has already applied as rows.
    pub(crate) async fn skip_applied(
        &self,
        context: &Context,
        source_partitions: &[SourcePartition],
        share: &Share<'_>,
        converted: &mut Converted,
    ) -> Result<()> {
        let bad = converted.bad.iter().map(|(index, _)| *index);
        let candidates: Vec<_> = bad
            .filter(|index| share.messages[*index].seen == Seen::Passed)
            .collect();
        let Some((table, _)) = converted.rows.as_ref().filter(|_| !candidates.is_empty()) else {
            return Ok(());
        };
        let base = table.table().base();
        let (indices, by_shard): (Vec<_>, _) = if base.layout().is_keyed() {
            let messages: Vec<_> = candidates
                .iter()
                .map(|index| share.messages[*index])
                .collect();
            let (keys, mentions) = context.keys_of(table, &messages).await?;
            (
                mentions
                    .iter()
                    .map(|mention| candidates[mention.index])
                    .collect(),
                memwal_table::Router::new(&base).route(&keys)?,
            )
        } else {
            let partitions = candidates
                .iter()
                .map(|index| &source_partitions[share.source_partitions[*index]].stored_as);
            let by_shard = route_by_partition(partitions, base.settings().shards);
            (candidates, by_shard)
        };
        let mut applied = HashSet::new();
        for (applied_offsets, rows) in self.rows.iter().zip(by_shard) {
            let has = |index: &usize| {
                let source_partition = &source_partitions[share.source_partitions[*index]];
                share.messages[*index].offset
                    < applied_offsets
                        .get(&source_partition.stored_as, source_partition.start)
                        .next
            };
            applied.extend(
                rows.values()
                    .iter()
                    .map(|row| indices[*row as usize])
                    .filter(has),
            );
        }
        converted.bad.retain(|(index, _)| !applied.contains(index));
        Ok(())
    }
}
