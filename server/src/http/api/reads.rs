//! The routes that read rows.

use std::sync::Arc;
use std::time::Duration;

use arrow::array::RecordBatch;
use axum::Json;
use axum::extract::State;
use axum::http::header::HeaderName;
use axum::http::request::Parts;
use axum::response::Response;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use memwal_decode::{Body, Encoding, Format, OnError, Target, UnknownFields, write_json_row};
use memwal_query::{ChangesRequest, Cost, Search, encode};
use memwal_table::snapshot::At;
use memwal_table::{Base, VersionPage};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tokio::time::timeout;

use crate::http::embedding::embed_query;
use crate::http::error::{ApiError, Result};
use crate::http::extract::{Caller, Document, KeyPath, Name, parameters};
use crate::http::query_watch::{self, Subject};
use crate::http::response::{Accepted, streamed};
use crate::http::{App, AppState};
use crate::readers::Readers;

const MAX_EXPIRY_WAIT: Duration = Duration::from_secs(5);

/// When to read a table: `version` takes a number, `as_of` a time, and `tag` and `branch` a name.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(in crate::http) struct When {
    version: Option<u64>,
    as_of: Option<String>,
    tag: Option<String>,
    branch: Option<String>,
}

impl When {
    pub(super) fn at(&self) -> Result<At> {
        match (self.version, &self.as_of, &self.tag, &self.branch) {
            (version, None, None, branch) => Ok(At::on_branch(branch.clone(), version)),
            (None, None, Some(tag), None) => Ok(At::Tag(tag.clone())),
            // An unescaped `+` in a query string arrives as a space.
            (None, Some(time), None, None) => match time
                .parse()
                .or_else(|error| time.replace(' ', "+").parse().map_err(|_| error))?
            {
                At::Tag(_) => Err(ApiError::bad_request(format!(
                    "`{time}` is neither a version nor a time such as 2025-03-04T12:00:00Z"
                ))),
                at => Ok(at),
            },
            _ => Err(ApiError::bad_request(
                "give one of `version`, `as_of`, `tag` and `branch`, or a `version` of a `branch`",
            )),
        }
    }
}

