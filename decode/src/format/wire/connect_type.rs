//! Kafka Connect's types, as Debezium's events carry them.
//!
//! A date is a bare number there and a decimal is bare bytes. Only the schema says so: the one in a
//! JSON message's envelope, or the `connect.*` properties of an Avro schema.

use std::borrow::Cow;
use std::collections::HashMap;

use arrow::datatypes::i256;
use serde_json::Value as Json;

use super::avro::decimal_value;
use super::{ANYTHING, MAX_SAMPLE_RECORDS};
use crate::Value;
use crate::value::{scalar, scaled_text};

pub(super) type Fields<'a> = Vec<(Cow<'a, str>, Value<'a>)>;

#[derive(Clone, Debug, Default)]
pub(super) enum Type {
    /// No schema describes it.
    #[default]
    Unknown,
    Bool,
    Int,
    Float32,
    Float64,
    Text,
    Bytes,
    /// Bytes too, but Debezium has no placeholder for them.
    Bits,
    Json,
    Date,
    /// A count of units, each of this many nanoseconds.
    Time(i64),
    /// A count of units, each of this many nanoseconds.
    Timestamp(i64),
    /// A date, time or timestamp that is already text, with a value of its kind.
    Spelled(Value<'static>),
    Decimal {
        scale: Option<i8>,
    },
    /// Its scale differs from value to value, so only its text holds them all.
    VariableDecimal,
    List(Box<Type>),
    Map,
    Struct(Vec<(String, Type)>),
}

impl Type {
    /// `base` and `name` are Connect's; `scale` is a decimal's.
    fn scalar(base: &str, name: &str, scale: Option<&str>) -> Self {
        let logical = name
            .strip_prefix("io.debezium.")
            .or(name.strip_prefix("org.apache.kafka.connect."));
        match (logical.unwrap_or_default(), base) {
            ("time.Date" | "data.Date", _) => Self::Date,
            ("time.Time" | "data.Time", _) => Self::Time(1_000_000),
            ("time.MicroTime", _) => Self::Time(1_000),
            ("time.NanoTime", _) => Self::Time(1),
            ("time.Timestamp" | "data.Timestamp", _) => Self::Timestamp(1_000_000),
            ("time.MicroTimestamp", _) => Self::Timestamp(1_000),
            ("time.NanoTimestamp", _) => Self::Timestamp(1),
            ("time.ZonedTimestamp" | "time.IsoTimestamp", _) => {
                Self::Spelled(Value::Timestamp { nanos: 0 })
            }
            ("time.IsoDate", _) => Self::Spelled(Value::Date { days: 0 }),
            ("time.IsoTime", _) => Self::Spelled(Value::Time { nanos: 0 }),
            ("data.Decimal", _) => Self::Decimal {
                scale: scale.and_then(|scale| scale.parse().ok()),
            },
            ("data.VariableScaleDecimal", _) => Self::VariableDecimal,
            ("data.Bits", _) => Self::Bits,
            ("data.Json", _) => Self::Json,
            (_, "boolean") => Self::Bool,
            (_, "int8" | "int16" | "int32" | "int64" | "int" | "long") => Self::Int,
            (_, "float" | "float32") => Self::Float32,
            (_, "double" | "float64") => Self::Float64,
            (_, "string" | "enum") => Self::Text,
            (_, "bytes") => Self::Bytes,
            (_, "map") => Self::Map,
            _ => Self::Unknown,
        }
    }

    pub(super) fn of_connect(schema: &Value<'_>) -> Self {
        let scale = member(member(schema, "parameters"), "scale").as_text();
        let field =
            |field: &Value<'_>| (text_of(field, "field").to_owned(), Self::of_connect(field));
        let base = text_of(schema, "type");
        match (Self::scalar(base, text_of(schema, "name"), scale), base) {
            (Self::Unknown, "struct") => {
                Self::Struct(items(member(schema, "fields")).iter().map(field).collect())
            }
            (Self::Unknown, "array") => {
                Self::List(Self::of_connect(member(schema, "items")).into())
            }
            (scalar, _) => scalar,
        }
    }

    /// From the text of an Avro schema.
    pub(super) fn of_avro(text: &str) -> Self {
        let schema = serde_json::from_str(text).unwrap_or_default();
        let (mut named, mut records_left) = (HashMap::new(), MAX_SAMPLE_RECORDS);
        Self::of_avro_part(&schema, &mut named, &mut records_left, &mut Vec::new())
    }

