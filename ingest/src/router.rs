//! Splits a request's rows among the shards, and waits until all parts are durable.

use arrow::array::RecordBatch;
use arrow::compute::take_record_batch;
use futures::future::join_all;
use memwal_memtable::batch_bytes;
use memwal_table::Base;

use crate::writer::{Origin, Outcome, Write};
use crate::{Error, LiveTable, Reservation, Result};

/// What a row takes in its MemTable's hash table, and a batch's column besides its values.
const BYTES_PER_ROW: usize = 16;
const BYTES_PER_COLUMN: usize = 128;

/// One shard's rows, in the stored form.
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
pub(crate) fn split(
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

impl LiveTable {
    /// Returns once every part is durable. With an idempotency key, the first part is that of the
    /// key's home shard: it settles whether this is the key's request, before any other is written.
    pub(crate) async fn write_parts(
        &self,
        parts: Vec<Part>,
        mut origin: Origin,
        mut memory: Reservation,
    ) -> Result<()> {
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
        let mut parts = parts.into_iter();
        if let Origin::Request(_) = origin
            && let Some(home) = parts.next()
        {
            origin = settled(send(home, &origin).await?)?;
        }
        let answers: Vec<_> = parts.map(|part| send(part, &origin)).collect();
        for answer in join_all(answers).await {
            settled(answer?)?;
        }
        Ok(())
    }
}

pub(crate) fn settled(outcome: Outcome) -> Result<Origin> {
    match outcome {
        Outcome::Durable(origin) => Ok(origin),
        Outcome::KeyReused => Err(Error::KeyReused),
        Outcome::OutOfStep => Err(Error::OutOfStep),
    }
}
