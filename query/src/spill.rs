//! The directories that queries and index builds spill to.

use std::collections::BTreeSet;
use std::env::temp_dir;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use tempfile::TempDir;

const PREFIX: &str = "memwal-spill-";
const MAX_REMOVALS: usize = 10;

/// The directories that this process has made and not yet removed.
static EXISTING: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());

/// A directory among the system's temporary files, which is removed when this is dropped.
#[derive(Debug)]
pub struct SpillDir {
    dir: TempDir,
    /// Tells other processes that its owner is alive.
    _lock: File,
    /// If set, dropping this also removes the workers' directories, since the process exits without waiting
    /// for their tasks.
    ends_process: bool,
}

impl SpillDir {
    /// From now on, Lance and DataFusion put this process's temporary files there. `None` if it cannot be
    /// created. Only work that spills then fails.
    pub fn for_this_process() -> Option<Self> {
        let mut dir = Self::create().ok()?;
        dir.ends_process = true;
        drop(tempfile::env::override_temp_dir(dir.path()));
        Some(dir)
    }

    /// Also removes the directories of processes that were killed.
    pub(crate) fn create() -> io::Result<Self> {
        remove_abandoned()?;
        loop {
            let dir = tempfile::Builder::new()
                .prefix(PREFIX)
                .tempdir_in(temp_dir())?;
            // Until it is locked, another process may take it for abandoned.
            match lock(dir.path()) {
                Ok(Some(_lock)) if dir.path().exists() => {
                    EXISTING.lock().insert(dir.path().into());
                    return Ok(Self {
                        dir,
                        _lock,
                        ends_process: false,
                    });
                }
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                _ => {}
            }
        }
    }

    pub(crate) fn path(&self) -> &Path {
        self.dir.path()
    }
}

impl Drop for SpillDir {
    fn drop(&mut self) {
        remove(self.path());
        let mut existing = EXISTING.lock();
        existing.remove(self.path());
        if self.ends_process {
            existing.iter().for_each(|dir| remove(dir));
        }
    }
}

/// Work that is being stopped can still add a file while the others are removed.
fn remove(dir: &Path) {
    for _ in 0..MAX_REMOVALS {
        if std::fs::remove_dir_all(dir).is_ok() {
            return;
        }
    }
}

/// `None` if somebody else has the lock.
fn lock(dir: &Path) -> io::Result<Option<File>> {
    let file = File::open(dir)?;
    match file.try_lock() {
        Ok(()) => Ok(Some(file)),
        Err(std::fs::TryLockError::WouldBlock) => Ok(None),
        Err(std::fs::TryLockError::Error(error)) => Err(error),
    }
}

fn remove_abandoned() -> io::Result<()> {
    for entry in std::fs::read_dir(temp_dir())?.flatten() {
        if entry.file_name().to_string_lossy().starts_with(PREFIX)
            && entry.file_type().is_ok_and(|kind| kind.is_dir())
            && let Ok(Some(_lock)) = lock(&entry.path())
        {
            // It may be another user's.
            drop(std::fs::remove_dir_all(entry.path()));
        }
    }
    Ok(())
}
