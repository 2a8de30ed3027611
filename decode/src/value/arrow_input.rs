//! Brings Arrow batches of any compatible types to the table's schema.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::*;
use arrow::buffer::BooleanBuffer;
use arrow::compute::{cast, filter};
use arrow::datatypes::*;
use memwal_schema::{canonical_type, column_for, is_blob, is_json};

use super::blob::{blob_cells, own_bytes};
use super::cell::read;
use super::column::{Column, slot_bytes};
use super::partial::{self, Partial};
use super::rows::new_batch;
use super::rules::{Context, Rules};
use crate::error::ValueError;
use crate::{Error, MAX_VALUES_PER_ROW, Problem, Target, Value};

/// The first problem of each bad row, by the row's index in its batch.
pub(crate) type Problems = BTreeMap<usize, Problem>;

/// What remembering one bad row costs, so that a body of nothing else stays within its limit.
const PROBLEM_BYTES: usize = 256;

/// Returns the good rows. With `first_problem_only`, the batch is meaningless if any row is bad.
pub(crate) fn convert(
    batch: &RecordBatch,
    target: &Target,
    context: &mut Context,
    first_problem_only: bool,
) -> Result<(RecordBatch, Problems), Error> {
    let (schema, rows) = (&target.schema, batch.num_rows());
    let (mut sources, mut unknown) = (vec![None; schema.fields().len()], Vec::new());
    for source in batch.schema_ref().fields().iter().zip(batch.columns()) {
        match column_for(schema.fields(), source.0.name()) {
            Some((index, column)) if sources[index].replace(source).is_some() => {
                return Err(Error::named_twice(column.name()));
            }
            Some(_) => {}
            None => unknown.push(source),
        }
    }
    let constants = target.constants.by_column(schema.fields());
    let is_kept = |index: usize, field: &Field| {
        let keeps_absent = |partial: &Partial| partial.absent_keeps && partial.may_keep(field);
        target.partial.as_ref().is_some_and(keeps_absent)
            && sources[index].is_none()
            && !constants.contains_key(&index)
    };
    let fields = schema.fields().iter().enumerate();
    let given: Vec<_> = fields
        .filter(|(index, field)| !is_kept(*index, field))
        .collect();
    let slots = given.iter().map(|(_, field)| slot_bytes(field.data_type()));
    context.spend(rows.saturating_mul(slots.sum::<usize>().max(1)))?;

    let mut converter = Converter {
        rows,
        context,
        problems: Problems::new(),
        first_problem_only,
    };
    for (field, column) in unknown {
        converter.unknown_column(field.name(), column)?;
    }
    let convert = |&(index, field): &(usize, &FieldRef)| {
        let rules = target.rules(index);
        match (sources[index], constants.get(&index)) {
            (Some((from, cells)), _) => converter.column(from, cells, field, rules),
            (None, Some(value)) => converter.cell_by_cell(field, rules, |_| Ok(value.clone())),
            (None, None) if field.is_nullable() => Ok(new_null_array(field.data_type(), rows)),
            (None, None) => converter.cell_by_cell(field, rules, |_| Ok(Value::Null)),
        }
    };
    let mut columns: Vec<ArrayRef> = given.iter().map(convert).collect::<Result<_, _>>()?;

    let problems = converter.problems;
    if !problems.is_empty() {
        if first_problem_only {
            return Ok((RecordBatch::new_empty(schema.clone()), problems));
        }
        let good: BooleanArray = (0..rows).map(|row| !problems.contains_key(&row)).collect();
        let filtered = columns.iter().map(|column| filter(column, &good));
        columns = filtered.collect::<Result<_, _>>()?;
    }
    let rows = rows - problems.len();
    if target.partial.is_some() {
        let mut by_field = vec![None; schema.fields().len()];
        for ((index, _), column) in given.iter().zip(columns) {
            by_field[*index] = Some((column, BooleanBuffer::new_unset(rows)));
        }
        return Ok((partial::to_batch(schema, by_field, rows)?, problems));
    }
    Ok((new_batch(schema.clone(), columns, rows)?, problems))
}

struct Converter<'a> {
    rows: usize,
    context: &'a mut Context,
    problems: Problems,
    first_problem_only: bool,
}

