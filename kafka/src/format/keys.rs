//! Extracts the keys of messages, even of those that cannot become rows.

use arrow::array::RecordBatch;
use memwal_decode::{RowsBuilder, UnknownFields, Value};
use memwal_ingest::{LiveTable, Op, Sequence, compute, sequences};
use memwal_table::conform;

use super::convert::{Converter, TYPICAL_MESSAGE_BYTES};
use super::doubts::Doubt;
use super::message::{Change, Message};
use crate::Result;

/// What a message says about one key. An unreadable message has no mention, and one that changes the key two.
#[derive(Clone)]
pub(crate) struct Mention {
    /// The index of the message.
    pub(crate) index: usize,
    pub(crate) sequence: Sequence,
    /// The columns that it omits as unchanged, and those whose null may mean that.
    pub(crate) kept: Vec<String>,
    pub(crate) nulls: Vec<String>,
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
                mentions.push(Mention::of(index, &Change::default()));
            }
            if change.upsert.as_ref().is_some_and(push_key) {
                mentions.push(Mention::of(index, &change));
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
    fn of(index: usize, change: &Change<'_>) -> Self {
        let doubtful = change.doubts.iter().filter_map(|doubt| match doubt {
            Doubt::Null(name) => Some(name.as_ref()),
            _ => None,
        });
        let kept = change.kept_cells().chain(doubtful);
        Self {
            index,
            sequence: None,
            kept: kept.map(String::from).collect(),
            nulls: change.cells_with(Value::Null).map(String::from).collect(),
        }
    }
}
