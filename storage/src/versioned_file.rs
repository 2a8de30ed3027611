//! A small value that changes only by compare-and-swap.
//!
//! Each version is a file that is created only if absent, and the highest is the current value. Old
//! versions are deleted, so a paused process can succeed in creating a version that was superseded long
//! ago: an *emptied slot*. So a write counts only if a later listing shows that its slot cannot have been
//! emptied.

use bytes::Bytes;
use object_store::path::Path;

use crate::{Error, Result, Storage};

const MAX_READ_ATTEMPTS: usize = 32;

/// How the versions are named, and how many are kept.
#[derive(Clone, Copy, Debug)]
pub struct Versioning {
    pub name: fn(u64) -> String,
    /// The inverse of `name`. `None` for any other file.
    pub version: fn(&str) -> Option<u64>,
    /// How many versions below the highest are never deleted.
    pub spare: u64,
}

const NUMBERED_JSON: Versioning = Versioning {
    name: |version| format!("{version}.json"),
    version: |name| {
        let version: u64 = name.strip_suffix(".json")?.parse().ok()?;
        (format!("{version}.json") == name).then_some(version)
    },
    spare: 0,
};

#[derive(Clone, Debug)]
pub struct VersionedFile {
    storage: Storage,
    dir: Path,
    versioning: Versioning,
}

impl VersionedFile {
    /// The versions are `1.json`, `2.json` and so on, and only the highest is kept.
    pub fn new(storage: &Storage, dir: Path) -> Self {
        Self::with_versioning(storage, dir, NUMBERED_JSON)
    }

    pub fn with_versioning(storage: &Storage, dir: Path, versioning: Versioning) -> Self {
        Self {
            storage: storage.clone(),
            dir,
            versioning,
        }
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub fn path(&self, version: u64) -> Path {
        self.dir.clone().join((self.versioning.name)(version))
    }

    /// The stored versions, ascending.
    pub async fn versions(&self) -> Result<Vec<u64>> {
        let names = self.storage.backend().file_names(&self.dir).await?;
        let names = names.iter().map(String::as_str);
        let mut versions: Vec<_> = names.filter_map(self.versioning.version).collect();
        versions.sort_unstable();
        Ok(versions)
    }

    /// The highest version, or 0 if there is none.
    pub async fn version(&self) -> Result<u64> {
        Ok(self.versions().await?.pop().unwrap_or(0))
    }

    /// `None` if that version is not written yet, or is deleted.
    pub async fn read_version(&self, version: u64) -> Result<Option<Bytes>> {
        self.storage.read(&self.path(version)).await
    }

    /// The highest version and its value, if it is above `known`. It is durable when this returns, even
    /// if its writer never synced it.
    pub async fn read_after(&self, known: u64) -> Result<Option<(u64, Bytes)>> {
        for _ in 0..MAX_READ_ATTEMPTS {
            let highest = self.version().await?;
            if highest <= known {
                return Ok(None);
            }
            // It is gone only if newer versions have replaced it meanwhile.
            if let Some(value) = self.read_version(highest).await? {
                self.storage.sync_dir(&self.dir).await?;
                return Ok(Some((highest, value)));
            }
        }
        Err(Error::Failed(
            format!("/{} keeps changing", self.dir).into(),
        ))
    }

    /// Like [`Self::read_after`], with version 0 and no value if nothing is stored.
    pub async fn read(&self) -> Result<(u64, Option<Bytes>)> {
        let latest = self.read_after(0).await?;
        Ok(latest.map_or((0, None), |(version, value)| (version, Some(value))))
    }

    /// Creates `version` unless it exists. That may be in an emptied slot: see [`Self::counts`].
    pub async fn create(&self, version: u64, value: Vec<u8>) -> Result<bool> {
        self.storage.create(&self.path(version), value).await
    }

    /// Whether a version that the caller has created is sure to be the only one with its number.
    /// `highest` must come from a listing after that.
    pub fn counts(&self, created: u64, highest: u64) -> bool {
        (created..=created + self.versioning.spare).contains(&highest)
    }

    /// Deletes those of `versions` that are more than [`Versioning::spare`] below `highest`.
    pub async fn delete_old(&self, versions: &[u64], highest: u64) -> Result<()> {
        let old = versions
            .iter()
            .filter(|version| **version + self.versioning.spare < highest);
        let paths: Vec<_> = old.map(|version| self.path(*version)).collect();
        self.storage.delete(paths).await
    }

    /// Stores the successor of `version`. False if somebody else has, or may have.
    pub async fn replace(&self, version: u64, value: Vec<u8>) -> Result<bool> {
        if !self.create(version + 1, value).await? {
            return Ok(false);
        }
        let versions = self.versions().await?;
        self.delete_old(&versions, version + 1).await?;
        Ok(versions
            .last()
            .is_some_and(|highest| self.counts(version + 1, *highest)))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use object_store::memory::InMemory;

    use super::*;

    #[tokio::test]
    async fn a_write_into_an_emptied_slot_does_not_count() -> Result<()> {
        let file = VersionedFile::new(
            &Storage::on(
                Arc::new(InMemory::new()),
                &memwal_memory::Accountant::new(0),
            ),
            "a".into(),
        );
        assert!(file.replace(0, "first".into()).await?);
        assert!(!file.replace(0, "taken".into()).await?);
        assert!(file.replace(1, "second".into()).await?);
        assert_eq!(file.versions().await?, [2]);
        assert!(!file.replace(0, "paused".into()).await?);
        assert_eq!(file.read().await?, (2, Some("second".into())));
        Ok(())
    }
}
