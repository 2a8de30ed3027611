//! The wire format of calls between nodes.
//!
//! A call is a sequence of frames, each prefixed with its four-byte length: JSON first, then an Arrow IPC
//! stream for each batch of rows. An answer is JSON. Nodes of neighbouring releases meet in a rolling
//! upgrade, so these forms may only gain optional fields.

use arrow::array::RecordBatch;
use arrow_ipc::reader::StreamReader;
use arrow_ipc::writer::StreamWriter;
use bytes::Bytes;
use memwal_decode::guarded;
use memwal_table::{Error as TableError, Fingerprint};
use serde::{Deserialize, Serialize};

use crate::dedup::idempotency::IdempotencyRecord;
use crate::dedup::offsets::{AppliedOffsets, RowSource};
use crate::shard_writer::{Origin, Outcome};
use crate::write::ShardBatch;
use crate::{Error, Result};

#[derive(Debug, Deserialize, Serialize)]
pub(super) struct Call {
    /// The id of the node that is meant.
    pub(super) to: String,
    pub(super) table: String,
    pub(super) request: Request,
}

#[derive(Debug, Deserialize, Serialize)]
pub(super) enum Request {
    /// The table was created, changed or dropped.
    Reload,
    /// Each task is for the shard of its part.
    Shards {
        #[serde(rename = "shape")]
        fingerprint: Fingerprint,
        tasks: Vec<(ShardBatch, Task)>,
    },
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) enum Task {
    Write(Origin),
    Flush,
    /// Asks for the shard's idempotency record with this key.
    Recall(IdempotencyRecord),
    /// Without `must_confirm`, the offsets may come from a former owner, and so be too low.
    #[serde(rename = "Marks")]
    AppliedOffsets {
        must_confirm: bool,
    },
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) enum Reply {
    Written(Outcome),
    Flushed,
    Recalled(Option<IdempotencyRecord>),
    #[serde(rename = "Marks")]
    AppliedOffsets(AppliedOffsets),
}

/// Why a task has no reply, by what its sender should do.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(super) enum TaskError {
    /// Nothing was done. Send it again, to whoever has the shard then.
    NotNow(String),
    /// Nothing was done, since it was made for another state of the table.
    Outdated,
    /// It may have been done.
    Failed(String),
}

/// One for each task, in order.
pub(super) type Answers = Vec<std::result::Result<Reply, TaskError>>;

impl Task {
    /// Whether doing it twice is the same as doing it once.
    pub(super) fn is_repeatable(&self) -> bool {
        !matches!(self, Self::Write(Origin::Anonymous))
    }
}

impl Call {
    pub(super) fn encode(&self) -> Result<Bytes> {
        let tasks = self.tasks();
        let counts: Vec<_> = tasks.iter().map(|(part, _)| part.batches.len()).collect();
        let mut bytes = Vec::new();
        write_frame(&mut bytes, |frame| {
            serde_json::to_writer(frame, &(self, counts)).map_err(malformed)
        })?;
        for batch in tasks.iter().flat_map(|(part, _)| &part.batches) {
            write_frame(&mut bytes, |frame| {
                let mut writer = StreamWriter::try_new(frame, batch.schema_ref())?;
                writer.write(batch)?;
                Ok(writer.finish()?)
            })?;
        }
        Ok(bytes.into())
    }

    pub(super) fn decode(mut bytes: &[u8]) -> Result<Self> {
        let (mut call, counts): (Self, Vec<usize>) =
            serde_json::from_slice(read_frame(&mut bytes)?).map_err(malformed)?;
        if let Request::Shards { tasks, .. } = &mut call.request {
            for ((part, task), count) in tasks.iter_mut().zip(counts) {
                part.batches = (0..count)
                    .map(|_| read_batch(read_frame(&mut bytes)?))
                    .collect::<Result<_>>()?;
                check_sources(part, task)?;
            }
        }
        Ok(call)
    }

    fn tasks(&self) -> &[(ShardBatch, Task)] {
        match &self.request {
            Request::Shards { tasks, .. } => tasks,
            Request::Reload => &[],
        }
    }
}

pub(super) fn memory_bytes(tasks: &[(ShardBatch, Task)]) -> usize {
    tasks.iter().map(|(part, _)| part.memory_bytes()).sum()
}

/// Validates the row sources, which the shard's writer uses as indices without checking.
fn check_sources(part: &ShardBatch, task: &Task) -> Result<()> {
    if let Task::Write(Origin::Records(offset_ranges, sources)) = task {
        let rows: usize = part.batches.iter().map(RecordBatch::num_rows).sum();
        let has_range = |source: &RowSource| (source.range_index as usize) < offset_ranges.len();
        if part.batches.len() > 1 || rows != sources.len() || !sources.iter().all(has_range) {
            return Err(malformed("its rows do not match their records"));
        }
    }
    Ok(())
}

fn write_frame(bytes: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>) -> Result<()>) -> Result<()> {
    let start = bytes.len() + size_of::<u32>();
    bytes.resize(start, 0);
    write(bytes)?;
    let length = u32::try_from(bytes.len() - start).map_err(malformed)?;
    bytes[start - size_of::<u32>()..start].copy_from_slice(&length.to_le_bytes());
    Ok(())
}

fn read_frame<'a>(bytes: &mut &'a [u8]) -> Result<&'a [u8]> {
    let split = bytes
        .split_first_chunk()
        .and_then(|(length, rest)| rest.split_at_checked(u32::from_le_bytes(*length) as usize));
    let frame;
    (frame, *bytes) = split.ok_or_else(|| malformed("it is cut short"))?;
    Ok(frame)
}

fn read_batch(frame: &[u8]) -> Result<RecordBatch> {
    let batch = guarded(|| StreamReader::try_new(frame, None).ok()?.next()?.ok());
    batch
        .flatten()
        .ok_or_else(|| malformed("a frame holds no batch"))
}

pub(super) fn malformed(problem: impl std::fmt::Display) -> Error {
    TableError::Invalid(format!("a call between nodes is malformed: {problem}")).into()
}
