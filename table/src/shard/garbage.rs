//! Deleting the files of a shard that a manifest has made unreachable.

use memwal_wal::Position;
use uuid::Uuid;

use super::{Shard, ShardManifest};
use crate::{Generation, Result};

/// Collects one shard's garbage, round after round.
#[derive(Debug, Default)]
pub struct ShardGarbage {
    /// How far it has trimmed the log.
    trimmed: Position,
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
        let trimmed = self
            .trimmed_through(shard, versions.first().copied())
            .await?;
        // Replay starts after these entries, and a paused writer is stopped by a fence, which stays.
        shard.log().trim(trimmed, manifest.replay_after()).await?;
        self.trimmed = trimmed.max(manifest.replay_after());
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

    /// Manifests are deleted only after a trim, so the oldest one shows how far earlier processes have got.
    async fn trimmed_through(
        &self,
        shard: &Shard,
        oldest_version: Option<u64>,
    ) -> Result<Position> {
        let known = self.trimmed;
        let Some(version) = oldest_version.filter(|_| known == Position::default()) else {
            return Ok(known);
        };
        let oldest = shard.manifests.read(version).await?;
        Ok(oldest.map_or(known, |manifest| manifest.replay_after()))
    }
}
