//! Keeps a sweep for leftover files from taking those of work that will still commit.
//!
//! Such work may be another process's, and may commit on a later version than it began on. So it
//! notes the number of sweeps before it writes a file, and checks it between choosing a version and
//! committing. A sweep lists its suspects, raises the number, and takes the next version itself.

use memwal_storage::Register;

use crate::{Error, Result, Table};

const DIR: &str = "_memwal_sweeps";

/// The number of sweeps at some moment.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Sweeps(u64);

impl Table {
    pub(crate) async fn sweeps(&self) -> Result<Sweeps> {
        Ok(self.sweep_register().version().await.map(Sweeps)?)
    }

    /// Fails with [`Error::CommitLost`] if files written since `noted` may be gone.
    pub(crate) async fn check_unswept(&self, noted: Sweeps) -> Result<()> {
        (self.sweeps().await? == noted)
            .then_some(())
            .ok_or(Error::CommitLost)
    }

    /// Once this returns, no file of ours that was there before can enter a new version.
    pub async fn begin_sweep(&self) -> Result<()> {
        let Sweeps(number) = self.sweeps().await?;
        // If another sweep comes first, the number has risen all the same.
        self.sweep_register().replace(number, b"{}".into()).await?;
        self.outdate_plans().await
    }

    fn sweep_register(&self) -> Register {
        Register::new(self.storage(), self.dir().clone().join(DIR))
    }
}
