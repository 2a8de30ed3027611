//! What became of the records of a batch that was cut off, and is read again.
//!
//! Such a batch may have reached the dead letters and some shards. The second reading may judge a record
//! otherwise, since the settings or the table may have changed. Where the first verdict had its effect,
//! that one stands.

use std::collections::HashSet;

use arrow::array::RecordBatch;
use futures::TryStreamExt;
use memwal_table::TableName;

use super::deliver::route;
use super::message::{Message, Seen};
use super::plan::Lane;
use super::share::Share;
use super::{Context, dead_letters};
use crate::marks::{self, Marks, RowSource, Span};
use crate::{LiveTable, Result};

/// The marks of a table and of its dead letters, before any record was read again.
pub(super) struct Past {
    rows: Vec<Marks>,
    letters: Vec<Marks>,
    /// The lanes and offsets of the letters that the table's marks have not all passed.
    lettered: HashSet<(usize, i64)>,
}

impl Past {
    pub(super) async fn read(context: &Context, table: &TableName, lanes: &[Lane]) -> Result<Self> {
        let name = dead_letters::table_name(table)?;
        let (rows, letters) = (context.marks(table).await?, context.marks(&name).await?);
        let mut past = Self {
            rows,
            letters,
            lettered: HashSet::new(),
        };
        let resume = |lane: &Lane| {
            marks::lowest(&past.rows, &lane.stored_as, lane.start)
                .next
                .max(lane.passed())
        };
        let behind = lanes
            .iter()
            .enumerate()
            .filter(|(_, lane)| &lane.table == table);
        let behind: Vec<_> = behind
            .map(|(index, lane)| (index, lane, resume(lane)..past.letters_end(lane)))
            .filter(|(.., offsets)| !offsets.is_empty())
            .collect();
        if behind.is_empty() {
            return Ok(past);
        }
        context.engine.sync(&name).await?;
        let base = context.engine.table(&name).await?.table().refresh().await?;
        let mut scan = base.scan();
        while let Some(rows) = scan.try_next().await? {
            for letter in dead_letters::messages(&context.settings, &rows.batch).flatten() {
                let lane = behind.iter().find(|(_, lane, offsets)| {
                    lane.number() == letter.partition
                        && lane.topic.name == letter.topic
                        && offsets.contains(&letter.offset)
                });
                past.lettered
                    .extend(lane.map(|(index, ..)| (*index, letter.offset)));
            }
        }
        Ok(past)
    }

    /// The dead letters take no record before this offset as a record of its partition.
    pub(super) fn letters_end(&self, lane: &Lane) -> i64 {
        marks::highest(&self.letters, &lane.stored_as, lane.start).next
    }

    pub(super) fn annotate(&self, lanes: &[Lane], share: &mut Share<'_>) {
        let end = |lane: &Lane| {
            marks::highest(&self.rows, &lane.stored_as, lane.start)
                .next
                .max(self.letters_end(lane))
        };
        let mut current = None;
        for (&lane, message) in share.lanes.iter().zip(&mut share.messages) {
            current.take_if(|(known, _)| *known != lane);
            if message.offset < current.get_or_insert_with(|| (lane, end(&lanes[lane]))).1 {
                message.seen = match self.lettered.contains(&(lane, message.offset)) {
                    true => Seen::Lettered,
                    false => Seen::Passed,
                };
            }
        }
    }

    /// The indices of those messages whose rows their shards have. `sources` names each one's span.
    pub(super) async fn applied(
        &self,
        context: &Context,
        table: &LiveTable,
        spans: &[Span],
        messages: &[Message<'_>],
        sources: &[RowSource],
    ) -> Result<HashSet<usize>> {
        let base = table.table().base();
        let (keys, indices) = match base.layout().is_keyed() {
            true => context
                .keys_of(table, messages)
                .await
                .map(|of| (of.keys, of.indices))?,
            false => (
                RecordBatch::new_empty(base.layout().key().clone()),
                (0..messages.len()).collect(),
            ),
        };
        let sources: Vec<_> = indices.iter().map(|index| sources[*index]).collect();
        let by_shard = route(&base, base.settings().shards, spans, &keys, &sources)?;
        let mut applied = HashSet::new();
        for (marks, rows) in self.rows.iter().zip(by_shard) {
            let has = |row: &usize| {
                let Span {
                    partition, start, ..
                } = &spans[sources[*row].span as usize];
                sources[*row].offset < marks.get(partition, *start).next
            };
            let rows = rows.values().iter().map(|row| *row as usize);
            applied.extend(rows.filter(has).map(|row| indices[row]));
        }
        Ok(applied)
    }
}
