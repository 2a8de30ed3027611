//! Schema evolution: decodes rows for their table, and adds columns or widens them as the rows need.
//! Rows that are going to be refused change nothing.

use std::sync::Arc;

use arrow::datatypes::{Field, FieldRef, Fields, Schema, SchemaRef};
use memwal_decode::{Limits, Target, UnknownFields};
use memwal_schema::wider_column;
use memwal_table::{Error as TableError, ddl};

use crate::{Catalog, Ddl, Entered, Error, LiveTable, Op, Result};

/// Rows that are not decoded yet: the body of a request, or a batch of Kafka records.
pub trait Input: Send {
    type Rows: Send;

    /// Decodes into the table's current columns, or says which columns the good rows need.
    fn decode(
        &mut self,
        table: &Entered,
    ) -> impl Future<Output = Result<Attempt<Self::Rows>>> + Send;

    fn has_bad_rows(rows: &Self::Rows) -> bool;

    /// Called if the table could not get the columns that were asked for. `Ok` means to decode again.
    fn on_failed_evolution(&mut self, error: Error) -> Result<()> {
        Err(error)
    }
}

/// The outcome of [`Input::decode`].
pub enum Attempt<Rows> {
    Decoded(Rows),
    NeedsColumns(SchemaRef),
}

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

#[derive(Clone, Copy, Debug)]
pub struct Evolution<'a> {
    pub(super) catalog: &'a Catalog,
    pub(super) ddl: &'a Ddl,
}

impl Evolution<'_> {
    /// Enters the table and decodes into its columns, after evolving them for the good rows as far as is
    /// allowed.
    ///
    /// A node may have missed the announcement of a change. So before it refuses a row, it makes sure that
    /// its view of the table is the latest.
    pub async fn decode<I: Input>(
        self,
        table: &Arc<LiveTable>,
        input: &mut I,
    ) -> Result<(Entered, I::Rows)> {
        let known = table.base();
        let outcome = self.decode_and_evolve(table, input).await;
        let refuses = match &outcome {
            Ok((_, rows)) => I::has_bad_rows(rows),
            Err(Error::Decode(_) | Error::Table(TableError::Invalid(_))) => true,
            Err(_) => false,
        };
        if !refuses || !Box::pin(table.has_changed_elsewhere(&known)).await? {
            return outcome;
        }
        drop((outcome, known));
        Box::pin(self.decode_and_evolve(table, input)).await
    }

    async fn decode_and_evolve<I: Input>(
        self,
        table: &Arc<LiveTable>,
        input: &mut I,
    ) -> Result<(Entered, I::Rows)> {
        loop {
            let entered = Entered::new(self.catalog, table.clone()).await?;
            let wanted = match input.decode(&entered).await? {
                Attempt::Decoded(rows) => return Ok((entered, rows)),
                Attempt::NeedsColumns(wanted) => wanted,
            };
            if let Err(error) = Box::pin(self.evolve(entered, &wanted)).await {
                input.on_failed_evolution(error)?;
            }
        }
    }

    /// Takes one step towards the columns `wanted`, and leaves the table. The rows must then be decoded
    /// again, since a stored value can rule a widening out. For that reason too, no field is added while a
    /// column is still to be widened.
    async fn evolve(self, table: Entered, wanted: &Schema) -> Result<()> {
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
}
