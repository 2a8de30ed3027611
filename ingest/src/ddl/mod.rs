//! Creating, changing and dropping tables while they take writes.

mod alter;
mod checkpoint;
mod columns;
mod declared;

use std::sync::Arc;

use arrow::array::RecordBatch;
use memwal_schema::Definition;
use memwal_storage::TableName;
use memwal_table::{Error as TableError, Table, ddl};

use crate::{Catalog, LiveTable, Result};

pub use checkpoint::Checkpoint;
pub use columns::ColumnChange;
pub(crate) use declared::Declarations;

#[derive(Debug)]
pub struct Ddl {
    catalog: Arc<Catalog>,
}

impl Ddl {
    pub(crate) fn new(catalog: Arc<Catalog>) -> Self {
        Self { catalog }
    }

    /// Creates the table or applies the definition to it. Returns whether it was created.
    pub async fn define(
        &self,
        name: &TableName,
        definition: &Definition,
    ) -> Result<(Arc<LiveTable>, bool)> {
        self.catalog.options().check_providers(definition)?;
        ddl::check_index_columns(self.catalog.storage(), name, definition).await?;
        self.apply(name, definition).await
    }

    /// Like [`Self::define`], but an index may wait for a column that rows will add.
    async fn apply(
        &self,
        name: &TableName,
        definition: &Definition,
    ) -> Result<(Arc<LiveTable>, bool)> {
        let (table, created) = self.find_or_create(name, definition, None).await?;
        if created {
            return Ok((table, true));
        }
        let altered = self.alter(table, definition).await;
        self.catalog.placement().announce(name).await;
        Ok((altered?, false))
    }

    /// Creates the table unless it exists. Refuses an unmanaged Lance table: adopting one changes it, so
    /// that takes an explicit definition.
    pub async fn create_from_rows(
        &self,
        name: &TableName,
        definition: &Definition,
    ) -> Result<(Arc<LiveTable>, bool)> {
        self.create_new(name, definition, None).await
    }

    /// Like [`Self::create_from_rows`]. A table that it creates has `rows` in its first version.
    pub(crate) async fn create_new(
        &self,
        name: &TableName,
        definition: &Definition,
        rows: Option<&[RecordBatch]>,
    ) -> Result<(Arc<LiveTable>, bool)> {
        if ddl::is_unmanaged(self.catalog.storage(), name).await? {
            let advice =
                "a Lance table of this name exists; PUT a definition with its key to take it on";
            return Err(TableError::Conflict(advice.into()).into());
        }
        self.find_or_create(name, definition, rows).await
    }

    async fn find_or_create(
        &self,
        name: &TableName,
        definition: &Definition,
        rows: Option<&[RecordBatch]>,
    ) -> Result<(Arc<LiveTable>, bool)> {
        if let Some(table) = self.catalog.existing(name).await? {
            return Ok((table, false));
        }
        let create = async {
            match self.catalog.find(name).await {
                Err(TableError::NotFound) => {}
                found => return Ok((found?, false)),
            }
            let table =
                ddl::create_with_rows(self.catalog.storage(), name, definition, rows).await?;
            Ok((self.catalog.serve(name, Ok(table)).await?, true))
        };
        self.catalog.change_exclusively(name, create).await
    }

    /// Opens a stopped table again. If it was restored to an old version, it goes on from there.
    pub async fn accept_restore(&self, name: &TableName) -> Result<Arc<LiveTable>> {
        let catalog = &self.catalog;
        let resume = async {
            catalog.check_directory().await?;
            if let Ok(table) = catalog.slot(name).ok_or(TableError::NotFound)? {
                let refreshed = table.table().refresh().await;
                match refreshed.and(table.table().check_running()) {
                    Err(reason @ TableError::Damaged(_)) => table.close(reason).await,
                    other => return Ok(other.map(|()| table)?),
                }
            }
            catalog.storage().forget_cached();
            if let Some(table) = Table::open(catalog.storage(), name).await? {
                ddl::accept_restore(&table).await?;
            }
            Ok(catalog.open(name).await?)
        };
        catalog.change_exclusively(name, resume).await
    }

    pub async fn drop_table(&self, name: &TableName) -> Result<()> {
        let catalog = &self.catalog;
        let remove = async {
            catalog.check_directory().await?;
            let slot = catalog.slot(name);
            if slot.is_none() && !ddl::is_being_dropped(catalog.storage(), name).await? {
                return Err(TableError::NotFound.into());
            }
            if let Some(Ok(table)) = slot {
                if let Err(moved @ TableError::Fenced(_)) = table.table().check_running() {
                    return Err(moved.into());
                }
                table.close(TableError::NotFound).await;
            }
            let dropped = ddl::drop_table(catalog.storage(), name).await;
            catalog.set_slot(name, dropped.clone().err().map(Err));
            Ok(dropped?)
        };
        catalog.change_exclusively(name, remove).await
    }
}
