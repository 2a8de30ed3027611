//! Runs a client's query, and watches it to its last row: a slow one is logged, and a failure is traced to a
//! damaged file if there is one.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use memwal_ingest::Engine;
use memwal_query::{Cost, Error, Result};
use memwal_storage::TableName;
use memwal_table::Damage;
use object_store::path::Path;
use tokio::sync::Mutex;
use tokio::time::timeout;

use super::App;
use crate::auth::Grant;
use crate::messages::printable;

const MAX_LOGGED_CHARS: usize = 1000;
const MAX_BLAME_TIME: Duration = Duration::from_secs(10);

/// What a query reads.
pub(super) enum Subject {
    /// The kind of read, such as `search`, and its table.
    Table(&'static str, TableName),
    /// The text, and what its caller may read.
    Sql(String, Arc<Grant>),
}

struct Watch {
    engine: Arc<Engine>,
    damage_search: Arc<Mutex<()>>,
    subject: Subject,
    started: Instant,
    slow_from: Duration,
}

/// Like [`memwal_query::Runner::run`].
pub(super) async fn run<T: Send + 'static>(
    app: &App,
    subject: Subject,
    cost: Cost,
    work: impl Future<Output = Result<BoxStream<'static, Result<T>>>> + Send + 'static,
) -> Result<BoxStream<'static, Result<T>>> {
    let watch = Arc::new(Watch {
        engine: app.engine.clone(),
        damage_search: app.damage_search.clone(),
        subject,
        started: Instant::now(),
        slow_from: app.slow_query,
    });
    match app.runner.run(cost, work).await {
        Ok(items) => {
            let explain = move |error| {
                let watch = watch.clone();
                async move { Err(watch.explain(error).await) }
            };
            Ok(items.or_else(explain).boxed())
        }
        Err(error) => Err(watch.explain(error).await),
    }
}

impl Watch {
    /// Lance does not say which file it failed on, so those that were read meanwhile are verified.
    async fn explain(self: Arc<Self>, error: Error) -> Error {
        let candidates = self
            .engine
            .catalog()
            .storage()
            .data_files()
            .read_since(self.started);
        if candidates.is_empty() || !error.may_be_from_damage() {
            return error;
        }
        let search = async {
            let guard = self.damage_search.clone().lock_owned().await;
            // The search is spawned to outlive the timeout, so that a large file is verified once, not
            // restarted by each failed query.
            let search = async move { (self.damaged_file(candidates).await, guard).0 };
            tokio::spawn(search).await.ok().flatten()
        };
        match timeout(MAX_BLAME_TIME, search).await {
            Ok(Some(path)) => Error::BesideDamage(Damage::error(&path), error.into()),
            _ => error,
        }
    }

    async fn damaged_file(&self, candidates: Vec<Path>) -> Option<Path> {
        let mut tables = self.engine.catalog().tables();
        tables.retain(|(name, _)| self.subject.may_read(name));
        for path in candidates {
            for (_, table) in &tables {
                if let Ok(table) = table
                    && table
                        .table()
                        .damage()
                        .is_to_blame(&path)
                        .await
                        .unwrap_or(false)
                {
                    return Some(path);
                }
            }
        }
        None
    }
}

impl Subject {
    fn may_read(&self, table: &TableName) -> bool {
        match self {
            Self::Table(_, name) => name == table,
            Self::Sql(_, grant) => grant.may_read(table.as_str()),
        }
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let taken = self.started.elapsed();
        if taken < self.slow_from {
            return;
        }
        let seconds = taken.as_millis() as f64 / 1000.0;
        match &self.subject {
            Subject::Table(kind, table) => tracing::info!(%table, seconds, "slow query: {kind}"),
            Subject::Sql(sql, _) => {
                let sql: String = sql.chars().take(MAX_LOGGED_CHARS).collect();
                tracing::info!(seconds, "slow query: {}", printable(&sql));
            }
        }
    }
}
