//! The bytes of one entry.
//!
//! An entry is an Arrow IPC stream followed by a trailer: the stream's CRC-32, then `MWAL`. Arrow
//! readers stop at the end-of-stream marker and never see it. The schema metadata announces the
//! trailer, so an entry that lost its tail is not mistaken for one of Lance's, which have none.
//!
//! A second stream may come before the trailer, with one batch of other fields. The first stream's
//! metadata gives its length.

use std::collections::HashMap;
use std::panic::catch_unwind;

use arrow::array::RecordBatch;
use arrow::buffer::Buffer;
use arrow::datatypes::Schema;
use arrow_ipc::convert::try_schema_from_ipc_buffer;
use arrow_ipc::reader::StreamDecoder;
use arrow_ipc::writer::{
    CompressionContext, DictionaryTracker, EncodedData, IpcDataGenerator, IpcWriteOptions,
    StreamWriter, write_message,
};
use bytes::Bytes;

use crate::{Epoch, Result};

const EPOCH_KEY: &str = "writer_epoch";
const FENCE_KEY: &str = "fence_sentinel";
const CHECKSUM_KEY: &str = "memwal:checksum";
const CLAIMANT_KEY: &str = "memwal:claimant";
const APPENDIX_KEY: &str = "memwal:appendix_bytes";
const TRAILER_MAGIC: &[u8; 4] = b"MWAL";
const END_OF_STREAM: &[u8; 8] = b"\xff\xff\xff\xff\0\0\0\0";

/// A batch's buffers of this size stay where the encoder has put them, as a chunk of their own.
const CHUNK_BYTES: usize = 64 << 10;

/// An entry as read back from the log.
#[derive(Debug)]
pub struct Entry {
    pub epoch: Epoch,
    /// The stream's schema metadata, which includes whatever the writer attached.
    pub metadata: HashMap<String, String>,
    pub batches: Vec<RecordBatch>,
}

/// An entry ready to be appended. It is kept as bytes so that a retry writes the same ones.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EncodedEntry(Vec<Bytes>);

impl EncodedEntry {
    /// Encodes `batches`, which all have the fields of `schema`, and then `appendix`.
    pub fn new(
        epoch: Epoch,
        schema: &Schema,
        batches: &[RecordBatch],
        appendix: Option<&RecordBatch>,
        mut metadata: HashMap<String, String>,
    ) -> Result<Self> {
        metadata.insert(EPOCH_KEY.into(), epoch.to_string());
        metadata.insert(CHECKSUM_KEY.into(), "crc32".into());
        let mut second_stream = Vec::new();
        if let Some(batch) = appendix {
            let mut writer = StreamWriter::try_new(&mut second_stream, batch.schema_ref())?;
            writer.write(batch)?;
            writer.finish()?;
            metadata.insert(APPENDIX_KEY.into(), second_stream.len().to_string());
        }
        let schema = Schema::new_with_metadata(schema.fields().clone(), metadata);

        let (encoder, options) = (IpcDataGenerator::default(), IpcWriteOptions::default());
        let (mut dictionaries, mut context) =
            (DictionaryTracker::new(false), CompressionContext::default());
        let mut messages = vec![encoder.schema_to_bytes_with_dictionary_tracker(
            &schema,
            &mut dictionaries,
            &options,
        )];
        for batch in batches {
            let (new_dictionaries, rows) =
                encoder.encode(batch, &mut dictionaries, &options, &mut context)?;
            messages.extend(new_dictionaries.into_iter().chain([rows]));
        }
        let (mut chunks, mut last) = (Vec::<Bytes>::new(), Vec::new());
        for EncodedData {
            ipc_message,
            mut arrow_data,
        } in messages
        {
            let apart = (arrow_data.len() >= CHUNK_BYTES).then(|| std::mem::take(&mut arrow_data));
            write_message(
                &mut last,
                EncodedData {
                    ipc_message,
                    arrow_data,
                },
                &options,
            )?;
            if let Some(buffers) = apart {
                chunks.extend([std::mem::take(&mut last).into(), buffers.into()]);
            }
        }
        last.extend_from_slice(END_OF_STREAM);
        last.extend(second_stream);
        let mut checksum = crc32fast::Hasher::new();
        chunks.iter().for_each(|chunk| checksum.update(chunk));
        checksum.update(&last);
        last.extend(
            checksum
                .finalize()
                .to_le_bytes()
                .iter()
                .chain(TRAILER_MAGIC),
        );
        chunks.push(last.into());
        Ok(Self(chunks))
    }

    pub(crate) fn payload(&self) -> object_store::PutPayload {
        self.0.iter().cloned().collect()
    }

    pub(crate) fn to_bytes(&self) -> Bytes {
        self.payload().into()
    }

    /// `claimant` makes the bytes unique, so that nobody takes another writer's fence for theirs.
    pub(crate) fn fence(epoch: Epoch, claimant: &str) -> Result<Self> {
        let metadata = [(FENCE_KEY, "true"), (CLAIMANT_KEY, claimant)];
        let metadata = metadata.map(|(key, value)| (key.into(), value.into()));
        Self::new(epoch, &Schema::empty(), &[], None, metadata.into())
    }
}

impl Entry {
    pub(crate) fn is_fence(&self) -> bool {
        self.metadata.contains_key(FENCE_KEY)
    }

    /// The error completes the sentence "the entry ...".
    pub(crate) fn decode(bytes: &Bytes) -> std::result::Result<Self, String> {
        let trailer = bytes
            .strip_suffix(TRAILER_MAGIC)
            .and_then(<[u8]>::split_last_chunk);
        let stream = match trailer {
            Some((stream, stored)) if crc32fast::hash(stream) == u32::from_le_bytes(*stored) => {
                bytes.slice_ref(stream)
            }
            Some(_) => return Err("fails its checksum".into()),
            None => bytes.clone(),
        };
        if !stream.ends_with(END_OF_STREAM) {
            return Err("is cut short".into());
        }

        // Arrow panics on some malformed streams, and Lance's entries have no checksum to catch
        // them first.
        let (metadata, batches) = catch_unwind(|| read_streams(stream))
            .unwrap_or_else(|_| Err(arrow::error::ArrowError::IpcError("malformed".into())))
            .map_err(|error| format!("is not an Arrow stream ({error})"))?;
        if trailer.is_none() && metadata.contains_key(CHECKSUM_KEY) {
            return Err("has lost its checksum".into());
        }
        let epoch = metadata.get(EPOCH_KEY).and_then(|text| text.parse().ok());
        Ok(Self {
            epoch: Epoch(epoch.ok_or("names no writer epoch")?),
            metadata,
            batches,
        })
    }
}

fn read_streams(
    mut bytes: Bytes,
) -> arrow::error::Result<(HashMap<String, String>, Vec<RecordBatch>)> {
    let metadata = try_schema_from_ipc_buffer(&bytes)?.metadata;
    let appendix_bytes = metadata
        .get(APPENDIX_KEY)
        .and_then(|text| text.parse().ok());
    let appendix = bytes.split_off(bytes.len().saturating_sub(appendix_bytes.unwrap_or(0)));
    let mut batches = Vec::new();
    for stream in [bytes, appendix] {
        let (mut rest, mut decoder) = (Buffer::from(stream), StreamDecoder::new());
        while let Some(batch) = decoder.decode(&mut rest)? {
            batches.push(batch);
        }
        decoder.finish()?;
    }
    Ok((metadata, batches))
}
