//! Reads a request's body within its limit and the memory budget.

use std::time::Duration;

use axum::body::{Body, BodyDataStream, HttpBody};
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use bytes::Bytes;
use bytesize::ByteSize;
use futures::StreamExt;
use memwal_ingest::{Engine, Reservation};
use tokio::time::timeout;

use super::error::{ApiError, Result};

/// A client that sends nothing for this long loses the memory set aside for it.
const MAX_SILENCE: Duration = Duration::from_secs(30);
const MAX_DISCARD_TIME: Duration = Duration::from_secs(5);

pub(super) struct Incoming {
    chunks: BodyDataStream,
    declared_bytes: usize,
    /// False while the client waits for `100 Continue`, and once it has finished.
    is_sending: bool,
}

impl Incoming {
    pub(super) fn new(parts: &Parts, body: Body) -> Self {
        Self {
            declared_bytes: body.size_hint().lower().try_into().unwrap_or(usize::MAX),
            chunks: body.into_data_stream(),
            is_sending: !parts.headers.contains_key(header::EXPECT),
        }
    }

    /// A declared length is reserved whole, so that half-read bodies cannot starve one another.
    pub(super) async fn read(
        &mut self,
        limit_bytes: usize,
        mut budget: Option<(&Engine, &mut Reservation)>,
    ) -> Result<Bytes> {
        let mut bytes = Vec::new();
        let mut chunk = Bytes::new();
        loop {
            let needed = (bytes.len() + chunk.len()).max(self.declared_bytes);
            if needed > limit_bytes {
                let message = format!(
                    "the body is larger than {}; send it in parts",
                    ByteSize(limit_bytes as u64)
                );
                return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message));
            }
            if needed > bytes.capacity() {
                let capacity = needed.max(bytes.capacity() * 2).min(limit_bytes);
                if let Some((engine, memory)) = &mut budget {
                    engine.reserve(memory, capacity).await?;
                }
                bytes.reserve_exact(capacity - bytes.len());
            }
            bytes.extend_from_slice(&chunk);
            match self.next_chunk().await? {
                Some(next) => chunk = next,
                None => return Ok(bytes.into()),
            }
        }
    }

    /// Most clients read the answer only after sending all, and would see a reset instead of it.
    pub(super) async fn discard(mut self) {
        let rest = async { while self.is_sending && self.next_chunk().await.is_ok() {} };
        drop(timeout(MAX_DISCARD_TIME, rest).await);
    }

    async fn next_chunk(&mut self) -> Result<Option<Bytes>> {
        let next = timeout(MAX_SILENCE, self.chunks.next()).await;
        self.is_sending = matches!(next, Ok(Some(Ok(_))));
        let next = next
            .map_err(|_| ApiError::new(StatusCode::REQUEST_TIMEOUT, "the body stopped arriving"))?;
        next.transpose()
            .map_err(|error| ApiError::bad_request(format!("the body is incomplete: {error}")))
    }
}
