//! Deleting the files of a shard that a manifest has made unreachable.

use memwal_wal::{Epoch, Position};
use uuid::Uuid;

use super::{Shard, ShardManifest};
use crate::{Generation, Result};

/// Collects one shard's garbage, round after round.
#[derive(Debug, Default)]
pub struct ShardGarbage {
    /// How far it has trimmed the log.
    trimmed: Position,
    /// The epoch whose fence the trimming has passed. Until the next takeover, the log need not be listed.
    past_fence_of: Option<Epoch>,
}

impl ShardGarbage {
    /// The caller vouches that every reader has seen `manifest` or a later one, and that none has a
    /// version of the base table that lacks generation `merged`.
    pub async fn delete_unreachable(
        &mut self,
        shard: &Shard,
        table_id: Uuid,
        manifest: &ShardManifest,
        merged: Generation,
    ) -> Result<()> {
        debug_assert!(
            manifest.version() <= shard.manifest().version(),
            "invariant 7"
        );
        let versions = shard.manifests.file.versions().await?;
        self.trim_log(shard, manifest, versions.first().copied())
            .await?;
        shard
            .state(table_id)
            .delete_old(manifest.replay_after())
            .await?;

        // An older generation is merged, or is left from a failed flush whose number was used again.
        let first_needed = manifest.oldest_generation().min(merged.next());
        for (number, dir) in shard.generation_dirs().await? {
            if number < first_needed {
                shard.storage.delete_dir(&dir).await?;
            }
        }

        let current = manifest.version();
        Ok(shard.manifests.file.delete_old(&versions, current).await?)
    }

    /// Replay starts after the flushed entries, and a paused writer is stopped by a fence, which stays.
    async fn trim_log(
        &mut self,
        shard: &Shard,
        manifest: &ShardManifest,
        oldest_version: Option<u64>,
    ) -> Result<()> {
        let (log, epoch, through) = (shard.log(), manifest.epoch(), manifest.replay_after());
        if let Some(version) = oldest_version.filter(|_| self.trimmed == Position::default()) {
            // Manifests are deleted only after a trim, so the oldest one shows how far earlier processes have got.
            let oldest = shard.manifests.read(version).await?;
            self.trimmed = oldest
                .map(|manifest| manifest.replay_after())
                .unwrap_or_default();
        }
        if self.past_fence_of == Some(epoch) {
            log.trim_after_fence(self.trimmed, through).await?;
        } else {
            log.trim(self.trimmed, through).await?;
            let fence = log.fence_of(epoch).await?;
            self.past_fence_of = fence.filter(|fence| *fence <= through).map(|_| epoch);
        }
        self.trimmed = self.trimmed.max(through);
        Ok(())
    }
}
