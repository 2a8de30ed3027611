//! How a schema grows to hold new rows.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, StructArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, FieldRef, Fields, Schema};

use crate::types::canonical_field;
use crate::{Error, Result, type_name};

/// `known` plus the fields, nested ones included, that only `seen` has.
pub fn extended(known: &Schema, seen: &Schema) -> Schema {
    Schema::new(extended_fields(known.fields(), seen.fields()))
}

fn extended_fields(known: &Fields, seen: &Fields) -> Fields {
    let grown = known.iter().map(|field| match seen.find(field.name()) {
        Some((_, other)) => extended_field(field, other),
        None => field.clone(),
    });
    let is_new = |field: &&FieldRef| known.find(field.name()).is_none();
    grown.chain(seen.iter().filter(is_new).cloned()).collect()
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
    let is_absent = |name: &&String| inferred.field_with_name(name).is_err();
    if let Some(absent) = key.iter().find(is_absent) {
        return Err(Error::Invalid(format!(
            "no row has a value for the key column `{absent}`"
        )));
    }
    let adjust = |field: &FieldRef| {
        let field = field.as_ref().clone();
        if !key.contains(field.name()) {
            return field;
        }
        if let Ok(canonical) = canonical_field(field.name(), &type_name(&field)) {
            return canonical.with_nullable(false);
        }
        if field.data_type().is_floating() {
            return field.with_data_type(DataType::Int64).with_nullable(false);
        }
        field.with_nullable(false)
    };
    let fields: Fields = inferred.fields().iter().map(adjust).collect();
    Ok(Schema::new(fields))
}
