//! Builds the columns of a row or of a struct.

use std::borrow::{Borrow, Cow};
use std::collections::HashMap;

use arrow::array::{ArrayRef, BooleanBufferBuilder};
use arrow::buffer::BooleanBuffer;
use arrow::datatypes::{Field, Fields};
use arrow::error::ArrowError;
use memwal_schema::column_for;

use super::column::Column;
use super::partial::Partial;
use super::rules::{Context, Rules};
use crate::error::ValueError;
use crate::{Constants, Error, Value};

#[derive(Debug)]
pub(crate) struct Members {
    columns: Vec<Column>,
    by_name: HashMap<String, usize>,
    /// Set if the members are a table's columns.
    of_table: Option<Fields>,
    /// Set if rows may leave cells as they are stored.
    keeping: Option<Keeping>,
    /// The columns that have a value for the rows which do not name them.
    constants: Vec<(usize, Value<'static>)>,
}

#[derive(Debug)]
struct Keeping {
    absent_keeps: bool,
    /// For each column but those of the key, the rows that keep it. Such a column is padded only
    /// when a value comes, so one that no row gives takes no memory.
    kept: Vec<Option<BooleanBufferBuilder>>,
    /// For each column, one more than the last row that named it.
    named_in: Vec<usize>,
}

impl Members {
    pub(crate) fn new(fields: &Fields, rules_of: impl Fn(usize, &Field) -> Rules) -> Self {
        let names = fields.iter().map(|field| field.name().clone());
        let indexed = fields.iter().enumerate();
        let columns = indexed.map(|(index, field)| Column::new(field, rules_of(index, field)));
        Self {
            columns: columns.collect(),
            by_name: names.zip(0..).collect(),
            of_table: None,
            keeping: None,
            constants: Vec::new(),
        }
    }

    pub(crate) fn fill_absent_with(&mut self, constants: &Constants, columns: &Fields) {
        self.constants = constants.by_column(columns).into_iter().collect();
    }

    /// Lets fields with a dot in their name find their columns.
    pub(crate) fn follow_source_names(&mut self, columns: &Fields) {
        self.of_table = Some(columns.clone());
    }

    pub(crate) fn allow_keeping(&mut self, partial: &Partial) {
        let kept = |column: &Column| {
            let may_keep = partial.may_keep(column.field());
            may_keep.then(|| BooleanBufferBuilder::new(0))
        };
        self.keeping = Some(Keeping {
            absent_keeps: partial.absent_keeps,
            kept: self.columns.iter().map(kept).collect(),
            named_in: vec![0; self.columns.len()],
        });
    }

    /// Fills row `row` of every column.
    pub(crate) fn push(
        &mut self,
        fields: &[(Cow<'_, str>, Value<'_>)],
        row: usize,
        context: &mut Context,
    ) -> Result<(), ValueError> {
        let (mut expected, mut is_in_order) = (0, true);
        for (name, value) in fields {
            // Fields nearly always come in the table's order, which spares the lookup and the checks.
            let index = match self.columns.get(expected) {
                Some(column) if column.field().name() == name => Some(expected),
                _ => {
                    is_in_order = false;
                    self.find(name)
                }
            };
            let Some(index) = index else {
                if !matches!(value, Value::Null | Value::Unchanged) {
                    context.unknown_field(name)?;
                }
                continue;
            };
            if !is_in_order && self.has_row(index, row) {
                return Err(ValueError::from("appears twice").within(name));
            }
            self.give(index, row, value, context)?;
            expected = index + 1;
        }
        if is_in_order && expected == self.columns.len() {
            return Ok(());
        }
        self.fill_absent(row, context)
    }

    fn find(&mut self, name: &str) -> Option<usize> {
        if let Some(index) = self.by_name.get(name) {
            return Some(*index);
        }
        let columns = self.of_table.as_ref().filter(|_| name.contains('.'))?;
        let (index, _) = column_for(columns, name)?;
        self.by_name.insert(name.into(), index);
        Some(index)
    }

