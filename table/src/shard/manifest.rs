//! Shard manifests: who owns a shard, how much of its log is flushed, and which generations it has.
//!
//! They are the versions of a [`memwal_storage::VersionedFile`]. The specification's hint file can go
//! backwards, so a change has happened only when a listing shows it in the highest version.

use std::sync::Arc;

use lance_table::format::pb;
use lance_table::system_index::mem_wal::{self as spec, ShardStatus};
use memwal_storage::Versioning;
use memwal_wal::{Epoch, Position, name_number, numbered_name};
use object_store::path::Path;
use prost::Message;

use super::{Shard, ShardId};
use crate::{Error, Generation, GenerationRef, Result};

const EXTENSION: &str = "binpb";
/// Lance's readers start at the version hint and read forwards, so they get a few spare versions.
pub(super) const VERSIONING: Versioning = Versioning {
    name: |version| numbered_name(version, EXTENSION),
    version: |name| name_number(name, EXTENSION),
    spare: 4,
};
pub(super) const MAX_ATTEMPTS: usize = 32;

/// One version of a shard's manifest.
#[derive(Clone, Debug)]
pub struct ShardManifest(pub(super) spec::ShardManifest);

impl ShardManifest {
    pub(super) fn unwritten(id: ShardId) -> Self {
        Self(spec::ShardManifest {
            shard_id: id.0,
            version: 0,
            shard_spec_id: 0,
            shard_field_values: Default::default(),
            writer_epoch: 0,
            replay_after_wal_entry_position: 0,
            wal_entry_position_last_seen: 0,
            current_generation: 1,
            sstables: Vec::new(),
            status: ShardStatus::Active,
        })
    }

    pub fn version(&self) -> u64 {
        self.0.version
    }

    pub fn epoch(&self) -> Epoch {
        Epoch(self.0.writer_epoch)
    }

    /// The last entry that is flushed.
    pub fn replay_after(&self) -> Position {
        Position(self.0.replay_after_wal_entry_position)
    }

    pub fn next_generation(&self) -> Generation {
        Generation(self.0.current_generation)
    }

    /// The listed generations, oldest first.
    pub fn generations(&self) -> impl Iterator<Item = GenerationRef> + '_ {
        self.0.sstables.iter().map(GenerationRef::from)
    }

    /// Every generation before this one has been merged and taken off the list.
    pub fn oldest_generation(&self) -> Generation {
        let oldest = self.generations().next();
        oldest.map_or(self.next_generation(), |listed| listed.number)
    }

    /// The last generation that has been merged and taken off the list, or 0.
    pub(crate) fn last_unlisted(&self) -> Generation {
        Generation(self.oldest_generation().0.saturating_sub(1))
    }

    pub(crate) fn is_sealed(&self) -> bool {
        self.0.status == ShardStatus::Sealed
    }

    pub(super) fn check_owner(&self, epoch: Epoch) -> Result<()> {
        if self.epoch() != epoch {
            return Err(memwal_wal::Error::Fenced(self.epoch()).into());
        }
        Ok(())
    }

    fn follows(&self, earlier: &Self) -> bool {
        self.epoch() >= earlier.epoch()
            && self.replay_after() >= earlier.replay_after()
            && self.next_generation() >= earlier.next_generation()
    }

    pub(super) fn flushed(&self, through: Position, generation: Option<&GenerationRef>) -> Self {
        let mut next = self.0.clone();
        next.replay_after_wal_entry_position = through.0;
        next.wal_entry_position_last_seen = next.wal_entry_position_last_seen.max(through.0);
        if let Some(generation) = generation {
            debug_assert_eq!(generation.number, self.next_generation(), "invariant 4");
            next.sstables.push(generation.into());
            next.current_generation += 1;
        }
        Self(next)
    }

    pub(super) fn without(&self, merged: Generation) -> Option<Self> {
        let mut next = self.0.clone();
        next.sstables.retain(|listed| listed.generation > merged.0);
        (next.sstables.len() < self.0.sstables.len()).then_some(Self(next))
    }
}

