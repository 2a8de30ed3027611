//! How the rest of the engine talks to a shard's writer.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use arrow::array::RecordBatch;
use memwal_memtable::MemTables;
use memwal_merger::Attempts;
use memwal_table::{Error, ExpiryNumber, Result, ShardId, Table};
use memwal_wal::Position;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::timeout;

use super::expected::{Expected, KeyDigest};
use super::lag::Lag;
use crate::Reservation;
use crate::dedup::idempotency::IdempotencyRecord;
use crate::dedup::offsets::{AppliedOffsets, OffsetRange, RowSource};

const MAX_WAIT: Duration = Duration::from_secs(30);

/// One shard's part of a request.
#[derive(Debug)]
pub(crate) struct Write {
    /// Rows in the stored form, or partial ones.
    pub(crate) batches: Vec<RecordBatch>,
    pub(crate) expected: Option<Box<Expected>>,
    pub(crate) origin: Origin,
    pub(crate) memory: Reservation,
}

/// Where rows come from, which decides how a repeat is recognised.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) enum Origin {
    /// A request with no idempotency key. A repeat is a new write.
    Anonymous,
    Request(IdempotencyRecord),
    /// Kafka records, with the source of each row of the write's one batch.
    Records(Vec<OffsetRange>, Vec<RowSource>),
    /// The keys of rows that are about to expire, in the form of deletes. Only the rows' sequences are logged.
    Expiry(ExpiryNumber),
}

/// A writer's answer, given only once everything that it depends on is durable.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) enum Outcome {
    /// The rows are in the log, now or from before.
    Durable(Applied),
    /// Nothing was written, because there is no memory for the cells that the rows keep.
    NoRoom,
    KeyReused,
    /// The records do not follow on from the shard's applied offsets.
    OutOfStep,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct Applied {
    /// The origin to log in the request's other shards. For a repeat, it has the first attempt's record.
    pub(crate) origin: Origin,
    pub(crate) stale: usize,
    /// The rows that kept a cell although their key had no row.
    pub(crate) had_nothing_to_keep: usize,
    /// The keys that were not written, because they did not have what the write expected.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) conflicts: Vec<KeyDigest>,
}

impl Outcome {
    pub(crate) fn into_applied(self) -> crate::Result<Applied> {
        match self {
            Self::Durable(applied) => Ok(applied),
            Self::NoRoom => Err(crate::Error::NoRoom),
            Self::KeyReused => Err(crate::Error::KeyReused),
            Self::OutOfStep => Err(crate::Error::OutOfStep),
        }
    }
}

pub(super) enum Command {
    Write(Write, oneshot::Sender<Result<Outcome>>),
    /// Answers with the position that the flush will reach.
    Flush(oneshot::Sender<Position>),
}

/// How far a shard's flushes have come.
#[derive(Clone, Debug, Default)]
pub(super) struct Flushed {
    pub(super) through: Position,
    pub(super) attempts: Attempts,
}

/// What a shard holds in MemTables, frozen ones included.
#[derive(Debug, Default)]
pub(super) struct Unflushed {
    pub(super) memtables: Arc<MemTables>,
    pub(super) rows: AtomicUsize,
    pub(super) bytes: AtomicUsize,
    pub(super) lag: Mutex<Lag>,
}

#[derive(Debug)]
pub(crate) struct ShardWriter {
    pub(super) table: Arc<Table>,
    pub(super) shard: ShardId,
    /// Each queued write holds a reservation, so the memory budget bounds this queue.
    pub(super) commands: mpsc::UnboundedSender<Command>,
    pub(super) flushed: watch::Receiver<Flushed>,
    pub(super) unflushed: Arc<Unflushed>,
    pub(super) applied_offsets: Arc<Mutex<AppliedOffsets>>,
}

impl ShardWriter {
    /// Queues the write at once. It goes ahead even if the returned future is dropped, or gives up.
    pub(crate) fn write(&self, write: Write) -> impl Future<Output = Result<Outcome>> + '_ {
        let answer = self.ask(|reply| Command::Write(write, reply));
        async {
            timeout(MAX_WAIT, answer).await.map_err(|_| {
                let seconds = MAX_WAIT.as_secs();
                Error::Storage(format!("it did not answer in {seconds} seconds").into())
            })??
        }
    }

    /// Starts a flush of all that is acknowledged. The future waits until it is published.
    pub(crate) fn flush(&self) -> impl Future<Output = Result<()>> + '_ {
        let target = self.ask(Command::Flush);
        async { self.flushed_through(target.await?).await }
    }

    /// Waits until the entries up to `target` are flushed. Fails if a flush attempt that begins after
    /// this call fails.
    pub(super) async fn flushed_through(&self, target: Position) -> Result<()> {
        let mut flushed = self.flushed.clone();
        let earlier = flushed.borrow().attempts.begun();
        while flushed.borrow_and_update().through < target {
            flushed.borrow().attempts.check_after(earlier)?;
            if flushed.changed().await.is_err() {
                return Err(self.table.stopped().await);
            }
        }
        Ok(())
    }

    pub(crate) fn applied_offsets(&self) -> AppliedOffsets {
        self.applied_offsets.lock().clone()
    }

    pub(crate) fn flush_error(&self) -> Option<Error> {
        self.flushed.borrow().attempts.last_error()
    }

    pub(crate) fn unflushed_rows(&self) -> usize {
        self.unflushed.rows.load(Relaxed)
    }

    pub(crate) fn unflushed_bytes(&self) -> usize {
        self.unflushed.bytes.load(Relaxed)
    }

    /// The age of the oldest write that the base table lacks.
    pub(crate) fn lag(&self) -> Duration {
        let merged = self.table.base().merged(self.shard);
        let oldest = self.unflushed.lag.lock().oldest_unmerged(merged);
        oldest.map_or(Duration::ZERO, |since| since.elapsed().unwrap_or_default())
    }

    fn ask<T, F: FnOnce(oneshot::Sender<T>) -> Command>(
        &self,
        command: F,
    ) -> impl Future<Output = Result<T>> + use<'_, T, F> {
        let (reply, answer) = oneshot::channel();
        // The writer ends only when the table stops, and then the reply is dropped.
        drop(self.commands.send(command(reply)));
        async {
            match answer.await {
                Ok(answer) => Ok(answer),
                Err(_) => Err(self.table.stopped().await),
            }
        }
    }
}
