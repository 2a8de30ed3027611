//! A write request, from its body to its acknowledgement.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::Schema;
use memwal_decode::{Body, Decoded, Format, Inference, OnError, Rejection, Target, UnknownFields};
use memwal_table::{Base, Definition, Error as TableError, TableName, extended};
use tokio::sync::SemaphorePermit;
use xxhash_rust::xxh3::{xxh3_64_with_seed, xxh3_128};

use crate::receipts::Receipt;
use crate::router::{self, Part};
use crate::writer::Origin;
use crate::{Engine, Error, LiveTable, Reservation, Result, compute, now_ms};

/// Smaller bodies are decoded without waiting for a turn.
const LARGE_BODY_BYTES: usize = 4 << 10;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Op {
    /// Replaces the row of each key, or appends if the table has no key.
    #[default]
    Upsert,
    Delete,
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
}

#[derive(Debug)]
#[non_exhaustive]
pub struct Written {
    pub accepted: usize,
    /// The first rows that were skipped.
    pub rejected: Vec<Rejection>,
    pub rejected_count: usize,
    /// See [`Decoded::left_out`].
    pub left_out: Vec<String>,
    /// The table's definition, if this request created it.
    pub created: Option<Definition>,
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
        }
    }

    fn receipt(&self) -> Option<Receipt> {
        let key = xxh3_128(self.idempotency_key.as_ref()?);
        // Stored receipts hold this hash, so the numbers must never change.
        let op = match self.op {
            Op::Upsert => 0,
            Op::Delete => 2,
        };
        let meaning = op + u64::from(self.on_error == OnError::Skip);
        let options = self.body.options().pairs();
        let with_option = |seed, (name, value): &(&str, String)| {
            xxh3_64_with_seed(format!("{name}={value}").as_bytes(), seed)
        };
        let body = xxh3_64_with_seed(self.body.bytes(), options.iter().fold(meaning, with_option));
        Some(Receipt {
            key,
            body,
            at_ms: now_ms(),
        })
    }
}

impl Engine {
    /// Returns once the rows are durable. Unless storage failed, an error means that none is written.
    pub async fn write(&self, name: &TableName, mut request: WriteRequest) -> Result<Written> {
        self.unpack(&mut request).await?;
        let (table, created) = self.table_for(name, &request).await?;
        let (base, decoded) = self.decode_for(&table, &request).await?;
        let written = Written {
            accepted: decoded.batches.iter().map(RecordBatch::num_rows).sum(),
            rejected: decoded.rejected,
            rejected_count: decoded.rejected_count,
            left_out: decoded.left_out,
            created: created.then(|| table.definition()),
        };

        let body_bytes = request.body.bytes().len();
        let (receipt, parts) = compute(body_bytes, || -> Result<_> {
            let receipt = request.receipt();
            let home =
                receipt.map(|receipt| (receipt.key % u128::from(base.settings().shards)) as usize);
            let stored = decoded.batches.iter().map(|batch| match request.op {
                Op::Upsert => base.layout().to_stored(batch),
                Op::Delete => base.layout().to_deletes(batch),
            });
            let stored = stored.collect::<memwal_table::Result<_>>()?;
            Ok((
                receipt,
                router::split(&base, stored, home, table.any_shard())?,
            ))
        })?;
        drop((decoded.batches, request.body, base));

        table
            .admit(&parts.iter().map(|part| part.shard).collect::<Vec<_>>())
            .await?;
        let bytes = parts
            .iter()
            .map(Part::memory_bytes)
            .sum::<usize>()
            .max(body_bytes);
        self.reserve_rows(&mut request.memory, bytes).await?;
        let origin = receipt.map_or(Origin::Anonymous, Origin::Request);
        table.write_parts(parts, origin, request.memory).await?;

        let labels = [("table", name.to_string())];
        metrics::counter!("memwal_accepted_rows_total", &labels).increment(written.accepted as u64);
        metrics::counter!("memwal_rejected_rows_total", &labels)
            .increment(written.rejected_count as u64);
        Ok(written)
    }

    /// The turn is held until the budget covers the result, which may be far larger than the body.
    async fn unpack(&self, request: &mut WriteRequest) -> Result<()> {
        let (_turn, cost) = self.turn_for(&request.body).await;
        request.body = compute(cost, || request.body.unpacked(self.options().request_bytes))?;
        let bytes = request.body.bytes().len();
        if bytes > request.memory.bytes() {
            self.reserve(&mut request.memory, bytes).await?;
        }
        Ok(())
    }

