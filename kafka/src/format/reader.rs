//! Reads the change that a message asks for: a row, or the deletion of a key. There is no I/O here.

use std::borrow::Cow;

use arrow::datatypes::{DataType, Field, FieldRef, Fields as TypedFields, Schema, TimeUnit};
use memwal_decode::{Limits, Payload, Value, WriterSchema, parse_json};

use super::debezium::lineage::Lineage;
use super::debezium::position::SourcePosition;
use super::debezium::{DELETED, DebeziumReader};
use super::decoding::{Decoding, Format, KeyFormat, Metadata};
use super::headers;
use super::message::{Change, Fields, Message, Part, Seen};
use crate::config::Settings;
use crate::registry::Schemas;

const HEADERS_COLUMN: &str = "kafka_headers";
/// The one field of a record in the `text` format.
const TEXT_FIELD: &str = "value";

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
    /// If set, an event whose origin is not in the lineage interrupts the conversion.
    pub(crate) lineage: Option<&'a Lineage>,
    /// The events that precede this truncate are dropped.
    pub(crate) truncated_at: Option<SourcePosition>,
    pub(crate) limits: Limits,
}

impl KeyColumn {
    pub(crate) fn untyped(name: String) -> Self {
        Self {
            name,
            data_type: None,
        }
    }
}

