//! Answers that hold rows, in the encoding that the request accepts.

use axum::body::Body as ResponseBody;
use axum::extract::FromRequestParts;
use axum::http::header;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures::TryStreamExt;
use futures::stream::BoxStream;
use memwal_decode::Encoding;
use memwal_query::{Cost, Rows, encode};

use super::App;
use super::error::{ApiError, Result};
use super::query_watch::{self, Subject};
use crate::messages::printable;

pub(super) const ARROW_STREAM: &str = "application/vnd.apache.arrow.stream";

/// The encoding that `Accept` asks for.
#[derive(Clone, Copy)]
pub(super) struct Accepted(pub(super) Encoding);

impl<S: Send + Sync> FromRequestParts<S> for Accepted {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let accept = parts.headers.get(header::ACCEPT);
        let accept = accept.and_then(|value| value.to_str().ok()).unwrap_or("");
        let accept = accept.to_ascii_lowercase().replace(' ', "");
        let known = accept
            .split(',')
            .find_map(|choice| match choice.split(';').next()? {
                "text/csv" if choice.contains(";formulas=raw") => Some(Encoding::RawCsv),
                "text/csv" => Some(Encoding::Csv),
                ARROW_STREAM => Some(Encoding::Arrow),
                "application/json" => Some(Encoding::Json),
                _ => None,
            });
        Ok(Self(known.unwrap_or(Encoding::Json)))
    }
}

impl Accepted {
    /// A failure after the first rows aborts the response, so that it never looks complete.
    pub(super) async fn answer(
        self,
        app: &App,
        subject: Subject,
        cost: Cost,
        read: impl Future<Output = memwal_query::Result<Rows>> + Send + 'static,
    ) -> Result<Response> {
        let encoded = async move { encode(read.await?, self.0, &[]) };
        Ok(self.respond(streamed(
            query_watch::run(app, subject, cost, encoded).await?,
        )))
    }

    pub(super) fn respond(self, body: ResponseBody) -> Response {
        let content_type = match self.0 {
            Encoding::Json => "application/json",
            Encoding::Arrow => ARROW_STREAM,
            Encoding::ArrowFile => "application/vnd.apache.arrow.file",
            _ => "text/csv; charset=utf-8",
        };
        let headers = [
            (header::CONTENT_TYPE, content_type),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        ];
        (headers, body).into_response()
    }
}

pub(super) fn streamed(chunks: BoxStream<'static, memwal_query::Result<Bytes>>) -> ResponseBody {
    ResponseBody::from_stream(chunks.inspect_err(|error| {
        tracing::warn!("a read failed half-way: {}", printable(&error.to_string()))
    }))
}
