//! Taking a shard from whoever had it: raise the epoch, fence the log, confirm the epoch.

use lance_table::system_index::mem_wal::ShardStatus;
use memwal_wal::{Appender, Epoch, Position};
use uuid::Uuid;

use super::manifest_store::MAX_ATTEMPTS;
use super::{Shard, ShardId, ShardManifest};
use crate::ddl::drop::Dropping;
use crate::{Error, Result};

/// The right to write to a shard.
#[derive(Debug)]
pub struct Ownership {
    /// Its last position is our fence.
    pub appender: Appender,
    /// The entries between this and the fence are not flushed, and must be replayed.
    pub replay_after: Position,
}

impl Shard {
    /// Makes the caller the shard's only writer. `sharded_by_spec` says whether the table has a
    /// sharding specification, which a new shard's manifest must name.
    ///
    /// It fails if somebody else has claimed the shard since it was loaded, so that a claimant who
    /// was paused does not take the shard from a later one.
    pub async fn claim(&self, sharded_by_spec: bool) -> Result<Ownership> {
        let activate = |mut next: ShardManifest| async move {
            if next.is_sealed() {
                return Err(Error::Fenced("it was dropped".into()));
            }
            next.0.shard_spec_id = next.0.shard_spec_id.max(sharded_by_spec.into());
            next.check_owner(self.claimed.lock().unwrap_or(self.found))?;
            Ok(next)
        };
        let epoch = self.raise_epoch(activate).await?;
        *self.claimed.lock() = Some(epoch);
        let appender = self.fence(epoch).await?;
        self.confirm(appender).await
    }

    pub(crate) fn is_owned(&self) -> bool {
        self.claimed.lock().is_some()
    }

    pub(crate) fn had_an_owner(&self) -> bool {
        self.found > Epoch(0)
    }

    /// Fails if we have claimed the shard and lost it, or if its table was dropped.
    pub(crate) async fn check_ownership(&self) -> Result<()> {
        let manifest = self.refresh().await?;
        match *self.claimed.lock() {
            Some(epoch) => manifest.check_owner(epoch),
            None if manifest.is_sealed() => Err(Error::Fenced("it was dropped".into())),
            None => Ok(()),
        }
    }

    /// `prepare` gets each manifest that is about to be built on, and may change or refuse it.
    async fn raise_epoch<Prepared: Future<Output = Result<ShardManifest>>>(
        &self,
        prepare: impl Fn(ShardManifest) -> Prepared,
    ) -> Result<Epoch> {
        for _ in 0..MAX_ATTEMPTS {
            let mut next = prepare(self.refresh().await?.as_ref().clone()).await?;
            next.0.writer_epoch += 1;
            let (epoch, version) = (next.epoch(), next.version() + 1);
            if self.manifests.write_successor(next).await? {
                // If our version is far behind, it may be in an emptied slot, and another writer may have
                // had this epoch.
                let highest = self.refresh().await?;
                return match self.manifests.file.counts(version, highest.version()) {
                    true => Ok(epoch),
                    false => Err(memwal_wal::Error::Fenced(highest.epoch()).into()),
                };
            }
        }
        Err(self.manifests.contended())
    }

    async fn fence(&self, epoch: Epoch) -> Result<Appender> {
        let manifest = self.manifest();
        let last_seen = Position(manifest.0.wal_entry_position_last_seen);
        let after = manifest.replay_after().max(last_seen);
        let claimant = Uuid::new_v4().to_string();
        Ok(self.log().fence(epoch, &claimant, after).await?)
    }

    /// Checks that the epoch is still ours and the fence is still ahead of the flushed entries. If we
    /// were paused and overtaken, our manifest or our fence may be in a slot that garbage collection had
    /// emptied.
    async fn confirm(&self, appender: Appender) -> Result<Ownership> {
        let manifest = self.refresh().await?;
        manifest.check_owner(appender.epoch())?;
        let replay_after = manifest.replay_after();
        if replay_after >= appender.last() {
            return Err(memwal_wal::Error::Fenced(manifest.epoch()).into());
        }
        Ok(Ownership {
            appender,
            replay_after,
        })
    }

    /// Writes an empty manifest after a damaged one. Every takeover and every flush adds a version, so
    /// the version number bounds the epoch and the generation number that were lost.
    async fn replace_damaged_manifest(&self) -> Result<()> {
        let version = self.manifests.file.version().await?;
        let mut replacement = ShardManifest::unwritten(self.id);
        replacement.0.version = version;
        replacement.0.writer_epoch = version;
        replacement.0.current_generation = version + 1;
        self.manifests.write_successor(replacement).await.map(drop)
    }

    /// Opens a dropped table's shard to a new table of the same name.
    pub(crate) async fn unseal(&self) -> Result<()> {
        let unsealing = self.manifests.update(|current| {
            let mut next = current.clone();
            next.0.status = ShardStatus::Active;
            Ok(current.is_sealed().then_some(next))
        });
        unsealing.await.map(drop)
    }
}

/// Seals and fences a dropped table's shard, and deletes all but its manifests and fences.
pub(crate) async fn retire(dropping: &Dropping<'_>, id: ShardId) -> Result<()> {
    let storage = dropping.storage;
    let shard = Shard::new(storage, &dropping.dir, id);
    if let Err(Error::Damaged(_)) = shard.refresh().await {
        shard.replace_damaged_manifest().await?;
    }
    let seal = |mut next: ShardManifest| async {
        next.0.status = ShardStatus::Sealed;
        dropping.check_unfinished().await.map(|()| next)
    };
    let epoch = shard.raise_epoch(seal).await?;
    let fence = shard.fence(epoch).await?.last();
    let emptying = shard.manifests.update(|current| {
        // A later epoch may be that of a new table's writer.
        current.check_owner(epoch)?;
        let mut next = current.flushed(fence, None);
        next.0.sstables.clear();
        next.0.shard_spec_id = 0;
        Ok((current.replay_after() < fence).then_some(next))
    });
    emptying.await?;
    shard.log().trim(Position::default(), fence).await?;
    // No later table uses these names: they are random, or hold the table's id.
    let states = shard.all_states().await?.into_iter();
    let mut dirs: Vec<_> = states.map(|state| state.path).collect();
    let generations = shard.generation_dirs().await?;
    dirs.extend(generations.into_iter().map(|(_, dir)| dir));
    dropping.check_unfinished().await?;
    for dir in dirs {
        storage.delete_dir(&dir).await?;
    }
    Ok(storage.delete_empty_dirs(&shard.state_root()).await?)
}
