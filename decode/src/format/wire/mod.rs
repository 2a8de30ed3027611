//! Confluent's wire format: a zero byte, the id of a registered schema, then the payload.

mod avro;
mod connect;
mod connect_type;
mod protobuf;
#[cfg(test)]
mod tests;

use crate::{Limits, Value, parse_json};

pub use connect::{ConnectRecord, ConnectRow};

/// The schema id and the payload, or `None` if the bytes are not in the wire format.
pub fn split_wire_header(message: &[u8]) -> Option<(u32, &[u8])> {
    let (id, payload) = message.strip_prefix(&[0])?.split_first_chunk()?;
    Some((u32::from_be_bytes(*id), payload))
}

/// The schema that a producer wrote its messages with.
#[derive(Debug)]
pub struct WriterSchema(Kind);

#[derive(Debug)]
enum Kind {
    Json,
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
            "JSON" => Kind::Json,
            other => return Err(format!("its type is {other}")),
        }))
    }

    pub fn decode<'a>(&'a self, payload: &'a [u8], limits: &Limits) -> Result<Value<'a>, String> {
        match &self.0 {
            Kind::Json => parse_json(payload, limits).map_err(|error| error.to_string()),
            Kind::Avro(avro, _) => avro
                .decode(payload, limits)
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

    /// A row of the type of `payload` with a value in every field, for [`crate::Inference::expect`].
    pub fn sample(&self, payload: &[u8]) -> Value<'_> {
        match &self.0 {
            Kind::Json => Value::Null,
            Kind::Avro(avro, _) => avro.sample(),
            Kind::Protobuf(protobuf) => protobuf.sample(payload),
        }
    }
}

/// Stands for a value that no column type describes. Its column is `json`.
const ANYTHING: Value<'static> = Value::Map(Vec::new());

/// A schema can name a type twice at every level, so its expansion needs a bound.
const MAX_SAMPLE_RECORDS: usize = 1024;

/// The zigzag integer of both Avro and the wire format's message indexes.
fn read_zigzag(bytes: &mut &[u8]) -> Result<i64, String> {
    let raw =
        prost::encoding::decode_varint(bytes).map_err(|_| "a number is cut short or too long")?;
    Ok((raw >> 1) as i64 ^ -((raw & 1) as i64))
}
