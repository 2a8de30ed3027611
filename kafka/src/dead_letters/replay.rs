//! Replays dead letters. Each is deleted only after it is written, so a replay is safe to interrupt.
//!
//! In a table with no key, each letter is written under an idempotency key of its own. In one with a key,
//! a letter is written only while no later record of its key is applied, which makes a repeat harmless.

use std::sync::Arc;
use std::time::Duration;

use arrow::array::{BooleanArray, RecordBatch};
use arrow::compute::filter_record_batch;
use futures::TryStreamExt;
use memwal_ingest::{Entered, Error as IngestError, LiveTable, Paused, Reservation};
use memwal_memtable::batch_bytes;
use memwal_storage::TableName;
use memwal_table::{AddressedRows, Base, delete_addresses, retry_on_conflict, scan_rows};
use roaring::{RoaringBitmap, RoaringTreemap};
use serde::Serialize;
use tokio::time::timeout;

use super::history::{History, ReplayDecision};
use super::idempotency_key;
use crate::format::convert::Converter;
use crate::format::debezium::departures::Departures;
use crate::format::debezium::lineage::Lineage;
use crate::format::message::Message;
use crate::offsets::plan::applied_offsets;
use crate::offsets::starts::StartOffsets;
use crate::offsets::truncate::Truncate;
use crate::registry::Registry;
use crate::{Context, Error, Result, dead_letters};

/// Far fewer than the idempotency keys that a table remembers.
const LETTERS_AT_ONCE: usize = 4096;
/// A replay holds the keys of about this many letters in memory. Any others wait for the next replay.
const MAX_KEYED_LETTERS: usize = 500_000;
const MAX_SCANS: usize = 8;
const MAX_PAUSE: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, Default, Serialize, schemars::JsonSchema)]
pub struct Replayed {
    pub replayed: usize,
    /// The letters that were removed unwritten, since a later record of their key, or a truncate, is applied.
    pub superseded: usize,
    /// The letters that still fail, and stay.
    pub remaining: usize,
    /// Why the first of them does.
    pub reason: Option<String>,
}

/// One pass over the dead letters of one table.
struct Scan<'a> {
    context: &'a Arc<Context>,
    all_sources: &'a [Arc<Context>],
    table: &'a TableName,
    letters: Arc<Base>,
    /// Read once the table is known to have a key.
    history: Option<History>,
}

pub(crate) async fn run(context: &Arc<Context>, all_sources: &[Arc<Context>]) -> Result<Replayed> {
    context.engine.catalog().recover().await?;
    context.registry.iter().for_each(Registry::forget);
    let mut total = Replayed::default();
    for (name, letters) in context.engine.catalog().tables() {
        if let (Some(table), Ok(letters)) = (dead_letters::owner(&name), letters)
            && dead_letters::check(&letters).is_ok()
        {
            replay_table(context, all_sources, &table, &letters, &mut total)
                .await
                .map_err(|error| error.in_table(context.engine.catalog(), &table))?;
        }
    }
    Ok(total)
}

/// Scans again if a compaction moves the letters before they are deleted.
async fn replay_table(
    context: &Arc<Context>,
    all_sources: &[Arc<Context>],
    table: &TableName,
    letters: &LiveTable,
    total: &mut Replayed,
) -> Result<()> {
    context.engine.sync(letters.name()).await?;
    let remaining_before = total.remaining;
    let total = tokio::sync::Mutex::new(total);
    retry_on_conflict(MAX_SCANS, || async {
        let mut total = total.lock().await;
        total.remaining = remaining_before;
        let mut scan = Scan {
            context,
            all_sources,
            table,
            letters: letters.table().refresh().await?,
            history: None,
        };
        scan.run(letters, &mut total).await.map(Some)
    })
    .await
}

