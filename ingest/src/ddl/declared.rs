//! Applies the table definitions in the options, and retries what an outage has held up.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use memwal_schema::Definition;
use memwal_storage::{Backoff, TableName};
use memwal_table::{Error as TableError, ddl};
use parking_lot::Mutex;
use tokio::time::sleep;

use crate::{Ddl, Error, Result};

const INTERVAL: Duration = Duration::from_secs(1);
const MAX_RETRY_WAIT: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub(crate) struct Declarations {
    ddl: Arc<Ddl>,
    /// The tables whose definitions are to be retried after a transient error.
    undeclared: Mutex<Vec<TableName>>,
    /// Only the definitions that the server was started with can end it.
    are_reloaded: AtomicBool,
}

impl Declarations {
    pub(crate) fn new(ddl: Arc<Ddl>) -> Self {
        let undeclared = Mutex::default();
        Self {
            ddl,
            undeclared,
            are_reloaded: false.into(),
        }
    }

    /// If a definition contradicts its table, none is applied, and the old ones stay declared.
    pub(crate) async fn replace(&self, tables: BTreeMap<TableName, Definition>) -> Result<()> {
        let options = self.ddl.catalog.options();
        for (name, definition) in &tables {
            options.check_providers(definition)?;
            if let Ok(Some(table)) = self.ddl.catalog.existing(name).await {
                Ddl::check_alteration(&table.base(), definition)
                    .map_err(|error| contradiction(name, &error))?;
            }
        }
        self.are_reloaded.store(true, Relaxed);
        let before = options.tables.replace(tables);
        self.apply_all()
            .await
            .inspect_err(|_| drop(options.tables.replace(before)))
    }

    /// Fails if a definition contradicts its table.
    pub(crate) async fn apply_all(&self) -> Result<()> {
        let options = self.ddl.catalog.options();
        match options.role.writes() {
            true => {
                self.declare(options.tables.all().into_keys().collect())
                    .await
            }
            false => Ok(()),
        }
    }

    /// Opens and declares the tables that an outage has held up, for as long as the engine serves.
    pub(crate) async fn keep_retrying(&self) -> Result<()> {
        let mut backoff = Backoff::up_to(MAX_RETRY_WAIT);
        loop {
            sleep(INTERVAL).await;
            let mut is_well = true;
            for (name, table) in self.ddl.catalog.tables() {
                if table.is_err_and(|error| error.is_transient()) {
                    is_well &= self.ddl.catalog.table(&name).await.is_ok();
                }
            }
            let undeclared = std::mem::take(&mut *self.undeclared.lock());
            for name in undeclared {
                match self.declare(vec![name]).await {
                    Err(error) if self.are_reloaded.load(Relaxed) => tracing::error!("{error}"),
                    outcome => outcome?,
                }
            }
            is_well &= self.undeclared.lock().is_empty();
            match is_well {
                true => backoff.reset(),
                false => sleep(backoff.failed()).await,
            }
        }
    }

    /// Applies these tables' definitions. One that fails with a transient error is left in `undeclared`.
    async fn declare(&self, names: Vec<TableName>) -> Result<()> {
        for (name, definition) in &self.ddl.catalog.options().tables.all() {
            if !names.contains(name) {
                continue;
            }
            let applied = self.apply_declared(name, definition).await;
            match applied.map_err(|error| self.ddl.catalog.map_to_retryable(error)) {
                Err(Error::Table(error @ (TableError::Invalid(_) | TableError::Conflict(_)))) => {
                    return Err(contradiction(name, &error));
                }
                Err(error) => {
                    tracing::error!(table = %name, "cannot apply its definition: {error}");
                    if error.is_transient() {
                        self.undeclared.lock().push(name.clone());
                    }
                }
                Ok(()) => {}
            }
        }
        Ok(())
    }

    async fn apply_declared(&self, name: &TableName, definition: &Definition) -> Result<()> {
        if is_whole(definition)
            || self.ddl.catalog.existing(name).await?.is_some()
            || ddl::is_unmanaged(self.ddl.catalog.storage(), name).await?
        {
            self.ddl.apply(name, definition).await?;
        }
        Ok(())
    }
}

fn contradiction(name: &TableName, error: &TableError) -> Error {
    TableError::Invalid(format!("[tables.{name}]: {error}")).into()
}

/// Whether the table can be created without waiting for rows to infer columns from.
fn is_whole(definition: &Definition) -> bool {
    let has_column = |name: &String| definition.columns.iter().any(|column| &column.name == name);
    let mut needed = definition.key.iter().flatten().chain(&definition.sequence);
    !definition.columns.is_empty() && needed.all(has_column)
}
