//! Blobs by row id. A query gives the client their descriptors, and it then asks for the bytes that it wants.

use std::sync::Arc;

use axum::extract::State;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use memwal_decode::Encoding;
use memwal_query::Cost;
use memwal_storage::TableName;
use memwal_table::{Base, dotted_name};

use super::call::{Call, Options};
use crate::http::api::blobs::respond;
use crate::http::error::{ApiError, Result};
use crate::http::query_watch::Subject;
use crate::http::response::Accepted;
use crate::http::{App, AppState, history};

/// Row ids hold only in the version that they were read in. The client asks for blobs in that version,
/// and checks that these headers are as they were for its query.
pub(super) fn snapshot_headers(base: &Base) -> [(&'static str, String); 3] {
    [
        ("x-lancedb-version", base.version().to_string()),
        ("x-lancedb-query-version", base.version().to_string()),
        ("x-lancedb-query-snapshot", snapshot_id(base)),
    ]
}

/// Tells a version from one with the same number in another table of the same name.
fn snapshot_id(base: &Base) -> String {
    let manifest = base.dataset().manifest();
    let parts = (
        base.settings().id,
        &manifest.branch,
        manifest.version,
        manifest.timestamp_nanos,
    );
    format!("v1:{}", blake3::hash(format!("{parts:?}").as_bytes()))
}

async fn synced_base(app: &App, name: &TableName, mut options: Options) -> Result<Arc<Base>> {
    let at = options.at()?;
    options.finish()?;
    Ok(history::resolve(app, name, at).await?.1)
}

pub(super) async fn fetch(call: Call) -> Result<Response> {
    call.on_table(async |app, name, Call { mut options, .. }| {
        let (column, ids) = (options.require("column")?, options.require("row_ids")?);
        let base = synced_base(&app, &name, options).await?;
        let (headers, rows) = (
            snapshot_headers(&base),
            memwal_query::blobs_by_id(base, ids, column),
        );
        Ok((
            headers,
            Accepted(Encoding::ArrowFile)
                .answer(&app, Subject::Table("blobs", name), Cost::Scan, rows)
                .await?,
        )
            .into_response())
    })
    .await
}

pub(super) async fn bytes(State(app): AppState, mut parts: Parts) -> Result<Response> {
    let call = Call::without_body(&mut parts, &app).await?;
    call.on_table(async |app, name, call| {
        let column = dotted_name(call.segment("column"))?;
        let id = call
            .segment("row")
            .parse()
            .map_err(|_| ApiError::bad_request("a row id is a whole number"))?;
        let base = synced_base(&app, &name, call.options).await?;
        let headers = snapshot_headers(&base);
        let find = async move { memwal_query::blob_by_id(base, id, &column).await };
        Ok((headers, respond(&app, &parts.headers, find).await?).into_response())
    })
    .await
}
