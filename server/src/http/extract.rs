//! Parts of a request, with our errors in place of axum's.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, Schema};
use axum::extract::{FromRequest, FromRequestParts, Path, Query, Request};
use axum::http::request::Parts;
use bytes::Bytes;
use memwal_ingest::Reservation;
use memwal_storage::TableName;
use percent_encoding::percent_decode_str;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::App;
use super::body::Incoming;
use super::error::{ApiError, Result};
use super::gate::authenticate;
use crate::auth::Grant;
use crate::messages::with_suggestion;

const MAX_DOCUMENT_BYTES: usize = 2 << 20;

/// The one name in the path.
pub(super) struct Name(pub(super) String);

impl<S: Send + Sync> FromRequestParts<S> for Name {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        let path = Path::from_request_parts(parts, state).await;
        path.map(|Path(name)| Self(name))
            .map_err(ApiError::bad_request)
    }
}

impl Name {
    /// Runs `work` on the table of this name, and names the table in any error.
    pub(super) async fn on_table<T>(
        &self,
        work: impl AsyncFnOnce(TableName) -> Result<T>,
    ) -> Result<T> {
        let outcome = work(self.0.parse()?).await;
        outcome.map_err(|error| error.about("table", &self.0))
    }
}

/// A table's name, and that of one of its columns, tags or branches.
pub(super) struct MemberPath(pub(super) Name, pub(super) String);

impl<S: Send + Sync> FromRequestParts<S> for MemberPath {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        let path = Path::from_request_parts(parts, state).await;
        path.map(|Path((table, member))| Self(Name(table), member))
            .map_err(ApiError::bad_request)
    }
}

/// A table's name, and the segments after `rows/` or `blobs/`.
pub(super) struct KeyPath(pub(super) Name, pub(super) KeySegments);

pub(super) struct KeySegments(Vec<String>);

impl<S: Send + Sync> FromRequestParts<S> for KeyPath {
    type Rejection = ApiError;

    /// The path is split before it is decoded, so that a key can hold a `/` as `%2F`.
    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let decode = |segment| percent_decode_str(segment).decode_utf8().map(String::from);
        let segments = parts.uri.path().split('/');
        let segments = segments.skip_while(|segment| *segment != "tables");
        let decoded: std::result::Result<Vec<_>, _> = segments.map(decode).collect();
        match decoded.as_deref() {
            Ok([_, table, _, key @ ..]) => Ok(Self(Name(table.clone()), KeySegments(key.to_vec()))),
            _ => Err(ApiError::bad_request("the path is not UTF-8")),
        }
    }
}

impl KeySegments {
    /// For a route that has a name before the key.
    pub(super) fn take_first(&mut self) -> String {
        self.0.drain(..self.0.len().min(1)).collect()
    }

    pub(super) fn to_object(&self, key: &Schema) -> Result<Value> {
        let columns = key.fields().iter();
        if self.0.len() != columns.len() {
            let names: Vec<_> = columns.map(|column| column.name()).collect();
            let message = format!("its key is {names:?}, and the path needs one segment for each");
            return Err(ApiError::bad_request(message));
        }
        let member =
            |(column, text): (&FieldRef, &String)| (column.name().clone(), as_json(column, text));
        Ok(columns.zip(&self.0).map(member).collect())
    }
}

/// A key from a URL as JSON. Its text becomes a number or a bool if it parses as one and the column is one.
pub(super) fn as_json(column: &Field, text: &str) -> Value {
    match (serde_json::from_str(text), column.data_type()) {
        (Ok(flag @ Value::Bool(_)), DataType::Boolean) => flag,
        (Ok(Value::Number(number)), to)
            if to.is_floating() || (to.is_integer() && !number.is_f64()) =>
        {
            number.into()
        }
        _ => text.into(),
    }
}

pub(super) fn parameters<T: DeserializeOwned>(parts: &Parts) -> Result<T> {
    Query::try_from_uri(&parts.uri)
        .map(|Query(parameters)| parameters)
        .map_err(|error| ApiError::bad_request(with_suggestion(&error.body_text())))
}

/// A small JSON body, whatever the content type says, and the memory that is charged for it.
pub(super) struct Document<T>(pub(super) T, pub(super) Reservation);

impl<T: DeserializeOwned> FromRequest<Arc<App>> for Document<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, app: &Arc<App>) -> Result<Self> {
        let (bytes, memory) = read_document(request, app).await?;
        Ok(Self(parse_document(&bytes)?, memory))
    }
}

pub(super) async fn read_document(request: Request, app: &App) -> Result<(Bytes, Reservation)> {
    let (parts, body) = request.into_parts();
    let mut incoming = Incoming::new(&parts, body);
    let limit_bytes = MAX_DOCUMENT_BYTES.min(app.engine.options().memory.budget_bytes() / 4);
    let read = incoming.read(limit_bytes, &app.engine, None).await;
    incoming.discard().await;
    read
}

pub(super) fn parse_document<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    serde_json::from_slice(bytes)
        .map_err(|error| ApiError::bad_request(with_suggestion(&format!("invalid body: {error}"))))
}

/// What the request's token may do.
pub(super) struct Caller(pub(super) Arc<Grant>);

impl FromRequestParts<Arc<App>> for Caller {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, app: &Arc<App>) -> Result<Self> {
        authenticate(app, &parts.headers).map(Self)
    }
}
