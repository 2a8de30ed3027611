//! [`Value`], which every format is read into, and the rules that turn values into Arrow columns.

pub(crate) mod cell;
pub(crate) mod column;
mod fixed;
mod members;
pub(crate) mod partial;
pub(crate) mod rows;
pub(crate) mod scalar;
pub(crate) mod temporal;
pub(crate) mod text_format;
pub(crate) mod widening;

use std::borrow::Cow;
use std::fmt::{self, Write};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use memwal_schema::shorten;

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
    Date {
        days: i64,
    },
    Time {
        nanos: i64,
    },
    Timestamp {
        nanos: i128,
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
    #[inline]
    pub(crate) fn as_text(&self) -> Option<&str> {
        match self {
            Self::Quoted(text) | Self::Text(text) | Self::Cell(text) => Some(text),
            _ => None,
        }
    }

    /// A decimal, date or time in its canonical text format, as stored in a string column.
    pub(crate) fn canonical_text(&self) -> Option<String> {
        match *self {
            Self::Decimal { unscaled, scale } => Some(decimal_text(unscaled, scale)),
            Self::Date { days } => temporal::date_text(days),
            Self::Time { nanos } => temporal::time_text(nanos),
            Self::Timestamp { nanos } => temporal::timestamp_text(nanos),
            _ => None,
        }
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
            Self::Decimal { unscaled, scale } => f.write_str(&decimal_text(*unscaled, *scale)),
            Self::Date { days: raw } | Self::Time { nanos: raw } => self.write_time(raw, f),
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

fn decimal_text(unscaled: i128, scale: i8) -> String {
    scaled_text(&unscaled.to_string(), scale.into())
}

/// The whole number `unscaled`, divided by ten to the power of `scale`.
pub(crate) fn scaled_text(unscaled: &str, scale: i16) -> String {
    let places = usize::from(scale.unsigned_abs());
    if scale <= 0 {
        let zeros = if unscaled == "0" { 0 } else { places };
        return format!("{unscaled}{}", "0".repeat(zeros));
    }
    let (sign, digits) = unscaled.split_at(usize::from(unscaled.starts_with('-')));
    let digits = format!("{digits:0>width$}", width = places + 1);
    let (whole, fraction) = digits.split_at(digits.len() - places);
    format!("{sign}{whole}.{fraction}")
}
