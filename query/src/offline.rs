//! SQL on storage alone, beside a running server or without one.

use std::sync::Arc;

use async_trait::async_trait;
use memwal_storage::{Storage, TableName};
use memwal_table::Table;
use memwal_table::snapshot::{TableReader, open_offline};

use crate::{Catalog, Result};

/// The tables of a data directory. Each read of one opens it anew, and replays its logs' tails.
#[derive(Debug)]
pub struct StorageCatalog(pub Storage);

#[async_trait]
impl Catalog for StorageCatalog {
    async fn names(&self) -> Result<Vec<TableName>> {
        let mut names = Vec::new();
        for name in self.0.table_names().await? {
            // One that cannot be opened is listed, and fails when it is read.
            if !matches!(Table::peek(&self.0, &name).await, Ok(None)) {
                names.push(name);
            }
        }
        Ok(names)
    }

    async fn reader(&self, name: &TableName) -> Result<Option<Arc<TableReader>>> {
        Ok(open_offline(&self.0, name).await?.map(Arc::new))
    }
}
