//! Turns messages into a table's rows, creating the table or changing its columns as they require.
//! Each message stands alone: a bad one never takes another with it.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, Schema};
use memwal_decode::{Error as DecodeError, UnknownFields};
use memwal_ingest::{Engine, Entered, Error, LiveTable, Result, compute};
use memwal_schema::{canonical_type, extended, with_type_at};
use memwal_storage::TableName;
use memwal_table::{Base, Error as TableError};

use super::create::create_table;
use super::departures::{Departures, stored_row};
use super::doubts::without_refused;
use super::infer::infer_from_good;
use super::message::{KeyChange, KeyColumn, Message, Reader, Seen};
use super::rows::Builder;
use crate::Context;
use crate::registry::{Registry, Schemas};
use crate::source::config::{KeyFormat, Settings};

/// The estimated cost of converting one message, in the bytes that [`compute`] takes.
pub(crate) const TYPICAL_MESSAGE_BYTES: usize = 256;

/// The first `taken` messages, as rows and as reasons for dead letters.
#[derive(Default)]
pub(crate) struct Converted {
    pub(crate) taken: usize,
    /// In the stored form, and perhaps partial. `None` if the table is missing and no message could create it.
    pub(crate) rows: Option<(Entered, RecordBatch)>,
    /// The index of each row's message.
    pub(crate) good: Vec<usize>,
    pub(crate) bad: Vec<(usize, String)>,
    /// Set if the rows complete a change of key: the position of its saved row in [`Departures`].
    pub(crate) arrived: Option<String>,
}

/// Converts a source's messages for the table `name`, which may not exist yet.
pub(crate) struct Converter<'a> {
    pub(super) engine: &'a Engine,
    pub(super) name: &'a TableName,
    pub(super) settings: &'a Settings,
    registry: Option<&'a Registry>,
}

impl<'c> Converter<'c> {
    pub(crate) fn new(context: &'c Context, name: &'c TableName) -> Self {
        Self {
            engine: &context.engine,
            name,
            settings: &context.settings,
            registry: context.registry.as_ref(),
        }
    }

