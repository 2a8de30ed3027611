//! The HTTP server: memwal's own `api`, the `lancedb` protocol, the console and the metrics.
//!
//! `routes` lists every route. A request passes the `gate`, which admits, runs and measures it.

mod api;
mod body;
mod computed;
mod conditional;
pub(crate) mod connections;
mod console;
mod content;
mod embedding;
mod error;
mod extract;
mod form;
mod gate;
mod history;
mod lancedb;
mod locks;
mod metered;
pub(crate) mod metrics;
mod openapi;
mod query_watch;
mod recorder;
mod removal;
mod response;
mod route;
mod routes;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::Router;
use axum::extract::State;
use memwal_ingest::Engine;
use memwal_kafka::Sources;
use memwal_query::{Limits, Queries, Runner};
use memwal_storage::TableName;
use memwal_table::snapshot::At;
use memwal_table::{Base, Refs};
use parking_lot::RwLock;
use tokio_util::task::TaskTracker;

use crate::Failure;
use crate::auth::Access;
use crate::kubernetes::Member;
use crate::process::recent::RecentErrors;

/// What the routes share.
pub(crate) struct App {
    pub(crate) engine: Arc<Engine>,
    pub(crate) sources: Sources,
    pub(crate) member: Option<Arc<Member>>,
    pub(crate) access: RwLock<Access>,
    recent: RecentErrors,
    runner: Runner,
    /// A query that takes this long is logged.
    slow_query: Duration,
    /// Failed queries look for a damaged file one at a time.
    damage_search: Arc<tokio::sync::Mutex<()>>,
    queries: Queries,
    table_locks: locks::TableLocks,
    metrics: Arc<recorder::SubjectRecorder>,
    /// The requests whose clients have left.
    detached_tasks: TaskTracker,
    is_ready: AtomicBool,
}

type AppState = State<Arc<App>>;

impl App {
    pub(crate) fn new(
        engine: Arc<Engine>,
        sources: Sources,
        member: Option<Arc<Member>>,
        access: Access,
        recent: RecentErrors,
        query_limits: Limits,
        slow_query: Duration,
    ) -> Result<Self, Failure> {
        let runner = Runner::new(query_limits.time)?;
        Ok(Self {
            queries: Queries::new(&runner, query_limits, &engine.options().memory)?,
            runner,
            engine,
            sources,
            member,
            access: access.into(),
            slow_query,
            damage_search: Arc::default(),
            recent,
            table_locks: locks::TableLocks::default(),
            metrics: metrics::install_recorder()?,
            detached_tasks: TaskTracker::new(),
            is_ready: AtomicBool::new(false),
        })
    }

    pub(crate) fn router(self: Arc<Self>) -> Router {
        gate::router(routes::all()).with_state(self)
    }

    pub(crate) fn set_ready(&self, is_ready: bool) {
        self.is_ready.store(is_ready, Ordering::Release);
    }

    /// Waits for the requests whose clients have left.
    pub(crate) async fn finish_requests(&self) {
        self.detached_tasks.close();
        self.detached_tasks.wait().await;
    }

    /// The newest version of a base table that this process has seen.
    async fn base(&self, name: &TableName) -> error::Result<Arc<Base>> {
        Ok(self.engine.catalog().table(name).await?.table().base())
    }

    /// The newest version in storage.
    async fn latest_base(&self, name: &TableName) -> error::Result<Arc<Base>> {
        let table = self.engine.catalog().latest_table(name).await?;
        Ok(table.table().base())
    }

    async fn refs(&self, name: &TableName) -> error::Result<Refs> {
        Ok(self.engine.catalog().table(name).await?.table().refs())
    }

    /// Turns [`At::Now`] into a version by syncing, so that a read of the base table alone misses no
    /// acknowledged write.
    async fn as_version(&self, name: &TableName, at: At) -> error::Result<At> {
        match at {
            At::Now => Ok(At::Version(self.engine.sync(name).await?)),
            past => Ok(past),
        }
    }

    /// A version of a base table, which may be one that another process has committed.
    async fn base_at(&self, name: &TableName, at: At) -> error::Result<Arc<Base>> {
        let table = self.engine.catalog().latest_table(name).await?;
        Ok(table.reader().versions().at(at).await?)
    }
}
