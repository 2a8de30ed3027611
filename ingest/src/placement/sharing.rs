//! An engine beside others on one data directory: which tables it has open, and with what duty.
//!
//! An open table's duty never changes. When shards move, the table is closed and opened again, and
//! claims what is now its own as a server that starts would.

use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};
use memwal_storage::{ChangeNotifications, TableName};
use memwal_table::{Error as TableError, Table, ddl};
use tokio::time::{Instant, sleep, timeout};

use super::cluster::{Assignment, Membership, Role, TableLease};
use crate::engine::{Slot, TABLES_AT_ONCE};
use crate::{Engine, Error, LiveTable, Result};

const INTERVAL: Duration = Duration::from_secs(1);
/// A table is found after this long even if its creator died before it could post.
const MAX_SCAN_INTERVAL: Duration = Duration::from_secs(60);

impl Engine {
    /// `None` outside a cluster.
    pub fn membership(&self) -> Option<Arc<Membership>> {
        self.cluster
            .as_ref()
            .map(|cluster| cluster.membership().borrow().clone())
    }

    /// Whether the engine counts on other processes.
    pub(crate) fn is_shared(&self) -> bool {
        self.cluster.is_some() || self.options().role != Role::All
    }

    /// Whether others create, change and drop tables. If not, the directory is this engine's.
    pub(crate) fn is_one_of_many(&self) -> bool {
        self.cluster.is_some() || !self.options().role.writes()
    }

    /// Whether the table has stopped only because this handle on it is out of date.
    pub(crate) fn is_outdated(&self, table: &LiveTable) -> bool {
        match table.table().check_running() {
            Err(TableError::Resharded) => true,
            Err(TableError::Fenced(_)) => self.is_one_of_many(),
            _ => false,
        }
    }

    pub(crate) fn assignment(&self, table: &Table) -> Assignment {
        let shards = table.shards().len();
        match self.membership() {
            Some(membership) => membership.assignment(table.name(), shards),
            None => Assignment::of_role(self.options().role, shards),
        }
    }

    /// While the API server is down, the last roster will do.
    pub(crate) async fn freshen_membership(&self) {
        if let Some(cluster) = &self.cluster {
            drop(timeout(INTERVAL, cluster.refresh()).await);
        }
    }

    pub(crate) fn must_reopen(&self, table: &LiveTable) -> bool {
        let has_other_assignment = || {
            table.table().check_running().is_ok()
                && table.assignment != self.assignment(table.table())
        };
        self.is_one_of_many() && (self.is_outdated(table) || has_other_assignment())
    }

    /// Like [`Self::table`], but with the duty that the roster gives now.
    pub(crate) async fn table_as_assigned(&self, name: &TableName) -> Result<Arc<LiveTable>> {
        let _name = self.lock_name(name).await?;
        Ok(self.find(name).await?)
    }

    /// Keeps other nodes from the table, for a change that needs all of it. Call it before its
    /// name is locked.
    pub(crate) async fn lease_table(&self, name: &TableName) -> Result<Option<TableLease>> {
        if !self.options().role.writes() {
            return Err(
                TableError::Conflict("a merger changes no table; ask a writer".into()).into(),
            );
        }
        match &self.cluster {
            Some(cluster) => cluster.lease_table(name).await.map(Some),
            None => Ok(None),
        }
    }

    /// Opens the table anew, or forgets it if it is gone. Its name must be locked.
    pub(crate) async fn reopen(&self, name: &TableName) -> Slot {
        if let Some(Ok(table)) = self.slot(name) {
            if let (Some(cluster), Err(TableError::Fenced(_))) =
                (&self.cluster, table.table().check_running())
            {
                // Whoever fenced us may know more, and we must not take the shard back on old news.
                cluster.refresh().await.map_err(Error::into_table_error)?;
            }
            table.close(TableError::Resharded).await;
        }
        self.open(name).await
    }

    /// Only the process that may drop a table may finish a drop, or a creation that is under way.
    pub(crate) async fn load(&self, name: &TableName) -> memwal_table::Result<Option<Table>> {
        if !self.is_one_of_many() {
            return Table::open(&self.storage, name).await;
        }
        let mut table = Table::peek(&self.storage, name).await?;
        let id = table.as_ref().map(|table| table.base().settings().id);
        if self.note_table_id(name, id) {
            self.storage.forget_cached();
            table = Table::peek(&self.storage, name).await?;
        }
        match table {
            Some(table) if table.base().needs_upgrade() => {
                Table::open_beside_others(&self.storage, name).await
            }
            table => Ok(table),
        }
    }

