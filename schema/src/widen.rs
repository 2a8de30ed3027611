//! Which types widen into which.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, Schema};

use crate::type_name;
use crate::types::with_inferred;

/// On a column that has been widened. A definition may still name its old type.
const WIDENED_KEY: &str = "memwal:widened";

/// Marks the columns' types as inferred, except for strings and binaries, where it makes no difference.
pub fn as_inferred(schema: &Schema) -> Schema {
    let mark = |field: &FieldRef| {
        let matters = !matches!(field.data_type(), DataType::Utf8 | DataType::Binary);
        with_inferred(Field::clone(field), matters)
    };
    Schema::new(schema.fields().iter().map(mark).collect::<Vec<_>>())
}

/// `schema`, with this column's type marked as declared rather than inferred.
pub fn as_declared(schema: &Schema, name: &str) -> Schema {
    let unmark = |field: &FieldRef| {
        if field.name() != name {
            return field.clone();
        }
        with_inferred(Field::clone(field), false).into()
    };
    Schema::new(schema.fields().iter().map(unmark).collect::<Vec<_>>())
}

pub fn widens(from: &DataType, to: &DataType) -> bool {
    use DataType::*;
    match (from, to) {
        (Float32, Float64) => true,
        (integer, Float64) => integer.is_integer(),
        (Decimal128(precision, scale), Decimal128(wider, same)) => {
            precision < wider && scale == same
        }
        _ => {
            from.is_integer()
                && to.is_integer()
                && from.primitive_width() < to.primitive_width()
                && (from.is_unsigned_integer() || to.is_signed_integer())
        }
    }
}

/// `known`, with every type in it that widens into its counterpart in `wanted` replaced by that.
fn widened(known: &Field, wanted: &Field) -> Field {
    use DataType::*;
    let data_type = match (known.data_type(), wanted.data_type()) {
        (Struct(members), Struct(others)) => {
            let member = |member: &FieldRef| match others.find(member.name()) {
                Some((_, other)) => Arc::new(widened(member, other)),
                None => member.clone(),
            };
            Struct(members.iter().map(member).collect())
        }
        (List(item), List(other)) => List(widened(item, other).into()),
        (FixedSizeList(item, length), FixedSizeList(other, same)) if length == same => {
            FixedSizeList(widened(item, other).into(), *length)
        }
        (FixedSizeList(item, _), List(other)) => List(widened(item, other).into()),
        (from, to) if widens(from, to) => to.clone(),
        (same, _) => same.clone(),
    };
    known.clone().with_data_type(data_type)
}

/// The column as it is stored once widened. `None` if `wanted` is no wider.
pub fn wider_column(known: &Field, wanted: &Field) -> Option<Field> {
    let mut wider = widened(known, wanted);
    if wider == *known {
        return None;
    }
    let metadata = wider.metadata_mut();
    metadata.insert(WIDENED_KEY.into(), "true".into());
    Some(wider)
}

/// Whether `declared` is the column's type, or one that it had before it was widened.
pub fn satisfies(stored: &Field, declared: &Field) -> bool {
    let wanted = if stored.metadata().contains_key(WIDENED_KEY) {
        widened(declared, stored)
    } else {
        declared.clone()
    };
    type_name(&wanted) == type_name(stored)
}

/// `schema`, with the type `to` for the field at `path`. The items of a list or a vector share its path:
/// a scalar `to` replaces the item type, and a list `to` replaces the vector itself.
pub fn with_type_at(schema: &Schema, path: &[String], to: &DataType) -> Schema {
    fn replace(field: &FieldRef, path: &[String], to: &DataType) -> FieldRef {
        let data_type = match field.data_type() {
            DataType::List(item) => DataType::List(replace(item, path, to)),
            DataType::FixedSizeList(item, length) if !to.is_nested() => {
                DataType::FixedSizeList(replace(item, path, to), *length)
            }
            DataType::Struct(members) => {
                DataType::Struct(with_type_at(&Schema::new(members.clone()), path, to).fields)
            }
            _ => to.clone(),
        };
        Arc::new(field.as_ref().clone().with_data_type(data_type))
    }
    let at_path = |field: &FieldRef| match path.split_first() {
        Some((name, rest)) if name == field.name() => replace(field, rest, to),
        _ => field.clone(),
    };
    Schema::new(schema.fields().iter().map(at_path).collect::<Vec<_>>())
}

#[cfg(test)]
mod tests {
    use crate::parse_type;

    use super::*;

    #[test]
    fn only_types_that_lose_nothing_widen() {
        let cases = [
            ("int32", "int64", "int64"),
            ("uint8", "int16", "int16"),
            ("int8", "uint64", "int8"),
            ("uint64", "int64", "uint64"),
            ("int64", "float64", "float64"),
            ("int64", "float32", "int64"),
            ("float64", "float32", "float64"),
            ("decimal(5,2)", "decimal(9,2)", "decimal(9,2)"),
            ("decimal(5,2)", "decimal(9,3)", "decimal(5,2)"),
            ("int64", "string", "int64"),
            ("vector(3)", "vector(3, float64)", "vector(3, float64)"),
            ("vector(3, float64)", "list<float32>", "list<float64>"),
            ("vector(3)", "vector(4, float64)", "vector(3)"),
            (
                "list<struct<a: int8, b: int8>>",
                "list<struct<b: float64>>",
                "list<struct<a: int8, b: float64>>",
            ),
        ];
        for (known, wanted, expected) in cases {
            let [known, wanted] =
                [known, wanted].map(|type_text| parse_type("v", type_text).unwrap());
            assert_eq!(type_name(&widened(&known, &wanted)), expected);
        }
    }
}
