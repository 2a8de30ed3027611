//! Creates a missing table from the first valid messages.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::{Schema, SchemaRef};
use memwal_decode::{RowsBuilder, UnknownFields};
use memwal_ingest::{LiveTable, Op, Result, compute};

use super::convert::{Converted, Converter, TYPICAL_MESSAGE_BYTES, held_type};
use super::infer::infer_from_good;
use super::message::{Change, KeyColumn, Message, Reader};
use super::rows::problems;
use crate::registry::Schemas;

/// The new table, or what becomes of the messages if none can be made from them.
pub(super) async fn create_table(
    converter: &Converter<'_>,
    schemas: &Schemas,
    messages: &[Message<'_>],
) -> Result<std::result::Result<Arc<LiveTable>, Converted>> {
    let (engine, name) = (converter.engine, converter.name);
    let options = engine.options();
    let cost = messages.len() * TYPICAL_MESSAGE_BYTES;
    let mut key = converter.key_columns(None);
    let declared = options.tables.get(name);
    if converter.decoding.format.is_debezium()
        && declared.is_none_or(|definition| definition.key.is_none())
    {
        let names = converter.reader(schemas, &[]).debezium_key(messages);
        key = names.into_iter().map(KeyColumn::untyped).collect();
    }
    let declared_columns = options.declared_columns(name)?;
    for column in &mut key {
        let field = declared_columns.field_with_name(&column.name);
        column.data_type = field.ok().map(held_type);
    }
    let reader = converter.reader(schemas, &key);
    let key: Vec<_> = key.iter().map(|column| column.name.clone()).collect();
    let sequence = declared.and_then(|definition| definition.sequence.as_ref());
    let is_enough = |inferred: &Schema| {
        let undeclared = sequence.filter(|name| declared_columns.field_with_name(name).is_err());
        let mut required = key.iter().chain(undeclared);
        !inferred.fields().is_empty() && required.all(|name| inferred.field_with_name(name).is_ok())
    };
    let trial = |inferred: &Schema| {
        if !is_enough(inferred) {
            return Ok(Vec::new());
        }
        let columns = SchemaRef::new(options.definition_for(name, inferred, &key)?.schema()?);
        let target = |columns: &SchemaRef| {
            reader.target(Op::Upsert, columns, sequence, UnknownFields::Ignore)
        };
        let reader = Reader {
            columns: Some(&columns),
            ..reader
        };
        problems(&reader, &columns, messages, |columns| {
            Ok(RowsBuilder::new(&target(columns)))
        })
    };
    let (inferred, bad) = compute(cost, || infer_from_good(&reader, messages, trial))?;
    if !is_enough(&inferred) {
        return Ok(Err(compute(cost, || without_table(&reader, messages, bad))));
    }
    let definition = options.definition_for(name, &inferred, &key)?;
    for column in &definition.columns {
        if column.canonical.is_some() {
            tracing::info!(table = %name, "key column `{}` stores each value as a string, in one spelling", column.name);
        }
    }
    let (table, _) = engine.ddl().create_from_rows(name, &definition).await?;
    Ok(Ok(table))
}

/// A delete has nothing to remove from a table that does not exist. Everything else is bad.
fn without_table<'a>(
    reader: &Reader<'a>,
    messages: &[Message<'a>],
    known: Vec<(usize, String)>,
) -> Converted {
    let mut known: HashMap<_, _> = known.into_iter().collect();
    let mut bad = Vec::new();
    for (index, message) in messages.iter().enumerate() {
        let reason = match reader.read(message) {
            Ok(Change { upsert: None, .. }) => continue,
            Ok(_) => known
                .remove(&index)
                .unwrap_or_else(|| "no table can be created from its fields".into()),
            Err(reason) => reason,
        };
        bad.push((index, reason));
    }
    Converted {
        taken: messages.len(),
        bad,
        ..Converted::default()
    }
}
