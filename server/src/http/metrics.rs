//! `/metrics`, for Prometheus.

use std::collections::HashSet;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use memwal_ingest::TableState;
use memwal_kafka::{SourceState, SourceStatus};
use memwal_memory::{Accountant, PoolName};
use metrics::{Counter, Histogram, Label, Recorder, counter, describe_gauge, gauge, histogram};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusRecorder};

use super::recorder::SubjectRecorder;
use super::{App, AppState};
use crate::Failure;
use crate::health::{HealthCheck, ProblemKind, TableHealth};

#[rustfmt::skip]
const COUNTERS: &[(&str, &str)] = &[
    ("memwal_accepted_rows_total", "Rows that were written over HTTP."),
    ("memwal_rejected_rows_total", "Bad rows that were skipped in requests over HTTP."),
    ("memwal_stale_rows_total", "Rows that were dropped for their low sequence."),
    ("memwal_merged_rows_total", "Rows that were merged into the base table."),
    ("memwal_compacted_bytes_total", "Bytes that compactions have written."),
    ("memwal_job_failures_total", "Failed attempts of background jobs."),
    ("memwal_embedded_rows_total", "Rows that were given a vector."),
    ("memwal_expired_rows_total", "Rows that were deleted by `expire`."),
    ("memwal_source_records_total", "Kafka records that were applied or set aside."),
    ("memwal_source_dead_letters_total", "Kafka records that became dead letters."),
    ("memwal_source_unavailable_values_total", "Events that kept a value of a row which the table lacks."),
    ("memwal_http_requests_total", "Requests that were answered."),
];

#[rustfmt::skip]
const HISTOGRAMS: &[(&str, &str)] = &[
    ("memwal_ack_duration_seconds", "Time from a received body or Kafka batch until it is durable."),
    ("memwal_flush_duration_seconds", "Time to write a MemTable as a generation."),
    ("memwal_merge_duration_seconds", "Time to merge generations into the base table."),
    ("memwal_job_duration_seconds", "Time that a maintenance job took."),
    ("memwal_http_request_duration_seconds", "Time from a request's headers to those of its answer."),
];

#[rustfmt::skip]
const GAUGES: &[(&str, &str)] = &[
    ("memwal_memory_budget_bytes", "The setting `memory`."),
    ("memwal_memory_pool_bytes", "Memory that a pool of the budget holds."),
    ("memwal_memory_pool_limit_bytes", "Memory that the pool may hold at present: its share, and what it can borrow."),
    ("memwal_row_memory_bytes", "Memory that rows take, from the socket until they are flushed."),
    ("memwal_key_index_bytes", "Memory that key indexes take."),
    ("memwal_cluster_nodes", "Live nodes of the cluster."),
    ("memwal_table_running", "1 unless the table has stopped."),
    ("memwal_table_problem", "1 while the table's status has a problem of this kind."),
    ("memwal_table_dead_letters", "Dead letters of the table that wait for a replay."),
    ("memwal_table_rows", "Rows at each level."),
    ("memwal_table_generations", "Generations that are not merged yet."),
    ("memwal_table_fragments", "Fragments of the base table."),
    ("memwal_table_lag_seconds", "Age of the oldest acknowledged write that the base table lacks."),
    ("memwal_table_freshness_seconds", "The table's `freshness`, which is the bound for its lag."),
    ("memwal_table_backlog_bytes", "Size of the MemTables and the unmerged generations."),
    ("memwal_index_unindexed_rows", "Rows of the base table that an index does not cover."),
    ("memwal_embedding_waiting_rows", "Rows that lack their vector, or have not been looked at yet."),
    ("memwal_embedding_refused_rows", "Rows whose text the provider refuses."),
    ("memwal_source_running", "1 while the source is reading for all its tables."),
    ("memwal_source_problem", "1 while the source's status has an error."),
    ("memwal_source_stopped_tables", "Tables of the source that need a decision."),
    ("memwal_source_lag_records", "Records of a partition that are not applied yet."),
];

const BUCKETS_SECONDS: &[f64] = &[
    0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 60.0, 600.0,
];

const UPKEEP_INTERVAL: Duration = Duration::from_secs(5);

pub(super) fn install_recorder() -> Result<Arc<SubjectRecorder>, Failure> {
    let recorder = Arc::new(SubjectRecorder::new(new_recorder));
    metrics::set_global_recorder(recorder.clone()).map_err(|error| error.to_string())?;
    Ok(recorder)
}

fn new_recorder() -> PrometheusRecorder {
    let builder = PrometheusBuilder::new().set_buckets(BUCKETS_SECONDS);
    let recorder = builder.unwrap_or_default().build_recorder();
    for (name, help) in COUNTERS {
        recorder.describe_counter((*name).into(), None, (*help).into());
    }
    for (name, help) in HISTOGRAMS {
        recorder.describe_histogram((*name).into(), None, (*help).into());
    }
    recorder
}

/// Samples pile up until they are folded into their buckets, also when nobody scrapes.
pub(crate) async fn keep_up(app: Arc<App>) {
    loop {
        tokio::time::sleep(UPKEEP_INTERVAL).await;
        let subjects = subjects(&app);
        app.metrics.upkeep(|label| subjects.contains(label));
    }
}

fn subjects(app: &App) -> HashSet<Label> {
    let tables = app.engine.catalog().tables().into_iter();
    let tables = tables.map(|(name, _)| Label::new("table", name.to_string()));
    let sources = app.sources.all().into_iter();
    tables
        .chain(sources.map(|source| Label::new("source", source.name().to_owned())))
        .collect()
}