impl<'a> Reader<'a> {
    /// The error is the reason for a dead letter.
    pub(crate) fn read(&self, message: &Message<'a>) -> Result<Change<'a>, String> {
        let mut change = Change::default();
        if matches!(message.seen, Seen::Settled | Seen::Truncated) {
            return Ok(change);
        }
        if self.decoding.format.is_debezium() {
            return DebeziumReader(self).read(message);
        }
        let mut fields = match message
            .value
            .map(|bytes| self.value(message, bytes))
            .transpose()?
        {
            Some(Value::Object(fields)) => fields,
            Some(_) => return Err("the value is not an object".into()),
            None if self.key.is_empty() => {
                return Err("a null value deletes a key, but the table has none".into());
            }
            None => Fields::new(),
        };
        if message.value.is_some() && !self.passes(&mut fields, message)? {
            return Ok(change);
        }
        self.project(&mut fields);
        self.add_metadata(&mut fields, message);
        self.complete_key(&mut fields, message)?;
        match message.value {
            Some(_) => change.upsert = Some(Value::Object(fields)),
            None => change.delete = Some(Value::Object(fields)),
        }
        Ok(change)
    }

    pub(super) fn add_metadata(&self, fields: &mut Fields<'a>, message: &Message<'a>) {
        for wanted in &self.decoding.metadata {
            fields.push(metadata_field(*wanted, message));
        }
    }

    /// Evaluates `where`, which also sees the metadata. `fields` are left as they were.
    pub(super) fn passes(
        &self,
        fields: &mut Fields<'a>,
        message: &Message<'a>,
    ) -> Result<bool, String> {
        let Some(filter) = &self.decoding.filter else {
            return Ok(true);
        };
        let own = fields.len();
        self.add_metadata(fields, message);
        let passes = filter.passes(fields);
        fields.truncate(own);
        passes
    }

    /// Applies `select`.
    pub(super) fn project(&self, fields: &mut Fields<'a>) {
        if let Some(projection) = &self.decoding.projection {
            *fields = projection.apply(fields);
        }
    }

    /// The types that schemas give to the fields of `change`, which was read from `message`.
    pub(crate) fn typed_fields(&self, message: &Message<'a>, change: &Change<'a>) -> TypedFields {
        let of_schema = match (&change.typed, self.registered(message, Part::Value)) {
            (Some(typed), _) => typed.typed_fields(),
            (None, Some((schema, payload))) => schema.fields(payload),
            (None, None) => TypedFields::empty(),
        };
        let retyped = |field: &FieldRef| match field.data_type() {
            DataType::Time32(_) | DataType::Time64(_) if change.has_long_times => Field::new(
                field.name(),
                DataType::Duration(TimeUnit::Microsecond),
                true,
            )
            .into(),
            _ => field.clone(),
        };
        let projection = self.decoding.projection.as_ref();
        let selected = projection.map_or(of_schema.clone(), |projection| {
            projection.apply_to_types(&of_schema)
        });
        // A flattened row's mark of deletion is no column.
        let columns = selected
            .iter()
            .filter(|field| change.typed.is_none() || field.name() != DELETED);
        let mut fields: Vec<_> = columns.map(retyped).collect();
        if self.decoding.metadata.contains(&Metadata::Headers) {
            fields.push(Field::new(HEADERS_COLUMN, headers::column_type(), true).into());
        }
        fields.into()
    }

    /// A row with a nested key is bad in any table, so inference must not take the key's type from it.
    pub(crate) fn has_nested_key(&self, row: &Value<'_>) -> bool {
        let Value::Object(fields) = row else {
            return false;
        };
        let mut nested = fields.iter().filter(|(_, value)| {
            matches!(value, Value::List(_) | Value::Object(_) | Value::Map(_))
        });
        nested.any(|(name, _)| self.is_key(name))
    }

    pub(super) fn is_key(&self, name: &str) -> bool {
        self.key.iter().any(|column| column.name == name)
    }

    /// The registered schema and the payload of a part that is in the wire format.
    pub(super) fn registered(
        &self,
        message: &Message<'a>,
        part: Part,
    ) -> Option<(&'a WriterSchema, Payload<'a>)> {
        let (id, payload) = message.framed(part)?;
        Some((self.schemas.get(message.topic, part, id)?, payload))
    }

    /// The value that a registered schema gives the message. `None` if it is plain JSON.
    pub(super) fn registered_value(
        &self,
        message: &Message<'a>,
    ) -> Result<Option<(Value<'a>, &'a WriterSchema)>, String> {
        match message
            .framed(Part::Value)
            .filter(|_| self.decoding.has_registry)
        {
            Some((id, payload)) => {
                let schema = self.schemas.get(message.topic, Part::Value, id);
                let schema = schema.ok_or_else(|| format!("the registry has no schema {id}"))?;
                Ok(Some((schema.decode(payload, &self.limits)?, schema)))
            }
            None if !self.decoding.format.needs_registry() => Ok(None),
            None => Err("the value does not start with a zero byte and a schema id".into()),
        }
    }

    fn value(&self, message: &Message<'a>, bytes: &'a [u8]) -> Result<Value<'a>, String> {
        if self.decoding.format == Format::Text {
            let text = std::str::from_utf8(bytes)
                .map_err(|error| format!("the value is not UTF-8: {error}"))?;
            let field = (TEXT_FIELD.into(), Value::Text(text.into()));
            return Ok(Value::Object(vec![field]));
        }
        match self.registered_value(message)? {
            Some((value, _)) => Ok(value),
            None => parse_json(bytes, &self.limits).map_err(|error| error.to_string()),
        }
    }

