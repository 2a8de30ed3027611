//! The entry to scans, searches and SQL. Each call gives a future, which a [`Runner`] must run.

use std::sync::Arc;
use std::time::Duration;

use arrow::datatypes::Schema;
use bytes::Bytes;
use datafusion::prelude::SessionContext;
use futures::stream::BoxStream;
use memwal_decode::Encoding;
use memwal_memory::{Accountant, PoolName};
use memwal_table::snapshot::{At, TableReader};

use crate::sql::{Resources, Strategy};
use crate::worker::Workers;
use crate::{
    Catalog, Explain, Expressions, Projection, Read, Result, Rows, Runner, Scan, Search, scan,
    search, sql, worker,
};

/// What one query may take.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub time: Duration,
    /// For its sorts, joins and aggregates.
    pub memory_bytes: usize,
    /// On disk, for what they cannot hold in memory.
    pub spill_bytes: u64,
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

#[derive(Debug)]
pub struct Queries {
    workers: Arc<Workers>,
}

impl Queries {
    /// Workers count against `memory`. To run a filter or [`Self::sql_in_worker`], this program must call
    /// [`crate::run_worker`] when its argument is [`crate::WORKER_COMMAND`].
    pub fn new(runner: &Runner, limits: Limits, memory: &Accountant) -> Result<Self> {
        let resources = limits.alone();
        let config = resources.config(Strategy::Fast).with_target_partitions(1);
        let environment = resources.environment(resources.pool(Strategy::Fast))?;
        let session = SessionContext::new_with_config_rt(config, environment).state();
        let pool = memory.pool(PoolName::Queries);
        let workers = Workers::new(session, limits, pool, runner.prompt_threads()).into();
        Ok(Self { workers })
    }

    /// Pass the future to [`crate::Runner::run`]. The order is the same from one scan to the next while
    /// the table stays as it is.
    pub fn scan(
        &self,
        reader: Arc<TableReader>,
        scan: Scan,
        at: At,
    ) -> impl Future<Output = Result<Rows>> + Send + use<> {
        let workers = self.workers.clone();
        async move { scan::run(&workers, &reader, scan, at).await }
    }

    /// Pass the future to [`crate::Runner::run`]. The best rows come first, with `_distance` for a vector search
    /// and `_score` for the others.
    pub fn search(
        &self,
        reader: Arc<TableReader>,
        search: Search,
        at: At,
    ) -> impl Future<Output = Result<Rows>> + Send + use<> {
        let workers = self.workers.clone();
        async move { search::run(&workers, &reader, search, at).await }
    }

    /// Pass the future to [`crate::Runner::compute`]. A search has one plan for each vector, and one for its text.
    pub fn explain(
        &self,
        reader: Arc<TableReader>,
        read: Read,
        at: At,
        how: Explain,
    ) -> impl Future<Output = Result<String>> + Send + use<> {
        let workers = self.workers.clone();
        async move { search::explain(&workers, &reader, read, at, how).await }
    }

    /// Plans `sql` in this process; pass the future to [`crate::Runner::run`]. `at` applies to the tables whose
    /// names have no `@version` or `@time` of their own.
    pub fn sql(
        &self,
        catalog: Arc<dyn Catalog>,
        sql: String,
        at: At,
    ) -> impl Future<Output = Result<Rows>> + Send + use<> {
        let resources = self.workers.limits.alone();
        sql::run_here(catalog, sql, at, resources)
    }

    /// Like [`Self::sql`], for an untrusted query. It runs, and is encoded, in a worker.
    pub fn sql_in_worker(
        &self,
        catalog: Arc<dyn Catalog>,
        sql: String,
        at: At,
        encoding: Encoding,
    ) -> impl Future<Output = Result<BoxStream<'static, Result<Bytes>>>> + Send + use<> {
        let workers = self.workers.clone();
        worker::run_sql(workers, catalog, sql, at, encoding)
    }

    /// Plans `expressions` for rows that have some of `columns`.
    pub async fn project(&self, expressions: Expressions, columns: &Schema) -> Result<Projection> {
        Projection::plan(&self.workers, expressions, columns).await
    }
}
