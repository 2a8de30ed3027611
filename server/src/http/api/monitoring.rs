//! Health, readiness, memory and the last errors.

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
    if !app.is_ready.load(Ordering::Acquire) {
        let message = "the tables are being recovered, or the server is shutting down";
        return Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, message));
    }
    if app.engine.catalog().is_replaced() {
        return Err(memwal_ingest::DirectoryOwner::lost().into());
    }
    Ok("ready\n")
}

#[derive(Serialize, JsonSchema)]
pub(in crate::http) struct Memory {
    budget_bytes: usize,
    pools: Vec<MemoryPool>,
}

#[derive(Serialize, JsonSchema)]
struct MemoryPool {
    name: &'static str,
    used_bytes: usize,
    /// What it can always take. The shares add up to the budget.
    share_bytes: usize,
    /// What it may hold at present, with what it can borrow.
    limit_bytes: usize,
}

pub(in crate::http) async fn memory(State(app): AppState) -> Json<Memory> {
    let memory = &app.engine.options().memory;
    let pools = memory.pools().map(|pool| MemoryPool {
        name: pool.name().label(),
        used_bytes: pool.used_bytes(),
        share_bytes: pool.share_bytes(),
        limit_bytes: pool.limit_bytes(),
    });
    Json(Memory {
        budget_bytes: memory.budget_bytes(),
        pools: pools.collect(),
    })
}

#[derive(Serialize, JsonSchema)]
pub(in crate::http) struct Errors {
    errors: Vec<RecentError>,
}

pub(in crate::http) async fn errors(State(app): AppState, Caller(grant): Caller) -> Json<Errors> {
    let mut errors = app.recent.newest_first();
    errors.retain(|error| match &error.table {
        Some(table) => grant.covers(table),
        None => grant.covers_all(),
    });
    Json(Errors { errors })
}
