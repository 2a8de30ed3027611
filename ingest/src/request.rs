//! A write request, from its body to its acknowledgement.

use std::time::Instant;

use arrow::array::RecordBatch;
use memwal_decode::{Body, OnError, Rejection};
use memwal_table::{Base, Definition, TableName};
use metrics::{Counter, Histogram, counter, histogram};
use xxhash_rust::xxh3::{xxh3_64_with_seed, xxh3_128};

use crate::barrier::Entered;
use crate::receipts::Receipt;
use crate::router::Part;
use crate::writer::Origin;
use crate::{Condition, Engine, Reservation, Result, compute, now_ms};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Op {
    /// Replaces the row of each key, or appends if the table has no key.
    #[default]
    Upsert,
    Delete,
    /// Sets the columns that each row gives, and inserts the row if its key has none.
    Patch,
    /// Like a patch, but rewrites only those columns' files, and inserts nothing.
    Backfill,
}

#[derive(Debug)]
#[non_exhaustive]
pub struct WriteRequest {
    pub body: Body,
    /// Covers the body. It stays with the rows until they are flushed.
    pub memory: Reservation,
    pub op: Op,
    pub on_error: OnError,
    /// Creates a missing table from the rows, with this key. An empty key makes it append-only.
    pub create_with_key: Option<Vec<String>>,
    pub idempotency_key: Option<Vec<u8>>,
    /// With one, the table gains and widens no column. It is judged before `idempotency_key` is.
    pub condition: Option<Condition>,
}

#[derive(Debug)]
#[non_exhaustive]
pub struct Written {
    pub accepted: usize,
    /// The rows that were dropped for their low sequence. They are not among the accepted.
    pub stale: usize,
    /// The first rows that were skipped.
    pub rejected: Vec<Rejection>,
    pub rejected_count: usize,
    /// See [`memwal_decode::Decoded::left_out`].
    pub left_out: Vec<String>,
    /// The first keys of a backfill that have no row, each as a JSON object.
    pub unknown_keys: Vec<String>,
    pub unknown_count: usize,
    /// With a condition: the rows, written or not, whose keys had a row.
    pub matched: usize,
    /// The table's definition, if this request created it.
    pub created: Option<Definition>,
}

/// A table's metrics about requests. To look them up for each would cost more than a small write.
#[derive(Debug)]
pub(crate) struct Counters {
    accepted: Counter,
    pub(crate) stale: Counter,
    rejected: Counter,
    pub(crate) acknowledged: Histogram,
}

impl Counters {
    pub(crate) fn new(table: &TableName) -> Self {
        let labels = [("table", table.to_string())];
        Self {
            accepted: counter!("memwal_accepted_rows_total", &labels),
            stale: counter!("memwal_stale_rows_total", &labels),
            rejected: counter!("memwal_rejected_rows_total", &labels),
            acknowledged: histogram!("memwal_ack_duration_seconds", &labels),
        }
    }

    fn count(&self, written: &Written) {
        self.accepted.increment(written.accepted as u64);
        self.stale.increment(written.stale as u64);
        self.rejected.increment(written.rejected_count as u64);
    }
}

impl WriteRequest {
    pub fn new(body: Body, memory: Reservation) -> Self {
        Self {
            body,
            memory,
            op: Op::default(),
            on_error: OnError::default(),
            create_with_key: None,
            idempotency_key: None,
            condition: None,
        }
    }

    pub(crate) fn receipt(&self) -> Option<Receipt> {
        let key = xxh3_128(self.idempotency_key.as_ref()?);
        // Stored receipts hold this hash, so the numbers must never change.
        let op = match self.op {
            Op::Upsert => 0,
            Op::Delete => 2,
            Op::Patch => 4,
            Op::Backfill => 6,
        };
        let meaning = op + u64::from(self.on_error == OnError::Skip);
        let body = xxh3_64_with_seed(self.body.bytes(), meaning);
        Some(Receipt {
            key,
            body,
            at_ms: now_ms(),
            stale: 0,
        })
    }
}

impl Engine {
    /// Returns once the rows are durable. Unless storage failed, or patches found no room, an error
    /// means that none is written.
    // Every request moves this future several times, so its rare branches are boxed.
    pub async fn write(&self, name: &TableName, mut request: WriteRequest) -> Result<Written> {
        let started = Instant::now();
        self.resources
            .budget
            .assign(&mut request.memory, Some(name));
        self.unpack(&mut request).await?;
        let (table, created) = self.table_for(name, &request).await?;
        let (table, mut decoded) = self.decode_for(table, &request).await?;
        let matched = match request.condition {
            Some(condition) => Box::pin(table.sift(&mut decoded.batches, condition)).await?,
            None => 0,
        };
        if request.op == Op::Patch {
            Box::pin(table.check_patches(&mut decoded, request.on_error, &self.options().limits))
                .await?;
        }
        let mut written = Written {
            accepted: decoded.batches.iter().map(RecordBatch::num_rows).sum(),
            stale: 0,
            rejected: decoded.rejected,
            rejected_count: decoded.rejected_count,
            left_out: decoded.left_out,
            unknown_keys: Vec::new(),
            unknown_count: 0,
            matched,
            created: created.then(|| table.definition()),
        };
        let counters = table.counters.clone();
        match request.op {
            Op::Backfill => {
                Box::pin(self.backfill(table, request, decoded.batches, &mut written)).await?
            }
            _ => written.stale = self.log_rows(&table, request, decoded.batches).await?,
        }
        written.accepted = written
            .accepted
            .saturating_sub(written.stale + written.unknown_count);
        counters.count(&written);
        counters.acknowledged.record(started.elapsed());
        Ok(written)
    }

    /// Returns the number of stale rows.
    async fn log_rows(
        &self,
        table: &Entered,
        mut request: WriteRequest,
        batches: Vec<RecordBatch>,
    ) -> Result<usize> {
        let body_bytes = request.body.bytes().len();
        let (receipt, (parts, stale_before)) = compute(body_bytes, || -> Result<_> {
            let (base, receipt) = (table.table().base(), request.receipt());
            let rows = batches
                .into_iter()
                .map(|batch| request.op.for_writer(&base, batch));
            Ok((
                receipt,
                table.split(&base, rows.collect::<memwal_table::Result<_>>()?, receipt)?,
            ))
        })?;
        drop(request.body);

        self.admit(table, parts.iter()).await?;
        let bytes = parts
            .iter()
            .map(Part::memory_bytes)
            .sum::<usize>()
            .max(body_bytes);
        self.reserve_rows(table.name(), &mut request.memory, bytes)
            .await?;
        let origin = receipt.map_or(Origin::Anonymous, Origin::Request);
        Ok(stale_before
            + self
                .write_parts(table, parts, origin, request.memory)
                .await?)
    }
}

impl Op {
    fn for_writer(self, base: &Base, decoded: RecordBatch) -> memwal_table::Result<RecordBatch> {
        match self {
            Self::Upsert => base.layout().to_stored(&decoded),
            Self::Delete => base.layout().to_deletes(&decoded),
            Self::Patch | Self::Backfill => Ok(decoded),
        }
    }
}
