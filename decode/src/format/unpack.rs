//! Undoes compression and foreign text encodings, as a stream.

use std::io::{self, Cursor, Read};

use encoding_rs::{Decoder, DecoderResult, Encoding, UTF_8};
use flate2::read::MultiGzDecoder;

const GZIP_MAGIC: &[u8] = b"\x1f\x8b";
const ZSTD_MAGIC: &[u8] = b"\x28\xb5\x2f\xfd";
const BLOCK_BYTES: usize = 1 << 20;

pub(crate) type Stream = Box<dyn Read + Send>;

pub(crate) fn is_compressed(bytes: &[u8]) -> bool {
    // Some writers start with a frame that zstd's readers skip.
    bytes.starts_with(GZIP_MAGIC)
        || bytes.starts_with(ZSTD_MAGIC)
        || matches!(bytes, [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..])
}

/// The first bytes of a stream, and the stream with them still in it.
pub(crate) fn peek(mut stream: Stream, bytes: usize) -> io::Result<(Vec<u8>, Stream)> {
    let mut start = Vec::new();
    stream.by_ref().take(bytes as u64).read_to_end(&mut start)?;
    Ok((start.clone(), Box::new(Cursor::new(start).chain(stream))))
}

/// Passes a stream that is neither gzip nor zstd on as it is.
pub(crate) fn decompressed(stream: Stream) -> io::Result<Stream> {
    let (start, stream) = peek(stream, ZSTD_MAGIC.len())?;
    Ok(match start {
        _ if start.starts_with(GZIP_MAGIC) => Box::new(Named("gzip", MultiGzDecoder::new(stream))),
        _ if is_compressed(&start) => Box::new(Named("zstd", zstd::Decoder::new(stream)?)),
        _ => stream,
    })
}

/// Says in each error which format was being read.
struct Named<R>(&'static str, R);

impl<R: Read> Read for Named<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.1.read(buffer).map_err(|error| {
            io::Error::new(error.kind(), format!("invalid {} data: {error}", self.0))
        })
    }
}

/// All of a stream, or `None` if it is longer than the limit.
pub(crate) fn read_within(stream: impl Read, limit_bytes: usize) -> io::Result<Option<Vec<u8>>> {
    let mut bytes = Vec::new();
    let beyond_limit = (limit_bytes as u64).saturating_add(1);
    stream.take(beyond_limit).read_to_end(&mut bytes)?;
    Ok((bytes.len() <= limit_bytes).then_some(bytes))
}

/// A byte-order mark beats what the sender declares.
pub(crate) fn encoding_of(start: &[u8], declared: Option<&'static Encoding>) -> &'static Encoding {
    Encoding::for_bom(start).map_or(declared.unwrap_or(UTF_8), |(marked, _)| marked)
}

/// Text of any encoding, as UTF-8 without a byte-order mark.
pub(crate) struct Utf8Text {
    source: Stream,
    decoder: Decoder,
    decoded: Cursor<Vec<u8>>,
    bytes_read: usize,
    is_done: bool,
}

impl Utf8Text {
    pub(crate) fn new(source: Stream, encoding: &'static Encoding) -> Self {
        Self {
            source,
            decoder: encoding.new_decoder_with_bom_removal(),
            decoded: Cursor::default(),
            bytes_read: 0,
            is_done: false,
        }
    }

    fn next_block(&mut self) -> io::Result<Vec<u8>> {
        let mut block = Vec::new();
        let source = self.source.by_ref();
        source.take(BLOCK_BYTES as u64).read_to_end(&mut block)?;
        self.is_done = block.len() < BLOCK_BYTES;
        let start = self.bytes_read;
        self.bytes_read += block.len();
        let decoder = &mut self.decoder;
        let most_bytes = decoder.max_utf8_buffer_length_without_replacement(block.len());
        let mut text = String::with_capacity(most_bytes.unwrap_or_default());
        match decoder.decode_to_string_without_replacement(&block, &mut text, self.is_done) {
            (DecoderResult::InputEmpty, _) => Ok(text.into_bytes()),
            (_, read) => {
                let (name, place) = (decoder.encoding().name(), start + read);
                Err(io::Error::other(format!(
                    "the text is not {name} at byte {place}; correct it, or set `encoding`"
                )))
            }
        }
    }
}

impl Read for Utf8Text {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            match self.decoded.read(buffer)? {
                0 if !self.is_done && !buffer.is_empty() => {
                    self.decoded = Cursor::new(self.next_block()?)
                }
                read => return Ok(read),
            }
        }
    }
}