impl Scan<'_> {
    async fn run(&mut self, letters: &LiveTable, total: &mut Replayed) -> Result<()> {
        let base = self.letters.clone();
        let mut batches = scan_rows(&base);
        while let Some(rows) = batches.try_next().await? {
            let (messages, offsets) = self.own_letters(&rows);
            let mut first = 0;
            while first < messages.len() {
                let chunk = &messages[first..messages.len().min(first + LETTERS_AT_ONCE)];
                let (decisions, mut done) = (self.replay(chunk).await?, RoaringBitmap::new());
                let (mut replayed, mut superseded) = (0, 0);
                for decision in decisions {
                    match decision {
                        ReplayDecision::Write => {
                            replayed += usize::from(done.insert(offsets[first]))
                        }
                        ReplayDecision::Superseded => {
                            superseded += usize::from(done.insert(offsets[first]))
                        }
                        ReplayDecision::Keep(reason) => {
                            total.remaining += 1;
                            total.reason.get_or_insert(reason);
                        }
                    }
                    first += 1;
                }
                if !done.is_empty() {
                    let addresses = RoaringTreemap::from_bitmaps([(rows.fragment as u32, done)]);
                    delete_addresses(letters.table(), &base, &addresses).await?;
                }
                total.replayed += replayed;
                total.superseded += superseded;
            }
        }
        Ok(())
    }

    /// The letters of this source and table, in the order of each partition, and their offsets in the fragment.
    fn own_letters<'r>(&self, rows: &'r AddressedRows) -> (Vec<Message<'r>>, Vec<u32>) {
        let settings = &self.context.settings;
        let is_ours = |message: &Message<'_>| settings.maps(message.topic, self.table);
        let letters = dead_letters::messages(settings, &rows.batch).zip(rows.offsets.iter());
        let mut letters: Vec<_> = letters
            .filter_map(|(message, offset)| Some((message.filter(is_ours)?, *offset)))
            .collect();
        letters.sort_by_key(|(letter, _)| (letter.topic, letter.partition, letter.offset));
        letters.into_iter().unzip()
    }

    /// Replays a prefix of `letters`, and returns a decision for each letter in it. The prefix is empty if
    /// a keyed table was only just created, so that the next call reads the history first.
    async fn replay(&mut self, letters: &[Message<'_>]) -> Result<Vec<ReplayDecision>> {
        let context = self.context;
        let engine = &context.engine;
        let existing = engine.catalog().existing(self.table).await?;
        let mut decisions = match existing.filter(|table| is_keyed(table)) {
            Some(table) => {
                let history = self.history(&table).await?;
                history.decisions(context, &table, letters).await?
            }
            None => vec![ReplayDecision::Write; letters.len()],
        };
        let converter = Converter::new(context, self.table);
        if let Some(truncate) = self.truncate(letters[0].topic).await? {
            for (letter, decision) in letters.iter().zip(&mut decisions) {
                let position = converter.source_position(letter).await?;
                if position.is_some_and(|position| position.is_at_or_before(&truncate.position)) {
                    *decision = ReplayDecision::Superseded;
                }
            }
        }
        let indices: Vec<_> = (0..letters.len())
            .filter(|index| decisions[*index] == ReplayDecision::Write)
            .collect();
        let wanted: Vec<_> = indices.iter().map(|index| letters[*index]).collect();
        let mut converted = converter.convert(&wanted).await?;
        if converted.interruption.is_some() {
            let reason = "it is a truncate, which cannot be replayed; reset the source to it";
            (converted.taken, converted.bad) = (1, vec![(0, reason.into())]);
        }
        let good = converted.good;
        let good_letters: Vec<_> = good.iter().map(|index| wanted[*index]).collect();
        match (converted.rows, &mut self.history) {
            (Some((table, rows)), _) if !is_keyed(&table) => {
                let keys: Vec<_> = good_letters.iter().map(idempotency_key).collect();
                engine
                    .writes()
                    .records()
                    .write_once(&table, &rows, &keys)
                    .await?;
            }
            (Some(_), None) => return Ok(Vec::new()),
            (Some((table, rows)), Some(history)) if !good.is_empty() => {
                let of_rows = write_in_order(context, history, table, &rows, &good_letters).await?;
                for (index, decision) in good.iter().zip(of_rows) {
                    decisions[indices[*index]] = decision;
                }
            }
            _ => {}
        }
        if let Some(position) = converted.arrived {
            Departures::of(engine, self.table).forget(&position).await;
        }
        for (index, reason) in converted.bad {
            decisions[indices[index]] = ReplayDecision::Keep(reason);
        }
        if let Some(&first_left) = indices.get(converted.taken) {
            decisions.truncate(first_left);
        }
        Ok(decisions)
    }

    /// The latest truncate, if it was of the one source table that feeds the mirror.
    async fn truncate(&self, topic: &str) -> Result<Option<Truncate>> {
        let starts = StartOffsets::read(self.context, self.table, topic).await?;
        let is_only = Lineage::read(self.context, self.table)
            .await?
            .is_only(topic);
        Ok(starts
            .value
            .and_then(|starts| starts.truncate)
            .filter(|_| is_only))
    }

    /// The history, built on first use and caught up to the table's current applied offsets.
    async fn history(&mut self, table: &LiveTable) -> Result<&History> {
        let history = match self.history.take() {
            Some(history) => history,
            None => {
                let is_relevant = |source: &&Arc<Context>| {
                    Arc::ptr_eq(source, self.context) || source.feeds(self.table)
                };
                let mut history =
                    History::new(self.all_sources.iter().filter(is_relevant).cloned());
                let mut batches = scan_rows(&self.letters);
                while let Some(rows) = batches.try_next().await?
                    && history.letters() < MAX_KEYED_LETTERS
                {
                    let (letters, _) = self.own_letters(&rows);
                    history.add_letters(self.context, table, &letters).await?;
                }
                let mut batches = scan_rows(&self.letters);
                while let Some(rows) = batches.try_next().await? {
                    history.add_other_letters(table, &rows.batch).await?;
                }
                history
            }
        };
        let history = self.history.insert(history);
        let applied = applied_offsets(&self.context.engine, self.table).await?;
        history.catch_up(table, &applied).await?;
        Ok(history)
    }
}

