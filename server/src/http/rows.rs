//! The routes that write rows.

use axum::Json;
use axum::extract::{Request, State};
use axum::http::HeaderMap;
use axum::http::request::Parts;
use memwal_decode::{Body, Format, OnError, ReadOptions};
use memwal_ingest::{Engine, Op, Reservation, WriteRequest, Written};
use memwal_table::{Definition, TableName};
use serde::{Deserialize, Serialize};

use super::Shared;
use super::body::Incoming;
use super::content::Declared;
use super::error::{ApiError, Result};
use super::extract::{KeyPath, Name, parameters};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Parameters {
    op: Option<OpName>,
    on_error: Option<OnErrorName>,
    key: Option<String>,
    create: bool,
    delimiter: Option<String>,
    header_line: Option<String>,
    encoding: Option<String>,
    decimal: Option<String>,
    dates: Option<String>,
    epoch: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum OpName {
    Upsert,
    Delete,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum OnErrorName {
    Reject,
    Skip,
}

#[derive(Serialize)]
pub(super) struct Reply {
    accepted: usize,
    /// Only a sequence column makes rows stale, and no table has one yet.
    stale: usize,
    rejected: Vec<ApiError>,
    /// Given when there are more than `rejected` lists.
    #[serde(skip_serializing_if = "Option::is_none")]
    rejected_count: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    created: Option<Definition>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    left_out: Vec<String>,
}

pub(super) async fn write(State(app): Shared, name: Name, request: Request) -> Result<Json<Reply>> {
    let (parts, body) = request.into_parts();
    let mut incoming = Incoming::new(&parts, body);
    let written = name
        .on_table(async |table| write_body(&app.engine, &table, &parts, &mut incoming).await)
        .await;
    incoming.discard().await;
    Ok(Json(written?.into()))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NoParameters {}

pub(super) async fn delete(
    State(app): Shared,
    KeyPath(name, segments): KeyPath,
    parts: Parts,
) -> Result<Json<Reply>> {
    name.on_table(async |table| {
        let NoParameters {} = parameters(&parts)?;
        let key = app
            .engine
            .table(&table)
            .await?
            .table()
            .base()
            .settings()
            .key
            .clone();
        let mut request = WriteRequest::new(
            Body::new(segments.to_json(&key)?, Format::Json),
            Reservation::default(),
        );
        (request.op, request.idempotency_key) = (Op::Delete, idempotency_key(&parts.headers)?);
        Ok(Json(app.engine.write(&table, request).await?.into()))
    })
    .await
}

impl From<Written> for Reply {
    fn from(written: Written) -> Self {
        Self {
            accepted: written.accepted,
            stale: 0,
            rejected_count: Some(written.rejected_count)
                .filter(|count| *count > written.rejected.len()),
            rejected: written.rejected.into_iter().map(ApiError::from).collect(),
            created: written.created,
            left_out: written.left_out,
        }
    }
}

fn idempotency_key(headers: &HeaderMap) -> Result<Option<Vec<u8>>> {
    match headers.get("idempotency-key") {
        Some(key) if key.is_empty() => Err(ApiError::bad_request("`Idempotency-Key` is empty")),
        key => Ok(key.map(|key| key.as_bytes().to_vec())),
    }
}

async fn write_body(
    engine: &Engine,
    table: &TableName,
    parts: &Parts,
    incoming: &mut Incoming,
) -> Result<Written> {
    let Parameters {
        op,
        on_error,
        key,
        create,
        delimiter,
        header_line,
        encoding,
        decimal,
        dates,
        epoch,
    } = parameters(parts)?;
    let declared = Declared::new(&parts.headers)?;
    let options = [
        ("delimiter", &delimiter.or_else(|| declared.delimiter())),
        ("header_line", &header_line),
        ("encoding", &encoding.or_else(|| declared.charset())),
        ("decimal", &decimal),
        ("dates", &dates),
        ("epoch", &epoch),
    ];
    let options = ReadOptions::from_pairs(options).map_err(ApiError::bad_request)?;
    let idempotency_key = idempotency_key(&parts.headers)?;

    let mut memory = Reservation::default();
    let bytes = incoming
        .read(engine.options().request_bytes, Some((engine, &mut memory)))
        .await?;
    let mut request = WriteRequest::new(declared.body(bytes)?.with_options(options), memory);
    if let Some(OpName::Delete) = op {
        request.op = Op::Delete;
    }
    if let Some(OnErrorName::Skip) = on_error {
        request.on_error = OnError::Skip;
    }
    let key = key.map(|names| names.split(',').map(String::from).collect());
    request.create_with_key = key.or(create.then(Vec::new));
    request.idempotency_key = idempotency_key;
    Ok(engine.write(table, request).await?)
}
