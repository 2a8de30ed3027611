//! Which schemas a table may have.

use std::collections::HashSet;

use arrow::datatypes::{DataType, Field, FieldRef, Fields, Schema};

use crate::{Error, Result, Settings, type_name, validate_indexes};

/// The names of Lance's own columns.
pub const RESERVED_NAMES: [&str; 6] = [
    "_tombstone",
    "_rowid",
    "_rowaddr",
    "_rowoffset",
    "_row_created_at_version",
    "_row_last_updated_at_version",
];

/// Arrow refuses to read back a stream whose types nest about 60 deep, and the log is one.
const MAX_TYPE_DEPTH: usize = 32;

pub fn is_binary(field: &Field) -> bool {
    matches!(field.data_type(), DataType::Binary | DataType::LargeBinary)
}

pub fn validate(schema: &Schema, settings: &Settings) -> Result<()> {
    if schema.fields().is_empty() {
        return Err(Error::Invalid("a table needs at least one column".into()));
    }
    let mut names = HashSet::new();
    for field in schema.fields() {
        let name = field.name();
        let repeated = (!names.insert(name)).then_some("is listed twice");
        if let Some(problem) = repeated.or_else(|| column_problem(field)) {
            return Err(Error::Invalid(format!("column `{name}` {problem}")));
        }
    }
    validate_indexes(&settings.indexes, schema)?;
    validate_key(schema, settings)?;
    validate_sequence(schema, settings)
}

pub fn validate_sequence(schema: &Schema, settings: &Settings) -> Result<()> {
    use DataType::*;
    let Some(name) = &settings.sequence else {
        return Ok(());
    };
    let problem = match schema.field_with_name(name).map(Field::data_type) {
        Err(_) => "is not one of the columns",
        _ if settings.key.is_empty() => "needs a table with a key",
        _ if settings.key.contains(name) => "is a part of the key",
        Ok(Date32 | Timestamp(..) | Decimal128(..) | Float32 | Float64) => return Ok(()),
        Ok(integer) if integer.is_integer() => return Ok(()),
        Ok(_) => "must be a number, a date or a timestamp",
    };
    Err(Error::Invalid(format!(
        "sequence column `{name}` {problem}"
    )))
}

/// The columns of `schema` that a table can have.
pub fn storable(schema: &Schema) -> Schema {
    let is_storable = |field: &&FieldRef| column_problem(field).is_none();
    let columns = schema.fields().iter().filter(is_storable);
    Schema::new(columns.cloned().collect::<Fields>())
}

fn column_problem(field: &Field) -> Option<&'static str> {
    let name = field.name();
    if RESERVED_NAMES.contains(&name.as_str()) {
        return Some("has a name that Lance reserves");
    }
    if name.contains('.') {
        return Some("has a `.` in its name, which Lance does not allow");
    }
    field_problem(field, 1)
}

fn field_problem(field: &Field, depth: usize) -> Option<&'static str> {
    let extension = field.extension_type_name().unwrap_or_default();
    let is_blob = field.metadata().contains_key("lance-encoding:blob");
    if field.name().is_empty() || field.name().contains('`') {
        return Some("has a name that is empty or holds a backtick");
    }
    if is_blob || extension.starts_with("lance.blob") || extension.ends_with(".json") {
        return Some("has Lance's blob or JSON encoding, which memwal cannot write");
    }
    if depth > MAX_TYPE_DEPTH {
        return Some("nests more than 32 deep; declare it as `json`");
    }
    match field.data_type() {
        DataType::Struct(members) => members.iter().find_map(|f| field_problem(f, depth + 1)),
        DataType::List(item) | DataType::LargeList(item) => field_problem(item, depth + 1),
        _ => None,
    }
}

fn validate_key(schema: &Schema, settings: &Settings) -> Result<()> {
    for (index, name) in settings.key.iter().enumerate() {
        let invalid = |problem: &str| Error::Invalid(format!("key column `{name}` {problem}"));
        let field = schema.field_with_name(name);
        let field = field.map_err(|_| invalid("is not one of the columns"))?;
        if settings.key[..index].contains(name) {
            return Err(invalid("is listed twice"));
        }
        let is_plain = matches!(
            field.data_type(),
            DataType::Boolean | DataType::Utf8 | DataType::LargeUtf8
        );
        if !(is_plain || is_binary(field) || field.data_type().is_integer()) {
            return Err(invalid(&format!(
                "is {}, but a key must be an integer, bool, string or binary; use `string`",
                type_name(field)
            )));
        }
        if index == 0 && settings.shards > 1 && is_binary(field) {
            return Err(invalid("is binary, which cannot be sharded; use one shard"));
        }
    }
    Ok(())
}
