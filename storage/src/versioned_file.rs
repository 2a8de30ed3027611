//! A small value in storage that changes rarely, and only by compare-and-swap.

use bytes::Bytes;
use object_store::path::Path;

use crate::{Result, Storage};

/// Each version is a file that is created only if absent. The highest is the truth.
#[derive(Debug)]
pub struct VersionedFile {
    storage: Storage,
    dir: Path,
}

impl VersionedFile {
    pub fn new(storage: &Storage, dir: Path) -> Self {
        Self {
            storage: storage.clone(),
            dir,
        }
    }

    pub async fn version(&self) -> Result<u64> {
        Ok(self.versions().await?.into_iter().max().unwrap_or(0))
    }

    pub async fn has_version(&self, version: u64) -> Result<bool> {
        Ok(self.storage.read(&self.path(version)).await?.is_some())
    }

    /// The latest version, which is durable, and its value. Version 0 has none.
    pub async fn read(&self) -> Result<(u64, Option<Bytes>)> {
        loop {
            let version = self.version().await?;
            self.storage.sync_dir(&self.dir).await?;
            // It is gone only if a newer one has replaced it meanwhile.
            let value = self.storage.read(&self.path(version)).await?;
            if value.is_some() || version == 0 {
                return Ok((version, value));
            }
        }
    }

    /// Stores the successor of `version`. False if somebody else has.
    pub async fn replace(&self, version: u64, value: Vec<u8>) -> Result<bool> {
        if !self.storage.create(&self.path(version + 1), value).await? {
            return Ok(false);
        }
        // Had we been paused, ours could lie in a slot that was emptied long ago.
        let (older, others): (Vec<_>, Vec<_>) = self
            .versions()
            .await?
            .into_iter()
            .partition(|stored| *stored <= version);
        self.storage
            .delete(
                older
                    .into_iter()
                    .map(|old| self.path(old))
                    .collect::<Vec<_>>(),
            )
            .await?;
        Ok(others == [version + 1])
    }

    async fn versions(&self) -> Result<Vec<u64>> {
        let files = self.storage.list(&self.dir).await?;
        let names = files.iter().filter_map(|file| file.location.filename());
        let numbered = |name: &str| {
            name.strip_suffix(".json")?
                .parse()
                .ok()
                .filter(|version: &u64| format!("{version}.json") == name)
        };
        Ok(names.filter_map(numbered).collect())
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    fn path(&self, version: u64) -> Path {
        self.dir.clone().join(format!("{version}.json"))
    }
}
