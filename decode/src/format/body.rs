//! A request's body, in any of the formats.

use std::io::Cursor;

use arrow::array::RecordBatch;
use arrow::datatypes::{Schema, SchemaRef};
use bytes::Bytes;
use encoding_rs::{Encoding, UTF_8};

use super::csv::Sheet;
use super::unpack::{self, Stream, Utf8Text};
use super::{ipc, json, parquet};
use crate::decoded::Tally;
use crate::value::arrow_input;
use crate::value::rules::Context;
use crate::{
    Constants, Decoded, Error, Inference, Limits, OnError, ReadOptions, RowsBuilder, Target,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// One object, an array of objects, or objects one after another (NDJSON).
    Json,
    /// An Arrow IPC stream or file.
    Arrow,
    /// With any delimiter, so TSV too.
    Csv,
    Parquet,
}

impl Format {
    /// Tells the format from the first bytes, which are not compressed.
    pub fn detect(bytes: &[u8]) -> Self {
        if bytes.starts_with(ipc::CONTINUATION) || bytes.starts_with(ipc::FILE_MAGIC) {
            return Self::Arrow;
        }
        // What follows the magic number is binary, which tells it from a column called `PAR1`.
        if let Some(rest) = bytes.strip_prefix(parquet::MAGIC)
            && (rest.first() == Some(&0x15) || rest.ends_with(parquet::MAGIC))
        {
            return Self::Parquet;
        }
        // Skipping zeros makes this work for UTF-16 too.
        let mark = Encoding::for_bom(bytes).map_or(0, |(_, length)| length);
        let is_visible = |byte: &&u8| **byte != 0 && !byte.is_ascii_whitespace();
        match bytes[mark..].iter().find(is_visible) {
            None | Some(b'{' | b'[') => Self::Json,
            // JSON allows no such lines, but its error names the line, and that of CSV would not.
            Some(_) if is_json_after_remarks(&bytes[mark..]) => Self::Json,
            Some(_) => Self::Csv,
        }
    }

    /// Like [`Self::detect`], but an option that only CSV has decides between that and JSON.
    pub(crate) fn detect_with(bytes: &[u8], options: &ReadOptions) -> Self {
        match Self::detect(bytes) {
            Self::Json if options.delimiter.is_some() || options.header_line.is_some() => Self::Csv,
            detected => detected,
        }
    }
}

/// Whether JSON follows some comments or a Markdown fence.
fn is_json_after_remarks(text: &[u8]) -> bool {
    const REMARKS: [&[u8]; 6] = [b"#", b"//", b"/*", b"*", b"--", b"```"];
    let is_remark =
        |line: &&[u8]| line.is_empty() || REMARKS.iter().any(|mark| line.starts_with(mark));
    let mut lines = text
        .split(|byte| *byte == b'\n')
        .map(<[u8]>::trim_ascii)
        .skip_while(is_remark);
    matches!(lines.next(), Some([b'{', ..] | [b'['] | [b'[', b'{', ..]))
}

/// Rows that have not been decoded yet.
#[derive(Clone, Debug)]
pub struct Body {
    bytes: Bytes,
    format: Option<Format>,
    options: ReadOptions,
    constants: Constants,
    is_unpacked: bool,
}

