//! The routes about Kafka sources.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use bytes::Bytes;
use futures::future::join_all;
use memwal_ingest::{CallFailure, Checkpoint};
use memwal_kafka::{Replayed, Reset, Source, SourceConfig, SourceStatus};
use memwal_storage::TableName;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::http::error::{ApiError, Result};
use crate::http::extract::{Document, Name, parse_document, read_document};
use crate::http::{App, AppState};
use crate::kubernetes::peers::SOURCE_ROUTE;

#[derive(Serialize, JsonSchema)]
pub(in crate::http) struct Sources {
    sources: Vec<SourceStatus>,
}

pub(in crate::http) async fn list(State(app): AppState) -> Json<Sources> {
    let sources = app
        .sources
        .all()
        .iter()
        .map(|source| source.status())
        .collect();
    Json(Sources { sources })
}

#[derive(Serialize, JsonSchema)]
pub(in crate::http) struct RemovedSource {
    removed: String,
}

pub(in crate::http) async fn describe(
    State(app): AppState,
    name: Name,
) -> Result<Json<SourceStatus>> {
    status(&app, &name)
}

pub(in crate::http) async fn define(
    State(app): AppState,
    name: Name,
    request: Request,
) -> Result<(StatusCode, Json<SourceStatus>)> {
    let (body, _memory) = read_document(request, &app).await?;
    parse_document::<SourceConfig>(&body)?;
    let is_new = answer(
        &name,
        app.sources.put(&name.0, parse_document(&body)?).await,
    )?;
    pass_on(&app, &name, Action::Reload).await?;
    let code = if is_new {
        StatusCode::CREATED
    } else {
        StatusCode::OK
    };
    Ok((code, status(&app, &name)?))
}

pub(in crate::http) async fn remove(
    State(app): AppState,
    name: Name,
) -> Result<Json<RemovedSource>> {
    let was_stored = answer(&name, app.sources.remove(&name.0).await)?;
    // An earlier request may have removed it, and failed to tell every node.
    pass_on(&app, &name, Action::Reload).await?;
    match was_stored {
        true => Ok(Json(RemovedSource { removed: name.0 })),
        false => Err(no_such_source(&name)),
    }
}

pub(in crate::http) async fn pause(State(app): AppState, name: Name) -> Result<Json<SourceStatus>> {
    pause_everywhere(&app, &name, None).await?;
    status(&app, &name)
}

/// Returns once no node writes the source's records to `table`, or by default to any table. The others are
/// told before this node waits, since a late order could undo a resume.
async fn pause_everywhere(app: &App, name: &Name, table: Option<&TableName>) -> Result<()> {
    let source = find(app, name)?;
    answer(name, source.pause().await)?;
    let others = pass_on(app, name, Action::Pause(table.map(TableName::to_string))).await;
    // A resume in the meantime fails the pause on every node, and this node's error says so.
    answer(name, source.finish_batches(table).await).and(others)
}

pub(in crate::http) async fn resume(
    State(app): AppState,
    name: Name,
) -> Result<Json<SourceStatus>> {
    answer(&name, find(&app, &name)?.resume().await)?;
    pass_on(&app, &name, Action::Resume).await?;
    status(&app, &name)
}

pub(in crate::http) async fn reset(
    State(app): AppState,
    name: Name,
    Document(reset, _memory): Document<Reset>,
) -> Result<Json<SourceStatus>> {
    answer(&name, find(&app, &name)?.reset(reset).await)?;
    pass_on(&app, &name, Action::Replan).await?;
    status(&app, &name)
}

/// Runs `restore` while the table's sources are paused, and moves them back to `checkpoint`. After a failure
/// they stay paused, so that the table gets no records from beyond a gap.
pub(super) async fn rewinding(
    app: &App,
    table: &TableName,
    checkpoint: &Checkpoint,
    restore: impl Future<Output = Result<u64>>,
) -> Result<u64> {
    let all = app.sources.all();
    let sources: Vec<_> = all
        .iter()
        .filter(|source| source.feeds(table))
        .map(|source| (source, Name(source.name().into()), source.is_running()))
        .collect();
    for (_, name, _) in &sources {
        pause_everywhere(app, name, Some(table)).await?;
    }
    let version = restore.await?;
    for (source, name, _) in &sources {
        answer(name, source.rewind(table, checkpoint).await)?;
    }
    for (source, name, _) in sources.iter().filter(|(.., was_running)| *was_running) {
        answer(name, source.resume().await)?;
        pass_on(app, name, Action::Resume).await?;
    }
    Ok(version)
}

/// What the node that got a command tells the others.
#[derive(Deserialize, Serialize)]
pub(in crate::http) struct Order {
    source: String,
    action: Action,
}

#[derive(Deserialize, Serialize)]
enum Action {
    /// With a table, it waits only for that table's last batch.
    Pause(Option<String>),
    Resume,
    Replan,
    /// Its stored definition has changed.
    Reload,
}

/// Returns once every other node of the cluster has obeyed too.
async fn pass_on(app: &App, name: &Name, action: Action) -> Result<()> {
    if let Some((member, membership)) = app.member.as_ref().zip(app.engine.membership()) {
        let source = name.0.clone();
        let order = Bytes::from(json!(Order { source, action }).to_string());
        let nodes: Vec<_> = membership.other_writers().collect();
        let calls: Vec<_> = nodes
            .iter()
            .map(|node| member.peers.post(node, SOURCE_ROUTE, order.clone()))
            .collect();
        for (node, outcome) in nodes.iter().zip(join_all(calls).await) {
            if let Err(CallFailure::Undelivered(reason) | CallFailure::Unanswered(reason)) = outcome
            {
                let message = format!("node {} has not obeyed ({reason}); try again", node.address);
                return Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, message)
                    .about("source", &name.0));
            }
        }
    }
    Ok(())
}

pub(in crate::http) async fn obey(
    State(app): AppState,
    Document(order, _memory): Document<Order>,
) -> Result<()> {
    let name = Name(order.source);
    let outcome = match order.action {
        Action::Pause(awaited) => {
            let awaited = awaited.and_then(|table| table.parse().ok());
            let source = find(&app, &name)?;
            answer(&name, source.pause().await)?;
            source.finish_batches(awaited.as_ref()).await
        }
        Action::Resume => find(&app, &name)?.resume().await,
        Action::Replan => find(&app, &name)?.replan().await,
        Action::Reload => app.sources.reload().await,
    };
    answer(&name, outcome)
}

pub(in crate::http) async fn replay(State(app): AppState, name: Name) -> Result<Json<Replayed>> {
    let source = find(&app, &name)?;
    answer(&name, app.sources.replay(&source).await).map(Json)
}

fn find(app: &App, name: &Name) -> Result<Arc<Source>> {
    app.sources.get(&name.0).ok_or_else(|| no_such_source(name))
}

fn status(app: &App, name: &Name) -> Result<Json<SourceStatus>> {
    Ok(Json(find(app, name)?.status()))
}

fn no_such_source(Name(name): &Name) -> ApiError {
    ApiError::not_found("no such source").about("source", name)
}

fn answer<T>(Name(name): &Name, outcome: memwal_kafka::Result<T>) -> Result<T> {
    outcome.map_err(|error| ApiError::from(error).about("source", name))
}
