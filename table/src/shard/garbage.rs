//! Deleting the files of a shard that a manifest has made unreachable.

use uuid::Uuid;

use super::{Shard, ShardManifest};
use crate::{Generation, Result};

/// Lance's readers start at the version hint and read forwards, so they get a few versions' slack.
const SPARE_MANIFESTS: u64 = 4;

impl Shard {
    /// The caller vouches that every reader has seen `manifest` or a later one, and that none has a
    /// version of the base table that lacks generation `merged`.
    pub async fn delete_unreachable(
        &self,
        table_id: Uuid,
        manifest: &ShardManifest,
        merged: Generation,
    ) -> Result<()> {
        // A manifest is visible a moment before it is durable.
        self.storage.sync_dir(&self.manifest_dir()).await?;

        // Replay starts after these entries, and a paused writer is stopped by a fence, which stays.
        self.log().trim(manifest.replay_after()).await?;
        self.delete_old_state(table_id, manifest.replay_after())
            .await?;

        // A generation this old is merged, or is a failed flush's, whose number another has taken.
        let first_needed = manifest.oldest_generation().min(merged.next());
        for name in self.storage.list_dirs(&self.dir).await? {
            let number = name
                .rsplit_once("_gen_")
                .and_then(|(_, number)| number.parse().ok());
            if number.is_some_and(|number| Generation(number) < first_needed) {
                self.storage
                    .delete_dir(&self.dir.clone().join(name))
                    .await?;
            }
        }

        // A paused process can write into an emptied slot, but believes only the highest version.
        let mut versions = self.manifest_versions().await?;
        versions.retain(|version| version + SPARE_MANIFESTS < manifest.version());
        self.storage
            .delete(
                versions
                    .into_iter()
                    .map(|version| self.manifest_path(version))
                    .collect::<Vec<_>>(),
            )
            .await
    }
}