    /// Like [`Self::push`], for values whose columns are known by index.
    #[inline]
    pub(crate) fn push_placed<'a>(
        &mut self,
        values: impl Iterator<Item = (usize, impl Borrow<Value<'a>>)>,
        row: usize,
        context: &mut Context,
    ) -> Result<(), ValueError> {
        let mut filled = 0;
        for (index, value) in values {
            self.give(index, row, value.borrow(), context)?;
            filled += 1;
        }
        if filled == self.columns.len() {
            return Ok(());
        }
        self.fill_absent(row, context)
    }

    #[inline]
    fn has_row(&self, index: usize, row: usize) -> bool {
        match &self.keeping {
            Some(keeping) => keeping.named_in[index] > row,
            None => self.columns[index].len() > row,
        }
    }

    #[inline(always)]
    fn give(
        &mut self,
        index: usize,
        row: usize,
        value: &Value<'_>,
        context: &mut Context,
    ) -> Result<(), ValueError> {
        let column = &mut self.columns[index];
        if let Some(keeping) = &mut self.keeping {
            keeping.named_in[index] = row + 1;
            if let Some(kept) = &mut keeping.kept[index] {
                if matches!(value, Value::Unchanged) {
                    return Ok(());
                }
                keep_until(row, column, kept, context)?;
                kept.append(false);
            }
        }
        let pushed = column.push(value, context);
        pushed.map_err(|refusal| refusal.within(column.field().name()))
    }

    fn fill_absent(&mut self, row: usize, context: &mut Context) -> Result<(), ValueError> {
        for position in 0..self.constants.len() {
            let (index, value) = self.constants[position].clone();
            if !self.has_row(index, row) {
                self.give(index, row, &value, context)?;
            }
        }
        for index in 0..self.columns.len() {
            let is_kept = |keeping: &Keeping| keeping.absent_keeps && keeping.kept[index].is_some();
            if !self.has_row(index, row) && !self.keeping.as_ref().is_some_and(is_kept) {
                self.give(index, row, &Value::Null, context)?;
            }
        }
        Ok(())
    }

    /// Appends the members of null structs.
    pub(crate) fn pad(&mut self, rows: usize) {
        for column in &mut self.columns {
            column.pad(rows, !column.field().is_nullable());
        }
    }

    pub(crate) fn truncate(&mut self, rows: usize) {
        for column in &mut self.columns {
            if column.len() >= rows {
                column.truncate(rows);
            }
        }
        if let Some(keeping) = &mut self.keeping {
            for kept in keeping.kept.iter_mut().flatten() {
                kept.truncate(rows);
            }
            keeping.named_in.fill(0);
        }
    }

    pub(crate) fn finish(self) -> Result<Vec<ArrayRef>, ArrowError> {
        self.columns.into_iter().map(Column::finish).collect()
    }

    /// Each column with the rows that keep it, or `None` if all do.
    pub(crate) fn finish_partial(
        self,
        rows: usize,
        context: &mut Context,
    ) -> Result<Vec<Option<(ArrayRef, BooleanBuffer)>>, Error> {
        let kept = self.keeping.into_iter().flat_map(|keeping| keeping.kept);
        let finish = |(mut column, kept): (Column, Option<BooleanBufferBuilder>)| {
            let Some(mut kept) = kept else {
                return Ok(Some((column.finish()?, BooleanBuffer::new_unset(rows))));
            };
            if kept.is_empty() {
                return Ok(None);
            }
            keep_until(rows, &mut column, &mut kept, context)?;
            Ok(Some((column.finish()?, kept.finish())))
        };
        self.columns.into_iter().zip(kept).map(finish).collect()
    }
}

fn keep_until(
    row: usize,
    column: &mut Column,
    kept: &mut BooleanBufferBuilder,
    context: &mut Context,
) -> Result<(), Error> {
    let skipped = row - kept.len();
    if skipped > 0 {
        context.spend(skipped.saturating_mul(crate::slot_bytes(column.field().data_type())))?;
        column.pad(skipped, false);
        kept.append_n(skipped, true);
    }
    Ok(())
}
