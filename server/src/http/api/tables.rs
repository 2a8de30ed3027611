//! The routes about whole tables.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use memwal_ingest::{ColumnChange, LiveTable, Node};
use memwal_schema::Definition;
use memwal_storage::TableName;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::auth::{Grant, Right};
use crate::health::{HealthCheck, Opened, TableHealth};
use crate::http::error::Result;
use crate::http::extract::{Caller, Document, MemberPath, Name};
use crate::http::removal::drop_table;
use crate::http::{App, AppState, computed};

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
    health: TableHealth,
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

impl Description {
    fn new(app: &App, check: &HealthCheck, name: &TableName, table: &Opened) -> Self {
        let definition = table.as_ref().ok().map(|table| table.definition());
        let shards = definition.as_ref().and_then(|definition| definition.shards);
        let address = |node: Option<&Node>| node.map(|node| node.address.clone());
        let placement = app.engine.membership().map(|membership| Placement {
            owners: (0..shards.unwrap_or(0) as usize)
                .map(|shard| address(membership.owner(name, shard)))
                .collect(),
            maintainer: address(membership.maintainer(name)),
        });
        Self {
            name: name.to_string(),
            definition,
            status: PlacedStatus {
                health: check.of(name, table),
                placement,
            },
        }
    }
}

fn described(
    app: &App,
    grant: &Grant,
    name: &TableName,
    table: Arc<LiveTable>,
) -> Json<Description> {
    Json(Description::new(
        app,
        &health_check(app, grant),
        name,
        &Ok(table),
    ))
}

fn health_check<'a>(app: &'a App, grant: &Grant) -> HealthCheck<'a> {
    let may_read_all = grant.covers_all() && grant.has(Right::Read);
    HealthCheck::new(&app.engine, &app.sources, may_read_all)
}

pub(in crate::http) async fn list(
    State(app): AppState,
    Caller(grant): Caller,
) -> Result<Json<Listing>> {
    app.engine.catalog().recover().await?;
    let (tables, check) = (app.engine.catalog().tables(), health_check(&app, &grant));
    let tables: Vec<_> = tables
        .iter()
        .filter(|(name, _)| grant.covers(name.as_str()))
        .map(|(name, table)| Description::new(&app, &check, name, table))
        .collect();
    Ok(Json(Listing { tables }))
}

pub(in crate::http) async fn describe(
    State(app): AppState,
    Caller(grant): Caller,
    name: Name,
) -> Result<Json<Description>> {
    name.on_table(async |name| {
        let table = app.engine.catalog().latest_table(&name).await?;
        Ok(described(&app, &grant, &name, table))
    })
    .await
}

pub(in crate::http) async fn define(
    State(app): AppState,
    Caller(grant): Caller,
    name: Name,
    Document(definition, _memory): Document<Definition>,
) -> Result<(StatusCode, Json<Description>)> {
    name.on_table(async |name| {
        let (table, created) = app.engine.ddl().define(&name, &definition).await?;
        let status = match created {
            true => StatusCode::CREATED,
            false => StatusCode::OK,
        };
        Ok((status, described(&app, &grant, &name, table)))
    })
    .await
}

pub(in crate::http) async fn drop(State(app): AppState, name: Name) -> Result<Json<Dropped>> {
    name.on_table(async |name| {
        drop_table(&app, &name).await?;
        let dropped = name.to_string();
        Ok(Json(Dropped { dropped }))
    })
    .await
}

/// The new columns by their names, each with the SQL expression that gives its values.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(in crate::http) struct NewColumns {
    select: BTreeMap<String, String>,
}

pub(in crate::http) async fn add_columns(
    State(app): AppState,
    Caller(grant): Caller,
    name: Name,
    Document(NewColumns { select }, _memory): Document<NewColumns>,
) -> Result<Json<Description>> {
    name.on_table(async |name| {
        computed::add_columns(&app, &name, select.into_iter().collect(), true).await?;
        Ok(described(
            &app,
            &grant,
            &name,
            app.engine.catalog().table(&name).await?,
        ))
    })
    .await
}

pub(in crate::http) async fn change_column(
    State(app): AppState,
    Caller(grant): Caller,
    MemberPath(name, column): MemberPath,
    Document(change, _memory): Document<ColumnChange>,
) -> Result<Json<Description>> {
    name.on_table(async |name| {
        let ddl = app.engine.ddl();
        let table = ddl.change_column(&name, &column, &change).await?;
        Ok(described(&app, &grant, &name, table))
    })
    .await
}

pub(in crate::http) async fn drop_column(
    State(app): AppState,
    Caller(grant): Caller,
    MemberPath(name, column): MemberPath,
) -> Result<Json<Description>> {
    name.on_table(async |name| {
        let table = app.engine.ddl().drop_columns(&name, &[column]).await?;
        Ok(described(&app, &grant, &name, table))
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

pub(in crate::http) async fn purge(State(app): AppState, name: Name) -> Result<Json<Version>> {
    name.on_table(async |name| Ok(version(app.engine.purge(&name).await?)))
        .await
}

pub(in crate::http) async fn resume(
    State(app): AppState,
    Caller(grant): Caller,
    name: Name,
) -> Result<Json<Description>> {
    name.on_table(async |name| {
        let table = app.engine.ddl().accept_restore(&name).await?;
        Ok(described(&app, &grant, &name, table))
    })
    .await
}

pub(super) fn version(version: u64) -> Json<Version> {
    Json(Version { version })
}