    fn of_avro_part<'s>(
        schema: &'s Json,
        named: &mut HashMap<&'s str, &'s Json>,
        records_left: &mut usize,
        within: &mut Vec<&'s str>,
    ) -> Self {
        let text = |name: &str| schema[name].as_str().unwrap_or_default();
        let unqualified = |name: &'s str| name.rsplit('.').next().unwrap_or(name);
        if let Some(branches) = schema.as_array() {
            let mut others = branches.iter().filter(|branch| *branch != "null");
            return match (others.next(), others.next()) {
                (Some(only), None) => Self::of_avro_part(only, named, records_left, within),
                _ => Self::Unknown,
            };
        }
        if let Some(name) = schema.as_str()
            && let Some(record) = named.get(unqualified(name))
        {
            return Self::of_avro_part(record, named, records_left, within);
        }
        let base = schema.as_str().unwrap_or(text("type"));
        let name = unqualified(schema["name"].as_str().unwrap_or_default());
        if base == "record" {
            named.insert(name, schema);
        }
        let scale = schema["connect.parameters"]["scale"]
            .as_str()
            .map_or_else(|| schema["scale"].to_string(), String::from);
        match (Self::scalar(base, text("connect.name"), Some(&scale)), base) {
            (Self::Unknown, "array") => {
                Self::List(Self::of_avro_part(&schema["items"], named, records_left, within).into())
            }
            (Self::Unknown, "record")
                if *records_left > 0 && within.len() < 32 && !within.contains(&name) =>
            {
                *records_left -= 1;
                within.push(name);
                let mut members = Vec::new();
                for field in schema["fields"].as_array().into_iter().flatten() {
                    let name = field["name"].as_str().unwrap_or_default().to_owned();
                    let member = Self::of_avro_part(&field["type"], named, records_left, within);
                    members.push((name, member));
                }
                within.pop();
                Self::Struct(members)
            }
            // Avro's own logical types are decoded already.
            (Self::Int | Self::Bytes, _) if schema["logicalType"].is_string() => Self::Unknown,
            (scalar, _) => scalar,
        }
    }

    /// The type of a struct's member. It is looked for at `position` first.
    pub(super) fn member(&self, name: &str, position: usize) -> Option<&Self> {
        let Self::Struct(members) = self else {
            return None;
        };
        let mut candidates = members.get(position).into_iter().chain(members);
        let (_, found) = candidates.find(|(member, _)| member == name)?;
        Some(found)
    }

