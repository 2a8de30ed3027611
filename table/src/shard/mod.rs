//! A shard in storage: its manifest, its log, and the protocol by which a writer takes it over.

mod deletes;
pub(crate) mod faults;
mod garbage;
mod manifest;
mod routing;
mod state;
mod tail;
mod takeover;

use std::fmt;
use std::sync::Arc;

use memwal_storage::{Storage, VersionedFile};
use memwal_wal::{Epoch, Log, Position};
use object_store::path::Path;
use parking_lot::Mutex;
use uuid::Uuid;

use crate::{Error, Generation, GenerationRef, Result};

pub use deletes::{DeleteFiles, DeleteFilter, RememberedDelete};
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
    manifests: VersionedFile,
    latest: Mutex<Arc<ShardManifest>>,
    /// The epoch that was stored when the shard was loaded.
    found: Epoch,
    /// The epoch at which this process claimed the shard, if it has.
    claimed: Mutex<Option<Epoch>>,
    /// How far this process has trimmed the log.
    trimmed: Mutex<Position>,
}

impl Shard {
    fn new(storage: &Storage, table_dir: &Path, id: ShardId) -> Self {
        let dir = table_dir.clone().join(SHARDS_DIR).join(id.to_string());
        let manifest_dir = dir.clone().join("manifest");
        Self {
            id,
            storage: storage.clone(),
            manifests: VersionedFile::with_versioning(storage, manifest_dir, manifest::VERSIONING),
            dir,
            latest: Mutex::new(ShardManifest::unwritten(id).into()),
            found: Epoch(0),
            claimed: Mutex::default(),
            trimmed: Mutex::default(),
        }
    }

    pub(crate) async fn load(storage: &Storage, table_dir: &Path, id: ShardId) -> Result<Self> {
        let mut shard = Self::new(storage, table_dir, id);
        let hinted = shard.hinted_version().await?;
        let manifest = shard.refresh().await?;
        if manifest.version() < hinted {
            let path = shard.manifests.path(hinted);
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

    pub fn log(&self) -> Log {
        Log::new(self.storage.store(), self.dir.clone().join(LOG_DIR))
    }

    /// The latest manifest that this process has seen.
    pub fn manifest(&self) -> Arc<ShardManifest> {
        self.latest.lock().clone()
    }

    /// The highest manifest in storage, without making it the one that [`Self::manifest`] gives.
    pub(crate) async fn peek_manifest(&self) -> Result<Arc<ShardManifest>> {
        let twin = Self {
            id: self.id,
            storage: self.storage.clone(),
            dir: self.dir.clone(),
            manifests: self.manifests.clone(),
            latest: self.manifest().into(),
            found: Epoch(0),
            trimmed: Mutex::default(),
            claimed: Mutex::default(),
        };
        twin.refresh().await
    }

    /// Whether the version hint is ahead of the manifest that we have. Cheaper than a listing, but it can
    /// be stale.
    pub async fn has_news(&self) -> Result<bool> {
        Ok(self.hinted_version().await? > self.manifest().version())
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
        let publishing = self.update(|current| {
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
        let unlisting = self.update(|current| Ok(current.without(merged)));
        unlisting.await.map(drop)
    }
}

pub(crate) async fn shards_on_disk(storage: &Storage, table_dir: &Path) -> Result<Vec<ShardId>> {
    let dir = table_dir.clone().join(SHARDS_DIR);
    let names = storage.list_dirs(&dir).await?;
    let ids = names.iter().filter_map(|name| name.parse().ok());
    Ok(ids.map(ShardId).collect())
}
