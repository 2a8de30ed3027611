//! Reads an untrusted Arrow IPC stream or file.
//!
//! Arrow's reader allocates what a header claims, and panics on some malformed input. So the
//! headers are checked first, and the reader runs where a panic becomes an error.

use std::collections::HashSet;
use std::io::{self, BufRead, BufReader, Read};

use arrow::array::RecordBatch;
use arrow::buffer::Buffer;
use arrow::datatypes::{Schema, SchemaRef};
use arrow_ipc::CompressionType;
use arrow_ipc::convert::try_schema_from_ipc_buffer;
use arrow_ipc::reader::StreamDecoder;
use bytes::Bytes;
use lz4_flex::frame::FrameDecoder;
use memwal_schema::shorten;

use super::ipc_file::IpcFile;
use super::unpack::Stream;
use crate::guard::guarded;
use crate::{Error, Limits};

pub(crate) const FILE_MAGIC: &[u8] = b"ARROW1";
pub(crate) const CONTINUATION: &[u8] = &[0xff; 4];
const MAX_MESSAGE_BYTES: u64 = 8 << 30;
const END_OF_STREAM: &[u8] = b"\xff\xff\xff\xff\0\0\0\0";

pub(crate) fn read(body: &Bytes, limits: &Limits) -> Result<(SchemaRef, Vec<RecordBatch>), Error> {
    if body.starts_with(FILE_MAGIC) {
        let (mut allowance, mut batches) = (Allowance::of_body(limits), Vec::new());
        let mut file = IpcFile::open(body.clone(), &mut allowance)?;
        while let Some(batch) = file.next_batch(&mut allowance)? {
            batches.push(batch);
        }
        return Ok((file.schema, batches));
    }
    let stream = body.slice_ref(checked_stream(body, limits)?);
    guarded(|| decode(stream)).ok_or_else(mismatched)?
}

/// One stream with the messages of all, which must begin with the same schema. Only their framing is read.
pub fn join_streams(streams: Vec<Bytes>) -> Result<Bytes, Error> {
    let (mut joined, mut schema_bytes) = (Vec::new(), 0);
    for stream in streams {
        let messages = stream.strip_suffix(END_OF_STREAM).ok_or_else(cut_short)?;
        if joined.is_empty() {
            schema_bytes = END_OF_STREAM.len() + header_length(&stream)?.0;
            joined.extend(messages.get(..schema_bytes).ok_or_else(cut_short)?);
        }
        let differs = || Error::Malformed("its parts have different columns".into());
        joined.extend(
            messages
                .strip_prefix(&joined[..schema_bytes])
                .ok_or_else(differs)?,
        );
    }
    joined.extend(END_OF_STREAM);
    Ok(joined.into())
}

/// Reads no batch.
pub(crate) fn schema(body: &Bytes, limits: &Limits) -> Result<Schema, Error> {
    let schema = if body.starts_with(FILE_MAGIC) {
        Schema::clone(&IpcFile::open(body.clone(), &mut Allowance::of_body(limits))?.schema)
    } else {
        let stream = checked_stream(body, limits)?;
        guarded(|| try_schema_from_ipc_buffer(stream)).ok_or_else(mismatched)??
    };
    check_names(&schema, limits).map(|()| schema)
}

pub(crate) fn check_names(schema: &Schema, limits: &Limits) -> Result<(), Error> {
    if schema.fields().len() > limits.columns {
        return Err(Error::too_many_columns(limits.columns));
    }
    let mut names = HashSet::new();
    for field in schema.fields() {
        if !names.insert(field.name()) {
            let name = shorten(field.name());
            return Err(Error::Malformed(format!("column `{name}` appears twice")));
        }
    }
    Ok(())
}

/// The batches of a stream of any length, one message at a time.
pub(crate) struct Batches {
    source: BufReader<Stream>,
    decoder: StreamDecoder,
    /// The decoder emits a batch with an empty body only once it has the next message, which it leaves here.
    unread: Buffer,
    has_ended: bool,
}

impl Batches {
    pub(crate) fn new(source: Stream) -> Self {
        Self {
            source: BufReader::new(source),
            decoder: StreamDecoder::new(),
            unread: Buffer::default(),
            has_ended: false,
        }
    }

