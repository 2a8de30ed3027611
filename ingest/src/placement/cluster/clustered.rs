//! The placement of a node: it has the shards that the membership assigns to it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use memwal_storage::{ChangeNotifications, Storage, TableName};
use memwal_table::{Error as TableError, Fingerprint, Table, ddl};
use parking_lot::Mutex;
use tokio::time::timeout;
use uuid::Uuid;

use super::forward::Forwarder;
use super::wire::{Reply, Task};
use super::{Cluster, Membership, Role, TableLease, answer, discovery, forward};
use crate::catalog::Slot;
use crate::dedup::idempotency::IdempotencyRecord;
use crate::dedup::offsets::AppliedOffsets;
use crate::placement::{Assignment, DirectoryOwner, Placement, ShardAccess};
use crate::shard_writer::{Applied, Origin};
use crate::write::ShardBatch;
use crate::{Catalog, Entered, Error, LiveTable, Reservation, Result};

/// If refreshing the membership takes longer than this, the last known one is used.
const MAX_REFRESH_TIME: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(crate) struct Clustered {
    storage: Storage,
    cluster: Arc<dyn Cluster>,
    role: Role,
    owner: DirectoryOwner,
    /// The id that each name's table had when it was last loaded.
    table_ids: Mutex<BTreeMap<TableName, Uuid>>,
}

impl Clustered {
    pub(crate) fn new(storage: &Storage, cluster: Arc<dyn Cluster>, role: Role) -> Self {
        Self {
            storage: storage.clone(),
            cluster,
            role,
            owner: DirectoryOwner::new(storage),
            table_ids: Mutex::default(),
        }
    }

    pub(crate) fn membership(&self) -> Arc<Membership> {
        self.cluster.membership().borrow().clone()
    }

    pub(crate) async fn answer(
        &self,
        catalog: &Catalog,
        call: Bytes,
        memory: Reservation,
    ) -> Result<Vec<u8>> {
        answer::answer(catalog, &*self.cluster, call, memory).await
    }

    fn assignment(&self, table: &Table) -> Assignment {
        self.membership()
            .assignment(table.name(), table.shards().len())
    }

    /// Records the table's id. Returns whether the name had another before, whose files Lance may have
    /// cached.
    fn note_table_id(&self, name: &TableName, id: Option<Uuid>) -> bool {
        let mut ids = self.table_ids.lock();
        let before = match id {
            Some(id) => ids.insert(name.clone(), id),
            None => ids.remove(name),
        };
        before.is_some() && before != id
    }

    fn forwarder<'a>(&'a self, catalog: &'a Catalog) -> Forwarder<'a> {
        Forwarder {
            catalog,
            cluster: &*self.cluster,
        }
    }

    /// Gives the same task, which has no rows, to each of these shards.
    async fn ask(
        &self,
        catalog: &Catalog,
        table: &LiveTable,
        shards: Vec<usize>,
        task: Task,
    ) -> Result<Vec<Reply>> {
        let with_task = |shard| (ShardBatch::empty(shard), task.clone());
        let tasks = shards.into_iter().map(with_task).collect();
        let fingerprint = Fingerprint::of(&table.base());
        let (forwarder, memory) = (self.forwarder(catalog), Reservation::default());
        forwarder.route(table, fingerprint, tasks, memory).await
    }
}

#[async_trait]
impl Placement for Clustered {
    /// Takes directory ownership, so that a standalone server that is still running sees that it is replaced.
    async fn join(&self) {
        if self.role.writes() {
            drop(self.owner.check().await);
        }
    }

    async fn follow(&self, catalog: &Catalog) {
        discovery::run(catalog, &*self.cluster).await;
    }

    async fn refresh(&self) -> memwal_table::Result<()> {
        let refreshed = self.cluster.refresh().await;
        refreshed.map_err(Error::into_table_error)
    }

    async fn check_directory(&self) -> memwal_table::Result<()> {
        Ok(())
    }

    /// Leaves an unfinished drop or creation alone: only the holder of the table lease may complete it.
    async fn load(&self, name: &TableName) -> memwal_table::Result<Option<Table>> {
        let mut table = Table::peek(&self.storage, name).await?;
        let id = table.as_ref().map(|table| table.base().settings().id);
        if self.note_table_id(name, id) {
            self.storage.forget_cached();
            table = Table::peek(&self.storage, name).await?;
        }
        match table {
            Some(table) if ddl::needs_upgrade(&table.base()) => {
                Table::open_beside_others(&self.storage, name).await
            }
            table => Ok(table),
        }
    }

