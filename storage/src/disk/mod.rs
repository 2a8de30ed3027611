//! The local disk backend: directory syncs, and removing half-written files and empty directories.

mod cached;
mod staged;
mod store;

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::time::SystemTime;

use async_trait::async_trait;
use object_store::local::LocalFileSystem;
use object_store::path::Path;

use crate::storage::Backend;
use crate::{Error, Result};

pub(crate) use store::Disk;

#[async_trait]
impl Backend for LocalFileSystem {
    async fn sync_dir(&self, dir: &Path) -> io::Result<()> {
        match run(self, dir, |dir| File::open(dir)?.sync_all()).await {
            // A file system that cannot sync a directory is a read-only image, so there is nothing to sync.
            Err(error) if error.kind() == ErrorKind::InvalidInput => Ok(()),
            outcome => outcome,
        }
    }
}

/// Whether the kernel or the file system lacks a call or one of its flags.
fn is_unsupported(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::InvalidInput | ErrorKind::Unsupported
    )
}

/// Lance never syncs, and on `file://` most of its writes bypass a store wrapper. Under this scheme
/// it uses the store that it is given, which syncs each file and its directory.
pub(crate) fn uri(disk: &LocalFileSystem, dir: &Path) -> Result<String> {
    let unusable = |()| Error::Invalid(format!("/{dir} cannot be written as a URL"));
    let url = url::Url::from_file_path(disk.path_to_filesystem(dir)?).map_err(unusable)?;
    Ok(format!("file-object-store://{}", url.path()))
}

/// Does blocking work on `path`. If there is nothing there, there is nothing to do.
pub(crate) async fn run(
    disk: &LocalFileSystem,
    path: &Path,
    work: impl FnOnce(PathBuf) -> io::Result<()> + Send + 'static,
) -> io::Result<()> {
    let on_disk = disk.path_to_filesystem(path)?;
    unless_gone(tokio::task::spawn_blocking(move || work(on_disk)).await?)
}

fn unless_gone(outcome: io::Result<()>) -> io::Result<()> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}

/// Deletes chosen half-written files. The store writes `x` as `x#1` and then renames it, and its listings
/// skip such names, so this walks the directories itself.
pub(crate) fn delete_staged(
    root: PathBuf,
    before: SystemTime,
    is_chosen: impl Fn(&Path) -> bool,
) -> io::Result<()> {
    let mut dirs = vec![root];
    while let Some(dir) = dirs.pop() {
        // Ignores directories and files that are deleted during the walk.
        for entry in std::fs::read_dir(dir).into_iter().flatten().flatten() {
            let (path, Ok(metadata)) = (entry.path(), entry.metadata()) else {
                continue;
            };
            if metadata.is_dir() {
                dirs.push(path);
            } else if staged_target(&path).is_some_and(|target| is_chosen(&target))
                && metadata.modified()? < before
            {
                unless_gone(std::fs::remove_file(path))?;
            }
        }
    }
    Ok(())
}

pub(crate) fn delete_empty_dirs(dir: PathBuf) -> io::Result<()> {
    for entry in std::fs::read_dir(&dir)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            unless_gone(delete_empty_dirs(entry.path()))?;
        }
    }
    match std::fs::remove_dir(dir) {
        Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => Ok(()),
        outcome => outcome,
    }
}

fn staged_target(path: &std::path::Path) -> Option<Path> {
    let (target, attempt) = path.to_str()?.rsplit_once('#')?;
    attempt
        .parse::<u32>()
        .ok()
        .and_then(|_| Path::from_absolute_path(target).ok())
}

pub(crate) fn create_synced(dir: &std::path::Path) -> io::Result<PathBuf> {
    let absolute = std::path::absolute(dir)?;
    let missing = absolute.ancestors().take_while(|dir| !dir.exists()).count();
    std::fs::create_dir_all(&absolute)?;
    for parent in absolute.ancestors().skip(1).take(missing) {
        File::open(parent)?.sync_all()?;
    }
    absolute.canonicalize()
}
