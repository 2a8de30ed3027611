//! Cuts a file of any size into bodies that each stand alone.

mod batches;
mod text;

use std::fs::File;
use std::io::{self, Cursor, Read, Seek};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::ipc::Allowance;
use super::ipc_file::IpcFile;
use super::unpack::{self, Stream, Utf8Text};
use super::{ipc, parquet};
use crate::{Body, Error, Format, Limits, ReadOptions};
use batches::BatchParts;
use text::TextParts;

/// Enough to tell the format, after any leading blank lines.
const START_BYTES: usize = 4096;

/// Some whole rows of a file.
#[derive(Clone, Debug)]
pub struct Part {
    /// In UTF-8 and uncompressed, with a header if its format has one.
    pub body: Body,
    /// Added to a line of the body, this gives the line of the file.
    pub line_shift: usize,
}

/// The parts of one input, in order. After an error there are no more.
pub struct Parts {
    cutter: Option<Cutter>,
    bytes_read: Arc<AtomicU64>,
}

enum Cutter {
    Text(TextParts),
    Batches(BatchParts),
}

impl Parts {
    /// Cuts the file from its start.
    pub fn of_file(
        mut file: File,
        options: &ReadOptions,
        part_bytes: usize,
    ) -> Result<Self, Error> {
        file.rewind()?;
        let (start, stream) = unpack::peek(Box::new(file.try_clone()?), START_BYTES)?;
        match Format::detect(&start) {
            format if has_footer(format, &start) => {
                Self::of_footer_format(file, format, part_bytes)
            }
            _ => Self::of_stream(stream, options, part_bytes),
        }
    }

    /// A format that is read from its end is first copied to a temporary file.
    pub fn of_stream(
        stream: impl Read + Send + 'static,
        options: &ReadOptions,
        part_bytes: usize,
    ) -> Result<Self, Error> {
        let bytes_read = Arc::<AtomicU64>::default();
        let stream = unpack::decompressed(Box::new(Counted(stream, bytes_read.clone())))?;
        let (start, mut stream) = unpack::peek(stream, START_BYTES)?;
        let cutter = match Format::detect_with(&start, options) {
            format if has_footer(format, &start) => {
                let mut copy = tempfile::tempfile()?;
                io::copy(&mut stream, &mut copy)?;
                return Self::of_footer_format(copy, format, part_bytes);
            }
            Format::Arrow => {
                let mut batches = ipc::Batches::new(stream);
                Cutter::Batches(BatchParts::new(move || batches.next_batch(), part_bytes))
            }
            format => {
                let encoding = unpack::encoding_of(&start, options.encoding);
                let text: Stream = Box::new(Utf8Text::new(stream, encoding));
                Cutter::Text(TextParts::new(text, format, options, part_bytes))
            }
        };
        Ok(Self {
            cutter: Some(cutter),
            bytes_read,
        })
    }

    fn of_footer_format(file: File, format: Format, part_bytes: usize) -> Result<Self, Error> {
        let (file_bytes, bytes_read) = (file.metadata()?.len(), Arc::<AtomicU64>::default());
        let progress = bytes_read.clone();
        let advance =
            move |share: f64| progress.fetch_add((share * file_bytes as f64) as u64, Relaxed);
        let batches = if format == Format::Parquet {
            let (mut reader, rows, declared) = parquet::open(file, part_bytes, &Limits::default())?;
            let next_batch = move || {
                let batch = parquet::guard(|| Ok(reader.next().transpose()?))?;
                Ok(batch.inspect(|batch| _ = advance(batch.num_rows() as f64 / rows as f64)))
            };
            BatchParts::new(next_batch, part_bytes).with_large_types_of(declared)
        } else {
            let mut reader = IpcFile::open(file, &mut Allowance::of_one_message())?;
            let count = reader.batches_left();
            let next_batch = move || {
                let batch = reader.next_batch(&mut Allowance::of_one_message())?;
                Ok(batch.inspect(|_| _ = advance(1.0 / count as f64)))
            };
            BatchParts::new(next_batch, part_bytes)
        };
        Ok(Self {
            cutter: Some(Cutter::Batches(batches)),
            bytes_read,
        })
    }

    /// How far into the input, as it is stored, the parts so far reach.
    pub fn bytes_read(&self) -> u64 {
        self.bytes_read.load(Relaxed)
    }
}

impl Iterator for Parts {
    type Item = Result<Part, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        let part = match self.cutter.as_mut()? {
            Cutter::Text(text) => text.next_part(),
            Cutter::Batches(batches) => batches.next_part(),
        };
        if !matches!(part, Ok(Some(_))) {
            self.cutter = None;
        }
        part.transpose()
    }
}

impl Part {
    /// The same rows in parts of about a quarter of the size. One row stays one part.
    pub fn split(&self) -> Result<Vec<Self>, Error> {
        let bytes = self.body.bytes().clone();
        let part_bytes = (bytes.len() / 4).max(1);
        let shifted = |part: Self| Self {
            line_shift: part.line_shift + self.line_shift,
            ..part
        };
        Parts::of_stream(Cursor::new(bytes), self.body.options(), part_bytes)?
            .map(|part| part.map(shifted))
            .collect()
    }
}

fn has_footer(format: Format, start: &[u8]) -> bool {
    format == Format::Parquet || start.starts_with(ipc::FILE_MAGIC)
}

struct Counted<R>(R, Arc<AtomicU64>);

impl<R: Read> Read for Counted<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.0.read(buffer)?;
        self.1.fetch_add(read as u64, Relaxed);
        Ok(read)
    }
}
