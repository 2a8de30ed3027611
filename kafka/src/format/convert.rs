//! Turns messages into a table's rows, creating the table or changing its columns as they require.
//! Each message stands alone: a bad one never takes another with it.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, Schema};
use memwal_decode::{Error as DecodeError, UnknownFields};
use memwal_ingest::{Entered, Error, LiveTable, Result, compute};
use memwal_schema::{canonical_type, extended, with_type_at};
use memwal_storage::TableName;
use memwal_table::{Base, Error as TableError};

use super::departures::{Departures, stored_row};
use super::doubts::without_refused;
use super::infer::infer_from_good;
use super::message::{KeyChange, KeyColumn, Message, Reader, Seen};
use super::rows::Builder;
use crate::Context;
use crate::registry::Schemas;
use crate::source::config::KeyFormat;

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

impl Context {
    /// Takes fewer messages than it is given if their rows would be too large together, or if the next
    /// one must see these applied. Takes none if the first must wait for the delete of its old key.
    pub(crate) async fn convert(
        &self,
        name: &TableName,
        messages: &[Message<'_>],
    ) -> Result<Converted> {
        let existing = self.engine.catalog().existing(name).await?;
        let schemas = self
            .schemas_for(name, existing.as_deref(), messages)
            .await?;
        let table = match existing {
            Some(table) => table,
            None => match self.create(name, &schemas, messages).await? {
                Ok(table) => table,
                Err(nothing) => return Ok(nothing),
            },
        };

        let (key, cost) = (
            self.key_columns(name, Some(&table)),
            messages.len() * TYPICAL_MESSAGE_BYTES,
        );
        let mut taken = messages.len();
        // Set once columns have been added: the original errors of the messages that inference left out.
        let mut reasons = None::<HashMap<usize, String>>;
        loop {
            let entered = Entered::new(self.engine.catalog(), table.clone()).await?;
            let base = entered.table().base();
            let columns = base.layout().columns();
            let reader = self.reader_for(&base, &schemas, &key);
            let unknown_fields = if base.settings().evolve && reasons.is_none() {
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
            let departures = Departures::of(&self.engine, name);
            let position = messages
                .first()
                .and_then(|first| reader.read(first).ok()?.position);
            let arrival = match &position {
                Some(position) if messages[0].key_change != KeyChange::Delete => {
                    departures.find(position).await?
                }
                _ => None,
            };
            if position.is_some()
                && messages[0].key_change == KeyChange::Create
                && arrival.is_none()
            {
                return Ok(Converted::default());
            }
            match compute(cost, || builder.build(&messages[..taken], arrival.as_ref())) {
                Ok(built) => {
                    let mut built = without_refused(&entered, &base, built).await?;
                    for (index, reason) in &mut built.bad {
                        if let Some(first) =
                            reasons.as_mut().and_then(|reasons| reasons.remove(index))
                        {
                            *reason = first;
                        }
                    }
                    let is_first_good = built.bad.first().is_none_or(|(index, _)| *index > 0);
                    if let Some(position) = &position
                        && messages[0].key_change == KeyChange::Delete
                        && messages[0].seen == Seen::Never
                    {
                        let delete = built
                            .rows
                            .slice(0, usize::from(built.good.first() == Some(&0)));
                        departures
                            .keep(position, &stored_row(&entered, &base, &delete).await?)
                            .await?;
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
                        infer_from_good(&reader, &messages[..taken], |inferred| {
                            trial.problems_with(
                                &extended(columns, inferred).into(),
                                &messages[..taken],
                            )
                        })
                    })?;
                    self.grow(entered, &extended(columns, &inferred)).await?;
                    reasons = Some(bad.into_iter().collect());
                }
                Err(Error::Decode(DecodeError::TooNarrow { path, to })) => {
                    let wider = with_type_at(columns, &path, &to);
                    self.engine.writes().evolve(entered, &wider).await?;
                }
                Err(Error::Decode(DecodeError::TooLarge(_))) if taken > 1 => taken /= 2,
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

    pub(crate) async fn schemas_for(
        &self,
        name: &TableName,
        table: Option<&LiveTable>,
        messages: &[Message<'_>],
    ) -> Result<Schemas> {
        let Some(registry) = &self.registry else {
            return Ok(Schemas::new());
        };
        let is_keyed =
            self.settings.format.is_debezium() || !self.key_columns(name, table).is_empty();
        let with_key = is_keyed && self.settings.key_format == KeyFormat::Auto;
        let mut ids = BTreeSet::new();
        messages
            .iter()
            .for_each(|message| ids.extend(message.schema_ids(with_key)));
        registry.schemas(ids).await
    }

    pub(crate) fn key_columns(
        &self,
        name: &TableName,
        table: Option<&LiveTable>,
    ) -> Vec<KeyColumn> {
        let Some(table) = table else {
            let declared = self.engine.options().declared_key(name).iter();
            return declared
                .map(|name| KeyColumn {
                    name: name.clone(),
                    data_type: None,
                })
                .collect();
        };
        let key = table.table().base().layout().key().clone();
        let column = |field: &Arc<Field>| KeyColumn {
            name: field.name().clone(),
            data_type: Some(held_type(field)),
        };
        key.fields().iter().map(column).collect()
    }

    pub(crate) fn reader_for<'a>(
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

    pub(crate) fn reader<'a>(&'a self, schemas: &'a Schemas, key: &'a [KeyColumn]) -> Reader<'a> {
        Reader {
            settings: &self.settings,
            schemas,
            key,
            columns: None,
            sequence: None,
            limits: self.engine.options().limits,
        }
    }
}

pub(crate) fn held_type(column: &Field) -> DataType {
    canonical_type(column)
        .as_ref()
        .unwrap_or(column)
        .data_type()
        .clone()
}
