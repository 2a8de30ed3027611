//! Runs reads on threads of their own, within a time limit, and cancels those whose caller has gone.

use std::sync::Arc;
use std::time::Duration;

use datafusion::prelude::SessionContext;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use memwal_memory::{Accountant, PoolName};
use tokio::runtime::{Handle, Runtime};
use tokio::sync::{Semaphore, mpsc};
use tokio::time::{Instant, timeout, timeout_at};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::sql::{Resources, Strategy};
use crate::worker::Workers;
use crate::{Error, Result};

const QUERIES_AT_ONCE: usize = 16;
const MAX_WAIT: Duration = Duration::from_secs(2);
/// DataFusion recurses over a query's syntax, whose depth `sql` bounds. Untouched stack costs nothing.
pub(crate) const STACK_BYTES: usize = 256 << 20;

tokio::task_local! {
    /// Cancelled once nobody waits for the running work. A call that blocks cannot be aborted otherwise.
    pub(crate) static ABANDONED: CancellationToken;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cost {
    /// A read by key, which must not queue behind scans.
    Small,
    Scan,
}

/// What one query may take.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub time: Duration,
    /// For its sorts, joins and aggregates.
    pub memory_bytes: usize,
    /// On disk, for what they cannot hold in memory.
    pub spill_bytes: u64,
}

#[derive(Debug)]
pub struct Runner {
    scan_threads: Threads,
    /// A scan can keep its thread for long, so reads by key have their own.
    lookup_threads: Threads,
    scans: Arc<Semaphore>,
    pub(crate) workers: Arc<Workers>,
}

#[derive(Debug)]
struct Threads {
    handle: Handle,
    runtime: Option<Runtime>,
}

impl Limits {
    /// For a query that has the memory to itself.
    pub(crate) fn alone(&self) -> Resources {
        Resources {
            fair_bytes: self.memory_bytes,
            max_bytes: self.memory_bytes,
            spill_bytes: self.spill_bytes,
        }
    }
}

impl Runner {
    /// Workers count against `memory`. To run a filter or [`Self::sql_in_worker`], this program must call
    /// [`crate::run_worker`] when its argument is [`crate::WORKER_COMMAND`].
    pub fn new(limits: Limits, memory: &Accountant) -> Result<Self> {
        let lookup_threads = Threads::new("memwal-lookup")?;
        let resources = limits.alone();
        let config = resources.config(Strategy::Fast).with_target_partitions(1);
        let environment = resources.environment(resources.pool(Strategy::Fast))?;
        let session = SessionContext::new_with_config_rt(config, environment).state();
        let (pool, watchers) = (
            memory.pool(PoolName::Queries),
            lookup_threads.handle.clone(),
        );
        Ok(Self {
            workers: Workers::new(session, limits, pool, watchers).into(),
            scan_threads: Threads::new("memwal-query")?,
            lookup_threads,
            scans: Semaphore::new(QUERIES_AT_ONCE).into(),
        })
    }

    /// Returns once `work` has produced its first item, so that an early failure is this call's.
    /// Dropping the returned future or stream stops the work.
    pub async fn run<T: Send + 'static>(
        &self,
        cost: Cost,
        work: impl Future<Output = Result<BoxStream<'static, Result<T>>>> + Send + 'static,
    ) -> Result<BoxStream<'static, Result<T>>> {
        let permit = match cost {
            Cost::Small => None,
            Cost::Scan => timeout(MAX_WAIT, self.scans.clone().acquire_owned())
                .await
                .map_err(|_| Error::Busy)?
                .ok(),
        };
        let deadline = Instant::now() + self.workers.limits.time;
        // `None` marks the end, so that a task which dies is not taken for one that finished.
        let (sender, receiver) = mpsc::channel::<Result<Option<T>>>(2);
        let produce = async move {
            let _permit = permit;
            let items = stream::once(work).try_flatten().map_ok(Some);
            let mut items = items.chain(stream::iter([Ok(None)])).boxed();
            while let Some(item) = items.next().await {
                let has_failed = item.is_err();
                if sender.send(item).await.is_err() || has_failed {
                    return;
                }
            }
        };
        // The deadline holds on this side too, or a client that stops reading would keep its permit.
        let threads = match cost {
            Cost::Small => &self.lookup_threads,
            Cost::Scan => &self.scan_threads,
        };
        let abandoned = CancellationToken::new();
        let produce = ABANDONED.scope(abandoned.clone(), timeout_at(deadline, produce));
        let task = (
            AbortOnDropHandle::new(threads.handle.spawn(produce)),
            abandoned.drop_guard(),
        );

        let next = move |(mut receiver, task): (mpsc::Receiver<Result<Option<T>>>, _)| async move {
            let item = match timeout_at(deadline, receiver.recv()).await {
                Ok(Some(item)) => item?,
                Ok(None) if Instant::now() < deadline => return Err(Error::Crashed),
                _ => return Err(Error::TimedOut),
            };
            Ok(item.map(|item| (item, (receiver, task))))
        };
        let mut items = stream::try_unfold((receiver, task), next).boxed().fuse();
        let first = items.try_next().await?;
        Ok(stream::iter(first.map(Ok)).chain(items).boxed())
    }

    /// Like [`Self::run`], for work that has one result.
    pub async fn compute<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let as_stream = async { Ok(stream::once(work).boxed()) };
        let mut results = self.run(Cost::Scan, as_stream).await?;
        results.try_next().await?.ok_or(Error::Crashed)
    }
}

impl Threads {
    fn new(name: &str) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .thread_name(name)
            .thread_stack_size(STACK_BYTES)
            .enable_all()
            .build();
        let runtime = runtime.map_err(memwal_table::Error::from)?;
        Ok(Self {
            handle: runtime.handle().clone(),
            runtime: Some(runtime),
        })
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        // Dropping a runtime blocks, which is not allowed inside another.
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}
