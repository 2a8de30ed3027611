//! MongoDB's extended JSON, in which an object such as `{"$oid": "..."}` stands for one BSON value.

use std::borrow::Cow;

use chrono::DateTime;
use uuid::Uuid;

use crate::value::scalar;
use crate::{Limits, Value, parse_json};

const UUID_SUBTYPE: &str = "04";

/// Reads the strict, relaxed and canonical dialects alike.
pub fn parse_extended_json(text: &str, limits: &Limits) -> Result<Value<'static>, String> {
    let value = parse_json(text.as_bytes(), limits).map_err(|error| error.to_string())?;
    Ok(meant(&value))
}

fn meant(value: &Value<'_>) -> Value<'static> {
    match value {
        Value::Bool(flag) => Value::Bool(*flag),
        Value::Quoted(text) => Value::Text(owned(text)),
        Value::Number(digits) => match digits.parse() {
            Ok(integer) => Value::Int(integer),
            Err(_) => digits.parse().map_or(Value::Null, Value::Float64),
        },
        Value::Float64(not_finite) => Value::Float64(*not_finite),
        Value::List(items) => Value::List(items.iter().map(meant).collect()),
        Value::Object(fields) => match fields.first() {
            Some((tag, inner)) if is_tag(tag) => {
                tagged(tag, inner, value).unwrap_or_else(|| Value::Text(value.to_string().into()))
            }
            _ => {
                let field = |(name, value): &(Cow<'_, str>, _)| (owned(name), meant(value));
                Value::Object(fields.iter().map(field).collect())
            }
        },
        _ => Value::Null,
    }
}

/// A reference to another document begins with `$ref`, but is an ordinary document.
fn is_tag(name: &str) -> bool {
    name.starts_with('$') && name != "$ref"
}

/// `None` for a type that no column has, such as a regular expression.
fn tagged(tag: &str, inner: &Value<'_>, whole: &Value<'_>) -> Option<Value<'static>> {
    Some(match tag {
        // Each decimal has its own scale, so only text holds them all.
        "$oid" | "$symbol" | "$numberDecimal" => Value::Text(owned(inner.as_text()?)),
        "$numberInt" | "$numberLong" => Value::Int(inner.as_text()?.parse().ok()?),
        "$numberDouble" => Value::Float64(inner.as_text()?.parse().ok()?),
        "$undefined" => Value::Null,
        "$date" => {
            let millis = match inner.as_text() {
                Some(text) => DateTime::parse_from_rfc3339(text).ok()?.timestamp_millis(),
                None => meant(inner).as_integer()?,
            };
            let nanos = i128::from(millis) * 1_000_000;
            Value::Timestamp { nanos }
        }
        "$binary" => {
            let (base64, subtype) = match inner {
                Value::Object(_) => (inner.member("base64"), inner.member("subType")),
                _ => (inner, whole.member("$type")),
            };
            let bytes = scalar::bytes(base64)?;
            match Uuid::from_slice(&bytes) {
                Ok(uuid) if subtype.as_text() == Some(UUID_SUBTYPE) => Value::Uuid(uuid),
                _ => Value::Bytes(bytes.into_owned().into()),
            }
        }
        _ => return None,
    })
}

fn owned(text: &str) -> Cow<'static, str> {
    text.to_owned().into()
}