    /// Takes fewer messages than it is given if their rows would be too large together, or if the next
    /// one must see these applied. Takes none if the first must wait for the delete of its old key.
    pub(crate) async fn convert(&self, mut messages: &[Message<'_>]) -> Result<Converted> {
        let existing = self.engine.catalog().existing(self.name).await?;
        let schemas = self.schemas(existing.as_deref(), messages).await?;
        let table = match existing {
            Some(table) => table,
            None => match create_table(self, &schemas, messages).await? {
                Ok(table) => table,
                Err(nothing) => return Ok(nothing),
            },
        };

        let key = self.key_columns(Some(&table));
        let cost = messages.len() * TYPICAL_MESSAGE_BYTES;
        let departures = Departures::of(self.engine, self.name);
        let mut has_grown = false;
        // The original errors of the messages that were left out when new columns were inferred.
        let mut reasons = HashMap::<usize, String>::new();
        loop {
            let entered = Entered::new(self.engine.catalog(), table.clone()).await?;
            let base = entered.table().base();
            let columns = base.layout().columns();
            let reader = self.reader_for(&base, &schemas, &key);
            let unknown_fields = if base.settings().evolve && !has_grown {
                UnknownFields::Report
            } else {
                UnknownFields::Reject
            };
            let builder = Builder {
                reader: &reader,
                table: &entered,
                base: &base,
                unknown_fields,
            };
            let position = messages
                .first()
                .and_then(|first| reader.read(first).ok()?.position);
            let mut arrival = None;
            if let Some(position) = &position
                && messages[0].key_change != KeyChange::Delete
            {
                arrival = departures.find(position).await?;
                if arrival.is_none() && messages[0].key_change == KeyChange::Create {
                    return Ok(Converted::default());
                }
            }
            match compute(cost, || builder.build(messages, arrival.as_ref())) {
                Ok(built) => {
                    let mut built = without_refused(&entered, &base, built).await?;
                    for (index, reason) in &mut built.bad {
                        if let Some(first) = reasons.remove(index) {
                            *reason = first;
                        }
                    }
                    let is_first_good = built.bad.first().is_none_or(|(index, _)| *index > 0);
                    if let Some(position) = &position
                        && messages[0].key_change == KeyChange::Delete
                        && messages[0].seen == Seen::Never
                    {
                        let delete_rows = usize::from(built.good.first() == Some(&0));
                        let delete = built.rows.slice(0, delete_rows);
                        let row = stored_row(&entered, &base, &delete).await?;
                        departures.keep(position, &row).await?;
                    }
                    return Ok(Converted {
                        taken: built.taken,
                        good: built.good,
                        bad: built.bad,
                        arrived: position.filter(|_| arrival.is_some() && is_first_good),
                        rows: Some((entered, built.rows)),
                    });
                }
                Err(Error::Decode(DecodeError::NewFields)) => {
                    let trial = Builder {
                        unknown_fields: UnknownFields::Reject,
                        ..builder
                    };
                    let (inferred, bad) = compute(cost, || {
                        infer_from_good(&reader, messages, |inferred| {
                            trial.problems_with(&extended(columns, inferred).into(), messages)
                        })
                    })?;
                    self.grow(entered, &extended(columns, &inferred)).await?;
                    has_grown = true;
                    reasons = bad.into_iter().collect();
                }
                Err(Error::Decode(DecodeError::TooNarrow { path, to })) => {
                    let wider = with_type_at(columns, &path, &to);
                    self.engine.writes().evolve(entered, &wider).await?;
                }
                Err(Error::Decode(DecodeError::TooLarge(_))) if messages.len() > 1 => {
                    messages = &messages[..messages.len() / 2];
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Columns that cannot be added are left out, and the records that have them become dead letters.
    async fn grow(&self, table: Entered, grown: &Schema) -> Result<()> {
        if grown.fields().len() > self.engine.options().limits.columns {
            return Ok(());
        }
        let name = table.name().clone();
        match self.engine.writes().evolve(table, grown).await {
            Err(Error::Table(error @ (TableError::Invalid(_) | TableError::Conflict(_)))) => {
                tracing::warn!(table = %name, "cannot add columns: {error}");
                Ok(())
            }
            outcome => outcome,
        }
    }

    pub(super) async fn schemas(
        &self,
        table: Option<&LiveTable>,
        messages: &[Message<'_>],
    ) -> Result<Schemas> {
        let Some(registry) = self.registry else {
            return Ok(Schemas::new());
        };
        let is_keyed = self.settings.format.is_debezium() || !self.key_columns(table).is_empty();
        let with_key = is_keyed && self.settings.key_format == KeyFormat::Auto;
        let mut ids = BTreeSet::new();
        for message in messages {
            ids.extend(message.schema_ids(with_key));
        }
        registry.schemas(ids).await
    }

    pub(super) fn key_columns(&self, table: Option<&LiveTable>) -> Vec<KeyColumn> {
        let Some(table) = table else {
            let declared = self.engine.options().declared_key(self.name);
            return declared.iter().cloned().map(KeyColumn::untyped).collect();
        };
        let key = table.table().base().layout().key().clone();
        let column = |field: &Arc<Field>| KeyColumn {
            name: field.name().clone(),
            data_type: Some(held_type(field)),
        };
        key.fields().iter().map(column).collect()
    }

    pub(super) fn reader_for<'a>(
        &'a self,
        base: &'a Base,
        schemas: &'a Schemas,
        key: &'a [KeyColumn],
    ) -> Reader<'a> {
        Reader {
            columns: Some(base.layout().columns()),
            sequence: base.settings().sequence.as_deref(),
            ..self.reader(schemas, key)
        }
    }

    pub(super) fn reader<'a>(&'a self, schemas: &'a Schemas, key: &'a [KeyColumn]) -> Reader<'a> {
        Reader {
            settings: self.settings,
            schemas,
            key,
            columns: None,
            sequence: None,
            limits: self.engine.options().limits,
        }
    }
}

/// The type of a column's values, even if the column stores them as canonical strings.
pub(super) fn held_type(column: &Field) -> DataType {
    let canonical = canonical_type(column);
    canonical.as_ref().unwrap_or(column).data_type().clone()
}
