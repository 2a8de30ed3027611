//! Finds and replaces the blobs of some rows, also within structs and lists. There is no I/O here.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, GenericListArray, LargeBinaryArray, OffsetSizeTrait, RecordBatch,
    StructArray,
};
use arrow::buffer::{Buffer, OffsetBuffer};
use arrow::datatypes::{DataType, Field, FieldRef, Fields, Schema};
use lance_arrow::list::ListArrayExt;
use lance_arrow::r#struct::StructArrayExt;
use memwal_schema::{children, contains, is_any_blob};

use crate::conform::new_batch;
use crate::{Error, Result};

type Change<'a> = &'a mut dyn FnMut(&Field, &ArrayRef) -> Result<ArrayRef>;

/// Each blob field of `columns` with its cells, in schema order. The rows have those columns, in any form.
pub(super) fn find(columns: &Fields, rows: &RecordBatch) -> Result<Vec<(Field, ArrayRef)>> {
    let mut found = Vec::new();
    let mut note = |field: &Field, cells: &ArrayRef| {
        found.push((field.clone(), cells.clone()));
        Ok(cells.clone())
    };
    change_members(
        columns,
        rows.schema_ref().fields(),
        rows.columns(),
        &mut note,
    )?;
    Ok(found)
}

/// The rows, with `cells` in the place of those that [`find`] gave.
pub(super) fn replace(
    columns: &Fields,
    rows: &RecordBatch,
    cells: Vec<ArrayRef>,
) -> Result<RecordBatch> {
    let mut cells = cells.into_iter();
    let mut next = |_: &Field, old: &ArrayRef| Ok(cells.next().unwrap_or_else(|| old.clone()));
    let own = rows.schema_ref().fields();
    let (fields, arrays) = change_members(columns, own, rows.columns(), &mut next)?;
    new_batch(Schema::new(fields).into(), arrays, rows.num_rows())
}

/// A column in any form, with an empty value for each blob that is not null.
pub fn emptied(column: &Field, cells: &ArrayRef) -> Result<ArrayRef> {
    change(column, cells, &mut |_, cells| {
        let (offsets, nulls) = (
            OffsetBuffer::new_zeroed(cells.len()),
            cells.nulls().cloned(),
        );
        Ok(Arc::new(LargeBinaryArray::new(
            offsets,
            Buffer::default(),
            nulls,
        )))
    })
}

fn change(field: &Field, cells: &ArrayRef, each: Change<'_>) -> Result<ArrayRef> {
    match (cells.data_type(), children(field)) {
        _ if is_any_blob(field) => each(field, cells),
        _ if !contains(field, is_any_blob) => Ok(cells.clone()),
        (DataType::Struct(own), members) => {
            // What lies under a null need not be a blob at all.
            let structs = cells.as_struct().pushdown_nulls()?;
            let (fields, arrays) = change_members(members, own, structs.columns(), each)?;
            let nulls = cells.nulls().cloned();
            Ok(Arc::new(StructArray::try_new(fields, arrays, nulls)?))
        }
        (DataType::List(own), [item]) => change_items(item, own, cells.as_list::<i32>(), each),
        (DataType::LargeList(own), [item]) => change_items(item, own, cells.as_list::<i64>(), each),
        (other, _) => Err(Error::Invalid(format!("a blob cannot be within {other}"))),
    }
}

fn change_members(
    members: &[FieldRef],
    own: &Fields,
    arrays: &[ArrayRef],
    each: Change<'_>,
) -> Result<(Fields, Vec<ArrayRef>)> {
    let (mut fields, mut changed) = (Vec::new(), Vec::new());
    for (own, cells) in own.iter().zip(arrays) {
        let cells = match members.iter().find(|member| member.name() == own.name()) {
            Some(member) => change(member, cells, each)?,
            None => cells.clone(),
        };
        fields.push(retyped(own, &cells));
        changed.push(cells);
    }
    Ok((fields.into(), changed))
}

/// Only the items of these rows count: a slice of a list still has those of the whole.
fn change_items<O: OffsetSizeTrait>(
    item: &Field,
    own: &Field,
    lists: &GenericListArray<O>,
    each: Change<'_>,
) -> Result<ArrayRef> {
    let lists = lists.filter_garbage_nulls();
    let items = change(item, &lists.trimmed_values(), each)?;
    let offsets = OffsetBuffer::<O>::from_lengths(lists.offsets().lengths());
    let (own, nulls) = (retyped(own, &items), lists.nulls().cloned());
    Ok(Arc::new(GenericListArray::try_new(
        own, offsets, items, nulls,
    )?))
}

fn retyped(field: &Field, cells: &ArrayRef) -> FieldRef {
    field
        .clone()
        .with_data_type(cells.data_type().clone())
        .into()
}
