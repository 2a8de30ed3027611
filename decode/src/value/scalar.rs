//! The rules for numbers, booleans, text and bytes.
//!
//! Each function returns `None` for a value that the column cannot hold as meant.

use std::borrow::Cow;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use crate::Value;
use crate::format::json::is_document;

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
        _ => scaled(value, scale),
    }
}

fn scaled(value: &Value<'_>, scale: i8) -> Option<i128> {
    let (digits, exponent) = match value {
        Value::Int(number) => (i128::from(*number), 0),
        Value::UInt(number) => (i128::from(*number), 0),
        Value::Decimal { unscaled, scale } => (*unscaled, -i32::from(*scale)),
        Value::Float32(number) => float_digits(f64::from(*number), || number.to_string())?,
        Value::Float64(number) => float_digits(*number, || number.to_string())?,
        Value::Number(text) => parse_digits(text)?,
        other => parse_digits(other.as_text()?)?,
    };
    let shift = exponent.checked_add(i32::from(scale))?;
    if shift == 0 || digits == 0 {
        return Some(digits);
    }
    let factor = 10_i128.checked_pow(shift.unsigned_abs())?;
    if shift > 0 {
        return digits.checked_mul(factor);
    }
    (digits % factor == 0).then(|| digits / factor)
}

/// A whole float is its exact value. A fraction means its shortest decimal form, so 0.1 is a tenth.
fn float_digits(number: f64, shortest: impl FnOnce() -> String) -> Option<(i128, i32)> {
    if number.fract() == 0.0 && number.abs() < 1e38 {
        return Some((number as i128, 0));
    }
    parse_digits(&shortest())
}

/// Splits decimal notation into its significant digits and a power of ten.
fn parse_digits(text: &str) -> Option<(i128, i32)> {
    let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
    let unsigned = mantissa.strip_prefix(['-', '+']).unwrap_or(mantissa);
    let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
    if whole.is_empty() && fraction.is_empty() {
        return None;
    }
    let fraction = fraction.trim_end_matches('0');
    let mut digits: i128 = 0;
    for digit in whole.chars().chain(fraction.chars()) {
        digits = digits.checked_mul(10)?;
        digits = digits.checked_add(digit.to_digit(10)?.into())?;
    }
    let places = i32::try_from(fraction.len()).ok()?;
    let exponent = exponent.parse::<i32>().ok()?.checked_sub(places)?;
    let negative = mantissa.starts_with('-');
    Some((if negative { -digits } else { digits }, exponent))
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
                Value::Decimal { .. } => parsed(&value.canonical_text()?),
                other => parsed(other.as_text()?),
            }
        }
    };
}
float_rule!(float32, f32);
float_rule!(float64, f64);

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

/// JSON and CSV hold bytes as base64.
pub(crate) fn bytes<'a>(value: &'a Value<'_>) -> Option<Cow<'a, [u8]>> {
    match value {
        Value::Bytes(bytes) => Some(Cow::Borrowed(bytes)),
        Value::Quoted(text) | Value::Cell(text) => {
            BASE64_STANDARD.decode(text.as_bytes()).ok().map(Cow::Owned)
        }
        _ => None,
    }
}
