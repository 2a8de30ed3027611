//! Confluent's wire format: the id of a registered schema, then the payload.

mod avro;
mod connect;
mod connect_type;
mod extended_json;
mod infinity;
mod json_schema;
mod protobuf;
mod protobuf_imports;
#[cfg(test)]
mod tests;

use std::fmt;

use arrow::datatypes::{DataType, Field, Fields};
use memwal_schema::{decimal_type, json_field, map_field};
use uuid::Uuid;

use crate::{Limits, Value, parse_json};

pub use connect::{ConnectRecord, ConnectRow, ConnectSchemas};
pub use extended_json::parse_extended_json;
pub use infinity::{finite_date, spelled_infinity};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum SchemaId {
    Number(u32),
    Guid(Uuid),
}

/// The encoded part of a key or a value.
#[derive(Clone, Copy, Debug)]
pub struct Payload<'a> {
    /// Protobuf's message indexes, if they came in a header. Otherwise `bytes` starts with them.
    indexes: Option<&'a [u8]>,
    bytes: &'a [u8],
}

impl<'a> From<&'a [u8]> for Payload<'a> {
    fn from(bytes: &'a [u8]) -> Self {
        let indexes = None;
        Self { indexes, bytes }
    }
}

impl fmt::Display for SchemaId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => number.fmt(f),
            Self::Guid(guid) => guid.fmt(f),
        }
    }
}

/// The schema id and the payload, or `None` if the bytes are not in the wire format. The id is in
/// `header`, the record's header for it, or else at the start of `bytes`.
pub fn split_schema_id<'a>(
    bytes: &'a [u8],
    header: Option<&'a [u8]>,
) -> Option<(SchemaId, Payload<'a>)> {
    let (id, rest) = match header.unwrap_or(bytes) {
        [0, rest @ ..] => {
            let (number, rest) = rest.split_first_chunk()?;
            (SchemaId::Number(u32::from_be_bytes(*number)), rest)
        }
        [1, rest @ ..] if header.is_some() => {
            let (guid, rest) = rest.split_first_chunk()?;
            (SchemaId::Guid(Uuid::from_bytes(*guid)), rest)
        }
        _ => return None,
    };
    let indexes = Some(rest);
    Some((
        id,
        header.map_or(rest.into(), |_| Payload { indexes, bytes }),
    ))
}

/// The schema that a producer wrote its messages with.
#[derive(Debug)]
pub struct WriterSchema(Kind);

#[derive(Debug)]
enum Kind {
    Json(Fields),
    Avro(Box<avro::Avro>, connect_type::Type),
    Protobuf(protobuf::Protobuf),
}

impl WriterSchema {
    /// `schema_type` is the registry's. `references` are the names and texts of all schemas that
    /// this one needs, directly or not.
    pub fn new(
        schema_type: &str,
        text: &str,
        references: &[(String, String)],
    ) -> Result<Self, String> {
        Ok(Self(match schema_type {
            "AVRO" => Kind::Avro(
                avro::Avro::new(text, references)?.into(),
                connect_type::Type::of_avro(text),
            ),
            "PROTOBUF" => Kind::Protobuf(protobuf::Protobuf::new(text, references)?),
            "JSON" => Kind::Json(json_schema::fields(text, references)),
            other => return Err(format!("its type is {other}")),
        }))
    }

    pub fn decode<'a>(
        &'a self,
        payload: Payload<'a>,
        limits: &Limits,
    ) -> Result<Value<'a>, String> {
        match &self.0 {
            Kind::Json(_) => parse_json(payload.bytes, limits).map_err(|error| error.to_string()),
            Kind::Avro(avro, _) => avro
                .decode(payload.bytes, limits)
                .map_err(|why| format!("invalid Avro: {why}")),
            Kind::Protobuf(protobuf) => protobuf
                .decode(payload)
                .map_err(|why| format!("invalid Protobuf: {why}")),
        }
    }

    fn connect_type(&self) -> Option<&connect_type::Type> {
        match &self.0 {
            Kind::Avro(_, connect_type) => Some(connect_type),
            _ => None,
        }
    }

    /// The fields of a row of the type of `payload`, for [`crate::Inference::expect`].
    pub fn fields(&self, payload: Payload<'_>) -> Fields {
        match &self.0 {
            Kind::Json(fields) => fields.clone(),
            Kind::Avro(avro, _) => members_of(avro.field()),
            Kind::Protobuf(protobuf) => protobuf.field(payload).map(members_of).unwrap_or_default(),
        }
    }
}

fn members_of(record: Field) -> Fields {
    match record.data_type() {
        DataType::Struct(members) => members.clone(),
        _ => Fields::empty(),
    }
}

/// A field that is still to be named.
fn unnamed(data_type: DataType) -> Field {
    Field::new("item", data_type, true)
}

/// For a value that no other column type describes.
fn anything() -> Field {
    json_field("item")
}

fn list_of(item: Field) -> Field {
    unnamed(DataType::List(item.into()))
}

fn map_of(key: Field, value: Field) -> Field {
    map_field("item", key, value)
}

fn record_of(members: impl Iterator<Item = (String, Field)>) -> Field {
    unnamed(DataType::Struct(
        members.map(|(name, field)| field.with_name(name)).collect(),
    ))
}

/// Only text holds more than 76 digits.
fn decimal_of(precision: i64, scale: i64) -> Field {
    let digits = precision
        .max(scale)
        .try_into()
        .ok()
        .zip(scale.try_into().ok());
    let decimal = digits.and_then(|(precision, scale)| decimal_type(precision, scale));
    unnamed(decimal.unwrap_or(DataType::Utf8))
}

/// A schema can name a type twice at every level, so its expansion needs a bound.
const MAX_RECORDS: usize = 1024;

/// The zigzag integer of both Avro and the wire format's message indexes.
fn read_zigzag(bytes: &mut &[u8]) -> Result<i64, String> {
    let raw =
        prost::encoding::decode_varint(bytes).map_err(|_| "a number is cut short or too long")?;
    Ok((raw >> 1) as i64 ^ -((raw & 1) as i64))
}
