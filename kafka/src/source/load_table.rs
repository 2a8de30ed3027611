//! Applies one table's share of a batch, in this order: the columns that the records need, the dead letters,
//! the rows. So an applied offset never passes a bad record before its dead letter is durable.

use std::sync::Arc;

use memwal_ingest::offsets::{AppliedOffset, OffsetRange, Witness};
use memwal_ingest::{Entered, Error as IngestError};
use memwal_storage::TableName;

use super::probe::Probe;
use super::share::{End, Share};
use crate::config::{OnBadRecord, OnTruncate};
use crate::format::convert::{Converted, Converter};
use crate::format::debezium::departures::Departures;
use crate::format::debezium::lineage::Lineage;
use crate::format::decoding::Decoding;
use crate::format::message::{Interruption, Message};
use crate::offsets::partition::SourcePartition;
use crate::offsets::redelivery::Past;
use crate::offsets::tombstones::mark_truncated;
use crate::offsets::truncate::Truncate;
use crate::offsets::{starts, truncate};
use crate::{Context, Error, Result, dead_letters};

pub(crate) struct TableLoader {
    context: Arc<Context>,
    name: TableName,
    /// Those of the whole source.
    partitions: Arc<[SourcePartition]>,
    past: Option<Past>,
    lineage: Lineage,
    probe: Probe,
    /// Set until the plan's rounds have been confirmed while the table existed. A truncate fences off older
    /// rounds through the table, so it cannot do that while there is none.
    must_confirm_rounds: bool,
}

impl TableLoader {
    pub(crate) fn new(
        context: Arc<Context>,
        name: TableName,
        partitions: Arc<[SourcePartition]>,
    ) -> Self {
        Self {
            must_confirm_rounds: context.settings.on_truncate == OnTruncate::Apply,
            past: None,
            lineage: Lineage::default(),
            probe: Probe::new(context.clone()),
            context,
            name,
            partitions,
        }
    }

    /// Applies what it can of `share`, and leaves the rest in it: after a failure, or in partitions that must wait.
    pub(crate) async fn load(&mut self, share: &mut Share<'_>) -> Result<()> {
        let mut is_outdated = false;
        for partition in self.own_partitions() {
            is_outdated |= partition.take_partial_batch();
        }
        let past = match self.past.take().filter(|_| !is_outdated) {
            Some(past) => past,
            None => {
                if self.context.settings.decoding.format.is_debezium() {
                    self.lineage = Lineage::read(&self.context, &self.name).await?;
                }
                Past::read(&self.context, &self.name, &self.partitions).await?
            }
        };
        past.annotate(&self.partitions, share);
        if let Some(truncate) = self.truncate() {
            let converter = Converter::new(&self.context, &self.name)
                .with_lineage(&self.lineage)
                .after(Some(&truncate));
            mark_truncated(
                &self.context,
                &converter,
                &mut self.probe,
                &self.partitions,
                share,
            )
            .await?;
        }
        loop {
            let (mut held, count) = (Share::default(), share.messages.len());
            let outcome = self.load_ready(&past, share, &mut held).await;
            share.append(held);
            // A failure leaves `self.past` empty, since a batch may have reached only some shards.
            outcome?;
            if share.is_empty() || share.messages.len() == count {
                self.past = Some(past);
                return Ok(());
            }
        }
    }

    fn own_partitions(&self) -> impl Iterator<Item = &SourcePartition> {
        self.partitions
            .iter()
            .filter(|partition| partition.table == self.name)
    }

    fn truncate(&self) -> Option<Arc<Truncate>> {
        self.own_partitions()
            .find_map(|partition| partition.truncate.clone())
    }

