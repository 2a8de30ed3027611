//! The placement of a server that is the only writer to its data directory. A merger may run beside it.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use memwal_storage::{ChangeNotifications, Storage, TableName};
use memwal_table::{Error as TableError, Table};
use tokio::time::sleep;

use super::{Assignment, DirectoryOwner, Peers, Placement, ShardAccess};
use crate::catalog::Slot;
use crate::dedup::idempotency::IdempotencyRecord;
use crate::dedup::offsets::AppliedOffsets;
use crate::dedup::repeats::record_of;
use crate::shard_writer::{Applied, Origin};
use crate::write::ShardBatch;
use crate::{Catalog, Entered, LiveTable, Reservation, Result, Role, TableLease};

const POLL_INTERVAL: Duration = Duration::from_secs(1);
const POLLS_PER_CHECK: u32 = 30;
/// How many earlier servers may still be starting when this one does.
const MAX_RIVALS: usize = 4;

#[derive(Debug)]
pub(crate) struct Standalone {
    storage: Storage,
    owner: DirectoryOwner,
    role: Role,
}

impl Standalone {
    pub(crate) fn new(storage: &Storage, role: Role) -> Self {
        Self {
            storage: storage.clone(),
            owner: DirectoryOwner::new(storage),
            role,
        }
    }
}

#[async_trait]
impl Placement for Standalone {
    async fn join(&self) {}

    /// Watches for a server that replaces this one.
    async fn follow(&self, catalog: &Catalog) {
        let mut polls = 0;
        while !catalog.is_replaced() {
            sleep(POLL_INTERVAL).await;
            polls = (polls + 1) % (POLLS_PER_CHECK + 1);
            if polls == 0 || matches!(self.owner.poll().await, Err(TableError::Fenced(_))) {
                drop(catalog.check_directory().await);
            }
        }
    }

    async fn refresh(&self) -> memwal_table::Result<()> {
        Ok(())
    }

    async fn check_directory(&self) -> memwal_table::Result<()> {
        self.owner.check().await
    }

    async fn load(&self, name: &TableName) -> memwal_table::Result<Option<Table>> {
        Table::open(&self.storage, name).await
    }

    async fn assign(&self, table: &Table) -> Assignment {
        let maintains = self.role.maintains();
        Assignment {
            shards: vec![true; table.shards().len()],
            maintains,
            peers: if maintains {
                Peers::None
            } else {
                Peers::Merger
            },
            node_id: String::new(),
        }
    }

    /// An earlier server claims a table once at most, since it then sees that it has been replaced.
    fn claim_attempts(&self) -> usize {
        MAX_RIVALS + 1
    }

    /// The table does not exist, unless a server that has replaced us created it. So check for that first.
    async fn find_unknown(&self, catalog: &Catalog, _: &TableName) -> Slot {
        catalog.check_directory().await?;
        Err(TableError::NotFound)
    }

    fn reopens_after(&self, reason: &TableError) -> bool {
        matches!(reason, TableError::Resharded)
    }

    /// Only this process reshards, and it opens the table again itself.
    fn must_reopen(&self, _: &LiveTable) -> bool {
        false
    }

    async fn lease(&self, _: &TableName) -> Result<Option<TableLease>> {
        Ok(None)
    }

    async fn catch_up(&self, _: &Catalog, _: &TableName) {}

    /// Nothing to do: [`Self::load`] completes an unfinished drop.
    async fn finish_drop(&self, _: &Catalog, _: &TableName) -> Result<()> {
        Ok(())
    }

    /// A server that maintains its own tables posts only if the notification file exists, which a merger
    /// beside it would have created.
    async fn post_notification(&self) -> memwal_storage::Result<()> {
        let notifications = ChangeNotifications::new(&self.storage);
        if !self.role.maintains() || notifications.read().await?.is_some() {
            notifications.post().await?;
        }
        Ok(())
    }

    async fn announce(&self, _: &TableName) {}
}

#[async_trait]
impl ShardAccess for Standalone {
    async fn enter(&self, catalog: &Catalog, table: Arc<LiveTable>) -> Result<Entered> {
        Entered::here(catalog, table).await
    }

    async fn log_parts(
        &self,
        _: &Catalog,
        table: &Entered,
        parts: Vec<(ShardBatch, Origin)>,
        memory: Reservation,
    ) -> Result<Vec<Applied>> {
        table.log_parts(parts, memory).await
    }

    async fn applied_offsets(
        &self,
        _: &Catalog,
        table: &LiveTable,
        _: bool,
    ) -> Result<Vec<AppliedOffsets>> {
        table.applied_offsets()
    }

    async fn recall(
        &self,
        _: &Catalog,
        table: &LiveTable,
        shards: Vec<usize>,
        offered: &IdempotencyRecord,
    ) -> Result<Vec<IdempotencyRecord>> {
        let recall = |shard| record_of(table, shard, offered);
        Ok(shards.into_iter().filter_map(recall).collect())
    }

    async fn flush_remote_shards(&self, _: &Catalog, _: &LiveTable) -> Result<()> {
        Ok(())
    }
}
