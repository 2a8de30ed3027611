//! Tables that the options declare, and tables that are created from their first rows.

use std::sync::Arc;

use arrow::datatypes::Schema;
use memwal_schema::{Definition, columns_for_key, extended};
use memwal_storage::TableName;
use memwal_table::{Error as TableError, ddl};

use crate::{Engine, Error, LiveTable, Result};

impl Engine {
    /// Recovers the tables, then applies the declared definitions. It fails if one contradicts its
    /// table; a table that cannot be opened does not keep the others from being served.
    pub async fn start(&self) -> Result<()> {
        self.recover().await?;
        self.declare(
            self.options()
                .tables
                .keys()
                .filter(|_| self.options().role.writes())
                .cloned()
                .collect(),
        )
        .await
    }

    /// Those that storage keeps from being applied are left in `undeclared`.
    pub(crate) async fn declare(&self, names: Vec<TableName>) -> Result<()> {
        for (name, definition) in self
            .options()
            .tables
            .iter()
            .filter(|(name, _)| names.contains(name))
        {
            match self
                .apply_declared(name, definition)
                .await
                .map_err(|error| self.map_to_retryable(error))
            {
                Err(Error::Table(error @ (TableError::Invalid(_) | TableError::Conflict(_)))) => {
                    return Err(TableError::Invalid(format!("[tables.{name}]: {error}")).into());
                }
                Err(error) => {
                    tracing::error!(table = %name, "cannot apply its definition: {error}");
                    self.undeclared
                        .lock()
                        .extend(error.is_transient().then(|| name.clone()));
                }
                Ok(()) => {}
            }
        }
        Ok(())
    }

    async fn apply_declared(&self, name: &TableName, definition: &Definition) -> Result<()> {
        let has_column = |key: &String| definition.columns.iter().any(|column| &column.name == key);
        let is_whole = !definition.columns.is_empty()
            && definition
                .key
                .iter()
                .flatten()
                .chain(&definition.sequence)
                .all(has_column);
        if is_whole
            || self.existing(name).await?.is_some()
            || ddl::is_unmanaged(&self.storage, name).await?
        {
            self.apply(name, definition).await?;
        }
        Ok(())
    }

    pub(crate) async fn existing(&self, name: &TableName) -> Result<Option<Arc<LiveTable>>> {
        match self.table(name).await {
            Err(Error::Table(TableError::NotFound)) => Ok(None),
            found => found.map(Some),
        }
    }

    /// The key that a table will have when its first rows create it.
    pub(crate) fn declared_key(&self, name: &TableName) -> &[String] {
        let declared = self.options().tables.get(name);
        declared
            .and_then(|definition| definition.key.as_deref())
            .unwrap_or_default()
    }

    pub(crate) fn declared_columns(&self, name: &TableName) -> Result<Schema> {
        let declared = self.options().tables.get(name);
        Ok(declared.map_or(Ok(Schema::empty()), Definition::schema)?)
    }

    /// What is declared about the table, plus the columns that only its first rows have.
    pub(crate) fn definition_for(
        &self,
        name: &TableName,
        inferred: &Schema,
        key: &[String],
    ) -> Result<Definition> {
        let key = if key.is_empty() {
            self.declared_key(name)
        } else {
            key
        };
        let mut definition = self.options().tables.get(name).cloned().unwrap_or_default();
        let schema = columns_for_key(&extended(&definition.schema()?, inferred), key)?;
        definition.key = Some(key.to_vec());
        Ok(definition.with_columns(&schema))
    }

    /// Taking on another program's table changes it, so that is done only when asked for by name.
    pub(crate) async fn create_from_rows(
        &self,
        name: &TableName,
        definition: &Definition,
    ) -> Result<(Arc<LiveTable>, bool)> {
        if ddl::is_unmanaged(&self.storage, name).await? {
            let advice =
                "a Lance table of this name exists; PUT a definition with its key to take it on";
            return Err(TableError::Conflict(advice.into()).into());
        }
        self.find_or_create(name, definition).await
    }
}
