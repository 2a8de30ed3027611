//! When a table is expired, compacted, indexed and collected.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use memwal_embed::Providers;
use memwal_memory::{Accountant, Pool, PoolName};
use memwal_storage::Backoff;
use memwal_table::{CommitLock, EmbeddedColumn, Error, KeyFileUpkeep, KeyIndex, Result, Table};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{sleep, sleep_until};
use tokio_util::task::TaskTracker;

use crate::embed::{Embedder, EmbeddingStatus};
use crate::gc::{Retention, ShardCollector, Sweeper};
use crate::slots::Slots;
use crate::{Effort, Merger, compact, count_failure, delete_expired, index, purge};

const MIN_REST: Duration = Duration::from_secs(1);
const MAX_REST: Duration = Duration::from_secs(10);
/// A table that has had no merge for this long gets one stricter compaction.
const QUIET_AFTER: Duration = Duration::from_secs(60);
const MAX_RETRY_WAIT: Duration = Duration::from_secs(300);
const WAITING_REQUESTS: usize = 64;
/// A lost commit is reported only after both of these limits, since a rival merger can win many in a row.
const MIN_ATTEMPTS: usize = 5;
const MIN_CONTEST: Duration = Duration::from_secs(30);
const MAX_CONTEST_PAUSE: Duration = Duration::from_secs(1);

/// How long a table rests between two rounds of maintenance.
pub fn rest_length(table: &Table) -> Duration {
    let freshness = table.base().settings().freshness();
    freshness.clamp(MIN_REST, MAX_REST)
}

/// What the maintenance of all tables shares.
#[derive(Clone, Debug)]
pub struct MaintenanceOptions {
    grace: Duration,
    slots: Slots,
    memory: Pool,
    providers: Providers,
    /// Pauses between rounds end a whole number of seconds after this, so that the tables wake together.
    origin: tokio::time::Instant,
}

impl MaintenanceOptions {
    pub fn new(gc_grace: Duration, memory: &Accountant, providers: Providers) -> Self {
        Self {
            grace: gc_grace,
            slots: Slots::new(memory.pool(PoolName::Maintenance)),
            memory: memory.pool(PoolName::Maintenance),
            providers,
            origin: tokio::time::Instant::now(),
        }
    }

    /// Sleeps for `length`, less up to a second, so that the tables wake together. For an idle table,
    /// waking a thread costs more than all that it then does.
    async fn rest(&self, length: Duration) {
        let seconds = (self.origin.elapsed() + length).as_secs();
        sleep_until(self.origin + Duration::from_secs(seconds)).await;
    }
}

/// The handle on a table's maintenance. It runs until the table stops.
#[derive(Debug)]
pub struct Maintainer {
    pub(crate) table: Arc<Table>,
    requests: mpsc::Sender<Pending>,
    failures: Arc<Failures>,
    embedder: Arc<Embedder>,
}

/// What somebody can ask of a table's maintenance.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Request {
    Optimize,
    /// Leaves no file with a row that the base table has lost by now, except those of tags and branches.
    Purge {
        /// Whether other servers read the table, and so get the grace period to finish.
        is_shared: bool,
    },
}

type Pending = (Request, oneshot::Sender<Result<()>>);

/// The failure of each job's latest attempt.
type Failures = Mutex<BTreeMap<&'static str, Error>>;

struct Maintenance {
    table: Arc<Table>,
    merger: Arc<Merger>,
    options: MaintenanceOptions,
    failures: Arc<Failures>,
    shards: tokio::sync::Mutex<ShardCollector>,
    orphans: tokio::sync::Mutex<Sweeper>,
    versions: tokio::sync::Mutex<Retention>,
    key_files: KeyFileUpkeep,
    /// Held by each job, to keep commits of vectors from spoiling it.
    rewriting: Arc<tokio::sync::Mutex<()>>,
}

#[derive(Clone, Copy)]
enum Job {
    Expire,
    Compact,
    Index,
    Collect,
}

impl Job {
    fn name(self) -> &'static str {
        match self {
            Self::Expire => "expiry",
            Self::Compact => "compaction",
            Self::Index => "indexing",
            Self::Collect => "collection",
        }
    }
}

/// When a job is next worth running.
struct Schedule {
    job: Job,
    not_before: Instant,
    backoff: Backoff,
    /// The version of the base table that it last found nothing left to do in.
    done_at: Option<u64>,
}

