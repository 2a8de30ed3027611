//! How Lance writes schemas and column names for its clients.

use arrow::datatypes::{DataType, Field, Fields, Schema};
use lance::arrow::json::JsonSchema;
use lance_core::datatypes::format_field_path;

use memwal_schema::map_children;

use crate::Result;

/// A top-level column as a field path, which is quoted if the name has a dot or the like.
pub fn column_path(name: &str) -> String {
    format_field_path(&[name])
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
