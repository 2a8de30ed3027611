//! What one Kafka message asks for: a row, or the deletion of a key. There is no I/O here.

use std::borrow::Cow;

use arrow::datatypes::{DataType, Schema};
use memwal_decode::{ConnectRow, Limits, Value, WriterSchema, parse_json, split_wire_header};
use memwal_ingest::offsets::Witness;
use rdkafka::message::BorrowedMessage;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::decoding::{Decoding, KeyFormat, Metadata};
use super::doubts::Doubt;
use crate::registry::Schemas;
use crate::source::config::Settings;
use crate::source::native::leader_epoch;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Message<'a> {
    pub(crate) topic: &'a str,
    pub(crate) partition: i32,
    pub(crate) offset: i64,
    pub(crate) leader_epoch: Option<i32>,
    pub(crate) timestamp_ms: Option<i64>,
    pub(crate) key: Option<&'a [u8]>,
    pub(crate) value: Option<&'a [u8]>,
    pub(crate) key_change: KeyChange,
    pub(crate) seen: Seen,
}

/// A message's part in a change of key, which Debezium splits into a delete and a create.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum KeyChange {
    None,
    Delete,
    Create,
    /// A create whose delete has not come, and is no longer expected.
    Overdue,
    /// Not known, because a dead letter does not keep its headers.
    Unknown,
}

/// What happened to a redelivered message the first time.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Seen {
    Never,
    /// The applied offset of some shard, of the table or of its dead letters, is past it.
    Passed,
    /// It is a dead letter already, and must not become a row too.
    Lettered,
}

/// A delete, then an upsert. Either may be missing.
#[derive(Default)]
pub(crate) struct Change<'a> {
    pub(crate) delete: Option<Value<'a>>,
    pub(crate) upsert: Option<Value<'a>>,
    /// The source's table was emptied.
    pub(crate) is_truncate: bool,
    /// Shared by the delete and the create into which Debezium splits a change of key.
    pub(crate) position: Option<String>,
    /// Ambiguities to check against the row's previous state.
    pub(crate) doubts: Vec<Doubt<'a>>,
    /// The Connect types of `upsert`. Its fields have been moved into `upsert`.
    pub(crate) typed: Option<ConnectRow<'a>>,
}

pub(crate) struct KeyColumn {
    pub(crate) name: String,
    /// `None` until there is a table.
    pub(crate) data_type: Option<DataType>,
}

#[derive(Clone, Copy)]
pub(crate) struct Reader<'a> {
    pub(crate) settings: &'a Settings,
    pub(crate) decoding: &'a Decoding,
    pub(crate) schemas: &'a Schemas,
    pub(crate) key: &'a [KeyColumn],
    /// `None` until there is a table.
    pub(crate) columns: Option<&'a Schema>,
    pub(crate) sequence: Option<&'a str>,
    pub(crate) limits: Limits,
}

pub(crate) type Fields<'a> = Vec<(Cow<'a, str>, Value<'a>)>;

impl KeyColumn {
    pub(crate) fn untyped(name: String) -> Self {
        Self {
            name,
            data_type: None,
        }
    }
}

impl<'a> Message<'a> {
    pub(crate) fn polled(record: &'a BorrowedMessage<'_>) -> Self {
        Self {
            leader_epoch: leader_epoch(record),
            ..Self::of(record)
        }
    }

    /// Does not read the headers, so `key_change` is `None`.
    pub(crate) fn of(record: &'a impl rdkafka::Message) -> Self {
        Self {
            topic: record.topic(),
            partition: record.partition(),
            offset: record.offset(),
            leader_epoch: None,
            timestamp_ms: record.timestamp().to_millis(),
            key: record.key(),
            value: record.payload(),
            key_change: KeyChange::None,
            seen: Seen::Never,
        }
    }

    /// Names the record in an error.
    pub(crate) fn location(&self) -> String {
        let (topic, partition, offset) = (self.topic, self.partition, self.offset);
        format!("topic `{topic}`, partition {partition}, offset {offset}")
    }

    /// The record's offset and digest. Stored applied offsets hold the digest, so it must never change.
    pub(crate) fn witness(&self) -> Witness {
        let seed = self.timestamp_ms.unwrap_or(-1) as u64;
        let key_digest = xxh3_64_with_seed(self.key.unwrap_or_default(), seed);
        Witness {
            offset: self.offset,
            digest: xxh3_64_with_seed(self.value.unwrap_or_default(), key_digest),
            leader_epoch: self.leader_epoch,
            decoding: None,
        }
    }

    /// The registered schemas that reading this message may need.
    pub(crate) fn schema_ids(&self, with_key: bool) -> impl Iterator<Item = u32> {
        let parts = [self.value, self.key.filter(|_| with_key)];
        parts
            .map(|part| Some(split_wire_header(part?)?.0))
            .into_iter()
            .flatten()
    }
}

