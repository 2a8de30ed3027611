//! The barrier between a table's writes and the changes that no write may overlap.
//!
//! A write *enters* its table before it is decoded, and leaves once it is acknowledged. A backfill, a
//! widening, a rename, a drop of a column, a new key or sequence and a resharding *pause* the table: they
//! wait for the writes that have entered, keep others waiting, and merge everything. Each then makes its
//! change in one commit, so after a crash the log never holds rows for another definition than the
//! table's.
//!
//! In a cluster, a pause starts by taking the table lease, which moves every shard to the pausing node. A
//! write enters on the owner of its shard, and is refused if the table no longer has the fingerprint that
//! it was decoded for.

use std::ops::Deref;
use std::sync::Arc;

use memwal_table::{Fingerprint, resolve_indeterminate_commit};
use tokio::sync::{OwnedRwLockReadGuard, OwnedRwLockWriteGuard, RwLock};

use crate::shard_writer::Origin;
use crate::write::ShardBatch;
use crate::{Catalog, Error, LiveTable, Reservation, Result, TableLease};

/// A fair lock: a task that enters a table twice deadlocks if a pause is queued in between.
#[derive(Debug, Default)]
pub(super) struct Barrier(Arc<RwLock<()>>);

/// A table that a write has entered.
pub struct Entered {
    table: Arc<LiveTable>,
    guard: WriteGuard,
}

enum WriteGuard {
    Here {
        _guard: OwnedRwLockReadGuard<()>,
    },
    /// The table's fingerprint before the rows were decoded.
    OnTheOwners(Fingerprint),
}

/// A table that takes no writes, and whose acknowledged writes are all in its base table.
pub struct Paused {
    table: Arc<LiveTable>,
    _guard: OwnedRwLockWriteGuard<()>,
    _lease: Option<TableLease>,
}

impl Entered {
    /// Enters the table in the way that its placement requires.
    pub async fn new(catalog: &Catalog, table: Arc<LiveTable>) -> Result<Self> {
        catalog.placement().enter(catalog, table).await
    }

    /// For a write to shards of this process.
    pub(crate) async fn here(catalog: &Catalog, table: Arc<LiveTable>) -> Result<Self> {
        let (table, _guard) = hold(catalog, table, RwLock::read_owned).await?;
        let guard = WriteGuard::Here { _guard };
        Ok(Self { table, guard })
    }

    /// For a write that enters the table again on the owner of each shard.
    pub(crate) fn on_the_owners(table: Arc<LiveTable>) -> Self {
        let guard = WriteGuard::OnTheOwners(Fingerprint::of(&table.base()));
        Self { table, guard }
    }

    pub fn leave(self) -> Arc<LiveTable> {
        self.table
    }

    /// A fingerprint that covers whatever was decoded since the table was entered.
    pub fn fingerprint_of_rows(&self) -> Result<Fingerprint> {
        let base = self.base();
        match &self.guard {
            WriteGuard::OnTheOwners(entered) if !entered.is_extended_by(&base) => {
                Err(Error::changed())
            }
            _ => Ok(Fingerprint::of(&base)),
        }
    }
}

impl Paused {
    /// Returns once every write that may ever be acknowledged is in the base table.
    pub async fn new(catalog: &Catalog, mut table: Arc<LiveTable>) -> Result<Self> {
        let lease = catalog.lease(table.name()).await?;
        if lease.is_some() {
            // Another node may have just held the lease and fenced us. Refreshing the shards detects that.
            let shards = 0..table.table().shards().len();
            drop(table.table().refresh_shards(shards).await);
            table = catalog.table_as_assigned(table.name()).await?;
        }
        let (table, _guard) = hold(catalog, table, RwLock::write_owned).await?;
        // A write whose sender gave up may still be queued, or be indeterminate. An empty write to each
        // shard completes only after it, and fails unless every shard is ours.
        let shards = 0..table.table().shards().len();
        let nothing = shards.map(|shard| (ShardBatch::empty(shard), Origin::Anonymous));
        let memory = Reservation::default();
        table.log_parts(nothing.collect(), memory).await?;
        table.flush_and_merge().await?;
        debug_assert!(
            table.writers().all(|writer| writer.unflushed_rows() == 0),
            "invariant 9"
        );
        Ok(Self {
            table,
            _guard,
            _lease: lease,
        })
    }

    /// Lets writes go on.
    pub(crate) fn resume(self) -> Arc<LiveTable> {
        self.table
    }
}

impl Deref for Entered {
    type Target = LiveTable;

    fn deref(&self) -> &LiveTable {
        &self.table
    }
}

impl Deref for Paused {
    type Target = LiveTable;

    fn deref(&self) -> &LiveTable {
        &self.table
    }
}

/// Locks the barrier of `table`, or of its successor if it was replaced during the wait.
async fn hold<Locking: Future>(
    catalog: &Catalog,
    mut table: Arc<LiveTable>,
    lock: impl Fn(Arc<RwLock<()>>) -> Locking,
) -> Result<(Arc<LiveTable>, Locking::Output)> {
    loop {
        let guard = lock(table.barrier.0.clone()).await;
        if !catalog.is_outdated(&table) {
            table.table().check_running()?;
            resolve_indeterminate_commit(table.table()).await?;
            return Ok((table, guard));
        }
        drop(guard);
        table = catalog.table(table.name()).await?;
    }
}
