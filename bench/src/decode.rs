//! Decodes one body with memwal's decoder, or with Arrow's bare readers.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use arrow::datatypes::SchemaRef;
use bytes::Bytes;
use memwal_decode::{Body, Format, Limits, OnError, Target, UnknownFields};

use crate::Result;

const ROUNDS: usize = 20;
/// Arrow's readers are fastest with batches that fit the cache.
const BATCH_ROWS: usize = 1024;

/// The time of one round. The two decoders must agree.
pub(crate) fn run(file: &Path, is_bare: bool) -> Result<Duration> {
    let (bytes, limits) = (Bytes::from(std::fs::read(file)?), Limits::default());
    let body = Body::detected(bytes.clone());
    let schema: SchemaRef = body.infer(&limits)?.into();
    let target = Target::new(schema.clone(), UnknownFields::Reject, limits);
    let ours = || -> Result<_> { Ok(body.decode(&target, OnError::Reject)?.batches) };
    if concat_batches(&schema, &ours()?)? != concat_batches(&schema, &bare(&bytes, &schema)?)? {
        return Err("the decoders disagree".into());
    }
    let started = Instant::now();
    for _ in 0..ROUNDS {
        std::hint::black_box(if is_bare {
            bare(&bytes, &schema)?
        } else {
            ours()?
        });
    }
    Ok(started.elapsed() / ROUNDS as u32)
}

fn bare(bytes: &[u8], schema: &SchemaRef) -> Result<Vec<RecordBatch>> {
    let schema = Arc::clone(schema);
    let batches: std::result::Result<_, _> = match Format::detect(bytes) {
        Format::Csv => arrow::csv::ReaderBuilder::new(schema)
            .with_header(true)
            .with_batch_size(BATCH_ROWS)
            .build_buffered(bytes)?
            .collect(),
        _ => arrow::json::ReaderBuilder::new(schema)
            .with_batch_size(BATCH_ROWS)
            .build(bytes)?
            .collect(),
    };
    Ok(batches?)
}
