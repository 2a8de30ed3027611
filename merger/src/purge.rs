//! The last step of a purge: once a version holds no dead row, deletes every older file that may.

use std::time::Duration;

use memwal_table::blob::delete_unused_packs;
use memwal_table::fsck::SET_ASIDE_DIR;
use memwal_table::{Error, Result, ShardGarbage, Table};
use tokio::time::{Instant, sleep};

use crate::gc::delete_versions_before;

/// Longer than a query may take by default.
const MAX_WAIT_FOR_READS: Duration = Duration::from_secs(120);
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Deletes the versions before the latest, whatever `retain` says, and the logs and generations that it holds.
/// Readers in other processes get `grace` to finish first.
pub(crate) async fn delete_history(table: &Table, grace: Duration) -> Result<()> {
    let manifests: Vec<_> = table
        .shards()
        .iter()
        .map(|shard| shard.manifest())
        .collect();
    let base = table.refresh().await?;
    let (version, table_id) = (base.version(), base.settings().state_id());

    sleep(grace).await;
    let deadline = Instant::now() + MAX_WAIT_FOR_READS;
    while table.in_use().iter().any(|held| held.version() < version)
        || !delete_versions_before(table, version).await?
    {
        if Instant::now() > deadline {
            return Err(Error::Storage(
                "a read still uses an old version; try again".into(),
            ));
        }
        sleep(POLL_INTERVAL).await;
    }

    delete_unused_packs(table, &base).await?;
    for (shard, manifest) in table.shards().iter().zip(manifests) {
        table.check_running()?;
        ShardGarbage::default()
            .delete_unreachable(shard, table_id, &manifest, base.merged(shard.id()))
            .await?;
    }
    Ok(table
        .storage()
        .delete_dir(&table.dir().clone().join(SET_ASIDE_DIR))
        .await?)
}
