//! The routes for tags, branches and restores.

use std::collections::BTreeMap;

use axum::Json;
use axum::extract::{Request, State};
use memwal_table::Error as TableError;
use memwal_table::snapshot::At;
use schemars::JsonSchema;
use serde::Serialize;

use super::reads::When;
use super::tables::{Version, version};
use crate::http::error::{ApiError, Result};
use crate::http::extract::{Document, MemberPath, Name, parse_document, read_document};
use crate::http::{App, AppState, history};

/// The version that a tag names, or that a branch starts from.
#[derive(Serialize, JsonSchema)]
pub(in crate::http) struct Place {
    version: u64,
    /// Given if it is a version of a branch.
    #[serde(skip_serializing_if = "Option::is_none")]
    branch: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub(in crate::http) struct Tags {
    tags: BTreeMap<String, Place>,
}

#[derive(Serialize, JsonSchema)]
pub(in crate::http) struct Branches {
    branches: BTreeMap<String, Place>,
}

#[derive(Serialize, JsonSchema)]
pub(in crate::http) struct Removed {
    deleted: String,
}

/// With no body, now.
async fn asked(app: &App, request: Request) -> Result<At> {
    match read_document(request, app).await? {
        body if body.is_empty() => Ok(At::Now),
        body => parse_document::<When>(&body)?.at(),
    }
}

pub(in crate::http) async fn tags(State(app): AppState, name: Name) -> Result<Json<Tags>> {
    name.on_table(async |name| {
        let tags = app
            .engine
            .catalog()
            .table(&name)
            .await?
            .table()
            .refs()
            .tags()
            .await?;
        let tags = tags.into_iter().map(|(name, tag)| {
            (
                name,
                Place {
                    version: tag.version,
                    branch: tag.branch,
                },
            )
        });
        Ok(Json(Tags {
            tags: tags.collect(),
        }))
    })
    .await
}

pub(in crate::http) async fn put_tag(
    State(app): AppState,
    MemberPath(name, tag): MemberPath,
    request: Request,
) -> Result<Json<Place>> {
    let at = asked(&app, request).await;
    name.on_table(async |name| {
        let (at, _held) = history::resolve(&app, &name, at?).await?;
        let table = app.engine.catalog().table(&name).await?;
        let refs = table.table().refs();
        match refs.create_tag(&tag, at.clone()).await {
            Err(TableError::Conflict(_)) => refs.move_tag(&tag, at.clone()).await?,
            outcome => outcome?,
        }
        Ok(Json(Place {
            version: at.version,
            branch: at.branch,
        }))
    })
    .await
}

pub(in crate::http) async fn delete_tag(
    State(app): AppState,
    MemberPath(name, tag): MemberPath,
) -> Result<Json<Removed>> {
    name.on_table(async |name| {
        app.engine
            .catalog()
            .table(&name)
            .await?
            .table()
            .refs()
            .delete_tag(&tag)
            .await?;
        Ok(Json(Removed { deleted: tag }))
    })
    .await
}

pub(in crate::http) async fn branches(State(app): AppState, name: Name) -> Result<Json<Branches>> {
    name.on_table(async |name| {
        let mut branches = BTreeMap::new();
        for (name, start) in app
            .engine
            .catalog()
            .table(&name)
            .await?
            .table()
            .refs()
            .branches()
            .await?
        {
            branches.insert(
                name,
                Place {
                    version: start.parent_version,
                    branch: start.parent_branch,
                },
            );
        }
        Ok(Json(Branches { branches }))
    })
    .await
}

pub(in crate::http) async fn put_branch(
    State(app): AppState,
    MemberPath(name, branch): MemberPath,
    request: Request,
) -> Result<Json<Place>> {
    let at = asked(&app, request).await;
    name.on_table(async |name| {
        let (at, _held) = history::resolve(&app, &name, at?).await?;
        let table = app.engine.catalog().table(&name).await?;
        table
            .table()
            .refs()
            .create_branch(&branch, at.clone())
            .await?;
        Ok(Json(Place {
            version: at.version,
            branch: at.branch,
        }))
    })
    .await
}

pub(in crate::http) async fn delete_branch(
    State(app): AppState,
    MemberPath(name, branch): MemberPath,
) -> Result<Json<Removed>> {
    name.on_table(async |name| {
        app.engine
            .catalog()
            .table(&name)
            .await?
            .table()
            .refs()
            .delete_branch(&branch)
            .await?;
        Ok(Json(Removed { deleted: branch }))
    })
    .await
}

pub(in crate::http) async fn restore(
    State(app): AppState,
    name: Name,
    Document(when): Document<When>,
) -> Result<Json<Version>> {
    name.on_table(async |name| match when.at()? {
        At::Now => Err(ApiError::bad_request(
            "give the `version` or the `tag` to restore",
        )),
        at => Ok(version(history::restore(&app, &name, at).await?)),
    })
    .await
}
