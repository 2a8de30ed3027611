//! Keeps the outcome of each record the same when an interrupted batch is read again.
//!
//! Such a batch may have reached the dead letters and some shards. If it has reached a shard, it is decoded
//! again with the settings of the first time, so that each record goes to the same shard. The table may
//! still have changed which records are bad. Where the first decision took effect, it stands.

use std::collections::{HashMap, HashSet};

use futures::TryStreamExt;
use memwal_ingest::offsets::{self, AppliedOffsets};
use memwal_ingest::route_by_partition;
use memwal_storage::TableName;
use memwal_table::{Router, scan_rows_of};

use super::partition::SourcePartition;
use super::plan::applied_offsets;
use crate::format::convert::{Converted, Converter};
use crate::format::decoding::Decoding;
use crate::format::keys::keys_of;
use crate::format::message::Seen;
use crate::source::share::Share;
use crate::{Context, Error, Result, dead_letters};

/// The applied offsets of a table and of its dead letters, before any record was read again.
pub(crate) struct Past {
    rows: Vec<AppliedOffsets>,
    letters: Vec<AppliedOffsets>,
    /// By partition index, the offset that every shard has reached. Another node may have got that far.
    passed: HashMap<usize, i64>,
    /// The partition index and offset of each dead letter that some shard of the table has not passed.
    lettered: HashSet<(usize, i64)>,
    /// By partition index, the end of a batch that was begun with other settings, and those.
    decoded_otherwise: HashMap<usize, (i64, Decoding)>,
}

impl Past {
    pub(crate) async fn read(
        context: &Context,
        table: &TableName,
        partitions: &[SourcePartition],
    ) -> Result<Self> {
        let (engine, name) = (&context.engine, dead_letters::table_name(table)?);
        let mut past = Self {
            rows: applied_offsets(engine, table).await?,
            letters: applied_offsets(engine, &name).await?,
            passed: HashMap::new(),
            lettered: HashSet::new(),
            decoded_otherwise: HashMap::new(),
        };
        past.find_decodings(context, table, partitions).await?;
        // The offsets that the dead letters have passed, but not every shard of the table.
        let mut behind = Vec::new();
        for (index, partition) in partitions.iter().enumerate() {
            if &partition.table != table {
                continue;
            }
            let resume = partition.lowest(&past.rows).next.max(partition.passed());
            past.passed.insert(index, resume);
            let offsets = resume..past.letters_end(partition);
            if !offsets.is_empty() {
                behind.push((index, partition, offsets));
            }
        }
        if behind.is_empty() || past.letters.is_empty() {
            return Ok(past);
        }
        engine.sync(&name).await?;
        let catalog = engine.catalog();
        let base = catalog.table(&name).await?.table().refresh().await?;
        let mut scan = scan_rows_of(&base, &["topic", "partition", "offset"].map(String::from));
        while let Some(rows) = scan.try_next().await? {
            for letter in dead_letters::messages(&context.settings, &rows.batch).flatten() {
                let found = behind.iter().find(|(_, partition, offsets)| {
                    partition.number() == letter.partition
                        && partition.topic.name == letter.topic
                        && offsets.contains(&letter.offset)
                });
                if let Some((index, ..)) = found {
                    past.lettered.insert((*index, letter.offset));
                }
            }
        }
        Ok(past)
    }

    async fn find_decodings(
        &mut self,
        context: &Context,
        table: &TableName,
        partitions: &[SourcePartition],
    ) -> Result<()> {
        let Some(live) = context.engine.catalog().existing(table).await? else {
            return Ok(());
        };
        let mut of_shards = self.rows.clone();
        of_shards.extend(live.offsets_before_resharding().cloned());
        let current = context.settings.decoding.id();
        for (index, partition) in partitions.iter().enumerate() {
            if &partition.table == table
                && let Some(last) = partition.highest(&of_shards).last
                && last.offset >= partition.lowest(&self.rows).next
                && let Some(id) = last.decoding.filter(|id| *id != current)
                && let Some(decoding) = Decoding::load(context, id).await?
            {
                if decoding.has_registry && context.registry.is_none() {
                    return Err(Error::Halted(format!(
                        "table `{table}`: a batch was cut off, and needs `schema_registry` to be finished; set it again until the source has caught up"
                    )));
                }
                let end = last.offset + 1;
                self.decoded_otherwise.insert(index, (end, decoding));
            }
        }
        Ok(())
    }

