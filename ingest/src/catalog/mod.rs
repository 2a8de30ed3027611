//! The tables that this process has open.
//!
//! An open table's assignment never changes. When shards move, the table is closed and opened again, and
//! claims its newly assigned shards as it would at startup.

mod barrier;
mod live_table;
mod locks;
mod open;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures::future::join_all;
use memwal_storage::{Storage, TableName};
use memwal_table::Error as TableError;
use parking_lot::RwLock;

use crate::placement::Placement;
use crate::resources::Resources;
use crate::{Error, Options, Result, RowPool, TableLease};
use locks::{NameGuard, NameLocks};

pub use barrier::{Entered, Paused};
pub use live_table::{LiveTable, Status, TableState};

/// A table that is being served, or why it could not be opened.
pub(crate) type Slot = memwal_table::Result<Arc<LiveTable>>;

#[derive(Debug)]
pub struct Catalog {
    storage: Storage,
    resources: Resources,
    placement: Arc<dyn Placement>,
    tables: RwLock<BTreeMap<TableName, Slot>>,
    locks: NameLocks,
    is_recovered: AtomicBool,
    is_replaced: AtomicBool,
}

impl Catalog {
    pub(crate) fn new(
        storage: Storage,
        resources: Resources,
        placement: Arc<dyn Placement>,
    ) -> Self {
        Self {
            storage,
            resources,
            placement,
            tables: RwLock::default(),
            locks: NameLocks::default(),
            is_recovered: AtomicBool::new(false),
            is_replaced: AtomicBool::new(false),
        }
    }

    pub fn storage(&self) -> &Storage {
        &self.storage
    }

    pub(crate) fn options(&self) -> &Options {
        &self.resources.options
    }

    pub(crate) fn row_pool(&self) -> &RowPool {
        &self.resources.row_pool
    }

    pub(crate) fn placement(&self) -> &dyn Placement {
        &*self.placement
    }

    /// Every table by name, with the reason if it could not be opened.
    pub fn tables(&self) -> Vec<(TableName, Result<Arc<LiveTable>>)> {
        let tables = self.tables.read();
        tables
            .iter()
            .map(|(name, slot)| (name.clone(), slot.clone().map_err(Into::into)))
            .collect()
    }

    pub async fn table(&self, name: &TableName) -> Result<Arc<LiveTable>> {
        match self.slot(name) {
            Some(Ok(table)) if !self.is_outdated(&table) => Ok(table),
            _ => Box::pin(self.table_as_assigned(name)).await,
        }
    }

    /// Like [`Self::table`], with `None` if there is no such table.
    pub async fn existing(&self, name: &TableName) -> Result<Option<Arc<LiveTable>>> {
        match self.table(name).await {
            Err(Error::Table(TableError::NotFound)) => Ok(None),
            found => found.map(Some),
        }
    }

    /// Like [`Self::table`], with what other processes have committed to it.
    pub async fn latest_table(&self, name: &TableName) -> Result<Arc<LiveTable>> {
        drop(self.table(name).await?.refresh_if_shared().await);
        self.table(name).await
    }

    /// Like [`Self::table`], but with the assignment that the placement gives now.
    pub(crate) async fn table_as_assigned(&self, name: &TableName) -> Result<Arc<LiveTable>> {
        let _name = self.lock_name(name).await?;
        Ok(self.find(name).await?)
    }

    /// What is known under this name, without opening anything.
    pub fn slot(&self, name: &TableName) -> Option<Slot> {
        self.tables.read().get(name).cloned()
    }

    /// `None` forgets the name.
    pub(crate) fn set_slot(&self, name: &TableName, slot: Option<Slot>) {
        match slot {
            Some(slot) => self.tables.write().insert(name.clone(), slot),
            None => self.tables.write().remove(name),
        };
    }

    /// Whether the table has stopped only because this handle on it is out of date.
    pub(crate) fn is_outdated(&self, table: &LiveTable) -> bool {
        let stopped = table.table().check_running();
        stopped.is_err_and(|reason| self.placement.reopens_after(&reason))
    }

    /// Turns a failure that only says that shards have moved into one that the caller may retry.
    pub fn map_to_retryable(&self, error: Error) -> Error {
        match &error {
            Error::Table(reason) if self.placement.reopens_after(reason) => Error::moving(),
            _ => error,
        }
    }

    pub(crate) async fn lock_name(&self, name: &TableName) -> Result<NameGuard<'_>> {
        self.recover().await?;
        Ok(self.locks.lock(name).await)
    }

    /// Takes the table lease, which keeps other nodes off the table. Call it before locking the name.
    async fn lease(&self, name: &TableName) -> Result<Option<TableLease>> {
        if !self.options().role.writes() {
            let advice = "a merger changes no table; ask a writer";
            return Err(TableError::Conflict(advice.into()).into());
        }
        self.placement.lease(name).await
    }

    /// Runs `change` under the table lease and the name lock, then notifies the other processes.
    pub(crate) async fn change_exclusively<T>(
        &self,
        name: &TableName,
        change: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let outcome = {
            let _lease = self.lease(name).await?;
            let _name = self.lock_name(name).await?;
            self.placement.catch_up(self, name).await;
            Box::pin(change).await
        };
        if let Err(error) = self.placement.post_notification().await {
            tracing::debug!(%error, "the others will find out at their next scan");
        }
        self.placement.announce(name).await;
        outcome
    }

    /// Completes a drop that another node left unfinished.
    pub async fn finish_drop(&self, name: &TableName) -> Result<()> {
        self.placement.finish_drop(self, name).await
    }

    /// Whether a later server has taken the data directory over.
    pub fn is_replaced(&self) -> bool {
        self.is_replaced.load(Ordering::Relaxed)
    }

    /// Succeeds while this process may use the data directory. Once it may not, all tables stop.
    pub(crate) async fn check_directory(&self) -> memwal_table::Result<()> {
        let outcome = self.placement.check_directory().await;
        if let Err(reason @ TableError::Fenced(_)) = &outcome {
            self.is_replaced.store(true, Ordering::Relaxed);
            for table in self.open_tables() {
                table.table().stop(reason.clone());
            }
        }
        outcome
    }

    pub(crate) fn open_tables(&self) -> Vec<Arc<LiveTable>> {
        self.tables.read().values().flatten().cloned().collect()
    }

    /// Brings what is acknowledged into the base tables, then stops them. Nothing is lost if the
    /// caller gives up waiting: the next start replays the log.
    pub async fn shut_down(&self) {
        let _all = self.locks.lock_all().await;
        let finishing: Vec<_> = self.open_tables().into_iter().map(finish).collect();
        join_all(finishing).await;
    }
}

async fn finish(table: Arc<LiveTable>) {
    let has_moved = matches!(table.table().check_running(), Err(TableError::Resharded));
    if !has_moved && let Err(error) = table.drain().await {
        tracing::warn!(table = %table.name(), "rows stay in the log until the next start: {error}");
    }
    table.close(TableError::Closed).await;
}
