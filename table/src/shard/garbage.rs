//! Deleting the files of a shard that a manifest has made unreachable.

use memwal_wal::Position;
use object_store::path::Path;
use uuid::Uuid;

use super::{Shard, ShardManifest};
use crate::{Generation, Result};

impl Shard {
    /// Every generation in storage, listed or not.
    pub(super) async fn generation_dirs(&self) -> Result<Vec<(Generation, Path)>> {
        let numbered = |name: String| {
            let number = name.rsplit_once("_gen_")?.1.parse().ok()?;
            Some((Generation(number), self.dir.clone().join(name)))
        };
        let names = self.storage.list_dirs(&self.dir).await?;
        Ok(names.into_iter().filter_map(numbered).collect())
    }

    /// The caller vouches that every reader has seen `manifest` or a later one, and that none has a
    /// version of the base table that lacks generation `merged`.
    pub async fn delete_unreachable(
        &self,
        table_id: Uuid,
        manifest: &ShardManifest,
        merged: Generation,
    ) -> Result<()> {
        debug_assert!(
            manifest.version() <= self.manifest().version(),
            "invariant 7"
        );
        let versions = self.manifests.versions().await?;
        let trimmed = self.trimmed_through(versions.first().copied()).await?;
        // Replay starts after these entries, and a paused writer is stopped by a fence, which stays.
        self.log().trim(trimmed, manifest.replay_after()).await?;
        *self.trimmed.lock() = trimmed.max(manifest.replay_after());
        self.state(table_id)
            .delete_old(manifest.replay_after())
            .await?;

        // An older generation is merged, or is left from a failed flush whose number was used again.
        let first_needed = manifest.oldest_generation().min(merged.next());
        for (number, dir) in self.generation_dirs().await? {
            if number < first_needed {
                self.storage.delete_dir(&dir).await?;
            }
        }

        let current = manifest.version();
        Ok(self.manifests.delete_old(&versions, current).await?)
    }

    /// Manifests are deleted only after a trim, so the oldest one shows how far earlier processes have got.
    async fn trimmed_through(&self, oldest_version: Option<u64>) -> Result<Position> {
        let known = *self.trimmed.lock();
        let Some(version) = oldest_version.filter(|_| known == Position::default()) else {
            return Ok(known);
        };
        let oldest = self.read_manifest(version).await?;
        Ok(oldest.map_or(known, |manifest| manifest.replay_after()))
    }
}
