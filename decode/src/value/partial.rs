//! Rows that give only some of their columns, and leave the others as they are stored.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, RecordBatch, StructArray};
use arrow::buffer::BooleanBuffer;
use arrow::datatypes::{DataType, Field, Schema};
use memwal_schema::FIELD_ID_KEY;

use super::rows::new_batch;
use crate::Error;

/// The last column of a batch of partial rows: a struct with a flag for each other column, set in the
/// rows that keep it. A column that all rows keep is left out. No table can have a column of this name.
pub const KEPT_COLUMN: &str = "memwal.kept";

#[derive(Clone, Debug)]
pub(crate) struct Partial {
    pub(crate) key: Vec<String>,
    /// Otherwise an absent field is null, and only [`crate::Value::Unchanged`] keeps a cell.
    pub(crate) absent_keeps: bool,
}

impl Partial {
    pub(crate) fn may_keep(&self, field: &Field) -> bool {
        !self.key.contains(field.name())
    }
}

/// The member of [`KEPT_COLUMN`] for this column. It has the column's id, and so follows a rename.
pub fn kept_flag(column: &Field) -> Field {
    let mut metadata = column.metadata().clone();
    metadata.retain(|key, _| key == FIELD_ID_KEY);
    Field::new(column.name(), DataType::Boolean, true).with_metadata(metadata)
}

/// `columns` has, for each field of `schema` that some row gives, its cells and the rows that keep it.
pub(crate) fn to_batch(
    schema: &Schema,
    columns: Vec<Option<(ArrayRef, BooleanBuffer)>>,
    rows: usize,
) -> Result<RecordBatch, Error> {
    let (mut fields, mut cells) = (Vec::new(), Vec::new());
    let (mut flag_fields, mut flags) = (Vec::new(), Vec::new());
    for (field, column) in schema.fields().iter().zip(columns) {
        if let Some((values, kept)) = column {
            let field = field.as_ref().clone().with_nullable(true);
            flag_fields.push(kept_flag(&field));
            flags.push(Arc::new(BooleanArray::from(kept)) as ArrayRef);
            fields.push(field);
            cells.push(values);
        }
    }
    fields.push(Field::new_struct(KEPT_COLUMN, flag_fields.clone(), false));
    let kept = StructArray::try_new_with_length(flag_fields.into(), flags, None, rows)?;
    cells.push(Arc::new(kept));
    new_batch(Schema::new(fields).into(), cells, rows)
}
