//! Brings rows from one version or form of a table's columns to another. There is no I/O here.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, FixedSizeListArray, GenericListArray, LargeBinaryArray, MapArray,
    OffsetSizeTrait, RecordBatch, RecordBatchOptions, StringArray, StructArray, new_null_array,
};
use arrow::compute::{CastOptions, cast, cast_with_options};
use arrow::datatypes::{
    ArrowPrimitiveType, DataType, Field, FieldRef, Fields, Int64Type, SchemaRef, UInt64Type,
};
use lance_arrow::json::{decode_json, encode_json, is_json_field};
use lance_core::datatypes::LANCE_FIELD_ID_KEY;
use memwal_decode::convert_column;
use memwal_schema::{is_converted, is_json, is_lance_json, widens};

use crate::layout::TOMBSTONE;
use crate::{Error, Result};

/// Brings rows to `wanted`. Fields are matched by id where both have one, and otherwise by name.
pub fn conform(batch: &RecordBatch, wanted: &SchemaRef) -> Result<RecordBatch> {
    let columns = conform_columns(batch, wanted.fields())?;
    new_batch(wanted.clone(), columns, batch.num_rows())
}

/// Unlike [`RecordBatch::try_new`], this allows rows without columns.
pub(crate) fn new_batch(
    schema: SchemaRef,
    columns: Vec<ArrayRef>,
    rows: usize,
) -> Result<RecordBatch> {
    let options = RecordBatchOptions::new().with_row_count(Some(rows));
    RecordBatch::try_new_with_options(schema, columns, &options).map_err(Error::from)
}

/// One column of [`conform`]'s result. `None` if the rows lack it.
pub fn conform_column(batch: &RecordBatch, wanted: &Field) -> Result<Option<ArrayRef>> {
    let fields = batch.schema_ref().fields();
    match fields.iter().position(|field| is_same(field, wanted)) {
        Some(position) => {
            conform_array(&fields[position], batch.column(position), wanted).map(Some)
        }
        None => Ok(None),
    }
}

pub(crate) fn conform_columns(batch: &RecordBatch, wanted: &[FieldRef]) -> Result<Vec<ArrayRef>> {
    let fields = batch.schema_ref().fields();
    conform_members(fields, batch.columns(), wanted, batch.num_rows())
}

/// Picks the `wanted` fields from `arrays`. One that was added since is null, and one that was
/// dropped since is left out.
fn conform_members(
    fields: &Fields,
    arrays: &[ArrayRef],
    wanted: &[FieldRef],
    rows: usize,
) -> Result<Vec<ArrayRef>> {
    let pick = |(index, wanted): (usize, &FieldRef)| {
        let found = match fields.get(index) {
            Some(in_place) if is_same(in_place, wanted) => Some(index),
            _ => fields.iter().position(|field| is_same(field, wanted)),
        };
        match found {
            Some(found) => conform_array(&fields[found], &arrays[found], wanted),
            None => Ok(new_null_array(wanted.data_type(), rows)),
        }
    };
    wanted.iter().enumerate().map(pick).collect()
}

/// The id identifies a field across renames. A generation's `_tombstone` has an id that the base
/// table may give to a later column.
pub(crate) fn is_same(field: &Field, wanted: &Field) -> bool {
    match [field, wanted].map(|field| field.metadata().get(LANCE_FIELD_ID_KEY)) {
        [Some(id), Some(wanted_id)] => id == wanted_id && field.name() != TOMBSTONE,
        _ => field.name() == wanted.name(),
    }
}

