//! Gives SQL a reader for each table that the engine serves and the caller may read.

use std::sync::Arc;

use async_trait::async_trait;
use memwal_ingest::Engine;
use memwal_query::Catalog;
use memwal_storage::TableName;
use memwal_table::Error as TableError;
use memwal_table::snapshot::{Error as ReadError, TableReader};

use crate::auth::Grant;

#[derive(Debug)]
pub(crate) struct Readers {
    pub(crate) engine: Arc<Engine>,
    pub(crate) grant: Arc<Grant>,
}

#[async_trait]
impl Catalog for Readers {
    async fn names(&self) -> memwal_query::Result<Vec<TableName>> {
        let catalog = self.engine.catalog();
        let recovered = catalog.recover().await;
        recovered.map_err(memwal_ingest::Error::into_table_error)?;
        let names = catalog.tables().into_iter().map(|(name, _)| name);
        let readable = names.filter(|name| self.grant.may_read(name.as_str()));
        Ok(readable.collect())
    }

    async fn reader(&self, name: &TableName) -> memwal_query::Result<Option<Arc<TableReader>>> {
        if !self.grant.may_read(name.as_str()) {
            return Err(memwal_query::Error::Forbidden);
        }
        match self.engine.reader(name, None).await {
            Err(ReadError::Table(TableError::NotFound)) => Ok(None),
            found => Ok(found.map(Some)?),
        }
    }
}
