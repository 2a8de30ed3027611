//! Chooses column types: from the schemas of typed input, and otherwise from the values.

pub(crate) mod join;
pub(crate) mod shape;
mod typed;

use std::collections::HashSet;

use arrow::datatypes::{DataType, Field, FieldRef, Fields, Schema};
use memwal_schema::{Origin, is_inferred, with_origin};

use crate::format::body::Content;
use crate::format::csv::Survey;
use crate::format::json;
use crate::{Body, Constants, Error, Limits, OnError, Problem, ReadOptions, Value};
use shape::Members;

/// Looks at rows, then proposes a schema.
#[derive(Debug)]
pub struct Inference {
    /// What the schemas of the input have said.
    typed: Schema,
    root: Members,
    fields_left: usize,
    survey: Survey,
    known: Fields,
    limits: Limits,
}

impl Inference {
    pub fn new(limits: &Limits) -> Self {
        Self {
            root: Members::default(),
            typed: Schema::empty(),
            fields_left: limits.columns,
            survey: Survey::default(),
            known: Fields::empty(),
            limits: *limits,
        }
    }

    /// Matches CSV headers, in any letter case, with a table's columns and with further `names`.
    /// Columns that the table has are left out of the result, unless they may gain nested fields.
    pub fn for_table(columns: &Schema, names: &[String], limits: &Limits) -> Self {
        let mut inference = Self::new(limits);
        let fields = columns.fields();
        let only_named = names.iter().filter(|name| fields.find(name).is_none());
        let only_named = only_named.map(|name| Field::new(name, DataType::Null, true).into());
        inference.known = fields.iter().cloned().chain(only_named).collect();
        for field in fields.iter().filter(|field| !field.data_type().is_nested()) {
            inference.root.leave_out(field.name());
        }
        inference
    }

    /// Looks at every row of the body. Bad rows are left for decoding to report.
    pub fn observe_body(&mut self, body: &Body) -> Result<(), Error> {
        let limits = self.limits;
        self.observe_constants(body.constants());
        body.read(&limits, |content| match content {
            Content::Json(text) => json::for_each_row(text, &limits, OnError::Skip, |_, row| {
                row.map_or(Ok(()), |row| self.observe(row))
            }),
            Content::Csv(None) => Ok(()),
            Content::Csv(Some(sheet)) => {
                self.survey
                    .observe(&sheet, &self.known, body.options().conventions, &limits)
            }
            Content::Batches(schema, batches) => {
                self.expect(schema.fields());
                for batch in &batches {
                    self.root.measure_lists(batch);
                }
                Ok(())
            }
        })
    }

    pub fn observe_constants(&mut self, constants: &Constants) {
        self.survey.observe_constants(constants, &self.known);
    }

    /// `given`, plus the text formats of numbers and dates that all CSV rows so far agree on. A part of
    /// those rows may be too short to show them. Fails if some value stays ambiguous.
    pub fn settled_options(&self, given: &ReadOptions) -> Result<ReadOptions, Problem> {
        let (agreed, mut options) = (self.survey.agreed()?, *given);
        options.conventions.decimal = given.conventions.decimal.or(agreed.decimal);
        options.conventions.dates = given.conventions.dates.or(agreed.dates);
        options.conventions.is_by_column |= agreed.is_by_column;
        Ok(options)
    }

    pub fn observe(&mut self, row: &Value<'_>) -> Result<(), Error> {
        let Value::Object(fields) = row else {
            return Ok(());
        };
        let observed = self.root.observe(fields, &mut self.fields_left);
        observed.ok_or_else(|| Error::too_many_columns(self.limits.columns))
    }

    /// Takes the types that a schema gives its fields. They stand, whatever the values are.
    pub fn expect(&mut self, fields: &Fields) {
        let columns = fields
            .iter()
            .filter(|field| !self.root.is_left_out(field.name()));
        let columns: Fields = columns.filter_map(|field| typed::column(field)).collect();
        if &columns != self.typed.fields() {
            self.typed = join::joined(&self.typed, &Schema::new(columns));
        }
    }

    /// The fields seen, all nullable. A field that was always null has no type yet and is left out.
    pub fn finish(self) -> Schema {
        let observed = Fields::from(self.root.fields());
        let typed = |column: &FieldRef| {
            let column = match observed.find(column.name()) {
                Some((_, seen)) => typed::with_observed(column, seen),
                None => Field::clone(column),
            };
            // `memwal load` sends the columns that it has inferred as a schema.
            match is_inferred(&column) {
                true => column,
                false => with_origin(column, Origin::Schema),
            }
        };
        let mut fields: Vec<_> = self.typed.fields().iter().map(typed).collect();
        let mut names: HashSet<_> = fields.iter().map(|field| field.name().clone()).collect();
        for field in observed
            .iter()
            .map(|field| Field::clone(field))
            .chain(self.survey.fields())
        {
            if names.insert(field.name().clone()) {
                fields.push(with_origin(field, Origin::Values));
            }
        }
        Schema::new(fields)
    }
}
