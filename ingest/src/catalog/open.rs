//! Opening and reopening tables. The caller holds the table's name lock, or during recovery all of them.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use futures::{FutureExt, StreamExt, stream};
use memwal_storage::TableName;
use memwal_table::{Error as TableError, Table};

use super::{Catalog, LiveTable, Slot};
use crate::Result;

const TABLES_AT_ONCE: usize = 4;

impl Catalog {
    /// Opens every table; one that fails does not hold up the others. Requests wait meanwhile.
    pub async fn recover(&self) -> Result<()> {
        let is_recovered = || self.is_recovered.load(Ordering::Acquire);
        if is_recovered() {
            return Ok(());
        }
        let _all = self.locks.lock_all().await;
        if !is_recovered() {
            // The error can be ignored: opening each table repeats the check, and is retried if that fails.
            drop(self.check_directory().await);
            self.placement.join().await;
            let names = self.storage.table_names().await?;
            run_all(names.iter().map(|name| self.open(name)).collect()).await;
            self.is_recovered.store(true, Ordering::Release);
        }
        Ok(())
    }

    /// Opens each of these tables, unless it is open with the assignment that it should have.
    pub(crate) async fn reassign(&self, names: &[TableName]) {
        let openings = names.iter().map(|name| self.table_as_assigned(name));
        run_all(openings.collect()).await;
    }

    /// Catches up with a table that another process has created, changed, repaired or dropped.
    pub(crate) async fn reload(&self, name: &TableName) -> Result<()> {
        if let Some(Ok(table)) = self.slot(name)
            && table.alter_by(table.table().refresh()).await.is_ok()
        {
            return Ok(());
        }
        let _name = self.lock_name(name).await?;
        if !matches!(self.slot(name), Some(Ok(table)) if table.table().check_running().is_ok()) {
            drop(self.reopen(name).await);
        }
        Ok(())
    }

    /// Looks the table up, and opens it again if the placement requires that or the last attempt failed
    /// with a non-fatal error.
    pub(crate) async fn find(&self, name: &TableName) -> Slot {
        match self.slot(name) {
            None => self.placement.find_unknown(self, name).await,
            Some(slot) if self.has_moved(&slot) => self.reopen(name).await,
            Some(Err(error)) if !error.is_fatal() => self.open(name).await,
            Some(slot) => slot,
        }
    }

    /// The tables that the placement wants opened again.
    pub(crate) fn moved_tables(&self) -> Vec<TableName> {
        let tables = self.tables.read().clone();
        let moved = tables.into_iter().filter(|(_, slot)| self.has_moved(slot));
        moved.map(|(name, _)| name).collect()
    }

    fn has_moved(&self, slot: &Slot) -> bool {
        match slot {
            Ok(table) => self.placement.must_reopen(table),
            Err(reason) => self.placement.reopens_after(reason),
        }
    }

    /// Opens the table anew, or forgets it if it is gone.
    async fn reopen(&self, name: &TableName) -> Slot {
        let slot = self.slot(name).unwrap_or(Err(TableError::NotFound));
        let state = slot.clone().and_then(|table| table.table().check_running());
        if let Err(TableError::Fenced(_)) = state {
            // The node that fenced us may have a newer membership. Refresh ours, so that we do not
            // reclaim the shard on a stale assignment.
            self.placement.refresh().await?;
        }
        if let Ok(table) = slot {
            table.close(TableError::Resharded).await;
        }
        self.open(name).await
    }

    /// A server that we replace may be opening the table too, and can win a claim. We try again at once,
    /// or it would go on acknowledging writes after we have said that we are ready.
    #[tracing::instrument(name = "open", level = "debug", skip_all, fields(table = %name))]
    pub(crate) async fn open(&self, name: &TableName) -> Slot {
        let mut attempts_left = self.placement.claim_attempts();
        loop {
            attempts_left -= 1;
            let Some(loaded) = self.load(name).await.transpose() else {
                self.set_slot(name, None);
                return Err(TableError::NotFound);
            };
            match self.start(loaded).await {
                Err(TableError::Fenced(_)) if attempts_left > 0 => {}
                started => return self.publish(name, started).await,
            }
        }
    }

    pub(crate) async fn serve(
        &self,
        name: &TableName,
        loaded: memwal_table::Result<Table>,
    ) -> Slot {
        self.publish(name, self.start(loaded).await).await
    }

    async fn load(&self, name: &TableName) -> memwal_table::Result<Option<Table>> {
        let loading = async {
            self.check_directory().await?;
            self.placement.load(name).await
        };
        let crashed = |_| TableError::Damaged("opening it crashed; see the log".into());
        let loaded = AssertUnwindSafe(loading).catch_unwind().await;
        loaded.map_err(crashed).flatten()
    }

    async fn start(&self, loaded: memwal_table::Result<Table>) -> Slot {
        let table = loaded?;
        // A claim succeeds only on top of the epochs that were just loaded. The directory owner and
        // the membership are read after that load, so a newer rightful owner either shows up there or
        // makes the claim fail.
        self.check_directory().await?;
        let assignment = self.placement.assign(&table).await;
        let started = LiveTable::start(table, assignment, &self.resources).await;
        started.map(Arc::new)
    }

    async fn publish(&self, name: &TableName, started: Slot) -> Slot {
        let slot = match started {
            // A fatal error may be another server's doing. A successor deletes the log that we were
            // replaying: report that we were replaced. A predecessor can fence us once: make that
            // retryable.
            Err(error) if error.is_fatal() => self.check_directory().await.and(Err(match error {
                TableError::Fenced(_) => TableError::Storage(
                    "another process changed it while it was being opened".into(),
                ),
                damage => damage,
            })),
            slot => slot,
        };
        if let Err(error) = &slot {
            tracing::error!(table = %name, "cannot open the table: {error}");
        }
        self.set_slot(name, Some(slot.clone()));
        slot
    }
}

async fn run_all(openings: Vec<impl Future>) {
    stream::iter(openings)
        .buffer_unordered(TABLES_AT_ONCE)
        .count()
        .await;
}
