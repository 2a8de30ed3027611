//! Splits a request's rows among the shards, and waits until all parts are durable.

use arrow::array::{RecordBatch, UInt32Array};
use arrow::compute::{filter_record_batch, take_record_batch};
use futures::future::join_all;
use memwal_memtable::batch_bytes;
use memwal_table::Base;

use crate::receipts::Receipt;
use crate::resolve::has_sequenced_delete;
use crate::writer::{Applied, Origin, Outcome, Write};
use crate::{Engine, Error, LiveTable, Reservation, Result};

/// What a row takes in its MemTable's hash table, and a batch's column besides its values.
const BYTES_PER_ROW: usize = 16;
const BYTES_PER_COLUMN: usize = 128;

/// One shard's rows, in the stored form or partial.
#[derive(Debug, Default)]
pub(crate) struct Part {
    pub(crate) shard: usize,
    pub(crate) batches: Vec<RecordBatch>,
}

impl Part {
    pub(crate) fn memory_bytes(&self) -> usize {
        let size = |batch: &RecordBatch| {
            batch_bytes(batch)
                + batch.num_rows() * BYTES_PER_ROW
                + batch.num_columns() * BYTES_PER_COLUMN
        };
        self.batches
            .iter()
            .map(size)
            .sum::<usize>()
            .max(BYTES_PER_COLUMN)
    }

    pub(crate) fn into_write(self, origin: Origin, memory: &mut Reservation) -> Write {
        let memory = memory.split(self.memory_bytes());
        Write {
            batches: self.batches,
            origin,
            memory,
        }
    }
}

/// The parts that have rows, and first the part of shard `home`, even if it has none. Rows
/// without a key all go there.
fn split(
    base: &Base,
    batches: Vec<RecordBatch>,
    home: Option<usize>,
    fallback: usize,
) -> Result<Vec<Part>> {
    let shards = base.settings().shards as usize;
    if shards == 1 || !base.layout().is_keyed() {
        return Ok(vec![Part {
            shard: home.unwrap_or(fallback),
            batches,
        }]);
    }
    let mut parts: Vec<_> = (0..shards)
        .map(|shard| Part {
            shard,
            batches: Vec::new(),
        })
        .collect();
    for batch in &batches {
        for (part, rows) in parts.iter_mut().zip(base.route(batch)?) {
            if !rows.is_empty() {
                part.batches.push(take_record_batch(batch, &rows)?);
            }
        }
    }
    parts.swap(0, home.unwrap_or(0));
    parts.retain(|part| !part.batches.is_empty() || Some(part.shard) == home);
    Ok(parts)
}

/// The rows that no earlier shard has. `had` is asked about each, with the shard that it went to then.
pub(crate) fn not_had(
    indices_by_shard: &[UInt32Array],
    had: impl Fn(usize, usize) -> bool,
) -> Vec<bool> {
    let mut is_new = vec![true; indices_by_shard.iter().map(UInt32Array::len).sum()];
    for (shard, indices) in indices_by_shard.iter().enumerate() {
        indices
            .values()
            .iter()
            .for_each(|row| is_new[*row as usize] = !had(shard, *row as usize));
    }
    is_new
}

impl LiveTable {
    /// A request's parts. If it is a repeat from before a resharding, the rows that were written then
    /// are left out, and the number of those that were stale is returned too.
    pub(crate) fn split(
        &self,
        base: &Base,
        mut batches: Vec<RecordBatch>,
        receipt: Option<Receipt>,
    ) -> Result<(Vec<Part>, usize)> {
        let mut stale = 0;
        for era in &self.shared.inheritance.eras {
            let Some((offered, logged)) =
                receipt.and_then(|offered| Some((offered, era.request(offered)?)))
            else {
                continue;
            };
            if logged.receipt.body != offered.body {
                return Err(Error::KeyReused);
            }
            stale += logged
                .shards
                .iter()
                .map(|(_, stale)| *stale as usize)
                .sum::<usize>();
            if !base.layout().is_keyed() {
                batches.clear();
            }
            for batch in &mut batches {
                let is_new = not_had(&base.route_among(batch, era.shards())?, |shard, _| {
                    logged.of_shard(shard as u32).is_some()
                });
                *batch = filter_record_batch(batch, &is_new.into())?;
            }
            batches.retain(|batch| batch.num_rows() > 0);
        }
        let home = receipt.map(|receipt| receipt.home(base.settings().shards));
        Ok((split(base, batches, home, self.any_shard())?, stale))
    }

    /// Returns the number of stale rows, once every part is durable. With an idempotency key, the first part is that of the
    /// key's home shard: it settles whether this is the key's request, before any other is written.
    pub(crate) async fn write_parts(
        &self,
        parts: Vec<Part>,
        mut origin: Origin,
        mut memory: Reservation,
    ) -> Result<usize> {
        let is_whole = parts.len() == 1;
        let mut send = |part: Part, origin: &Origin| {
            let writer = self.writer(part.shard);
            let mut write = part.into_write(origin.clone(), &mut memory);
            if is_whole {
                // Rows that were not copied keep the request's body alive.
                write.memory.absorb(std::mem::take(&mut memory));
            }
            writer.write(write)
        };
        let (mut parts, mut stale) = (parts.into_iter(), 0);
        if let Origin::Request(_) = origin
            && let Some(home) = parts.next()
        {
            Applied { origin, stale, .. } = settled(send(home, &origin).await?)?;
        }
        let answers: Vec<_> = parts.map(|part| send(part, &origin)).collect();
        for answer in join_all(answers).await {
            stale += settled(answer?)?.stale;
        }
        Ok(stale)
    }
}

pub(crate) fn settled(outcome: Outcome) -> Result<Applied> {
    match outcome {
        Outcome::Durable(applied) => Ok(applied),
        Outcome::NoRoom => Err(Error::NoRoom),
        Outcome::KeyReused => Err(Error::KeyReused),
        Outcome::OutOfStep => Err(Error::OutOfStep),
    }
}

impl Engine {
    /// Refuses parts that the table cannot take now. To forget a delete early would let a late write
    /// bring its row back, so it is the new deletes that give way.
    pub(crate) async fn admit<'a>(
        &self,
        table: &LiveTable,
        parts: impl Iterator<Item = &'a Part> + Clone,
    ) -> Result<()> {
        let shards: Vec<_> = parts.clone().map(|part| part.shard).collect();
        if let Some(sequence) = table.table().base().sequence()? {
            table.forget_old_deletes();
            let is_full = || self.resources.deletes_memory.is_full();
            if is_full()
                && parts
                    .flat_map(|part| &part.batches)
                    .any(|batch| has_sequenced_delete(batch, sequence.name()))
            {
                self.tables()
                    .into_iter()
                    .filter_map(|(_, table)| table.ok())
                    .for_each(|table| table.forget_old_deletes());
                if is_full() {
                    return Err(Error::Overloaded(
                        "no more deletes can be remembered until `remember_deletes` is lower or `--memory` higher",
                    ));
                }
            }
        }
        table.admit(&shards).await
    }
}
