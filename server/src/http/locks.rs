//! Table locks, which isolate a read-modify-write from this server's other conditional writes to the table.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use memwal_ingest::{Error, Result};
use memwal_storage::TableName;
use parking_lot::Mutex;
use tokio::sync::{OwnedRwLockReadGuard, OwnedRwLockWriteGuard, RwLock};

/// A call keeps running after its client disconnects, so without a timeout waiters would pile up.
const MAX_WAIT: Duration = Duration::from_secs(30);

/// Take a table lock before calling the engine: that lock order rules out deadlock with the engine's locks.
#[derive(Default)]
pub(super) struct TableLocks(Mutex<HashMap<TableName, Weak<RwLock<()>>>>);

pub(super) enum TableLock {
    Shared { _guard: OwnedRwLockReadGuard<()> },
    Alone { _guard: OwnedRwLockWriteGuard<()> },
}

impl TableLocks {
    /// Holders of a shared lock write concurrently, so they can share a group commit.
    pub(super) async fn shared(&self, table: &TableName) -> Result<TableLock> {
        let _guard = with_timeout(self.of(table).read_owned()).await?;
        Ok(TableLock::Shared { _guard })
    }

    pub(super) async fn alone(&self, table: &TableName) -> Result<TableLock> {
        let _guard = with_timeout(self.of(table).write_owned()).await?;
        Ok(TableLock::Alone { _guard })
    }

    fn of(&self, table: &TableName) -> Arc<RwLock<()>> {
        let mut locks = self.0.lock();
        locks.retain(|_, lock| lock.strong_count() > 0);
        let lock = locks.get(table).and_then(Weak::upgrade).unwrap_or_default();
        locks.insert(table.clone(), Arc::downgrade(&lock));
        lock
    }
}

async fn with_timeout<Guard>(lock: impl Future<Output = Guard>) -> Result<Guard> {
    tokio::time::timeout(MAX_WAIT, lock)
        .await
        .map_err(|_| Error::Overloaded("an earlier call still has the table"))
}
