//! Brings Arrow batches of any compatible types to the table's schema.

use std::collections::BTreeMap;

use arrow::array::*;
use arrow::buffer::BooleanBuffer;
use arrow::compute::{cast, filter};
use arrow::datatypes::*;
use memwal_schema::{canonical_type, is_json};

use super::column::{Column, Context, Rules, slot_bytes};
use super::partial::{self, Partial};
use super::rows::new_batch;
use super::temporal::nanos_per;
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
    let is_kept = |field: &Field| {
        let keeps_absent = |partial: &Partial| partial.absent_keeps && partial.may_keep(field);
        target.partial.as_ref().is_some_and(keeps_absent)
            && batch.column_by_name(field.name()).is_none()
            && target.constants.get(field.name()).is_none()
    };
    let fields = schema.fields().iter().enumerate();
    let given: Vec<_> = fields.filter(|(_, field)| !is_kept(field)).collect();
    let slots = given.iter().map(|(_, field)| slot_bytes(field.data_type()));
    context.spend(rows.saturating_mul(slots.sum::<usize>().max(1)))?;

    let mut converter = Converter {
        rows,
        context,
        problems: Problems::new(),
        first_problem_only,
    };
    for (field, column) in batch.schema_ref().fields().iter().zip(batch.columns()) {
        if schema.fields().find(field.name()).is_none() {
            converter.unknown_column(field.name(), column)?;
        }
    }
    let convert = |&(index, field): &(usize, &FieldRef)| {
        let source = batch.column_by_name(field.name()).cloned();
        if let (None, Some(value)) = (&source, target.constants.get(field.name())) {
            return converter.cell_by_cell(field, target.rules(index), |_| Ok(value.clone()));
        }
        let source = source.unwrap_or_else(|| new_null_array(field.data_type(), rows));
        converter.column(&source, field, target.rules(index))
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
        source: &ArrayRef,
        field: &FieldRef,
        rules: Rules,
    ) -> Result<ArrayRef, Error> {
        if needs_no_check(source, field) {
            return Ok(cast(source, field.data_type())?);
        }
        self.cell_by_cell(field, rules, |row| {
            read(source, row, &mut { MAX_VALUES_PER_ROW })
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
        (Utf8, Utf8) if is_json(field) || canonical_type(field).is_some() => {
            source.null_count() == source.len()
        }
        (Timestamp(from, Some(_)), Timestamp(to, Some(_))) => from == to,
        (Decimal128(precision, _), to) if source.data_type() == to => {
            let decimals = source.as_primitive::<Decimal128Type>();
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
        (Map(..), Map(..)) => source.data_type().equals_datatype(field.data_type()),
        (from, to) => from == to,
    }
}

/// Reads one cell. `values_left` bounds nested values, which can be far more than the bytes.
pub(crate) fn read<'a>(
    array: &'a ArrayRef,
    row: usize,
    values_left: &mut usize,
) -> Result<Value<'a>, ValueError> {
    use DataType::*;
    *values_left = values_left
        .checked_sub(1)
        .ok_or_else(|| Error::TooLarge(format!("a cell may hold {MAX_VALUES_PER_ROW} values")))?;
    if array.is_null(row) {
        return Ok(Value::Null);
    }
    macro_rules! at {
        ($arrow_type:ty) => {
            array.as_primitive::<$arrow_type>().value(row)
        };
    }
    let mut list = |items: &'a ArrayRef, start: i64, end: i64| {
        let values = (start..end).map(|item| read(items, item as usize, values_left));
        values.collect::<Result<_, _>>().map(Value::List)
    };
    let decimal = |unscaled: i128, scale: &i8| Value::Decimal {
        unscaled,
        scale: *scale,
    };
    let instant = |count: i64, unit: &TimeUnit| Value::Timestamp {
        nanos: i128::from(count) * nanos_per(unit),
    };
    let time = |count: i64, unit: &TimeUnit| Value::Time {
        nanos: count.saturating_mul(nanos_per(unit) as i64),
    };
    Ok(match array.data_type() {
        Null => Value::Null,
        Boolean => Value::Bool(array.as_boolean().value(row)),
        Int8 => Value::Int(at!(Int8Type).into()),
        Int16 => Value::Int(at!(Int16Type).into()),
        Int32 => Value::Int(at!(Int32Type).into()),
        Int64 => Value::Int(at!(Int64Type)),
        UInt8 => Value::Int(at!(UInt8Type).into()),
        UInt16 => Value::Int(at!(UInt16Type).into()),
        UInt32 => Value::Int(at!(UInt32Type).into()),
        UInt64 => Value::UInt(at!(UInt64Type)),
        Float16 => Value::Float32(at!(Float16Type).to_f32()),
        Float32 => Value::Float32(at!(Float32Type)),
        Float64 => Value::Float64(at!(Float64Type)),
        Decimal32(_, scale) => decimal(at!(Decimal32Type).into(), scale),
        Decimal64(_, scale) => decimal(at!(Decimal64Type).into(), scale),
        Decimal128(_, scale) => decimal(at!(Decimal128Type), scale),
        Decimal256(_, scale) => {
            let unscaled = at!(Decimal256Type).to_i128();
            decimal(unscaled.ok_or("has more than 38 digits")?, scale)
        }
        Date32 => Value::Date {
            days: at!(Date32Type).into(),
        },
        Date64 if at!(Date64Type) % 86_400_000 == 0 => Value::Date {
            days: at!(Date64Type) / 86_400_000,
        },
        Date64 => instant(at!(Date64Type), &TimeUnit::Millisecond),
        Timestamp(unit @ TimeUnit::Second, _) => instant(at!(TimestampSecondType), unit),
        Timestamp(unit @ TimeUnit::Millisecond, _) => instant(at!(TimestampMillisecondType), unit),
        Timestamp(unit @ TimeUnit::Microsecond, _) => instant(at!(TimestampMicrosecondType), unit),
        Timestamp(unit @ TimeUnit::Nanosecond, _) => instant(at!(TimestampNanosecondType), unit),
        Time32(unit @ TimeUnit::Second) => time(at!(Time32SecondType).into(), unit),
        Time32(unit @ TimeUnit::Millisecond) => time(at!(Time32MillisecondType).into(), unit),
        Time64(unit @ TimeUnit::Microsecond) => time(at!(Time64MicrosecondType), unit),
        Time64(unit @ TimeUnit::Nanosecond) => time(at!(Time64NanosecondType), unit),
        Utf8 => Value::Text(array.as_string::<i32>().value(row).into()),
        LargeUtf8 => Value::Text(array.as_string::<i64>().value(row).into()),
        Utf8View => Value::Text(array.as_string_view().value(row).into()),
        Binary => Value::Bytes(array.as_binary::<i32>().value(row).into()),
        LargeBinary => Value::Bytes(array.as_binary::<i64>().value(row).into()),
        BinaryView => Value::Bytes(array.as_binary_view().value(row).into()),
        FixedSizeBinary(_) => Value::Bytes(array.as_fixed_size_binary().value(row).into()),
        List(_) => {
            let lists = array.as_list::<i32>();
            let ends = lists.value_offsets();
            list(lists.values(), ends[row].into(), ends[row + 1].into())?
        }
        LargeList(_) => {
            let lists = array.as_list::<i64>();
            let ends = lists.value_offsets();
            list(lists.values(), ends[row], ends[row + 1])?
        }
        ListView(_) => {
            let lists = array.as_list_view::<i32>();
            let start = i64::from(lists.value_offset(row));
            let end = start + i64::from(lists.value_size(row));
            list(lists.values(), start, end)?
        }
        LargeListView(_) => {
            let lists = array.as_list_view::<i64>();
            let start = lists.value_offset(row);
            list(lists.values(), start, start + lists.value_size(row))?
        }
        RunEndEncoded(..) => {
            let array = array.as_ref();
            downcast_run_array!(
                array => read(array.values(), array.get_physical_index(row), values_left)?,
                other => return Err(format!("cannot read Arrow type {other}").into())
            )
        }
        FixedSizeList(_, length) => {
            let start = row as i64 * i64::from(*length);
            let items = array.as_fixed_size_list().values();
            list(items, start, start + i64::from(*length))?
        }
        Struct(fields) => {
            let mut members = Vec::with_capacity(fields.len());
            for (field, member) in fields.iter().zip(array.as_struct().columns()) {
                members.push((field.name().into(), read(member, row, values_left)?));
            }
            Value::Object(members)
        }
        Map(..) => {
            let maps = array.as_map();
            let ends = maps.value_offsets();
            let entries = (ends[row] as usize..ends[row + 1] as usize).map(|entry| {
                let name = match read(maps.keys(), entry, values_left)? {
                    Value::Text(name) => name,
                    other => other.to_string().into(),
                };
                Ok((name, read(maps.values(), entry, values_left)?))
            });
            Value::Map(entries.collect::<Result<_, ValueError>>()?)
        }
        Dictionary(..) => {
            let array = array.as_ref();
            downcast_dictionary_array!(
                array => match array.key(row) {
                    Some(key) => read(array.values(), key, values_left)?,
                    None => Value::Null,
                },
                other => return Err(format!("cannot read Arrow type {other}").into())
            )
        }
        other => return Err(format!("cannot read Arrow type {other}").into()),
    })
}
