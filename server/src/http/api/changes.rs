//! The routes that update and delete rows by a filter.

use std::collections::BTreeMap;

use axum::Json;
use axum::extract::State;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::http::error::Result;
use crate::http::extract::{Document, Name};
use crate::http::{AppState, conditional};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(in crate::http) struct Update {
    /// Each column's new value, as an SQL expression.
    set: BTreeMap<String, String>,
    /// By default every row.
    #[serde(rename = "where")]
    filter: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub(in crate::http) struct Updated {
    updated: u64,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(in crate::http) struct Delete {
    #[serde(rename = "where")]
    filter: String,
}

#[derive(Serialize, JsonSchema)]
pub(in crate::http) struct Deleted {
    deleted: u64,
}

pub(in crate::http) async fn update(
    State(app): AppState,
    name: Name,
    Document(Update { set, filter }, _memory): Document<Update>,
) -> Result<Json<Updated>> {
    name.on_table(async |name| {
        let _lock = app.table_locks.alone(&name).await?;
        let updated = conditional::update(&app, &name, set.into_iter().collect(), filter).await?;
        Ok(Json(Updated { updated }))
    })
    .await
}

pub(in crate::http) async fn delete(
    State(app): AppState,
    name: Name,
    Document(Delete { filter }, _memory): Document<Delete>,
) -> Result<Json<Deleted>> {
    name.on_table(async |name| {
        let _lock = app.table_locks.alone(&name).await?;
        let deleted = conditional::delete(&app, &name, filter).await?;
        Ok(Json(Deleted { deleted }))
    })
    .await
}
