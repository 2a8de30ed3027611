//! Creates a missing table from the first valid messages.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::{Schema, SchemaRef};
use memwal_decode::{RowsBuilder, UnknownFields};
use memwal_ingest::{LiveTable, Op, Result, compute};
use memwal_storage::TableName;

use super::convert::{Converted, TYPICAL_MESSAGE_BYTES, held_type};
use super::infer::infer_from_good;
use super::message::{Change, KeyColumn, Message, Reader};
use super::rows::problems;
use crate::Context;
use crate::registry::Schemas;

impl Context {
    /// The new table, or what becomes of the messages if none can be made from them.
    pub(crate) async fn create<'a>(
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
                    data_type: None,
                })
                .collect();
        }
        let declared_columns = self.engine.options().declared_columns(name)?;
        for column in &mut key {
            column.data_type = declared_columns
                .fields()
                .find(&column.name)
                .map(|(_, field)| held_type(field));
        }
        let reader = self.reader(schemas, &key);
        let key: Vec<_> = key.iter().map(|column| column.name.clone()).collect();
        let sequence = declared.and_then(|definition| definition.sequence.as_ref());
        let is_enough = |inferred: &Schema| {
            let undeclared =
                sequence.filter(|name| declared_columns.field_with_name(name).is_err());
            !inferred.fields().is_empty()
                && key
                    .iter()
                    .chain(undeclared)
                    .all(|name| inferred.field_with_name(name).is_ok())
        };
        let trial = |inferred: &Schema| {
            if !is_enough(inferred) {
                return Ok(Vec::new());
            }
            let columns: SchemaRef = Arc::new(
                self.engine
                    .options()
                    .definition_for(name, inferred, &key)?
                    .schema()?,
            );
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
        let definition = self
            .engine
            .options()
            .definition_for(name, &inferred, &key)?;
        for column in definition
            .columns
            .iter()
            .filter(|column| column.canonical.is_some())
        {
            tracing::info!(table = %name, "key column `{}` stores each value as a string, in one spelling", column.name);
        }
        Ok(Ok(self
            .engine
            .ddl()
            .create_from_rows(name, &definition)
            .await?
            .0))
    }
}

/// A delete has nothing to remove from a table that does not exist. Everything else is bad.
fn without_table<'a>(
    reader: &Reader<'a>,
    messages: &[Message<'a>],
    known: Vec<(usize, String)>,
) -> Converted {
    let mut known: HashMap<_, _> = known.into_iter().collect();
    let reason = |(index, message)| match reader.read(message) {
        Ok(Change { upsert: None, .. }) => None,
        Ok(_) => Some((
            index,
            known
                .remove(&index)
                .unwrap_or_else(|| "no table can be created from its fields".into()),
        )),
        Err(reason) => Some((index, reason)),
    };
    let bad = messages.iter().enumerate().filter_map(reason).collect();
    Converted {
        taken: messages.len(),
        bad,
        ..Converted::default()
    }
}
