//! The columns that hold the rows of several files.

use arrow::datatypes::{DECIMAL128_MAX_PRECISION, DataType, Field, FieldRef, Fields, Schema};
use memwal_schema::{
    Origin, decimal_digits, decimal_type, is_blob, is_json, origin, timestamp_type, widens,
    with_origin,
};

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
        (one, other) if one == other || is_json(first) || is_blob(first) => return first.clone(),
        // Only empty lists or objects make a `json` column of what the first file has typed.
        (nested, _) if nested.is_nested() && is_json(second) => return first.clone(),
        (Struct(one), Struct(other)) => Struct(joined_fields(one, other)),
        (FixedSizeList(one, length), FixedSizeList(other, same)) if length == same => {
            FixedSizeList(joined_field(one, other), *length)
        }
        (LargeList(one), List(other) | LargeList(other) | FixedSizeList(other, _)) => {
            LargeList(joined_field(one, other))
        }
        (Map(one, _), Map(other, _)) => Map(joined_field(one, other), false),
        (
            List(one) | FixedSizeList(one, _),
            List(other) | LargeList(other) | FixedSizeList(other, _),
        ) => List(joined_field(one, other)),
        (Date32, Timestamp(..)) => timestamp_type(),
        (LargeUtf8, Utf8) if !is_json(second) => return first.clone(),
        (_, Utf8 | LargeUtf8) => return second.clone(),
        (Decimal128(..) | Decimal256(..), Decimal128(..) | Decimal256(..)) => {
            joined_decimal(first.data_type(), second.data_type()).unwrap_or(Utf8)
        }
        (Timestamp(one, zone), Timestamp(other, _)) => Timestamp(*one.max(other), zone.clone()),
        (one, other) if one.is_temporal() && widens(one, other) => other.clone(),
        (Decimal128(_, scale), whole) | (whole, Decimal128(_, scale))
            if whole.is_integer() && *scale <= 18 =>
        {
            Decimal128(DECIMAL128_MAX_PRECISION, *scale)
        }
        (decimal @ (Decimal128(..) | Decimal256(..)), whole)
        | (whole, decimal @ (Decimal128(..) | Decimal256(..)))
            if whole.is_integer() =>
        {
            joined_decimal(decimal, &Decimal128(20, 0)).unwrap_or(Utf8)
        }
        (UInt64, whole) | (whole, UInt64) if whole.is_integer() => {
            Decimal128(DECIMAL128_MAX_PRECISION, 0)
        }
        (one, other) if one.is_integer() && other.is_integer() => Int64,
        (one, other) if one.is_numeric() && other.is_numeric() => Float64,
        _ => return first.clone(),
    };
    let origin = match origin(second) {
        Origin::Values => Origin::Values,
        _ => origin(first),
    };
    with_origin(Field::clone(first).with_data_type(data_type), origin).into()
}

fn joined_decimal(one: &DataType, other: &DataType) -> Option<DataType> {
    let (one, other) = (decimal_digits(one)?, decimal_digits(other)?);
    let (whole, scale) = (one.0.max(other.0), one.1.max(other.1));
    decimal_type((whole + scale).try_into().ok()?, scale.try_into().ok()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_decimal_and_an_integer_keep_all_their_digits() {
        use DataType::*;
        let schema = |data_type| Schema::new(vec![Field::new("n", data_type, true)]);
        for (decimal, expected) in [
            (Decimal128(10, 2), Decimal128(38, 2)),
            (Decimal128(38, 30), Decimal256(50, 30)),
            (Decimal256(50, 10), Decimal256(50, 10)),
        ] {
            let both = joined(&schema(Int64), &schema(decimal));
            assert_eq!(both.field(0).data_type(), &expected);
        }
    }
}
