//! Reads the bodies of requests, a few large ones at a time.

use arrow::array::RecordBatch;
use arrow::datatypes::{Field, FieldRef, Schema, SchemaRef};
use memwal_decode::{
    Body, Decoded, Error as DecodeError, Format, Inference, Limits, Target, UnknownFields,
};
use memwal_schema::count_fields;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::condition::refuse_repeats;
use super::target;
use crate::shard_writer::resolve::keys_of;
use crate::{Options, Reservation, Result, RowPool, WriteRequest, compute};

/// Smaller bodies are decoded without waiting for a permit.
const LARGE_BODY_BYTES: usize = 4 << 10;

#[derive(Debug)]
pub(super) struct BodyDecoder {
    limits: Limits,
    request_bytes: usize,
    /// Decoding allocates before the budget knows how much, so only a few large bodies do at once.
    permits: Semaphore,
}

impl BodyDecoder {
    pub(super) fn new(options: &Options) -> Self {
        let cores = crate::compute::cores();
        Self {
            limits: options.limits,
            request_bytes: options.request_bytes,
            permits: Semaphore::new(cores),
        }
    }

    /// The permit is held until the budget covers the result, which may be far larger than the body.
    pub(super) async fn unpack(
        &self,
        row_pool: &RowPool,
        request: &mut WriteRequest,
    ) -> Result<()> {
        let (_permit, cost) = self.permit_for(&request.body).await;
        request.body = compute(cost, || request.body.unpacked(self.request_bytes))?;
        let bytes = request.body.bytes().len();
        if bytes > request.memory.bytes().max(Reservation::FREE_BYTES) {
            row_pool.reserve(&mut request.memory, bytes).await?;
        }
        Ok(())
    }

    pub(super) fn checked(&self, columns: Schema) -> Result<SchemaRef> {
        let limit = self.limits.columns;
        if count_fields(columns.fields()) > limit {
            return Err(DecodeError::TooLarge(format!("more than {limit} columns")).into());
        }
        Ok(columns.into())
    }

    pub(super) async fn infer(
        &self,
        request: &WriteRequest,
        known: &Schema,
        key: &[String],
    ) -> Result<Schema> {
        let mut inference = Inference::for_table(known, key, &self.limits);
        self.read_body(request, |body| inference.observe_body(body))
            .await?;
        Ok(inference.finish())
    }

    pub(super) async fn decode(&self, request: &WriteRequest, target: Target) -> Result<Decoded> {
        self.read_body(request, |body| body.decode(&target, request.on_error))
            .await
    }

    async fn read_body<T>(
        &self,
        request: &WriteRequest,
        read: impl FnOnce(&Body) -> std::result::Result<T, DecodeError>,
    ) -> Result<T> {
        let (_permit, cost) = self.permit_for(&request.body).await;
        Ok(compute(cost, || read(&request.body))?)
    }

    /// Waits for a permit if reading the body may be much work, and says how much.
    async fn permit_for(&self, body: &Body) -> (Option<SemaphorePermit<'_>>, usize) {
        let may_inflate = body.is_compressed() || body.format() == Some(Format::Parquet);
        let bytes = body.bytes().len();
        let cost = if may_inflate { usize::MAX } else { bytes };
        match cost > LARGE_BODY_BYTES {
            true => (self.permits.acquire().await.ok(), cost),
            false => (None, cost),
        }
    }

    /// Decodes the rows against columns and a key that the table does not have yet. Fails if a row does
    /// not fit, or a key comes twice.
    pub(super) async fn try_rows(
        &self,
        request: &WriteRequest,
        columns: &Schema,
        key: &[String],
        sequence: Option<&String>,
    ) -> Result<Vec<RecordBatch>> {
        let with_key = |field: &FieldRef| {
            Field::clone(field).with_nullable(field.is_nullable() && !key.contains(field.name()))
        };
        let columns = Schema::new(columns.fields().iter().map(with_key).collect::<Vec<_>>());
        let mut key_columns = columns.fields().to_vec();
        key_columns.retain(|field| key.contains(field.name()));
        let (op, unknown_fields, limits) = (request.op, UnknownFields::Reject, self.limits);
        let trial = target(op, &columns.into(), key, sequence, unknown_fields, limits);
        let batches = self.decode(request, trial).await?.batches;
        if !key.is_empty() {
            refuse_repeats(&keys_of(&Schema::new(key_columns).into(), &batches)?)?;
        }
        Ok(batches)
    }
}
