//! A shard in storage: its manifest, its log, and the protocol by which a writer takes it over.

mod deletes;
pub(crate) mod faults;
mod garbage;
mod manifest;
mod manifest_store;
mod routing;
mod state;
mod tail;
mod takeover;

use std::fmt;
use std::sync::Arc;

use memwal_storage::Storage;
use memwal_wal::{Epoch, Log, Position};
use object_store::path::Path;
use parking_lot::Mutex;
use uuid::Uuid;

use crate::{Error, Generation, GenerationRef, Result};
use manifest_store::ManifestStore;

pub use deletes::{DeleteFiles, DeleteFilter, DeletedBy, RememberedDelete};
pub use garbage::ShardGarbage;
pub use manifest::ShardManifest;
pub use routing::Router;
pub(crate) use routing::{bucket_count, sharding_spec};
pub use state::{StateDir, StateFile};
pub use tail::LogTail;
pub use takeover::Ownership;
pub(crate) use takeover::retire;

pub(crate) const SHARDS_DIR: &str = "_mem_wal";
const LOG_DIR: &str = "wal";
/// How many shards are read or written at a time when all of a table's are.
pub(crate) const SHARDS_AT_ONCE: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ShardId(pub Uuid);

impl fmt::Display for ShardId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// One shard. Its writer and the merger share it, and with it the latest manifest seen.
#[derive(Debug)]
pub struct Shard {
    id: ShardId,
    storage: Storage,
    dir: Path,
    manifests: ManifestStore,
    /// The epoch that was stored when the shard was loaded.
    found: Epoch,
    /// The epoch at which this process claimed the shard, if it has.
    claimed: Mutex<Option<Epoch>>,
}

impl Shard {
    fn new(storage: &Storage, table_dir: &Path, id: ShardId) -> Self {
        let dir = table_dir.clone().join(SHARDS_DIR).join(id.to_string());
        Self {
            id,
            storage: storage.clone(),
            manifests: ManifestStore::new(storage, &dir, id),
            dir,
            found: Epoch(0),
            claimed: Mutex::default(),
        }
    }

    pub(crate) async fn load(storage: &Storage, table_dir: &Path, id: ShardId) -> Result<Self> {
        let mut shard = Self::new(storage, table_dir, id);
        let hinted = shard.manifests.hinted_version().await?;
        let manifest = shard.refresh().await?;
        if manifest.version() < hinted {
            let path = shard.manifests.file.path(hinted);
            return Err(Error::Damaged(format!("shard manifest /{path} is missing")));
        }
        shard.found = manifest.epoch();
        Ok(shard)
    }

    pub fn id(&self) -> ShardId {
        self.id
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub(crate) fn generation_dir(&self, listed: &GenerationRef) -> Path {
        self.dir.clone().join(listed.dir_name.as_str())
    }

    /// Every generation in storage, listed or not.
    async fn generation_dirs(&self) -> Result<Vec<(Generation, Path)>> {
        let numbered = |name: String| {
            let number = name.rsplit_once("_gen_")?.1.parse().ok()?;
            Some((Generation(number), self.dir.clone().join(name)))
        };
        let names = self.storage.list_dirs(&self.dir).await?;
        Ok(names.into_iter().filter_map(numbered).collect())
    }

    /// `state_id` keeps a dropped table's paused writer out of its successor's state.
    pub fn state(&self, state_id: Uuid) -> StateDir {
        self.state_named(state_id.to_string())
    }

    /// The state directories of all tables and sharding epochs that the shard has served.
    pub(crate) async fn all_states(&self) -> Result<Vec<StateDir>> {
        let names = self.storage.list_dirs(&self.state_root()).await?;
        Ok(names
            .into_iter()
            .map(|name| self.state_named(name))
            .collect())
    }

    fn state_named(&self, name: String) -> StateDir {
        StateDir {
            storage: self.storage.clone(),
            path: self.state_root().join(name),
        }
    }

    fn state_root(&self) -> Path {
        self.dir.clone().join("state")
    }

    pub fn log(&self) -> Log {
        Log::new(self.storage.store(), self.dir.clone().join(LOG_DIR))
    }

    /// The latest manifest that this process has seen.
    pub fn manifest(&self) -> Arc<ShardManifest> {
        self.manifests.latest()
    }

    /// The highest manifest in storage. It is durable, even if its writer never synced it.
    pub async fn refresh(&self) -> Result<Arc<ShardManifest>> {
        self.manifests.refresh().await
    }

    /// The highest manifest in storage, without making it the one that [`Self::manifest`] gives.
    pub(crate) async fn peek_manifest(&self) -> Result<Arc<ShardManifest>> {
        self.manifests.peek().await
    }

    /// Fails if the manifest is behind the base table's merge progress. A flush would then reuse a
    /// generation number that counts as merged, and silently lose its rows.
    pub(crate) fn check_not_behind(&self, merged: Generation) -> Result<()> {
        let manifest = self.manifest();
        if manifest.next_generation() > merged {
            return Ok(());
        }
        let path = self.manifests.file.path(manifest.version() + 1);
        Err(Error::Damaged(format!("shard manifest /{path} is missing")))
    }

    /// Whether the version hint is ahead of the manifest that we have. Cheaper than a listing, but it can
    /// be stale.
    pub async fn has_news(&self) -> Result<bool> {
        Ok(self.manifests.hinted_version().await? > self.manifest().version())
    }

    /// Makes durable the entries that another process has appended.
    pub(crate) async fn sync_log(&self) -> Result<()> {
        let log_dir = self.dir.clone().join(LOG_DIR);
        Ok(self.storage.sync_dir(&log_dir).await?)
    }

    /// The last position of a log that another process writes. That entry is durable when this returns.
    pub(crate) async fn last_durable_entry(&self) -> Result<Position> {
        let last = self.log().last().await?;
        // An entry is visible a moment before it is durable.
        self.sync_log().await?;
        Ok(last)
    }

    /// Records that the entries up to `through` are flushed, to `generation` if they had rows.
    /// It is safe to repeat after a failure.
    pub async fn publish(
        &self,
        epoch: Epoch,
        through: Position,
        generation: Option<&GenerationRef>,
    ) -> Result<()> {
        let publishing = self.manifests.update(|current| {
            current.check_owner(epoch)?;
            if current.replay_after() >= through {
                return Ok(None);
            }
            if generation.is_some_and(|new| new.number != current.next_generation()) {
                return Err(Error::Fenced(
                    "another writer published a generation".into(),
                ));
            }
            Ok(Some(current.flushed(through, generation)))
        });
        publishing.await.map(drop)
    }

    /// Takes merged generations off the list, under whichever epoch is stored. Lance's readers
    /// let a listed generation hide newer rows of the base table.
    pub async fn unlist(&self, merged: Generation) -> Result<()> {
        let unlisting = self.manifests.update(|current| Ok(current.without(merged)));
        unlisting.await.map(drop)
    }
}

pub(crate) async fn shards_on_disk(storage: &Storage, table_dir: &Path) -> Result<Vec<ShardId>> {
    let dir = table_dir.clone().join(SHARDS_DIR);
    let names = storage.list_dirs(&dir).await?;
    let ids = names.iter().filter_map(|name| name.parse().ok());
    Ok(ids.map(ShardId).collect())
}
