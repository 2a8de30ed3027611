//! Converts between Lance's schemas and the Arrow schemas of rows in memory. There is no I/O here.
//!
//! Two types differ between them. Lance's JSON is binary in a file and text in memory. A blob has one
//! struct in the manifest, and another, [`blob_field`], in memory.

use arrow::datatypes::{DataType, Field, Fields, Schema};
use lance::dataset::mem_wal::arrow_schema_with_field_ids;
use lance_arrow::json::{arrow_json_to_lance_json, lance_json_to_arrow_json};
use lance_core::datatypes::{Field as LanceField, Schema as LanceSchema};
use memwal_schema::{
    FIELD_ID_KEY, blob_bytes_field, blob_field, contains, is_any_blob, is_blob, map_children,
};

use crate::Result;

/// On a blob in memory: the field ids of the members that it has in the manifest.
const BLOB_MEMBERS_KEY: &str = "memwal:blob_members";

/// The columns in memory, with their field ids.
pub(crate) fn columns_of(schema: &LanceSchema) -> Schema {
    let stored = arrow_schema_with_field_ids(schema);
    let columns = stored.fields().iter().map(|field| in_memory(field));
    Schema::new(columns.collect::<Fields>())
}

fn in_memory(stored: &Field) -> Field {
    match stored.data_type() {
        DataType::Struct(members) if is_blob(stored) => {
            let ids = members
                .iter()
                .filter_map(|member| member.metadata().get(FIELD_ID_KEY));
            let mut blob = stored
                .clone()
                .with_data_type(blob_field("").data_type().clone());
            let ids = ids.cloned().collect::<Vec<_>>().join(",");
            blob.metadata_mut().insert(BLOB_MEMBERS_KEY.into(), ids);
            blob
        }
        _ if contains(stored, is_blob) => map_children(stored, in_memory),
        _ => lance_json_to_arrow_json(stored),
    }
}

/// The columns as readers see them: without field ids, and each blob as its bytes.
pub(crate) fn plain_columns_of(schema: &LanceSchema) -> Schema {
    let stored = Schema::from(schema);
    let columns = stored.fields().iter().map(|field| plain(field));
    Schema::new_with_metadata(columns.collect::<Fields>(), stored.metadata.clone())
}

fn plain(stored: &Field) -> Field {
    match stored {
        blob if is_any_blob(blob) => {
            blob_bytes_field(blob.name()).with_nullable(blob.is_nullable())
        }
        _ if contains(stored, is_any_blob) => map_children(stored, plain),
        _ => lance_json_to_arrow_json(stored),
    }
}

/// The columns as Lance's file writer takes them.
pub(crate) fn file_columns_of(schema: &LanceSchema) -> Schema {
    let columns = columns_of(schema);
    let in_file = columns
        .fields()
        .iter()
        .map(|field| arrow_json_to_lance_json(field));
    Schema::new(in_file.collect::<Fields>())
}

/// The reverse of [`columns_of`]. Fields without an id get one.
pub(crate) fn to_lance(columns: &Schema) -> Result<LanceSchema> {
    let fields: Fields = columns
        .fields()
        .iter()
        .map(|field| in_manifest(field))
        .collect();
    Ok(LanceSchema::try_from(&Schema::new_with_metadata(
        fields,
        columns.metadata().clone(),
    ))?)
}

pub(crate) fn to_lance_field(column: &Field) -> Result<LanceField> {
    Ok(LanceField::try_from(&in_manifest(column))?)
}

fn in_manifest(column: &Field) -> Field {
    use DataType::*;
    if !contains(column, is_blob) {
        return arrow_json_to_lance_json(column);
    }
    if !is_blob(column) {
        return map_children(column, in_manifest);
    }
    let mut blob = column.clone();
    let members = [
        ("data", LargeBinary),
        ("uri", Utf8),
        ("position", UInt64),
        ("size", UInt64),
    ];
    let members = members.map(|(name, data_type)| Field::new(name, data_type, true));
    let members: Fields = match blob.metadata_mut().remove(BLOB_MEMBERS_KEY) {
        None => members.into_iter().collect(),
        Some(ids) => {
            let with_id = |(member, id): (Field, &str)| {
                member.with_metadata([(FIELD_ID_KEY.into(), id.into())].into())
            };
            members
                .into_iter()
                .zip(ids.split(','))
                .map(with_id)
                .collect()
        }
    };
    blob.with_data_type(Struct(members))
}

pub(crate) fn without_ids(field: &Field) -> Field {
    let mut field = map_children(field, without_ids);
    field
        .metadata_mut()
        .retain(|key, _| ![FIELD_ID_KEY, BLOB_MEMBERS_KEY].contains(&key.as_str()));
    field
}