impl<'a> Reader<'a> {
    /// The error is the reason for a dead letter.
    pub(crate) fn read(&self, message: &Message<'a>) -> Result<Change<'a>, String> {
        if message.seen == Seen::Lettered {
            return Ok(Change::default());
        }
        if self.decoding.format.is_debezium() {
            return self.read_debezium(message);
        }
        let mut fields = match message.value.map(|bytes| self.value(bytes)).transpose()? {
            Some(Value::Object(fields)) => fields,
            Some(_) => return Err("the value is not an object".into()),
            None if self.key.is_empty() => {
                return Err("a null value deletes a key, but the table has none".into());
            }
            None => Fields::new(),
        };
        self.add_metadata(&mut fields, message);
        self.complete_key(&mut fields, message.key)?;
        let mut change = Change::default();
        match message.value {
            Some(_) => change.upsert = Some(Value::Object(fields)),
            None => change.delete = Some(Value::Object(fields)),
        }
        Ok(change)
    }

    pub(crate) fn add_metadata(&self, fields: &mut Fields<'a>, message: &Message<'a>) {
        for wanted in &self.decoding.metadata {
            fields.push(metadata_field(*wanted, message));
        }
    }

    /// A row with a nested key is bad in any table, so inference must not take the key's type from it.
    pub(crate) fn has_nested_key(&self, row: &Value<'_>) -> bool {
        let Value::Object(fields) = row else {
            return false;
        };
        let mut nested = fields.iter().filter(|(_, value)| {
            matches!(value, Value::List(_) | Value::Object(_) | Value::Map(_))
        });
        nested.any(|(name, _)| self.key.iter().any(|column| column.name == *name))
    }

    /// The registered schema of bytes in the wire format, with its id and the payload.
    pub(crate) fn registered(&self, bytes: &'a [u8]) -> Option<(u32, &'a WriterSchema, &'a [u8])> {
        let (id, payload) = split_wire_header(bytes)?;
        Some((id, self.schemas.get(&id)?, payload))
    }

    pub(crate) fn value(&self, bytes: &'a [u8]) -> Result<Value<'a>, String> {
        match (self.registered(bytes), split_wire_header(bytes)) {
            (Some((_, schema, payload)), _) => schema.decode(payload, &self.limits),
            (None, Some((id, _))) if self.decoding.has_registry => {
                Err(format!("the registry has no schema {id}"))
            }
            _ if self.decoding.format.is_json() => {
                parse_json(bytes, &self.limits).map_err(|error| error.to_string())
            }
            _ => Err("the value does not start with a zero byte and a schema id".into()),
        }
    }

    /// Takes the key columns that the value lacks from the message's key.
    fn complete_key(&self, fields: &mut Fields<'a>, key: Option<&'a [u8]>) -> Result<(), String> {
        let is_missing = |column: &&KeyColumn| {
            !fields
                .iter()
                .any(|(name, value)| *name == column.name && *value != Value::Null)
        };
        let missing: Vec<_> = self.key.iter().filter(is_missing).collect();
        let Some(first) = missing.first() else {
            return Ok(());
        };
        let absent = |column: &KeyColumn| {
            let name = &column.name;
            format!("neither the value nor the message's key has the key column `{name}`")
        };
        let key = self.key_value(key.ok_or_else(|| absent(first))?, first)?;
        for column in &missing {
            let value = match &key {
                Value::Object(parts) => parts
                    .iter()
                    .find(|(name, _)| *name == column.name)
                    .map(|(_, value)| value),
                scalar => Some(scalar).filter(|_| missing.len() == 1),
            };
            let value = value.ok_or_else(|| absent(column))?.clone();
            fields.retain(|(name, _)| *name != column.name);
            fields.push((column.name.as_str().into(), value));
        }
        Ok(())
    }

    fn key_value(&self, bytes: &'a [u8], column: &KeyColumn) -> Result<Value<'a>, String> {
        use DataType::*;
        let is_binary = matches!(column.data_type, Some(Binary | LargeBinary));
        let is_text = is_binary || matches!(column.data_type, None | Some(Utf8 | LargeUtf8));
        // A message's key is text whatever its type. It is a number or a bool only if it parses as one in JSON.
        let typed = |text: &'a str| match parse_json(text.as_bytes(), &self.limits) {
            _ if is_text => Value::Text(text.into()),
            Ok(scalar @ (Value::Number(_) | Value::Bool(_))) => scalar,
            _ => Value::Quoted(text.into()),
        };
        let text = || {
            std::str::from_utf8(bytes)
                .map(typed)
                .map_err(|_| "the message's key is not UTF-8; set `key_format`".to_owned())
        };
        match (self.decoding.key_format, self.registered(bytes)) {
            (KeyFormat::Auto, Some((_, schema, payload))) => schema
                .decode(payload, &self.limits)
                .map_err(|why| format!("the message's key: {why}")),
            (KeyFormat::Auto, None) if is_binary => Ok(Value::Bytes(bytes.into())),
            (KeyFormat::Auto, None) => match parse_json(bytes, &self.limits) {
                Ok(Value::Quoted(Cow::Borrowed(text))) if !is_text => Ok(typed(text)),
                Ok(json @ (Value::Object(_) | Value::Quoted(_))) => Ok(json),
                _ => text(),
            },
            (KeyFormat::String, _) => text(),
            (KeyFormat::Bytes, _) => Ok(Value::Bytes(bytes.into())),
            (KeyFormat::Int, _) => {
                let number = bytes
                    .try_into()
                    .map(i64::from_be_bytes)
                    .or_else(|_| bytes.try_into().map(|four| i32::from_be_bytes(four).into()));
                number
                    .map(Value::Int)
                    .map_err(|_| "the message's key is not an integer of 4 or 8 bytes".into())
            }
        }
    }
}

fn metadata_field<'a>(wanted: Metadata, message: &Message<'a>) -> (Cow<'a, str>, Value<'a>) {
    let timestamp = |millis| Value::Timestamp {
        nanos: i128::from(millis) * 1_000_000,
    };
    let (name, value) = match wanted {
        Metadata::Topic => ("kafka_topic", Value::Text(message.topic.into())),
        Metadata::Partition => ("kafka_partition", Value::Int(message.partition.into())),
        Metadata::Offset => ("kafka_offset", Value::Int(message.offset)),
        Metadata::Timestamp => (
            "kafka_timestamp",
            message.timestamp_ms.map_or(Value::Null, timestamp),
        ),
    };
    (name.into(), value)
}
