//! Shard manifests: numbered files, each created only if absent. The highest is the truth.
//!
//! Old versions are deleted, so a paused process can succeed in writing a version that is long
//! past, and the specification's hint file can go backwards. Nothing here trusts either: a change
//! has happened only when a *listing* shows it in the highest version.

use std::sync::Arc;

use lance_table::format::pb;
use lance_table::system_index::mem_wal::{self as spec, ShardStatus};
use memwal_wal::{Epoch, Position, name_number, numbered_name};
use object_store::path::Path;
use prost::Message;

use super::{Shard, ShardId};
use crate::{Error, Generation, GenerationRef, Result};

const EXTENSION: &str = "binpb";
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

    pub(crate) fn is_sealed(&self) -> bool {
        self.0.status == ShardStatus::Sealed
    }

    pub(super) fn check_owner(&self, epoch: Epoch) -> Result<()> {
        if self.epoch() != epoch {
            return Err(memwal_wal::Error::Fenced(self.epoch()).into());
        }
        Ok(())
    }

    pub(super) fn flushed(&self, through: Position, generation: Option<&GenerationRef>) -> Self {
        let mut next = self.0.clone();
        next.replay_after_wal_entry_position = through.0;
        next.wal_entry_position_last_seen = next.wal_entry_position_last_seen.max(through.0);
        if let Some(generation) = generation {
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
        for _ in 0..MAX_ATTEMPTS {
            let highest = self.manifest_versions().await?.pop().unwrap_or(0);
            let known = self.manifest();
            if highest <= known.0.version {
                return Ok(known);
            }
            // It is gone only if newer versions made it old in the meantime.
            let path = self.manifest_path(highest);
            if let Some(bytes) = self.storage.read(&path).await? {
                let manifest = self
                    .decode(&bytes, highest)
                    .ok_or_else(|| Error::Damaged(format!("shard manifest /{path} is damaged")))?;
                self.storage.sync_dir(&self.manifest_dir()).await?;
                let mut latest = self.latest.lock();
                if highest > latest.0.version {
                    *latest = manifest.into();
                }
                return Ok(latest.clone());
            }
        }
        Err(self.contended())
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
            self.write_successor(next).await?;
        }
        Err(self.contended())
    }

    /// Writes a changed manifest as the version after its own. False if that version is taken.
    pub(super) async fn write_successor(&self, mut changed: ShardManifest) -> Result<bool> {
        changed.0.version += 1;
        let version = changed.0.version;
        let bytes = pb::ShardManifest::from(&changed.0).encode_to_vec();
        if !self
            .storage
            .create(&self.manifest_path(version), bytes)
            .await?
        {
            return Ok(false);
        }
        // Lance probes onwards from a stale hint, and to us it is only a lower bound.
        let text = format!(r#"{{"version":{version}}}"#);
        if let Err(error) = self.storage.write(&self.hint_path(), text.into()).await {
            tracing::debug!(%error, "could not update a shard's version hint");
        }
        Ok(true)
    }

    /// A version that has been durable, or 0.
    pub(super) async fn hinted_version(&self) -> Result<u64> {
        let bytes = self
            .storage
            .read(&self.hint_path())
            .await?
            .unwrap_or_default();
        let hint: serde_json::Value = serde_json::from_slice(&bytes).unwrap_or_default();
        Ok(hint["version"].as_u64().unwrap_or(0))
    }

    /// `None` if that version is gone or damaged.
    pub(super) async fn read_manifest(&self, version: u64) -> Result<Option<ShardManifest>> {
        let bytes = self.storage.read(&self.manifest_path(version)).await?;
        Ok(bytes.and_then(|bytes| self.decode(&bytes, version)))
    }

    /// The stored versions, ascending.
    pub(super) async fn manifest_versions(&self) -> Result<Vec<u64>> {
        let files = self.storage.list(&self.manifest_dir()).await?;
        let names = files.iter().filter_map(|file| file.location.filename());
        let mut versions: Vec<_> = names
            .filter_map(|name| name_number(name, EXTENSION))
            .collect();
        versions.sort_unstable();
        Ok(versions)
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

    fn manifest_dir(&self) -> Path {
        self.dir.clone().join("manifest")
    }

    fn hint_path(&self) -> Path {
        self.manifest_dir().join("version_hint.json")
    }

    pub(super) fn manifest_path(&self, version: u64) -> Path {
        self.manifest_dir().join(numbered_name(version, EXTENSION))
    }
}
