//! A write request, from its body to its acknowledgement.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Instant;

use arrow::array::RecordBatch;
use memwal_decode::{Body, OnError};
use memwal_schema::Definition;
use memwal_storage::TableName;
use memwal_table::{Base, to_deletes};
use metrics::{Counter, Histogram, counter, histogram};
use xxhash_rust::xxh3::{xxh3_64_with_seed, xxh3_128};

use super::ShardBatch;
use super::admit::admit_and_reserve;
use super::backfill::backfill;
use super::body::BodyInput;
use super::condition::check_condition;
use super::route::split_request;
use crate::dedup::idempotency::{IdempotencyRecord, Remarks};
use crate::dedup::repeats::{Earlier, earlier_attempt};
use crate::shard_writer::Origin;
use crate::{
    Condition, Decision, Entered, KeyDigest, LiveTable, Reservation, Result, WritePath, compute,
    now_ms,
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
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
pub struct WriteRequest {
    pub body: Body,
    /// Covers the body. It stays with the rows until they are flushed.
    pub memory: Reservation,
    pub op: Op,
    pub on_error: OnError,
    /// Creates a missing table from the rows, with this key. An empty key makes it append-only.
    pub create_with_key: Option<Vec<String>>,
    pub idempotency_key: Option<Vec<u8>>,
    /// The read options that the client inferred, rather than got from its user. A repeat may differ in them.
    pub inferred_options: Vec<String>,
    /// With one, the table gains and widens no column.
    pub condition: Option<Condition>,
    pub decision: Option<Box<Decision>>,
    /// The filter of the rows that the request replaces. A repeat must have the same.
    pub replaces: Option<String>,
    /// Set once memory is reserved ahead of a change to the table. After that the request is not refused
    /// for overload.
    pub(crate) is_admitted: bool,
}

#[derive(Debug)]
pub struct Written {
    pub accepted: usize,
    /// The rows that were dropped for their low sequence. They are not among the accepted.
    pub stale: usize,
    pub remarks: Remarks,
    /// With a condition: the rows, written or not, whose keys had a row.
    pub matched: usize,
    /// With a decision: the deletes that were made, and the keys that did not have what was expected.
    pub deleted: usize,
    pub conflicts: HashSet<KeyDigest>,
    /// The table's definition, if this request created it.
    pub created: Option<Definition>,
}

/// What the shards made of a request's rows.
#[derive(Default)]
struct Logged {
    stale: usize,
    deleted: usize,
    rows_in_conflict: usize,
    conflicts: HashSet<KeyDigest>,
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
        self.rejected
            .increment(written.remarks.rejected_count as u64);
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
            inferred_options: Vec::new(),
            condition: None,
            decision: None,
            replaces: None,
            is_admitted: false,
        }
    }

    fn record(&self) -> Option<IdempotencyRecord> {
        let key = xxh3_128(self.idempotency_key.as_ref()?);
        // Stored idempotency records hold this hash, so the numbers must never change.
        let op = match self.op {
            Op::Upsert => 0,
            Op::Delete => 2,
            Op::Patch => 4,
            Op::Backfill => 6,
        };
        let meaning = op + u64::from(self.on_error == OnError::Skip);
        let mut body = xxh3_64_with_seed(self.body.bytes(), meaning);
        let mut options = self.body.options().pairs();
        // The hashed bytes are transcoded to UTF-8 already, so `encoding` adds nothing to the hash.
        options.retain(|(name, _)| *name != "encoding");
        for inferred in &self.inferred_options {
            options.retain(|(name, _)| inferred != name);
        }
        if !self.body.constants().is_empty() {
            options.push(("constants", self.body.constants().to_string()));
        }
        if let Some(filter) = &self.replaces {
            options.push(("replace", filter.clone()));
        }
        for (name, value) in options {
            body = xxh3_64_with_seed(format!("{name}={value}").as_bytes(), body);
        }
        Some(IdempotencyRecord {
            key,
            body,
            at_ms: now_ms(),
            ..IdempotencyRecord::default()
        })
    }
}

impl Written {
    /// `rows` counts the good ones, also those that were stale or had no row to backfill.
    fn new(table: &LiveTable, rows: usize, stale: usize, remarks: Remarks) -> Self {
        Self {
            accepted: rows.saturating_sub(stale + remarks.unknown_count),
            stale,
            matched: 0,
            deleted: remarks.replaced,
            conflicts: HashSet::new(),
            created: remarks.has_created.then(|| table.definition()),
            remarks,
        }
    }

    fn as_before(table: &LiveTable, first: IdempotencyRecord, stale: usize) -> Self {
        Self::new(table, first.rows, stale, *first.remarks.unwrap_or_default())
    }
}

impl IdempotencyRecord {
    /// This record, with what it takes to give the same reply again.
    pub(crate) fn with_reply(self, rows: usize, remarks: &Remarks) -> Self {
        Self {
            rows,
            remarks: (*remarks != Remarks::default()).then(|| remarks.clone().into()),
            ..self
        }
    }
}

