//! Reads one cell of an Arrow array as a value.

use arrow::array::*;
use arrow::datatypes::*;
use memwal_schema::{INTERVAL_EXTENSION, children, is_blob, is_uuid};
use uuid::Uuid;

use super::temporal::nanos_per;
use super::{blob, decimal, duration};
use crate::error::ValueError;
use crate::{Error, MAX_VALUES_PER_ROW, Value};

/// `field` tells what the array's bytes stand for. `values_left` bounds nested values, which can be far more than the bytes.
pub(crate) fn read<'a>(
    field: &Field,
    array: &'a ArrayRef,
    row: usize,
    values_left: &mut usize,
) -> Result<Value<'a>, ValueError> {
    use DataType::*;
    *values_left = values_left
        .checked_sub(1)
        .ok_or_else(|| Error::TooLarge(format!("a cell may hold {MAX_VALUES_PER_ROW} values")))?;
    if array.is_null(row) {
        return Ok(Value::Null);
    }
    macro_rules! at {
        ($arrow_type:ty) => {
            array.as_primitive::<$arrow_type>().value(row)
        };
    }
    let mut list = |item_field: &Field, items: &'a ArrayRef, start: i64, end: i64| {
        let values = (start..end).map(|item| read(item_field, items, item as usize, values_left));
        values.collect::<Result<_, _>>().map(Value::List)
    };
    let short = |unscaled: i128, scale: &i8| Value::Decimal {
        unscaled,
        scale: *scale,
    };
    let instant = |count: i64, unit: &TimeUnit| Value::Timestamp {
        nanos: i128::from(count) * nanos_per(unit),
    };
    let time = |count: i64, unit: &TimeUnit| Value::Time {
        nanos: count.saturating_mul(nanos_per(unit) as i64),
    };
    let length = |count: i64, unit: &TimeUnit| Value::Duration { count, unit: *unit };
    let interval = |months: i32, days: i32, nanos: i128| {
        Value::Text(duration::text(months.into(), days.into(), nanos).into())
    };
    Ok(match array.data_type() {
        Null => Value::Null,
        Boolean => Value::Bool(array.as_boolean().value(row)),
        Int8 => Value::Int(at!(Int8Type).into()),
        Int16 => Value::Int(at!(Int16Type).into()),
        Int32 => Value::Int(at!(Int32Type).into()),
        Int64 => Value::Int(at!(Int64Type)),
        UInt8 => Value::Int(at!(UInt8Type).into()),
        UInt16 => Value::Int(at!(UInt16Type).into()),
        UInt32 => Value::Int(at!(UInt32Type).into()),
        UInt64 => Value::UInt(at!(UInt64Type)),
        Float16 => Value::Float32(at!(Float16Type).to_f32()),
        Float32 => Value::Float32(at!(Float32Type)),
        Float64 => Value::Float64(at!(Float64Type)),
        Decimal32(_, scale) => short(at!(Decimal32Type).into(), scale),
        Decimal64(_, scale) => short(at!(Decimal64Type).into(), scale),
        Decimal128(_, scale) => short(at!(Decimal128Type), scale),
        Decimal256(_, scale) => {
            decimal::from_bytes(&at!(Decimal256Type).to_be_bytes(), (*scale).into())?
        }
        Date32 => Value::Date {
            days: at!(Date32Type).into(),
        },
        Date64 if at!(Date64Type) % 86_400_000 == 0 => Value::Date {
            days: at!(Date64Type) / 86_400_000,
        },
        Date64 => instant(at!(Date64Type), &TimeUnit::Millisecond),
        Timestamp(unit @ TimeUnit::Second, _) => instant(at!(TimestampSecondType), unit),
        Timestamp(unit @ TimeUnit::Millisecond, _) => instant(at!(TimestampMillisecondType), unit),
        Timestamp(unit @ TimeUnit::Microsecond, _) => instant(at!(TimestampMicrosecondType), unit),
        Timestamp(unit @ TimeUnit::Nanosecond, _) => instant(at!(TimestampNanosecondType), unit),
        Time32(unit @ TimeUnit::Second) => time(at!(Time32SecondType).into(), unit),
        Time32(unit @ TimeUnit::Millisecond) => time(at!(Time32MillisecondType).into(), unit),
        Time64(unit @ TimeUnit::Microsecond) => time(at!(Time64MicrosecondType), unit),
        Time64(unit @ TimeUnit::Nanosecond) => time(at!(Time64NanosecondType), unit),
        Duration(unit @ TimeUnit::Second) => length(at!(DurationSecondType), unit),
        Duration(unit @ TimeUnit::Millisecond) => length(at!(DurationMillisecondType), unit),
        Duration(unit @ TimeUnit::Microsecond) => length(at!(DurationMicrosecondType), unit),
        Duration(unit @ TimeUnit::Nanosecond) => length(at!(DurationNanosecondType), unit),
        Interval(IntervalUnit::YearMonth) => interval(at!(IntervalYearMonthType), 0, 0),
        Interval(IntervalUnit::DayTime) => {
            let parts = at!(IntervalDayTimeType);
            interval(0, parts.days, i128::from(parts.milliseconds) * 1_000_000)
        }
        Interval(IntervalUnit::MonthDayNano) => {
            let parts = at!(IntervalMonthDayNanoType);
            interval(parts.months, parts.days, parts.nanoseconds.into())
        }
        Utf8 => Value::Text(array.as_string::<i32>().value(row).into()),
        LargeUtf8 => Value::Text(array.as_string::<i64>().value(row).into()),
        Utf8View => Value::Text(array.as_string_view().value(row).into()),
        Binary => Value::Bytes(array.as_binary::<i32>().value(row).into()),
        LargeBinary => Value::Bytes(array.as_binary::<i64>().value(row).into()),
        BinaryView => Value::Bytes(array.as_binary_view().value(row).into()),
        FixedSizeBinary(_) => fixed_bytes(field, array.as_fixed_size_binary().value(row)),
        List(item) => {
            let lists = array.as_list::<i32>();
            let ends = lists.value_offsets();
            list(item, lists.values(), ends[row].into(), ends[row + 1].into())?
        }
        LargeList(item) => {
            let lists = array.as_list::<i64>();
            let ends = lists.value_offsets();
            list(item, lists.values(), ends[row], ends[row + 1])?
        }
        ListView(item) => {
            let lists = array.as_list_view::<i32>();
            let start = i64::from(lists.value_offset(row));
            let end = start + i64::from(lists.value_size(row));
            list(item, lists.values(), start, end)?
        }
        LargeListView(item) => {
            let lists = array.as_list_view::<i64>();
            let start = lists.value_offset(row);
            list(item, lists.values(), start, start + lists.value_size(row))?
        }
        RunEndEncoded(_, values) => {
            let array = array.as_ref();
            downcast_run_array!(
                array => read(values, array.values(), array.get_physical_index(row), values_left)?,
                other => return Err(format!("cannot read Arrow type {other}").into())
            )
        }
        FixedSizeList(item, length) => {
            let start = row as i64 * i64::from(*length);
            let items = array.as_fixed_size_list().values();
            list(item, items, start, start + i64::from(*length))?
        }
        Struct(_) if is_blob(field) => blob::read(array.as_struct(), row)?,
        Struct(fields) => {
            let mut members = Vec::with_capacity(fields.len());
            for (field, member) in fields.iter().zip(array.as_struct().columns()) {
                members.push((field.name().into(), read(field, member, row, values_left)?));
            }
            Value::Object(members)
        }
        Map(entries, _) if children(entries).len() == 2 => {
            let (key, value) = (&children(entries)[0], &children(entries)[1]);
            let maps = array.as_map();
            let ends = maps.value_offsets();
            let entries = (ends[row] as usize..ends[row + 1] as usize).map(|entry| {
                let name = match read(key, maps.keys(), entry, values_left)? {
                    Value::Text(name) => name,
                    other => other.plain_text().unwrap_or_default().into(),
                };
                Ok((name, read(value, maps.values(), entry, values_left)?))
            });
            Value::Map(entries.collect::<Result<_, ValueError>>()?)
        }
        Dictionary(..) => {
            let array = array.as_ref();
            downcast_dictionary_array!(
                array => match array.key(row) {
                    Some(key) => read(field, array.values(), key, values_left)?,
                    None => Value::Null,
                },
                other => return Err(format!("cannot read Arrow type {other}").into())
            )
        }
        other => return Err(format!("cannot read Arrow type {other}").into()),
    })
}

fn fixed_bytes<'a>(field: &Field, bytes: &'a [u8]) -> Value<'a> {
    let meant = match field.extension_type_name() {
        Some(INTERVAL_EXTENSION) => duration::interval_of_bytes(bytes),
        _ if is_uuid(field) => Uuid::from_slice(bytes).ok().map(Value::Uuid),
        _ => None,
    };
    meant.unwrap_or(Value::Bytes(bytes.into()))
}
