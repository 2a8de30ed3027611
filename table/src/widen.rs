//! Which types widen into which, and casting between them. There is no I/O here.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, FieldRef, Int64Type, Schema, UInt64Type};
use memwal_decode::{Widening, type_name};

use crate::{Error, Result, Settings};

/// On a column whose integer type was only a guess from its first values.
const INFERRED_KEY: &str = "memwal:inferred";
/// On a column that has been widened. A definition may still name its old type.
const WIDENED_KEY: &str = "memwal:widened";

/// Notes that nobody has declared these columns, so that a fraction may widen their integers.
pub fn as_inferred(schema: &Schema) -> Schema {
    fn has_integers(data_type: &DataType) -> bool {
        match data_type {
            DataType::Struct(members) => members
                .iter()
                .any(|member| has_integers(member.data_type())),
            DataType::List(item) => has_integers(item.data_type()),
            other => other.is_integer(),
        }
    }
    let mark = |field: &FieldRef| match has_integers(field.data_type()) {
        true => marked_inferred(field.as_ref().clone()).into(),
        false => field.clone(),
    };
    Schema::new(schema.fields().iter().map(mark).collect::<Vec<_>>())
}

/// `schema`, after a definition has named this column's type.
pub(crate) fn as_declared(schema: &Schema, name: &str) -> Schema {
    let unmark = |field: &FieldRef| {
        if field.name() != name {
            return field.clone();
        }
        let mut field = field.as_ref().clone();
        field.metadata_mut().remove(INFERRED_KEY);
        field.into()
    };
    Schema::new(schema.fields().iter().map(unmark).collect::<Vec<_>>())
}

pub(crate) fn marked_inferred(field: Field) -> Field {
    marked(field, INFERRED_KEY)
}

pub(crate) fn is_inferred(field: &Field) -> bool {
    field.metadata().contains_key(INFERRED_KEY)
}

fn marked(mut field: Field, key: &str) -> Field {
    field.metadata_mut().insert(key.into(), "true".into());
    field
}

impl Settings {
    /// How far rows may widen this column by themselves.
    pub fn widening(&self, column: &Field) -> Widening {
        match is_inferred(column) {
            _ if !self.evolve || self.key.contains(column.name()) => Widening::Never,
            true if self.sequence.as_ref() != Some(column.name()) => Widening::Kind,
            // Remembered deletes hold sequences, which compare only with those of their own kind.
            _ if self.sequence.as_ref() == Some(column.name())
                && !column.data_type().is_integer() =>
            {
                Widening::Never
            }
            _ => Widening::Width,
        }
    }
}

pub(crate) fn widens(from: &DataType, to: &DataType) -> bool {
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
pub(crate) fn widened(known: &Field, wanted: &Field) -> Field {
    use DataType::*;
    let data_type = match (known.data_type(), wanted.data_type()) {
        (Struct(members), Struct(others)) => {
            let member = |member: &FieldRef| {
                others
                    .find(member.name())
                    .map_or(member.clone(), |(_, other)| widened(member, other).into())
            };
            Struct(members.iter().map(member).collect())
        }
        (List(item), List(other)) => List(widened(item, other).into()),
        (from, to) if widens(from, to) => to.clone(),
        (same, _) => same.clone(),
    };
    known.clone().with_data_type(data_type)
}

/// The column as it is stored once widened. `None` if `wanted` is no wider.
pub(crate) fn wider_column(known: &Field, wanted: &Field) -> Option<Field> {
    Some(widened(known, wanted))
        .filter(|wider| wider != known)
        .map(|wider| marked(wider, WIDENED_KEY))
}

/// Whether `declared` is the column's type, or one that it had before it was widened.
pub(crate) fn satisfies(stored: &Field, declared: &Field) -> bool {
    let wanted = if stored.metadata().contains_key(WIDENED_KEY) {
        widened(declared, stored)
    } else {
        declared.clone()
    };
    type_name(&wanted) == type_name(stored)
}

/// `schema`, with the type `to` for the field at `path`. A list's items have their list's path.
pub fn with_type_at(schema: &Schema, path: &[String], to: &DataType) -> Schema {
    fn replace(field: &FieldRef, path: &[String], to: &DataType) -> FieldRef {
        let data_type = match field.data_type() {
            DataType::List(item) => DataType::List(replace(item, path, to)),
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

/// Fails rather than round an integer.
pub(crate) fn cast_wider(array: &ArrayRef, wanted: &Field) -> Result<ArrayRef> {
    let is_rounded = |number: &i128| *number as f64 as i128 != *number;
    let rounded = match (array.data_type(), wanted.data_type()) {
        (DataType::Int64, DataType::Float64) => array
            .as_primitive::<Int64Type>()
            .iter()
            .flatten()
            .map(i128::from)
            .find(is_rounded),
        (DataType::UInt64, DataType::Float64) => array
            .as_primitive::<UInt64Type>()
            .iter()
            .flatten()
            .map(i128::from)
            .find(is_rounded),
        _ => None,
    };
    match rounded {
        Some(number) => Err(Error::Conflict(format!(
            "`{}` holds {number}, which float64 would round",
            wanted.name()
        ))),
        None => Ok(cast(array, wanted.data_type())?),
    }
}

#[cfg(test)]
mod tests {
    use memwal_decode::parse_type;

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
            (
                "list<struct<a: int8, b: int8>>",
                "list<struct<b: float64>>",
                "list<struct<a: int8, b: float64>>",
            ),
        ];
        for (known, wanted, expected) in cases {
            let [known, wanted] =
                [known, wanted].map(|spelling| parse_type("v", spelling).unwrap());
            assert_eq!(type_name(&widened(&known, &wanted)), expected);
        }
    }
}
