//! Locks on table names: one task at a time opens, creates or drops a table, while other tables go on.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use memwal_storage::TableName;
use tokio::sync::{Mutex, OwnedMutexGuard, RwLock, RwLockReadGuard, RwLockWriteGuard};

#[derive(Debug, Default)]
pub(crate) struct NameLocks {
    all: RwLock<()>,
    names: parking_lot::Mutex<BTreeMap<TableName, Weak<Mutex<()>>>>,
}

pub(crate) type NameGuard<'a> = (OwnedMutexGuard<()>, RwLockReadGuard<'a, ()>);

impl NameLocks {
    pub(crate) async fn lock_all(&self) -> RwLockWriteGuard<'_, ()> {
        self.all.write().await
    }

    pub(crate) async fn lock(&self, name: &TableName) -> NameGuard<'_> {
        let lock = {
            let mut names = self.names.lock();
            names.retain(|_, lock| lock.strong_count() > 0);
            let lock = names.get(name).and_then(Weak::upgrade).unwrap_or_default();
            names.insert(name.clone(), Arc::downgrade(&lock));
            lock
        };
        (lock.lock_owned().await, self.all.read().await)
    }
}
