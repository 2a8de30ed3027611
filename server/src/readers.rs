//! Gives the read routes a reader for each table that the engine serves.

use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use memwal_ingest::Engine;
use memwal_query::{Catalog, TableReader};
use memwal_table::{Error as TableError, TableName};
use parking_lot::Mutex;

#[derive(Debug)]
pub(crate) struct Readers {
    engine: Arc<Engine>,
    /// A reader remembers masks and open generations, so it lives as long as its table runs.
    open: Arc<Mutex<HashMap<TableName, Arc<TableReader>>>>,
}

impl Readers {
    pub(crate) fn new(engine: Arc<Engine>) -> Self {
        Self {
            engine,
            open: Arc::default(),
        }
    }

    pub(crate) async fn get(&self, name: &TableName) -> memwal_ingest::Result<Arc<TableReader>> {
        let live = self.engine.table(name).await?;
        live.table().check_running()?;
        let mut open = self.open.lock();
        if let Some(reader) = open
            .get(name)
            .filter(|reader| Arc::ptr_eq(reader.table(), live.table()))
        {
            return Ok(reader.clone());
        }
        let reader = Arc::new(TableReader::new(
            live.table().clone(),
            live.memtables(),
            live.key_index(),
        ));
        open.insert(name.clone(), reader.clone());
        let (table, open) = (live.table().clone(), self.open.clone());
        tokio::spawn(async move {
            table.stopped().await;
            open.lock()
                .retain(|_, reader| !Arc::ptr_eq(reader.table(), &table));
        });
        Ok(reader)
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
