//! Collects rows of values into a batch.

use std::borrow::Borrow;

use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions};
use arrow::datatypes::{Field, SchemaRef};
use memwal_schema::origin;

use super::members::Members;
use super::partial::{self, Partial};
use super::rules::{Context, Rules};
use crate::error::ValueError;
use crate::format::options::Conventions;
use crate::{Constants, Error, Limits, Problem, ReadOptions, Value, Widening};

/// What to do with a value in a field that the schema lacks. A null there is always ignored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
    pub(crate) conventions: Conventions,
    pub(crate) partial: Option<Partial>,
    pub(crate) constants: Constants,
    /// By column. Empty if none may widen.
    widening: Vec<Widening>,
}

impl Target {
    pub fn new(schema: SchemaRef, unknown_fields: UnknownFields, limits: Limits) -> Self {
        Self {
            schema,
            unknown_fields,
            limits,
            conventions: Conventions::default(),
            partial: None,
            constants: Constants::default(),
            widening: Vec::new(),
        }
    }

    /// Lets a row leave any column but those of `key` as it is stored: by [`Value::Unchanged`], and
    /// with `absent_keeps` also by not naming it. Batches then end with [`crate::KEPT_COLUMN`].
    pub fn partial(self, key: &[String], absent_keeps: bool) -> Self {
        let key = key.to_vec();
        let partial = Some(Partial { key, absent_keeps });
        Self { partial, ..self }
    }

    /// Stops with [`Error::TooNarrow`] at a value that its column could hold by widening this far.
    pub fn widening(self, of_column: impl Fn(&Field) -> Widening) -> Self {
        let fields = self.schema.fields().iter();
        let widening = fields.map(|field| of_column(field)).collect();
        Self { widening, ..self }
    }

    pub(crate) fn rules(&self, column: usize) -> Rules {
        Rules {
            conventions: self.conventions,
            widening: self.widening.get(column).copied().unwrap_or_default(),
            origin: origin(self.schema.field(column)),
        }
    }

    /// Reads numbers and dates as `options` says.
    pub fn with_options(mut self, options: &ReadOptions) -> Self {
        self.conventions = options.conventions;
        self
    }
}

/// Builds a batch row by row.
#[derive(Debug)]
pub struct RowsBuilder {
    schema: SchemaRef,
    members: Members,
    is_partial: bool,
    pub(crate) context: Context,
    rows: usize,
}

impl RowsBuilder {
    pub fn new(target: &Target) -> Self {
        Self::with_conventions(target, |_| target.conventions)
    }

    pub(crate) fn with_conventions(
        target: &Target,
        of_column: impl Fn(&str) -> Conventions,
    ) -> Self {
        let rules = |index, field: &Field| Rules {
            conventions: of_column(field.name()),
            ..target.rules(index)
        };
        let mut members = Members::new(target.schema.fields(), rules);
        if let Some(partial) = &target.partial {
            members.allow_keeping(partial);
        }
        members.follow_source_names(target.schema.fields());
        members.fill_absent_with(&target.constants, target.schema.fields());
        Self {
            schema: target.schema.clone(),
            members,
            is_partial: target.partial.is_some(),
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
        let pushed = self.members.push(fields, self.rows, &mut self.context);
        self.settle(pushed)
    }

    /// Like [`Self::push`], for values whose columns are known by index.
    #[inline]
    pub(crate) fn push_placed<'a>(
        &mut self,
        values: impl Iterator<Item = (usize, impl Borrow<Value<'a>>)>,
    ) -> Result<Option<Problem>, Error> {
        let context = &mut self.context;
        let pushed = self.members.push_placed(values, self.rows, context);
        self.settle(pushed)
    }

    #[inline]
    fn settle(&mut self, pushed: Result<(), ValueError>) -> Result<Option<Problem>, Error> {
        if let Err(refusal) = pushed {
            self.members.truncate(self.rows);
            return refusal.into_problem().map(Some);
        }
        self.rows += 1;
        Ok(None)
    }

    pub fn finish(mut self) -> Result<RecordBatch, Error> {
        if self.is_partial {
            let columns = self.members.finish_partial(self.rows, &mut self.context)?;
            return partial::to_batch(&self.schema, columns, self.rows);
        }
        new_batch(self.schema, self.members.finish()?, self.rows)
    }
}

/// Takes the number of rows, since there may be no column to tell it.
pub(super) fn new_batch(
    schema: SchemaRef,
    columns: Vec<ArrayRef>,
    rows: usize,
) -> Result<RecordBatch, Error> {
    let options = RecordBatchOptions::new().with_row_count(Some(rows));
    let batch = RecordBatch::try_new_with_options(schema, columns, &options)?;
    Ok(batch)
}
