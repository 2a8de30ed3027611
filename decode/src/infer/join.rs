//! The columns that hold the rows of several files.

use arrow::datatypes::{DECIMAL128_MAX_PRECISION, DataType, Field, FieldRef, Fields, Schema};
use memwal_schema::{is_json, timestamp_type};

/// Where no type holds both, text wins, and otherwise the first.
pub fn joined(first: &Schema, second: &Schema) -> Schema {
    Schema::new(joined_fields(first.fields(), second.fields()))
}

fn joined_fields(first: &Fields, second: &Fields) -> Fields {
    let join = |field: &FieldRef| match second.find(field.name()) {
        Some((_, other)) => joined_field(field, other),
        None => field.clone(),
    };
    let is_new = |field: &&FieldRef| first.find(field.name()).is_none();
    let added = second.iter().filter(is_new).cloned();
    first.iter().map(join).chain(added).collect()
}

fn joined_field(first: &FieldRef, second: &FieldRef) -> FieldRef {
    use DataType::*;
    let data_type = match (first.data_type(), second.data_type()) {
        (one, other) if one == other || is_json(first) => return first.clone(),
        // Only empty lists or objects make a `json` column of what the first file has typed.
        (nested, _) if nested.is_nested() && is_json(second) => return first.clone(),
        (Struct(one), Struct(other)) => Struct(joined_fields(one, other)),
        (FixedSizeList(one, length), FixedSizeList(other, same)) if length == same => {
            FixedSizeList(joined_field(one, other), *length)
        }
        (List(one) | FixedSizeList(one, _), List(other) | FixedSizeList(other, _)) => {
            List(joined_field(one, other))
        }
        (Date32, Timestamp(..)) => timestamp_type(),
        (_, Utf8) => return second.clone(),
        (Decimal128(_, one), Decimal128(_, other)) => {
            Decimal128(DECIMAL128_MAX_PRECISION, *one.max(other))
        }
        (Decimal128(_, scale), whole) | (whole, Decimal128(_, scale)) if whole.is_integer() => {
            Decimal128(DECIMAL128_MAX_PRECISION, *scale)
        }
        (UInt64, whole) | (whole, UInt64) if whole.is_integer() => {
            Decimal128(DECIMAL128_MAX_PRECISION, 0)
        }
        (one, other) if one.is_integer() && other.is_integer() => Int64,
        (one, other) if one.is_numeric() && other.is_numeric() => Float64,
        _ => return first.clone(),
    };
    Field::new(first.name(), data_type, true).into()
}
