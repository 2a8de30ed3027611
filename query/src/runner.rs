//! Runs reads on threads of their own, within a time limit, and cancels those whose caller has gone.

use std::sync::Arc;
use std::time::Duration;

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::runtime::{Handle, Runtime};
use tokio::sync::{Semaphore, mpsc};
use tokio::time::{Instant, timeout, timeout_at};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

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

#[derive(Debug)]
pub struct Runner {
    scan_threads: Threads,
    /// A scan can keep its thread for long, so reads by key have their own.
    lookup_threads: Threads,
    scans: Arc<Semaphore>,
    time_limit: Duration,
}

#[derive(Debug)]
struct Threads {
    handle: Handle,
    runtime: Option<Runtime>,
}

impl Runner {
    pub fn new(time_limit: Duration) -> Result<Self> {
        Ok(Self {
            scan_threads: Threads::new("memwal-query")?,
            lookup_threads: Threads::new("memwal-lookup")?,
            scans: Semaphore::new(QUERIES_AT_ONCE).into(),
            time_limit,
        })
    }

    /// Threads that no scan can keep busy.
    pub(crate) fn prompt_threads(&self) -> Handle {
        self.lookup_threads.handle.clone()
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
        let deadline = Instant::now() + self.time_limit;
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