impl Maintainer {
    /// If the caller has claimed shards, jobs commit only while it keeps them.
    pub fn start(
        table: Arc<Table>,
        merger: Arc<Merger>,
        key_index: Arc<KeyIndex>,
        options: MaintenanceOptions,
        tasks: &TaskTracker,
        runtime: &Handle,
    ) -> Self {
        let (requests, inbox) = mpsc::channel(WAITING_REQUESTS);
        let failures = Arc::<Failures>::default();
        let shards = ShardCollector::new(&table, options.grace).into();
        let rewriting = Arc::<tokio::sync::Mutex<()>>::default();
        let (providers, memory) = (options.providers.clone(), options.memory.clone());
        let embedder = Arc::new(Embedder::new(
            table.clone(),
            providers,
            memory,
            rewriting.clone(),
        ));
        let embedding = embedder.clone();
        let shared = Maintenance {
            table: table.clone(),
            merger,
            options,
            failures: failures.clone(),
            shards,
            orphans: Default::default(),
            versions: Default::default(),
            key_files: KeyFileUpkeep::new(key_index),
            rewriting,
        };
        let run = async move {
            tokio::select! {
                () = shared.run_jobs(inbox) => {}
                () = shared.repeat("log collection", || shared.collect_shards(Effort::Routine)) => {}
                () = shared.repeat("key file writing", || shared.write_key_files()) => {}
                () = shared.repeat("key file merging", || shared.merge_key_files(false)) => {}
                () = embedding.run() => {}
                () = shared.watch() => {}
                // A job that is cut off is like one that crashed: its files are collected later.
                _ = shared.table.stopped() => {}
            }
        };
        tasks.spawn_on(table.clone().supervise(run), runtime);
        Self {
            table,
            requests,
            failures,
            embedder,
        }
    }

    /// Returns once a round that began after this call has done what was asked.
    pub async fn request(&self, request: Request) -> Result<()> {
        let (reply, answer) = oneshot::channel();
        drop(self.requests.send((request, reply)).await);
        match answer.await {
            Ok(outcome) => outcome,
            Err(_) => Err(self.table.stopped().await),
        }
    }

    pub fn embedding_status(&self, column: &EmbeddedColumn) -> EmbeddingStatus {
        self.embedder.status(column)
    }

    pub fn last_error(&self) -> Option<String> {
        let failures = self.failures.lock();
        let (job, error) = failures.first_key_value()?;
        Some(format!("{job} failed: {error}"))
    }
}

impl Maintenance {
    async fn run_jobs(&self, mut inbox: mpsc::Receiver<Pending>) {
        let mut schedules =
            [Job::Expire, Job::Compact, Job::Index, Job::Collect].map(|job| Schedule {
                job,
                not_before: Instant::now(),
                backoff: Backoff::up_to(MAX_RETRY_WAIT),
                done_at: None,
            });
        loop {
            let mut replies = Vec::new();
            tokio::select! {
                () = self.options.rest(rest_length(&self.table)) => {
                    for schedule in &mut schedules {
                        self.run_if_due(schedule).await;
                    }
                    if self.merger.take_quiet_spell(QUIET_AFTER)
                        && self.run(Job::Compact, Effort::Quiet).await.is_err()
                    {
                        self.merger.end_quiet_spell();
                    }
                }
                1.. = inbox.recv_many(&mut replies, WAITING_REQUESTS) => {
                    while let Some(&(request, _)) = replies.first() {
                        let outcome = match request {
                            Request::Optimize => self.optimize().await,
                            Request::Purge { is_shared } => self.purge(is_shared).await,
                        };
                        for (_, reply) in replies.extract_if(.., |(asked, _)| *asked == request) {
                            drop(reply.send(outcome.clone()));
                        }
                    }
                }
            }
        }
    }

    async fn run_if_due(&self, schedule: &mut Schedule) {
        let job = schedule.job;
        let version = Some(self.table.base().version());
        let has_failed = self.failures.lock().contains_key(job.name());
        let follows_clock = match job {
            Job::Collect => true,
            Job::Expire => self.table.base().settings().expiry.is_some(),
            Job::Compact | Job::Index => false,
        };
        let is_done = !follows_clock && !has_failed && schedule.done_at == version;
        if is_done || Instant::now() < schedule.not_before {
            return;
        }
        let started = Instant::now();
        let wait = match self.run(job, Effort::Routine).await {
            Ok(_) => {
                schedule.backoff.reset();
                schedule.done_at = version;
                match job {
                    Job::Collect => {
                        let retain = self.table.base().settings().retain();
                        let retain = retain.unwrap_or(Duration::MAX);
                        retain.min(Duration::from_secs(600)) / 10
                    }
                    // Under steady writes, a job leaves at least half of the time to the others.
                    _ => started.elapsed(),
                }
            }
            Err(_) => schedule.backoff.failed(),
        };
        schedule.not_before = Instant::now() + wait;
    }

    /// Indexing gives fragments the same coverage, which can let them be compacted together.
    async fn optimize(&self) -> Result<()> {
        let mut outcome = self.run(Job::Expire, Effort::Thorough).await;
        outcome = outcome.and(self.run(Job::Compact, Effort::Thorough).await);
        outcome = outcome.and(self.run(Job::Index, Effort::Thorough).await);
        if outcome.is_ok() && self.run(Job::Compact, Effort::Thorough).await? {
            outcome = self.run(Job::Index, Effort::Thorough).await;
        }
        outcome = outcome.and(self.run(Job::Collect, Effort::Thorough).await);
        let outcome = outcome.and(self.write_key_files().await);
        let outcome = outcome.and(self.merge_key_files(true).await);
        outcome.and(self.collect_shards(Effort::Thorough).await)
    }