    /// The value that a registered schema gives the message's key. `None` if it is not in the wire format.
    pub(super) fn registered_key(
        &self,
        message: &Message<'a>,
    ) -> Result<Option<(Value<'a>, &'a WriterSchema)>, String> {
        let Some((schema, payload)) = self.registered(message, Part::Key) else {
            return self.check_not_framed(message).map(|()| None);
        };
        let decoded = schema.decode(payload, &self.limits);
        if message.key_may_be_long() && !self.schemas.has_key_subject(message.topic) {
            let has_key = |key: &Value<'_>| match key {
                Value::Object(parts) => {
                    self.key.is_empty() || parts.iter().any(|(name, _)| self.is_key(name))
                }
                _ => false,
            };
            return Ok(decoded.ok().filter(has_key).map(|key| (key, schema)));
        }
        let key = decoded.map_err(|why| format!("the message's key: {why}"))?;
        Ok(Some((key, schema)))
    }

    /// Fails if the key is in the wire format. Its bytes could otherwise pass for a text.
    fn check_not_framed(&self, message: &Message<'a>) -> Result<(), String> {
        let takes_bytes = |column: &KeyColumn| {
            matches!(
                column.data_type,
                Some(DataType::Binary | DataType::LargeBinary)
            )
        };
        let may_be_plain = !self.decoding.has_registry
            || self.decoding.key_format != KeyFormat::Auto
            || message.key_may_be_long()
            || self.key.iter().any(takes_bytes);
        match message.framed(Part::Key) {
            Some((id, _)) if !may_be_plain => Err(format!(
                "the message's key: the registry has no schema {id}"
            )),
            _ => Ok(()),
        }
    }

    /// Takes the key columns that the value lacks from the message's key.
    fn complete_key(&self, fields: &mut Fields<'a>, message: &Message<'a>) -> Result<(), String> {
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
        let mut key = match self.registered_key(message)? {
            Some((key, _)) => key,
            None => self.plain_key(
                message.key.ok_or_else(|| absent(first))?,
                first.data_type.as_ref(),
            )?,
        };
        if let (Value::Object(parts), Some(projection)) = (&mut key, &self.decoding.projection) {
            projection.rename_key(parts);
        }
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

    /// Reads a key that has no registered schema, for a column of this type.
    pub(super) fn plain_key(
        &self,
        bytes: &'a [u8],
        column: Option<&DataType>,
    ) -> Result<Value<'a>, String> {
        use DataType::*;
        let is_binary = matches!(column, Some(Binary | LargeBinary));
        let is_text = is_binary || matches!(column, None | Some(Utf8 | LargeUtf8));
        // A message's key is text whatever its type. It is a number or a bool only if it parses as one in JSON.
        let typed = |text: &'a str| match parse_json(text.as_bytes(), &self.limits) {
            _ if is_text => Value::Text(text.into()),
            Ok(scalar @ (Value::Number(_) | Value::Bool(_))) => scalar,
            _ => Value::Quoted(text.into()),
        };
        let text = std::str::from_utf8(bytes);
        let as_text = || {
            text.map(typed)
                .map_err(|_| "the message's key is not UTF-8; set `key_format`".to_owned())
        };
        let is_printable =
            |text: &str| !text.contains(|next: char| next.is_control() && !next.is_whitespace());
        match (self.decoding.key_format, big_endian(bytes)) {
            (KeyFormat::Bytes, _) => Ok(Value::Bytes(bytes.into())),
            (KeyFormat::String, _) => as_text(),
            (KeyFormat::Int, number) => {
                number.ok_or_else(|| "the message's key is not an integer of 4 or 8 bytes".into())
            }
            (KeyFormat::Auto, _) if is_binary => Ok(Value::Bytes(bytes.into())),
            (KeyFormat::Auto, Some(number))
                if column.is_none_or(DataType::is_integer) && !text.is_ok_and(is_printable) =>
            {
                Ok(number)
            }
            (KeyFormat::Auto, _) => match parse_json(bytes, &self.limits) {
                Ok(Value::Quoted(Cow::Borrowed(text))) if !is_text => Ok(typed(text)),
                Ok(json @ (Value::Object(_) | Value::Quoted(_))) => Ok(json),
                _ => as_text(),
            },
        }
    }
}

/// What Kafka's `IntegerSerializer` and `LongSerializer` write.
fn big_endian(bytes: &[u8]) -> Option<Value<'static>> {
    let long = bytes.try_into().map(i64::from_be_bytes);
    let number = long.or_else(|_| bytes.try_into().map(|four| i32::from_be_bytes(four).into()));
    number.ok().map(Value::Int)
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
        Metadata::Headers => (HEADERS_COLUMN, message.headers.to_value()),
    };
    (name.into(), value)
}
