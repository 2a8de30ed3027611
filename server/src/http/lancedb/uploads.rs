//! An `add` that the client sends in parts. They wait in storage, where any node finds them, and are then
//! written as one request. So together they may be as large as a request.

use std::collections::BTreeMap;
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
/// An empty file in each upload's directory. It is deleted first, so an upload that has it has all its parts.
const MARKER: &str = "open";
/// An upload is deleted once it has got no part for this long.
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
        delete_abandoned(storage).await?;
        let upload = Uuid::new_v4();
        storage
            .write(&dir_of(storage, &name, upload).join(MARKER), Vec::new())
            .await?;
        Ok(Json(json!({ "upload_id": upload })))
    })
    .await
}

async fn delete_abandoned(storage: &Storage) -> Result<()> {
    let mut is_abandoned = BTreeMap::new();
    for file in storage.list(&storage.root().clone().join(DIR)).await? {
        let age = SystemTime::from(file.last_modified).elapsed();
        let dir = file.location.parent().unwrap_or(file.location);
        *is_abandoned.entry(dir).or_insert(true) &= age.is_ok_and(|age| age > MAX_AGE);
    }
    for (dir, is_abandoned) in is_abandoned {
        let is_upload = dir
            .filename()
            .is_some_and(|name| Uuid::try_parse(name).is_ok());
        if is_upload && is_abandoned {
            delete(storage, &dir).await?;
        }
    }
    Ok(())
}

async fn delete(storage: &Storage, dir: &Path) -> Result<()> {
    storage.delete([dir.clone().join(MARKER)]).await?;
    Ok(storage.delete_dir(dir).await?)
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
    if !waiting
        .iter()
        .any(|file| file.location == dir.clone().join(MARKER))
    {
        return Err(gone());
    }
    let path = dir
        .clone()
        .join(format!("{}.{}", blake3::hash(part.as_bytes()), mode.word()));
    let own = waiting
        .iter()
        .filter(|file| file.location.prefix_matches(&dir) && file.location != path);
    if own.map(|file| file.size).sum::<u64>() + rows.body.bytes().len() as u64 > limit {
        return Err(too_large());
    }
    if waiting.iter().map(|file| file.size).sum::<u64>() > MAX_WAITING_REQUESTS * limit {
        return Err(memwal_ingest::Error::Overloaded("too many uploads are unfinished").into());
    }
    Ok(storage.write(&path, rows.body.bytes().to_vec()).await?)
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
            let (mut parts, marker) = (storage.list(&dir).await?, dir.clone().join(MARKER));
            parts.retain(|part| part.location != marker);
            storage.read(&marker).await?.ok_or_else(gone)?;
            let size = parts.iter().map(|part| part.size as usize).sum();
            if size > app.engine.options().request_bytes {
                return Err(too_large());
            }
            let mode = AddMode::parse(parts.first().ok_or_else(gone)?.location.extension())?;
            let (mut memory, mut streams) = (Reservation::default(), Vec::new());
            app.engine.row_pool().reserve(&mut memory, size).await?;
            for part in &parts {
                streams.push(storage.read(&part.location).await?.ok_or_else(gone)?);
            }
            let bytes = join_streams(streams).map_err(memwal_ingest::Error::from)?;
            // The parts go first, so that a repeat of this call cannot add the rows again.
            delete(storage, &dir).await?;
            let rows = WriteRequest::new(Body::new(bytes, Format::Arrow), memory);
            match add(&app, &grant, &name, branch, mode, rows).await {
                // The client would repeat only this call after a 429.
                Err(error) if error.status == StatusCode::TOO_MANY_REQUESTS => {
                    let message = format!("{}; add the rows again", error.message);
                    Err(ApiError::new(StatusCode::INSUFFICIENT_STORAGE, message))
                }
                outcome => outcome,
            }
        },
    )
    .await
}

pub(super) async fn abort(call: Call) -> Result<Json<Value>> {
    call.on_table(async |app, name, Call { mut options, .. }| {
        let storage = app.engine.catalog().storage();
        options.ignore(&["branch"]);
        delete(storage, &upload_dir(storage, &name, options)?).await?;
        Ok(Json(json!({})))
    })
    .await
}

fn upload_dir(storage: &Storage, name: &TableName, mut options: Options) -> Result<Path> {
    let upload = options.require("upload_id")?;
    options.finish()?;
    Ok(dir_of(storage, name, upload))
}

fn gone() -> ApiError {
    ApiError::bad_request("the upload has no parts, has expired, or was completed already")
}

fn too_large() -> ApiError {
    ApiError::new(
        StatusCode::PAYLOAD_TOO_LARGE,
        "the rows are more than a request may hold; add fewer at a time",
    )
}