/// What an unpacked body holds.
pub(crate) enum Content<'a> {
    Json(&'a str),
    Csv(Option<Sheet<'a>>),
    /// The schema is the one declared; the batches may hold its values in other types.
    Batches(SchemaRef, Vec<RecordBatch>),
}

impl Body {
    pub fn new(bytes: Bytes, format: Format) -> Self {
        Self {
            format: Some(format),
            ..Self::detected(bytes)
        }
    }

    /// A body whose format is told from its bytes.
    pub fn detected(bytes: Bytes) -> Self {
        Self {
            bytes,
            format: None,
            options: ReadOptions::default(),
            constants: Constants::default(),
            is_unpacked: false,
        }
    }

    pub fn with_options(self, options: ReadOptions) -> Self {
        Self { options, ..self }
    }

    pub fn with_constants(self, constants: Constants) -> Self {
        Self { constants, ..self }
    }

    pub fn constants(&self) -> &Constants {
        &self.constants
    }

    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    pub fn options(&self) -> &ReadOptions {
        &self.options
    }

    /// `None` until a detected body is unpacked.
    pub fn format(&self) -> Option<Format> {
        self.format
    }

    /// Whether the bytes are gzip or zstd.
    pub fn is_compressed(&self) -> bool {
        !self.is_unpacked && unpack::is_compressed(&self.bytes)
    }

    /// The same rows, decompressed, and in UTF-8 if they are text. The other methods do this
    /// themselves, so calling it first only spares them from doing it again.
    pub fn unpacked(&self, limit_bytes: usize) -> Result<Self, Error> {
        if self.is_unpacked {
            return Ok(self.clone());
        }
        let whole = |stream: Stream| match unpack::read_within(stream, limit_bytes)? {
            Some(bytes) => Ok(Bytes::from(bytes)),
            None => Err(Error::TooLarge(format!(
                "the body is larger than {limit_bytes} bytes once unpacked; send it in parts"
            ))),
        };
        let mut bytes = self.bytes.clone();
        if self.is_compressed() {
            bytes = whole(unpack::decompressed(Box::new(Cursor::new(bytes)))?)?;
        }
        let format = self
            .format
            .unwrap_or_else(|| Format::detect_with(&bytes, &self.options));
        if let Format::Json | Format::Csv = format {
            let encoding = unpack::encoding_of(&bytes, self.options.encoding);
            if encoding != UTF_8 || Encoding::utf8_valid_up_to(&bytes) < bytes.len() {
                let text = Utf8Text::new(Box::new(Cursor::new(bytes)), encoding);
                bytes = whole(Box::new(text))?;
            }
        }
        Ok(Self {
            bytes,
            format: Some(format),
            options: self.options,
            constants: self.constants.clone(),
            is_unpacked: true,
        })
    }

    /// The columns that the rows have, judged from all of them.
    pub fn infer(&self, limits: &Limits) -> Result<Schema, Error> {
        let mut inference = Inference::new(limits);
        inference.observe_body(self)?;
        Ok(inference.finish())
    }

    /// The columns that an Arrow body declares, exactly as they are.
    pub fn arrow_schema(&self, limits: &Limits) -> Result<Schema, Error> {
        ipc::schema(&self.unpacked(limits.decoded_bytes)?.bytes, limits)
    }

    pub fn decode(&self, target: &Target, on_error: OnError) -> Result<Decoded, Error> {
        let mut target = target.clone().with_options(&self.options);
        target.constants = self.constants.clone();
        let target = &target;
        self.constants.check_known(target)?;
        self.read(&target.limits, |content| match content {
            Content::Json(text) => decode_json(text, target, on_error),
            Content::Csv(None) => Ok(Decoded::default()),
            Content::Csv(Some(sheet)) => sheet.decode(target, on_error),
            Content::Batches(_, batches) => decode_batches(batches, target, on_error),
        })
    }

    pub(crate) fn read<T>(
        &self,
        limits: &Limits,
        take: impl FnOnce(Content<'_>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let body = self.unpacked(limits.decoded_bytes)?;
        let (bytes, options) = (&body.bytes, &body.options);
        let batches = |(schema, batches): (SchemaRef, _)| {
            ipc::check_names(&schema, limits).map(|()| Content::Batches(schema, batches))
        };
        take(match body.format {
            Some(Format::Arrow) => batches(ipc::read(bytes, limits)?)?,
            Some(Format::Parquet) => batches(parquet::read(bytes, limits)?)?,
            Some(Format::Csv) => Content::Csv(Sheet::new(json::utf8(bytes)?, options, limits)?),
            Some(Format::Json) | None => Content::Json(json::utf8(bytes)?),
        })
    }
}

fn decode_json(text: &str, target: &Target, on_error: OnError) -> Result<Decoded, Error> {
    let (mut builder, mut tally) = (RowsBuilder::new(target), Tally::of_text(text, on_error));
    json::for_each_row(text, &target.limits, on_error, |start, row| {
        let problem = match row {
            Ok(row) => builder.push(row)?,
            Err(problem) => Some(problem),
        };
        tally.count(start, problem)
    })?;
    Ok(tally.finish(vec![builder.finish()?]))
}

fn decode_batches(
    batches: Vec<RecordBatch>,
    target: &Target,
    on_error: OnError,
) -> Result<Decoded, Error> {
    let (mut context, mut tally) = (Context::new(target), Tally::new(on_error));
    let mut converted = Vec::new();
    for batch in batches {
        let (good, problems) =
            arrow_input::convert(&batch, target, &mut context, on_error == OnError::Reject)?;
        tally.count_batch(batch.num_rows(), problems)?;
        converted.push(good);
    }
    Ok(tally.finish(converted))
}
