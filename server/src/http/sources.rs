//! The routes about Kafka sources.

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use memwal_ingest::{Replayed, Reset, Source, SourceStatus};
use serde_json::{Value, json};

use super::error::{ApiError, Result};
use super::extract::{Document, Name};
use super::{App, Shared};

pub(super) async fn list(State(app): Shared) -> Json<Value> {
    let sources: Vec<_> = app
        .sources
        .all()
        .iter()
        .map(|source| source.status())
        .collect();
    Json(json!({ "sources": sources }))
}

pub(super) async fn pause(State(app): Shared, name: Name) -> Result<Json<SourceStatus>> {
    let source = find(&app, &name)?;
    answer(&name, source.pause().await.map(|()| source.status()))
}

pub(super) async fn resume(State(app): Shared, name: Name) -> Result<Json<SourceStatus>> {
    let source = find(&app, &name)?;
    answer(&name, source.resume().await.map(|()| source.status()))
}

pub(super) async fn reset(
    State(app): Shared,
    name: Name,
    Document(reset): Document<Reset>,
) -> Result<Json<SourceStatus>> {
    let source = find(&app, &name)?;
    answer(&name, source.reset(reset).await.map(|()| source.status()))
}

pub(super) async fn replay(State(app): Shared, name: Name) -> Result<Json<Replayed>> {
    answer(&name, find(&app, &name)?.replay().await)
}

fn find<'a>(app: &'a App, Name(name): &Name) -> Result<&'a Source> {
    let found = app
        .sources
        .all()
        .iter()
        .find(|source| source.name() == name);
    found
        .ok_or_else(|| ApiError::new(StatusCode::NOT_FOUND, "no such source").about("source", name))
}

fn answer<T>(Name(name): &Name, outcome: memwal_ingest::Result<T>) -> Result<Json<T>> {
    outcome
        .map(Json)
        .map_err(|error| ApiError::from(error).about("source", name))
}
