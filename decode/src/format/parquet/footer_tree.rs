//! The parts of a Parquet footer that reading needs, as a tree of Thrift values.
//!
//! The library's parser trusts the lengths of lists, and reads each field as the type that it expects,
//! whatever type is stored. So the footer is read here within bounds, and written again with only
//! the fields below, each in its proper type. The numbers are those of the format's `parquet.thrift`.

use thrift::protocol::{
    TCompactInputProtocol, TCompactOutputProtocol, TFieldIdentifier, TInputProtocol,
    TListIdentifier, TOutputProtocol, TStructIdentifier, TType,
};
use thrift::{ProtocolErrorKind, TConfiguration, new_protocol_error};

use Kind::{Binary, Bool, I8, I32, I64, List, Struct};

/// Room for a list is set aside before its items are read.
const MAX_LIST_ITEMS: usize = 1 << 18;

#[derive(Clone, Copy)]
enum Kind {
    Bool,
    I8,
    I32,
    I64,
    Binary,
    List(&'static Kind),
    Struct(&'static [(i16, Kind)]),
}

const EMPTY: Kind = Struct(&[]);
const TIME: Kind = Struct(&[
    (1, Bool),
    (2, Struct(&[(1, EMPTY), (2, EMPTY), (3, EMPTY)])),
]);
#[rustfmt::skip]
const LOGICAL_TYPE: Kind = Struct(&[
    (1, EMPTY), (2, EMPTY), (3, EMPTY), (4, EMPTY), (5, Struct(&[(1, I32), (2, I32)])), (6, EMPTY),
    (7, TIME), (8, TIME), (10, Struct(&[(1, I8), (2, Bool)])), (11, EMPTY), (12, EMPTY), (13, EMPTY),
    (14, EMPTY), (15, EMPTY), (16, Struct(&[(1, I8)])), (17, Struct(&[(1, Binary)])),
    (18, Struct(&[(1, Binary), (2, I32)])),
]);
#[rustfmt::skip]
const SCHEMA_ELEMENT: Kind = Struct(&[
    (1, I32), (2, I32), (3, I32), (NAME, Binary), (NUM_CHILDREN, I32), (CONVERTED_TYPE, I32), (7, I32), (8, I32), (9, I32),
    (LOGICAL, LOGICAL_TYPE),
]);
#[rustfmt::skip]
const COLUMN_METADATA: Kind = Struct(&[
    (1, I32), (2, List(&I32)), (3, List(&Binary)), (4, I32), (5, I64), (6, I64), (7, I64), (9, I64), (DICTIONARY_OFFSET, I64),
]);
const COLUMN_CHUNK: Kind = Struct(&[(1, Binary), (2, I64), (METADATA, COLUMN_METADATA)]);
const ROW_GROUP: Kind = Struct(&[(COLUMNS, List(&COLUMN_CHUNK)), (2, I64), (NUM_ROWS, I64)]);
const KEY_VALUE: Kind = Struct(&[(1, Binary), (2, Binary)]);
#[rustfmt::skip]
const FILE_METADATA: Kind = Struct(&[
    (1, I32), (SCHEMA, List(&SCHEMA_ELEMENT)), (NUM_ROWS, I64), (ROW_GROUPS, List(&ROW_GROUP)),
    (5, List(&KEY_VALUE)), (6, Binary),
]);

pub(super) const SCHEMA: i16 = 2;
/// Of the file, and of a row group.
pub(super) const NUM_ROWS: i16 = 3;
pub(super) const ROW_GROUPS: i16 = 4;
pub(super) const NAME: i16 = 4;
pub(super) const NUM_CHILDREN: i16 = 5;
pub(super) const CONVERTED_TYPE: i16 = 6;
pub(super) const LOGICAL: i16 = 10;
pub(super) const COLUMNS: i16 = 1;
pub(super) const METADATA: i16 = 3;
pub(super) const DICTIONARY_OFFSET: i16 = 11;

pub(super) enum Node {
    Bool(bool),
    I8(i8),
    I32(i32),
    I64(i64),
    Binary(Vec<u8>),
    List(TType, Vec<Node>),
    /// In the order of their ids, each at most once.
    Struct(Vec<(i16, Node)>),
}

impl Kind {
    fn stored_as(self) -> TType {
        match self {
            Bool => TType::Bool,
            I8 => TType::I08,
            I32 => TType::I32,
            I64 => TType::I64,
            Binary => TType::String,
            List(_) => TType::List,
            Struct(_) => TType::Struct,
        }
    }

    /// The recursion is as deep as the kinds above, whatever the input.
    fn read(self, input: &mut dyn TInputProtocol) -> thrift::Result<Node> {
        Ok(match self {
            Bool => Node::Bool(input.read_bool()?),
            I8 => Node::I8(input.read_i8()?),
            I32 => Node::I32(input.read_i32()?),
            I64 => Node::I64(input.read_i64()?),
            Binary => Node::Binary(input.read_bytes()?),
            List(item) => {
                let size = input.read_list_begin()?.size;
                let items = (0..size).map(|_| item.read(input));
                Node::List(item.stored_as(), items.collect::<Result<_, _>>()?)
            }
            Struct(known) => Node::Struct(read_fields(known, input)?),
        })
    }
}

fn read_fields(
    known: &[(i16, Kind)],
    input: &mut dyn TInputProtocol,
) -> thrift::Result<Vec<(i16, Node)>> {
    let mut fields = Vec::new();
    input.read_struct_begin()?;
    loop {
        let TFieldIdentifier { id, field_type, .. } = input.read_field_begin()?;
        let Some(id) = id.filter(|_| field_type != TType::Stop) else {
            break;
        };
        let Some((_, kind)) = known.iter().find(|(known, _)| *known == id) else {
            input.skip(field_type)?;
            continue;
        };
        match fields.binary_search_by_key(&id, |(id, _)| *id) {
            Err(index) if kind.stored_as() == field_type => {
                fields.insert(index, (id, kind.read(input)?))
            }
            _ => {
                let problem = "a field is repeated, or has another type";
                return Err(new_protocol_error(ProtocolErrorKind::InvalidData, problem));
            }
        }
    }
    input.read_struct_end()?;
    fields.shrink_to_fit();
    Ok(fields)
}

impl Node {
    pub(super) fn read_footer(bytes: &[u8]) -> thrift::Result<Self> {
        let bounds = TConfiguration::builder()
            .max_container_size(Some(bytes.len().min(MAX_LIST_ITEMS)))
            .max_string_size(Some(bytes.len()))
            .max_message_size(None)
            .max_frame_size(None);
        let mut input = TCompactInputProtocol::with_config(bytes, bounds.build()?);
        FILE_METADATA.read(&mut input)
    }

    pub(super) fn to_bytes(&self) -> thrift::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.write(&mut TCompactOutputProtocol::new(&mut bytes))?;
        Ok(bytes)
    }

    /// The items of a struct's list. One that is absent has none.
    pub(super) fn items(&self, id: i16) -> &[Self] {
        match self.field(id) {
            Some(Self::List(_, items)) => items,
            _ => &[],
        }
    }

    /// A struct's integer. One that is absent is 0.
    pub(super) fn integer(&self, id: i16) -> i64 {
        match self.field(id) {
            Some(Self::I32(number)) => (*number).into(),
            Some(Self::I64(number)) => *number,
            _ => 0,
        }
    }

    /// The length of a struct's text. One that is absent has none.
    pub(super) fn byte_len(&self, id: i16) -> usize {
        match self.field(id) {
            Some(Self::Binary(bytes)) => bytes.len(),
            _ => 0,
        }
    }

    /// The items of a struct's list, or the field itself if it is no list. One that is absent has none.
    pub(super) fn each_mut(&mut self, id: i16) -> &mut [Self] {
        let Self::Struct(fields) = self else {
            return &mut [];
        };
        match fields.iter_mut().find(|(own, _)| *own == id) {
            Some((_, Self::List(_, items))) => items,
            Some((_, field)) => std::slice::from_mut(field),
            None => &mut [],
        }
    }

    /// Returns whether the struct had the field, and it passed the test.
    pub(super) fn remove_if(&mut self, id: i16, test: impl Fn(&Self) -> bool) -> bool {
        let Self::Struct(fields) = self else {
            return false;
        };
        fields
            .extract_if(.., |(own, value)| *own == id && test(value))
            .count()
            > 0
    }

    fn field(&self, id: i16) -> Option<&Self> {
        let Self::Struct(fields) = self else {
            return None;
        };
        let (_, value) = fields.iter().find(|(own, _)| *own == id)?;
        Some(value)
    }

    fn stored_as(&self) -> TType {
        match self {
            Self::Bool(_) => TType::Bool,
            Self::I8(_) => TType::I08,
            Self::I32(_) => TType::I32,
            Self::I64(_) => TType::I64,
            Self::Binary(_) => TType::String,
            Self::List(..) => TType::List,
            Self::Struct(_) => TType::Struct,
        }
    }

    fn write(&self, output: &mut dyn TOutputProtocol) -> thrift::Result<()> {
        match self {
            Self::Bool(value) => output.write_bool(*value),
            Self::I8(value) => output.write_i8(*value),
            Self::I32(value) => output.write_i32(*value),
            Self::I64(value) => output.write_i64(*value),
            Self::Binary(bytes) => output.write_bytes(bytes),
            Self::List(item, items) => {
                output.write_list_begin(&TListIdentifier::new(*item, items.len() as i32))?;
                items.iter().try_for_each(|item| item.write(output))
            }
            Self::Struct(fields) => {
                output.write_struct_begin(&TStructIdentifier::new(""))?;
                for (id, value) in fields {
                    output.write_field_begin(&TFieldIdentifier {
                        name: None,
                        field_type: value.stored_as(),
                        id: Some(*id),
                    })?;
                    value.write(output)?;
                    output.write_field_end()?;
                }
                output.write_field_stop()?;
                output.write_struct_end()
            }
        }
    }
}
