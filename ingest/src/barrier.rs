//! Keeps writes apart from the changes that they must not straddle.
//!
//! A write *enters* its table before it is decoded, and leaves once it is acknowledged. A backfill, a
//! widening, a rename, a drop of a column and a resharding *pause* the table: they wait for the writes
//! that have entered, keep others waiting, and merge everything. Each then makes its change in one
//! commit, so a crash leaves no row that was logged for the other side of it.

use std::ops::Deref;
use std::sync::Arc;

use futures::future::try_join_all;
use memwal_table::Error as TableError;
use tokio::sync::{OwnedRwLockReadGuard, OwnedRwLockWriteGuard, RwLock};

use crate::writer::{Origin, ShardWriter, Write};
use crate::{Engine, LiveTable, Reservation, Result};

/// First come, first served. So a task that has entered a table must never enter it again.
#[derive(Debug, Default)]
pub(crate) struct Barrier(Arc<RwLock<()>>);

pub(crate) struct Held<Guard> {
    pub(crate) table: Arc<LiveTable>,
    _guard: Guard,
}

pub(crate) type Entered = Held<OwnedRwLockReadGuard<()>>;
pub(crate) type Paused = Held<OwnedRwLockWriteGuard<()>>;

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
}

impl LiveTable {
    pub(crate) fn is_resharded(&self) -> bool {
        matches!(self.table().check_running(), Err(TableError::Resharded))
    }
}

impl Engine {
    pub(crate) async fn enter(&self, table: Arc<LiveTable>) -> Result<Entered> {
        self.hold(table, RwLock::read_owned).await
    }

    /// Returns once every write that may ever be acknowledged is in the base table.
    pub(crate) async fn pause(&self, table: Arc<LiveTable>) -> Result<Paused> {
        let paused = self.hold(table, RwLock::write_owned).await?;
        // A write whose sender gave up may still be queued, or be in doubt. This one follows it.
        let nothing = || Write {
            batches: Vec::new(),
            origin: Origin::Anonymous,
            memory: Reservation::default(),
        };
        let settling: Vec<_> = paused
            .writers
            .iter()
            .map(|writer: &ShardWriter| writer.write(nothing()))
            .collect();
        try_join_all(settling).await?;
        paused.sync().await?;
        Ok(paused)
    }

    async fn hold<Turn: Future>(
        &self,
        mut table: Arc<LiveTable>,
        wait: impl Fn(Arc<RwLock<()>>) -> Turn,
    ) -> Result<Held<Turn::Output>> {
        loop {
            let guard = wait(table.barrier.0.clone()).await;
            if !table.is_resharded() {
                table.table().check_running()?;
                table.table().settle_doubt().await?;
                return Ok(Held {
                    table,
                    _guard: guard,
                });
            }
            drop(guard);
            table = self.table(table.name()).await?;
        }
    }
}
