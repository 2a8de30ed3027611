//! Which types widen into which, and which are converted.

use arrow::datatypes::{DataType, Field, Schema};

use crate::names::with_source_name;
use crate::nested::{element, with_element};
use crate::{
    FIELD_ID_KEY, FieldPath, decimal_digits, is_blob, is_json, map_children, origin, source_name,
    type_name, with_origin,
};

/// On a column that has been widened. A definition may still name its old type.
const WIDENED_KEY: &str = "memwal:widened";
/// On a field that was changed to text or from text. As text, it takes a value of any kind.
const CONVERTED_KEY: &str = "memwal:converted";

/// The field without the metadata that records its earlier types, which only memwal's own readers need.
pub fn without_history(field: &Field) -> Field {
    let mut field = map_children(field, without_history);
    field
        .metadata_mut()
        .retain(|key, _| key != WIDENED_KEY && key != CONVERTED_KEY);
    field
}

pub fn widens(from: &DataType, to: &DataType) -> bool {
    use DataType::*;
    if let Some(((whole, scale), (wider, finer))) = decimal_digits(from).zip(decimal_digits(to)) {
        return whole <= wider && scale <= finer && (whole, scale) != (wider, finer);
    }
    match (from, to) {
        (Float16, Float32 | Float64) | (Float32, Float64) => true,
        (integer, Float64) => integer.is_integer(),
        (Timestamp(unit, zone), Timestamp(finer, same)) => unit < finer && zone == same,
        (Time32(unit) | Time64(unit), Time32(finer) | Time64(finer))
        | (Duration(unit), Duration(finer)) => unit < finer,
        _ => {
            from.is_integer()
                && to.is_integer()
                && from.primitive_width() < to.primitive_width()
                && (from.is_unsigned_integer() || to.is_signed_integer())
        }
    }
}

/// `to`, as the field that `from` is converted into.
pub fn converted(from: &Field, to: Field) -> Field {
    let mut field = with_source_name(with_origin(to, origin(from)), source_name(from));
    let id = from.metadata().get_key_value(FIELD_ID_KEY);
    let metadata = field.metadata_mut();
    metadata.extend(id.map(|(key, id)| (key.clone(), id.clone())));
    metadata.insert(CONVERTED_KEY.into(), "true".into());
    field
        .with_name(from.name())
        .with_nullable(from.is_nullable())
}

pub fn is_converted(field: &Field) -> bool {
    field.metadata().contains_key(CONVERTED_KEY)
}

/// `known`, with every type in it that widens into its counterpart in `wanted` replaced by that. A field
/// that `wanted` has [`converted`] to text counts as wider.
fn widened(known: &Field, wanted: &Field) -> Field {
    use DataType::*;
    match (known.data_type(), wanted.data_type()) {
        _ if is_blob(known) => known.clone(),
        (from, Utf8) if is_converted(wanted) && (from.is_numeric() || from.is_nested()) => {
            converted(known, wanted.clone())
        }
        (Struct(_), Struct(others)) => {
            map_children(known, |member| match others.find(member.name()) {
                Some((_, other)) => widened(member, other),
                None => member.clone(),
            })
        }
        (FixedSizeList(_, length), FixedSizeList(_, other)) if length != other => known.clone(),
        (FixedSizeList(item, _), List(other)) => known
            .clone()
            .with_data_type(List(widened(item, other).into())),
        (from, to) if widens(from, to) => known.clone().with_data_type(to.clone()),
        _ => match (element(known), element(wanted)) {
            (Some(item), Some(other)) => with_element(known, widened(item, other)),
            _ => known.clone(),
        },
    }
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

/// Whether `declared` is the column's type, or one that it may have had before it was widened or
/// converted. The large variant of a type counts as that type.
pub fn satisfies(stored: &Field, declared: &Field) -> bool {
    fn brought_up(declared: &Field, stored: &Field) -> Field {
        use DataType::*;
        match (declared.data_type(), stored.data_type()) {
            _ if is_converted(stored) => stored.clone(),
            (Utf8, LargeUtf8) if !is_json(declared) => stored.clone(),
            (Binary, LargeBinary) => stored.clone(),
            (List(item), LargeList(other)) => with_element(stored, brought_up(item, other)),
            (Struct(_), Struct(others)) => {
                map_children(declared, |member| match others.find(member.name()) {
                    Some((_, other)) => brought_up(member, other),
                    None => member.clone(),
                })
            }
            _ => match (element(declared), element(stored)) {
                (Some(item), Some(other)) => with_element(declared, brought_up(item, other)),
                _ => declared.clone(),
            },
        }
    }
    let mut wanted = brought_up(declared, stored);
    if stored.metadata().contains_key(WIDENED_KEY) {
        wanted = widened(&wanted, stored);
    }
    type_name(&wanted) == type_name(stored)
}

/// `schema`, with the type `to` for the field at `path`. The items of a list or a vector share its path:
/// a scalar `to` replaces the item type, and a list `to` replaces the vector itself.
pub fn with_type_at(schema: &Schema, path: &[String], to: &DataType) -> Schema {
    fn replace(field: &Field, to: &DataType) -> Field {
        let is_replaced =
            to.is_nested() && matches!(field.data_type(), DataType::FixedSizeList(..));
        match element(field) {
            Some(item) if !is_replaced => with_element(field, replace(item, to)),
            _ if to == &DataType::Utf8 => converted(field, Field::new("", DataType::Utf8, true)),
            _ => field.clone().with_data_type(to.clone()),
        }
    }
    FieldPath(path.to_vec()).change(schema, |field| Some(replace(field, to)))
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
            ("decimal(5,2)", "decimal(50,3)", "decimal(50,3)"),
            ("decimal(5,2)", "decimal(5,3)", "decimal(5,2)"),
            ("timestamp(ms)", "timestamp(ns)", "timestamp(ns)"),
            ("timestamp(ms)", "timestamp(ns, local)", "timestamp(ms)"),
            ("map<int8, int8>", "map<int64, int64>", "map<int8, int64>"),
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
