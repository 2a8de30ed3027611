//! Fits a request's body to its table, and the table to the body: creating it, adding columns and
//! widening them. A request that is going to be refused changes nothing.

use std::sync::Arc;

use arrow::datatypes::{Field, FieldRef, Fields, Schema, SchemaRef};
use memwal_decode::{
    Body, Decoded, Error as DecodeError, Format, Inference, Limits, Target, UnknownFields,
};
use memwal_schema::{as_inferred, extended, needed_for, wider_column, with_type_at};
use memwal_storage::TableName;
use memwal_table::{Base, Error as TableError, ddl};
use tokio::sync::SemaphorePermit;

use super::route::ShardBatch;
use crate::catalog::barrier::Entered;
use crate::{Engine, Error, LiveTable, Op, Reservation, Result, WriteRequest, compute};

/// Smaller bodies are decoded without waiting for a turn.
const LARGE_BODY_BYTES: usize = 4 << 10;

/// What rows of this kind are decoded into, in a table with these columns.
pub(crate) fn target(
    op: Op,
    columns: &SchemaRef,
    key: &[String],
    sequence: Option<&String>,
    unknown_fields: UnknownFields,
    limits: Limits,
) -> Target {
    let is_sequence = |field: &FieldRef| sequence == Some(field.name());
    // Only a delete may have a null for its sequence. Another program may have made the key nullable.
    let adjust = |field: &FieldRef| match (key.contains(field.name()), is_sequence(field)) {
        (true, _) => Arc::new(Field::clone(field).with_nullable(false)),
        (_, true) => Arc::new(Field::clone(field).with_nullable(op == Op::Delete)),
        _ => field.clone(),
    };
    let fields = columns.fields().iter().map(adjust);
    if op == Op::Delete {
        let read: Fields = fields
            .filter(|field| key.contains(field.name()) || is_sequence(field))
            .collect();
        return Target::new(Schema::new(read).into(), UnknownFields::Ignore, limits);
    }
    let whole = Target::new(
        Schema::new(fields.collect::<Fields>()).into(),
        unknown_fields,
        limits,
    );
    match op {
        Op::Upsert => whole,
        _ => whole.partial(key, true),
    }
}

impl Engine {
    /// The turn is held until the budget covers the result, which may be far larger than the body.
    pub(crate) async fn unpack(&self, request: &mut WriteRequest) -> Result<()> {
        let (_permit, cost) = self.permit_for(&request.body).await;
        request.body = compute(cost, || request.body.unpacked(self.options().request_bytes))?;
        let bytes = request.body.bytes().len();
        if bytes > request.memory.bytes().max(Reservation::FREE_BYTES) {
            self.reserve(&mut request.memory, bytes).await?;
        }
        Ok(())
    }

