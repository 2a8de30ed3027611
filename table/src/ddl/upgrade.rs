//! The commits that a table may need when it is opened: the end of its creation, its migration from an
//! earlier format, or the start of a sharding epoch.
//!
//! Each is one commit that leaves the shards' files as they are, so a crash leaves it done or undone.

use lance::Dataset;
use lance::dataset::mem_wal::DatasetMemWalExt;
use memwal_storage::Storage;
use object_store::path::Path;
use parking_lot::Mutex;

use super::alter::settings_update;
use super::create;
use crate::base::stored_settings;
use crate::commit::Commit;
use crate::commit::progress::Progress;
use crate::dataset::open_dataset;
use crate::newer_lance::check_writable;
use crate::shard::shards_on_disk;
use crate::{Base, Error, MAX_COMMIT_ATTEMPTS, Result, mem_wal_index, retry_on_conflict};

/// Whether [`crate::Table::open`] would commit on top of `base`.
pub fn needs_upgrade(base: &Base) -> bool {
    !base.settings().has_current_format() || mem_wal_index::is_behind(base)
}

pub(crate) async fn run(storage: &Storage, dir: &Path, dataset: Dataset) -> Result<Dataset> {
    // `None` after a lost commit.
    let latest = Mutex::new(Some(dataset));
    retry_on_conflict(MAX_COMMIT_ATTEMPTS, || async {
        let known = latest.lock().take();
        let dataset = match known {
            Some(dataset) => dataset,
            None => open_dataset(storage, dir).await?.ok_or(Error::NotFound)?,
        };
        let Some(commit) = next_commit(storage, dir, &dataset).await? else {
            return Ok(Some(dataset));
        };
        let committed = commit.apply(dataset.into()).await?;
        *latest.lock() = Some(committed);
        Ok(None)
    })
    .await
}

pub(crate) async fn is_created(dataset: &Dataset) -> Result<bool> {
    let is_earlier_format =
        stored_settings(dataset)?.is_some_and(|stored| !stored.has_current_format());
    Ok(Progress::is_in(dataset.manifest())
        || (is_earlier_format && dataset.mem_wal_index_details().await?.is_some()))
}

async fn next_commit(storage: &Storage, dir: &Path, dataset: &Dataset) -> Result<Option<Commit>> {
    check_writable(dataset)?;
    if !is_created(dataset).await? {
        return create::last_step(storage, dir, dataset).await.map(Some);
    }
    let base = Base::new(dataset.clone(), None).await?;
    if !base.settings().has_current_format() {
        let shards = shards_on_disk(storage, dir).await?;
        let has_foreign_shard = shards.iter().any(|id| !id.is_bucket());
        return migration(&base, has_foreign_shard).map(Some);
    }
    mem_wal_index::is_behind(&base)
        .then(|| mem_wal_index::catch_up(&base))
        .transpose()
}

/// Formats 1 and 2 gave every table the MemWAL index, and kept the merge progress only there.
fn migration(base: &Base, has_foreign_shard: bool) -> Result<Commit> {
    let settings = base.settings().in_current_format();
    if let Some(index) = base.mem_wal_index()
        && !has_foreign_shard
        && !mem_wal_index::is_another_programs(index)
    {
        return mem_wal_index::withdraw(base)?.with_settings(&settings);
    }
    Ok(Commit::from(settings_update(&settings)?).with_progress(base.progress().clone()))
}
