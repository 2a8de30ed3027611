//! What a user asks a table to be.

use std::collections::HashMap;

use arrow::datatypes::{Field, FieldRef, Schema};
use serde::{Deserialize, Deserializer, Serialize};

use crate::names::with_source_name;
use crate::types::canonical_field;
use crate::{
    Embed, Error, Expire, IndexDefinition, Origin, Result, Settings, canonical_type, is_inferred,
    parse_type, source_name, stored_field, type_name, validate, with_origin,
};

/// A table definition. What it leaves out takes its default, or on an existing table is kept.
#[derive(Clone, Debug, Default, Deserialize, Serialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Definition {
    #[serde(default)]
    pub columns: Vec<ColumnDefinition>,
    pub key: Option<Vec<String>>,
    pub shards: Option<u32>,
    pub sequence: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub remember_deletes: Option<String>,
    pub indexes: Option<Vec<IndexDefinition>>,
    pub evolve: Option<bool>,
    pub stable_row_ids: Option<bool>,
    pub freshness: Option<String>,
    pub retain: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expire: Option<Expire>,
    /// Publishes Lance's MemWAL index, so that Lance's own LSM readers and writers see the shards.
    pub mem_wal_index: Option<bool>,
    #[serde(skip)]
    pub awaits_key: bool,
    /// The metadata of the Arrow schema. LanceDB keeps its embedding functions there.
    #[serde(skip)]
    pub schema_metadata: HashMap<String, String>,
}

#[derive(Clone, Debug, Deserialize, Serialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ColumnDefinition {
    pub name: String,
    #[serde(rename = "type")]
    pub type_name: String,
    /// True by default, except for a key column.
    pub nullable: Option<bool>,
    /// For a string column: the type whose values it stores, each in one spelling.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub canonical: Option<String>,
    /// The name with dots that rows have for this column.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source_name: Option<String>,
    /// Has the server fill this vector from a text column. A null stops that.
    #[serde(
        default,
        deserialize_with = "present",
        skip_serializing_if = "Option::is_none"
    )]
    #[schemars(with = "Option<Embed>")]
    pub embed: Option<Option<Embed>>,
    /// Stands in for the other fields, which cannot spell every Arrow type, nor its metadata.
    #[serde(skip)]
    exact: Option<Field>,
}

/// Tells a null from an absent field.
fn present<'de, D: Deserializer<'de>>(
    field: D,
) -> std::result::Result<Option<Option<Embed>>, D::Error> {
    Deserialize::deserialize(field).map(Some)
}

impl ColumnDefinition {
    /// Without the id and the metadata that the column has in a table.
    pub fn without_metadata(self) -> Self {
        Self {
            exact: None,
            ..self
        }
    }

    pub fn field(&self) -> Result<Field> {
        if let Some(field) = &self.exact {
            return Ok(field.clone());
        }
        let invalid = |problem| Error::Invalid(format!("column `{}`: {problem}", self.name));
        let field = match &self.canonical {
            None => parse_type(&self.name, &self.type_name),
            Some(held) if self.type_name == "string" => canonical_field(&self.name, held),
            Some(_) => Err("only a string column can have `canonical`".into()),
        };
        let field = with_source_name(field.map_err(invalid)?, self.source_name.as_ref());
        Ok(field.with_nullable(self.nullable.unwrap_or(true)))
    }

    pub fn is_inferred(&self) -> bool {
        self.exact.as_ref().is_some_and(is_inferred)
    }
}

impl Definition {
    /// This definition with the columns of `schema`. Those that it had as embedded stay so.
    pub fn with_columns(mut self, schema: &Schema) -> Self {
        let before = std::mem::take(&mut self.columns);
        let embed_of = |name: &String| {
            before
                .iter()
                .find(|column| column.name == *name)?
                .embed
                .clone()
        };
        let column = |field: &FieldRef| ColumnDefinition {
            name: field.name().clone(),
            type_name: type_name(field),
            nullable: Some(field.is_nullable()),
            canonical: canonical_type(field).as_ref().map(type_name),
            source_name: source_name(field).cloned(),
            embed: embed_of(field.name()),
            exact: Some(Field::clone(field)),
        };
        self.columns = schema.fields().iter().map(column).collect();
        self
    }

    /// This definition, with the other columns of `schema` in exactly their types. `marked` are the
    /// columns that its metadata marks as the key.
    pub fn with_arrow_schema(mut self, schema: &Schema, marked: Vec<String>) -> Result<Self> {
        let key = self.key.take().unwrap_or(marked.clone());
        if !marked.is_empty() && marked != key {
            return Err(Error::Conflict(format!(
                "its key is declared as {key:?}, not {marked:?}"
            )));
        }
        self.schema_metadata = schema.metadata().clone();
        let declared = |field: &FieldRef| {
            let is_nullable = field.is_nullable() && !key.contains(field.name());
            with_origin(stored_field(field), Origin::Declared).with_nullable(is_nullable)
        };
        let schema = Schema::new(schema.fields().iter().map(declared).collect::<Vec<_>>());
        let mut columns = Self::default().with_columns(&schema).columns;
        let is_declared = |name: &str| self.columns.iter().any(|column| column.name == name);
        columns.retain(|column| !is_declared(&column.name));
        self.columns.extend(columns);
        self.key = Some(key);
        Ok(self)
    }

    /// If it has no key, the table will [await one](Settings::awaits_key).
    pub fn awaiting_key(self) -> Self {
        let awaits_key = self.key.as_ref().is_none_or(Vec::is_empty);
        Self { awaits_key, ..self }
    }

    /// Fails unless a table can be created from this alone. Returns its columns.
    pub fn whole_schema(&self) -> Result<Schema> {
        let schema = self.schema()?;
        validate(&schema, &Settings::new(self)?)?;
        Ok(schema)
    }

    /// The schema of a new table, in which no key column is nullable.
    pub fn stored_schema(&self) -> Result<Schema> {
        let declared = self.whole_schema()?;
        let mut fields = Vec::new();
        for (field, column) in declared.fields().iter().zip(&self.columns) {
            let is_key = self.key.iter().flatten().any(|name| name == field.name());
            if is_key && column.nullable == Some(true) {
                let name = field.name();
                return Err(Error::Invalid(format!(
                    "key column `{name}` cannot be nullable"
                )));
            }
            fields.push(Field::clone(field).with_nullable(field.is_nullable() && !is_key));
        }
        Ok(Schema::new_with_metadata(fields, declared.metadata))
    }

    /// Checks what can be checked without the table, and returns the declared columns.
    pub fn schema(&self) -> Result<Schema> {
        Settings::new(self)?;
        let fields: Result<Vec<_>> = self.columns.iter().map(ColumnDefinition::field).collect();
        Ok(Schema::new(fields?).with_metadata(self.schema_metadata.clone()))
    }
}
