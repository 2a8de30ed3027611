//! Which schemas a table may have, and how one grows. There is no I/O here.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, StructArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, FieldRef, Fields, Schema};
use memwal_decode::{canonical_field, type_name};

use crate::layout::TOMBSTONE;
use crate::{Error, Result, Settings};

/// Arrow refuses to read back a stream whose types nest about 60 deep, and the log is one.
const MAX_TYPE_DEPTH: usize = 32;

/// `known` plus the fields, nested ones included, that only `seen` has.
pub fn extended(known: &Schema, seen: &Schema) -> Schema {
    Schema::new(extended_fields(known.fields(), seen.fields()))
}

fn extended_fields(known: &Fields, seen: &Fields) -> Fields {
    let grown = known.iter().map(|field| match seen.find(field.name()) {
        Some((_, other)) => extended_field(field, other),
        None => field.clone(),
    });
    let new = seen
        .iter()
        .filter(|field| known.find(field.name()).is_none());
    grown.chain(new.cloned()).collect()
}

fn extended_field(known: &FieldRef, seen: &FieldRef) -> FieldRef {
    use DataType::*;
    let data_type = match (known.data_type(), seen.data_type()) {
        (Struct(known), Struct(seen)) => Struct(extended_fields(known, seen)),
        (List(known), List(seen)) => List(extended_field(known, seen)),
        _ => return known.clone(),
    };
    Arc::new(known.as_ref().clone().with_data_type(data_type))
}

/// `wanted`, which extends and widens `known`, without the changes that none of `rows` needs.
pub fn needed_for(rows: &[RecordBatch], known: &Schema, wanted: &Schema) -> Schema {
    let rows: Vec<ArrayRef> = rows
        .iter()
        .map(|batch| Arc::new(StructArray::from(batch.clone())) as _)
        .collect();
    Schema::new(needed_fields(&rows, known.fields(), wanted.fields()))
}

fn needed_fields(structs: &[ArrayRef], known: &Fields, wanted: &Fields) -> Fields {
    let needed = |wanted: &FieldRef| {
        let members = structs
            .iter()
            .filter_map(|rows| rows.as_struct().column_by_name(wanted.name()));
        let cells: Vec<_> = members.cloned().collect();
        match known.find(wanted.name()) {
            Some((_, known)) => Some(needed_field(&cells, known, wanted)),
            None if cells.iter().all(|cells| cells.null_count() == cells.len()) => None,
            None => Some(wanted.clone()),
        }
    };
    wanted.iter().filter_map(needed).collect()
}

fn needed_field(cells: &[ArrayRef], known: &FieldRef, wanted: &FieldRef) -> FieldRef {
    use DataType::*;
    let survives_narrowing = |cells: &ArrayRef| {
        let back =
            cast(cells, known.data_type()).and_then(|narrow| cast(&narrow, cells.data_type()));
        back.is_ok_and(|back| &back == cells)
    };
    let data_type = match (known.data_type(), wanted.data_type()) {
        (same, to) if same == to => return known.clone(),
        (Struct(known), Struct(wanted)) => Struct(needed_fields(cells, known, wanted)),
        (List(known), List(wanted)) => {
            let items: Vec<_> = cells
                .iter()
                .map(|lists| lists.as_list::<i32>().values().clone())
                .collect();
            List(needed_field(&items, known, wanted))
        }
        _ if cells.iter().all(survives_narrowing) => return known.clone(),
        (_, wider) => wider.clone(),
    };
    Arc::new(Field::clone(known).with_data_type(data_type))
}

/// Adjusts inferred columns to serve a key. Key columns become non-null, and one of a type that
/// Lance does not allow in a key (a date, a time or a decimal) becomes its canonical string. A
/// float becomes an integer, which takes `2.0` and rejects the row with `2.5`.
pub fn columns_for_key(inferred: &Schema, key: &[String]) -> Result<Schema> {
    if let Some(absent) = key
        .iter()
        .find(|name| inferred.field_with_name(name).is_err())
    {
        return Err(Error::Invalid(format!(
            "no row has a value for the key column `{absent}`"
        )));
    }
    let adjust = |field: &FieldRef| {
        let field = field.as_ref().clone();
        if !key.contains(field.name()) {
            return field;
        }
        let data_type = field.data_type();
        if let Ok(canonical) = canonical_field(field.name(), &type_name(&field)) {
            return canonical.with_nullable(false);
        }
        if data_type.is_floating() {
            return field.with_data_type(DataType::Int64).with_nullable(false);
        }
        field.with_nullable(false)
    };
    Ok(Schema::new(
        inferred.fields().iter().map(adjust).collect::<Vec<_>>(),
    ))
}

pub(crate) fn is_binary(field: &Field) -> bool {
    matches!(field.data_type(), DataType::Binary | DataType::LargeBinary)
}

pub(crate) fn validate(schema: &Schema, settings: &Settings) -> Result<()> {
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
    crate::index::validate(&settings.indexes, schema)?;
    validate_key(schema, settings)?;
    validate_sequence(schema, settings)
}

pub(crate) fn validate_sequence(schema: &Schema, settings: &Settings) -> Result<()> {
    let Some(name) = &settings.sequence else {
        return Ok(());
    };
    let problem = match schema.field_with_name(name).map(Field::data_type) {
        Err(_) => "is not one of the columns",
        _ if settings.key.is_empty() => "needs a table with a key",
        _ if settings.key.contains(name) => "is a part of the key",
        Ok(
            DataType::Date32
            | DataType::Timestamp(..)
            | DataType::Decimal128(..)
            | DataType::Float32
            | DataType::Float64,
        ) => return Ok(()),
        Ok(integer) if integer.is_integer() => return Ok(()),
        Ok(_) => "must be a number, a date or a timestamp",
    };
    Err(Error::Invalid(format!(
        "sequence column `{name}` {problem}"
    )))
}

/// The columns of `schema` that a table can have.
pub fn storable(schema: &Schema) -> Schema {
    let columns = schema
        .fields()
        .iter()
        .filter(|field| column_problem(field).is_none());
    Schema::new(columns.cloned().collect::<Fields>())
}

fn column_problem(field: &Field) -> Option<&'static str> {
    let name = field.name();
    if name == TOMBSTONE || lance_core::is_system_column(name) {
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
