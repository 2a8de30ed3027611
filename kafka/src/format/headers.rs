//! A record's headers, in a batch or in a column. Their names may repeat, and a value may be null.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BinaryBuilder, ListArray, StringBuilder, StructArray,
};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::{DataType, Field, Fields};
use memwal_decode::Value;

const NULL_LENGTH: u32 = u32::MAX;

type Header<'a> = (&'a str, Option<&'a [u8]>);

#[derive(Clone, Copy, Debug)]
pub(crate) enum Headers<'a> {
    /// What [`pack`] has written.
    Packed(&'a [u8]),
    /// A row of a column of [`column_type`].
    Stored(&'a ListArray, usize),
}

impl<'a> Headers<'a> {
    pub(crate) const NONE: Self = Self::Packed(&[]);

    pub(crate) fn iter(self) -> impl Iterator<Item = Header<'a>> {
        let (mut rest, stored) = match self {
            Self::Packed(bytes) => (bytes, None),
            Self::Stored(lists, row) => (&[][..], stored(lists, row)),
        };
        let packed = std::iter::from_fn(move || {
            let name = std::str::from_utf8(unpack(&mut rest)??).ok()?;
            Some((name, unpack(&mut rest)?))
        });
        packed.chain(stored.into_iter().flatten())
    }

    /// The value of the last header of this name.
    pub(crate) fn get(self, wanted: &str) -> Option<&'a [u8]> {
        if matches!(self, Self::Packed([])) {
            return None;
        }
        self.iter().filter(|(name, _)| *name == wanted).last()?.1
    }

    /// A value for a column of [`column_type`].
    pub(crate) fn to_value(self) -> Value<'a> {
        let entry = |(name, value): Header<'a>| {
            let value = value.map_or(Value::Null, |bytes| Value::Bytes(bytes.into()));
            Value::Object(vec![
                ("key".into(), Value::Text(name.into())),
                ("value".into(), value),
            ])
        };
        Value::List(self.iter().map(entry).collect())
    }
}

/// Appends a header, as its name and its value, each after its length.
pub(crate) fn pack(packed: &mut Vec<u8>, name: &str, value: Option<&[u8]>) {
    for bytes in [Some(name.as_bytes()), value] {
        let length = bytes.map_or(NULL_LENGTH, |bytes| bytes.len() as u32);
        packed.extend(length.to_le_bytes());
        packed.extend_from_slice(bytes.unwrap_or_default());
    }
}

fn unpack<'a>(packed: &mut &'a [u8]) -> Option<Option<&'a [u8]>> {
    match u32::from_le_bytes(packed.split_off(..4)?.try_into().ok()?) {
        NULL_LENGTH => Some(None),
        length => packed.split_off(..length as usize).map(Some),
    }
}

fn stored(lists: &ListArray, row: usize) -> Option<impl Iterator<Item = Header<'_>>> {
    let entries = lists.values().as_struct_opt()?;
    let names = entries.column_by_name("key")?.as_string_opt::<i32>()?;
    let values = entries.column_by_name("value")?.as_binary_opt::<i32>()?;
    let offsets = lists.value_offsets();
    let header = move |at: usize| {
        (
            names.value(at),
            values.is_valid(at).then(|| values.value(at)),
        )
    };
    Some((offsets[row] as usize..offsets[row + 1] as usize).map(header))
}

fn entry_fields() -> Fields {
    vec![
        Field::new("key", DataType::Utf8, true),
        Field::new("value", DataType::Binary, true),
    ]
    .into()
}

fn entry() -> Arc<Field> {
    Field::new_list_field(DataType::Struct(entry_fields()), true).into()
}

pub(crate) fn column_type() -> DataType {
    DataType::List(entry())
}

pub(crate) fn to_column<'a>(rows: impl Iterator<Item = Headers<'a>>) -> ArrayRef {
    let (mut names, mut values, mut lengths) =
        (StringBuilder::new(), BinaryBuilder::new(), Vec::new());
    for headers in rows {
        for (name, value) in headers.iter() {
            names.append_value(name);
            values.append_option(value);
        }
        lengths.push(headers.iter().count());
    }
    let members: Vec<ArrayRef> = vec![Arc::new(names.finish()), Arc::new(values.finish())];
    let entries = Arc::new(StructArray::new(entry_fields(), members, None));
    Arc::new(ListArray::new(
        entry(),
        OffsetBuffer::from_lengths(lengths),
        entries,
        None,
    ))
}