impl WritePath {
    /// Returns once the rows are durable. Unless storage failed, or patches found no room, an error
    /// means that none is written, and that the table is as it was.
    // Every request moves this future several times, so its rare branches are boxed.
    pub async fn write(&self, name: &TableName, mut request: WriteRequest) -> Result<Written> {
        let started = Instant::now();
        let (catalog, row_pool) = (&*self.catalog, self.catalog.row_pool());
        row_pool.assign(&mut request.memory, Some(name));
        self.decoder.unpack(row_pool, &mut request).await?;
        let (live, has_created) = self.table_for(name, &mut request).await?;
        let mut record = compute(request.body.bytes().len(), || request.record());
        let earlier = match &mut record {
            Some(offered) => earlier_attempt(catalog, &live, offered).await?,
            None => None,
        };
        if let Some(Earlier {
            record,
            stale_if_complete: Some(stale),
        }) = earlier
        {
            Box::pin(self.confirm_owner(live.clone(), &record)).await?;
            return Ok(Written::as_before(&live, record, stale));
        }

        let mut input = BodyInput {
            catalog,
            decoder: &self.decoder,
            request: &mut request,
        };
        let (table, mut decoded) = self.decode(&live, &mut input).await?;
        let matched = match request.condition {
            Some(condition) => {
                Box::pin(check_condition(&table, &decoded.batches, condition)).await?
            }
            None => 0,
        };
        if let Some(decision) = &mut request.decision {
            decision.narrow(&table.base(), &mut decoded.batches)?;
        }
        let rows = decoded.batches.iter().map(RecordBatch::num_rows).sum();
        let mut remarks = Remarks {
            rejected: decoded.rejected,
            rejected_count: decoded.rejected_count,
            left_out: decoded.left_out,
            has_created,
            replaced: request
                .decision
                .iter()
                .flat_map(|decision| &decision.deletes)
                .map(RecordBatch::num_rows)
                .sum(),
            ..Remarks::default()
        };
        let logged = match request.op {
            Op::Backfill => {
                let backfill = backfill(
                    catalog,
                    table,
                    request,
                    record,
                    decoded.batches,
                    &mut remarks,
                );
                Logged {
                    stale: Box::pin(backfill).await?,
                    ..Logged::default()
                }
            }
            _ => {
                let record = record.map(|record| record.with_reply(rows, &remarks));
                self.log_rows(&table, request, record, decoded.batches)
                    .await?
            }
        };
        let written = match earlier {
            Some(first) => Written::as_before(&live, first.record, logged.stale),
            None => Written {
                matched,
                deleted: logged.deleted,
                conflicts: logged.conflicts,
                ..Written::new(&live, rows - logged.rows_in_conflict, logged.stale, remarks)
            },
        };
        live.counters.count(&written);
        live.counters.acknowledged.record(started.elapsed());
        Ok(written)
    }

    /// Checks that the record's home shard has not been taken over, by sending it an empty write. A reply
    /// from a former owner's records could be stale.
    async fn confirm_owner(&self, table: Arc<LiveTable>, record: &IdempotencyRecord) -> Result<()> {
        let table = Entered::new(&self.catalog, table).await?;
        let home = ShardBatch::empty(record.home(table.routed_shards() as u32));
        let nothing = vec![(home, Origin::Anonymous)];
        let memory = Reservation::default();
        self.log_parts(&table, nothing, memory).await.map(drop)
    }

    async fn log_rows(
        &self,
        table: &Entered,
        mut request: WriteRequest,
        record: Option<IdempotencyRecord>,
        batches: Vec<RecordBatch>,
    ) -> Result<Logged> {
        let (body_bytes, decision) = (request.body.bytes().len(), request.decision.take());
        let mut deleted_keys = Vec::new();
        let (parts, stale_before) = compute(body_bytes, || {
            let base = table.base();
            let for_writer = |batch| request.op.for_writer(&base, batch);
            let mut rows = batches
                .into_iter()
                .map(for_writer)
                .collect::<memwal_table::Result<Vec<_>>>()?;
            let Some(decision) = decision else {
                return split_request(table, &base, rows, record.as_ref());
            };
            for keys in &decision.deletes {
                deleted_keys.extend(KeyDigest::of_rows(&base, keys)?);
                rows.push(to_deletes(&base, keys)?);
            }
            let (mut parts, stale) = split_request(table, &base, rows, record.as_ref())?;
            for part in &mut parts {
                part.expected = decision
                    .expected
                    .of_part(&base, &part.batches)?
                    .map(Box::new);
            }
            Ok((parts, stale))
        })?;
        drop(request.body);

        if !request.is_admitted {
            let memory = &mut request.memory;
            admit_and_reserve(&self.catalog, table, parts.iter(), memory, body_bytes).await?;
        }
        let origin = record.map_or(Origin::Anonymous, |record| {
            Origin::Request(IdempotencyRecord {
                parts: parts.len() as u32,
                ..record
            })
        });
        let applied = self
            .write_parts(table, parts, origin, request.memory)
            .await?;
        let conflicts: HashSet<_> = applied
            .iter()
            .flat_map(|part| &part.conflicts)
            .copied()
            .collect();
        let deletes_in_conflict = deleted_keys
            .iter()
            .filter(|key| conflicts.contains(key))
            .count();
        Ok(Logged {
            stale: stale_before + applied.iter().map(|part| part.stale).sum::<usize>(),
            deleted: deleted_keys.len() - deletes_in_conflict,
            rows_in_conflict: conflicts.len() - deletes_in_conflict,
            conflicts,
        })
    }
}

impl Op {
    fn for_writer(self, base: &Base, decoded: RecordBatch) -> memwal_table::Result<RecordBatch> {
        match self {
            Self::Upsert => base.layout().to_stored(&decoded),
            Self::Delete => to_deletes(base, &decoded),
            Self::Patch | Self::Backfill => Ok(decoded),
        }
    }
}
