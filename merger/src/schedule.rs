//! When a table's merges run.

use std::sync::Arc;
use std::time::{Duration, Instant};

use memwal_memory::{Accountant, PoolName};
use memwal_storage::Backoff;
use memwal_table::{Error, KeyIndex, Result, Shard, Table};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{Notify, watch};
use tokio::time::sleep;
use tokio_util::task::TaskTracker;

use crate::merge::Merges;
use crate::remote::ProgressTimeout;
use crate::{Attempts, count_failure};

const MAX_GATHER: Duration = Duration::from_millis(200);
const MAX_RETRY_WAIT: Duration = Duration::from_secs(10);
/// Losing a commit now and then is normal. Losing this many in a row is reported.
const LOSSES_BEFORE_REPORT: usize = 20;

/// The handle on a table's merger. It runs until the table stops.
#[derive(Debug)]
pub struct Merger {
    table: Arc<Table>,
    work: Notify,
    hurry: Notify,
    /// Its watchers are woken at the end of an attempt.
    attempts: watch::Sender<Attempts>,
    last_merge: Mutex<Option<Instant>>,
    is_elsewhere: bool,
}

impl Merger {
    pub fn start(
        table: Arc<Table>,
        key_index: Arc<KeyIndex>,
        memory: &Accountant,
        tasks: &TaskTracker,
        runtime: &Handle,
    ) -> Arc<Self> {
        let merger = Self::new(table.clone(), false);
        let has_generations = |shard: &Arc<Shard>| shard.manifest().has_generations();
        if table.shards().iter().any(has_generations) {
            merger.wake();
        }
        let merges = Merges::new(table.clone(), key_index, memory.pool(PoolName::Merges));
        tasks.spawn_on(table.supervise(merger.clone().run(merges)), runtime);
        merger
    }

    /// A handle on the merger of another process. It can only be waited for.
    pub fn elsewhere(table: Arc<Table>) -> Arc<Self> {
        Self::new(table, true)
    }

    fn new(table: Arc<Table>, is_elsewhere: bool) -> Arc<Self> {
        Arc::new(Self {
            table,
            work: Notify::new(),
            hurry: Notify::new(),
            attempts: watch::Sender::default(),
            last_merge: Mutex::default(),
            is_elsewhere,
        })
    }

    /// Says that a generation was published, or soon will be.
    pub fn wake(&self) {
        self.work.notify_one();
    }

    /// Returns a version of the base table that holds every generation published so far. Fails if a merge
    /// that begins after this call fails.
    pub async fn merge_published(&self) -> Result<u64> {
        let shards = self.table.shards();
        let targets: Vec<_> = shards
            .iter()
            .map(|shard| shard.manifest().next_generation())
            .collect();
        let mut attempts = self.attempts.subscribe();
        let earlier = attempts.borrow().begun();
        let behind = || -> Vec<_> {
            (0..shards.len())
                .filter(|index| shards[*index].manifest().oldest_generation() < targets[*index])
                .collect()
        };
        let mut timeout = ProgressTimeout::new();
        while !behind().is_empty() {
            if self.is_elsewhere {
                let progress: u64 = shards
                    .iter()
                    .map(|shard| shard.manifest().oldest_generation().0)
                    .sum();
                timeout.wait(&self.table, progress).await?;
                self.table.refresh_shards(behind()).await?;
                continue;
            }
            self.hurry.notify_one();
            self.work.notify_one();
            tokio::select! {
                _ = attempts.changed() => attempts.borrow_and_update().check_after(earlier)?,
                reason = self.table.stopped() => return Err(reason),
            }
        }
        Ok(self.table.refresh().await?.version())
    }

    pub fn last_error(&self) -> Option<Error> {
        self.attempts.borrow().last_error()
    }

    /// True once per idle period, when the last merge is at least `length` ago.
    pub(crate) fn take_quiet_spell(&self, length: Duration) -> bool {
        let mut last_merge = self.last_merge.lock();
        last_merge.take_if(|at| at.elapsed() >= length).is_some()
    }

    pub(crate) fn end_quiet_spell(&self) {
        *self.last_merge.lock() = Some(Instant::now());
    }

    async fn run(self: Arc<Self>, merges: Merges) {
        let mut backoff = Backoff::up_to(MAX_RETRY_WAIT);
        let mut losses = 0;
        loop {
            tokio::select! {
                () = self.work.notified() => {}
                _ = self.table.stopped() => return,
            }
            if self.table.shards().len() > 1 {
                // Shards flush at about the same time, and one commit can take them all.
                self.pause((self.table.base().settings().freshness() / 20).min(MAX_GATHER))
                    .await;
            }
            if self.table.check_running().is_err() {
                return;
            }
            self.attempts.send_if_modified(|attempts| {
                attempts.begin();
                false
            });
            match merges.merge_ready().await {
                Ok(round) => {
                    if round.has_merged {
                        self.end_quiet_spell();
                    }
                    losses = 0;
                    backoff.reset();
                    self.attempts.send_modify(|attempts| attempts.end(None));
                    if round.has_more {
                        self.wake();
                    }
                    tokio::select! { () = merges.prepare() => {} _ = self.table.stopped() => return, }
                    continue;
                }
                Err(error) if error.is_fatal() || self.table.check_running().is_err() => {
                    return self.table.stop(error);
                }
                Err(Error::CommitLost) if losses < LOSSES_BEFORE_REPORT => losses += 1,
                Err(error) => {
                    count_failure(&self.table, "merge", &error);
                    self.table.flag_orphans();
                    self.attempts
                        .send_modify(|attempts| attempts.end(Some(error.of_job())));
                    self.pause(backoff.failed()).await;
                }
            }
            self.wake();
        }
    }

    /// Sleeps, but wakes early if a caller waits in [`Self::merge_published`] or the table stops.
    async fn pause(&self, duration: Duration) {
        tokio::select! {
            () = sleep(duration) => {}
            () = self.hurry.notified() => {}
            _ = self.table.stopped() => {}
        }
    }
}
