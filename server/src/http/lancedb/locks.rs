//! Keeps a write that rests on what it has read apart from this protocol's other writes to its table.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use memwal_ingest::{Error, Result};
use memwal_storage::TableName;
use parking_lot::Mutex;
use tokio::sync::{OwnedRwLockReadGuard, OwnedRwLockWriteGuard, RwLock};

/// A call goes on when its client leaves, so without a limit they would pile up.
const MAX_WAIT: Duration = Duration::from_secs(30);

/// A turn is taken before the engine is called, so that its holder never waits for one who waits for it.
#[derive(Default)]
pub(in crate::http) struct TableLocks(Mutex<HashMap<TableName, Weak<RwLock<()>>>>);

pub(super) enum TableLock {
    AppState { _guard: OwnedRwLockReadGuard<()> },
    Alone { _guard: OwnedRwLockWriteGuard<()> },
}

impl TableLocks {
    /// Those who share a turn can share a log entry.
    pub(super) async fn shared(&self, table: &TableName) -> Result<TableLock> {
        Ok(TableLock::AppState {
            _guard: patiently(self.of(table).read_owned()).await?,
        })
    }

    pub(super) async fn alone(&self, table: &TableName) -> Result<TableLock> {
        Ok(TableLock::Alone {
            _guard: patiently(self.of(table).write_owned()).await?,
        })
    }

    fn of(&self, table: &TableName) -> Arc<RwLock<()>> {
        let mut locks = self.0.lock();
        locks.retain(|_, lock| lock.strong_count() > 0);
        let lock = locks.get(table).and_then(Weak::upgrade).unwrap_or_default();
        locks.insert(table.clone(), Arc::downgrade(&lock));
        lock
    }
}

async fn patiently<Guard>(lock: impl Future<Output = Guard>) -> Result<Guard> {
    tokio::time::timeout(MAX_WAIT, lock)
        .await
        .map_err(|_| Error::Overloaded("an earlier call still has the table"))
}
