//! An `add` that the client sends in parts. They wait in storage, where any node finds them, and are then
//! written as one request. So together they may be as large as a request.

use std::time::{Duration, SystemTime};

use axum::Json;
use axum::http::StatusCode;
use memwal_decode::{Body, Format, join_streams};
use memwal_ingest::{Reservation, WriteRequest};
use memwal_storage::{Storage, TableName};
use object_store::path::Path;
use serde_json::{Value, json};
use uuid::Uuid;

use super::call::{Call, Options};
use super::writes::{AddMode, add};
use crate::http::App;
use crate::http::error::{ApiError, Result};

const DIR: &str = "_uploads";
/// Parts that nobody has completed are deleted after this time.
const MAX_AGE: Duration = Duration::from_secs(3600);
/// Bounds the waiting parts of all uploads, in requests of the largest size.
const MAX_WAITING_REQUESTS: u64 = 16;

fn dir_of(storage: &Storage, name: &TableName, upload: Uuid) -> Path {
    storage
        .root()
        .clone()
        .join(DIR)
        .join(name.as_str())
        .join(upload.to_string())
}

pub(super) async fn create(call: Call) -> Result<Json<Value>> {
    call.on_table(async |app, name, mut call| {
        call.options.ignore(&["branch"]);
        call.options.finish()?;
        app.base(&name).await?;
        let storage = app.engine.catalog().storage();
        let mut parts = storage.list(&storage.root().clone().join(DIR)).await?;
        parts.retain(|part| {
            SystemTime::from(part.last_modified)
                .elapsed()
                .is_ok_and(|age| age > MAX_AGE)
        });
        storage
            .delete(parts.into_iter().map(|part| part.location))
            .await?;
        Ok(Json(json!({ "upload_id": Uuid::new_v4() })))
    })
    .await
}

/// A part that is sent again replaces itself.
pub(super) async fn add_part(
    app: &App,
    name: &TableName,
    upload: Uuid,
    part: &str,
    mode: AddMode,
    rows: WriteRequest,
) -> Result<()> {
    let storage = app.engine.catalog().storage();
    let (dir, limit) = (
        dir_of(storage, name, upload),
        app.engine.options().request_bytes as u64,
    );
    let waiting = storage.list(&storage.root().clone().join(DIR)).await?;
    let own = waiting
        .iter()
        .filter(|file| file.location.prefix_matches(&dir));
    if own.map(|file| file.size).sum::<u64>() + rows.body.bytes().len() as u64 > limit {
        return Err(too_large());
    }
    if waiting.iter().map(|file| file.size).sum::<u64>() > MAX_WAITING_REQUESTS * limit {
        return Err(memwal_ingest::Error::Overloaded("too many uploads are unfinished").into());
    }
    let file = format!("{}.{}", blake3::hash(part.as_bytes()), mode.word());
    Ok(storage
        .write(&dir.join(file), rows.body.bytes().to_vec())
        .await?)
}

pub(super) async fn complete(call: Call) -> Result<Json<Value>> {
    call.on_table(
        async |app,
               name,
               Call {
                   mut options, grant, ..
               }| {
            let (storage, branch) = (app.engine.catalog().storage(), options.take("branch")?);
            let dir = upload_dir(storage, &name, options)?;
            let parts = storage.list(&dir).await?;
            let size = parts.iter().map(|part| part.size as usize).sum();
            if size > app.engine.options().request_bytes {
                return Err(too_large());
            }
            let gone =
                || ApiError::bad_request("the upload has no parts, or was completed already");
            let mode = AddMode::parse(parts.first().ok_or_else(gone)?.location.extension())?;
            let (mut memory, mut streams) = (Reservation::default(), Vec::new());
            app.engine.row_pool().reserve(&mut memory, size).await?;
            for part in &parts {
                streams.push(storage.read(&part.location).await?.ok_or_else(gone)?);
            }
            let bytes = join_streams(streams).map_err(memwal_ingest::Error::from)?;
            // The parts go first, so that a repeat of this call cannot add the rows again.
            storage.delete_dir(&dir).await?;
            let rows = WriteRequest::new(Body::new(bytes, Format::Arrow), memory);
            add(&app, &grant, &name, branch, mode, rows).await
        },
    )
    .await
}

pub(super) async fn abort(call: Call) -> Result<Json<Value>> {
    call.on_table(async |app, name, Call { mut options, .. }| {
        let storage = app.engine.catalog().storage();
        options.ignore(&["branch"]);
        storage
            .delete_dir(&upload_dir(storage, &name, options)?)
            .await?;
        Ok(Json(json!({})))
    })
    .await
}

fn upload_dir(storage: &Storage, name: &TableName, mut options: Options) -> Result<Path> {
    let upload = options.require("upload_id")?;
    options.finish()?;
    Ok(dir_of(storage, name, upload))
}

fn too_large() -> ApiError {
    ApiError::new(
        StatusCode::PAYLOAD_TOO_LARGE,
        "the rows are more than a request may hold; add fewer at a time",
    )
}
