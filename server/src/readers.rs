//! Gives the read routes a reader for each table that the engine serves.

use std::sync::Arc;

use async_trait::async_trait;
use memwal_ingest::Engine;
use memwal_query::{Catalog, TableReader};
use memwal_table::{Error as TableError, TableName};

#[derive(Debug)]
pub(crate) struct Readers {
    engine: Arc<Engine>,
}

impl Readers {
    pub(crate) fn new(engine: Arc<Engine>) -> Self {
        Self { engine }
    }

    pub(crate) async fn get(&self, name: &TableName) -> memwal_ingest::Result<Arc<TableReader>> {
        let live = self.engine.table(name).await?;
        match live.table().check_running() {
            Ok(()) | Err(TableError::Resharded) => Ok(live.reader().clone()),
            Err(error) => Err(error.into()),
        }
    }
}

#[async_trait]
impl Catalog for Readers {
    async fn names(&self) -> memwal_query::Result<Vec<TableName>> {
        self.engine.recover().await.map_err(table_error)?;
        Ok(self
            .engine
            .tables()
            .into_iter()
            .map(|(name, _)| name)
            .collect())
    }

    async fn reader(&self, name: &TableName) -> memwal_query::Result<Option<Arc<TableReader>>> {
        match self.get(name).await.map_err(table_error) {
            Err(TableError::NotFound) => Ok(None),
            found => Ok(Some(found?)),
        }
    }
}

fn table_error(error: memwal_ingest::Error) -> TableError {
    match error {
        memwal_ingest::Error::Table(error) => error,
        other => TableError::Storage(other.to_string()),
    }
}
