//! A request's body, in any of the formats.

use arrow::array::RecordBatch;
use arrow::datatypes::Schema;
use bytes::Bytes;

use crate::column::Context;
use crate::{Error, Inference, Limits, Problem, Rejection, RowsBuilder, Target, cell, ipc, json};

/// A reply lists this many bad rows. The rest are only counted.
const MAX_LISTED_REJECTIONS: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// One object, an array of objects, or objects one after another (NDJSON).
    Json,
    /// An Arrow IPC stream or file.
    Arrow,
}

impl Format {
    /// Tells the format from the first bytes.
    pub fn detect(bytes: &[u8]) -> Self {
        if bytes.starts_with(ipc::CONTINUATION) || bytes.starts_with(ipc::FILE_MAGIC) {
            return Self::Arrow;
        }
        Self::Json
    }
}

/// What one bad row does to the others.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnError {
    #[default]
    Reject,
    Skip,
}

/// The good rows of a body, and the bad ones that were skipped.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Decoded {
    pub batches: Vec<RecordBatch>,
    /// The first bad rows.
    pub rejected: Vec<Rejection>,
    pub rejected_count: usize,
}

impl Decoded {
    fn reject(&mut self, index: usize, problem: Problem, on_error: OnError) -> Result<(), Error> {
        let row = index + 1;
        let rejection = Rejection { row, problem };
        if on_error == OnError::Reject {
            return Err(Error::Row(rejection));
        }
        self.rejected_count += 1;
        if self.rejected.len() < MAX_LISTED_REJECTIONS {
            self.rejected.push(rejection);
        }
        Ok(())
    }
}

/// Rows that have not been decoded yet.
#[derive(Clone, Debug)]
pub struct Body {
    bytes: Bytes,
    format: Format,
}

impl Body {
    pub fn new(bytes: Bytes, format: Format) -> Self {
        Self { bytes, format }
    }

    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    /// The columns that the rows have, judged from all of them.
    pub fn infer(&self, limits: &Limits) -> Result<Schema, Error> {
        let mut inference = Inference::new(limits);
        match self.format {
            Format::Json => json::for_each_row(&self.bytes, limits, |row| inference.observe(row))?,
            Format::Arrow => inference.declare(ipc::read(&self.bytes, limits)?.0.fields()),
        }
        Ok(inference.finish())
    }

    pub fn decode(&self, target: &Target, on_error: OnError) -> Result<Decoded, Error> {
        let mut decoded = match self.format {
            Format::Json => self.decode_json(target, on_error)?,
            Format::Arrow => self.decode_arrow(target, on_error)?,
        };
        decoded.batches.retain(|batch| batch.num_rows() > 0);
        Ok(decoded)
    }

    fn decode_json(&self, target: &Target, on_error: OnError) -> Result<Decoded, Error> {
        let mut decoded = Decoded::default();
        let mut builder = RowsBuilder::new(target);
        let mut rows_read = 0;
        json::for_each_row(&self.bytes, &target.limits, |row| {
            if let Some(problem) = builder.push(row)? {
                decoded.reject(rows_read, problem, on_error)?;
            }
            rows_read += 1;
            Ok(())
        })?;
        decoded.batches.push(builder.finish()?);
        Ok(decoded)
    }

    fn decode_arrow(&self, target: &Target, on_error: OnError) -> Result<Decoded, Error> {
        let mut decoded = Decoded::default();
        let mut context = Context::new(target);
        let mut rows_read = 0;
        for batch in ipc::read(&self.bytes, &target.limits)?.1 {
            let strict = on_error == OnError::Reject;
            let (good, problems) = cell::convert(&batch, &target.schema, &mut context, strict)?;
            for (index, problem) in problems {
                decoded.reject(rows_read + index, problem, on_error)?;
            }
            rows_read += batch.num_rows();
            decoded.batches.push(good);
        }
        Ok(decoded)
    }
}
