//! The routes about the cluster, and those that only its nodes may call.

use std::time::Duration;

use axum::Json;
use axum::body::{HttpBody, to_bytes};
use axum::extract::{Request, State};
use memwal_ingest::Node;
use schemars::JsonSchema;
use serde::Serialize;
use tokio::time::timeout;

use crate::http::AppState;
use crate::http::error::{ApiError, Result};
use crate::http::gate::refuse;

const MAX_RECEIVE_TIME: Duration = Duration::from_secs(30);

#[derive(Serialize, JsonSchema)]
pub(in crate::http) struct Nodes {
    /// The address of the one that answers.
    node: Option<String>,
    nodes: Vec<Node>,
}

pub(in crate::http) async fn list(State(app): AppState) -> Json<Nodes> {
    let member = app.member.as_ref();
    Json(Nodes {
        node: member.map(|member| member.leases.address.clone()),
        nodes: app.engine.membership().unwrap_or_default().nodes.clone(),
    })
}

pub(in crate::http) async fn call(State(app): AppState, request: Request) -> Result<Vec<u8>> {
    let length = request.body().size_hint().exact();
    let length = length.and_then(|length| usize::try_from(length).ok());
    let length = length.ok_or_else(|| ApiError::bad_request("a call must state its length"))?;
    let memory = match app.engine.row_pool().reserve_call(length).await {
        Ok(memory) => memory,
        Err(error) => return Err(refuse(request, error.into()).await),
    };
    let body = to_bytes(request.into_body(), length);
    let Ok(Ok(body)) = timeout(MAX_RECEIVE_TIME, body).await else {
        return Err(ApiError::bad_request("the body is incomplete"));
    };
    Ok(app.engine.answer(body, memory).await?)
}
