//! The routes for tags, branches and restores.

use std::collections::BTreeMap;

use axum::Json;
use axum::extract::{Request, State};
use memwal_ingest::Checkpoint;
use memwal_storage::TableName;
use memwal_table::Error as TableError;
use memwal_table::snapshot::At;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::reads::When;
use super::sources::rewinding;
use super::tables::{Version, version};
use crate::http::error::{ApiError, Result};
use crate::http::extract::{Document, MemberPath, Name, parse_document, read_document};
use crate::http::history::{CHECKPOINT_KEY, Tagging};
use crate::http::{App, AppState, history};

/// The version that a tag names, or that a branch starts from.
#[derive(Serialize, JsonSchema)]
pub(in crate::http) struct Target {
    version: u64,
    /// Given if it is a version of a branch.
    #[serde(skip_serializing_if = "Option::is_none")]
    branch: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub(in crate::http) struct Tags {
    tags: BTreeMap<String, Target>,
}

#[derive(Serialize, JsonSchema)]
pub(in crate::http) struct Branches {
    branches: BTreeMap<String, Target>,
}

#[derive(Serialize, JsonSchema)]
pub(in crate::http) struct Removed {
    deleted: String,
}

/// The version that the request's body names, or [`At::Now`] if the body is empty.
async fn asked(app: &App, request: Request) -> Result<At> {
    match read_document(request, app).await?.0 {
        body if body.is_empty() => Ok(At::Now),
        body => parse_document::<When>(&body)?.at(),
    }
}

pub(in crate::http) async fn tags(State(app): AppState, name: Name) -> Result<Json<Tags>> {
    name.on_table(async |name| {
        let tags = app.refs(&name).await?.tags().await?;
        let tags = tags.into_iter().map(|(name, tag)| {
            (
                name,
                Target {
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
) -> Result<Json<Target>> {
    let at = asked(&app, request).await;
    name.on_table(async |name| {
        let at = history::put_tag(&app, &name, &tag, at?, Tagging::CreateOrMove).await?;
        Ok(Json(Target {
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
        app.refs(&name).await?.delete_tag(&tag).await?;
        Ok(Json(Removed { deleted: tag }))
    })
    .await
}

pub(in crate::http) async fn branches(State(app): AppState, name: Name) -> Result<Json<Branches>> {
    name.on_table(async |name| {
        let mut branches = BTreeMap::new();
        for (name, start) in app.refs(&name).await?.branches().await? {
            branches.insert(
                name,
                Target {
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
) -> Result<Json<Target>> {
    let at = asked(&app, request).await;
    name.on_table(async |name| {
        let (at, _held) = history::resolve(&app, &name, at?).await?;
        let refs = app.refs(&name).await?;
        refs.create_branch(&branch, at.clone()).await?;
        Ok(Json(Target {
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
        app.refs(&name).await?.delete_branch(&branch).await?;
        Ok(Json(Removed { deleted: branch }))
    })
    .await
}

/// Give `version` or `tag`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(in crate::http) struct Restore {
    version: Option<u64>,
    tag: Option<String>,
    /// Moves the table's Kafka sources back to where they were when the tag was made.
    #[serde(default)]
    rewind: bool,
}

pub(in crate::http) async fn restore(
    State(app): AppState,
    name: Name,
    Document(asked, _memory): Document<Restore>,
) -> Result<Json<Version>> {
    name.on_table(async |name| {
        let restore = |at| history::restore(&app, &name, at);
        Ok(version(match (asked.version, asked.tag, asked.rewind) {
            (Some(number), None, false) => restore(At::Version(number)).await?,
            (None, Some(tag), false) => restore(At::Tag(tag)).await?,
            (None, Some(tag), true) => {
                let checkpoint = checkpoint_of(&app, &name, &tag).await?;
                rewinding(
                    &app,
                    &name,
                    &checkpoint,
                    restore(At::Version(checkpoint.version)),
                )
                .await?
            }
            _ => {
                return Err(ApiError::bad_request(
                    "give the `version` or the `tag` to restore; `rewind` needs a tag",
                ));
            }
        }))
    })
    .await
}

async fn checkpoint_of(app: &App, name: &TableName, tag: &str) -> Result<Checkpoint> {
    let tag = app.refs(name).await?.tag(tag).await?;
    let stored = tag
        .metadata
        .get(CHECKPOINT_KEY)
        .and_then(|json| serde_json::from_str::<Checkpoint>(json).ok());
    // A tag that is moved keeps its metadata.
    let checkpoint = stored.filter(|stored| stored.version == tag.version && tag.branch.is_none());
    let advice = "the tag has no Kafka offsets; only one that is made without a `version`, on a table with a source, has";
    checkpoint.ok_or_else(|| TableError::Conflict(advice.into()).into())
}
