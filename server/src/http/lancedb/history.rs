//! Tags, branches and restores.

use axum::Json;
use memwal_table::snapshot::At;
use serde_json::{Value, json};

use super::call::Call;
use crate::http::error::{ApiError, Result};
use crate::http::history::{self, Tagging};

pub(super) async fn tags(call: Call) -> Result<Json<Value>> {
    call.on_table(async |app, name, call| {
        call.options.finish()?;
        let tags = app.refs(&name).await?.tags().await?;
        Ok(Json(if call.is_lancedb {
            json!(tags)
        } else {
            json!({ "tags": tags })
        }))
    })
    .await
}

pub(super) async fn tag(call: Call) -> Result<Json<Value>> {
    call.on_table(async |app, name, Call { mut options, .. }| {
        let tag: String = options.require("tag")?;
        options.finish()?;
        let tag = app.refs(&name).await?.tag(&tag).await?;
        Ok(Json(
            json!({ "version": tag.version, "branch": tag.branch }),
        ))
    })
    .await
}

pub(super) async fn create_tag(call: Call) -> Result<Json<Value>> {
    put_tag(call, Tagging::Create).await
}

pub(super) async fn move_tag(call: Call) -> Result<Json<Value>> {
    put_tag(call, Tagging::Move).await
}

async fn put_tag(call: Call, tagging: Tagging) -> Result<Json<Value>> {
    call.on_table(async |app, name, Call { mut options, .. }| {
        let (tag, at): (String, _) = (options.require("tag")?, options.at()?);
        options.finish()?;
        history::put_tag(&app, &name, &tag, at, tagging).await?;
        Ok(Json(json!({})))
    })
    .await
}

pub(super) async fn delete_tag(call: Call) -> Result<Json<Value>> {
    call.on_table(async |app, name, Call { mut options, .. }| {
        let tag: String = options.require("tag")?;
        options.finish()?;
        app.refs(&name).await?.delete_tag(&tag).await?;
        Ok(Json(json!({})))
    })
    .await
}

pub(super) async fn branches(call: Call) -> Result<Json<Value>> {
    call.on_table(async |app, name, call| {
        call.options.finish()?;
        let branches = app.refs(&name).await?.branches().await?;
        Ok(Json(json!({ "branches": branches })))
    })
    .await
}

pub(super) async fn create_branch(call: Call) -> Result<Json<Value>> {
    call.on_table(async |app, name, Call { mut options, .. }| {
        let branch: String = options.require("name")?;
        let from = At::on_branch(options.take("from_branch")?, options.take("from_version")?);
        options.finish()?;
        let (from, _held) = history::resolve(&app, &name, from).await?;
        app.refs(&name).await?.create_branch(&branch, from).await?;
        Ok(Json(json!({})))
    })
    .await
}

pub(super) async fn delete_branch(call: Call) -> Result<Json<Value>> {
    call.on_table(async |app, name, Call { mut options, .. }| {
        let branch: String = options.require("name")?;
        options.finish()?;
        app.refs(&name).await?.delete_branch(&branch).await?;
        Ok(Json(json!({})))
    })
    .await
}

pub(super) async fn restore(call: Call) -> Result<Json<Value>> {
    call.on_table(async |app, name, Call { mut options, .. }| {
        let at = options.at()?;
        options.finish()?;
        if at == At::Now {
            return Err(ApiError::bad_request("`version` is missing"));
        }
        Ok(Json(
            json!({ "version": history::restore(&app, &name, at).await? }),
        ))
    })
    .await
}