    pub(crate) async fn table_for(
        &self,
        name: &TableName,
        request: &mut WriteRequest,
    ) -> Result<(Arc<LiveTable>, bool)> {
        let found = self.table(name).await;
        let declared = self.options().tables.contains_key(name).then(Vec::new);
        let Some(key) = &request.create_with_key.clone().or(declared) else {
            return Ok((found?, false));
        };
        let (table, created) = match found {
            Err(Error::Table(TableError::NotFound))
                if matches!(request.op, Op::Upsert | Op::Patch) =>
            {
                Box::pin(self.create_for(name, key, request)).await?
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

    async fn create_for(
        &self,
        name: &TableName,
        key: &[String],
        request: &mut WriteRequest,
    ) -> Result<(Arc<LiveTable>, bool)> {
        let key = if key.is_empty() {
            self.declared_key(name)
        } else {
            key
        };
        if request.op == Op::Patch && key.is_empty() {
            return Err(needs_key());
        }
        let declared = self.declared_columns(name)?;
        let inferred = self.infer(request, &declared, key).await?;
        let definition = self.definition_for(name, &inferred, key)?;
        let columns = self.checked(definition.schema()?)?;
        let (sequence, limits) = (definition.sequence.as_ref(), self.options().limits);
        let trial = target(
            Op::Upsert,
            &columns,
            key,
            sequence,
            UnknownFields::Reject,
            limits,
        );
        let decoded = self.decode(request, trial).await?;
        self.admit_ahead(name, request, &decoded).await?;
        self.create_from_rows(name, &definition).await
    }

    /// Decodes into the table's columns, once it has those that the good rows need and it may have.
    pub(crate) async fn decode_for(
        &self,
        mut table: Arc<LiveTable>,
        request: &mut WriteRequest,
    ) -> Result<(Entered, Decoded)> {
        loop {
            let entered = self.enter(table).await?;
            let base = entered.table().base();
            if request.op != Op::Upsert && !base.layout().is_keyed() {
                return Err(needs_key());
            }
            let (stored, may_evolve) = (base.layout().columns(), request.condition.is_none());
            let (mut wanted, trial) = self
                .try_columns(&entered, &base, request, may_evolve)
                .await?;
            if Arc::ptr_eq(&wanted, stored) || wanted.fields() == stored.fields() {
                return Ok((entered, trial));
            }
            if trial.rejected_count > 0 {
                wanted = needed_for(&trial.batches, stored, &wanted).into();
            }
            if wanted.fields() == stored.fields() {
                let (_, decoded) =
                    Box::pin(self.try_columns(&entered, &base, request, false)).await?;
                return Ok((entered, with_reasons_of(trial, decoded)));
            }
            let own: Vec<_> = (0..entered.routed_shards())
                .filter(|shard| entered.assignment.shards[*shard])
                .collect();
            Box::pin(entered.admit(&own)).await?;
            Box::pin(self.admit_ahead(entered.name(), request, &trial)).await?;
            drop(trial);

            // A stored value can still rule a widening out, so no field is added before that is known.
            let is_narrow = |column: &&FieldRef| {
                let wanted = wanted.field_with_name(column.name());
                wanted.is_ok_and(|wanted| wider_column(column, wanted).is_some())
            };
            let narrow = stored.fields().iter().find(is_narrow).cloned();
            drop(base);
            match narrow {
                Some(column) => {
                    table = entered.leave();
                    Box::pin(self.widen_for_rows(table.clone(), &wanted, column.name())).await?;
                }
                None => {
                    Box::pin(ddl::add_fields(entered.table(), &wanted)).await?;
                    table = entered.leave();
                }
            }
        }
    }

    /// Sets the memory for these rows aside before the table is changed for them.
    async fn admit_ahead(
        &self,
        name: &TableName,
        request: &mut WriteRequest,
        trial: &Decoded,
    ) -> Result<()> {
        let rows = ShardBatch {
            shard: 0,
            batches: trial.batches.clone(),
        };
        let bytes = rows.memory_bytes().max(request.body.bytes().len());
        self.reserve_rows(name, &mut request.memory, bytes).await?;
        request.is_admitted = true;
        Ok(())
    }

    /// Decodes into columns that, with `may_evolve`, grow until the rows fit. Returns those too.
    async fn try_columns(
        &self,
        table: &LiveTable,
        base: &Base,
        request: &WriteRequest,
        may_evolve: bool,
    ) -> Result<(SchemaRef, Decoded)> {
        let (settings, mut columns) = (base.settings(), base.layout().columns().clone());
        let mut unknown_fields = if may_evolve && settings.evolve {
            UnknownFields::Report
        } else {
            UnknownFields::Reject
        };
        let sequence = base.sequence()?.map(|column| column.name());
        loop {
            let plain = target(
                request.op,
                &columns,
                &settings.key,
                sequence,
                unknown_fields,
                self.options().limits,
            );
            let target = if may_evolve {
                table.widening(base, plain)
            } else {
                plain
            };
            match self.decode(request, target).await {
                Err(Error::Decode(DecodeError::NewFields)) => {
                    columns = self.checked(extended(
                        &columns,
                        &self.infer(request, &columns, &[]).await?,
                    ))?;
                    unknown_fields = UnknownFields::Reject;
                }
                Err(Error::Decode(DecodeError::TooNarrow { path, to })) => {
                    columns = with_type_at(&columns, &path, &to).into();
                }
                decoded => {
                    let mut decoded = decoded?;
                    if request.op == Op::Patch {
                        let limits = &self.options().limits;
                        Box::pin(table.check_patches(&mut decoded, request.on_error, limits))
                            .await?;
                    }
                    return Ok((columns, decoded));
                }
            }
        }
    }

    fn checked(&self, columns: Schema) -> Result<SchemaRef> {
        let limit = self.options().limits.columns;
        if columns.fields().len() > limit {
            return Err(DecodeError::TooLarge(format!("more than {limit} columns")).into());
        }
        Ok(columns.into())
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
        Ok(as_inferred(&inference.finish()))
    }

    pub(crate) async fn decode(&self, request: &WriteRequest, target: Target) -> Result<Decoded> {
        self.read_body(request, |body| body.decode(&target, request.on_error))
            .await
    }

    async fn read_body<T>(
        &self,
        request: &WriteRequest,
        read: impl FnOnce(&Body) -> std::result::Result<T, memwal_decode::Error>,
    ) -> Result<T> {
        let (_permit, cost) = self.permit_for(&request.body).await;
        Ok(compute(cost, || read(&request.body))?)
    }

    /// Waits for a turn if reading the body may be much work, and says how much.
    async fn permit_for(&self, body: &Body) -> (Option<SemaphorePermit<'_>>, usize) {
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

/// A bad row is told why it was bad, rather than that the table lacks the columns which it did not get.
fn with_reasons_of(trial: Decoded, mut decoded: Decoded) -> Decoded {
    for rejection in &mut decoded.rejected {
        if let Ok(index) = trial
            .rejected
            .binary_search_by_key(&rejection.row, |first| first.row)
        {
            rejection.problem = trial.rejected[index].problem.clone();
        }
    }
    decoded
}

fn needs_key() -> Error {
    TableError::Invalid("it has no key, so rows cannot be deleted or changed".into()).into()
}
