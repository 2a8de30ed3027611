//! Exact numbers: their digits, their text, and the decimal types that hold them.

use std::fmt::Display;

use arrow::datatypes::{ArrowNativeTypeOp, DataType, i256};
use memwal_schema::{decimal_digits, decimal_type};
use num_bigint::BigInt;

use crate::Value;

/// Printing takes time that grows with the square of this.
const MAX_UNSCALED_BYTES: usize = 4 << 10;

/// The integers of the two decimal types.
pub(crate) trait Unscaled: ArrowNativeTypeOp {
    fn of(number: i128) -> Self;
}

impl Unscaled for i128 {
    fn of(number: i128) -> Self {
        number
    }
}

impl Unscaled for i256 {
    fn of(number: i128) -> Self {
        Self::from_i128(number)
    }
}

/// The number times ten to the power of `scale`, if that is a whole number.
pub(crate) fn scaled<T: Unscaled>(value: &Value<'_>, scale: i8) -> Option<T> {
    let (digits, exponent) = digits::<T>(value)?;
    let shift = exponent.checked_add(i32::from(scale))?;
    if shift == 0 || digits.is_zero() {
        return Some(digits);
    }
    let factor = T::of(10).pow_checked(shift.unsigned_abs()).ok()?;
    if shift > 0 {
        return digits.mul_checked(factor).ok();
    }
    digits
        .mod_wrapping(factor)
        .is_zero()
        .then(|| digits.div_wrapping(factor))
}

/// The number as digits and a power of ten.
fn digits<T: Unscaled>(value: &Value<'_>) -> Option<(T, i32)> {
    match value {
        // An integer column takes a duration as the count that its source has.
        Value::Int(number) | Value::Duration { count: number, .. } => {
            Some((T::of((*number).into()), 0))
        }
        Value::UInt(number) => Some((T::of((*number).into()), 0)),
        Value::Decimal { unscaled, scale } => Some((T::of(*unscaled), -i32::from(*scale))),
        Value::Float32(number) => float_digits(f64::from(*number), number),
        Value::Float64(number) => float_digits(*number, number),
        Value::Number(text) => parse_digits(text),
        Value::LongDecimal(text) => parse_digits(text),
        other => parse_digits(other.as_text()?),
    }
}

/// A whole float is its exact value. A fraction means its shortest decimal form, so 0.1 is a tenth.
fn float_digits<T: Unscaled>(number: f64, shortest: impl Display) -> Option<(T, i32)> {
    if number.fract() == 0.0 && number.abs() < 1e38 {
        return Some((T::of(number as i128), 0));
    }
    parse_digits(&shortest.to_string())
}

fn parse_digits<T: Unscaled>(text: &str) -> Option<(T, i32)> {
    let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
    let unsigned = mantissa.strip_prefix(['-', '+']).unwrap_or(mantissa);
    let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
    if whole.is_empty() && fraction.is_empty() {
        return None;
    }
    let fraction = fraction.trim_end_matches('0');
    let mut digits = T::ZERO;
    for digit in whole.chars().chain(fraction.chars()) {
        digits = digits.mul_checked(T::of(10)).ok()?;
        digits = digits.add_checked(T::of(digit.to_digit(10)?.into())).ok()?;
    }
    let places = i32::try_from(fraction.len()).ok()?;
    let exponent = exponent.parse::<i32>().ok()?.checked_sub(places)?;
    let negative = mantissa.starts_with('-');
    Some((
        if negative {
            digits.neg_wrapping()
        } else {
            digits
        },
        exponent,
    ))
}

/// The narrowest decimal type that holds both the values of `data_type` and this one.
pub fn decimal_type_with(data_type: &DataType, value: &Value<'_>) -> Option<DataType> {
    let ((whole, scale), (digits, exponent)) = (decimal_digits(data_type)?, digits::<i256>(value)?);
    let text = digits.to_string();
    let text = text.trim_start_matches('-');
    let zeros = text.len() - text.trim_end_matches('0').len();
    let whole = i64::from(whole).max(text.len() as i64 + i64::from(exponent));
    let scale = i64::from(scale).max(-i64::from(exponent) - zeros as i64);
    decimal_type((whole + scale).try_into().ok()?, scale.try_into().ok()?)
}

/// `unscaled` is big-endian two's complement, of any width.
pub(crate) fn from_bytes(unscaled: &[u8], scale: i64) -> Result<Value<'static>, String> {
    let sign = if matches!(unscaled, [0x80..=0xff, ..]) {
        -1
    } else {
        0
    };
    let append = |sum: i128, byte: &u8| sum.checked_mul(256)?.checked_add((*byte).into());
    if let (Some(unscaled), Ok(scale)) = (unscaled.iter().try_fold(sign, append), scale.try_into())
    {
        return Ok(Value::Decimal { unscaled, scale });
    }
    match i16::try_from(scale) {
        Ok(scale) if unscaled.len() <= MAX_UNSCALED_BYTES => Ok(Value::LongDecimal(text(
            BigInt::from_signed_bytes_be(unscaled),
            scale,
        ))),
        _ => Err("a decimal has too many digits".into()),
    }
}

/// The whole number `unscaled`, divided by ten to the power of `scale`.
pub(crate) fn text(unscaled: impl Display, scale: i16) -> String {
    let (unscaled, places) = (unscaled.to_string(), usize::from(scale.unsigned_abs()));
    if scale <= 0 {
        let zeros = if unscaled == "0" { 0 } else { places };
        return format!("{unscaled}{}", "0".repeat(zeros));
    }
    let (sign, digits) = unscaled.split_at(usize::from(unscaled.starts_with('-')));
    let digits = format!("{digits:0>width$}", width = places + 1);
    let (whole, fraction) = digits.split_at(digits.len() - places);
    format!("{sign}{whole}.{fraction}")
}