    async fn assign(&self, table: &Table) -> Assignment {
        // A table that this node has created was never loaded.
        self.note_table_id(table.name(), Some(table.base().settings().id));
        drop(timeout(MAX_REFRESH_TIME, self.cluster.refresh()).await);
        self.assignment(table)
    }

    /// The node that won may know a newer membership, so the next attempt waits for ours to catch up.
    fn claim_attempts(&self) -> usize {
        1
    }

    /// Looks in storage, since another node may have created the table.
    async fn find_unknown(&self, catalog: &Catalog, name: &TableName) -> Slot {
        catalog.open(name).await
    }

    /// In a cluster, being fenced only means that a shard has moved.
    fn reopens_after(&self, reason: &TableError) -> bool {
        matches!(reason, TableError::Resharded | TableError::Fenced(_))
    }

    fn must_reopen(&self, table: &LiveTable) -> bool {
        match table.table().check_running() {
            Ok(()) => table.assignment != self.assignment(table.table()),
            Err(reason) => self.reopens_after(&reason),
        }
    }

    async fn lease(&self, name: &TableName) -> Result<Option<TableLease>> {
        self.cluster.lease_table(name).await.map(Some)
    }

    async fn catch_up(&self, catalog: &Catalog, name: &TableName) {
        drop(catalog.find(name).await);
    }

    async fn finish_drop(&self, catalog: &Catalog, name: &TableName) -> Result<()> {
        if self.role.writes() && ddl::is_being_dropped(&self.storage, name).await? {
            let open = async { Ok(Table::open(&self.storage, name).await.map(drop)?) };
            catalog.change_exclusively(name, open).await?;
        }
        Ok(())
    }

    async fn post_notification(&self) -> memwal_storage::Result<()> {
        ChangeNotifications::new(&self.storage).post().await
    }

    async fn announce(&self, name: &TableName) {
        forward::announce(&*self.cluster, name).await;
    }
}

#[async_trait]
impl ShardAccess for Clustered {
    async fn enter(&self, catalog: &Catalog, mut table: Arc<LiveTable>) -> Result<Entered> {
        if catalog.is_outdated(&table) {
            table = catalog.table(table.name()).await?;
        }
        Ok(Entered::on_the_owners(table))
    }

    async fn log_parts(
        &self,
        catalog: &Catalog,
        table: &Entered,
        parts: Vec<(ShardBatch, Origin)>,
        memory: Reservation,
    ) -> Result<Vec<Applied>> {
        let as_task = |(part, origin)| (part, Task::Write(origin));
        let tasks = parts.into_iter().map(as_task).collect();
        let (forwarder, fingerprint) = (self.forwarder(catalog), table.fingerprint_of_rows()?);
        let replies = forwarder.route(table, fingerprint, tasks, memory).await?;
        let written = replies.into_iter().filter_map(|reply| match reply {
            Reply::Written(outcome) => Some(outcome.into_applied()),
            _ => None,
        });
        written.collect()
    }

    async fn applied_offsets(
        &self,
        catalog: &Catalog,
        table: &LiveTable,
        must_confirm: bool,
    ) -> Result<Vec<AppliedOffsets>> {
        let routed = (0..table.routed_shards()).collect();
        let task = Task::AppliedOffsets { must_confirm };
        let replies = self.ask(catalog, table, routed, task).await?;
        let offsets = replies.into_iter().filter_map(|reply| match reply {
            Reply::AppliedOffsets(offsets) => Some(offsets),
            _ => None,
        });
        Ok(offsets.collect())
    }

    async fn recall(
        &self,
        catalog: &Catalog,
        table: &LiveTable,
        shards: Vec<usize>,
        offered: &IdempotencyRecord,
    ) -> Result<Vec<IdempotencyRecord>> {
        let task = Task::Recall(offered.clone());
        let replies = self.ask(catalog, table, shards, task).await?;
        let found = replies.into_iter().filter_map(|reply| match reply {
            Reply::Recalled(record) => record,
            _ => None,
        });
        Ok(found.collect())
    }

    async fn flush_remote_shards(&self, catalog: &Catalog, table: &LiveTable) -> Result<()> {
        let routed = (0..table.routed_shards()).collect();
        self.ask(catalog, table, routed, Task::Flush).await?;
        let all = 0..table.table().shards().len();
        Ok(table.table().refresh_shards(all).await?)
    }
}
