//! Keeps writes apart from the changes that they must not straddle.
//!
//! A write *enters* its table before it is decoded, and leaves once it is acknowledged. A backfill, a
//! widening, a rename, a drop of a column, a new key or sequence and a resharding *pause* the table:
//! they wait for the writes that have entered, keep others waiting, and merge everything. Each then
//! makes its change in one commit, so a crash leaves no row that was logged for the other side of it.
//!
//! In a cluster, the node that pauses first takes all the shards. A write enters there, on the owner
//! of its shard, and is refused if the table no longer has the shape that it was decoded for.

use std::ops::Deref;
use std::sync::Arc;

use memwal_table::{Fingerprint, resolve_indeterminate_commit};
use tokio::sync::{OwnedRwLockReadGuard, OwnedRwLockWriteGuard, RwLock};

use crate::placement::cluster::TableLease;
use crate::shard_writer::Origin;
use crate::write::route::ShardBatch;
use crate::{Engine, Error, LiveTable, Reservation, Result};

/// First come, first served. So a task that has entered a table must never enter it again.
#[derive(Debug, Default)]
pub(crate) struct Barrier(Arc<RwLock<()>>);

pub(crate) struct Held<Guard> {
    pub(crate) table: Arc<LiveTable>,
    guard: Guard,
}

pub(crate) enum WriteGuard {
    Here {
        _guard: OwnedRwLockReadGuard<()>,
    },
    /// The table's shape before the rows were decoded.
    OnTheOwners(Fingerprint),
}

pub(crate) type Entered = Held<WriteGuard>;
pub(crate) type Paused = Held<(OwnedRwLockWriteGuard<()>, Option<TableLease>)>;

impl<Guard> Deref for Held<Guard> {
    type Target = LiveTable;

    fn deref(&self) -> &LiveTable {
        &self.table
    }
}

impl Entered {
    pub(crate) fn leave(self) -> Arc<LiveTable> {
        self.table
    }

    /// A shape that covers whatever was decoded since the table was entered.
    pub(crate) fn fingerprint_of_rows(&self) -> Result<Fingerprint> {
        let base = self.table().base();
        match &self.guard {
            WriteGuard::OnTheOwners(entered) if !base.extends(entered) => Err(Error::changed()),
            _ => Ok(base.fingerprint()),
        }
    }
}

impl Engine {
    pub(crate) async fn enter(&self, mut table: Arc<LiveTable>) -> Result<Entered> {
        if self.cluster.is_none() {
            return self.enter_shards(table).await;
        }
        if self.is_outdated(&table) {
            table = self.table(table.name()).await?;
        }
        Ok(Held {
            guard: WriteGuard::OnTheOwners(table.table().base().fingerprint()),
            table,
        })
    }

    /// For a write to shards of this process.
    pub(crate) async fn enter_shards(&self, table: Arc<LiveTable>) -> Result<Entered> {
        let Held { table, guard } = self.hold(table, RwLock::read_owned).await?;
        Ok(Held {
            table,
            guard: WriteGuard::Here { _guard: guard },
        })
    }

    /// Returns once every write that may ever be acknowledged is in the base table.
    pub(crate) async fn pause(&self, mut table: Arc<LiveTable>) -> Result<Paused> {
        let leased = self.lease_table(table.name()).await?;
        if leased.is_some() {
            // If another node had it a moment ago, we may not have heard of that yet.
            drop(
                table
                    .table()
                    .refresh_shards(0..table.assignment.shards.len())
                    .await,
            );
            table = self.table_as_assigned(table.name()).await?;
        }
        let Held { table, guard } = self.hold(table, RwLock::write_owned).await?;
        // A write whose sender gave up may still be queued, or be in doubt. This one follows it, and
        // fails unless every shard is ours.
        let nothing = (0..table.assignment.shards.len())
            .map(|shard| (ShardBatch::empty(shard), Origin::Anonymous));
        table
            .log_parts(nothing.collect(), Reservation::default())
            .await?;
        table.flush_and_merge().await?;
        Ok(Held {
            table,
            guard: (guard, leased),
        })
    }

    async fn hold<Locking: Future>(
        &self,
        mut table: Arc<LiveTable>,
        wait: impl Fn(Arc<RwLock<()>>) -> Locking,
    ) -> Result<Held<Locking::Output>> {
        loop {
            let guard = wait(table.barrier.0.clone()).await;
            if !self.is_outdated(&table) {
                table.table().check_running()?;
                resolve_indeterminate_commit(table.table()).await?;
                return Ok(Held { table, guard });
            }
            drop(guard);
            table = self.table(table.name()).await?;
        }
    }
}
