//! The commit lock, through which an open table commits, and fence commits.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio::sync::{Mutex, OwnedMutexGuard};

use super::{Commit, MAX_COMMIT_ATTEMPTS, Precondition, retry_on_conflict};
use crate::gc::sweeps::check_unswept;
use crate::{Base, Error, Result, Table};

/// What the commits of one table share within a process.
#[derive(Debug, Default)]
pub(crate) struct Commits {
    mutex: Arc<Mutex<()>>,
    /// A commit that required [`Precondition::OwnsShards`] is indeterminate: it failed, but may still land.
    is_indeterminate: AtomicBool,
}

impl Commits {
    pub(super) async fn lock(&self) -> OwnedMutexGuard<()> {
        self.mutex.clone().lock_owned().await
    }
}

/// The right to commit to a table. It serialises this process's commits, so that they do not conflict.
/// Against other processes, the only guard is that each version can be created once.
#[derive(Debug)]
pub struct CommitLock<'a> {
    table: &'a Table,
    _guard: OwnedMutexGuard<()>,
}

impl<'a> CommitLock<'a> {
    pub async fn acquire(table: &'a Table) -> Self {
        let _guard = table.commits().lock().await;
        Self { table, _guard }
    }

    pub fn table(&self) -> &'a Table {
        self.table
    }

    /// Commits durably as the direct successor of `planned_on`, and returns the latest version. After
    /// [`Error::CommitLost`] nothing has landed. After any other error the commit may have.
    pub async fn commit(&self, planned_on: &Base, commit: impl Into<Commit>) -> Result<Arc<Base>> {
        let (table, commit) = (
            self.table,
            commit.into().with_checksums(self.table.storage()),
        );
        let mut as_owner = false;
        for precondition in &commit.preconditions {
            match precondition {
                Precondition::NoSweepSince(noted) => check_unswept(table, *noted).await?,
                Precondition::OwnsShards => {
                    as_owner = table.owned_shards().count() == table.shards().len();
                }
            }
        }
        if as_owner {
            table.check_owns_all().await?;
        }
        let outcome = match commit.apply(planned_on.dataset().clone()).await {
            Ok(dataset) => table.observe(dataset).await,
            Err(error) => Err(error),
        };
        let is_indeterminate = &table.commits().is_indeterminate;
        match &outcome {
            _ if !as_owner => {}
            // If we were paused and replaced, we may have re-created a version that was deleted long ago.
            Ok(_) => table.check_owns_all().await?,
            Err(Error::CommitLost) => {}
            Err(_) => is_indeterminate.store(true, Ordering::Release),
        }
        outcome
    }

    /// Commits what `plan` asks for on the latest version, until it asks for nothing.
    pub(crate) async fn commit_plan<C: Into<Commit>>(
        &self,
        plan: impl Fn(&Base) -> Result<Option<C>>,
    ) -> Result<()> {
        retry_on_conflict(MAX_COMMIT_ATTEMPTS, || async {
            let base = self.table.refresh().await?;
            let Some(step) = plan(&base)? else {
                return Ok(Some(()));
            };
            let commit = step.into().requiring(Precondition::OwnsShards);
            self.commit(&base, commit).await.map(|_| None)
        })
        .await
    }

    /// Makes a fence commit, which takes the next version and changes nothing. No commit that was
    /// planned before this call, by any process, can land after it.
    pub async fn fence(&self) -> Result<()> {
        let table = self.table;
        match self.commit(&*table.refresh().await?, Commit::empty()).await {
            // Another process's commit takes the version just as well.
            Ok(_) | Err(Error::CommitLost) => table.refresh().await?,
            Err(error) => return Err(error),
        };
        let is_indeterminate = &table.commits().is_indeterminate;
        is_indeterminate.store(false, Ordering::Release);
        Ok(())
    }
}

/// Call it after claiming shards. Their former owner may be about to commit a backfill or a
/// resharding, so this returns only once it has, or never will.
pub async fn fence_former_owner(table: &Table) -> Result<()> {
    match table.owned_shards().any(|shard| shard.had_an_owner()) {
        true => CommitLock::acquire(table).await.fence().await,
        false => table.refresh().await.map(drop),
    }
}

/// Returns once no indeterminate commit of this process can still land. If one landed later, a write that
/// was prepared without its change would undo that change.
pub async fn resolve_indeterminate_commit(table: &Table) -> Result<()> {
    let is_indeterminate = || table.commits().is_indeterminate.load(Ordering::Acquire);
    if is_indeterminate() {
        let lock = CommitLock::acquire(table).await;
        if is_indeterminate() {
            Box::pin(lock.fence()).await?;
        }
    }
    Ok(())
}
