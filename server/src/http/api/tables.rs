//! The routes about whole tables.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use memwal_ingest::{ColumnChange, LiveTable, Node, Status};
use memwal_schema::Definition;
use memwal_storage::TableName;
use schemars::JsonSchema;
use serde::Serialize;

use crate::http::error::{ApiError, Result};
use crate::http::extract::{Caller, ColumnPath, Document, Name};
use crate::http::{App, AppState};

#[derive(Serialize, JsonSchema)]
pub(in crate::http) struct Description {
    name: String,
    /// Absent if the table could not be opened.
    definition: Option<Definition>,
    status: PlacedStatus,
}

#[derive(Serialize, JsonSchema)]
struct PlacedStatus {
    #[serde(flatten)]
    status: Status,
    #[serde(flatten)]
    placement: Option<Placement>,
}

/// In a cluster: the address of each shard's node, and of the one that maintains the table.
#[derive(Serialize, JsonSchema)]
struct Placement {
    owners: Vec<Option<String>>,
    maintainer: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub(in crate::http) struct Listing {
    tables: Vec<Description>,
}

#[derive(Serialize, JsonSchema)]
pub(in crate::http) struct Dropped {
    dropped: String,
}

#[derive(Serialize, JsonSchema)]
pub(in crate::http) struct Version {
    version: u64,
}

type Opened = memwal_ingest::Result<Arc<LiveTable>>;

impl Description {
    fn new(app: &App, name: &TableName, table: &Opened) -> Self {
        let definition = table.as_ref().ok().map(|table| table.definition());
        let shards = definition
            .as_ref()
            .and_then(|definition| definition.shards)
            .unwrap_or(0) as usize;
        let address = |node: Option<&Node>| node.map(|node| node.address.clone());
        let placement = app.engine.membership().map(|membership| Placement {
            owners: (0..shards)
                .map(|shard| address(membership.owner(name, shard)))
                .collect(),
            maintainer: address(membership.maintainer(name)),
        });
        Self {
            name: name.to_string(),
            definition,
            status: PlacedStatus {
                status: status_of(table),
                placement,
            },
        }
    }
}

pub(in crate::http) fn status_of(table: &Opened) -> Status {
    table
        .as_ref()
        .map_or_else(Status::unopened, |table| table.status())
}

pub(in crate::http) async fn list(
    State(app): AppState,
    Caller(grant): Caller,
) -> Result<Json<Listing>> {
    app.engine.catalog().recover().await?;
    let tables = app.engine.catalog().tables();
    let tables: Vec<_> = tables
        .iter()
        .filter(|(name, _)| grant.covers(name.as_str()))
        .map(|(name, table)| Description::new(&app, name, table))
        .collect();
    Ok(Json(Listing { tables }))
}

pub(in crate::http) async fn describe(
    State(app): AppState,
    name: Name,
) -> Result<Json<Description>> {
    name.on_table(async |name| {
        Ok(Json(Description::new(
            &app,
            &name,
            &Ok(app.engine.catalog().latest_table(&name).await?),
        )))
    })
    .await
}

pub(in crate::http) async fn define(
    State(app): AppState,
    name: Name,
    Document(definition): Document<Definition>,
) -> Result<(StatusCode, Json<Description>)> {
    name.on_table(async |name| {
        let (table, created) = app.engine.ddl().define(&name, &definition).await?;
        let status = if created {
            StatusCode::CREATED
        } else {
            StatusCode::OK
        };
        Ok((status, Json(Description::new(&app, &name, &Ok(table)))))
    })
    .await
}

pub(in crate::http) async fn drop(State(app): AppState, name: Name) -> Result<Json<Dropped>> {
    name.on_table(async |name| {
        check_unfed(&app, &name)?;
        app.engine.ddl().drop_table(&name).await?;
        Ok(Json(Dropped {
            dropped: name.to_string(),
        }))
    })
    .await
}

/// Fails if a running source writes to the table, since it would create a dropped table again.
pub(in crate::http) fn check_unfed(app: &App, name: &TableName) -> Result<()> {
    app.sources.feeding(name).map_or(Ok(()), |source| {
        Err(ApiError::new(
            StatusCode::CONFLICT,
            format!("source `{source}` feeds it; pause the source first"),
        ))
    })
}

pub(in crate::http) async fn change_column(
    State(app): AppState,
    ColumnPath(name, column): ColumnPath,
    Document(change): Document<ColumnChange>,
) -> Result<Json<Description>> {
    name.on_table(async |name| {
        Ok(Json(Description::new(
            &app,
            &name,
            &Ok(app
                .engine
                .ddl()
                .change_column(&name, &column, &change)
                .await?),
        )))
    })
    .await
}

pub(in crate::http) async fn drop_column(
    State(app): AppState,
    ColumnPath(name, column): ColumnPath,
) -> Result<Json<Description>> {
    name.on_table(async |name| {
        Ok(Json(Description::new(
            &app,
            &name,
            &Ok(app.engine.ddl().drop_column(&name, &column).await?),
        )))
    })
    .await
}

pub(in crate::http) async fn sync(State(app): AppState, name: Name) -> Result<Json<Version>> {
    name.on_table(async |name| Ok(version(app.engine.sync(&name).await?)))
        .await
}

pub(in crate::http) async fn optimize(State(app): AppState, name: Name) -> Result<Json<Version>> {
    name.on_table(async |name| Ok(version(app.engine.optimize(&name).await?)))
        .await
}

pub(in crate::http) async fn resume(State(app): AppState, name: Name) -> Result<Json<Description>> {
    name.on_table(async |name| {
        Ok(Json(Description::new(
            &app,
            &name,
            &Ok(app.engine.ddl().accept_restore(&name).await?),
        )))
    })
    .await
}

fn version(version: u64) -> Json<Version> {
    Json(Version { version })
}
