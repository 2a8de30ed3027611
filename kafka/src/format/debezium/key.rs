//! The message's key of a Debezium event, which is its source's primary key.

use std::collections::BTreeSet;

use memwal_decode::{ConnectRecord, ConnectRow, Value};

use super::event::{Event, field};
use super::mongodb;
use crate::format::message::{Fields, Message};
use crate::format::reader::Reader;

pub(super) enum SourceKey<'a> {
    None,
    Fields(ConnectRow<'a>),
    /// A transform has left only the value of the key's one field.
    Scalar(Value<'a>),
}

impl<'a> SourceKey<'a> {
    /// A key may be JSON beside a value that is Avro.
    pub(super) fn read(reader: &Reader<'a>, message: &Message<'a>) -> Result<Self, String> {
        let Some(bytes) = message.key else {
            return Ok(Self::None);
        };
        let in_key = |why| format!("the message's key: {why}");
        let record = match (reader.registered_key(message)?, struct_fields(bytes)) {
            (Some((value, schema)), _) => ConnectRecord::new(value, Some(schema)),
            (None, Some(fields)) => return Ok(Self::Fields(ConnectRow::untyped(fields))),
            (None, None) if bytes.trim_ascii_start().starts_with(b"{") => reader
                .schemas
                .in_envelopes
                .parse(bytes, &reader.limits)
                .map_err(in_key)?,
            (None, None) if bytes == b"null" => return Ok(Self::None),
            (None, None) => {
                let column = reader
                    .key
                    .first()
                    .and_then(|column| column.data_type.as_ref());
                return reader.plain_key(bytes, column).map(Self::Scalar);
            }
        };
        let key = match record.payload {
            Value::Null => Ok(Self::None),
            Value::Object(_) => record
                .into_row(&reader.decoding.unavailable_value)
                .map(Self::Fields),
            _ => record.into_value().map(Self::Scalar),
        };
        key.map_err(in_key)
    }

    /// Whether the row has a field of this key.
    pub(super) fn is_in(&self, row: &Fields<'a>) -> bool {
        match self {
            Self::None => false,
            Self::Fields(key) => {
                key.fields
                    .iter()
                    .any(|(name, _)| field(row, name).is_some())
                    || mongodb::is_key_of(&key.fields, row)
            }
            Self::Scalar(key) => row.iter().any(|(_, value)| is_same(key, value)),
        }
    }
}

/// A converter may have made text of one of them.
pub(super) fn is_same(key: &Value<'_>, value: &Value<'_>) -> bool {
    key == value || key.plain_text() == value.plain_text()
}

/// Connect's `StringConverter` writes a key as `Struct{a=1,b=x}`.
fn struct_fields(bytes: &[u8]) -> Option<Fields<'_>> {
    let inner = bytes.strip_prefix(b"Struct{")?.strip_suffix(b"}")?;
    let mut rest = std::str::from_utf8(inner).ok()?;
    let mut fields = Fields::new();
    while let Some((name, after)) = rest.split_once('=') {
        // Nothing is escaped, so a value ends at the last comma before the next `=`.
        let next_name = after
            .find('=')
            .and_then(|equals| after[..equals].rfind(','));
        let (value, next) =
            next_name.map_or((after, ""), |comma| (&after[..comma], &after[comma + 1..]));
        fields.push((name.into(), Value::Cell(value.into())));
        rest = next;
    }
    Some(fields)
}

/// The key columns for a new table: the fields of the first key that can be read. A key that is no object
/// is the one field that equals it in every row.
pub(crate) fn key_columns<'a>(
    reader: &Reader<'a>,
    messages: &[Message<'a>],
) -> Result<Vec<String>, String> {
    let mut candidates: Option<BTreeSet<String>> = None;
    for message in messages {
        let Ok(key) = SourceKey::read(reader, message) else {
            continue;
        };
        let Ok(Some(event)) = Event::read(reader, message, &key) else {
            continue;
        };
        match (key, &event.after) {
            (SourceKey::Fields(mut key), _) if candidates.is_none() => {
                mongodb::adapt_key(reader, &mut key.fields, Some(&event), message.topic)?;
                return Ok(renamed(reader, key.fields));
            }
            (SourceKey::Scalar(key), Some(row)) => {
                let equal = row.fields.iter().filter(|(_, value)| is_same(&key, value));
                let equal: BTreeSet<_> = equal.map(|(name, _)| name.to_string()).collect();
                candidates = Some(candidates.map_or(equal.clone(), |so_far| &so_far & &equal));
            }
            _ => {}
        }
    }
    let Some(mut candidates) = candidates else {
        return Ok(Vec::new());
    };
    let name = match candidates.len() {
        1 => candidates.pop_first(),
        _ => candidates.take("id"),
    };
    let name = name.ok_or("the message's key is no object, and the records do not show which field it is; give the table a `key`")?;
    Ok(renamed(reader, vec![(name.into(), Value::Null)]))
}

fn renamed<'a>(reader: &Reader<'a>, mut key: Fields<'a>) -> Vec<String> {
    if let Some(projection) = &reader.decoding.projection {
        projection.rename_key(&mut key);
    }
    key.into_iter().map(|(name, _)| name.into_owned()).collect()
}
