//! Dropping a table, so that no paused process can harm the next table of its name.
//!
//! 1. A marker file makes the drop atomic: once it is durable, whoever opens the table finishes the job.
//! 2. The shards are sealed and fenced. They keep those few files, for a paused writer to collide with.
//! 3. The last version is recorded, and the base table is deleted. The next table goes on from that
//!    number, so a paused merger can only commit, or collect, below its first version.
//!
//! A commit that lands while there is no table is known by its sealed shards, and opens as no table.
//! The drop itself may be paused and overtaken too. So it lists what to delete, then checks that the
//! marker is still its own, and deletes only what it listed.

use std::time::SystemTime;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use memwal_storage::{Deletion, Storage, TableName};
use object_store::path::Path;
use uuid::Uuid;

use super::upgrade;
use crate::base::stored_settings;
use crate::dataset::{list_paths, newest_version, open_dataset};
use crate::shard::{SHARDS_AT_ONCE, SHARDS_DIR, retire, shards_on_disk};
use crate::{Error, Result, Shard, ShardId};

/// Holds empty files, each named for the last version of a dropped table.
const DROPPED_DIR: &str = "_memwal_dropped";
/// Where Lance keeps tags and branches.
const REFS_DIR: &str = "_refs";

/// A drop that has begun.
pub(crate) struct Dropping<'a> {
    pub(crate) storage: &'a Storage,
    pub(crate) dir: Path,
    evidence: Evidence,
}

/// The evidence that this drop is unfinished, so that the files still belong to the dropped table.
enum Evidence {
    /// The marker and its contents, which tell this drop from a later one.
    Marker(Path, Bytes),
    /// This version, which landed after a drop, is the latest.
    LateCommit(u64),
}

/// Deletes the table's rows for good. This works even if the table cannot be opened.
pub async fn drop_table(storage: &Storage, name: &TableName) -> Result<()> {
    let token = Uuid::new_v4().to_string();
    storage.create(&marker(storage, name), token.into()).await?;
    finish_if_begun(storage, name).await
}

/// Whether a drop of this table is under way, or was cut off.
pub async fn is_being_dropped(storage: &Storage, name: &TableName) -> Result<bool> {
    Ok(storage.read(&marker(storage, name)).await?.is_some())
}

pub(crate) async fn finish_if_begun(storage: &Storage, name: &TableName) -> Result<()> {
    let (dir, marker) = (storage.table_dir(name), marker(storage, name));
    let Some(token) = storage.read(&marker).await? else {
        return Ok(());
    };
    let evidence = Evidence::Marker(marker.clone(), token);
    let dropping = Dropping {
        storage,
        dir,
        evidence,
    };
    dropping.retire_shards().await?;
    dropping.delete_base_table().await?;
    // The marker must outlast the base table, and its removal must outlast a power cut.
    dropping.check_unfinished().await?;
    storage.delete([marker]).await?;
    Ok(storage.sync_dir(&dropping.dir).await?)
}

/// Makes way for a new table: finishes a drop, and deletes any commit that has landed after one.
pub(crate) async fn clear_remains(storage: &Storage, name: &TableName) -> Result<()> {
    finish_if_begun(storage, name).await?;
    let dir = storage.table_dir(name);
    if let Some(dataset) = open_dataset(storage, &dir).await?
        && stored_settings(&dataset)?.is_some()
        && upgrade::is_created(&dataset).await?
        && is_sealed(storage, &dir).await?
    {
        let evidence = Evidence::LateCommit(dataset.version_id());
        let dropping = Dropping {
            storage,
            dir,
            evidence,
        };
        dropping.delete_base_table().await?;
    }
    Ok(())
}

/// Whether the shards are those of a dropped table. Checks only shard 0, which every table has.
pub(crate) async fn is_sealed(storage: &Storage, dir: &Path) -> Result<bool> {
    let first = Shard::load(storage, dir, ShardId::of_bucket(0)).await?;
    Ok(first.manifest().is_sealed())
}

/// The highest version that a dropped table of this name has had, or 0.
pub async fn last_dropped_version(storage: &Storage, dir: &Path) -> Result<u64> {
    let records = storage.list(&dir.clone().join(DROPPED_DIR)).await?;
    let versions = records.iter().filter_map(|file| version_in(&file.location));
    Ok(versions.max().unwrap_or(0))
}

fn version_in(record: &Path) -> Option<u64> {
    record.filename()?.parse().ok()
}

impl Dropping<'_> {
    /// Fails if another process has finished this drop. Whatever was read before it succeeds is the
    /// dropped table's.
    pub(crate) async fn check_unfinished(&self) -> Result<()> {
        let holds = match &self.evidence {
            Evidence::Marker(path, token) => self.storage.read(path).await?.as_ref() == Some(token),
            Evidence::LateCommit(version) => {
                newest_version(self.storage, &self.dir).await? == Some(*version)
                    && is_sealed(self.storage, &self.dir).await?
            }
        };
        match holds {
            true => Ok(()),
            false => Err(Error::Storage(
                "another process has finished the drop".into(),
            )),
        }
    }

    async fn retire_shards(&self) -> Result<()> {
        let Self { storage, dir, .. } = self;
        let mut shards = shards_on_disk(storage, dir).await?;
        if !shards.contains(&ShardId::of_bucket(0)) {
            shards.push(ShardId::of_bucket(0));
        }
        let retiring: Vec<_> = shards.into_iter().map(|id| retire(self, id)).collect();
        let retiring = stream::iter(retiring).buffer_unordered(SHARDS_AT_ONCE);
        retiring.try_collect().await
    }

    async fn delete_base_table(&self) -> Result<()> {
        let Self { storage, dir, .. } = self;
        let (started, mut files) = (SystemTime::now(), Vec::new());
        let mut children = storage.list_dirs(dir).await?;
        children.retain(|child| child != SHARDS_DIR && child != DROPPED_DIR);
        let children = children.into_iter().map(|child| dir.clone().join(child));
        let children: Vec<_> = children.collect();
        for child in &children {
            files.extend(list_paths(storage, child).await?);
        }
        // This listing comes second, so it has every version that is about to be deleted.
        let last = newest_version(storage, dir).await?;
        self.check_unfinished().await?;
        if let Some(last) = last {
            self.record_last_version(last).await?;
        }
        let refs = dir.clone().join(REFS_DIR);
        for path in files.extract_if(.., |path| path.prefix_matches(&refs)) {
            self.delete_ref(path).await?;
        }
        storage.delete(files).await?;
        for child in &children {
            storage.delete_staged(child, started, |_| true).await?;
            storage.delete_empty_dirs(child).await?;
            storage.sync_dir(child).await?;
        }
        storage.forget_cached();
        Ok(storage.sync_dir(dir).await?)
    }

    /// Users name tags and branches, so only these files can have a namesake in the next table.
    async fn delete_ref(&self, path: Path) -> Result<()> {
        if let Some(deletion) = Deletion::prepare(self.storage, path).await? {
            self.check_unfinished().await?;
            deletion.run().await?;
        }
        Ok(())
    }

    async fn record_last_version(&self, last: u64) -> Result<()> {
        let (storage, records) = (self.storage, self.dir.clone().join(DROPPED_DIR));
        let record = records.clone().join(last.to_string());
        storage.write(&record, Vec::new()).await?;
        let mut lower = list_paths(storage, &records).await?;
        lower.retain(|record| version_in(record) < Some(last));
        Ok(storage.delete(lower).await?)
    }
}

fn marker(storage: &Storage, name: &TableName) -> Path {
    storage.table_dir(name).join("_memwal_dropping")
}