fn is_keyed(table: &LiveTable) -> bool {
    table.table().base().layout().is_keyed()
}

/// Writes the rows that are still the latest of their keys. The table's writes are paused meanwhile, so
/// that no source can write a later one. `letters` and the result have one item for each row.
async fn write_in_order(
    context: &Arc<Context>,
    history: &mut History,
    table: Entered,
    rows: &RecordBatch,
    letters: &[Message<'_>],
) -> Result<Vec<ReplayDecision>> {
    let (fingerprint, mut memory) = (table.fingerprint_of_rows()?, Reservation::default());
    let table = table.leave();
    let (row_pool, bytes) = (context.engine.row_pool(), batch_bytes(rows));
    row_pool
        .reserve_rows(table.name(), &mut memory, bytes)
        .await?;
    let table = Paused::new(context.engine.catalog(), table).await?;
    let base = table.table().base();
    if !fingerprint.is_extended_by(&base) {
        return Err(IngestError::changed().into());
    }
    let deciding = async {
        let applied = table.applied_offsets()?;
        history.catch_up(&table, &applied).await?;
        let decisions = history.decisions(context, &table, letters).await?;
        let mut current = Vec::new();
        for (letter, decision) in letters.iter().zip(&decisions) {
            if *decision == ReplayDecision::Write {
                current.push(*letter);
            }
        }
        history.note_applied(context, &table, &current).await?;
        Ok::<_, Error>(decisions)
    };
    let decisions = timeout(MAX_PAUSE, deciding).await.map_err(|_| {
        IngestError::Overloaded("Kafka is slow, and the table's writes cannot wait for it")
    })??;
    let is_current: BooleanArray = decisions
        .iter()
        .map(|decision| *decision == ReplayDecision::Write)
        .collect();
    let current = filter_record_batch(rows, &is_current)?;
    table.write(current, memory).await?;
    Ok(decisions)
}
