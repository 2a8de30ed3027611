//! Deleting a file whose name may be used again while the caller is paused.

use std::fs::File;
use std::io::{self, ErrorKind};

use object_store::path::Path;
use rustix::fs::{AtFlags, unlinkat};

use crate::error::at;
use crate::{Result, Storage, disk};

/// On a disk it is bound to the directory that held the file, and so misses any in a later directory of that name.
/// A bucket has no directories, and its client no conditional delete.
#[derive(Debug)]
pub struct Deletion {
    storage: Storage,
    path: Path,
    dir: Option<File>,
}

impl Deletion {
    /// `None` if the file's directory is gone.
    pub async fn prepare(storage: &Storage, path: Path) -> Result<Option<Self>> {
        let mut dir = None;
        if let Some(disk) = storage.disk() {
            let on_disk = disk.path_to_filesystem(&path.parent().unwrap_or_default())?;
            dir = match tokio::fs::File::open(on_disk).await {
                Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
                opened => Some(opened.map_err(at(&path))?.into_std().await),
            };
        }
        let storage = storage.clone();
        Ok(Some(Self { storage, path, dir }))
    }

    pub async fn run(self) -> Result<()> {
        let (Some(disk), Some(dir)) = (self.storage.disk(), self.dir) else {
            return self.storage.delete([self.path]).await;
        };
        let unlink = move |file: std::path::PathBuf| {
            let name = file.file_name().unwrap_or_default();
            unlinkat(dir, name, AtFlags::empty()).map_err(io::Error::from)
        };
        disk::run(disk, &self.path, unlink)
            .await
            .map_err(at(&self.path))
    }
}

#[cfg(test)]
mod tests {
    use memwal_memory::Accountant;

    use super::*;

    #[tokio::test]
    async fn a_late_deletion_spares_the_file_of_a_later_directory() {
        let scratch = tempfile::tempdir().unwrap();
        let storage = Storage::local(scratch.path(), &Accountant::new(0)).unwrap();
        let dir = storage.root().clone().join("tags");
        let tag = dir.clone().join("v1.json");
        storage.write(&tag, b"old".into()).await.unwrap();
        let prepare = async || Deletion::prepare(&storage, tag.clone()).await.unwrap();
        let (paused, prompt) = (prepare().await.unwrap(), prepare().await.unwrap());

        prompt.run().await.unwrap();
        storage.delete_empty_dirs(&dir).await.unwrap();
        assert!(prepare().await.is_none());
        storage.write(&tag, b"new".into()).await.unwrap();
        paused.run().await.unwrap();
        assert!(storage.exists(&tag).await.unwrap());
    }
}