impl Shard {
    /// The highest manifest in storage. It is durable, even if its writer never synced it.
    pub async fn refresh(&self) -> Result<Arc<ShardManifest>> {
        if let Some((version, bytes)) = self.manifests.read_after(self.manifest().version()).await?
        {
            let manifest = self.decode(&bytes, version).ok_or_else(|| {
                let path = self.manifests.path(version);
                Error::Damaged(format!("shard manifest /{path} is damaged"))
            })?;
            let mut latest = self.latest.lock();
            if version > latest.version() {
                *latest = manifest.into();
            }
        }
        Ok(self.manifest())
    }

    /// Fails if the manifest is behind the base table's merge progress. A flush would then reuse a
    /// generation number that counts as merged, and silently lose its rows.
    pub(crate) fn check_not_behind(&self, merged: Generation) -> Result<()> {
        let manifest = self.manifest();
        if manifest.next_generation() > merged {
            return Ok(());
        }
        let path = self.manifests.path(manifest.version() + 1);
        Err(Error::Damaged(format!("shard manifest /{path} is missing")))
    }

    /// Applies `change` to the highest manifest, until `change` finds nothing left to do in it.
    pub(super) async fn update(
        &self,
        change: impl Fn(&ShardManifest) -> Result<Option<ShardManifest>>,
    ) -> Result<Arc<ShardManifest>> {
        for _ in 0..MAX_ATTEMPTS {
            let current = self.refresh().await?;
            let Some(next) = change(&current)? else {
                return Ok(current);
            };
            debug_assert!(
                next.follows(&current),
                "invariant 3: {next:?} after {current:?}"
            );
            self.write_successor(next).await?;
        }
        Err(self.contended())
    }

    /// Writes a changed manifest as the version after its own. False if that version is taken.
    pub(super) async fn write_successor(&self, mut changed: ShardManifest) -> Result<bool> {
        changed.0.version += 1;
        let version = changed.0.version;
        let bytes = pb::ShardManifest::from(&changed.0).encode_to_vec();
        if !self.manifests.create(version, bytes).await? {
            return Ok(false);
        }
        // The hint is best effort: Lance probes forwards from a stale one, and we use it as a lower bound.
        let text = format!(r#"{{"version":{version}}}"#);
        if let Err(error) = self.storage.write(&self.hint_path(), text.into()).await {
            tracing::debug!(%error, "could not update a shard's version hint");
        }
        Ok(true)
    }

    /// The version in the hint file, or 0. It was durable once, but may not be the highest.
    pub(super) async fn hinted_version(&self) -> Result<u64> {
        let path = self.hint_path();
        let bytes = self.storage.read(&path).await?.unwrap_or_default();
        let hint: serde_json::Value = serde_json::from_slice(&bytes).unwrap_or_default();
        Ok(hint["version"].as_u64().unwrap_or(0))
    }

    /// `None` if that version is gone or damaged.
    pub(super) async fn read_manifest(&self, version: u64) -> Result<Option<ShardManifest>> {
        let bytes = self.manifests.read_version(version).await?;
        Ok(bytes.and_then(|bytes| self.decode(&bytes, version)))
    }

    pub(super) fn contended(&self) -> Error {
        Error::Storage(format!("the manifest of shard {} keeps changing", self.id).into())
    }

    fn decode(&self, bytes: &[u8], version: u64) -> Option<ShardManifest> {
        let manifest =
            spec::ShardManifest::try_from(pb::ShardManifest::decode(bytes).ok()?).ok()?;
        let is_whole = manifest.shard_id == self.id.0
            && manifest.version == version
            && manifest.current_generation > 0;
        is_whole.then_some(ShardManifest(manifest))
    }

    fn hint_path(&self) -> Path {
        self.manifests.dir().clone().join("version_hint.json")
    }
}
