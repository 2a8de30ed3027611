//! Keeps a sweep for orphan files from deleting the files of work that will still commit.
//!
//! Such work may be another process's, and may commit on a later version than it began on. So it reads
//! the sweep count before it writes a file, and checks it between choosing a version and committing. A
//! sweep lists its candidates, raises the count, and makes a fence commit.

use memwal_storage::VersionedFile;

use crate::{CommitLock, Error, Result, Table};

const DIR: &str = "_memwal_sweeps";

/// The number of sweeps at some moment.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Sweeps(u64);

pub(crate) async fn count_sweeps(table: &Table) -> Result<Sweeps> {
    Ok(sweep_counter(table).version().await.map(Sweeps)?)
}

/// Fails with [`Error::CommitLost`] if files written since `noted` may be gone.
pub(crate) async fn check_unswept(table: &Table, noted: Sweeps) -> Result<()> {
    if count_sweeps(table).await? != noted {
        return Err(Error::CommitLost);
    }
    Ok(())
}

/// Once this returns, no uncommitted file that memwal wrote before the call can enter a new version.
pub async fn begin_sweep(table: &Table) -> Result<()> {
    let Sweeps(number) = count_sweeps(table).await?;
    // If another sweep comes first, the number has risen all the same.
    sweep_counter(table).replace(number, b"{}".into()).await?;
    CommitLock::acquire(table).await.fence().await
}

fn sweep_counter(table: &Table) -> VersionedFile {
    VersionedFile::new(table.storage(), table.dir().clone().join(DIR))
}
