//! Versions of the base table that somebody in this process holds, and keeping them from being deleted.

use std::sync::{Arc, Weak};
use std::time::SystemTime;

use lance::Dataset;
use object_store::ObjectStoreExt;
use parking_lot::Mutex;
use tokio::sync::{RwLock, RwLockWriteGuard};

use crate::{Base, Result, Table};

#[derive(Debug, Default)]
pub(crate) struct History {
    held: Mutex<Vec<Weak<Base>>>,
    /// An old version is opened under a read lock, and deleted under the write lock.
    deletion: RwLock<()>,
}

impl History {
    pub(crate) fn track(&self, base: &Arc<Base>) {
        let mut held = self.held.lock();
        held.retain(|base| base.strong_count() > 0);
        held.push(Arc::downgrade(base));
    }
}

impl Table {
    /// The versions that anybody in this process holds, the latest among them. Their files must stay.
    pub fn in_use(&self) -> Vec<Arc<Base>> {
        let latest = self.base();
        let held = self.history.held.lock();
        let earlier = held.iter().filter_map(Weak::upgrade);
        earlier.chain([latest]).collect()
    }

    /// While this is held, no version older than those [in use](Self::in_use) comes into use.
    pub async fn lock_old_versions(&self) -> RwLockWriteGuard<'_, ()> {
        self.history.deletion.write().await
    }

    /// An earlier version, for reading. `None` if it has been deleted.
    pub(crate) async fn checkout(&self, version: u64) -> Result<Option<Arc<Base>>> {
        let (_no_deletion, latest) = (self.history.deletion.read().await, self.base());
        if version == latest.version() {
            return Ok(Some(latest));
        }
        let Some(dataset) = self.stored_version(&latest, version).await? else {
            return Ok(None);
        };
        let base = Arc::new(latest.earlier(dataset).await?);
        self.history.track(&base);
        Ok(Some(base))
    }

    /// The numbers of the versions in storage, ascending.
    pub(crate) async fn version_numbers(&self) -> Result<Vec<u64>> {
        let stored = self.base().dataset().version_refs().await?;
        Ok(stored.iter().map(|stored| stored.version).collect())
    }

    /// When a version was committed. `None` if it has been deleted.
    pub(crate) async fn committed_at(&self, version: u64) -> Result<Option<SystemTime>> {
        let _no_deletion = self.history.deletion.read().await;
        let dataset = self.stored_version(&self.base(), version).await?;
        Ok(dataset.map(|dataset| dataset.manifest().timestamp().into()))
    }

    /// Asks storage first, since Lance may have a version cached that is gone.
    async fn stored_version(&self, latest: &Base, version: u64) -> Result<Option<Dataset>> {
        let naming = latest.dataset().manifest_location().naming_scheme;
        match self
            .storage()
            .store()
            .head(&naming.manifest_path(self.dir(), version))
            .await
        {
            Ok(_) => Ok(Some(latest.dataset().checkout_version(version).await?)),
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }
}