    /// Returns whether the name was another table's, of which Lance may have files cached.
    pub(crate) fn note_table_id(&self, name: &TableName, id: Option<uuid::Uuid>) -> bool {
        let mut ids = self.table_ids.lock();
        let before = match id {
            Some(id) => ids.insert(name.clone(), id),
            None => ids.remove(name),
        };
        before.is_some() && before != id
    }

    /// Catches up with a table that another process has created, changed, mended or dropped.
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

    /// Says that a table was created, mended or dropped.
    pub(crate) async fn post_news(&self) {
        let notifications = ChangeNotifications::new(&self.storage);
        let post = async {
            if self.has_company().await? {
                notifications.post().await?;
            }
            Ok::<_, TableError>(())
        };
        if let Err(error) = post.await {
            tracing::debug!(%error, "the others will find out at their next scan");
        }
    }

    /// Ends a drop that its node did not live to end. A server on its own does so when it opens the table.
    pub(crate) async fn finish_drop(&self, name: &TableName) -> Result<()> {
        if self.cluster.is_some()
            && self.options().role.writes()
            && ddl::is_being_dropped(&self.storage, name).await?
        {
            self.change_catalog(name, async {
                Ok(Table::open(&self.storage, name).await.map(drop)?)
            })
            .await?;
        }
        Ok(())
    }

    /// Among many nodes, to be fenced is routine, and no reason to give up.
    pub(crate) fn map_to_retryable(&self, error: Error) -> Error {
        match error {
            Error::Table(TableError::Fenced(_)) if self.is_one_of_many() => Error::moving(),
            other => other,
        }
    }

    /// A server that does everything itself may still have a merger beside it.
    async fn has_company(&self) -> memwal_table::Result<bool> {
        Ok(self.is_shared()
            || ChangeNotifications::new(&self.storage)
                .read()
                .await?
                .is_some())
    }

    /// Runs for as long as the engine serves.
    pub(crate) async fn follow_the_others(&self) {
        let notifications = ChangeNotifications::new(&self.storage);
        let mut membership = self.cluster.as_ref().map(|cluster| cluster.membership());
        let (mut known, mut scan_at) = (None, Instant::now());
        loop {
            let mut tables = self.tables();
            tables.retain(|(_, slot)| slot.as_ref().is_ok_and(|table| self.must_reopen(table)));
            self.reopen_each(&tables.into_iter().map(|(name, _)| name).collect::<Vec<_>>())
                .await;
            match notifications.read().await {
                Ok(None) => drop(notifications.post().await),
                Ok(news) => {
                    let is_due = news != known || Instant::now() >= scan_at;
                    if is_due && self.scan(news != known).await.is_ok() {
                        (known, scan_at) = (news, Instant::now() + MAX_SCAN_INTERVAL);
                    }
                }
                Err(error) => tracing::debug!(%error, "could not read the bulletin"),
            }
            match &mut membership {
                Some(membership) if membership.has_changed().is_ok() => {
                    // A node may have died before it could post.
                    if timeout(INTERVAL, membership.changed()).await.is_ok() {
                        scan_at = Instant::now();
                    }
                }
                _ => sleep(INTERVAL).await,
            }
        }
    }

    /// Opens the tables that are new. After news, also those that had stopped.
    async fn scan(&self, is_news: bool) -> Result<()> {
        let mut names = self.storage.table_names().await?;
        names.retain(|name| self.slot(name).is_none());
        self.reopen_each(&names).await;
        let leased = self.membership().unwrap_or_default().leased.clone();
        for name in names
            .iter()
            .filter(|name| self.slot(name).is_none() && !leased.contains_key(name))
        {
            self.finish_drop(name).await?;
        }
        for (name, slot) in self.tables().into_iter().filter(|_| is_news) {
            match slot {
                Ok(table) if table.table().check_running().is_ok() => table.look_for_requests(),
                _ => self.reload(&name).await?,
            }
        }
        Ok(())
    }

    async fn reopen_each(&self, names: &[TableName]) {
        let opening: Vec<_> = names
            .iter()
            .map(|name| self.table_as_assigned(name))
            .collect();
        stream::iter(opening)
            .buffer_unordered(TABLES_AT_ONCE)
            .count()
            .await;
    }
}
