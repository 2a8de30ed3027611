//! Reads an Arrow IPC stream or file that nobody vouches for.
//!
//! Arrow's reader allocates what a header claims, and panics on some malformed input. So the
//! headers are checked first, and the reader runs where a panic becomes an error.

use std::collections::HashSet;
use std::panic::{AssertUnwindSafe, catch_unwind};

use arrow::array::RecordBatch;
use arrow::buffer::Buffer;
use arrow::datatypes::SchemaRef;
use arrow_ipc::reader::StreamDecoder;
use bytes::Bytes;

use crate::error::shorten;
use crate::{Error, Limits};

pub(crate) const FILE_MAGIC: &[u8] = b"ARROW1";
pub(crate) const CONTINUATION: &[u8] = &[0xff; 4];
const END_OF_STREAM: &[u8] = b"\xff\xff\xff\xff\0\0\0\0";

pub(crate) fn read(body: &Bytes, limits: &Limits) -> Result<(SchemaRef, Vec<RecordBatch>), Error> {
    let stream = body.slice_ref(checked_stream(body, limits)?);
    let (schema, batches) = catch_unwind(AssertUnwindSafe(|| decode(stream)))
        .unwrap_or_else(|_| Err(malformed("its headers do not match its buffers")))?;

    if schema.fields().len() > limits.columns {
        let limit = limits.columns;
        return Err(Error::TooLarge(format!("more than {limit} columns")));
    }
    let mut names = HashSet::new();
    if let Some(twice) = schema
        .fields()
        .iter()
        .find(|field| !names.insert(field.name()))
    {
        return Err(malformed(&format!(
            "column `{}` appears twice",
            shorten(twice.name())
        )));
    }
    Ok((schema, batches))
}

fn decode(stream: Bytes) -> Result<(SchemaRef, Vec<RecordBatch>), Error> {
    let mut decoder = StreamDecoder::new();
    let mut batches = Vec::new();
    // The decoder emits a message with an empty body only once it sees what follows it.
    for mut part in [Buffer::from(stream), Buffer::from(END_OF_STREAM)] {
        while let Some(batch) = decoder.decode(&mut part)? {
            batches.push(batch);
        }
    }
    let schema = decoder
        .schema()
        .ok_or_else(|| malformed("it has no schema"))?;
    Ok((schema, batches))
}

/// The messages of the body, without the end marker, once their claimed sizes are known to fit.
fn checked_stream<'a>(body: &'a [u8], limits: &Limits) -> Result<&'a [u8], Error> {
    // A file is a stream between a padded magic number and a footer.
    let file = body.strip_prefix(FILE_MAGIC).map(|padded| {
        let padding = padded.iter().take_while(|byte| **byte == 0).count();
        &padded[padding..]
    });
    let stream = file.unwrap_or(body);
    let cut_short = || malformed("it is cut short");

    let mut rest = stream;
    let mut inflated: u64 = 0;
    while !rest.is_empty() && !rest.starts_with(END_OF_STREAM) {
        let framed = rest.strip_prefix(CONTINUATION);
        let framed = framed.ok_or_else(|| malformed("a message has no start marker"))?;
        let (length, framed) = framed.split_first_chunk().ok_or_else(cut_short)?;
        let length = u32::from_le_bytes(*length) as usize;
        let (header, framed) = framed.split_at_checked(length).ok_or_else(cut_short)?;
        let message = arrow_ipc::root_as_message(header)
            .map_err(|_| malformed("a message header is damaged"))?;
        let length = usize::try_from(message.bodyLength()).map_err(|_| cut_short())?;
        let buffers;
        (buffers, rest) = framed.split_at_checked(length).ok_or_else(cut_short)?;

        inflated = inflated.saturating_add(claimed_bytes(&message, buffers).ok_or_else(cut_short)?);
        if inflated > limits.decoded_bytes as u64 {
            let limit = limits.decoded_bytes;
            return Err(Error::TooLarge(format!(
                "the Arrow data is over {limit} bytes once decompressed; send fewer rows at a time"
            )));
        }
    }
    let complete = match file {
        Some(_) => body.ends_with(FILE_MAGIC),
        None => rest.len() <= END_OF_STREAM.len(),
    };
    if !complete {
        return Err(malformed("its end is missing, or other data follows it"));
    }
    Ok(&stream[..stream.len() - rest.len()])
}

/// The memory that the message's buffers will take, with a byte for every eight values so that
/// arrays without buffers count too.
fn claimed_bytes(message: &arrow_ipc::Message<'_>, buffers: &[u8]) -> Option<u64> {
    let dictionary = message
        .header_as_dictionary_batch()
        .and_then(|batch| batch.data());
    let Some(batch) = message.header_as_record_batch().or(dictionary) else {
        return Some(0);
    };
    let mut total = u64::try_from(batch.length()).ok()? / 8;
    for node in batch.nodes()? {
        total = total.saturating_add(u64::try_from(node.length()).ok()? / 8);
    }
    for buffer in batch.buffers()? {
        let start = usize::try_from(buffer.offset()).ok()?;
        let stored = buffers
            .get(start..)?
            .get(..usize::try_from(buffer.length()).ok()?)?;
        // A compressed buffer starts with its full length, or with -1 if it was left as it is.
        let prefix = stored
            .first_chunk()
            .filter(|_| batch.compression().is_some());
        let full = prefix.and_then(|prefix| u64::try_from(i64::from_le_bytes(*prefix)).ok());
        total = total.saturating_add(full.unwrap_or(stored.len() as u64));
    }
    Some(total)
}

fn malformed(problem: &str) -> Error {
    Error::Malformed(format!("invalid Arrow IPC data: {problem}"))
}
