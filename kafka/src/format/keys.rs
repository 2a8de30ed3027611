//! Extracts the keys of messages, even of those that cannot become rows.

use std::collections::HashSet;

use arrow::array::RecordBatch;
use arrow::datatypes::Schema;
use memwal_decode::{RowsBuilder, UnknownFields, Value};
use memwal_ingest::{LiveTable, Op, Sequence, compute, sequences};
use memwal_table::conform;

use super::convert::{Converter, TYPICAL_MESSAGE_BYTES};
use super::debezium::ambiguities::{Ambiguity, is_large_base64};
use super::message::{Change, Message};
use crate::Result;

/// What a message says about one key. An unreadable message has no mention; a change of key has two.
#[derive(Clone, Default)]
pub(crate) struct Mention {
    /// The index of the message.
    pub(crate) index: usize,
    pub(crate) sequence: Sequence,
    /// The columns that it omits as unchanged, and those whose null may mean that.
    kept: Vec<String>,
    /// The text columns whose null means that only if they hold a bit string.
    kept_if_bits: Vec<String>,
    nulls: Vec<String>,
    /// The columns whose text may be a bit string.
    maybe_bits: Vec<String>,
}

/// The keys, and a mention for each.
pub(crate) async fn keys_of(
    converter: &Converter<'_>,
    table: &LiveTable,
    messages: &[Message<'_>],
) -> Result<(RecordBatch, Vec<Mention>)> {
    let schemas = converter.schemas(Some(table), messages).await?;
    let (base, key) = (table.table().base(), converter.key_columns(Some(table)));
    let reader = converter.reader_for(&base, &schemas, &key);
    let sequence = base.sequence()?.map(|column| column.name());
    let columns = base.layout().columns();
    let target = reader.target(Op::Delete, columns, sequence, UnknownFields::Ignore);
    compute(messages.len() * TYPICAL_MESSAGE_BYTES, || {
        let (mut keys, mut mentions) = (RowsBuilder::new(&target), Vec::new());
        for (index, message) in messages.iter().enumerate() {
            let change = reader.read(message).unwrap_or_default();
            let mut push_key = |row: &Value<'_>| matches!(keys.push(row), Ok(None));
            if change.delete.as_ref().is_some_and(&mut push_key) {
                mentions.push(Mention::of(index, &Change::default(), columns));
            }
            if change.upsert.as_ref().is_some_and(push_key) {
                mentions.push(Mention::of(index, &change, columns));
            }
        }
        let keys = keys.finish()?;
        if let Some(cells) = sequence.and_then(|name| keys.column_by_name(name)) {
            for (mention, sequence) in mentions.iter_mut().zip(sequences(cells)?) {
                mention.sequence = sequence;
            }
        }
        Ok((conform(&keys, base.layout().key())?, mentions))
    })
}

impl Mention {
    fn of(index: usize, change: &Change<'_>, columns: &Schema) -> Self {
        let mut mention = Self {
            index,
            kept: change.kept_cells().map(String::from).collect(),
            nulls: change.cells_with(Value::Null).map(String::from).collect(),
            ..Self::default()
        };
        for ambiguity in &change.ambiguities {
            if let Ambiguity::Null(name) = ambiguity {
                let column = columns.field_with_name(name);
                match column.is_ok_and(|column| column.data_type().is_string()) {
                    true => mention.kept_if_bits.push(name.to_string()),
                    false => mention.kept.push(name.to_string()),
                }
            }
        }
        if let (Some(Value::Object(fields)), Some(_)) = (&change.upsert, &change.typed) {
            for (name, value) in fields {
                if matches!(value, Value::Quoted(text) if is_large_base64(text)) {
                    mention.maybe_bits.push(name.to_string());
                }
            }
        }
        mention
    }

    /// The columns that `earlier` has a value for, and that this may leave unchanged.
    pub(crate) fn leaves_of<'a>(&'a self, earlier: &Self) -> HashSet<&'a String> {
        let has_value =
            |name: &&String| !earlier.kept.contains(name) && !earlier.nulls.contains(name);
        let bits = self
            .kept_if_bits
            .iter()
            .filter(|name| earlier.maybe_bits.contains(name));
        self.kept.iter().filter(has_value).chain(bits).collect()
    }

    pub(crate) fn keeps_the_same(&self, other: &Self) -> bool {
        self.kept == other.kept && self.kept_if_bits == other.kept_if_bits
    }
}
