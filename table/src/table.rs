//! An open table: its shards, and the latest version of its base table.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use lance::Dataset;
use memwal_storage::{Storage, TableName};
use object_store::path::Path;
use tokio::sync::watch;

use crate::commit::lock::Commits;
use crate::damage::{Damage, Findings};
use crate::dataset::{blame_manifest, latest_version, open_dataset};
use crate::ddl::create::is_managed;
use crate::ddl::restore::Unlisted;
use crate::ddl::{check_not_overwritten, drop, is_being_dropped, upgrade};
use crate::error::guard;
use crate::expiry::FragmentTimes;
use crate::history::History;
use crate::shard::{SHARDS_AT_ONCE, shards_on_disk};
use crate::{Base, Error, Result, Shard, ShardId, newer_lance};

const MISSING_RECHECK_DELAY: Duration = Duration::from_secs(3);

/// Shared by a table's writers and its merger.
#[derive(Debug)]
pub struct Table {
    name: TableName,
    storage: Storage,
    dir: Path,
    shards: Vec<Arc<Shard>>,
    base: watch::Sender<Arc<Base>>,
    pub(crate) history: History,
    pub(crate) fragment_times: FragmentTimes,
    commits: Commits,
    findings: Findings,
    opened_at: SystemTime,
    may_have_orphans: AtomicBool,
    /// Set once its claims have been confirmed after it was closed for a new sharding epoch.
    was_owner_when_closed: AtomicBool,
    stopped: watch::Sender<Option<Error>>,
}

impl Table {
    /// Opens a table without claiming its shards. `None` if memwal manages no table of this name.
    pub async fn open(storage: &Storage, name: &TableName) -> Result<Option<Self>> {
        drop::finish_if_begun(storage, name).await?;
        Self::load(storage, name, true).await
    }

    /// Like [`Self::open`], but writes nothing, so a creation or a drop that is under way gives `None`.
    pub async fn peek(storage: &Storage, name: &TableName) -> Result<Option<Self>> {
        Self::load_unless_dropped(storage, name, false).await
    }

    /// Like [`Self::open`], but leaves a drop to the process that began it.
    pub async fn open_beside_others(storage: &Storage, name: &TableName) -> Result<Option<Self>> {
        Self::load_unless_dropped(storage, name, true).await
    }

    async fn load_unless_dropped(
        storage: &Storage,
        name: &TableName,
        may_write: bool,
    ) -> Result<Option<Self>> {
        if is_being_dropped(storage, name).await? {
            return Ok(None);
        }
        Self::load(storage, name, may_write).await
    }