impl Converter<'_> {
    fn column(
        &mut self,
        from: &Field,
        source: &ArrayRef,
        field: &FieldRef,
        rules: Rules,
    ) -> Result<ArrayRef, Error> {
        let fits_nulls = field.is_nullable() || source.null_count() == 0;
        if let Some(bytes) = own_bytes(from, source).filter(|_| is_blob(field) && fits_nulls) {
            return Ok(blob_cells(bytes)?);
        }
        if needs_no_check(source, field) {
            return Ok(cast(source, field.data_type())?);
        }
        self.cell_by_cell(field, rules, |row| {
            read(from, source, row, &mut { MAX_VALUES_PER_ROW })
        })
    }

    fn cell_by_cell<'v>(
        &mut self,
        field: &FieldRef,
        rules: Rules,
        value_at: impl Fn(usize) -> Result<Value<'v>, ValueError>,
    ) -> Result<ArrayRef, Error> {
        let mut column = Column::new(field, rules);
        for row in 0..self.rows {
            if let Err(refusal) = value_at(row).and_then(|value| column.push(&value, self.context))
            {
                column.truncate(row);
                column.pad(1, false);
                if !self.note(row, refusal.within(field.name()))? {
                    break;
                }
            }
        }
        Ok(column.finish()?)
    }

    fn unknown_column(&mut self, name: &str, column: &ArrayRef) -> Result<(), Error> {
        let nulls = column.logical_nulls();
        let has_value = |row: &usize| nulls.as_ref().is_none_or(|nulls| nulls.is_valid(*row));
        for row in (0..self.rows).filter(has_value) {
            let Err(refusal) = self.context.unknown_field(name) else {
                break;
            };
            if !self.note(row, refusal)? {
                break;
            }
        }
        Ok(())
    }

    /// Returns whether to go on with the column.
    fn note(&mut self, row: usize, refusal: ValueError) -> Result<bool, Error> {
        let problem = refusal.into_problem()?;
        if !self.problems.contains_key(&row) {
            self.context.spend(PROBLEM_BYTES)?;
            self.problems.insert(row, problem);
        }
        Ok(!self.first_problem_only)
    }
}

/// Whether every value already is a valid cell of `field`, so that a cast only renames. Giving a
/// timestamp a zone does more: it makes a null of one that is beyond the calendar.
fn needs_no_check(source: &ArrayRef, field: &Field) -> bool {
    use DataType::*;
    if source.logical_null_count() > 0 && !field.is_nullable() {
        return false;
    }
    match (source.data_type(), field.data_type()) {
        (from, to) if is_blob(field) || is_json(field) || canonical_type(field).is_some() => {
            from == to && source.null_count() == source.len()
        }
        (Utf8 | LargeUtf8, Utf8 | LargeUtf8) | (Binary | LargeBinary, Binary | LargeBinary) => true,
        (Timestamp(from, Some(_)), Timestamp(to, Some(_))) => from == to,
        (Decimal128(precision, _), to) if source.data_type() == to => {
            let decimals = source.as_primitive::<Decimal128Type>();
            decimals.validate_decimal_precision(*precision).is_ok()
        }
        (Decimal256(precision, _), to) if source.data_type() == to => {
            let decimals = source.as_primitive::<Decimal256Type>();
            decimals.validate_decimal_precision(*precision).is_ok()
        }
        (List(_), List(item)) => needs_no_check(source.as_list::<i32>().values(), item),
        (LargeList(_), LargeList(item)) => needs_no_check(source.as_list::<i64>().values(), item),
        (FixedSizeList(_, from), FixedSizeList(item, to)) => {
            let items = source.as_fixed_size_list().values();
            let masked = source.null_count() * *from as usize;
            let only_masked_nulls =
                items.null_count() == 0 || (masked == items.null_count() && masked == items.len());
            from == to && only_masked_nulls && needs_no_check(items, item)
        }
        (Struct(from), Struct(to)) => {
            let members = from.iter().zip(source.as_struct().columns());
            let alike = |((from, member), to): ((&FieldRef, &ArrayRef), &FieldRef)| {
                from.name() == to.name() && needs_no_check(member, to)
            };
            from.len() == to.len() && members.zip(to).all(alike)
        }
        (Map(_, false), Map(entries, false)) => {
            needs_no_check(&(Arc::new(source.as_map().entries().clone()) as _), entries)
        }
        (from, to) => from == to,
    }
}