/// `field` describes `array`.
pub fn conform_array(field: &Field, array: &ArrayRef, wanted: &Field) -> Result<ArrayRef> {
    use DataType::*;
    Ok(match (array.data_type(), wanted.data_type()) {
        _ if std::ptr::eq(field, wanted) => array.clone(),
        (LargeBinary, Utf8) if is_lance_json(wanted) => {
            let documents = array.as_binary::<i64>().iter();
            Arc::new(StringArray::from_iter(
                documents.map(|binary| binary.map(decode_json)),
            ))
        }
        (Utf8, LargeBinary) if is_json_field(wanted) => {
            let encoded = array
                .as_string::<i32>()
                .iter()
                .map(|text| text.map(encode_json).transpose());
            let encoded: std::result::Result<LargeBinaryArray, _> = encoded.collect();
            Arc::new(encoded.map_err(|error| Error::Invalid(error.to_string()))?)
        }
        _ if is_conversion(field, wanted) => convert_column(array, field, wanted)
            .map_err(|error| Error::Conflict(error.to_string()))?,
        (from, to) if from == to => array.clone(),
        (Struct(from), Struct(to)) => {
            let members = conform_members(from, array.as_struct().columns(), to, array.len())?;
            let nulls = array.nulls().cloned();
            Arc::new(StructArray::try_new(to.clone(), members, nulls)?)
        }
        (List(own), List(item)) => conform_list(own, array.as_list::<i32>(), item)?,
        (LargeList(own), LargeList(item)) => conform_list(own, array.as_list::<i64>(), item)?,
        (Map(own, _), Map(entries, is_sorted)) => {
            let maps = array.as_map();
            let pairs = conform_array(own, &(Arc::new(maps.entries().clone()) as _), entries)?;
            let (offsets, nulls) = (maps.offsets().clone(), maps.nulls().cloned());
            Arc::new(MapArray::try_new(
                entries.clone(),
                offsets,
                pairs.as_struct().clone(),
                nulls,
                *is_sorted,
            )?)
        }
        (FixedSizeList(own, length), FixedSizeList(item, same)) if length == same => {
            let items = conform_array(own, array.as_fixed_size_list().values(), item)?;
            let (item, nulls) = (item.clone(), array.nulls().cloned());
            Arc::new(FixedSizeListArray::try_new(item, *length, items, nulls)?)
        }
        (FixedSizeList(own, _), List(item)) => {
            conform_list(own, cast(array, &List(own.clone()))?.as_list::<i32>(), item)?
        }
        (from, to) if from.equals_datatype(to) => cast(array, to)?,
        (from, to) if widens(from, to) => cast_wider(array, wanted)?,
        (from, to) if is_converted(wanted) && from.is_numeric() && to.is_numeric() => {
            convert_column(array, field, wanted)
                .map_err(|error| Error::Conflict(error.to_string()))?
        }
        (from, to) => {
            let name = wanted.name();
            return Err(Error::Conflict(format!(
                "`{name}` is {to}, but these rows have {from}"
            )));
        }
    })
}

/// Whether the values must be changed to text or from text.
pub(crate) fn is_conversion(field: &Field, wanted: &Field) -> bool {
    let texts = [field, wanted].map(|field| field.data_type().is_string());
    match texts {
        [false, false] => false,
        [true, true]
            if field.data_type() == wanted.data_type() && is_json(field) == is_json(wanted) =>
        {
            false
        }
        _ => is_converted(wanted),
    }
}

fn conform_list<O: OffsetSizeTrait>(
    own: &Field,
    list: &GenericListArray<O>,
    item: &FieldRef,
) -> Result<ArrayRef> {
    let items = conform_array(own, list.values(), item)?;
    let (offsets, nulls) = (list.offsets().clone(), list.nulls().cloned());
    let list = GenericListArray::try_new(item.clone(), offsets, items, nulls)?;
    Ok(Arc::new(list))
}

/// Fails rather than round an integer, or lose a time that a finer unit cannot reach.
fn cast_wider(array: &ArrayRef, wanted: &Field) -> Result<ArrayRef> {
    let rounded = match (array.data_type(), wanted.data_type()) {
        (DataType::Int64, DataType::Float64) => first_rounded::<Int64Type>(array),
        (DataType::UInt64, DataType::Float64) => first_rounded::<UInt64Type>(array),
        _ => None,
    };
    match rounded {
        Some(number) => Err(Error::Conflict(format!(
            "`{}` holds {number}, which float64 would round",
            wanted.name()
        ))),
        None => {
            let exact = CastOptions {
                safe: false,
                ..CastOptions::default()
            };
            let out_of_range = |_| {
                Error::Conflict(format!(
                    "`{}` holds a value out of its range",
                    wanted.name()
                ))
            };
            cast_with_options(array, wanted.data_type(), &exact).map_err(out_of_range)
        }
    }
}

/// The first of these integers that a float64 cannot hold exactly.
fn first_rounded<T: ArrowPrimitiveType<Native: Into<i128>>>(array: &ArrayRef) -> Option<i128> {
    let numbers = array.as_primitive::<T>().iter().flatten();
    let is_rounded = |number: &i128| *number as f64 as i128 != *number;
    numbers.map(Into::<i128>::into).find(is_rounded)
}
