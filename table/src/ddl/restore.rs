//! Restoring an earlier version of the base table, and detecting and accepting another program's restore.

use lance::dataset::transaction::Operation;
use lance_table::io::commit::ManifestNamingScheme;
use memwal_schema::{Settings, validate};
use uuid::Uuid;

use super::reshard::begin_sharding_epoch;
use crate::base::stored_settings;
use crate::commit::Commit;
use crate::dataset::load_dataset;
use crate::generation::read::check_columns_of;
use crate::{Base, CommitLock, Error, Generation, Result, ShardId, Table, mem_wal_index};

/// Like [`super::reshard()`]. The new version has the columns, rows and indexes of `earlier`, and the key
/// that the table had then.
pub async fn restore(table: &Table, earlier: &Base, carried_over: Vec<u8>) -> Result<()> {
    let switch = |base: &Base, sharding_epoch| {
        let settings = restored_settings(base, earlier, sharding_epoch)?;
        let commit = Commit::from(Operation::Restore {
            version: earlier.version(),
        });
        mem_wal_index::keeping_setting(commit, base, Some(earlier))
            .with_progress(base.progress().clone())
            .with_settings(&settings)
    };
    begin_sharding_epoch(
        table,
        table.base().settings().shards,
        carried_over,
        None,
        switch,
    )
    .await
}

/// Fails if the table cannot go on from `earlier`.
pub fn check_restore(base: &Base, earlier: &Base) -> Result<()> {
    restored_settings(base, earlier, Uuid::nil()).map(drop)
}

fn restored_settings(base: &Base, earlier: &Base, sharding_epoch: Uuid) -> Result<Settings> {
    let then = stored_settings(earlier.dataset())?;
    let settings = base
        .settings()
        .restored(then.as_ref().unwrap_or(base.settings()), sharding_epoch);
    let (version, columns) = (earlier.version(), earlier.layout().columns());
    let refusal = |problem: Error| {
        Error::Conflict(format!("version {version} cannot be restored: {problem}"))
    };
    validate(columns, &settings).map_err(|problem| refusal(problem.into()))?;
    if base.has_mem_wal_index() {
        mem_wal_index::check_publishable(columns, &settings.key).map_err(refusal)?;
    }
    Ok(settings)
}

/// For each shard, the last generation that was merged and then removed from the shard's manifest.
pub(crate) struct Unlisted(Vec<(ShardId, Generation)>);

impl Unlisted {
    /// Call it before reading the base table, which must then hold every generation that this names.
    pub(crate) fn of(table: &Table) -> Self {
        let shards = table.shards().iter();
        let unlisted = shards.map(|shard| (shard.id(), shard.manifest().last_unlisted()));
        Self(unlisted.collect())
    }

    pub(crate) fn missing_from(&self, base: &Base) -> Vec<(ShardId, Generation)> {
        let mut missing = self.0.clone();
        missing.retain(|(shard, last)| base.merged(*shard) < *last);
        missing
    }

    pub(crate) fn check(&self, table: &Table, base: &Base) -> Result<()> {
        if self.missing_from(base).is_empty() {
            return Ok(());
        }
        Err(Error::Damaged(format!(
            "it was restored to an old version, so version {} lacks writes that were acknowledged; \
             to go on without them, POST /api/v1/tables/{}/resume; to keep them, first restore the \
             version before that restore; if nobody restored it, manifest /{} is missing",
            base.version(),
            table.name(),
            ManifestNamingScheme::V2.manifest_path(table.dir(), base.version() + 1),
        )))
    }
}

/// Records that the writes which a restore or an overwrite removed are meant to be gone. Call it on a
/// table that was just opened and is not being served.
pub async fn accept_restore(table: &Table) -> Result<()> {
    let base = table.base();
    let mut progress = base.progress().clone();
    for (shard, last) in Unlisted::of(table).missing_from(&base) {
        progress.skip(shard, last);
    }
    for shard in table.shards() {
        let mut unmerged: Vec<_> = shard.manifest().generations().collect();
        unmerged.retain(|listed| listed.number > base.merged(shard.id()));
        for listed in &unmerged {
            let dir = shard.generation_dir(listed);
            // A generation that is itself damaged is left to a repair.
            let generation = match load_dataset(table.storage(), &dir).await {
                Err(error @ Error::Storage(_)) => return Err(error),
                Ok(Some(generation)) => generation,
                _ => continue,
            };
            match check_columns_of(table, &generation).await {
                Err(Error::Damaged(_)) => progress.skip(shard.id(), listed.number),
                outcome => outcome?,
            }
        }
    }
    let compacted_sstables = progress.since(base.progress());
    if compacted_sstables.is_empty() {
        return Ok(());
    }
    let commit = match base.has_mem_wal_index() {
        true => Operation::UpdateMemWalState { compacted_sstables }.into(),
        false => Commit::empty(),
    };
    let lock = CommitLock::acquire(table).await;
    let commit = commit.with_progress(progress);
    lock.commit(&base, commit).await.map(drop)
}