    async fn table_for(
        &self,
        name: &TableName,
        request: &WriteRequest,
    ) -> Result<(Arc<LiveTable>, bool)> {
        let found = self.table(name).await;
        let declared = self.options().tables.contains_key(name).then(Vec::new);
        let Some(key) = request.create_with_key.as_ref().or(declared.as_ref()) else {
            return Ok((found?, false));
        };
        let (table, created) = match found {
            Err(Error::Table(TableError::NotFound)) if request.op == Op::Upsert => {
                let declared = self.declared_columns(name)?;
                let named = if key.is_empty() {
                    self.declared_key(name)
                } else {
                    key
                };
                let definition =
                    self.definition_for(name, &self.infer(request, &declared, named).await?, key)?;
                // A request that is going to be refused must not leave a table behind.
                self.decode(request, definition.schema()?, UnknownFields::Reject)
                    .await?;
                self.create_from_rows(name, &definition).await?
            }
            found => (found?, false),
        };
        let stored_key = table.table().base().settings().key.clone();
        if !key.is_empty() && key != &stored_key {
            return Err(
                TableError::Conflict(format!("its key is {stored_key:?}, not {key:?}")).into(),
            );
        }
        Ok((table, created))
    }

    /// Decodes into the table's columns, first adding any that it lacks if it may evolve.
    async fn decode_for(
        &self,
        table: &LiveTable,
        request: &WriteRequest,
    ) -> Result<(Arc<Base>, Decoded)> {
        let table = table.table();
        table.check_running()?;
        let mut base = table.base();
        let (schema, unknown_fields) = match request.op {
            Op::Delete if !base.layout().is_keyed() => {
                return Err(
                    TableError::Invalid("it has no key, so rows cannot be deleted".into()).into(),
                );
            }
            Op::Delete => (base.layout().key(), UnknownFields::Ignore),
            Op::Upsert if base.settings().evolve => {
                (base.layout().columns(), UnknownFields::Report)
            }
            Op::Upsert => (base.layout().columns(), UnknownFields::Reject),
        };
        let mut decoded = self.decode(request, schema.clone(), unknown_fields).await;
        if let Err(Error::Decode(memwal_decode::Error::NewFields)) = decoded {
            let grown = extended(schema, &self.infer(request, schema, &[]).await?);
            // A request that is going to be refused must not leave columns behind.
            self.decode(request, grown.clone(), UnknownFields::Reject)
                .await?;
            table.add_fields(&grown).await?;
            base = table.base();
            decoded = self
                .decode(
                    request,
                    base.layout().columns().clone(),
                    UnknownFields::Reject,
                )
                .await;
        }
        Ok((base, decoded?))
    }

    async fn infer(
        &self,
        request: &WriteRequest,
        known: &Schema,
        key: &[String],
    ) -> Result<Schema> {
        let mut inference = Inference::for_table(known, key, &self.options().limits);
        self.read_body(request, |body| inference.observe_body(body))
            .await?;
        Ok(inference.finish())
    }

    async fn decode(
        &self,
        request: &WriteRequest,
        schema: impl Into<Arc<Schema>>,
        unknown_fields: UnknownFields,
    ) -> Result<Decoded> {
        let (schema, limits) = (schema.into(), self.options().limits);
        if schema.fields().len() > limits.columns {
            return Err(memwal_decode::Error::TooLarge(format!(
                "more than {} columns",
                limits.columns
            ))
            .into());
        }
        let target = Target::new(schema, unknown_fields, limits);
        self.read_body(request, |body| body.decode(&target, request.on_error))
            .await
    }

    async fn read_body<T>(
        &self,
        request: &WriteRequest,
        read: impl FnOnce(&Body) -> std::result::Result<T, memwal_decode::Error>,
    ) -> Result<T> {
        let (_turn, cost) = self.turn_for(&request.body).await;
        Ok(compute(cost, || read(&request.body))?)
    }

    /// Waits for a turn if reading the body may be much work, and says how much.
    async fn turn_for(&self, body: &Body) -> (Option<SemaphorePermit<'_>>, usize) {
        let may_inflate = body.is_compressed() || body.format() == Some(Format::Parquet);
        let cost = if may_inflate {
            usize::MAX
        } else {
            body.bytes().len()
        };
        match cost > LARGE_BODY_BYTES {
            true => (self.resources.decoders.acquire().await.ok(), cost),
            false => (None, cost),
        }
    }
}
