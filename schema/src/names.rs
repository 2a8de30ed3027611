//! The columns of fields whose names have a dot, which Lance does not allow in a column's name.
//!
//! Such a field gets a column with `_` for each dot, and with a number after that if the name is taken.
//! The column remembers the field's name.

use arrow::datatypes::{Field, FieldRef, Fields, Schema};

use crate::origin::is_named_by_rows;

const SOURCE_NAME_KEY: &str = "memwal:source_name";

/// The name that rows have for this column, if it differs from the column's.
pub fn source_name(column: &Field) -> Option<&String> {
    column.metadata().get(SOURCE_NAME_KEY)
}

pub(crate) fn with_source_name(mut column: Field, name: Option<&String>) -> Field {
    let entry = name.map(|name| (SOURCE_NAME_KEY.into(), name.clone()));
    column.metadata_mut().extend(entry);
    column
}

/// A column that was inferred from `a_b` is never that of `a.b`.
pub fn takes_dotted_name(column: &Field) -> bool {
    !is_named_by_rows(column) || source_name(column).is_some()
}

/// The column that a field of this name fills.
pub fn column_for<'a>(columns: &'a Fields, name: &str) -> Option<(usize, &'a FieldRef)> {
    if !name.contains('.') {
        return columns.find(name);
    }
    let is_its_own = |column: &FieldRef| source_name(column).is_some_and(|source| source == name);
    let own = columns
        .iter()
        .enumerate()
        .find(|(_, column)| is_its_own(column));
    own.or_else(|| {
        columns
            .find(&name.replace('.', "_"))
            .filter(|(_, column)| takes_dotted_name(column) && source_name(column).is_none())
    })
}

/// The names of the columns that these fields fill.
pub fn key_columns(columns: &Schema, names: &[String]) -> Vec<String> {
    let column = |name: &String| match column_for(columns.fields(), name) {
        Some((_, column)) => column.name().clone(),
        None => name.clone(),
    };
    names.iter().map(column).collect()
}

/// `seen`, with each field under the name of its column among `known`, or of a new one.
pub(crate) fn as_columns(known: &Fields, seen: &Fields) -> Fields {
    let mut named: Vec<FieldRef> = seen.to_vec();
    for (index, field) in seen
        .iter()
        .enumerate()
        .filter(|(_, field)| field.name().contains('.'))
    {
        let plain = field.name().replace('.', "_");
        let is_free = |name: &String| known.iter().chain(&named).all(|other| other.name() != name);
        let numbered = (2_usize..).map(|number| format!("{plain}_{number}"));
        let name = match column_for(known, field.name()) {
            Some((_, column)) => Some(column.name().clone()),
            None => std::iter::once(plain.clone()).chain(numbered).find(is_free),
        };
        let column = Field::clone(field).with_name(name.unwrap_or(plain));
        named[index] = with_source_name(column, Some(field.name())).into();
    }
    named.into()
}
