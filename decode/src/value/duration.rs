//! The rules for durations, and the text of durations and intervals.

use std::borrow::Cow;

use arrow::datatypes::{Field, TimeUnit};
use memwal_schema::children;

use super::decimal;
use super::temporal::{NANOS_PER_DAY, NANOS_PER_SECOND, nanos_per};
use crate::Value;

pub(crate) fn in_nanos(count: i64, unit: TimeUnit) -> i128 {
    i128::from(count) * nanos_per(&unit)
}

/// In the coarsest unit that is exact. `None` if it does not fit 64 bits.
pub(crate) fn from_nanos(nanos: i128) -> Option<Value<'static>> {
    use TimeUnit::*;
    let mut units = [Second, Millisecond, Microsecond, Nanosecond].into_iter();
    let unit = units.find(|unit| nanos % nanos_per(unit) == 0)?;
    let count = (nanos / nanos_per(&unit)).try_into().ok()?;
    Some(Value::Duration { count, unit })
}

/// Whether the column is a struct of seconds and nanoseconds, like Protobuf's `Duration`.
pub(super) fn is_protobuf_struct(column: &Field) -> bool {
    children(column)
        .iter()
        .map(|member| member.name())
        .eq(["seconds", "nanos"])
}

pub(super) fn protobuf_members(
    count: i64,
    unit: TimeUnit,
) -> [(Cow<'static, str>, Value<'static>); 2] {
    let nanos = in_nanos(count, unit);
    [
        ("seconds", nanos / NANOS_PER_SECOND),
        ("nanos", nanos % NANOS_PER_SECOND),
    ]
    .map(|(name, part)| (name.into(), Value::Int(part as i64)))
}

/// Whole steps of `step_nanos`. `None` if the value falls between two steps.
pub(crate) fn steps(value: &Value<'_>, step_nanos: i128) -> Option<i128> {
    let nanos = match value {
        Value::Duration { count, unit } => in_nanos(*count, *unit),
        other => parse(other.as_text()?.trim())?,
    };
    (nanos % step_nanos == 0).then_some(nanos / step_nanos)
}

/// `PT1M30S`, `0:01:30`, `1 days 00:01:30` or `1m 30s`. Months and years have no fixed length.
fn parse(text: &str) -> Option<i128> {
    let (sign, unsigned) = text.strip_prefix('-').map_or((1, text), |rest| (-1, rest));
    if let Some(parts) = unsigned.strip_prefix('P') {
        return iso(parts)?.checked_mul(sign);
    }
    // In Python and pandas, the sign before the days does not apply to the time after them.
    if let Some((days, time)) = text.split_once(" day").filter(|_| text.contains(':')) {
        let time = clock(time.trim_start_matches(['s', ',', ' ', '+']))?;
        return (i128::from(days.parse::<i64>().ok()?) * NANOS_PER_DAY).checked_add(time);
    }
    let has_fixed_length = !unsigned.contains(['M', 'y']) && !unsigned.contains("month");
    let spelled = || Some(humantime::parse_duration(unsigned).ok()?.as_nanos() as i128);
    Some(sign * clock(unsigned).or_else(|| spelled().filter(|_| has_fixed_length))?)
}

fn iso(parts: &str) -> Option<i128> {
    let (date, time) = parts.split_once('T').unwrap_or((parts, ""));
    let date_units: &[_] = &[('W', 7 * 86_400), ('D', 86_400)];
    let mut total: i128 = 0;
    for (mut rest, units) in [
        (date, date_units),
        (time, &[('H', 3600), ('M', 60), ('S', 1)]),
    ] {
        for (mark, seconds) in units {
            if let Some((number, after)) = rest.split_once(*mark) {
                total = total.checked_add(nanos_of(number)?.checked_mul(*seconds)?)?;
                rest = after;
            }
        }
        rest.is_empty().then_some(())?;
    }
    (!date.is_empty() || !time.is_empty()).then_some(total)
}

fn clock(text: &str) -> Option<i128> {
    let [hours, minutes, seconds] = text.split(':').collect::<Vec<_>>()[..] else {
        return None;
    };
    let (hours, minutes) = (hours.parse::<u32>().ok()?, minutes.parse::<u8>().ok()?);
    let nanos = nanos_of(seconds).filter(|nanos| (0..60 * NANOS_PER_SECOND).contains(nanos))?;
    (minutes < 60)
        .then(|| (i128::from(hours) * 60 + i128::from(minutes)) * 60 * NANOS_PER_SECOND + nanos)
}

fn nanos_of(seconds: &str) -> Option<i128> {
    decimal::scaled(&Value::Number(seconds), 9)
}

/// In ISO 8601, such as `PT90S` or `P1M2DT0.5S`.
pub(crate) fn text(months: i64, days: i64, nanos: i128) -> String {
    let is_negative = months <= 0 && days <= 0 && nanos <= 0 && (months, days, nanos) != (0, 0, 0);
    let (mut text, sign) = if is_negative {
        ("-P".to_owned(), -1)
    } else {
        ("P".to_owned(), 1)
    };
    for (count, mark) in [(months, 'M'), (days, 'D')] {
        if count != 0 {
            text += &format!("{}{mark}", count * sign);
        }
    }
    if nanos != 0 || (months, days) == (0, 0) {
        let seconds = decimal::text(nanos * i128::from(sign), 9);
        text += &format!("T{}S", seconds.trim_end_matches('0').trim_end_matches('.'));
    }
    text
}

/// Months, days and milliseconds, each of four bytes, as Parquet and Avro store an interval.
pub(crate) fn interval_of_bytes(bytes: &[u8]) -> Option<Value<'static>> {
    let ([months, days, millis], []) = bytes.as_chunks::<4>() else {
        return None;
    };
    let [months, days, millis] =
        [months, days, millis].map(|part| u32::from_le_bytes(*part).into());
    Some(Value::Text(
        text(months, days, in_nanos(millis, TimeUnit::Millisecond)).into(),
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_are_read_as_programs_write_them() {
        let seconds = |text| parse(text).map(|nanos| nanos as f64 / 1e9);
        for text in [
            "PT90S",
            "PT1M30S",
            "PT1.5M",
            "0:01:30",
            "0 days 00:01:30",
            "1m 30s",
            "P0DT90S",
        ] {
            assert_eq!(seconds(text), Some(90.0), "{text}");
        }
        for text in [
            "-PT0.5S",
            "-1 day, 23:59:59.500000",
            "-1 days +23:59:59.5",
            "-00:00:00.5",
        ] {
            assert_eq!(seconds(text), Some(-0.5), "{text}");
        }
        for text in [
            "P", "P1M", "P1Y", "1 month", "90", "1:30", "0:61:00", "PT1S2M",
        ] {
            assert_eq!(seconds(text), None, "{text}");
        }
    }

    #[test]
    fn an_interval_keeps_its_three_parts() {
        assert_eq!(text(14, -2, 500_000_000), "P14M-2DT0.5S");
        assert_eq!([text(0, 0, 0), text(0, -3, 0)], ["PT0S", "-P3D"]);
    }
}
