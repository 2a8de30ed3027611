//! The one shape of an error, and the status of each kind.

use std::fmt::Display;

use axum::Json;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use memwal_decode::{Error as DecodeError, Rejection};
use memwal_ingest::Error;
use memwal_query::Error as QueryError;
use memwal_table::Error as TableError;
use serde::Serialize;
use serde_json::json;

pub(super) type Result<T> = std::result::Result<T, ApiError>;

#[derive(Debug, Serialize)]
pub(super) struct ApiError {
    #[serde(skip)]
    status: StatusCode,
    code: &'static str,
    message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    row: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    line: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    column: Option<String>,
    /// A bad row's message without its place.
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<Box<str>>,
}

impl ApiError {
    pub(super) fn new(status: StatusCode, message: impl Display) -> Self {
        let code = match status.as_u16() {
            400 => "bad_request",
            401 => "unauthorized",
            404 => "not_found",
            405 => "method_not_allowed",
            408 => "timeout",
            409 => "conflict",
            410 => "expired",
            413 => "too_large",
            415 => "unsupported_format",
            422 => "bad_row",
            429 => "overloaded",
            503 => "unavailable",
            _ => "internal",
        };
        Self {
            status,
            code,
            message: message.to_string(),
            row: None,
            line: None,
            reason: None,
            column: None,
        }
    }

    pub(super) fn bad_request(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    /// Says which table or source the error is about.
    pub(super) fn about(mut self, kind: &str, name: &str) -> Self {
        self.message = format!("{kind} `{name}`: {}", self.message);
        self
    }

    fn with_code(self, code: &'static str) -> Self {
        Self { code, ..self }
    }
}

impl From<Rejection> for ApiError {
    fn from(rejection: Rejection) -> Self {
        let error = Self::new(StatusCode::UNPROCESSABLE_ENTITY, &rejection);
        Self {
            row: Some(rejection.row),
            line: rejection.line.and_then(|line| line.try_into().ok()),
            reason: Some(rejection.problem.reason.into()),
            column: rejection.problem.column,
            ..error
        }
    }
}

impl From<TableError> for ApiError {
    fn from(error: TableError) -> Self {
        let with = |status| Self::new(status, &error);
        match error {
            TableError::Invalid(_) => with(StatusCode::BAD_REQUEST),
            TableError::NotFound | TableError::NoSuchColumn(_) => with(StatusCode::NOT_FOUND),
            TableError::Conflict(_) => with(StatusCode::CONFLICT),
            TableError::Fenced(_) => with(StatusCode::SERVICE_UNAVAILABLE).with_code("moved"),
            TableError::Damaged(_) => with(StatusCode::SERVICE_UNAVAILABLE).with_code("stopped"),
            _ => with(StatusCode::SERVICE_UNAVAILABLE),
        }
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let status = match error {
            Error::Table(error) => return error.into(),
            Error::Decode(DecodeError::Row(rejection)) => return rejection.into(),
            Error::KeyReused => {
                return Self::new(StatusCode::UNPROCESSABLE_ENTITY, error)
                    .with_code("idempotency_key_reused");
            }
            Error::Decode(DecodeError::TooLarge(_)) => StatusCode::PAYLOAD_TOO_LARGE,
            Error::Decode(_) => StatusCode::BAD_REQUEST,
            Error::Overloaded(_) => StatusCode::TOO_MANY_REQUESTS,
            _ => StatusCode::SERVICE_UNAVAILABLE,
        };
        Self::new(status, error)
    }
}

impl From<QueryError> for ApiError {
    fn from(error: QueryError) -> Self {
        let status = match error {
            QueryError::Table(error) => return error.into(),
            QueryError::InTable(name, error) => return Self::from(*error).about("table", &name),
            QueryError::NoSuchVersion(_) => StatusCode::NOT_FOUND,
            QueryError::Expired(_) => StatusCode::GONE,
            QueryError::TimedOut => StatusCode::REQUEST_TIMEOUT,
            QueryError::OutOfMemory => StatusCode::PAYLOAD_TOO_LARGE,
            QueryError::Busy | QueryError::TailsTooLarge => StatusCode::TOO_MANY_REQUESTS,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self::new(status, error)
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let retry =
            (self.status == StatusCode::TOO_MANY_REQUESTS).then_some([(header::RETRY_AFTER, "1")]);
        (self.status, retry, Json(json!({ "error": self }))).into_response()
    }
}
