//! Collects rows of values into a batch.

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::datatypes::SchemaRef;

use crate::column::{Context, Members};
use crate::{Error, Limits, Problem, Value};

/// What to do with a value in a field that the schema lacks. A null there is always ignored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum UnknownFields {
    /// The row is bad.
    Reject,
    /// Stop with [`Error::NewFields`].
    Report,
    /// Leave the field out. A delete reads only the key.
    Ignore,
}

/// What rows are decoded into.
#[derive(Clone, Debug)]
pub struct Target {
    pub(crate) schema: SchemaRef,
    pub(crate) unknown_fields: UnknownFields,
    pub(crate) limits: Limits,
}

impl Target {
    pub fn new(schema: SchemaRef, unknown_fields: UnknownFields, limits: Limits) -> Self {
        Self {
            schema,
            unknown_fields,
            limits,
        }
    }
}

/// Builds a batch row by row.
#[derive(Debug)]
pub struct RowsBuilder {
    schema: SchemaRef,
    members: Members,
    context: Context,
    rows: usize,
}

impl RowsBuilder {
    pub fn new(target: &Target) -> Self {
        Self {
            schema: target.schema.clone(),
            members: Members::new(target.schema.fields()),
            context: Context::new(target),
            rows: 0,
        }
    }

    /// Adds the row, or returns its problem and adds nothing.
    pub fn push(&mut self, row: &Value<'_>) -> Result<Option<Problem>, Error> {
        let Value::Object(fields) = row else {
            let reason = format!("expected an object, found {}", row.shown());
            return Ok(Some(Problem::new(reason)));
        };
        if let Err(refusal) = self.members.push(fields, self.rows, &mut self.context) {
            self.members.truncate(self.rows);
            return refusal.into_problem().map(Some);
        }
        self.rows += 1;
        Ok(None)
    }

    pub fn finish(self) -> Result<RecordBatch, Error> {
        let options = RecordBatchOptions::new().with_row_count(Some(self.rows));
        let columns = self.members.finish()?;
        Ok(RecordBatch::try_new_with_options(
            self.schema,
            columns,
            &options,
        )?)
    }
}