    async fn purge(&self, is_shared: bool) -> Result<()> {
        self.table.flag_orphans();
        for job in [Job::Expire, Job::Compact, Job::Index, Job::Collect] {
            self.run(job, Effort::Purge).await?;
        }
        // A purge keeps the latest version, whose transaction may quote another program's delete filter.
        // A fence commit lets that version go too.
        CommitLock::acquire(&self.table).await.fence().await?;
        self.write_key_files().await?;
        self.key_files.purge_files(&self.table.base()).await?;
        // The key index holds the version that it has last followed.
        self.merger.wake();
        let grace = if is_shared {
            self.options.grace
        } else {
            Duration::ZERO
        };
        purge::delete_history(&self.table, grace).await
    }

    /// Returns whether fragments were rewritten.
    #[tracing::instrument(name = "job", level = "debug", skip_all, fields(table = %self.table.name(), job = job.name()))]
    async fn run(&self, job: Job, effort: Effort) -> Result<bool> {
        let (name, started) = (job.name(), Instant::now());
        let rewriting = self.rewriting.lock().await;
        let outcome = self.attempt_until_unspoiled(job, effort).await;
        drop(rewriting);
        metrics::histogram!("memwal_job_duration_seconds", "table" => self.table.name().to_string(), "job" => name).record(started.elapsed());
        self.record(name, outcome.as_ref().err());
        outcome
    }

    /// Retries a job that loses its commit. Only the loser backs off, so two rivals stop colliding.
    async fn attempt_until_unspoiled(&self, job: Job, effort: Effort) -> Result<bool> {
        let started = tokio::time::Instant::now();
        let mut backoff = Backoff::up_to(MAX_CONTEST_PAUSE);
        let mut attempts = 0;
        loop {
            let outcome = Box::pin(self.attempt(job, effort)).await;
            attempts += 1;
            let may_give_up = attempts >= MIN_ATTEMPTS && started.elapsed() >= MIN_CONTEST;
            match outcome {
                Err(Error::CommitLost) if !may_give_up => sleep(backoff.failed()).await,
                outcome => return outcome.map_err(Error::of_job),
            }
        }
    }

    async fn attempt(&self, job: Job, effort: Effort) -> Result<bool> {
        let table = &self.table;
        table.check_running()?;
        match job {
            Job::Expire => self.delete_due_rows().await?,
            Job::Compact => {
                let changed = compact::run(table, effort, &self.options.slots).await?;
                if changed {
                    // The key index follows now, rather than during the next merge.
                    self.merger.wake();
                }
                return Ok(changed);
            }
            Job::Index => index::run(table, effort, &self.options.slots).await?,
            Job::Collect => {
                self.orphans.lock().await.run(table).await?;
                self.versions
                    .lock()
                    .await
                    .run(table, self.options.grace, effort)
                    .await?;
            }
        }
        Ok(false)
    }

    /// In a table with a sequence a writer deletes due rows, since the shards must first remember their sequences.
    async fn delete_due_rows(&self) -> Result<()> {
        let (table, base) = (&self.table, self.table.base());
        match base.settings().sequence {
            Some(_) => Ok(()),
            None => delete_expired(table, &base, &table.due_rows(&base).await?, None).await,
        }
    }

    /// Notices other programs' commits, and a takeover, however long a job runs. If storage is down,
    /// the jobs say so.
    async fn watch(&self) {
        loop {
            self.options.rest(rest_length(&self.table)).await;
            drop(self.table.check_owner().await);
            drop(self.table.refresh().await);
        }
    }

    async fn collect_shards(&self, effort: Effort) -> Result<()> {
        self.shards.lock().await.run(&self.table, effort).await
    }

    async fn write_key_files(&self) -> Result<()> {
        let written = self.key_files.write_files(&self.table.base()).await;
        written.map_err(Error::of_job)
    }

    async fn merge_key_files(&self, is_thorough: bool) -> Result<()> {
        let base = self.table.base();
        self.key_files.merge_files(&base, is_thorough).await
    }

    /// For work that must keep up with the writes, and so does not wait for the long jobs.
    async fn repeat<F: Future<Output = Result<()>>>(&self, job: &'static str, run: impl Fn() -> F) {
        let mut backoff = Backoff::up_to(MAX_RETRY_WAIT);
        loop {
            let outcome = Box::pin(run()).await;
            self.record(job, outcome.as_ref().err());
            match outcome {
                Ok(()) => backoff.reset(),
                Err(_) => sleep(backoff.failed()).await,
            }
            self.options.rest(MIN_REST).await;
        }
    }

    /// A job that meets a damaged file fails, but need not stop the writes.
    fn record(&self, job: &'static str, failure: Option<&Error>) {
        let mut failures = self.failures.lock();
        match failure.filter(|_| self.table.check_running().is_ok()) {
            Some(error) => {
                count_failure(&self.table, job, error);
                failures.insert(job, error.clone())
            }
            None => failures.remove(job),
        };
    }
}
