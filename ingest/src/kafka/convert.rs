//! Turns messages into a table's rows, creating the table or changing its columns as they require.
//! Each message stands alone: a bad one never takes another with it.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Schema};
use memwal_decode::{Error as DecodeError, Inference, UnknownFields};
use memwal_table::{Error as TableError, TableName, as_inferred, extended, storable, with_type_at};

use super::Context;
use super::config::KeyFormat;
use super::message::{Change, KeyColumn, Message, Reader};
use super::registry::Schemas;
use super::rows::Builder;
use crate::barrier::Entered;
use crate::{Error, LiveTable, Result, compute};

/// What converting a message costs, in the measure of [`compute`].
const TYPICAL_MESSAGE_BYTES: usize = 256;

/// The first `taken` messages, as rows and as reasons for dead letters.
#[derive(Default)]
pub(super) struct Converted {
    pub(super) taken: usize,
    /// In the stored form, and perhaps partial. `None` while no message has been fit to create the table.
    pub(super) rows: Option<(Entered, RecordBatch)>,
    /// The index of each row's message.
    pub(super) good: Vec<usize>,
    pub(super) bad: Vec<(usize, String)>,
}

impl Context {
    /// Takes fewer messages than it is given if their rows would be too large together, or if the next
    /// one must see these applied.
    pub(super) async fn convert(
        &self,
        name: &TableName,
        messages: &[Message<'_>],
    ) -> Result<Converted> {
        let existing = self.engine.existing(name).await?;
        let is_keyed = !self.key_columns(name, existing.as_deref()).is_empty();
        let schemas = self
            .schemas_for(messages, is_keyed || self.settings.format.is_debezium())
            .await?;
        let mut table = match existing {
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
        let (mut taken, mut has_grown) = (messages.len(), false);
        loop {
            let entered = self.engine.enter(table).await?;
            let base = entered.table().base();
            let columns = base.layout().columns();
            let reader = Reader {
                columns: Some(columns),
                sequence: base.settings().sequence.as_deref(),
                ..self.reader(&schemas, &key)
            };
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
                departed: &self.departed,
            };
            builder.keep_departing_row(messages.first()).await?;
            match compute(cost, || builder.build(&messages[..taken])) {
                Ok((rows, converted)) => {
                    return Ok(Converted {
                        rows: Some((entered, rows)),
                        ..converted
                    });
                }
                Err(Error::Decode(DecodeError::NewFields)) => {
                    let inferred = compute(cost, || infer(&reader, &messages[..taken]));
                    self.grow(&entered, &extended(columns, &inferred)).await?;
                    has_grown = true;
                }
                Err(Error::Decode(DecodeError::TooNarrow { path, to })) => {
                    table = entered.leave();
                    self.engine
                        .widen_for_rows(table.clone(), &with_type_at(columns, &path, &to), &path[0])
                        .await?;
                    continue;
                }
                Err(Error::Decode(DecodeError::TooLarge(_))) if taken > 1 => taken /= 2,
                Err(error) => return Err(error),
            }
            table = entered.leave();
        }
    }

    /// The new table, or what becomes of the messages if none can be made from them.
    async fn create<'a>(
        &'a self,
        name: &TableName,
        schemas: &'a Schemas,
        messages: &[Message<'a>],
    ) -> Result<std::result::Result<Arc<LiveTable>, Converted>> {
        let cost = messages.len() * TYPICAL_MESSAGE_BYTES;
        let mut key = self.key_columns(name, None);
        let declared = self.engine.options().tables.get(name);
        if self.settings.format.is_debezium()
            && declared.is_none_or(|definition| definition.key.is_none())
        {
            let names = self.reader(schemas, &[]).debezium_key(messages);
            key = names
                .into_iter()
                .map(|name| KeyColumn {
                    name,
                    is_binary: false,
                })
                .collect();
        }
        let declared_columns = self.engine.declared_columns(name)?;
        let reader = self.reader(schemas, &key);
        let inferred = compute(cost, || infer(&reader, messages));
        let key: Vec<_> = key.iter().map(|column| column.name.clone()).collect();
        let sequence = declared
            .and_then(|definition| definition.sequence.as_ref())
            .filter(|name| declared_columns.field_with_name(name).is_err());
        if inferred.fields().is_empty()
            || key
                .iter()
                .chain(sequence)
                .any(|name| inferred.field_with_name(name).is_err())
        {
            return Ok(Err(compute(cost, || without_table(&reader, messages))));
        }
        let definition = self.engine.definition_for(name, &inferred, &key)?;
        for column in definition
            .columns
            .iter()
            .filter(|column| column.canonical.is_some())
        {
            tracing::info!(table = %name, "key column `{}` stores each value as a string, in one spelling", column.name);
        }
        Ok(Ok(self.engine.create_from_rows(name, &definition).await?.0))
    }

    /// Columns that cannot be added are left out, and the records that have them become dead letters.
    async fn grow(&self, table: &LiveTable, grown: &Schema) -> Result<()> {
        if grown.fields().len() > self.engine.options().limits.columns {
            return Ok(());
        }
        match table.table().add_fields(grown).await {
            Err(error @ (TableError::Invalid(_) | TableError::Conflict(_))) => {
                tracing::warn!(table = %table.name(), "cannot add columns: {error}");
                Ok(())
            }
            outcome => Ok(outcome?),
        }
    }

    async fn schemas_for(&self, messages: &[Message<'_>], is_keyed: bool) -> Result<Schemas> {
        let Some(registry) = &self.registry else {
            return Ok(Schemas::new());
        };
        let with_key = is_keyed && self.settings.key_format == KeyFormat::Auto;
        let mut ids = BTreeSet::new();
        messages
            .iter()
            .for_each(|message| ids.extend(message.schema_ids(with_key)));
        registry.schemas(ids).await
    }

    fn key_columns(&self, name: &TableName, table: Option<&LiveTable>) -> Vec<KeyColumn> {
        let Some(table) = table else {
            let declared = self.engine.declared_key(name).iter();
            return declared
                .map(|name| KeyColumn {
                    name: name.clone(),
                    is_binary: false,
                })
                .collect();
        };
        let key = table.table().base().layout().key().clone();
        let column = |field: &Arc<arrow::datatypes::Field>| KeyColumn {
            name: field.name().clone(),
            is_binary: matches!(field.data_type(), DataType::Binary | DataType::LargeBinary),
        };
        key.fields().iter().map(column).collect()
    }

    fn reader<'a>(&'a self, schemas: &'a Schemas, key: &'a [KeyColumn]) -> Reader<'a> {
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

/// The columns of those messages that a table can hold.
fn infer<'a>(reader: &Reader<'a>, messages: &[Message<'a>]) -> Schema {
    let is_storable = |schema: &Schema| storable(schema).fields() == schema.fields();
    if let Some(all) = observe(reader, messages).ok().filter(is_storable) {
        return all;
    }
    let fits_alone = |message: &&Message<'a>| {
        observe(reader, &[**message]).is_ok_and(|alone| is_storable(&alone))
    };
    let fitting: Vec<_> = messages.iter().filter(fits_alone).copied().collect();
    let inferred = observe(reader, &fitting).or_else(|index| observe(reader, &fitting[..index]));
    inferred.unwrap_or_else(|_| Schema::empty())
}

/// Fails with the index of the message that makes the columns too many.
fn observe<'a>(
    reader: &Reader<'a>,
    messages: &[Message<'a>],
) -> std::result::Result<Schema, usize> {
    let mut inference = Inference::new(&reader.limits);
    let mut expected = HashSet::new();
    for (index, message) in messages.iter().enumerate() {
        let Ok(Change {
            upsert: Some(row),
            typed,
            ..
        }) = reader.read(message)
        else {
            continue;
        };
        if reader.has_nested_key(&row) {
            continue;
        }
        let registered = message.value.and_then(|bytes| reader.registered(bytes));
        if let Some(typed) = typed {
            inference.expect(&typed.specimen()).map_err(|_| index)?;
        } else if let Some((_, schema, payload)) =
            registered.filter(|(id, ..)| expected.insert(*id))
        {
            inference
                .expect(&schema.specimen(payload))
                .map_err(|_| index)?;
        }
        inference.observe(&row).map_err(|_| index)?;
    }
    Ok(as_inferred(&inference.finish()))
}

/// A delete has nothing to remove from a table that does not exist. Everything else is bad.
fn without_table<'a>(reader: &Reader<'a>, messages: &[Message<'a>]) -> Converted {
    let reason = |(index, message)| match reader.read(message) {
        Ok(Change { upsert: None, .. }) => None,
        Ok(_) => Some((index, "no table can be created from its fields".into())),
        Err(reason) => Some((index, reason)),
    };
    let bad = messages.iter().enumerate().filter_map(reason).collect();
    Converted {
        taken: messages.len(),
        bad,
        ..Converted::default()
    }
}