pub(in crate::http) async fn row(
    State(app): AppState,
    KeyPath(name, segments): KeyPath,
    parts: Parts,
) -> Result<Response> {
    name.on_table(async |table| {
        let base = app.base(&table).await?;
        let at = parameters::<When>(&parts)?.at()?;
        let key = segments.to_object(base.layout().key())?.to_string();
        let keys = decode_keys(&app, &base, key.into())?;
        let reader = app.engine.reader(&table, Some(&keys)).await?;
        let as_json = async move {
            let rows = memwal_query::lookup(&reader, &keys, None, at).await?;
            let texts = rows.batches.map_ok(|batch| {
                let mut text = String::new();
                write_json_row(&mut text, &batch, 0);
                text
            });
            Ok(texts.boxed())
        };
        let mut texts = query_watch::run(
            &app,
            Subject::Table("read by key", table),
            Cost::Small,
            as_json,
        )
        .await?;
        let found = texts.try_next().await?;
        let found = found.ok_or_else(|| ApiError::not_found("no such row"))?;
        Ok(Accepted(Encoding::Json).respond(found.into()))
    })
    .await
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(in crate::http) struct Lookup {
    keys: Box<RawValue>,
    columns: Option<Vec<String>>,
}

pub(in crate::http) async fn lookup(
    State(app): AppState,
    name: Name,
    accepted: Accepted,
    parts: Parts,
    Document(lookup, _memory): Document<Lookup>,
) -> Result<Response> {
    name.on_table(async |table| {
        let base = app.base(&table).await?;
        let at = parameters::<When>(&parts)?.at()?;
        let keys = Bytes::copy_from_slice(lookup.keys.get().as_bytes());
        let keys = tokio::task::block_in_place(|| decode_keys(&app, &base, keys))?;
        let reader = app.engine.reader(&table, Some(&keys)).await?;
        let columns = lookup.columns;
        let rows =
            async move { memwal_query::lookup(&reader, &keys, columns.as_deref(), at).await };
        accepted
            .answer(&app, Subject::Table("lookup", table), Cost::Small, rows)
            .await
    })
    .await
}

/// Keys follow the same rules as the rows that they name.
pub(super) fn decode_keys(app: &App, base: &Base, json: Bytes) -> Result<RecordBatch> {
    let layout = base.layout();
    if !layout.is_keyed() {
        return Err(ApiError::bad_request("it has no key to look rows up by"));
    }
    let limits = app.engine.options().limits;
    let target = Target::new(layout.key().clone(), UnknownFields::Ignore, limits);
    let decoded = Body::new(json, Format::Json).decode(&target, OnError::Reject);
    let keys = decoded.map_err(memwal_ingest::Error::from)?.batches.pop();
    Ok(keys.unwrap_or_else(|| RecordBatch::new_empty(layout.key().clone())))
}

pub(in crate::http) async fn search(
    State(app): AppState,
    name: Name,
    accepted: Accepted,
    parts: Parts,
    Document(mut search, _memory): Document<Search>,
) -> Result<Response> {
    name.on_table(async |table| {
        let mut at = parameters::<When>(&parts)?.at()?;
        if let Some(query) = search.query.take() {
            let base = app.base_at(&table, at.clone()).await?;
            embed_query(&app, &base, &mut search, &query).await?;
        }
        if search.needs_version(&*app.base(&table).await?) {
            at = app.as_version(&table, at).await?;
        }
        let reader = app.engine.reader(&table, None).await?;
        let hits = app.queries.search(reader, search, at);
        accepted
            .answer(&app, Subject::Table("search", table), Cost::Scan, hits)
            .await
    })
    .await
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(in crate::http) struct Sql {
    sql: String,
}

pub(in crate::http) async fn sql(
    State(app): AppState,
    Caller(grant): Caller,
    accepted: Accepted,
    parts: Parts,
    Document(Sql { sql }, _memory): Document<Sql>,
) -> Result<Response> {
    let at = parameters::<When>(&parts)?.at()?;
    let (engine, subject) = (app.engine.clone(), Subject::Sql(sql.clone(), grant.clone()));
    let tables = Arc::new(Readers { engine, grant });
    let answer = app.queries.sql_in_worker(tables, sql, at, accepted.0);
    Ok(accepted.respond(streamed(
        query_watch::run(&app, subject, Cost::Scan, answer).await?,
    )))
}

#[derive(Serialize, JsonSchema)]
pub(in crate::http) struct Versions {
    /// Oldest first.
    versions: Vec<Commit>,
}

#[derive(Serialize, JsonSchema)]
struct Commit {
    version: u64,
    timestamp: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(in crate::http) struct WhichVersions {
    /// Only the newest so many.
    limit: Option<usize>,
    /// Only the versions before this one.
    before: Option<u64>,
}

pub(in crate::http) async fn versions(
    State(app): AppState,
    name: Name,
    parts: Parts,
) -> Result<Json<Versions>> {
    name.on_table(async |table| {
        let WhichVersions { limit, before } = parameters(&parts)?;
        let page = VersionPage {
            newest_first: true,
            beyond: before,
            limit,
        };
        let versions = page.read(&*app.base(&table).await?).await?;
        let describe = |(version, time)| Commit {
            version,
            timestamp: humantime::format_rfc3339_nanos(time).to_string(),
        };
        let versions = versions.into_iter().rev().map(describe).collect();
        Ok(Json(Versions { versions }))
    })
    .await
}

pub(in crate::http) async fn changes(
    State(app): AppState,
    name: Name,
    accepted: Accepted,
    parts: Parts,
) -> Result<Response> {
    name.on_table(async |table| {
        let request = parameters::<ChangesRequest>(&parts)?;
        if request.to.is_none() && app.base(&table).await?.has_stable_row_ids() {
            // Expired rows are deleted first, so that the feed has them. If storage takes no writes, a later
            // answer has them instead.
            drop(timeout(MAX_EXPIRY_WAIT, app.engine.expire(&table)).await);
        }
        let reader = app.engine.reader(&table, None).await?;
        let (tell, told) = tokio::sync::oneshot::channel();
        let read = async move {
            let (from, changes) = (request.from, memwal_query::changes(&reader, request).await?);
            let numbers = [("from", from), ("to", changes.to), ("total", changes.total)];
            tell.send(numbers).ok();
            encode(changes.rows, accepted.0, &numbers)
        };
        let chunks =
            query_watch::run(&app, Subject::Table("changes", table), Cost::Scan, read).await?;
        let mut response = accepted.respond(streamed(chunks));
        // Arrow and CSV have no place for these.
        let names = ["memwal-from", "memwal-to", "memwal-total"].map(HeaderName::from_static);
        if let Ok(numbers) = told.await {
            for (name, (_, number)) in names.into_iter().zip(numbers) {
                response.headers_mut().insert(name, number.into());
            }
        }
        Ok(response)
    })
    .await
}
