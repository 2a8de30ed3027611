//! What the server and a worker say to each other. A frame is two lengths, a JSON message and a body.

use std::io;

use arrow::array::RecordBatch;
use arrow::buffer::Buffer;
use arrow::datatypes::{Schema, SchemaRef};
use arrow::ipc::reader::StreamDecoder;
use arrow::ipc::writer::StreamWriter;
use memwal_decode::Encoding;
use serde::{Deserialize, Serialize};

use crate::predicate::Predicate;
use crate::sql::{Mention, Resources};
use crate::{Error, Expressions, Result};

/// A worker sends an answer in pieces of this size, and the server sends rows in about as much.
pub(super) const CHUNK_BYTES: usize = 1 << 20;
pub(super) const LENGTHS_BYTES: usize = 2 * size_of::<u64>();

#[derive(Debug, Deserialize, Serialize)]
pub(crate) enum ToWorker {
    /// The worker makes calls until it is [`FromWorker::Done`] or has failed.
    Sql(SqlJob),
    /// The body has the table's columns. The answer is [`FromWorker::Planned`].
    Filter(String),
    /// The body has the input's columns. The answer is [`FromWorker::Planned`], with the output's in its body.
    Project(Expressions),
    /// The body has rows to evaluate the last filter or projection on. The answer is [`FromWorker::Evaluated`].
    Evaluate,
    /// The answer is [`FromWorker::Done`], once nothing of the job runs any more.
    Release,

    /// Answers [`FromWorker::Open`] with the table's rows, roughly, if it exists. The body has its columns.
    Table(Option<usize>),
    Explained(String),
    /// Answers [`FromWorker::Next`]. The body has rows, unless the scan is at its end.
    Rows,
}

#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct SqlJob {
    pub(super) sql: String,
    pub(super) tables: Vec<String>,
    pub(super) encoding: Encoding,
    pub(super) resources: Resources,
}

#[derive(Debug, Deserialize, Serialize)]
pub(crate) enum FromWorker {
    Open {
        reference: String,
        mention: Mention,
    },
    Explain(TableScan),
    /// Begins a scan under this number. It has no answer.
    Scan(u64, TableScan),
    Next(u64),
    /// Ends a scan. It has no answer.
    Close(u64),

    /// The predicates are the whole filter, unless it needs these columns sent to the worker.
    Planned {
        predicates: Vec<Predicate>,
        needed_columns: Option<Vec<usize>>,
    },
    /// The body says which rows pass, and has what a projection computed for them.
    Evaluated,
    /// The body is the next piece of the query's answer.
    Chunk,
    Done,
    Invalid(String),
    /// The job failed on the rows that it was given.
    Failed(String),
    OutOfMemory,
    NoSpill(String),
    NoWorker(String),
}

impl FromWorker {
    /// Whether the worker now waits for its next job.
    pub(super) fn is_last(&self) -> bool {
        use FromWorker::*;
        matches!(
            self,
            Planned { .. }
                | Evaluated
                | Done
                | Invalid(_)
                | Failed(_)
                | OutOfMemory
                | NoSpill(_)
                | NoWorker(_)
        )
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct TableScan {
    pub(super) reference: String,
    pub(super) columns: Vec<usize>,
    /// They may leave out rows early. The worker applies the whole condition again.
    pub(super) predicates: Vec<Predicate>,
}

/// All of a frame but its body.
pub(super) fn head(message: &impl Serialize, body: &[u8]) -> io::Result<Vec<u8>> {
    let json = serde_json::to_vec(message)?;
    let lengths = [json.len(), body.len()].map(|length| (length as u64).to_le_bytes());
    Ok([lengths.as_flattened(), &json].concat())
}

/// Room for a frame's message and for its body.
pub(super) fn buffers(lengths: &[u8; LENGTHS_BYTES]) -> [Vec<u8>; 2] {
    let (lengths, _) = lengths.as_chunks();
    [0, 1].map(|index| vec![0; u64::from_le_bytes(lengths[index]) as usize])
}

pub(crate) fn to_ipc(schema: &Schema, batches: &[RecordBatch]) -> Result<Vec<u8>> {
    let mut writer = StreamWriter::try_new(Vec::new(), schema)?;
    batches.iter().try_for_each(|batch| writer.write(batch))?;
    Ok(writer.into_inner()?)
}

pub(crate) fn from_ipc(bytes: Vec<u8>) -> Result<(SchemaRef, Vec<RecordBatch>)> {
    let (mut rest, mut decoder, mut batches) =
        (Buffer::from_vec(bytes), StreamDecoder::new(), Vec::new());
    while let Some(batch) = decoder.decode(&mut rest)? {
        batches.push(batch);
    }
    Ok((decoder.schema().ok_or(Error::Crashed)?, batches))
}
