//! Parses a Debezium change event into a delete, an upsert or both. There is no I/O here.

use std::borrow::Cow;

use arrow::datatypes::DataType;
use memwal_decode::{ConnectRecord, ConnectRow, Value, parse_json};
use memwal_schema::canonical_type;
use rdkafka::message::Headers;

use super::doubts::Doubt;
use super::message::{Change, Fields, KeyChange, Message, Reader};
use crate::source::config::OnTruncate;

const NO_KEY: &str = "neither the message's key nor `before` has the table's key; the source's table needs `REPLICA IDENTITY FULL`";

/// The record's part in a change of key, from its headers. A tombstone repeats the header of its delete,
/// and is ignored because that delete has done the work.
pub(crate) fn key_change(record: &impl rdkafka::Message) -> KeyChange {
    let headers = record.headers().filter(|_| record.payload().is_some());
    for header in headers.iter().flat_map(|headers| headers.iter()) {
        match header.key {
            "__debezium.newkey" => return KeyChange::Delete,
            "__debezium.oldkey" => return KeyChange::Create,
            _ => {}
        }
    }
    KeyChange::None
}

impl<'a> Reader<'a> {
    pub(crate) fn read_debezium(&self, message: &Message<'a>) -> Result<Change<'a>, String> {
        let mut change = Change::default();
        let event = message.value.map(|bytes| self.record(bytes)).transpose()?;
        let Some(mut event) = event.flatten() else {
            // A tombstone follows its delete event, so one that lacks the table's key can be skipped.
            let key = fields_of(self.key_row(message)?);
            change.delete = self.only_key(&key).map(Value::Object);
            return Ok(change);
        };
        let op = match event.get("op") {
            Some(Value::Quoted(op) | Value::Text(op)) => op.to_string(),
            _ => return Err("the value is not a Debezium change event: it has no `op`".into()),
        };
        let source = event.get("source").cloned();
        let is_postgres = source.as_ref().is_some_and(names_postgres);
        match op.as_str() {
            "t" => change.is_truncate = self.settings.on_truncate == OnTruncate::Stop,
            // A logical decoding message changes no row.
            "m" => {}
            "u" | "d" if self.key.is_empty() && self.columns.is_some() => {
                return Err("it updates or deletes a row, but the table has no key".into());
            }
            "d" => change = self.read_delete(message, &mut event, is_postgres)?,
            "r" | "c" | "u" => {
                let had_row = op == "u" || (op == "c" && message.key_change != KeyChange::None);
                change = self.read_upsert(message, &mut event, is_postgres && had_row)?;
            }
            _ => return Err("the event's `op` is not one that Debezium sends".into()),
        }
        let is_half = !matches!(message.key_change, KeyChange::None | KeyChange::Unknown);
        if is_half || (op == "c" && change.kept_cells().next().is_some()) {
            change.position = source.map(|source| format!("{} {source}", message.topic));
        }
        Ok(change)
    }

    fn read_delete(
        &self,
        message: &Message<'a>,
        event: &mut ConnectRecord<'a>,
        is_postgres: bool,
    ) -> Result<Change<'a>, String> {
        let mut change = Change::default();
        let before = fields_of(self.row(event, "before")?);
        let source_key = fields_of(self.key_row(message)?);
        let mut fields = match self.only_key(&source_key) {
            Some(key) => key,
            None => {
                change.doubts = source_key.into_iter().map(Doubt::SourceKey).collect();
                self.only_key(&before).ok_or(NO_KEY)?
            }
        };
        let sequence = before
            .into_iter()
            .find(|(name, value)| self.sequence == Some(name) && !is_zero(value));
        if is_postgres {
            change.doubts.extend(sequence.clone().map(Doubt::Sequence));
        }
        fields.extend(sequence);
        self.add_metadata(&mut fields, message);
        change.delete = Some(Value::Object(fields));
        Ok(change)
    }

