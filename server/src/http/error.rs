//! The one shape of an error, and the status of each kind.

use std::fmt::Display;

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use lance_namespace::ErrorCode;
use memwal_decode::{Error as DecodeError, Rejection};
use memwal_ingest::Error;
use memwal_query::Error as QueryError;
use memwal_table::Error as TableError;
use memwal_table::snapshot::Error as ReadError;
use schemars::JsonSchema;
use serde::Serialize;

pub(super) type Result<T> = std::result::Result<T, ApiError>;

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub(super) struct ApiError {
    #[serde(skip)]
    pub(super) status: StatusCode,
    /// Its code under `/v1`, where the status does not tell.
    #[serde(skip)]
    pub(super) lance_code: Option<ErrorCode>,
    code: &'static str,
    pub(super) message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    row: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    line: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    column: Option<String>,
    /// The message without its row and line.
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<Box<str>>,
}

impl ApiError {
    pub(super) fn new(status: StatusCode, message: impl Display) -> Self {
        let code = match status.as_u16() {
            400 | 416 => "bad_request",
            401 => "unauthorized",
            403 => "forbidden",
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
            lance_code: None,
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

    pub(super) fn not_found(message: impl Display) -> Self {
        Self::new(StatusCode::NOT_FOUND, message)
    }

    /// Says which table or source the error is about.
    pub(super) fn about(mut self, kind: &str, name: &str) -> Self {
        self.message = format!("{kind} `{name}`: {}", self.message);
        self
    }

    pub(super) fn with_lance_code(mut self, code: ErrorCode) -> Self {
        self.lance_code = Some(code);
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
            TableError::NotFound => with(StatusCode::NOT_FOUND),
            TableError::NoSuchColumn(_) => {
                with(StatusCode::NOT_FOUND).with_lance_code(ErrorCode::TableColumnNotFound)
            }
            TableError::NoSuchRef(_) => {
                with(StatusCode::NOT_FOUND).with_lance_code(ErrorCode::TableTagNotFound)
            }
            TableError::Conflict(_) => with(StatusCode::CONFLICT),
            TableError::Fenced(_) => with(StatusCode::SERVICE_UNAVAILABLE).with_code("moved"),
            TableError::Damaged(_) => with(StatusCode::SERVICE_UNAVAILABLE).with_code("stopped"),
            _ => with(StatusCode::SERVICE_UNAVAILABLE),
        }
    }
}

impl From<memwal_storage::Error> for ApiError {
    fn from(error: memwal_storage::Error) -> Self {
        TableError::from(error).into()
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let status = match error {
            Error::Table(error) => return error.into(),
            Error::Decode(DecodeError::Row(rejection)) => return rejection.into(),
            Error::Decode(DecodeError::Syntax { ref reason, line }) => {
                return Self {
                    line: line.try_into().ok(),
                    reason: Some(reason.as_str().into()),
                    ..Self::bad_request(&error)
                };
            }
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

impl From<memwal_kafka::Error> for ApiError {
    fn from(error: memwal_kafka::Error) -> Self {
        match error {
            memwal_kafka::Error::Ingest(error) => error.into(),
            other => Self::new(StatusCode::SERVICE_UNAVAILABLE, other),
        }
    }
}

impl From<ReadError> for ApiError {
    fn from(error: ReadError) -> Self {
        QueryError::from(error).into()
    }
}

impl From<QueryError> for ApiError {
    fn from(error: QueryError) -> Self {
        let status = match error {
            QueryError::Table(error) => return error.into(),
            QueryError::InTable(name, error) => return Self::from(*error).about("table", &name),
            QueryError::Read(ReadError::NoSuchVersion(_)) => {
                return Self::not_found(error).with_lance_code(ErrorCode::TableVersionNotFound);
            }
            QueryError::Invalid(_) => StatusCode::BAD_REQUEST,
            QueryError::Forbidden => StatusCode::FORBIDDEN,
            QueryError::Read(ReadError::Expired(_)) => StatusCode::GONE,
            QueryError::TimedOut => StatusCode::REQUEST_TIMEOUT,
            QueryError::OutOfMemory => StatusCode::PAYLOAD_TOO_LARGE,
            QueryError::NoWorker(_) | QueryError::NoSpill(_) | QueryError::BesideDamage(..) => {
                StatusCode::SERVICE_UNAVAILABLE
            }
            QueryError::Busy | QueryError::Read(ReadError::TailsTooLarge) => {
                StatusCode::TOO_MANY_REQUESTS
            }
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self::new(status, error)
    }
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Refusal {
    error: ApiError,
}

impl ApiError {
    /// The response keeps the error among its extensions, for the gate.
    pub(super) fn respond(self, status: StatusCode, body: impl Serialize) -> Response {
        let advice = match status {
            StatusCode::TOO_MANY_REQUESTS => Some([(header::RETRY_AFTER, "1")]),
            StatusCode::UNAUTHORIZED => Some([(header::WWW_AUTHENTICATE, "Bearer")]),
            _ => None,
        };
        (status, advice, Extension(self), Json(body)).into_response()
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let (status, error) = (self.status, self.clone());
        self.respond(status, Refusal { error })
    }
}
