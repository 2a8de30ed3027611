//! Which server a data directory belongs to: the one that started last.
//!
//! Correctness does not depend on this, since epochs and fences keep two writers apart. It picks the
//! winner, so that a replaced server claims no table again, and two that start together do not fence each
//! other.

use std::time::SystemTime;

use memwal_storage::{Storage, VersionedFile};
use memwal_table::{Error, Result};
use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;

const DIR: &str = "_memwal_server";

/// A server's hold on its data directory.
#[derive(Debug)]
pub struct DirectoryOwner {
    file: VersionedFile,
    is_in_bucket: bool,
    started: SystemTime,
    /// The version of the file that names us, or 0 if a later server was there first.
    held: OnceCell<u64>,
}

#[derive(Deserialize, Serialize)]
struct Holder {
    started: SystemTime,
}

impl DirectoryOwner {
    pub fn new(storage: &Storage) -> Self {
        Self {
            file: VersionedFile::new(storage, storage.root().clone().join(DIR)),
            is_in_bucket: storage.is_bucket(),
            started: SystemTime::now(),
            held: OnceCell::new(),
        }
    }

    /// Takes the directory if that is still to be done. Fails with [`Error::Fenced`] once a later
    /// server has it.
    pub async fn check(&self) -> Result<()> {
        let held = *self.held.get_or_try_init(|| self.take()).await?;
        match held > 0 && self.file.version().await? <= held {
            true => Ok(()),
            false => Err(Self::lost()),
        }
    }

    /// Like [`Self::check`], but cheaper in a bucket, where it misses two takeovers in a row.
    pub async fn poll(&self) -> Result<()> {
        match self.held.get() {
            Some(held @ 1..)
                if self.is_in_bucket && self.file.read_version(held + 1).await?.is_none() =>
            {
                Ok(())
            }
            _ => self.check().await,
        }
    }

    /// What a server that was replaced answers.
    pub fn lost() -> Error {
        Error::Fenced("another server took the data directory over".into())
    }

    async fn take(&self) -> Result<u64> {
        let started = self.started;
        let ours = serde_json::to_vec(&Holder { started });
        let ours = ours.map_err(|error| Error::Invalid(error.to_string()))?;
        loop {
            let (version, holder) = self.file.read().await?;
            let holder = holder.and_then(|bytes| serde_json::from_slice::<Holder>(&bytes).ok());
            // A start time in the future means that the clock was set back, not that the holder is newer.
            if holder
                .is_some_and(|other| started < other.started && other.started <= SystemTime::now())
            {
                return Ok(0);
            }
            if self.file.replace(version, ours.clone()).await? {
                return Ok(version + 1);
            }
        }
    }
}