/// Caches a route's metric handles, since a lookup for each request would cost more than a small write.
pub(super) struct RouteMetrics {
    path: String,
    successes: OnceLock<Counter>,
    durations: OnceLock<Histogram>,
}

impl RouteMetrics {
    pub(super) fn new(path: &str) -> Self {
        Self {
            path: path.into(),
            successes: OnceLock::new(),
            durations: OnceLock::new(),
        }
    }

    pub(super) fn count(&self, status: StatusCode, duration: Duration) {
        let route = || ("route", self.path.clone());
        let requests = || {
            let labels = [route(), ("status", status.as_str().into())];
            counter!("memwal_http_requests_total", &labels)
        };
        match status {
            StatusCode::OK => self.successes.get_or_init(requests).increment(1),
            _ => requests().increment(1),
        }
        self.durations
            .get_or_init(|| histogram!("memwal_http_request_duration_seconds", &[route()]))
            .record(duration);
    }
}

pub(super) async fn render(State(app): AppState) -> impl IntoResponse {
    // Gauges are read afresh for each scrape, so those of a dropped table go with it.
    let gauges = PrometheusBuilder::new().build_recorder();
    metrics::with_local_recorder(&gauges, || read_gauges(&app));
    let subjects = subjects(&app);
    let text = app.metrics.render(|label| subjects.contains(label)) + &gauges.handle().render();
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], text)
}

fn read_gauges(app: &App) {
    for (name, help) in GAUGES {
        describe_gauge!(*name, *help);
    }
    memory_gauges(&app.engine.options().memory);
    if let Some(membership) = app.engine.membership() {
        gauge!("memwal_cluster_nodes").set(membership.nodes.len() as f64);
    }
    let check = HealthCheck::new(&app.engine, &app.sources, true);
    for (name, table) in app.engine.catalog().tables() {
        table_gauges(name.as_str(), &check.of(&name, &table));
        if let Ok(table) = table {
            gauge!("memwal_table_freshness_seconds", "table" => name.to_string())
                .set(table.table().base().settings().freshness());
        }
    }
    for source in app.sources.all() {
        source_gauges(&source.status());
    }
}

fn memory_gauges(memory: &Accountant) {
    gauge!("memwal_memory_budget_bytes").set(memory.budget_bytes() as f64);
    for pool in memory.pools() {
        let labels = [("pool", pool.name().label())];
        gauge!("memwal_memory_pool_bytes", &labels).set(pool.used_bytes() as f64);
        gauge!("memwal_memory_pool_limit_bytes", &labels).set(pool.limit_bytes() as f64);
    }
    let used = |name| memory.pool(name).used_bytes() as f64;
    gauge!("memwal_row_memory_bytes").set(used(PoolName::Rows));
    gauge!("memwal_key_index_bytes").set(used(PoolName::KeyIndexes));
}

fn table_gauges(name: &str, health: &TableHealth) {
    let (table, status) = (|| ("table", name.to_owned()), &health.status);
    for (kind, label) in ProblemKind::ALL {
        let has_it = health.problems.iter().any(|problem| problem.kind == kind);
        gauge!(
            "memwal_table_problem",
            &[table(), ("kind", label.to_owned())]
        )
        .set(u8::from(has_it));
    }
    gauge!("memwal_table_dead_letters", &[table()]).set(health.dead_letters as f64);
    let levels = [
        ("memtable", status.memtable_rows as f64),
        ("generation", status.generation_rows as f64),
        ("base", status.base_rows as f64),
    ];
    for (level, rows) in levels {
        gauge!("memwal_table_rows", &[table(), ("level", level.to_owned())]).set(rows);
    }
    gauge!("memwal_table_running", &[table()]).set(u8::from(status.state == TableState::Running));
    gauge!("memwal_table_generations", &[table()]).set(status.generations as f64);
    gauge!("memwal_table_fragments", &[table()]).set(status.fragments as f64);
    gauge!("memwal_table_lag_seconds", &[table()]).set(status.lag_seconds);
    gauge!("memwal_table_backlog_bytes", &[table()]).set(status.backlog_bytes as f64);
    for embedding in &status.embeddings {
        let labels = [table(), ("column", embedding.column.clone())];
        if let Some((waiting, refused)) = embedding.waiting_rows.zip(embedding.refused_rows) {
            gauge!("memwal_embedding_waiting_rows", &labels).set(waiting as f64);
            gauge!("memwal_embedding_refused_rows", &labels).set(refused as f64);
        }
    }
    for index in &status.indexes {
        let labels = [table(), ("index", index.name.clone())];
        gauge!("memwal_index_unindexed_rows", &labels).set(index.unindexed_rows as f64);
    }
}

fn source_gauges(status: &SourceStatus) {
    let source = || ("source", status.name.clone());
    let is_running = status.state == SourceState::Running && status.stopped_tables.is_empty();
    gauge!("memwal_source_running", &[source()]).set(u8::from(is_running));
    gauge!("memwal_source_problem", &[source()]).set(u8::from(status.last_error.is_some()));
    gauge!("memwal_source_stopped_tables", &[source()]).set(status.stopped_tables.len() as f64);
    for partition in &status.partitions {
        let labels = [
            source(),
            ("topic", partition.topic.clone()),
            ("partition", partition.partition.to_string()),
        ];
        if let Some(lag) = partition.lag {
            gauge!("memwal_source_lag_records", &labels).set(lag as f64);
        }
    }
}