    /// With `may_omit`, PostgreSQL may have left out the large values that did not change.
    fn read_upsert(
        &self,
        message: &Message<'a>,
        event: &mut ConnectRecord<'a>,
        may_omit: bool,
    ) -> Result<Change<'a>, String> {
        let mut change = Change::default();
        let after = self.row(event, "after")?;
        let mut after = after.ok_or("the event has no `after`")?;
        let mut fields = std::mem::take(&mut after.fields);
        let before = fields_of(self.row(event, "before")?);
        let had_value = |name: &str| {
            before
                .iter()
                .any(|(field, value)| field == name && *value != Value::Null)
        };
        if may_omit && !self.is_whole(&before, &fields) {
            let nulls = self.ambiguous_nulls(&fields, &after);
            let doubtful = nulls.filter(|name| !had_value(name));
            change.doubts.extend(doubtful.map(Doubt::Null));
        }
        // If the table's key differs from the source's, a plain update can change it.
        change.delete = self
            .only_key(&before)
            .filter(|old| self.only_key(&fields).as_ref() != Some(old))
            .map(Value::Object);
        self.add_metadata(&mut fields, message);
        (change.upsert, change.typed) = (Some(Value::Object(fields)), Some(after));
        let kept = change.kept_cells().next().map(String::from);
        change.doubts.extend(kept.map(Doubt::Kept));
        Ok(change)
    }

    /// Whether `before` is the complete old row: it shares a non-zero value outside the key with `after`.
    /// An update that changes the replica identity has a `before` too, but with fillers outside the key.
    fn is_whole(&self, before: &Fields<'a>, after: &Fields<'a>) -> bool {
        let is_key = |name: &str| self.key.iter().any(|column| column.name == name);
        before
            .iter()
            .zip(after)
            .any(|(old, new)| old == new && !is_zero(&old.1) && !is_key(&old.0))
    }

    /// The null fields of those types that Debezium may have no placeholder for.
    fn ambiguous_nulls(
        &self,
        fields: &Fields<'a>,
        typed: &ConnectRow<'a>,
    ) -> impl Iterator<Item = Cow<'a, str>> {
        let may_lack_placeholder = move |name: &str| {
            let column = self.columns.and_then(|columns| columns.fields().find(name));
            column.is_some_and(|(_, column)| match column.data_type() {
                DataType::Binary | DataType::LargeBinary | DataType::Utf8 | DataType::LargeUtf8 => {
                    typed.may_be_bits(name)
                }
                other => other.is_nested(),
            })
        };
        let nulls = fields
            .iter()
            .filter(move |(name, value)| *value == Value::Null && may_lack_placeholder(name));
        nulls.map(|(name, _)| name.clone())
    }

    /// The names of the fields of the first key that can be read.
    pub(crate) fn debezium_key(&self, messages: &[Message<'a>]) -> Vec<String> {
        let read = |message: &Message<'a>| self.key_row(message).ok().flatten();
        let key = fields_of(messages.iter().find_map(read));
        key.iter().map(|(name, _)| name.to_string()).collect()
    }

    fn record(&self, bytes: &'a [u8]) -> Result<Option<ConnectRecord<'a>>, String> {
        let schema = self.registered(bytes).map(|(_, schema, _)| schema);
        ConnectRecord::new(self.value(bytes)?, schema)
    }

    /// A key may be JSON beside a value that is Avro.
    fn key_row(&self, message: &Message<'a>) -> Result<Option<ConnectRow<'a>>, String> {
        let read = |bytes| {
            let record = match self.registered(bytes) {
                Some(_) => self.record(bytes)?,
                None => ConnectRecord::new(
                    parse_json(bytes, &self.limits).map_err(|error| error.to_string())?,
                    None,
                )?,
            };
            record
                .map(|record| self.with_table_types(record.into_row()?))
                .transpose()
        };
        message
            .key
            .map_or(Ok(None), read)
            .map_err(|why: String| format!("the message's key: {why}"))
    }

    fn row(
        &self,
        event: &mut ConnectRecord<'a>,
        name: &str,
    ) -> Result<Option<ConnectRow<'a>>, String> {
        let row = event.take_row(name, &self.decoding.unavailable_value)?;
        row.map(|row| self.with_table_types(row)).transpose()
    }

    /// Without a schema, only the table can say what a value is. A date is always in days, but a time
    /// has one of three units, and a decimal's bytes mean nothing without their scale.
    fn with_table_types(&self, mut row: ConnectRow<'a>) -> Result<ConnectRow<'a>, String> {
        let Some(columns) = self.columns.filter(|_| !row.is_typed()) else {
            return Ok(row);
        };
        for (name, value) in &mut row.fields {
            let Some((_, column)) = columns.fields().find(name) else {
                continue;
            };
            let canonical = canonical_type(column);
            match (canonical.as_ref().unwrap_or(column).data_type(), &*value) {
                (DataType::Date32, Value::Number(days)) => {
                    *value = days
                        .parse()
                        .map_or(value.clone(), |days| Value::Date { days })
                }
                (DataType::Decimal128(_, scale), Value::Quoted(text))
                    if text.ends_with('=')
                        || (*scale > 0 && text.len() % 4 == 0 && !text.contains('.')) =>
                {
                    return Err(format!(
                        "column `{name}`: the decimal {value} has no scale; have the connector send schemas, or set its `decimal.handling.mode` to string"
                    ));
                }
                _ => {}
            }
        }
        Ok(row)
    }

    /// `None` unless the fields have a value for every key column.
    fn only_key(&self, fields: &Fields<'a>) -> Option<Fields<'a>> {
        let mut key = Fields::new();
        for column in self.key {
            let field = fields.iter().find(|(name, value)| {
                *name == column.name && !matches!(value, Value::Null | Value::Unchanged)
            });
            key.push(field?.clone());
        }
        (!key.is_empty()).then_some(key)
    }
}

impl Change<'_> {
    /// The columns whose stored values the upsert leaves as they are.
    pub(crate) fn kept_cells(&self) -> impl Iterator<Item = &str> {
        self.cells_with(Value::Unchanged)
    }

    pub(crate) fn cells_with(&self, wanted: Value<'static>) -> impl Iterator<Item = &str> {
        let fields = match &self.upsert {
            Some(Value::Object(fields)) => &fields[..],
            _ => &[],
        };
        let found = fields.iter().filter(move |(_, value)| *value == wanted);
        found.map(|(name, _)| name.as_ref())
    }
}

fn fields_of(row: Option<ConnectRow<'_>>) -> Fields<'_> {
    row.map(|row| row.fields).unwrap_or_default()
}

/// Whether an event's `source` names the PostgreSQL connector.
fn names_postgres(source: &Value<'_>) -> bool {
    let Value::Object(fields) = source else {
        return false;
    };
    fields.iter().any(|(name, value)| {
        name == "connector"
            && matches!(value, Value::Quoted(text) | Value::Text(text) if text == "postgresql")
    })
}

/// Whether this may be a filler, which `before` has outside the primary key unless the source logs whole
/// old rows.
fn is_zero(value: &Value<'_>) -> bool {
    match value {
        Value::Quoted(text) | Value::Text(text) => {
            let rest = text.strip_prefix("1970-01-01");
            text.is_empty()
                || rest.is_some_and(|rest| rest.chars().all(|next| "T0:.Z".contains(next)))
        }
        other => matches!(
            other,
            Value::Null
                | Value::Bool(false)
                | Value::Number("0" | "0.0")
                | Value::Int(0)
                | Value::Date { days: 0 }
                | Value::Timestamp { nanos: 0 }
                | Value::Decimal { unscaled: 0, .. }
                | Value::Duration { count: 0, .. }
                | Value::Unchanged
        ),
    }
}
