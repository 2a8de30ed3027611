//! Beginning a sharding epoch, for a new shard count, a late key, an overwrite, a truncate or a restore.
//! The shards must be empty.
//!
//! One commit of the settings makes the switch. Opening the table then brings its MemWAL index, if any,
//! up to date. Shards that are no longer routed to stay on disk, so that a paused writer still hits their
//! fences.

use memwal_schema::validate;
use uuid::Uuid;

use super::alter::settings_update;
use crate::gc::sweeps::{Sweeps, check_unswept};
use crate::shard::shards_on_disk;
use crate::{
    Base, Commit, MAX_COMMIT_ATTEMPTS, Result, Shard, ShardId, StateFile, Table, retry_on_conflict,
};

const WHOLE: StateFile = StateFile {
    through: memwal_wal::Position(1),
    after: None,
};

/// Fails if the table cannot have this many shards.
pub fn check_shards(base: &Base, shards: u32) -> Result<()> {
    let settings = base.settings().resharded(shards, Uuid::nil())?;
    Ok(validate(base.layout().columns(), &settings)?)
}

/// Changes the number of shards. Call it once every acknowledged write is in the base table, and this
/// handle has been stopped. `carried_over` is the state that the new shards need from the old ones.
pub async fn reshard(table: &Table, shards: u32, carried_over: Vec<u8>) -> Result<()> {
    let switch = |base: &Base, sharding_epoch| {
        settings_update(&base.settings().resharded(shards, sharding_epoch)?)
    };
    begin_sharding_epoch(table, shards, carried_over, None, switch).await
}

/// Stores `carried_over`, then commits `switch`. If that adds files, `sweeps` is the sweep count from
/// before they were written.
pub(crate) async fn begin_sharding_epoch<C: Into<Commit>>(
    table: &Table,
    shards: u32,
    carried_over: Vec<u8>,
    sweeps: Option<Sweeps>,
    switch: impl Fn(&Base, Uuid) -> Result<C>,
) -> Result<()> {
    let sharding_epoch = Uuid::new_v4();
    let (first, id) = (table.first_shard()?, carried_over_id(sharding_epoch));
    first.state(id).write(WHOLE, carried_over).await?;
    table.check_owns_all().await?;
    // A dropped table of this name may have had more shards, and left them sealed.
    let (storage, dir, buckets) = (table.storage(), table.dir(), ShardId::buckets(shards));
    for id in shards_on_disk(storage, dir).await? {
        if buckets.contains(&id) {
            Shard::load(storage, dir, id).await?.unseal().await?;
        }
    }
    // Bypasses `CommitLock`, which would load the new version: this handle is stopped, and cannot follow
    // a change of sharding epoch.
    retry_on_conflict(MAX_COMMIT_ATTEMPTS, || async {
        let base = table.refresh().await?;
        table.check_owns_all().await?;
        if let Some(noted) = sweeps {
            check_unswept(table, noted).await?;
        }
        let commit: Commit = switch(&base, sharding_epoch)?.into();
        let commit = commit.with_checksums(table.storage());
        commit.apply(base.dataset().clone()).await.map(|_| Some(()))
    })
    .await
}

/// The state that was stored when the current sharding epoch began.
pub async fn carried_over(table: &Table) -> Result<Option<Vec<u8>>> {
    match table.base().settings().sharding_epoch {
        Some(sharding_epoch) => {
            let id = carried_over_id(sharding_epoch);
            table.first_shard()?.state(id).read(WHOLE).await.map(Some)
        }
        None => Ok(None),
    }
}

pub(crate) fn carried_over_id(sharding_epoch: Uuid) -> Uuid {
    Uuid::new_v5(&sharding_epoch, b"inheritance")
}
