//! Tries dead letters again.
//!
//! Each is written under an idempotency key of its own, and deleted only afterwards. So a replay
//! that is cut off, or run twice at once, writes no row twice.

use arrow::array::RecordBatch;
use futures::TryStreamExt;
use memwal_table::{AddressedRows, Error as TableError, TableName};
use roaring::RoaringBitmap;
use serde::Serialize;
use xxhash_rust::xxh3::Xxh3;

use super::message::Message;
use super::{Context, dead_letters};
use crate::barrier::Entered;
use crate::receipts::Receipt;
use crate::writer::Origin;
use crate::{Error, LiveTable, Reservation, Result, now_ms};

/// Far fewer than the idempotency keys that a table remembers.
const LETTERS_AT_ONCE: usize = 4096;
const MAX_SCANS: usize = 8;

#[derive(Clone, Debug, Default, Serialize, schemars::JsonSchema)]
#[non_exhaustive]
pub struct Replayed {
    pub replayed: usize,
    /// The letters that still fail, and stay.
    pub remaining: usize,
    /// Why the first of them does.
    pub reason: Option<String>,
}

pub(super) async fn run(context: &Context) -> Result<Replayed> {
    context.engine.recover().await?;
    let mut total = Replayed::default();
    for (name, letters) in context.engine.tables() {
        if let (Some(table), Ok(letters)) = (dead_letters::owner(&name), letters)
            && dead_letters::check(&letters).is_ok()
        {
            replay_table(context, &table, &letters, &mut total)
                .await
                .map_err(|error| error.in_table(&table))?;
        }
    }
    Ok(total)
}

/// A compaction can move the letters before they are deleted. Then they are read again.
async fn replay_table(
    context: &Context,
    table: &TableName,
    letters: &LiveTable,
    total: &mut Replayed,
) -> Result<()> {
    context.engine.sync(letters.name()).await?;
    let remaining_before = total.remaining;
    for _ in 0..MAX_SCANS {
        total.remaining = remaining_before;
        match scan(context, table, letters, total).await {
            Err(Error::Table(TableError::CommitLost)) => {}
            outcome => return outcome,
        }
    }
    Err(TableError::CommitLost.into())
}

async fn scan(
    context: &Context,
    table: &TableName,
    letters: &LiveTable,
    total: &mut Replayed,
) -> Result<()> {
    let base = letters.table().refresh().await?;
    let mut batches = base.scan();
    while let Some(AddressedRows {
        fragment,
        offsets,
        batch,
        ..
    }) = batches.try_next().await?
    {
        let is_ours = |message: &Message<'_>| matches!(context.settings.table_of(message.topic), Some(Ok(name)) if &name == table);
        let letter = |(row, offset): (usize, &u32)| {
            Some((
                dead_letters::message_at(&context.settings, &batch, row).filter(is_ours)?,
                *offset,
            ))
        };
        let (messages, offsets): (Vec<_>, Vec<_>) =
            offsets.iter().enumerate().filter_map(letter).unzip();
        let mut first = 0;
        while first < messages.len() {
            let chunk = &messages[first..messages.len().min(first + LETTERS_AT_ONCE)];
            let converted = context.convert(table, chunk).await?;
            if let Some((table, rows)) = &converted.rows {
                write_each(
                    context,
                    table,
                    rows,
                    converted.good.iter().map(|index| &chunk[*index]),
                )
                .await?;
            }
            let mut done: RoaringBitmap = offsets[first..first + converted.taken].iter().collect();
            for (index, reason) in converted.bad {
                done.remove(offsets[first + index]);
                total.remaining += 1;
                total.reason.get_or_insert(reason);
            }
            if !done.is_empty() {
                letters.table().delete_rows(fragment, done.clone()).await?;
            }
            total.replayed += done.len() as usize;
            first += converted.taken;
        }
    }
    Ok(())
}

/// Queues the rows in their order, and waits for all.
async fn write_each<'a>(
    context: &Context,
    table: &Entered,
    rows: &RecordBatch,
    messages: impl Iterator<Item = &'a Message<'a>>,
) -> Result<()> {
    let base = table.table().base();
    let (mut writes, mut last) = (Vec::new(), None::<(Receipt, u128)>);
    for (row, message) in messages.enumerate() {
        // A change of key is two rows, and each needs a key of its own.
        let mut receipt = receipt(message);
        let ordinal = last
            .filter(|(last, _)| last.key == receipt.key)
            .map_or(0, |(_, ordinal)| ordinal + 1);
        last = Some((receipt, ordinal));
        receipt.key = receipt.key.wrapping_add(ordinal);
        let (parts, _) = table.split(&base, vec![rows.slice(row, 1)], Some(receipt))?;
        let with_rows = parts.into_iter().filter(|part| !part.batches.is_empty());
        writes.extend(with_rows.map(|part| (part, Origin::Request(receipt))));
    }
    drop(base);
    let mut memory = Reservation::default();
    context
        .engine
        .reserve_rows(
            table.name(),
            &mut memory,
            writes.iter().map(|(part, _)| part.memory_bytes()).sum(),
        )
        .await?;
    context
        .engine
        .log_parts(table, writes, memory)
        .await
        .map(drop)
}

/// The contents count too, because a topic that is created again reuses its offsets.
fn receipt(message: &Message<'_>) -> Receipt {
    let Message {
        topic,
        partition,
        offset,
        timestamp_ms,
        key,
        value,
        ..
    } = message;
    let mut hash = Xxh3::new();
    hash.update(
        format!(
            "dead letter {topic} {partition} {offset} {}",
            timestamp_ms.unwrap_or(-1)
        )
        .as_bytes(),
    );
    [key, value]
        .into_iter()
        .flatten()
        .for_each(|bytes| hash.update(bytes));
    Receipt {
        key: hash.digest128(),
        body: 0,
        at_ms: now_ms(),
        stale: 0,
    }
}
