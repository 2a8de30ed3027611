//! Encodes batches as JSON, CSV or Arrow IPC. The JSON can be posted again as it is.

use std::borrow::Cow;
use std::collections::HashSet;
use std::fmt::Write;
use std::sync::Arc;

use arrow::array::{ArrayRef, LargeBinaryArray, RecordBatch};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};
use arrow::util::display::array_value_to_string;
use arrow_ipc::writer::{FileWriter, StreamWriter};
use bytes::Bytes;
use memwal_schema::{blob_bytes_field, children, is_json};

use crate::value::cell;
use crate::{Error, Limits, Value, parse_json};

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize, serde::Serialize)]
pub enum Encoding {
    /// `{"rows": [...]}`
    Json,
    /// A text that a spreadsheet would run as a formula gets an apostrophe before it.
    Csv,
    /// Every text as it is.
    RawCsv,
    /// An IPC stream.
    Arrow,
    ArrowFile,
}

/// Writes one answer, batch by batch. Only [`Self::finish`] makes it complete.
pub struct Encoder {
    encoding: Encoding,
    text: String,
    arrow: Option<StreamWriter<Vec<u8>>>,
    arrow_file: Option<FileWriter<Vec<u8>>>,
    names: Vec<String>,
    has_rows: bool,
}

impl Encoder {
    /// `numbers` become members of a JSON answer, before its rows.
    pub fn new(
        encoding: Encoding,
        schema: &SchemaRef,
        numbers: &[(&str, u64)],
    ) -> Result<Self, Error> {
        let mut encoder = Self {
            encoding,
            text: String::new(),
            arrow: None,
            arrow_file: None,
            names: distinct_names(schema),
            has_rows: false,
        };
        match encoding {
            Encoding::Arrow => encoder.arrow = Some(StreamWriter::try_new(Vec::new(), schema)?),
            Encoding::ArrowFile => {
                encoder.arrow_file = Some(FileWriter::try_new(Vec::new(), schema)?)
            }
            Encoding::Json => {
                let member = |(name, number): &(&str, u64)| format!("\"{name}\":{number},");
                let members: String = numbers.iter().map(member).collect();
                encoder.text = format!("{{{members}\"rows\":[");
            }
            Encoding::Csv | Encoding::RawCsv => {
                let names = schema.fields().iter().map(|field| field.name());
                encoder.csv_line(names.map(|name| Value::Text(name.into())));
            }
        }
        Ok(encoder)
    }

    /// Returns the bytes of these rows. The first call also returns the header before them.
    pub fn write(&mut self, batch: &RecordBatch) -> Result<Vec<u8>, Error> {
        if let Some(writer) = &mut self.arrow {
            writer.write(batch)?;
            return Ok(std::mem::take(writer.get_mut()));
        }
        if let Some(writer) = &mut self.arrow_file {
            writer.write(batch)?;
            return Ok(std::mem::take(writer.get_mut()));
        }
        for row in 0..batch.num_rows() {
            if self.encoding == Encoding::Json {
                self.text.push_str(if self.has_rows { "," } else { "" });
                self.has_rows = true;
                write_object(&mut self.text, &self.names, batch, row);
            } else {
                self.csv_line(cells(batch, row));
            }
        }
        Ok(std::mem::take(&mut self.text).into_bytes())
    }

    pub fn finish(mut self) -> Result<Vec<u8>, Error> {
        if let Some(writer) = self.arrow {
            return Ok(writer.into_inner()?);
        }
        if let Some(writer) = self.arrow_file {
            return Ok(writer.into_inner()?);
        }
        if self.encoding == Encoding::Json {
            self.text.push_str("]}");
        }
        Ok(self.text.into_bytes())
    }

    /// A null is an empty field, and an empty text is `""`.
    fn csv_line<'a>(&mut self, values: impl Iterator<Item = Value<'a>>) {
        for (index, value) in values.enumerate() {
            self.text.push_str(if index > 0 { "," } else { "" });
            let Some(text) = value.plain_text() else {
                continue;
            };
            let is_formula = matches!(value, Value::Text(_))
                && text.starts_with(['=', '+', '-', '@', '\t', '\r']);
            let needs_guard = is_formula && self.encoding == Encoding::Csv;
            let guard = if needs_guard { "'" } else { "" };
            let is_padded = text.trim().len() != text.len();
            if text.is_empty() || is_padded || text.contains([',', '"', '\n', '\r', ';', '\t']) {
                let escaped = text.replace('"', "\"\"");
                self.text.extend(["\"", guard, &escaped, "\""]);
            } else {
                self.text.extend([guard, &text]);
            }
        }
        self.text.push('\n');
    }
}

/// Appends one row as a JSON object.
pub fn write_json_row(out: &mut String, batch: &RecordBatch, row: usize) {
    write_object(out, &distinct_names(batch.schema_ref()), batch, row);
}