    pub(crate) fn next_batch(&mut self) -> Result<Option<RecordBatch>, Error> {
        loop {
            let decoded = guarded(|| self.decoder.decode(&mut self.unread));
            let batch = decoded.ok_or_else(mismatched)??;
            if batch.is_some() || self.has_ended {
                return Ok(batch);
            }
            self.unread = match self.next_message()? {
                Some(message) => Buffer::from_vec(message),
                None if !self.source.fill_buf()?.is_empty() => return Err(incomplete()),
                None => {
                    self.has_ended = true;
                    Buffer::from(END_OF_STREAM)
                }
            };
        }
    }

    fn next_message(&mut self) -> Result<Option<Vec<u8>>, Error> {
        if self.source.fill_buf()?.is_empty() {
            return Ok(None);
        }
        let mut bytes = Vec::new();
        let mut append = |bytes: &mut Vec<u8>, length: u64| -> Result<(), Error> {
            let read = self.source.by_ref().take(length).read_to_end(bytes)?;
            (read as u64 == length).then_some(()).ok_or_else(cut_short)
        };
        append(&mut bytes, END_OF_STREAM.len() as u64)?;
        if bytes == END_OF_STREAM {
            return Ok(None);
        }
        let (length, _) = header_length(&bytes)?;
        append(&mut bytes, length as u64)?;
        let header = bytes[END_OF_STREAM.len()..].to_vec();
        let message = parse_header(&header)?;
        let body_bytes = u64::try_from(message.bodyLength())
            .ok()
            .filter(|bytes| *bytes <= MAX_MESSAGE_BYTES);
        append(
            &mut bytes,
            body_bytes.ok_or_else(|| malformed("a message is too long"))?,
        )?;
        let buffers = &bytes[END_OF_STREAM.len() + length..];
        Allowance::of_one_message().check(&message, buffers)?;
        Ok(Some(bytes))
    }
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
    let no_schema = || malformed("it has no schema");
    Ok((decoder.schema().ok_or_else(no_schema)?, batches))
}

/// The messages of the stream, without the end marker, once their claimed sizes are known to fit.
fn checked_stream<'a>(stream: &'a [u8], limits: &Limits) -> Result<&'a [u8], Error> {
    let (mut rest, mut allowance) = (stream, Allowance::of_body(limits));
    while !rest.is_empty() && !rest.starts_with(END_OF_STREAM) {
        let (length, framed) = header_length(rest)?;
        let (header, framed) = framed.split_at_checked(length).ok_or_else(cut_short)?;
        let message = parse_header(header)?;
        let length = usize::try_from(message.bodyLength()).map_err(|_| cut_short())?;
        let buffers;
        (buffers, rest) = framed.split_at_checked(length).ok_or_else(cut_short)?;
        allowance.check(&message, buffers)?;
    }
    if rest.len() > END_OF_STREAM.len() {
        return Err(incomplete());
    }
    Ok(&stream[..stream.len() - rest.len()])
}

/// Bounds the memory that messages claim, once they are decompressed.
pub(crate) struct Allowance {
    limit_bytes: u64,
    used_bytes: u64,
}

impl Allowance {
    fn of_body(limits: &Limits) -> Self {
        Self {
            limit_bytes: limits.decoded_bytes as u64,
            used_bytes: 0,
        }
    }

    /// For input of any length. Beyond this, a header is more likely damaged than true.
    pub(crate) fn of_one_message() -> Self {
        Self {
            limit_bytes: MAX_MESSAGE_BYTES,
            used_bytes: 0,
        }
    }

    /// `framed` is a message's header, with the marker and the length before it.
    pub(super) fn check_framed(&mut self, framed: &[u8], buffers: &[u8]) -> Result<(), Error> {
        // A file may name one message many times, so even an empty one must cost something.
        self.used_bytes += framed.len() as u64;
        self.check(&parse_header(header_length(framed)?.1)?, buffers)
    }

