//! The cells of a blob column that hold their own bytes.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, StructArray, UInt8Array, new_null_array};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, FieldRef};
use arrow::error::ArrowError;
use memwal_schema::{blob_field, is_blob};

use crate::Value;
use crate::error::ValueError;

/// Lance's kind of blob whose bytes are in its cell.
const INLINE: u8 = 0;

/// Takes binary values, and shares their bytes.
pub fn blob_cells(bytes: &ArrayRef) -> Result<ArrayRef, ArrowError> {
    let DataType::Struct(members) = blob_field("").data_type().clone() else {
        unreachable!("a blob is a struct");
    };
    let data = cast(bytes, &DataType::LargeBinary)?;
    let column = |member: &FieldRef| match member.name().as_str() {
        "kind" => Arc::new(UInt8Array::from_value(INLINE, data.len())),
        "data" => data.clone(),
        _ => new_null_array(member.data_type(), data.len()),
    };
    let columns = members.iter().map(column).collect();
    Ok(Arc::new(StructArray::try_new(
        members,
        columns,
        data.logical_nulls(),
    )?))
}

/// The values of an Arrow column as binary ones, if each is its own bytes or null.
pub(super) fn own_bytes<'a>(field: &Field, cells: &'a ArrayRef) -> Option<&'a ArrayRef> {
    let data = match cells.as_struct_opt() {
        Some(blobs) if is_blob(field) => blobs.column_by_name("data")?,
        _ => cells,
    };
    let is_binary = matches!(data.data_type(), DataType::Binary | DataType::LargeBinary);
    (is_binary && data.nulls() == cells.nulls()).then_some(data)
}

/// A cell of one of Lance's structs for a blob. A server that followed a URI would read whatever a client names.
pub(super) fn read(blobs: &StructArray, row: usize) -> Result<Value<'_>, ValueError> {
    let data = blobs
        .column_by_name("data")
        .and_then(|data| data.as_binary_opt::<i64>());
    match data.filter(|data| data.is_valid(row)) {
        Some(data) => Ok(Value::Bytes(data.value(row).into())),
        None => Err("a blob must come as its bytes, not as a URI or a description".into()),
    }
}
