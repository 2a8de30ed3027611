//! Reads an untrusted Arrow IPC file by its footer.
//!
//! A file need not hold a valid stream. Polars writes its schema without a frame, and its dictionaries last.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::buffer::Buffer;
use arrow::datatypes::SchemaRef;
use arrow_ipc::Block;
use arrow_ipc::convert::fb_to_schema;
use arrow_ipc::reader::{FileDecoder, read_footer_length};
use parquet::file::reader::ChunkReader;

use super::ipc::{Allowance, cut_short, incomplete, malformed, mismatched};
use crate::Error;
use crate::guard::guarded;

const MAX_FOOTER_BYTES: usize = 64 << 20;
/// The footer's length, and the magic number.
const TAIL_BYTES: usize = 10;

pub(crate) struct IpcFile<R> {
    file: R,
    decoder: FileDecoder,
    pub(crate) schema: SchemaRef,
    batches: std::vec::IntoIter<Block>,
}

impl<R: ChunkReader> IpcFile<R> {
    /// Reads the schema and the dictionaries.
    pub(crate) fn open(file: R, allowance: &mut Allowance) -> Result<Self, Error> {
        let end = file
            .len()
            .checked_sub(TAIL_BYTES as u64)
            .ok_or_else(incomplete)?;
        let tail = file.get_bytes(end, TAIL_BYTES).map_err(|_| incomplete())?;
        let length = tail[..]
            .try_into()
            .ok()
            .and_then(|tail| read_footer_length(tail).ok());
        let length = length
            .filter(|length| *length <= MAX_FOOTER_BYTES)
            .ok_or_else(incomplete)?;
        let start = end.checked_sub(length as u64).ok_or_else(incomplete)?;
        let stored = file.get_bytes(start, length).map_err(|_| incomplete())?;

        let damaged = || malformed("its footer is damaged");
        let footer = arrow_ipc::root_as_footer(&stored).map_err(|_| damaged())?;
        let schema = guarded(|| footer.schema().map(fb_to_schema)).flatten();
        let schema = Arc::new(schema.ok_or_else(damaged)?);
        let batches: Vec<_> = footer.recordBatches().iter().flatten().copied().collect();
        let mut opened = Self {
            file,
            decoder: FileDecoder::new(schema.clone(), footer.version()),
            schema,
            batches: batches.into_iter(),
        };
        for block in footer.dictionaries().iter().flatten() {
            let message = opened.message(block, allowance)?;
            guarded(|| opened.decoder.read_dictionary(block, &message))
                .ok_or_else(mismatched)??;
        }
        Ok(opened)
    }

    pub(crate) fn batches_left(&self) -> usize {
        self.batches.len()
    }

    pub(crate) fn next_batch(
        &mut self,
        allowance: &mut Allowance,
    ) -> Result<Option<RecordBatch>, Error> {
        let Some(block) = self.batches.next() else {
            return Ok(None);
        };
        let message = self.message(&block, allowance)?;
        let batch = guarded(|| self.decoder.read_record_batch(&block, &message));
        batch
            .ok_or_else(mismatched)??
            .ok_or_else(mismatched)
            .map(Some)
    }

    fn message(&self, block: &Block, allowance: &mut Allowance) -> Result<Buffer, Error> {
        let parts = [
            block.offset(),
            block.metaDataLength().into(),
            block.bodyLength(),
        ];
        let [Ok(start), Ok(header_bytes), Ok(body_bytes)] = parts.map(u64::try_from) else {
            return Err(cut_short());
        };
        let length = header_bytes + body_bytes;
        if start.saturating_add(length) > self.file.len() {
            return Err(cut_short());
        }
        let message = self
            .file
            .get_bytes(start, length as usize)
            .map_err(|_| cut_short())?;
        let (header, buffers) = message.split_at(header_bytes as usize);
        allowance.check_framed(header, buffers)?;
        Ok(message.into())
    }
}