    fn load<'a>(
        storage: &'a Storage,
        name: &'a TableName,
        may_write: bool,
    ) -> BoxFuture<'a, Result<Option<Self>>> {
        Box::pin(async move {
            let dir = storage.table_dir(name);
            let Some(mut dataset) = open_dataset(storage, &dir).await? else {
                return Ok(None);
            };
            if !is_managed(storage, &dir, &dataset).await? {
                return Ok(None);
            }
            let is_created = upgrade::is_created(&dataset).await?;
            if (is_created && drop::is_sealed(storage, &dir).await?) || (!is_created && !may_write)
            {
                return Ok(None);
            }
            if may_write {
                newer_lance::refuse_newer_layout(storage, &dir, &dataset).await?;
                dataset = upgrade::run(storage, &dir, dataset).await?;
            }
            storage.sync_dir(&dataset.versions_dir()).await?;
            let base = Base::new(dataset, None).await?;

            let buckets = ShardId::buckets(base.settings().shards);
            let mut others = shards_on_disk(storage, &dir).await?;
            others.retain(|id| !buckets.contains(id));
            let ids = buckets.iter().chain(&others).copied().collect::<Vec<_>>();
            let shards = stream::iter(ids).map(|id| Shard::load(storage, &dir, id));
            let mut shards: Vec<Shard> = shards.buffered(SHARDS_AT_ONCE).try_collect().await?;
            shards.retain(|shard| buckets.contains(&shard.id()) || !shard.manifest().is_sealed());

            for shard in &shards {
                shard.check_not_behind(base.merged(shard.id()))?;
            }
            Ok(Some(Self {
                name: name.clone(),
                storage: storage.clone(),
                dir,
                shards: shards.into_iter().map(Arc::new).collect(),
                base: watch::Sender::new(base.into()),
                history: History::default(),
                fragment_times: FragmentTimes::default(),
                commits: Commits::default(),
                findings: Findings::default(),
                opened_at: SystemTime::now(),
                may_have_orphans: AtomicBool::new(true),
                was_owner_when_closed: AtomicBool::new(false),
                stopped: watch::Sender::new(None),
            }))
        })
    }

    pub fn name(&self) -> &TableName {
        &self.name
    }

    pub fn storage(&self) -> &Storage {
        &self.storage
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// The shards that rows are routed to, in bucket order, then any that other writers left.
    pub fn shards(&self) -> &[Arc<Shard>] {
        &self.shards
    }

    /// The latest version that this process has seen.
    pub fn base(&self) -> Arc<Base> {
        self.base.borrow().clone()
    }

    /// Returns once this process has seen a version after `known`.
    pub async fn changed_after(&self, known: u64) {
        let mut latest = self.base.subscribe();
        drop(latest.wait_for(|base| base.version() > known).await);
    }

    /// The latest version in storage. The table stops if that shows it dropped, damaged, in another
    /// sharding epoch, restored to before a merge, or unwritable.
    pub fn refresh(&self) -> BoxFuture<'_, Result<Arc<Base>>> {
        Box::pin(async move {
            let (unlisted, known) = (Unlisted::of(self), self.base());
            let mut dataset = known.dataset().as_ref().clone();
            let latest = match self.checkout_latest(&mut dataset).await {
                Ok(()) => self.observe(dataset).await,
                Err(lance::Error::NotFound { .. }) => Err(Error::Fenced("it was dropped".into())),
                Err(error) => Err(blame_manifest(&self.storage, &self.dir, error.into()).await),
            };
            self.stop_if_fatal(latest.and_then(|base| {
                unlisted.check(self, &base)?;
                newer_lance::check_writable(base.dataset()).map(|()| base)
            }))
        })
    }

    /// A store that is starting or stopping can list nothing for a moment. So unless a drop has left its seal,
    /// the table must be missing twice.
    async fn checkout_latest(&self, dataset: &mut Dataset) -> lance::Result<()> {
        let first = guard(dataset.checkout_latest()).await;
        let is_missing = matches!(first, Err(lance::Error::NotFound { .. }));
        if !is_missing
            || !self.storage.is_bucket()
            || drop::is_sealed(&self.storage, &self.dir)
                .await
                .unwrap_or(false)
        {
            return first;
        }
        tokio::time::sleep(MISSING_RECHECK_DELAY).await;
        guard(dataset.checkout_latest()).await
    }

    /// Like [`Self::refresh`], but reads no manifest while nobody has committed.
    pub async fn refresh_if_stale(&self) -> Result<()> {
        let base = self.base();
        // After a failure, a refresh finds the cause.
        if latest_version(&self.storage, base.dataset()).await.ok() != Some(base.version()) {
            self.refresh().await?;
        }
        Ok(())
    }

    /// Whether the latest version in storage has the columns of [`Self::base`], which stays as it is.
    pub(crate) async fn has_latest_columns(&self) -> Result<bool> {
        let latest = open_dataset(&self.storage, &self.dir).await?;
        Ok(latest.is_some_and(|latest| latest.schema() == self.base().dataset().schema()))
    }

    /// Fails if this handle has claimed shards, and another process has taken the first of them. A
    /// server that takes a whole table takes that one too.
    pub async fn check_owner(&self) -> Result<()> {
        match self.owned_shards().next() {
            Some(shard) => self.stop_if_fatal(shard.check_ownership().await),
            None => Ok(()),
        }
    }

    /// Fails unless no other process had taken the table when a read began.
    ///
    /// After a resharding, this process claims the shards through a new handle, which looks like a takeover
    /// to this one. A read that is still running then relies on the check made when this one was closed.
    pub(crate) async fn check_owner_for_read(&self) -> Result<()> {
        match (self.check_owner().await, self.check_running()) {
            (Ok(()), Ok(()) | Err(Error::Resharded)) => Ok(()),
            (_, Err(Error::Resharded)) if self.was_owner_when_closed.load(Ordering::Acquire) => {
                Ok(())
            }
            (checked, running) => running.and(checked),
        }
    }

    /// Reads these shards' manifests anew. The table stops if it was dropped, or has lost one of them.
    pub async fn refresh_shards(&self, indices: impl IntoIterator<Item = usize>) -> Result<()> {
        let check = |index: usize| self.shards[index].check_ownership();
        let checks: Vec<_> = indices.into_iter().map(check).collect();
        let checking = stream::iter(checks).buffer_unordered(SHARDS_AT_ONCE);
        self.stop_if_fatal(checking.try_collect().await)
    }

    /// Like [`Self::check_owner`], for every shard.
    pub(crate) async fn check_owns_all(&self) -> Result<()> {
        let is_closed = matches!(self.check_running(), Err(Error::Resharded));
        self.refresh_shards(0..self.shards.len()).await?;
        self.was_owner_when_closed
            .fetch_or(is_closed, Ordering::Release);
        Ok(())
    }

    pub(crate) fn owned_shards(&self) -> impl Iterator<Item = &Arc<Shard>> {
        self.shards.iter().filter(|shard| shard.is_owned())
    }

    pub fn first_shard(&self) -> Result<&Arc<Shard>> {
        self.shards.first().ok_or(Error::NotFound)
    }

    /// Flags that failed work may have left orphan files. A table that was just opened starts out flagged.
    pub fn flag_orphans(&self) {
        self.may_have_orphans.store(true, Ordering::Relaxed);
    }

    pub fn take_orphan_flag(&self) -> bool {
        self.may_have_orphans.swap(false, Ordering::Relaxed)
    }

    pub fn damage(&self) -> Damage<'_> {
        Damage {
            table: self,
            findings: &self.findings,
        }
    }

    pub(crate) fn commits(&self) -> &Commits {
        &self.commits
    }

    pub(crate) fn opened_at(&self) -> SystemTime {
        self.opened_at
    }

    /// Stops the table for good in this process. The first reason stays.
    pub fn stop(&self, reason: Error) {
        self.stopped.send_if_modified(|stopped| {
            let is_first = stopped.is_none();
            match reason {
                Error::Damaged(_) if is_first => {
                    tracing::error!(table = %self.name, "table stopped: {reason}")
                }
                Error::Fenced(_) if is_first => {
                    tracing::warn!(table = %self.name, "table stopped: {reason}")
                }
                _ => {}
            }
            stopped.get_or_insert(reason);
            is_first
        });
    }

    /// Fails with the reason if the table has stopped.
    pub fn check_running(&self) -> Result<()> {
        self.stopped.borrow().clone().map_or(Ok(()), Err)
    }

    /// Waits until the table stops.
    pub async fn stopped(&self) -> Error {
        let mut stopped = self.stopped.subscribe();
        let reason = stopped.wait_for(Option::is_some).await;
        let reason = reason.ok().and_then(|reason| reason.clone());
        reason.unwrap_or(Error::NotFound)
    }

    /// Runs one of the table's background tasks. If it panics, the table stops rather than go on
    /// without it.
    pub async fn supervise(self: Arc<Self>, task: impl Future<Output = ()>) {
        if AssertUnwindSafe(task).catch_unwind().await.is_err() {
            let reason = "a background task crashed; see the log, and resume the table";
            self.stop(Error::Damaged(reason.into()));
        }
    }

    pub(crate) fn stop_if_fatal<T>(&self, outcome: Result<T>) -> Result<T> {
        outcome.inspect_err(|error| {
            if error.is_fatal() {
                self.stop(error.clone());
            }
        })
    }

    /// Records a version once it is durable, and returns the latest one seen.
    pub(crate) async fn observe(&self, dataset: Dataset) -> Result<Arc<Base>> {
        if dataset.version_id() > self.base().version() {
            // Its writer may have died before the sync.
            self.storage.sync_dir(&dataset.versions_dir()).await?;
        }
        let known = self.base();
        let seen = Base::new(dataset, Some(&known)).await?;
        if seen.version() > known.version() && !Arc::ptr_eq(seen.layout(), known.layout()) {
            check_not_overwritten(&seen, known.layout().columns()).await?;
        }
        self.base.send_if_modified(|latest| {
            let is_newer = seen.version() > latest.version();
            if is_newer {
                self.history.track(&std::mem::replace(latest, seen.into()));
            }
            is_newer
        });
        Ok(self.base())
    }
}
