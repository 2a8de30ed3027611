//! Health, readiness and the last errors.

use std::sync::atomic::Ordering;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use schemars::JsonSchema;
use serde::Serialize;

use crate::http::AppState;
use crate::http::error::{ApiError, Result};
use crate::http::extract::Caller;
use crate::process::recent::RecentError;

pub(in crate::http) async fn health() -> &'static str {
    "ok\n"
}

pub(in crate::http) async fn readiness(State(app): AppState) -> Result<&'static str> {
    match app.is_ready.load(Ordering::Acquire) {
        true if app.engine.catalog().is_replaced() => {
            Err(memwal_ingest::DirectoryOwner::lost().into())
        }
        true => Ok("ready\n"),
        false => Err(ApiError::new(
            StatusCode::SERVICE_UNAVAILABLE,
            "the tables are being recovered, or the server is shutting down",
        )),
    }
}

#[derive(Serialize, JsonSchema)]
pub(in crate::http) struct Errors {
    errors: Vec<RecentError>,
}

pub(in crate::http) async fn errors(State(app): AppState, Caller(grant): Caller) -> Json<Errors> {
    let mut errors = app.recent.newest_first();
    errors.retain(|error| {
        error
            .table
            .as_ref()
            .map_or(grant.covers_all(), |table| grant.covers(table))
    });
    Json(Errors { errors })
}
