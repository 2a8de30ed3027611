//! Health, readiness and metrics.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use axum::extract::{MatchedPath, Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use memwal_ingest::{SourceStatus, Status};
use metrics::{counter, gauge, histogram};
use metrics_exporter_prometheus::{BuildError, PrometheusBuilder, PrometheusHandle};

use super::error::{ApiError, Result};
use super::tables::status_of;
use super::{App, Shared};

const BUCKETS_SECONDS: &[f64] = &[
    0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 60.0, 600.0,
];

pub(super) fn install_recorder() -> std::result::Result<PrometheusHandle, BuildError> {
    let handle = PrometheusBuilder::new()
        .set_buckets(BUCKETS_SECONDS)?
        .install_recorder()?;
    let upkeep = handle.clone();
    // Samples pile up until they are folded into their buckets, also when nobody scrapes.
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(Duration::from_secs(5)).await;
            upkeep.run_upkeep();
        }
    });
    Ok(handle)
}

pub(super) async fn measure(route: MatchedPath, request: Request, next: Next) -> Response {
    let started = Instant::now();
    let response = next.run(request).await;
    let (route, status) = (
        route.as_str().to_owned(),
        response.status().as_str().to_owned(),
    );
    counter!("memwal_http_requests_total", "route" => route.clone(), "status" => status)
        .increment(1);
    histogram!("memwal_http_request_duration_seconds", "route" => route).record(started.elapsed());
    response
}

pub(super) async fn health() -> &'static str {
    "ok\n"
}

pub(super) async fn readiness(State(app): Shared) -> Result<&'static str> {
    match app.is_ready.load(Ordering::Acquire) {
        true if app.engine.is_replaced() => Err(memwal_table::Tenure::lost().into()),
        true => Ok("ready\n"),
        false => Err(ApiError::new(
            StatusCode::SERVICE_UNAVAILABLE,
            "the tables are being recovered, or the server is shutting down",
        )),
    }
}

pub(super) async fn metrics(State(app): Shared) -> impl IntoResponse {
    // Gauges are read afresh for each scrape, so those of a dropped table go with it.
    let gauges = PrometheusBuilder::new().build_recorder();
    metrics::with_local_recorder(&gauges, || read_gauges(&app));
    let text = app.metrics.render() + &gauges.handle().render();
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], text)
}

fn read_gauges(app: &App) {
    gauge!("memwal_memory_budget_bytes").set(app.engine.options().memory_bytes as f64);
    gauge!("memwal_row_memory_bytes").set(app.engine.row_bytes() as f64);
    gauge!("memwal_key_index_bytes").set(app.engine.key_index_bytes() as f64);
    if let Some(roster) = app.engine.roster() {
        gauge!("memwal_cluster_nodes").set(roster.nodes.len() as f64);
    }
    for (name, table) in app.engine.tables() {
        table_gauges(name.as_str(), &status_of(&table));
    }
    app.sources
        .all()
        .iter()
        .for_each(|source| source_gauges(&source.status()));
}

fn table_gauges(name: &str, status: &Status) {
    let table = || ("table", name.to_owned());
    let levels = [
        ("memtable", status.memtable_rows as f64),
        ("generation", status.generation_rows as f64),
        ("base", status.base_rows as f64),
    ];
    for (level, rows) in levels {
        gauge!("memwal_table_rows", &[table(), ("level", level.to_owned())]).set(rows);
    }
    gauge!("memwal_table_running", &[table()]).set(u8::from(status.state == "running"));
    gauge!("memwal_table_generations", &[table()]).set(status.generations as f64);
    gauge!("memwal_table_fragments", &[table()]).set(status.fragments as f64);
    for index in &status.indexes {
        gauge!(
            "memwal_index_unindexed_rows",
            &[table(), ("index", index.name.clone())]
        )
        .set(index.unindexed_rows as f64);
    }
}

fn source_gauges(status: &SourceStatus) {
    let source = || ("source", status.name.clone());
    gauge!("memwal_source_running", &[source()]).set(u8::from(status.state == "running"));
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
