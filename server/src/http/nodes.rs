//! The routes about the cluster, and those that only its nodes may call.

use std::time::Duration;

use axum::Json;
use axum::body::{HttpBody, to_bytes};
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::middleware::Next;
use axum::response::Response;

use serde_json::{Value, json};
use tokio::time::timeout;

use super::Shared;
use super::body::Incoming;
use super::error::{ApiError, Result};

const MAX_RECEIVE_TIME: Duration = Duration::from_secs(30);

pub(super) async fn list(State(app): Shared) -> Json<Value> {
    let address = app.member.as_ref().map(|member| &member.leases.address);
    Json(json!({ "node": address, "nodes": app.engine.roster().unwrap_or_default().nodes }))
}

pub(super) async fn only_from_nodes(
    State(app): Shared,
    request: Request,
    next: Next,
) -> Result<Response> {
    if app
        .member
        .as_ref()
        .is_some_and(|member| member.peers.is_from_a_node(request.headers()))
    {
        return Ok(next.run(request).await);
    }
    let message =
        "only nodes of this cluster may call this; they need the same MEMWAL_CLUSTER_SECRET";
    refuse(request, ApiError::new(StatusCode::UNAUTHORIZED, message)).await
}

pub(super) async fn refuse_as_merger(request: Request, _: Next) -> Result<Response> {
    refuse(
        request,
        ApiError::new(
            StatusCode::CONFLICT,
            "this server is a merger; send the request to a writer",
        ),
    )
    .await
}

pub(super) async fn call(State(app): Shared, request: Request) -> Result<Vec<u8>> {
    let length = request
        .body()
        .size_hint()
        .exact()
        .and_then(|length| usize::try_from(length).ok());
    let length = length.ok_or_else(|| ApiError::bad_request("a call must state its length"))?;
    let memory = match app.engine.reserve_call(length).await {
        Ok(memory) => memory,
        Err(error) => return refuse(request, error.into()).await,
    };
    let body = timeout(MAX_RECEIVE_TIME, to_bytes(request.into_body(), length))
        .await
        .ok()
        .and_then(|body| body.ok());
    let body = body.ok_or_else(|| ApiError::bad_request("the body is incomplete"))?;
    Ok(app.engine.answer(body, memory).await?)
}

async fn refuse<T>(request: Request, error: ApiError) -> Result<T> {
    let (parts, body) = request.into_parts();
    Incoming::new(&parts, body).discard().await;
    Err(error)
}