    /// The settings for the first message, and the number of messages from there on that have the same.
    pub(crate) fn leading_decoding<'a>(
        &'a self,
        current: &'a Decoding,
        share: &Share<'_>,
    ) -> (&'a Decoding, usize) {
        if self.decoded_otherwise.is_empty() {
            return (current, share.messages.len());
        }
        let each = share.partition_indexes.iter().zip(&share.messages);
        let mut decodings = each
            .map(|(index, message)| match self.decoded_otherwise.get(index) {
                Some((end, earlier)) if message.offset < *end => earlier,
                _ => current,
            })
            .peekable();
        let first = decodings.peek().copied().unwrap_or(current);
        (first, decodings.take_while(|next| *next == first).count())
    }

    /// The dead-letter table's highest applied offset. It would drop an earlier record as a duplicate, so a
    /// letter for one is written under an idempotency key instead.
    pub(crate) fn letters_end(&self, partition: &SourcePartition) -> i64 {
        offsets::highest(&self.letters, &partition.stored_as, partition.letters_start).next
    }

    /// Sets `seen` in the messages that have been read before.
    pub(crate) fn annotate(&self, partitions: &[SourcePartition], share: &mut Share<'_>) {
        let mut messages = share.messages.iter_mut();
        for run in share.partition_indexes.chunk_by(usize::eq) {
            let partition = &partitions[run[0]];
            let rows_end = partition.highest(&self.rows).next;
            let end = rows_end.max(partition.highest(&self.letters).next);
            let letters_end = self.letters_end(partition);
            let passed = self.passed.get(&run[0]).copied().unwrap_or_default();
            for message in messages.by_ref().take(run.len()) {
                let has_letter = message.offset < letters_end
                    && self.lettered.contains(&(run[0], message.offset));
                if has_letter || message.offset < passed {
                    message.seen = Seen::Settled;
                } else if message.offset < end {
                    message.seen = Seen::Passed;
                }
            }
        }
    }

    /// Removes from `converted.bad` the messages that their shard has already applied as rows.
    pub(crate) async fn skip_applied(
        &self,
        converter: &Converter<'_>,
        partitions: &[SourcePartition],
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
        let partition_of = |index: usize| &partitions[share.partition_indexes[index]];
        // `by_shard` holds positions in `indices`, which holds the indices of messages.
        let (indices, by_shard): (Vec<_>, _) = if base.layout().is_keyed() {
            let messages: Vec<_> = candidates.iter().map(|at| share.messages[*at]).collect();
            let (keys, mentions) = keys_of(converter, table, &messages).await?;
            let by_shard = Router::new(&base).route(&keys)?;
            let indices = mentions.iter().map(|mention| candidates[mention.index]);
            (indices.collect(), by_shard)
        } else {
            let names = candidates.iter().map(|at| &partition_of(*at).stored_as);
            let by_shard = route_by_partition(names, base.settings().shards);
            (candidates, by_shard)
        };
        let mut applied = HashSet::new();
        for (of_shard, rows) in self.rows.iter().zip(by_shard) {
            for index in rows.values().iter().map(|row| indices[*row as usize]) {
                let partition = partition_of(index);
                let next = of_shard.get(&partition.stored_as, partition.start).next;
                if share.messages[index].offset < next {
                    applied.insert(index);
                }
            }
        }
        converted.bad.retain(|(index, _)| !applied.contains(index));
        Ok(())
    }
}
