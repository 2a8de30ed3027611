//! Reads a request's body within its limit and the memory budget.

use std::time::Duration;

use axum::body::{Body, BodyDataStream, HttpBody};
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use bytes::Bytes;
use bytesize::ByteSize;
use futures::StreamExt;
use memwal_ingest::{Engine, Error, Reservation};
use memwal_storage::TableName;
use tokio::time::{Instant, timeout, timeout_at};

use super::error::{ApiError, Result};

/// A client that sends nothing for this long loses the memory set aside for it.
const MAX_SILENCE: Duration = Duration::from_secs(30);
/// A client's pace is measured over this time.
const LAP: Duration = Duration::from_secs(1);
/// A body counts as fast ("brisk") while its rate would deliver all of it within this many laps.
const BRISK_LAPS: usize = 30;
/// When memory is short, a slower body is refused.
const MIN_BYTES_PER_LAP: usize = 64 << 10;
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

    /// A body that comes briskly has its declared length reserved whole, so that half-read bodies
    /// cannot starve one another. A slow one holds little more than it has sent.
    pub(super) async fn read(
        &mut self,
        limit_bytes: usize,
        engine: &Engine,
        table: Option<&TableName>,
    ) -> Result<(Bytes, Reservation)> {
        let (mut bytes, mut memory, mut is_brisk) = (Vec::new(), Reservation::default(), true);
        let (mut lap_start, mut bytes_before_lap) = (Instant::now(), 0);
        let mut heard_at = Instant::now();
        let row_pool = engine.row_pool();
        loop {
            if bytes.len().max(self.declared_bytes) > limit_bytes {
                let limit = ByteSize(limit_bytes as u64);
                let message = format!("the body is larger than {limit}; send it in parts");
                return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message));
            }
            let wanted = room_for(bytes.len(), self.declared_bytes, is_brisk).min(limit_bytes);
            if wanted != memory.bytes() {
                let asked_at = Instant::now();
                row_pool.reserve_body(table, &mut memory, wanted).await?;
                bytes.reserve_exact(wanted.saturating_sub(bytes.len()));
                lap_start += asked_at.elapsed();
            }
            if let Ok(chunk) = timeout_at(lap_start + LAP, self.next_chunk()).await {
                let Some(chunk) = chunk? else {
                    return Ok((bytes.into(), memory));
                };
                bytes.extend_from_slice(&chunk);
                heard_at = Instant::now();
                continue;
            }
            let gained = bytes.len() - bytes_before_lap;
            if gained < MIN_BYTES_PER_LAP && memory.is_in_the_way() {
                self.is_sending = gained > 0;
                let message = "memory is short, and this body is arriving slowly";
                return Err(Error::Overloaded(message).into());
            }
            if heard_at.elapsed() >= MAX_SILENCE {
                self.is_sending = gained > 0;
                let message = "the body stopped arriving";
                return Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, message));
            }
            is_brisk &= gained * BRISK_LAPS >= self.declared_bytes;
            (lap_start, bytes_before_lap) = (Instant::now(), bytes.len());
        }
    }

    /// Drains the body. Most clients read the answer only after sending it all, and would see a reset instead.
    pub(super) async fn discard(mut self) {
        let rest = async { while self.is_sending && self.next_chunk().await.is_ok() {} };
        drop(timeout(MAX_DISCARD_TIME, rest).await);
    }

    async fn next_chunk(&mut self) -> Result<Option<Bytes>> {
        let next = self.chunks.next().await;
        self.is_sending = matches!(next, Some(Ok(_)));
        next.transpose()
            .map_err(|error| ApiError::bad_request(format!("the body is incomplete: {error}")))
    }
}

/// How much to reserve for a body of which `received` bytes are here. `declared` is 0 if it is unknown.
fn room_for(received: usize, declared: usize, is_brisk: bool) -> usize {
    match declared {
        _ if received <= Reservation::FREE_BYTES => 0,
        0 => received.next_power_of_two(),
        _ if is_brisk => declared,
        _ => received.next_power_of_two().min(declared),
    }
}
