//! The HTTP routes.

mod body;
pub(crate) mod connections;
mod content;
mod error;
mod extract;
mod monitoring;
mod nodes;
mod reads;
mod rows;
mod sources;
mod tables;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{delete, get, patch, post, put};
use memwal_ingest::{Engine, Sources};
use memwal_query::Runner;
use metrics_exporter_prometheus::PrometheusHandle;
use tokio_util::task::TaskTracker;

use crate::Failure;
use crate::cluster::Member;
use crate::cluster::peers::{CALL_ROUTE, SOURCE_ROUTE};
use crate::readers::Readers;
use error::ApiError;

/// What the routes share.
pub(crate) struct App {
    pub(crate) engine: Arc<Engine>,
    pub(crate) sources: Sources,
    pub(crate) member: Option<Arc<Member>>,
    readers: Arc<Readers>,
    runner: Runner,
    metrics: PrometheusHandle,
    requests: TaskTracker,
    is_ready: AtomicBool,
}

type Shared = State<Arc<App>>;

impl App {
    pub(crate) fn new(
        engine: Arc<Engine>,
        sources: Sources,
        member: Option<Arc<Member>>,
        query_time: Duration,
    ) -> Result<Self, Failure> {
        Ok(Self {
            readers: Readers::new(engine.clone()).into(),
            runner: Runner::new(engine.options().query_bytes(), query_time)?,
            engine,
            sources,
            member,
            metrics: monitoring::install_recorder()?,
            requests: TaskTracker::new(),
            is_ready: AtomicBool::new(false),
        })
    }

    pub(crate) fn router(self: Arc<Self>) -> Router {
        let to_the_end = middleware::from_fn_with_state(self.clone(), run_to_the_end);
        let status = Router::new()
            .route("/cluster", get(nodes::list))
            .route("/tables", get(tables::list))
            .route("/tables/{table}", get(tables::describe));
        let api = Router::new()
            .route("/tables/{table}", put(tables::define).delete(tables::drop))
            .route("/tables/{table}/rows", post(rows::write))
            .route("/tables/{table}/rows/{*key}", delete(rows::delete))
            .route("/tables/{table}/backfill", post(rows::backfill))
            .route(
                "/tables/{table}/columns/{column}",
                patch(tables::change_column).delete(tables::drop_column),
            )
            .route("/tables/{table}/sync", post(tables::sync))
            .route("/tables/{table}/optimize", post(tables::optimize))
            .route("/tables/{table}/resume", post(tables::resume))
            .route("/sources", get(sources::list))
            .route("/sources/{source}/pause", post(sources::pause))
            .route("/sources/{source}/resume", post(sources::resume))
            .route("/sources/{source}/reset", post(sources::reset))
            .route("/sources/{source}/replay", post(sources::replay))
            .route_layer(to_the_end.clone());
        // A read, in contrast, stops when its client leaves.
        let reads = Router::new()
            .route("/tables/{table}/rows/{*key}", get(reads::row))
            .route("/tables/{table}/lookup", post(reads::lookup))
            .route("/tables/{table}/search", post(reads::search))
            .route("/tables/{table}/versions", get(reads::versions))
            .route("/tables/{table}/changes", get(reads::changes))
            .route("/sql", post(reads::sql));
        let mut of_writers = api.merge(reads);
        if !self.engine.options().role.writes() {
            of_writers = of_writers.route_layer(middleware::from_fn(nodes::refuse_as_merger));
        }
        let of_nodes = Router::new()
            .route(CALL_ROUTE, post(nodes::call))
            .route(SOURCE_ROUTE, post(sources::obey))
            .route_layer(to_the_end.clone())
            .route_layer(middleware::from_fn_with_state(
                self.clone(),
                nodes::only_from_nodes,
            ));
        Router::new()
            .nest("/api/v1", status.route_layer(to_the_end).merge(of_writers))
            .merge(of_nodes)
            .route("/healthz", get(monitoring::health))
            .route("/readyz", get(monitoring::readiness))
            .route("/metrics", get(monitoring::metrics))
            .route_layer(middleware::from_fn(monitoring::measure))
            .fallback(async || ApiError::new(StatusCode::NOT_FOUND, "no such route"))
            .method_not_allowed_fallback(async || {
                ApiError::new(
                    StatusCode::METHOD_NOT_ALLOWED,
                    "this route takes another method",
                )
            })
            .with_state(self)
    }

    pub(crate) fn set_ready(&self, is_ready: bool) {
        self.is_ready.store(is_ready, Ordering::Release);
    }

    /// Waits for the requests whose clients have left.
    pub(crate) async fn finish_requests(&self) {
        self.requests.close();
        self.requests.wait().await;
    }
}

/// A handler is dropped when its client leaves. In a task of its own, it never stops half-way
/// through creating a table or handing rows to the shards.
async fn run_to_the_end(State(app): Shared, request: Request, next: Next) -> Response {
    let crashed = |_| {
        ApiError::new(
            StatusCode::INTERNAL_SERVER_ERROR,
            "the request crashed; see the server's log",
        )
    };
    app.requests
        .spawn(next.run(request))
        .await
        .map_err(crashed)
        .into_response()
}
