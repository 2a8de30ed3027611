//! [`Value`], which every format is read into, and the rules that turn values into Arrow columns.

pub(crate) mod arrow_input;
pub(crate) mod blob;
mod bytes;
pub(crate) mod cell;
pub(crate) mod column;
pub(crate) mod convert;
pub(crate) mod decimal;
pub(crate) mod duration;
mod fixed;
mod members;
pub(crate) mod partial;
pub(crate) mod rows;
pub(crate) mod rules;
pub(crate) mod scalar;
pub(crate) mod temporal;
pub(crate) mod text_format;
pub(crate) mod widening;

use std::borrow::Cow;
use std::fmt::{self, Write};

use arrow::datatypes::TimeUnit;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use memwal_schema::shorten;
use uuid::Uuid;

/// One value as its source gave it, before any conversion.
#[derive(Clone, Debug, PartialEq)]
pub enum Value<'a> {
    Null,
    Bool(bool),
    /// A JSON number, kept as written so that no digit is lost.
    Number(&'a str),
    /// A JSON string. JSON has no dates, so inference looks inside it.
    Quoted(Cow<'a, str>),
    /// Text from a format that declares it to be text.
    Text(Cow<'a, str>),
    /// A field of a CSV file: text that may stand for a value of any type.
    Cell(Cow<'a, str>),
    Bytes(Cow<'a, [u8]>),
    Int(i64),
    UInt(u64),
    Float32(f32),
    Float64(f64),
    Decimal {
        unscaled: i128,
        scale: i8,
    },
    /// A decimal that [`Self::Decimal`] cannot hold, in decimal notation.
    LongDecimal(String),
    Uuid(Uuid),
    Date {
        days: i64,
    },
    Time {
        nanos: i64,
    },
    Timestamp {
        nanos: i128,
    },
    Duration {
        count: i64,
        unit: TimeUnit,
    },
    List(Vec<Value<'a>>),
    /// Named fields, in the source's order and with its duplicates.
    Object(Vec<(Cow<'a, str>, Value<'a>)>),
    /// A column's stored value, whatever that is. Only a [partial](crate::Target::partial) row has one.
    Unchanged,
    /// Like an object, but its names are data, so inference makes no columns of them.
    Map(Vec<(Cow<'a, str>, Value<'a>)>),
}

impl Value<'_> {
    /// An object's field of this name. Null if there is none.
    pub fn member(&self, name: &str) -> &Self {
        const NULL: &Value<'static> = &Value::Null;
        let Self::Object(fields) = self else {
            return NULL;
        };
        let found = fields.iter().find(|(field, _)| field == name);
        found.map_or(NULL, |(_, value)| value)
    }

    #[inline]
    pub fn as_text(&self) -> Option<&str> {
        match self {
            Self::Quoted(text) | Self::Text(text) | Self::Cell(text) => Some(text),
            _ => None,
        }
    }

    pub fn as_integer(&self) -> Option<i64> {
        match *self {
            Self::Int(number) => Some(number),
            Self::Number(_) => scalar::exact(self, 0)?.try_into().ok(),
            _ => None,
        }
    }

    /// A decimal, UUID, date, time or duration in its canonical text format, as stored in a string column.
    pub(crate) fn canonical_text(&self) -> Option<String> {
        match *self {
            Self::Decimal { unscaled, scale } => Some(decimal::text(unscaled, scale.into())),
            Self::LongDecimal(ref text) => Some(text.clone()),
            Self::Uuid(uuid) => Some(uuid.to_string()),
            Self::Duration { count, unit } => {
                Some(duration::text(0, 0, duration::in_nanos(count, unit)))
            }
            Self::Date { days } => temporal::date_text(days),
            Self::Time { nanos } => temporal::time_text(nanos),
            Self::Timestamp { nanos } => temporal::timestamp_text(nanos),
            _ => None,
        }
    }

    /// The value as a table or CSV shows it. A null has no text.
    pub fn plain_text(&self) -> Option<String> {
        Some(match self {
            Self::Null => return None,
            Self::Text(text) | Self::Quoted(text) | Self::Cell(text) => text.to_string(),
            Self::Bytes(bytes) => BASE64_STANDARD.encode(bytes),
            Self::Float32(number) => format!("{number:?}"),
            Self::Float64(number) => format!("{number:?}"),
            other => other.canonical_text().unwrap_or_else(|| other.to_string()),
        })
    }

    /// The value as it appears in a rejection.
    pub(crate) fn shown(&self) -> String {
        shorten(&self.to_string())
    }

    /// A time beyond the calendar's range has no text format, and is written as its raw count.
    fn write_time(&self, raw: &dyn fmt::Display, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.canonical_text() {
            Some(text) => write_quoted(&text, f),
            None => raw.fmt(f),
        }
    }
}

/// Writes the value as JSON.
impl fmt::Display for Value<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Null | Self::Unchanged => f.write_str("null"),
            Self::Bool(flag) => flag.fmt(f),
            Self::Number(text) => f.write_str(text),
            Self::Quoted(text) | Self::Text(text) | Self::Cell(text) => write_quoted(text, f),
            Self::Bytes(bytes) => write_quoted(&BASE64_STANDARD.encode(bytes), f),
            Self::Int(number) => number.fmt(f),
            Self::UInt(number) => number.fmt(f),
            Self::Float32(number) if number.is_finite() => write!(f, "{number:?}"),
            Self::Float64(number) if number.is_finite() => write!(f, "{number:?}"),
            Self::Float32(number) => write!(f, "\"{number}\""),
            Self::Float64(number) => write!(f, "\"{number}\""),
            Self::Decimal { unscaled, scale } => {
                f.write_str(&decimal::text(unscaled, (*scale).into()))
            }
            Self::LongDecimal(text) => f.write_str(text),
            Self::Uuid(uuid) => write!(f, "\"{uuid}\""),
            Self::Date { days: raw }
            | Self::Time { nanos: raw }
            | Self::Duration { count: raw, .. } => self.write_time(raw, f),
            Self::Timestamp { nanos } => self.write_time(nanos, f),
            Self::List(items) => {
                f.write_char('[')?;
                for (index, item) in items.iter().enumerate() {
                    write!(f, "{}{item}", if index > 0 { "," } else { "" })?;
                }
                f.write_char(']')
            }
            Self::Object(fields) | Self::Map(fields) => {
                f.write_char('{')?;
                for (index, (name, value)) in fields.iter().enumerate() {
                    f.write_str(if index > 0 { "," } else { "" })?;
                    write_quoted(name, f)?;
                    write!(f, ":{value}")?;
                }
                f.write_char('}')
            }
        }
    }
}

fn write_quoted(text: &str, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    f.write_str(&serde_json::to_string(text).map_err(|_| fmt::Error)?)
}
