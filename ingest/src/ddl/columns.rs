//! Adding, changing and dropping a table's columns and indexes, while it takes writes.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::Schema;
use memwal_schema::Definition;
use memwal_storage::TableName;
use memwal_table::ddl::{Compute, FieldChange};
use memwal_table::{Base, Error as TableError, ddl};
use serde::Deserialize;

use crate::{Ddl, LiveTable, Paused, Result};

/// What is to change about a column, or a member of a struct.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ColumnChange {
    #[serde(alias = "rename")]
    pub name: Option<String>,
    #[serde(rename = "type")]
    pub type_name: Option<String>,
    pub nullable: Option<bool>,
    /// Entries of the field's Arrow metadata. A null removes one.
    pub metadata: HashMap<String, Option<String>>,
    /// Removes the entries that `metadata` does not name.
    pub replace_metadata: bool,
}

impl ColumnChange {
    /// Fails unless the column can change so, as far as that can be told without reading rows.
    pub fn check(&self, base: &Base, column: &str) -> Result<()> {
        if *self == Self::default() {
            let advice = "give the column's new `name`, its new `type`, `nullable` or `metadata`";
            return Err(TableError::Invalid(advice.into()).into());
        }
        ddl::find_field(base, column)?;
        if let Some(name) = self.new_name(column) {
            ddl::check_rename(base, column, name)?;
        }
        if let Some(type_name) = &self.type_name {
            ddl::retyped_column(base, column, type_name)?;
        }
        Ok(self.of_field().check(base, column)?)
    }

    fn new_name(&self, column: &str) -> Option<&str> {
        self.name.as_deref().filter(|name| *name != column)
    }

    fn of_field(&self) -> FieldChange {
        FieldChange {
            nullable: self.nullable,
            metadata: self.metadata.clone(),
            replaces_metadata: self.replace_metadata,
        }
    }
}

impl Ddl {
    /// Adds these columns, with exactly their Arrow types. Every row has nulls in them.
    pub async fn add_null_columns(&self, name: &TableName, columns: &Schema) -> Result<()> {
        let base = self.catalog.latest_table(name).await?.base();
        let definition = Definition::default().with_columns(&ddl::new_columns(&base, columns)?);
        drop(base);
        self.define(name, &definition).await.map(drop)
    }

    /// Writes wait until every row has its values.
    pub async fn add_computed_columns(
        &self,
        name: &TableName,
        compute: Compute<'_>,
    ) -> Result<Arc<LiveTable>> {
        let paused = Paused::new(&self.catalog, self.catalog.table(name).await?).await?;
        ddl::add_computed(paused.table(), compute).await?;
        Ok(self.unpause(paused).await)
    }

    /// Changes a field's type, then what it allows and its metadata, then its name. All are checked first.
    pub async fn change_column(
        &self,
        table: &TableName,
        column: &str,
        change: &ColumnChange,
    ) -> Result<Arc<LiveTable>> {
        let table = self.catalog.table(table).await?;
        change.check(&table.base(), column)?;
        let paused = Paused::new(&self.catalog, table).await?;
        change.check(&paused.base(), column)?;
        if let Some(type_name) = &change.type_name {
            let base = paused.table().refresh().await?;
            change.of_field().check_rows(&base, column).await?;
            ddl::retype_field(paused.table(), column, type_name).await?;
        }
        ddl::change_field(paused.table(), column, &change.of_field()).await?;
        if let Some(name) = change.new_name(column) {
            ddl::rename_column(paused.table(), column, name).await?;
        }
        Ok(self.unpause(paused).await)
    }

    pub async fn drop_columns(
        &self,
        table: &TableName,
        columns: &[String],
    ) -> Result<Arc<LiveTable>> {
        let table = self.catalog.table(table).await?;
        for column in columns {
            ddl::find_field(&table.base(), column)?;
        }
        let paused = Paused::new(&self.catalog, table).await?;
        ddl::drop_columns(paused.table(), columns).await?;
        Ok(self.unpause(paused).await)
    }

    pub async fn drop_index(&self, name: &TableName, index: &str) -> Result<()> {
        let table = self.catalog.table(name).await?;
        ddl::drop_index(table.table(), index).await?;
        self.catalog.placement().announce(name).await;
        Ok(())
    }

    /// Ends a pause in which the columns have changed.
    async fn unpause(&self, paused: Paused) -> Arc<LiveTable> {
        paused.unwidenable.lock().clear();
        let table = paused.resume();
        self.catalog.placement().announce(table.name()).await;
        table
    }
}
