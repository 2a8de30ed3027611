//! A write request and its reply.

use std::collections::HashSet;

use arrow::array::RecordBatch;
use memwal_decode::{Body, OnError};
use memwal_schema::Definition;
use memwal_storage::TableName;
use memwal_table::{Base, to_deletes};
use metrics::{Counter, Histogram, counter, histogram};
use xxhash_rust::xxh3::{xxh3_64_with_seed, xxh3_128};

use crate::dedup::idempotency::{Deletions, IdempotencyRecord, Remarks};
use crate::{Condition, Decision, KeyDigest, LiveTable, Reservation, now_ms};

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
    /// Set for a repeat of a request that had conflicts. Their keys are not remembered.
    pub had_conflicts: bool,
    /// The table's definition, if this request created it.
    pub created: Option<Definition>,
}

/// A table's cached metric handles. Looking them up for each request would cost more than a small write.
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

    pub(super) fn count(&self, written: &Written) {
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

    /// The request for the keys that this one will find in conflict. Its idempotency key follows from this
    /// one's, so a repeat goes through the same rounds. No client's key has a line break.
    pub fn next_round(&self) -> Self {
        Self {
            op: self.op,
            condition: self.condition,
            idempotency_key: self
                .idempotency_key
                .as_deref()
                .map(|key| [key, b"\n"].concat()),
            inferred_options: self.inferred_options.clone(),
            replaces: self.replaces.clone(),
            ..Self::new(self.body.clone(), Reservation::default())
        }
    }

    pub(super) fn record(&self) -> Option<IdempotencyRecord> {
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
    pub(super) fn new(table: &LiveTable, rows: usize, stale: usize, remarks: Remarks) -> Self {
        Self {
            accepted: rows.saturating_sub(stale + remarks.unknown_count),
            stale,
            matched: 0,
            deleted: 0,
            conflicts: HashSet::new(),
            had_conflicts: false,
            created: remarks.has_created.then(|| table.definition()),
            remarks,
        }
    }

    pub(super) fn as_before(
        table: &LiveTable,
        first: IdempotencyRecord,
        stale: usize,
        deletions: Deletions,
    ) -> Self {
        Self {
            deleted: deletions.made,
            had_conflicts: deletions.in_conflict > 0,
            ..Self::new(table, first.rows, stale, *first.remarks.unwrap_or_default())
        }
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

impl Op {
    pub(super) fn for_writer(
        self,
        base: &Base,
        decoded: RecordBatch,
    ) -> memwal_table::Result<RecordBatch> {
        match self {
            Self::Upsert => base.layout().to_stored(&decoded),
            Self::Delete => to_deletes(base, &decoded),
            Self::Patch | Self::Backfill => Ok(decoded),
        }
    }
}