    /// Empties `share`, into the table or into `held`.
    async fn load_ready<'a>(
        &mut self,
        past: &Past,
        share: &mut Share<'a>,
        held: &mut Share<'a>,
    ) -> Result<()> {
        let context = self.context.clone();
        let must_stop = context.settings.on_error == OnBadRecord::Stop;
        let mut count = share.messages.len();
        while !share.is_empty() {
            let (decoding, alike) = past.leading_decoding(&context.settings.decoding, share);
            let converter = Converter::new(&context, &self.name)
                .with_decoding(decoding)
                .with_lineage(&self.lineage)
                .after(self.truncate().as_deref());
            count = count.min(alike);
            let mut converted = converter.convert(&share.messages[..count]).await?;
            past.skip_applied(&converter, &self.partitions, share, &mut converted)
                .await?;
            if let Some(interruption) = converted.interruption.take() {
                self.interrupt(interruption, &share.messages[0]).await?;
                continue;
            }
            if self.must_confirm_rounds && converted.rows.is_some() {
                starts::confirm(&context, &self.own_partitions().collect::<Vec<_>>()).await?;
                self.must_confirm_rounds = false;
            }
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
                _ => match self.apply(past, share, decoding, &converted).await {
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

    /// Succeeds only if `message` can now be converted.
    async fn interrupt(&mut self, interruption: Interruption, message: &Message<'_>) -> Result<()> {
        match interruption {
            Interruption::NewOrigin(origin) => {
                self.lineage = Lineage::admit(&self.context, &self.name, origin, message).await?;
                Ok(())
            }
            Interruption::Truncate(position) => {
                let partitions: Vec<_> = self.own_partitions().collect();
                truncate::begin(&self.context, &partitions, position, message).await?;
                Err(Error::OutOfStep)
            }
        }
    }

    async fn apply(
        &self,
        past: &Past,
        share: &Share<'_>,
        decoding: &Decoding,
        converted: &Converted,
    ) -> Result<()> {
        let (engine, bad) = (&self.context.engine, &converted.bad);
        let ends = share.ends(converted.taken);
        let ranges = self.offset_ranges(share, &ends, decoding.id());
        if !bad.is_empty() {
            self.write_letters(past, share, bad, &ends, &ranges).await?;
        }
        if let Some((table, rows)) = &converted.rows {
            let good = converted.good.iter();
            let sources: Vec<_> = good.map(|index| share.row_source(&ends, *index)).collect();
            let writes = engine.writes().records();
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
            Departures::of(engine, &self.name).forget(position).await;
        }
        self.record_progress(converted, &ends, &ranges);
        Ok(())
    }

    async fn write_letters(
        &self,
        past: &Past,
        share: &Share<'_>,
        bad: &[(usize, String)],
        ends: &[End],
        ranges: &[OffsetRange],
    ) -> Result<()> {
        let (engine, settings) = (&self.context.engine, &self.context.settings);
        let table = Entered::new(
            engine.catalog(),
            dead_letters::open(engine, &self.name).await?,
        )
        .await?;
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
        let writes = engine.writes().records();
        writes
            .write_once(&table, &dead_letters::to_rows(settings, &late)?, &keys)
            .await?;
        // The dead-letter table gets only the batches with bad records. So its offset ranges begin at
        // the start offset, or its shards would refuse them for leaving a gap.
        let mut ranges = ranges.to_vec();
        for (range, end) in ranges.iter_mut().zip(ends) {
            range.start = self.partitions[end.partition_index].letters_start;
            range.offsets = range.start.next..range.offsets.end.max(range.start.next);
        }
        let rows = dead_letters::to_rows(settings, &new)?;
        Ok(writes.deliver(&table, &ranges, &rows, &sources).await?)
    }

    /// Updates the partitions, the status and the metrics, once the records are durable.
    fn record_progress(&self, converted: &Converted, ends: &[End], ranges: &[OffsetRange]) {
        let (state, settings) = (&self.context.state, &self.context.settings);
        for (end, range) in ends.iter().zip(ranges) {
            let partition = &self.partitions[end.partition_index];
            partition.advance(end.next, converted.rows.is_some());
            partition.raise_highest(end.next, range.last);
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
                offsets: partition.stored()..end.next,
                // The range may include records from before there was a table, which no shard knows of.
                last: last.or_else(|| partition.last_applied_before(end.next)),
            }
        };
        ends.iter().map(range).collect()
    }
}
