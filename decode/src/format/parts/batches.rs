//! Regroups Arrow batches into streams of about one size.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Fields, Schema};
use arrow_ipc::writer::StreamWriter;

use super::Part;
use crate::{Body, Error, Format};

type BatchSource = Box<dyn FnMut() -> Result<Option<RecordBatch>, Error> + Send>;

pub(super) struct BatchParts {
    source: Option<BatchSource>,
    /// What is left of a batch, and the size of one of its rows.
    rest: Option<(RecordBatch, usize)>,
    part_bytes: usize,
    declared: Fields,
}

impl BatchParts {
    pub(super) fn new(
        source: impl FnMut() -> Result<Option<RecordBatch>, Error> + Send + 'static,
        part_bytes: usize,
    ) -> Self {
        Self {
            source: Some(Box::new(source)),
            rest: None,
            part_bytes,
            declared: Fields::empty(),
        }
    }

    /// A new column takes its type from the parts, so a view that stands for a large type is sent as that.
    pub(super) fn with_large_types_of(mut self, declared: Schema) -> Self {
        self.declared = declared.fields;
        self
    }

    fn for_sending(&self, rows: &RecordBatch) -> Result<RecordBatch, Error> {
        let mut schema = Schema::clone(rows.schema_ref());
        let (mut fields, mut columns) = (schema.fields.to_vec(), Vec::new());
        for (index, column) in rows.columns().iter().enumerate() {
            columns.push(match self.declared.get(index) {
                Some(large)
                    if matches!(
                        large.data_type(),
                        DataType::LargeUtf8 | DataType::LargeBinary
                    ) =>
                {
                    fields[index] = large.clone();
                    cast(column, large.data_type())?
                }
                _ => without_other_rows(column),
            });
        }
        schema.fields = fields.into();
        Ok(RecordBatch::try_new(schema.into(), columns)?)
    }

    pub(super) fn next_part(&mut self) -> Result<Option<Part>, Error> {
        let (mut writer, mut bytes) = (None, 0);
        while bytes < self.part_bytes
            && let Some((batch, row_bytes)) = self.next_rows()?
        {
            let rows = ((self.part_bytes - bytes).div_ceil(row_bytes)).min(batch.num_rows());
            let slice = self.for_sending(&batch.slice(0, rows))?;
            let writer = match &mut writer {
                Some(writer) => writer,
                None => writer.insert(StreamWriter::try_new(Vec::new(), slice.schema_ref())?),
            };
            writer.write(&slice)?;
            bytes += rows * row_bytes;
            self.rest = (rows < batch.num_rows())
                .then(|| (batch.slice(rows, batch.num_rows() - rows), row_bytes));
        }
        let stream = writer.map(StreamWriter::into_inner).transpose()?;
        Ok(stream.map(|stream| Part {
            body: Body::new(stream.into(), Format::Arrow),
            line_shift: 0,
        }))
    }

    fn next_rows(&mut self) -> Result<Option<(RecordBatch, usize)>, Error> {
        while self.rest.is_none()
            && let Some(source) = &mut self.source
        {
            match source()? {
                None => self.source = None,
                Some(batch) if batch.num_rows() == 0 => {}
                Some(batch) => {
                    let bytes: usize = batch.columns().iter().map(used_bytes).sum();
                    let row_bytes = (bytes / batch.num_rows()).max(1);
                    self.rest = Some((batch, row_bytes));
                }
            }
        }
        Ok(self.rest.take())
    }
}

/// The columns of a stream share one allocation, which must not count for each of them.
fn used_bytes(column: &ArrayRef) -> usize {
    fn of(data: &arrow::array::ArrayData) -> usize {
        let own = data.buffers().iter().map(|buffer| buffer.len());
        own.chain(data.child_data().iter().map(of)).sum()
    }
    // Views can stand for far more than they share.
    let viewed_bytes = match (column.as_string_view_opt(), column.as_binary_view_opt()) {
        (Some(strings), _) => strings.total_buffer_bytes_used(),
        (_, Some(bytes)) => bytes.total_buffer_bytes_used(),
        _ => return of(&column.to_data()),
    };
    viewed_bytes + column.len() * size_of::<u128>()
}

/// A slice of views would be written with the text of its whole batch.
fn without_other_rows(column: &ArrayRef) -> ArrayRef {
    match (column.as_string_view_opt(), column.as_binary_view_opt()) {
        (Some(strings), _) => Arc::new(strings.gc()),
        (_, Some(bytes)) => Arc::new(bytes.gc()),
        _ => column.clone(),
    }
}
