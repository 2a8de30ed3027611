//! What a request's headers say about its body.

use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use bytes::Bytes;
use memwal_decode::{Body, Format};

use super::error::{ApiError, Result};

const TSV: &str = "text/tab-separated-values";

pub(super) struct Declared {
    /// In lower case, with its parameters.
    content_type: String,
    /// `None` if it is left to be detected.
    format: Option<Format>,
    is_compressed: bool,
    /// Set for a multipart form.
    pub(super) boundary: Option<String>,
}

impl Declared {
    pub(super) fn new(headers: &HeaderMap) -> Result<Self> {
        let text = |name| {
            let bytes = headers.get(name).map(HeaderValue::as_bytes);
            let value = String::from_utf8_lossy(bytes.unwrap_or_default());
            value.trim().to_ascii_lowercase()
        };
        let unsupported =
            |message: String| Err(ApiError::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, message));
        let is_compressed = match text(header::CONTENT_ENCODING).as_str() {
            "" | "identity" => false,
            "gzip" | "x-gzip" | "zstd" => true,
            other => {
                return unsupported(format!(
                    "content encoding `{other}` is not supported; use gzip or zstd"
                ));
            }
        };
        let content_type = text(header::CONTENT_TYPE);
        let mut boundary = None;
        let format = match content_type.split(';').next().unwrap_or_default().trim() {
            "application/json"
            | "application/x-ndjson"
            | "application/ndjson"
            | "application/jsonl" => Some(Format::Json),
            "text/csv" | "application/csv" | TSV => Some(Format::Csv),
            "application/vnd.apache.arrow.stream" | "application/vnd.apache.arrow.file" => {
                Some(Format::Arrow)
            }
            "application/vnd.apache.parquet" | "application/parquet" | "application/x-parquet" => {
                Some(Format::Parquet)
            }
            "multipart/form-data" if !is_compressed => {
                let header = headers
                    .get(header::CONTENT_TYPE)
                    .and_then(|value| value.to_str().ok());
                boundary = Some(
                    multer::parse_boundary(header.unwrap_or_default())
                        .map_err(ApiError::bad_request)?,
                );
                None
            }
            ""
            | "application/x-www-form-urlencoded"
            | "application/octet-stream"
            | "text/plain"
            | "application/gzip"
            | "application/x-gzip"
            | "application/zstd" => None,
            other => {
                return unsupported(format!(
                    "content type `{other}` is not supported; send JSON, NDJSON, CSV, Arrow or Parquet as the whole body"
                ));
            }
        };
        Ok(Self {
            content_type,
            format,
            is_compressed,
            boundary,
        })
    }

    pub(super) fn delimiter(&self) -> Option<String> {
        self.content_type.starts_with(TSV).then(|| "tab".into())
    }

    /// Many libraries put a charset on every content type, and only a CSV file's can be trusted.
    pub(super) fn charset(&self) -> Option<String> {
        if self.format != Some(Format::Csv) {
            return None;
        }
        let mut parameters = self.content_type.split(';');
        let charset = parameters.find_map(|parameter| parameter.trim().strip_prefix("charset="))?;
        Some(charset.trim_matches('"').into())
    }

    pub(super) fn body(&self, bytes: Bytes) -> Result<Body> {
        let body = match self.format {
            Some(format) => Body::new(bytes, format),
            None => Body::detected(bytes),
        };
        if self.is_compressed && !body.is_compressed() {
            return Err(ApiError::bad_request(
                "`Content-Encoding` is set, but the body is neither gzip nor zstd",
            ));
        }
        Ok(body)
    }
}
