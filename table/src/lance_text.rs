//! How Lance writes schemas and column names for its clients.

use arrow::datatypes::Schema;
use lance::arrow::json::JsonSchema;
use lance_core::datatypes::format_field_path;

use crate::Result;

/// A top-level column as a field path, which is quoted if the name has a dot or the like.
pub fn column_path(name: &str) -> String {
    format_field_path(&[name])
}

pub fn schema_as_json(schema: &Schema) -> Result<serde_json::Value> {
    Ok(serde_json::json!(JsonSchema::try_from(schema)?))
}
