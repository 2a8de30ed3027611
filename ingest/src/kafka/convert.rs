//! Turns messages into a table's rows, creating the table or adding columns as they require.
//! Each message stands alone: a bad one never takes another with it.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::interleave_record_batch;
use arrow::datatypes::{DataType, Schema};
use memwal_decode::{Error as DecodeError, Inference, RowsBuilder, Target, UnknownFields};
use memwal_table::{Error as TableError, Layout, TableName, extended, storable};

use super::Context;
use super::config::KeyFormat;
use super::message::{Change, KeyColumn, Message, Reader};
use super::registry::Schemas;
use crate::{Error, LiveTable, Result, compute};

/// What converting a message costs, in the measure of [`compute`].
const TYPICAL_MESSAGE_BYTES: usize = 256;

/// The first `taken` messages, as rows and as reasons for dead letters.
#[derive(Default)]
pub(super) struct Converted {
    pub(super) taken: usize,
    /// In the stored form. `None` while no message has been fit to create the table.
    pub(super) rows: Option<(Arc<LiveTable>, RecordBatch)>,
    /// The index of each row's message.
    pub(super) good: Vec<usize>,
    pub(super) bad: Vec<(usize, String)>,
}

impl Context {
    /// Takes fewer messages than it is given only if their rows would be too large together.
    pub(super) async fn convert(
        &self,
        name: &TableName,
        messages: &[Message<'_>],
    ) -> Result<Converted> {
        let existing = self.engine.existing(name).await?;
        let mut key = self.key_columns(name, existing.as_deref());
        let schemas = self.schemas_for(messages, !key.is_empty()).await?;
        let cost = messages.len() * TYPICAL_MESSAGE_BYTES;
        let table = match existing {
            Some(table) => table,
            None => {
                let reader = self.reader(&schemas, &key);
                let inferred = compute(cost, || infer(&reader, messages));
                if inferred.fields().is_empty()
                    || key
                        .iter()
                        .any(|column| inferred.field_with_name(&column.name).is_err())
                {
                    return Ok(compute(cost, || without_table(&reader, messages)));
                }
                let definition = self.engine.definition_for(name, &inferred, &[])?;
                let (table, _) = self.engine.create_from_rows(name, &definition).await?;
                key = self.key_columns(name, Some(&table));
                table
            }
        };

        let reader = self.reader(&schemas, &key);
        let evolves = table.table().base().settings().evolve;
        let mut unknown_fields = if evolves {
            UnknownFields::Report
        } else {
            UnknownFields::Reject
        };
        let mut taken = messages.len();
        loop {
            table.table().check_running()?;
            let layout = table.table().base().layout().clone();
            match compute(cost, || {
                build(&reader, &layout, unknown_fields, &messages[..taken])
            }) {
                Ok((rows, converted)) => {
                    return Ok(Converted {
                        rows: Some((table, rows)),
                        ..converted
                    });
                }
                Err(Error::Decode(DecodeError::NewFields)) => {
                    let inferred = compute(cost, || infer(&reader, &messages[..taken]));
                    self.grow(&table, &extended(layout.columns(), &inferred))
                        .await?;
                    unknown_fields = UnknownFields::Reject;
                }
                Err(Error::Decode(DecodeError::TooLarge(_))) if taken > 1 => taken /= 2,
                Err(error) => return Err(error),
            }
        }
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
        let Ok(Change::Upsert(row)) = reader.read(message) else {
            continue;
        };
        if reader.has_nested_key(&row) {
            continue;
        }
        let registered = message.value.and_then(|bytes| reader.registered(bytes));
        if let Some((_, schema, payload)) = registered.filter(|(id, ..)| expected.insert(*id)) {
            inference
                .expect(&schema.specimen(payload))
                .map_err(|_| index)?;
        }
        inference.observe(&row).map_err(|_| index)?;
    }
    Ok(inference.finish())
}

/// A delete has nothing to remove from a table that does not exist. Everything else is bad.
fn without_table<'a>(reader: &Reader<'a>, messages: &[Message<'a>]) -> Converted {
    let reason = |(index, message)| match reader.read(message) {
        Ok(Change::Delete(_)) => None,
        Ok(Change::Upsert(_)) => Some((index, "no table can be created from its fields".into())),
        Err(reason) => Some((index, reason)),
    };
    let bad = messages.iter().enumerate().filter_map(reason).collect();
    Converted {
        taken: messages.len(),
        bad,
        ..Converted::default()
    }
}

fn build<'a>(
    reader: &Reader<'a>,
    layout: &Layout,
    unknown_fields: UnknownFields,
    messages: &[Message<'a>],
) -> Result<(RecordBatch, Converted)> {
    const UPSERTS: usize = 0;
    const DELETES: usize = 1;
    let targets = [
        (layout.columns(), unknown_fields),
        (layout.key(), UnknownFields::Ignore),
    ];
    let mut builders = targets.map(|(schema, unknown)| {
        (
            RowsBuilder::new(
                &Target::new(schema.clone(), unknown, reader.limits)
                    .with_options(&reader.settings.spellings),
            ),
            0,
        )
    });
    let mut converted = Converted {
        taken: messages.len(),
        ..Converted::default()
    };
    let mut order = Vec::with_capacity(messages.len());
    for (index, message) in messages.iter().enumerate() {
        let (kind, row) = match reader.read(message) {
            Ok(Change::Upsert(row)) => (UPSERTS, row),
            Ok(Change::Delete(key)) => (DELETES, key),
            Err(reason) => {
                converted.bad.push((index, reason));
                continue;
            }
        };
        let (builder, rows) = &mut builders[kind];
        match builder.push(&row) {
            Ok(None) => {
                order.push((kind, *rows));
                converted.good.push(index);
                *rows += 1;
            }
            Ok(Some(problem)) => converted.bad.push((index, problem.to_string())),
            Err(DecodeError::TooLarge(reason)) if messages.len() == 1 => {
                converted.bad.push((index, reason));
                return Ok((RecordBatch::new_empty(layout.stored().clone()), converted));
            }
            Err(error) => return Err(error.into()),
        }
    }
    let [(upserts, _), (deletes, delete_count)] = builders;
    let upserts = layout.to_stored(&upserts.finish()?)?;
    if delete_count == 0 {
        return Ok((upserts, converted));
    }
    let deletes = layout.to_deletes(&deletes.finish()?)?;
    Ok((
        interleave_record_batch(&[&upserts, &deletes], &order)?,
        converted,
    ))
}