    pub(super) fn read_fields<'a>(&self, fields: Fields<'a>) -> Result<Fields<'a>, String> {
        let read = |(position, (name, value)): (usize, (Cow<'a, str>, Value<'a>))| {
            let member = self.member(&name, position).unwrap_or(&Self::Unknown);
            match member.read(value) {
                Ok(value) => Ok((name, value)),
                Err(problem) => Err(format!("column `{name}`: {problem}")),
            }
        };
        fields.into_iter().enumerate().map(read).collect()
    }

    /// A value that does not look like its type is passed on, for its column to accept or reject.
    fn read<'a>(&self, value: Value<'a>) -> Result<Value<'a>, String> {
        let count = || match value {
            Value::Number(_) | Value::Int(_) => i64::try_from(scalar::exact(&value, 0)?).ok(),
            _ => None,
        };
        let typed: Option<Value<'a>> = match (self, &value) {
            (Self::Date, _) => count().map(|days: i64| Value::Date { days }),
            (Self::Time(unit_nanos), _) => count().map(|units: i64| Value::Time {
                nanos: units.saturating_mul(*unit_nanos),
            }),
            (Self::Timestamp(unit_nanos), _) => count().map(|units: i64| Value::Timestamp {
                nanos: i128::from(units) * i128::from(*unit_nanos),
            }),
            (Self::Float32, _) => scalar::float32(&value).map(Value::Float32),
            (Self::Float64, _) => scalar::float64(&value).map(Value::Float64),
            (Self::Bytes | Self::Bits, Value::Quoted(_)) => {
                Some(Value::Bytes(bytes_of(&value)?.into_owned().into()))
            }
            (Self::Decimal { scale }, Value::Quoted(_) | Value::Bytes(_)) => {
                let scale = scale.ok_or("its schema gives the decimal no scale")?;
                Some(decimal_value(&bytes_of(&value)?, scale.into())?)
            }
            (Self::VariableDecimal, Value::Object(_)) => Some(variable_decimal(&value)?),
            (Self::Unknown, Value::Object(fields)) if is_variable_decimal(fields) => {
                variable_decimal(&value).ok()
            }
            _ => None,
        };
        Ok(match (typed, self, value) {
            (Some(typed), ..) => typed,
            (_, Self::Text | Self::Json, Value::Quoted(text)) => Value::Text(text),
            // ISO dates and times end with a `Z` that only a timestamp may have.
            (
                _,
                Self::Spelled(Value::Date { .. } | Value::Time { .. }),
                Value::Quoted(text) | Value::Text(text),
            ) => Value::Text(text.trim_end_matches('Z').to_owned().into()),
            (_, Self::List(item), Value::List(values)) => {
                let values = values.into_iter().map(|value| item.read(value));
                Value::List(values.collect::<Result<_, _>>()?)
            }
            (_, Self::Struct(_), Value::Object(fields)) => Value::Object(self.read_fields(fields)?),
            (.., value) => value,
        })
    }

    pub(super) fn sample(&self) -> Value<'_> {
        match self {
            Self::Unknown => Value::Null,
            Self::Bool => Value::Bool(false),
            Self::Int => Value::Int(0),
            Self::Float32 => Value::Float32(0.0),
            Self::Float64 => Value::Float64(0.0),
            Self::Text | Self::VariableDecimal => Value::Text("".into()),
            Self::Bytes | Self::Bits => Value::Bytes(Cow::default()),
            Self::Json | Self::Map => ANYTHING,
            Self::Date => Value::Date { days: 0 },
            Self::Time(_) => Value::Time { nanos: 0 },
            Self::Timestamp(_) => Value::Timestamp { nanos: 0 },
            Self::Spelled(kind) => kind.clone(),
            Self::Decimal { scale } => {
                scale.map_or(Value::Null, |scale| Value::Decimal { unscaled: 0, scale })
            }
            Self::List(item) => Value::List(vec![item.sample()]),
            Self::Struct(members) => {
                let members = members.iter();
                let samples = members.map(|(name, member)| (name.into(), member.sample()));
                Value::Object(samples.collect())
            }
        }
    }
}

fn bytes_of<'v>(value: &'v Value<'_>) -> Result<Cow<'v, [u8]>, String> {
    scalar::bytes(value).ok_or_else(|| format!("expected bytes in base64, found {}", value.shown()))
}

fn is_variable_decimal(fields: &Fields<'_>) -> bool {
    matches!(&fields[..], [(scale, _), (digits, _)] if scale == "scale" && digits == "value")
}

fn variable_decimal(value: &Value<'_>) -> Result<Value<'static>, String> {
    let digits = bytes_of(member(value, "value"))?;
    let scale =
        scalar::exact(member(value, "scale"), 0).and_then(|scale| i16::try_from(scale).ok());
    let is_negative = digits.first().is_some_and(|first| *first >= 0x80);
    let mut wide = [if is_negative { 0xff } else { 0 }; 32];
    let (Some(scale), Some(start)) = (scale, wide.len().checked_sub(digits.len())) else {
        return Err("a decimal has no scale, or more than 76 digits".into());
    };
    wide[start..].copy_from_slice(&digits);
    let unscaled = i256::from_be_bytes(wide).to_string();
    Ok(Value::Text(scaled_text(&unscaled, scale).into()))
}

pub(super) fn member<'v, 'a>(object: &'v Value<'a>, name: &str) -> &'v Value<'a> {
    const NULL: &Value<'static> = &Value::Null;
    match object {
        Value::Object(fields) => fields
            .iter()
            .find(|(field, _)| field == name)
            .map_or(NULL, |(_, value)| value),
        _ => NULL,
    }
}

pub(super) fn text_of<'v>(object: &'v Value<'_>, name: &str) -> &'v str {
    member(object, name).as_text().unwrap_or_default()
}

pub(super) fn items<'v, 'a>(list: &'v Value<'a>) -> &'v [Value<'a>] {
    match list {
        Value::List(items) => items,
        _ => &[],
    }
}