    fn check(&mut self, message: &arrow_ipc::Message<'_>, buffers: &[u8]) -> Result<(), Error> {
        let claimed = claimed_bytes(message, buffers).ok_or_else(cut_short)?;
        self.used_bytes = self.used_bytes.saturating_add(claimed);
        if self.used_bytes > self.limit_bytes {
            let limit = self.limit_bytes;
            return Err(Error::TooLarge(format!(
                "the Arrow data is over {limit} bytes once decompressed; send fewer rows at a time"
            )));
        }
        check_lz4(message, buffers).ok_or_else(mismatched)
    }
}

/// The memory that the message's buffers will take, with a byte for every eight values so that
/// arrays without buffers count too.
fn claimed_bytes(message: &arrow_ipc::Message<'_>, buffers: &[u8]) -> Option<u64> {
    let Some(batch) = batch_of(message) else {
        return Some(0);
    };
    let mut total = u64::try_from(batch.length()).ok()? / 8;
    for node in batch.nodes()? {
        total = total.saturating_add(u64::try_from(node.length()).ok()? / 8);
    }
    for (stored, full) in stored_buffers(&batch, buffers)? {
        total = total.saturating_add(full.unwrap_or(stored.len() as u64));
    }
    Some(total)
}

/// Arrow's reader inflates an LZ4 buffer to its end, however little that claims to hold.
fn check_lz4(message: &arrow_ipc::Message<'_>, buffers: &[u8]) -> Option<()> {
    let is_lz4 = |batch: &arrow_ipc::RecordBatch<'_>| {
        batch.compression().map(|used| used.codec()) == Some(CompressionType::LZ4_FRAME)
    };
    let Some(batch) = batch_of(message).filter(is_lz4) else {
        return Some(());
    };
    for (stored, full) in stored_buffers(&batch, buffers)? {
        if let Some(full @ 1..) = full {
            let mut inflated = FrameDecoder::new(&stored[size_of::<i64>()..]).take(full + 1);
            (io::copy(&mut inflated, &mut io::sink()).ok()? == full).then_some(())?;
        }
    }
    Some(())
}

fn batch_of<'a>(message: &arrow_ipc::Message<'a>) -> Option<arrow_ipc::RecordBatch<'a>> {
    let records = message.header_as_record_batch();
    records.or_else(|| message.header_as_dictionary_batch()?.data())
}

/// Each buffer, with the length that it claims to have if it is compressed.
fn stored_buffers<'a>(
    batch: &arrow_ipc::RecordBatch<'_>,
    buffers: &'a [u8],
) -> Option<Vec<(&'a [u8], Option<u64>)>> {
    let stored = |buffer: &arrow_ipc::Buffer| {
        let start = usize::try_from(buffer.offset()).ok()?;
        let length = usize::try_from(buffer.length()).ok()?;
        let stored = buffers.get(start..)?.get(..length)?;
        // A compressed buffer starts with its full length, or with -1 if it was left as it is.
        let is_compressed = batch.compression().is_some();
        let prefix = stored.first_chunk().filter(|_| is_compressed);
        let full = prefix.and_then(|prefix| u64::try_from(i64::from_le_bytes(*prefix)).ok());
        Some((stored, full))
    };
    batch.buffers()?.iter().map(stored).collect()
}

/// The length of the header of the message that `bytes` starts with, and the bytes from it on.
fn header_length(bytes: &[u8]) -> Result<(usize, &[u8]), Error> {
    let framed = bytes
        .strip_prefix(CONTINUATION)
        .ok_or_else(|| malformed("a message has no start marker"))?;
    let (length, framed) = framed.split_first_chunk().ok_or_else(cut_short)?;
    Ok((u32::from_le_bytes(*length) as usize, framed))
}

fn parse_header(header: &[u8]) -> Result<arrow_ipc::Message<'_>, Error> {
    arrow_ipc::root_as_message(header).map_err(|_| malformed("a message header is damaged"))
}

pub(super) fn incomplete() -> Error {
    malformed("its end is missing, or other data follows it")
}

pub(super) fn cut_short() -> Error {
    malformed("it is cut short")
}

pub(super) fn mismatched() -> Error {
    malformed("its headers do not match its buffers")
}

pub(super) fn malformed(problem: &str) -> Error {
    Error::Malformed(format!("invalid Arrow IPC data: {problem}"))
}