/// A join can give two columns one name, and a JSON reader would keep only the last. So the second
/// `id` becomes `id:1`.
fn distinct_names(schema: &SchemaRef) -> Vec<String> {
    let mut taken = HashSet::new();
    let distinct = |field: &FieldRef| {
        let numbered = (1_usize..).map(|number| format!("{}:{number}", field.name()));
        std::iter::once(field.name().clone())
            .chain(numbered)
            .find(|name| taken.insert(name.clone()))
    };
    schema.fields().iter().filter_map(distinct).collect()
}

fn write_object(out: &mut String, names: &[String], batch: &RecordBatch, row: usize) {
    let members = names.iter().map(Into::into).zip(cells(batch, row));
    // Writing to a string cannot fail.
    let _ = write!(out, "{}", Value::Object(members.collect()));
}

/// An IPC stream of one row, with a blob column for each name. There must be at least one.
pub fn row_of_blobs(blobs: Vec<(String, Option<Bytes>)>) -> Result<Vec<u8>, Error> {
    let column = |(name, content): (String, Option<Bytes>)| {
        let nulls = content.is_none().then(|| NullBuffer::new_null(1));
        let content = content.unwrap_or_default();
        let offsets = OffsetBuffer::from_lengths([content.len()]);
        let cell = LargeBinaryArray::new(offsets, content.into(), nulls);
        (blob_bytes_field(&name), Arc::new(cell) as ArrayRef)
    };
    let (fields, cells): (Vec<_>, Vec<_>) = blobs.into_iter().map(column).unzip();
    let row = RecordBatch::try_new(Schema::new(fields).into(), cells)?;
    let mut encoder = Encoder::new(Encoding::Arrow, &row.schema(), &[])?;
    let mut bytes = encoder.write(&row)?;
    bytes.extend(encoder.finish()?);
    Ok(bytes)
}

/// Each cell of a row as a table or CSV shows it. A null has no text.
pub fn row_texts(batch: &RecordBatch, row: usize) -> impl Iterator<Item = Option<String>> {
    cells(batch, row).map(|value| value.plain_text())
}

fn cells(batch: &RecordBatch, row: usize) -> impl Iterator<Item = Value<'_>> {
    let columns = batch.schema_ref().fields().iter().zip(batch.columns());
    columns.map(move |(field, column)| for_output(read(field, column, row), field))
}

/// SQL can make types that no column has, such as unions. Arrow formats those as text.
fn read<'a>(field: &Field, column: &'a ArrayRef, row: usize) -> Value<'a> {
    let spelled = |_| {
        array_value_to_string(column, row).map_or(Value::Null, |text| Value::Quoted(text.into()))
    };
    cell::read(field, column, row, &mut { usize::MAX }).unwrap_or_else(spelled)
}

/// Decimals become strings, which no reader rounds, and `json` cells become the JSON that they hold.
/// A timestamp without a zone is written without one.
pub(crate) fn for_output<'a>(value: Value<'a>, field: &Field) -> Value<'a> {
    use DataType::*;
    match (value, field.data_type()) {
        (decimal @ (Value::Decimal { .. } | Value::LongDecimal(_)), _) => {
            Value::Quoted(decimal.to_string().into())
        }
        (local @ Value::Timestamp { .. }, Timestamp(_, None)) => match local.canonical_text() {
            Some(text) => Value::Quoted(text.trim_end_matches('Z').to_owned().into()),
            None => local,
        },
        (Value::Text(Cow::Borrowed(text)), _) if is_json(field) => {
            let limits = Limits {
                nesting: u8::MAX.into(),
                ..Limits::default()
            };
            match parse_json(text.as_bytes(), &limits) {
                // Like any other text, it must not reach a spreadsheet as a formula.
                Ok(Value::Quoted(inner)) => Value::Text(inner),
                parsed => parsed.unwrap_or(Value::Text(text.into())),
            }
        }
        (Value::List(items), List(item) | LargeList(item) | FixedSizeList(item, _)) => {
            let items = items.into_iter().map(|value| for_output(value, item));
            Value::List(items.collect())
        }
        (Value::Object(members), Struct(fields)) => {
            // The members come in the order of their fields, but some may have been left out.
            let mut fields = fields.iter();
            let typed = |(name, value): (Cow<'a, str>, _)| match fields
                .find(|field| *field.name() == name)
            {
                Some(field) => (name, for_output(value, field)),
                None => (name, value),
            };
            Value::Object(members.into_iter().map(typed).collect())
        }
        (Value::Map(entries), Map(parts, _)) => {
            let field = &children(parts)[1];
            Value::Map(
                entries
                    .into_iter()
                    .map(|(name, value)| (name, for_output(value, field)))
                    .collect(),
            )
        }
        (other, _) => other,
    }
}
