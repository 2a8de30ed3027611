//! The route that reads one value as raw bytes.

use std::ops::Range;
use std::sync::Arc;

use axum::extract::State;
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures::{StreamExt, stream};
use http_range_header::parse_range_header;
use memwal_query::Cost;
use memwal_table::blob::Blob;

use super::reads::{When, decode_keys};
use crate::http::error::{ApiError, Result};
use crate::http::extract::{KeyPath, parameters};
use crate::http::response::streamed;
use crate::http::{App, AppState};

/// A response holds this much of a blob in memory at a time.
const CHUNK_BYTES: u64 = 1 << 20;

pub(in crate::http) async fn get(
    State(app): AppState,
    KeyPath(name, mut segments): KeyPath,
    parts: Parts,
) -> Result<Response> {
    let column = segments.take_first();
    name.on_table(async |table| {
        let base = app.base(&table).await?;
        let at = parameters::<When>(&parts)?.at()?;
        let key = segments.to_object(base.layout().key())?.to_string();
        let key = decode_keys(&app, &base, key.into())?;
        let reader = app.engine.reader(&table, Some(&key)).await?;
        respond(&app, &parts.headers, async move {
            memwal_query::blob(&reader, &key, &column, at).await
        })
        .await
    })
    .await
}

/// Answers with the blob that `find` gives, or with the part of it that `headers` ask for.
pub(in crate::http) async fn respond(
    app: &App,
    headers: &HeaderMap,
    find: impl Future<Output = memwal_query::Result<Option<Blob>>> + Send + 'static,
) -> Result<Response> {
    let find = async { Ok(stream::iter(find.await?.map(Ok)).boxed()) };
    let blob = app
        .runner
        .run(Cost::Small, find)
        .await?
        .next()
        .await
        .transpose()?;
    let blob =
        Arc::new(blob.ok_or_else(|| ApiError::not_found("no such row, or its value is null"))?);

    let size = blob.size();
    let (status, content_range, range) = match asked_part(headers, size) {
        None => (StatusCode::OK, None, 0..size),
        Some(part) if part.is_empty() => {
            let problem = ApiError::new(
                StatusCode::RANGE_NOT_SATISFIABLE,
                format!("the value has {size} bytes"),
            );
            return Ok((
                [(header::CONTENT_RANGE, format!("bytes */{size}"))],
                problem,
            )
                .into_response());
        }
        Some(part) => {
            let text = format!("bytes {}-{}/{size}", part.start, part.end - 1);
            (
                StatusCode::PARTIAL_CONTENT,
                Some([(header::CONTENT_RANGE, text)]),
                part,
            )
        }
    };
    let headers = [
        (header::CONTENT_TYPE, "application/octet-stream".to_owned()),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff".to_owned()),
        (header::ACCEPT_RANGES, "bytes".to_owned()),
        (
            header::CONTENT_LENGTH,
            (range.end - range.start).to_string(),
        ),
    ];
    let end = range.end;
    let mut chunks = stream::iter(range.step_by(CHUNK_BYTES as usize))
        .then(move |start| {
            let blob = blob.clone();
            async move {
                memwal_query::Result::Ok(blob.read(start..end.min(start + CHUNK_BYTES)).await?)
            }
        })
        .boxed();
    // A file that cannot be read gets an error status, and not a broken connection.
    let first = chunks.next().await.transpose()?;
    let body = streamed(stream::iter(first.map(Ok)).chain(chunks).boxed());
    Ok((status, content_range, headers, body).into_response())
}

/// The one range that the request asks for; empty if it lies beyond the value. `None` stands for the whole
/// value, with which HTTP lets a server answer any other `Range`. No `If-Range` can match, as we send no validator.
fn asked_part(headers: &HeaderMap, size: u64) -> Option<Range<u64>> {
    use http_range_header::{EndPosition, StartPosition};
    let text = headers
        .get(header::RANGE)
        .filter(|_| !headers.contains_key(header::IF_RANGE))?;
    let [asked] = parse_range_header(text.to_str().ok()?).ok()?.ranges[..] else {
        return None;
    };
    let start = match asked.start {
        StartPosition::Index(first) => first,
        StartPosition::FromLast(length) => size.saturating_sub(length),
    };
    match asked.end {
        EndPosition::Index(last) => Some(start..last.saturating_add(1).min(size)),
        EndPosition::LastByte => Some(start..size),
    }
}
