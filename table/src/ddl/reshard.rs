//! Beginning a new era, with another number of shards, a first key or new contents, while the shards are empty.
//!
//! One commit of the settings makes the switch. Opening the table then brings its MemWAL index, if any,
//! up to date. Shards that are no longer routed to stay on disk, since a paused writer must still collide.

use lance::dataset::transaction::Operation;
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

impl Base {
    /// Fails if the table cannot have this many shards.
    pub fn check_shards(&self, shards: u32) -> Result<()> {
        Ok(validate(
            self.layout().columns(),
            &self.settings().resharded(shards, Uuid::nil())?,
        )?)
    }
}

/// Call it once every acknowledged write is in the base table, and this handle has been stopped.
/// `inheritance` is what the new shards must know of the old ones.
pub async fn reshard(table: &Table, shards: u32, carried_over: Vec<u8>) -> Result<()> {
    let switch = |base: &Base, sharding_epoch| {
        settings_update(&base.settings().resharded(shards, sharding_epoch)?)
    };
    begin_sharding_epoch(table, shards, carried_over, None, switch).await
}

/// `sweeps` was noted before the files were written that `switch` adds, if it adds any.
pub(crate) async fn begin_sharding_epoch(
    table: &Table,
    shards: u32,
    carried_over: Vec<u8>,
    sweeps: Option<Sweeps>,
    switch: impl Fn(&Base, Uuid) -> Result<Operation>,
) -> Result<()> {
    let sharding_epoch = Uuid::new_v4();
    table
        .first_shard()?
        .write_state(carried_over_id(sharding_epoch), WHOLE, carried_over)
        .await?;
    table.check_claims().await?;
    // A dropped table of this name may have had more shards, and left them sealed.
    let buckets: Vec<_> = (0..shards).map(ShardId::of_bucket).collect();
    for id in shards_on_disk(table.storage(), table.dir())
        .await?
        .into_iter()
        .filter(|id| buckets.contains(id))
    {
        Shard::load(table.storage(), table.dir(), id)
            .await?
            .unseal()
            .await?;
    }
    // The table's handle is closed, and cannot follow a commit that begins an epoch. So it takes no lock.
    retry_on_conflict(MAX_COMMIT_ATTEMPTS, || async {
        let base = table.refresh().await?;
        table.check_claims().await?;
        if let Some(noted) = sweeps {
            check_unswept(table, noted).await?;
        }
        let commit = Commit::from(switch(&base, sharding_epoch)?);
        commit.apply(base.dataset().clone()).await.map(|_| Some(()))
    })
    .await
}

/// What the last [`reshard`] or [`super::set_key`] was given.
pub async fn carried_over(table: &Table) -> Result<Option<Vec<u8>>> {
    match table.base().settings().sharding_epoch {
        Some(sharding_epoch) => table
            .first_shard()?
            .read_state(carried_over_id(sharding_epoch), WHOLE)
            .await
            .map(Some),
        None => Ok(None),
    }
}

fn carried_over_id(sharding_epoch: Uuid) -> Uuid {
    Uuid::new_v5(&sharding_epoch, b"inheritance")
}
