//! How Lance writes schemas and column names for its clients.

use arrow::datatypes::{DataType, Field, Fields, Schema};
use lance::arrow::json::{JsonDataType, JsonSchema};
use lance_core::datatypes::{format_field_path, parse_field_path};

use memwal_schema::{FieldPath, map_children};

use crate::{Base, Error, Result};

/// The field that `dotted` names as Lance's path, in which a name with a dot or the like is quoted.
pub fn field_path(base: &Base, dotted: &str) -> String {
    match FieldPath::find(base.layout().columns(), dotted) {
        Some((path, _)) => {
            format_field_path(&path.0.iter().map(String::as_str).collect::<Vec<_>>())
        }
        None => format_field_path(&[dotted]),
    }
}

/// The inverse of [`field_path`].
pub fn dotted_name(path: &str) -> Result<String> {
    Ok(parse_field_path(path)?.join("."))
}

/// Reads a type in the form that [`schema_as_json`] gives it.
pub fn type_from_json(json: serde_json::Value) -> Result<DataType> {
    let spelled: JsonDataType =
        serde_json::from_value(json).map_err(|error| Error::Invalid(error.to_string()))?;
    Ok(DataType::try_from(&spelled)?)
}

/// This form has no map, so a map is given as the list of its entries.
pub fn schema_as_json(schema: &Schema) -> Result<serde_json::Value> {
    fn without_maps(field: &Field) -> Field {
        let field = map_children(field, without_maps);
        match field.data_type().clone() {
            DataType::Map(entries, _) => field.with_data_type(DataType::List(entries)),
            _ => field,
        }
    }
    let fields: Fields = schema
        .fields()
        .iter()
        .map(|field| without_maps(field))
        .collect();
    let schema = Schema::new_with_metadata(fields, schema.metadata().clone());
    Ok(serde_json::json!(JsonSchema::try_from(&schema)?))
}
