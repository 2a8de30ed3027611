//! Schema evolution: decodes a request's body for its table, and creates the table, adds columns or
//! widens them as the rows need. A request that is going to be refused changes nothing.

use std::sync::Arc;

use arrow::datatypes::{Field, FieldRef, Fields, Schema, SchemaRef};
use memwal_decode::{Decoded, Error as DecodeError, Limits, Target, UnknownFields};
use memwal_schema::{extended, needed_for, wider_column, with_type_at};
use memwal_storage::TableName;
use memwal_table::{Base, Error as TableError, ddl};

use super::ShardBatch;
use super::patch::check_patches;
use crate::{Entered, Error, LiveTable, Op, Result, WritePath, WriteRequest};

/// What rows of this kind are decoded into, in a table with these columns.
pub fn target(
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
    let fields: Fields = fields.collect();
    let whole = Target::new(Schema::new(fields).into(), unknown_fields, limits);
    match op {
        Op::Upsert => whole,
        _ => whole.partial(key, true),
    }
}

impl WritePath {
    pub(super) async fn table_for(
        &self,
        name: &TableName,
        request: &mut WriteRequest,
    ) -> Result<(Arc<LiveTable>, bool)> {
        let found = self.catalog.table(name).await;
        let options = self.catalog.options();
        let declared = options.tables.contains_key(name).then(Vec::new);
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
        let stored_key = table.base().settings().key.clone();
        if !key.is_empty() && key != &stored_key {
            let problem = format!("its key is {stored_key:?}, not {key:?}");
            return Err(TableError::Conflict(problem).into());
        }
        Ok((table, created))
    }

    async fn create_for(
        &self,
        name: &TableName,
        key: &[String],
        request: &mut WriteRequest,
    ) -> Result<(Arc<LiveTable>, bool)> {
        let options = self.catalog.options();
        let key = if key.is_empty() {
            options.declared_key(name)
        } else {
            key
        };
        if request.op == Op::Patch && key.is_empty() {
            return Err(needs_key());
        }
        let declared = options.declared_columns(name)?;
        let inferred = self.decoder.infer(request, &declared, key).await?;
        let definition = options.definition_for(name, &inferred, key)?;
        let columns = self.decoder.checked(definition.schema()?)?;
        let (sequence, limits) = (definition.sequence.as_ref(), options.limits);
        let unknown_fields = UnknownFields::Reject;
        let trial = target(Op::Upsert, &columns, key, sequence, unknown_fields, limits);
        let decoded = self.decoder.decode(request, trial).await?;
        self.admit_ahead(name, request, &decoded).await?;
        self.ddl.create_from_rows(name, &definition).await
    }

    /// Enters the table and decodes into its columns, after evolving them for the good rows as far as is
    /// allowed.
    ///
    /// A node may have missed the announcement of a change. So before it refuses a row, it makes sure that
    /// its view of the table is the latest.
    pub(super) async fn decode_for(
        &self,
        table: Arc<LiveTable>,
        request: &mut WriteRequest,
    ) -> Result<(Entered, Decoded)> {
        let known = table.base();
        let outcome = self.decode_and_evolve(&table, request).await;
        let refuses = match &outcome {
            Ok((_, decoded)) => decoded.rejected_count > 0,
            Err(Error::Decode(_) | Error::Table(TableError::Invalid(_))) => true,
            Err(_) => false,
        };
        if !refuses || !Box::pin(table.has_changed_elsewhere(&known)).await? {
            return outcome;
        }
        drop((outcome, known));
        Box::pin(self.decode_and_evolve(&table, request)).await
    }

    async fn decode_and_evolve(
        &self,
        table: &Arc<LiveTable>,
        request: &mut WriteRequest,
    ) -> Result<(Entered, Decoded)> {
        loop {
            let entered = Entered::new(&self.catalog, table.clone()).await?;
            let base = entered.base();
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

            drop(base);
            Box::pin(self.evolve(entered, &wanted)).await?;
        }
    }

    /// Takes one step towards the columns `wanted`, and leaves the table. The caller must then enter it
    /// and decode again, since a stored value can rule a widening out. For that reason too, no field is
    /// added while a column is still to be widened.
    pub async fn evolve(&self, table: Entered, wanted: &Schema) -> Result<()> {
        let stored = table.base().layout().columns().clone();
        let is_narrow = |column: &&FieldRef| {
            let wanted = wanted.field_with_name(column.name());
            wanted.is_ok_and(|wanted| wider_column(column, wanted).is_some())
        };
        let Some(narrow) = stored.fields().iter().find(is_narrow) else {
            return Ok(ddl::add_fields(table.table(), wanted).await?);
        };
        let (table, name) = (table.leave(), narrow.name());
        self.ddl.widen_for_rows(table, wanted, name).await
    }

    /// Sets the memory for these rows aside before the table is changed for them.
    async fn admit_ahead(
        &self,
        name: &TableName,
        request: &mut WriteRequest,
        trial: &Decoded,
    ) -> Result<()> {
        let rows = ShardBatch::new(0, trial.batches.clone());
        let bytes = rows.memory_bytes().max(request.body.bytes().len());
        let (budget, memory) = (self.catalog.budget(), &mut request.memory);
        budget.reserve_rows(name, memory, bytes).await?;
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
        let (key, limits) = (&settings.key, &self.catalog.options().limits);
        loop {
            let mut target = target(request.op, &columns, key, sequence, unknown_fields, *limits);
            if may_evolve {
                target = table.widening(base, target);
            }
            match self.decoder.decode(request, target).await {
                Err(Error::Decode(DecodeError::NewFields)) => {
                    let inferred = self.decoder.infer(request, &columns, &[]).await?;
                    columns = self.decoder.checked(extended(&columns, &inferred))?;
                    unknown_fields = UnknownFields::Reject;
                }
                Err(Error::Decode(DecodeError::TooNarrow { path, to })) => {
                    columns = with_type_at(&columns, &path, &to).into();
                }
                decoded => {
                    let mut decoded = decoded?;
                    if request.op == Op::Patch {
                        Box::pin(check_patches(table, &mut decoded, request.on_error, limits))
                            .await?;
                    }
                    return Ok((columns, decoded));
                }
            }
        }
    }
}

/// Reports each bad row's problem from the trial decode. The second decode would only blame the columns
/// that were not added for that row.
fn with_reasons_of(trial: Decoded, mut decoded: Decoded) -> Decoded {
    let reasons = &trial.rejected;
    for rejection in &mut decoded.rejected {
        if let Ok(index) = reasons.binary_search_by_key(&rejection.row, |first| first.row) {
            rejection.problem = reasons[index].problem.clone();
        }
    }
    decoded
}

fn needs_key() -> Error {
    TableError::Invalid("it has no key, so rows cannot be deleted or changed".into()).into()
}
