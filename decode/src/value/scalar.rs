//! The rules for numbers, booleans, text and bytes.
//!
//! Each function returns `None` for a value that the column cannot hold as meant.

use std::borrow::Cow;
use std::collections::HashSet;

use arrow::datatypes::{ArrowPrimitiveType, Float16Type};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use uuid::Uuid;

use super::decimal;
use crate::format::json::is_document;
use crate::{Limits, Value, parse_json};

pub(crate) fn boolean(value: &Value<'_>) -> Option<bool> {
    match value {
        Value::Bool(flag) => Some(*flag),
        other => other.as_text()?.parse().ok(),
    }
}

/// The number times ten to the power of `scale`, if that is a whole number.
#[inline(always)]
pub(crate) fn exact(value: &Value<'_>, scale: i8) -> Option<i128> {
    let text = match value {
        Value::Number(text) => Some(*text),
        other => other.as_text(),
    };
    match text.map(str::parse::<i64>) {
        Some(Ok(whole)) if scale == 0 => Some(whole.into()),
        _ => decimal::scaled(value, scale),
    }
}

/// A fraction becomes the nearest float. A whole number must be exact, and nothing may overflow.
macro_rules! float_rule {
    ($name:ident, $float:ty) => {
        #[inline]
        pub(crate) fn $name(value: &Value<'_>) -> Option<$float> {
            let whole = |number: i128| {
                let float = number as $float;
                (float as i128 == number).then_some(float)
            };
            let narrowed = |number: f64| {
                let float = number as $float;
                (float.is_finite() || !number.is_finite()).then_some(float)
            };
            let parsed = |text: &str| {
                let float: $float = text.parse().ok()?;
                if float.abs() < (1_u64 << <$float>::MANTISSA_DIGITS) as $float {
                    return Some(float);
                }
                if text.contains(['.', 'e', 'E']) {
                    return float.is_finite().then_some(float);
                }
                let spelled_out = !text.ends_with(|last: char| last.is_ascii_digit());
                let is_exact = || format!("{float:.0}") == text.trim_start_matches(['+', '0']);
                (spelled_out || is_exact()).then_some(float)
            };
            match value {
                Value::Number(text) => parsed(text),
                Value::Int(number) => whole((*number).into()),
                Value::UInt(number) => whole((*number).into()),
                Value::Float32(number) => narrowed((*number).into()),
                Value::Float64(number) => narrowed(*number),
                Value::Decimal { .. } | Value::LongDecimal(_) => parsed(&value.canonical_text()?),
                other => parsed(other.as_text()?),
            }
        }
    };
}
float_rule!(float32, f32);
float_rule!(float64, f64);

pub(crate) type Float16 = <Float16Type as ArrowPrimitiveType>::Native;

/// Like [`float32`]. Whole numbers are rounded too, since a float16 holds so few of them.
pub(crate) fn float16(value: &Value<'_>) -> Option<Float16> {
    let number = float64(value)?;
    Some(Float16::from_f64(number)).filter(|float| float.is_finite() || !number.is_finite())
}

/// Whether `float`, the float32 nearest to the number, still is that number: exactly, or for a number that
/// came as text, in its shortest decimal form.
pub(crate) fn reads_back(value: &Value<'_>, float: f32) -> bool {
    let Some(double) = float64(value) else {
        return false;
    };
    let is_spelled_alike = || float.to_string().parse() == Ok(double);
    f64::from(float) == double
        || float.is_nan()
        || (!matches!(value, Value::Float64(_)) && is_spelled_alike())
}

#[inline]
pub(crate) fn text<'a>(value: &'a Value<'_>) -> Option<Cow<'a, str>> {
    match value.as_text() {
        Some(text) => Some(text.into()),
        None => value.canonical_text().map(Cow::Owned),
    }
}

/// Declared text must be a JSON document, and is kept as it is. Any other value is written out.
pub(crate) fn json<'a>(value: &'a Value<'_>) -> Option<Cow<'a, str>> {
    match value {
        Value::Text(text) | Value::Cell(text) => is_document(text).then_some(Cow::Borrowed(text)),
        other => Some(other.to_string().into()),
    }
}

/// For a `json` column that was converted from another type, whose sources may still send plain text.
pub(crate) fn any_json<'a>(value: &'a Value<'_>) -> Cow<'a, str> {
    json(value).unwrap_or_else(|| value.to_string().into())
}

/// Like [`json`], unless Lance's binary encoding would change the document. It has no place for a name
/// that appears twice, and keeps a number as an integer of 64 bits or as a float64.
pub(crate) fn lance_json<'a>(value: &'a Value<'_>) -> Option<Cow<'a, str>> {
    fn survives(value: &Value<'_>) -> bool {
        match value {
            Value::Number(text) => {
                text.parse::<i64>().is_ok()
                    || text.parse::<u64>().is_ok()
                    || float64(value).is_some()
            }
            Value::List(items) => items.iter().all(survives),
            Value::Object(members) => {
                let mut names = HashSet::new();
                members
                    .iter()
                    .all(|(name, member)| names.insert(name) && survives(member))
            }
            _ => true,
        }
    }
    let is_kept = |text: &Cow<'_, str>| {
        parse_json(text.as_bytes(), &Limits::default()).is_ok_and(|parsed| survives(&parsed))
    };
    json(value).filter(is_kept)
}

pub(crate) fn uuid(value: &Value<'_>) -> Option<Uuid> {
    match value {
        Value::Uuid(uuid) => Some(*uuid),
        Value::Bytes(bytes) => Uuid::from_slice(bytes).ok(),
        other => other.as_text()?.trim().parse().ok(),
    }
}

/// JSON and CSV hold bytes as base64.
pub(crate) fn bytes<'a>(value: &'a Value<'_>) -> Option<Cow<'a, [u8]>> {
    match value {
        Value::Bytes(bytes) => Some(Cow::Borrowed(bytes)),
        Value::Uuid(uuid) => Some(Cow::Borrowed(uuid.as_bytes())),
        Value::Quoted(text) | Value::Cell(text) => {
            BASE64_STANDARD.decode(text.as_bytes()).ok().map(Cow::Owned)
        }
        _ => None,
    }
}
