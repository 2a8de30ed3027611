//! Which schemas a table may have.

use std::collections::HashSet;

use arrow::array::timezone::Tz;
use arrow::datatypes::{DataType, Field, Schema};

use crate::types::stored::fits_fixed_list;
use crate::{
    Error, Result, Settings, children, contains, is_any_blob, is_blob_bytes, is_lance_json,
    type_name, validate_indexes,
};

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
    validate_roles(schema, settings)
}

/// Checks the columns to which the settings give a role: the sequence, the expiry and the embedded ones.
pub fn validate_roles(schema: &Schema, settings: &Settings) -> Result<()> {
    for (name, embed) in &settings.embedded {
        embed.check(name, schema)?;
    }
    if let Some(expiry) = &settings.expiry {
        expiry.check(schema)?;
    }
    validate_sequence(schema, settings)
}

fn validate_sequence(schema: &Schema, settings: &Settings) -> Result<()> {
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

/// Whether a table can have a column for this field of its rows.
pub fn is_storable(field: &Field) -> bool {
    column_problem(&field.clone().with_name(field.name().replace('.', "_"))).is_none()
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
    use DataType::*;
    if field.name().is_empty() || field.name().contains('`') {
        return Some("has a name that is empty or holds a backtick");
    }
    if depth > MAX_TYPE_DEPTH {
        return Some("nests more than 32 deep; declare it as `json`");
    }
    match field.data_type() {
        Union(..) => Some("holds a union, which Lance does not store"),
        Struct(members) if members.is_empty() => Some("holds a struct without fields"),
        Timestamp(_, Some(zone)) if zone.parse::<Tz>().is_err() => Some("has an unknown time zone"),
        Map(entries, _) if contains(entries, is_any_blob) => {
            Some("has a blob within a map, which Lance does not store; use a list of structs")
        }
        FixedSizeList(item, _) if !fits_fixed_list(item) => Some(
            "is an array of items that vary in width, which Lance cannot read back; use a list",
        ),
        _ => children(field)
            .iter()
            .find_map(|child| field_problem(child, depth + 1)),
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
        if !can_be_key(field) {
            return Err(invalid(&format!(
                "is {}, but a key must be an integer, bool, string, binary, UUID, decimal, date or time; use `string`",
                type_name(field)
            )));
        }
        if index == 0 && settings.shards > 1 && is_binary(field) {
            return Err(invalid("is binary, which cannot be sharded; use one shard"));
        }
    }
    Ok(())
}

fn can_be_key(field: &Field) -> bool {
    use DataType::*;
    match field.data_type() {
        _ if is_blob_bytes(field) || is_lance_json(field) => false,
        Boolean | Utf8 | LargeUtf8 | Binary | LargeBinary | FixedSizeBinary(_) => true,
        other => other.is_primitive() && !other.is_floating(),
    }
}
