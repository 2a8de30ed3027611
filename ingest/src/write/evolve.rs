//! Schema evolution: decodes a request's body for its table, and creates the table, adds columns or
//! widens them as the rows need. A request that is going to be refused changes nothing.

use std::sync::Arc;

use arrow::datatypes::{Field, FieldRef, Fields, Schema, SchemaRef};
use memwal_decode::{Decoded, Error as DecodeError, Limits, Target, UnknownFields};
use memwal_schema::{extended, needed_for, wider_column, with_type_at};
use memwal_storage::TableName;
use memwal_table::{Base, Error as TableError, ddl};

use super::ShardBatch;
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

impl WritePath {
    pub(super) async fn table_for(
        &self,
        name: &TableName,
        request: &mut WriteRequest,
    ) -> Result<(Arc<LiveTable>, bool)> {
        let found = self.catalog.table(name).await;
        let declared = self
            .catalog
            .options()
            .tables
            .contains_key(name)
            .then(Vec::new);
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
            self.catalog.options().declared_key(name)
        } else {
            key
        };
        if request.op == Op::Patch && key.is_empty() {
            return Err(needs_key());
        }
        let declared = self.catalog.options().declared_columns(name)?;
        let inferred = self.decoder.infer(request, &declared, key).await?;
        let definition = self
            .catalog
            .options()
            .definition_for(name, &inferred, key)?;
        let columns = self.decoder.checked(definition.schema()?)?;
        let (sequence, limits) = (definition.sequence.as_ref(), self.catalog.options().limits);
        let trial = target(
            Op::Upsert,
            &columns,
            key,
            sequence,
            UnknownFields::Reject,
            limits,
        );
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
        let known = table.table().base();
        let outcome = self.decode_and_evolve(&table, request).await;
        let refuses = match &outcome {
            Ok((_, decoded)) => decoded.rejected_count > 0,
            Err(error) => matches!(
                error,
                Error::Decode(_) | Error::Table(TableError::Invalid(_))
            ),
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

            drop(base);
            Box::pin(self.evolve(entered, &wanted)).await?;
        }
    }

    /// Takes one step towards the columns `wanted`, and leaves the table. The caller must then enter it
    /// and decode again, since a stored value can rule a widening out. For that reason too, no field is
    /// added while a column is still to be widened.
    pub async fn evolve(&self, table: Entered, wanted: &Schema) -> Result<()> {
        let stored = table.table().base().layout().columns().clone();
        let is_narrow = |column: &&FieldRef| {
            let wanted = wanted.field_with_name(column.name());
            wanted.is_ok_and(|wanted| wider_column(column, wanted).is_some())
        };
        match stored.fields().iter().find(is_narrow) {
            Some(column) => {
                self.ddl
                    .widen_for_rows(table.leave(), wanted, column.name())
                    .await
            }
            None => Ok(ddl::add_fields(table.table(), wanted).await?),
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
        self.catalog
            .budget()
            .reserve_rows(name, &mut request.memory, bytes)
            .await?;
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
                self.catalog.options().limits,
            );
            let target = if may_evolve {
                table.widening(base, plain)
            } else {
                plain
            };
            match self.decoder.decode(request, target).await {
                Err(Error::Decode(DecodeError::NewFields)) => {
                    columns = self.decoder.checked(extended(
                        &columns,
                        &self.decoder.infer(request, &columns, &[]).await?,
                    ))?;
                    unknown_fields = UnknownFields::Reject;
                }
                Err(Error::Decode(DecodeError::TooNarrow { path, to })) => {
                    columns = with_type_at(&columns, &path, &to).into();
                }
                decoded => {
                    let mut decoded = decoded?;
                    if request.op == Op::Patch {
                        let limits = &self.catalog.options().limits;
                        Box::pin(table.check_patches(&mut decoded, request.on_error, limits))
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
