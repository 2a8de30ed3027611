//! The dead-letter table, which keeps the records that could not become rows. "Letter" is short for one.

mod history;
pub(crate) mod replay;

use std::sync::{Arc, LazyLock};

use arrow::array::{
    Array, ArrayRef, AsArray, BinaryArray, Int32Array, Int64Array, RecordBatch, StringArray,
    TimestampMicrosecondArray,
};
use arrow::datatypes::{
    DataType, Field, Int32Type, Int64Type, Schema, SchemaRef, TimeUnit, TimestampMicrosecondType,
};
use memwal_ingest::{Engine, LiveTable, Result};
use memwal_schema::Definition;
use memwal_storage::TableName;
use memwal_table::Error as TableError;
use xxhash_rust::xxh3::Xxh3;

use crate::format::message::{KeyChange, Message, Seen};
use crate::format::rows::NO_DEPARTURE;
use crate::source::config::Settings;

const SUFFIX: &str = "_dead_letters";

static COLUMNS: LazyLock<SchemaRef> = LazyLock::new(|| {
    let columns = [
        ("topic", DataType::Utf8),
        ("partition", DataType::Int32),
        ("offset", DataType::Int64),
        (
            "timestamp",
            DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into())),
        ),
        ("key", DataType::Binary),
        ("value", DataType::Binary),
        ("reason", DataType::Utf8),
    ];
    Schema::new(
        columns
            .map(|(name, data_type)| Field::new(name, data_type, true))
            .to_vec(),
    )
    .into()
});

pub(crate) fn table_name(table: &TableName) -> memwal_storage::Result<TableName> {
    format!("{table}{SUFFIX}").parse()
}

/// The table whose dead letters `letters` holds.
pub(crate) fn owner(letters: &TableName) -> Option<TableName> {
    letters.as_str().strip_suffix(SUFFIX)?.parse().ok()
}

/// Opens the dead-letter table of `table`, and creates it if it is missing.
pub(crate) async fn open(engine: &Engine, table: &TableName) -> Result<Arc<LiveTable>> {
    let name = table_name(table)?;
    let letters = match engine.catalog().existing(&name).await? {
        Some(letters) => letters,
        None => {
            engine
                .ddl()
                .create_from_rows(
                    &name,
                    &engine.options().definition_for(&name, &COLUMNS, &[])?,
                )
                .await?
                .0
        }
    };
    check(&letters)?;
    Ok(letters)
}

/// Fails unless this has a dead-letter table's layout, since a user's table may happen to have the name.
pub(crate) fn check(letters: &LiveTable) -> Result<()> {
    let layout = letters.table().base().layout().clone();
    let has = |wanted: &Arc<Field>| {
        layout
            .columns()
            .field_with_name(wanted.name())
            .is_ok_and(|found| found.data_type() == wanted.data_type())
    };
    if layout.is_keyed() || !COLUMNS.fields().iter().all(has) {
        let wanted: Vec<_> = Definition::default()
            .with_columns(&COLUMNS)
            .columns
            .into_iter()
            .map(|column| column.name)
            .collect();
        return Err(TableError::Conflict(format!(
            "`{}` must have no key, and the columns {wanted:?}",
            letters.name()
        ))
        .into());
    }
    Ok(())
}

pub(crate) fn to_rows<'a>(
    settings: &Settings,
    letters: impl Iterator<Item = (&'a Message<'a>, &'a str)>,
) -> Result<RecordBatch> {
    let (messages, reasons): (Vec<&Message<'_>>, Vec<&str>) = letters.unzip();
    let each = || messages.iter();
    let micros = each().map(|message| message.timestamp_ms?.checked_mul(1000));
    let columns: Vec<ArrayRef> = vec![
        Arc::new(StringArray::from_iter_values(
            each().map(|message| settings.stored_name(message.topic)),
        )),
        Arc::new(Int32Array::from_iter_values(
            each().map(|message| message.partition),
        )),
        Arc::new(Int64Array::from_iter_values(
            each().map(|message| message.offset),
        )),
        Arc::new(TimestampMicrosecondArray::from_iter(micros).with_timezone("UTC")),
        Arc::new(BinaryArray::from_iter(each().map(|message| message.key))),
        Arc::new(BinaryArray::from_iter(each().map(|message| message.value))),
        Arc::new(StringArray::from(reasons)),
    ];
    Ok(RecordBatch::try_new(COLUMNS.clone(), columns)?)
}

/// The message of each row that is a dead letter from this source's cluster.
pub(crate) fn messages<'a>(
    settings: &Settings,
    rows: &'a RecordBatch,
) -> impl Iterator<Item = Option<Message<'a>>> {
    (0..rows.num_rows()).map(|row| message_at(settings, rows, row))
}

fn message_at<'a>(settings: &Settings, rows: &'a RecordBatch, row: usize) -> Option<Message<'a>> {
    let valid = |name| {
        rows.column_by_name(name)
            .filter(|column| column.is_valid(row))
    };
    let bytes = |name| Some(valid(name)?.as_binary_opt::<i32>()?.value(row));
    let timestamp =
        valid("timestamp").and_then(|column| column.as_primitive_opt::<TimestampMicrosecondType>());
    let stored_name = valid("topic")?.as_string_opt::<i32>()?.value(row);
    let reason = valid("reason").and_then(|column| Some(column.as_string_opt::<i32>()?.value(row)));
    Some(Message {
        key_change: match reason {
            Some(NO_DEPARTURE) => KeyChange::Overdue,
            _ => KeyChange::Unknown,
        },
        seen: Seen::Never,
        topic: stored_name
            .rsplit('/')
            .next()
            .filter(|topic| settings.stored_name(topic) == stored_name)?,
        partition: valid("partition")?
            .as_primitive_opt::<Int32Type>()?
            .value(row),
        offset: valid("offset")?.as_primitive_opt::<Int64Type>()?.value(row),
        timestamp_ms: timestamp.map(|micros| micros.value(row) / 1000),
        key: bytes("key"),
        value: bytes("value"),
    })
}

pub(crate) fn idempotency_keys(messages: &[Message<'_>]) -> Vec<u128> {
    messages.iter().map(idempotency_key).collect()
}

/// Hashes the contents as well as the position, because a topic that is created again reuses its offsets.
fn idempotency_key(message: &Message<'_>) -> u128 {
    let Message {
        topic,
        partition,
        offset,
        timestamp_ms,
        key,
        value,
        ..
    } = message;
    let mut hash = Xxh3::new();
    hash.update(
        format!(
            "dead letter {topic} {partition} {offset} {}",
            timestamp_ms.unwrap_or(-1)
        )
        .as_bytes(),
    );
    [key, value]
        .into_iter()
        .flatten()
        .for_each(|bytes| hash.update(bytes));
    hash.digest128()
}
