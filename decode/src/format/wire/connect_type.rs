//! Kafka Connect's types, as Debezium's events carry them.
//!
//! A date is a bare number there and a decimal is bare bytes. Only the schema says so: the one in a
//! JSON message's envelope, or the `connect.*` properties of an Avro schema.

use std::borrow::Cow;
use std::collections::HashMap;

use arrow::datatypes::{DECIMAL128_MAX_PRECISION, DataType, Field, TimeUnit};
use memwal_schema::{timestamp_type, uuid_field};
use serde_json::Value as Json;

use super::avro::scalar_field;
use super::{MAX_RECORDS, anything, decimal_of, infinity, list_of, map_of, record_of, unnamed};
use crate::Value;
use crate::value::temporal::nanos_per;
use crate::value::{decimal, scalar};

pub(super) type Fields<'a> = Vec<(Cow<'a, str>, Value<'a>)>;

#[derive(Clone, Debug, Default)]
pub(super) enum Type {
    /// No schema describes it.
    #[default]
    Unknown,
    /// Its values need no conversion.
    Plain(Field),
    Float32,
    Float64,
    Text,
    Bytes,
    /// Bytes too, but Debezium has no placeholder for them.
    Bits,
    Json,
    Date,
    Time(TimeUnit),
    /// With its zone.
    Timestamp(TimeUnit, Option<&'static str>),
    Duration(TimeUnit),
    /// A date, time or timestamp that is already text.
    Spelled(DataType),
    Decimal {
        precision: Option<i64>,
        scale: Option<i64>,
    },
    /// Its scale differs from value to value, so only its text holds them all.
    VariableDecimal,
    List(Box<Type>),
    Map(Box<(Type, Type)>),
    Struct(Vec<(String, Type)>),
}

impl Type {
    /// `base` and `name` are Connect's. `parameter` gives a decimal's scale and precision.
    fn scalar(base: &str, name: &str, parameter: impl Fn(&str) -> Option<i64>) -> Self {
        use TimeUnit::*;
        let logical = name
            .strip_prefix("io.debezium.")
            .or(name.strip_prefix("org.apache.kafka.connect."));
        let plain = |data_type| Self::Plain(unnamed(data_type));
        match (logical.unwrap_or_default(), base) {
            ("time.Date" | "data.Date", _) => Self::Date,
            ("time.Time" | "data.Time", _) => Self::Time(Millisecond),
            ("time.MicroTime", _) => Self::Time(Microsecond),
            ("time.NanoTime", _) => Self::Time(Nanosecond),
            ("data.Timestamp", _) => Self::Timestamp(Millisecond, Some("UTC")),
            ("time.Timestamp", _) => Self::Timestamp(Millisecond, None),
            ("time.MicroTimestamp", _) => Self::Timestamp(Microsecond, None),
            ("time.NanoTimestamp", _) => Self::Timestamp(Nanosecond, None),
            ("time.MicroDuration", "int64" | "long") => Self::Duration(Microsecond),
            ("time.NanoDuration", "int64" | "long") => Self::Duration(Nanosecond),
            ("time.ZonedTimestamp", _) => Self::Spelled(timestamp_type()),
            ("time.IsoTimestamp", _) => Self::Spelled(DataType::Timestamp(Microsecond, None)),
            ("time.IsoDate", _) => Self::Spelled(DataType::Date32),
            ("time.IsoTime", _) => Self::Spelled(DataType::Time64(Microsecond)),
            ("data.Decimal", _) => Self::Decimal {
                precision: parameter("connect.decimal.precision"),
                scale: parameter("scale"),
            },
            ("data.VariableScaleDecimal", _) => Self::VariableDecimal,
            ("data.Bits", _) => Self::Bits,
            ("data.Json", _) => Self::Json,
            ("data.Uuid", _) => Self::Plain(uuid_field("item")),
            (_, "boolean") => plain(DataType::Boolean),
            (_, "int8") => plain(DataType::Int8),
            (_, "int16") => plain(DataType::Int16),
            (_, "int32" | "int") => plain(DataType::Int32),
            (_, "int64" | "long") => plain(DataType::Int64),
            (_, "float" | "float32") => Self::Float32,
            (_, "double" | "float64") => Self::Float64,
            (_, "string" | "enum") => Self::Text,
            (_, "bytes") => Self::Bytes,
            _ => Self::Unknown,
        }
    }

    pub(super) fn of_connect(schema: &Value<'_>) -> Self {
        let parameter = |name: &str| text_of(schema.member("parameters"), name).parse().ok();
        let field =
            |field: &Value<'_>| (text_of(field, "field").to_owned(), Self::of_connect(field));
        let (base, part) = (text_of(schema, "type"), |name| {
            Self::of_connect(schema.member(name))
        });
        match (Self::scalar(base, text_of(schema, "name"), parameter), base) {
            (Self::Unknown, "struct") => {
                Self::Struct(items(schema.member("fields")).iter().map(field).collect())
            }
            (Self::Unknown, "array") => Self::List(part("items").into()),
            (Self::Unknown, "map") => Self::Map((part("keys"), part("values")).into()),
            (scalar, _) => scalar,
        }
    }

    /// From the text of an Avro schema.
    pub(super) fn of_avro(text: &str) -> Self {
        let schema = serde_json::from_str(text).unwrap_or_default();
        let (mut named, mut records_left) = (HashMap::new(), MAX_RECORDS);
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
        let parameter = |name: &str| match schema["connect.parameters"][name].as_str() {
            Some(number) => number.parse().ok(),
            None => schema[name].as_i64(),
        };
        let connect_base = schema["connect.type"].as_str().unwrap_or(base);
        match (
            Self::scalar(connect_base, text("connect.name"), parameter),
            base,
        ) {
            (Self::Unknown, "map") => {
                let value = Self::of_avro_part(&schema["values"], named, records_left, within);
                Self::Map((Self::Text, value).into())
            }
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
            (Self::Plain(_) | Self::Bytes, _) if schema["logicalType"].is_string() => {
                let parsed = apache_avro::Schema::parse(schema);
                parsed.map_or(Self::Unknown, |logical| Self::Plain(scalar_field(&logical)))
            }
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

    pub(super) fn read_fields(&self, fields: &mut Fields<'_>) -> Result<(), String> {
        for (position, (name, value)) in fields.iter_mut().enumerate() {
            let member = self.member(name, position).unwrap_or(&Self::Unknown);
            if !matches!(member, Self::Plain(_)) {
                let meant = member.read(std::mem::replace(value, Value::Null));
                *value = meant.map_err(|problem| format!("column `{name}`: {problem}"))?;
            }
        }
        Ok(())
    }

    /// A value that does not look like its type is passed on, for its column to accept or reject.
    pub(super) fn read<'a>(&self, value: Value<'a>) -> Result<Value<'a>, String> {
        let count = || value.as_integer();
        let typed: Option<Value<'a>> = match (self, &value) {
            (Self::Date, _) => count().map(infinity::finite_date),
            (Self::Time(unit), _) => count().map(|units: i64| Value::Time {
                nanos: units.saturating_mul(nanos_per(unit) as i64),
            }),
            (Self::Timestamp(unit, _), _) => {
                count().map(|count| infinity::finite_timestamp(count, unit))
            }
            (Self::Spelled(data_type), _) => value
                .as_text()
                .and_then(|text| infinity::spelled_infinity(text, data_type)),
            (Self::Duration(unit), _) => {
                count().map(|count| Value::Duration { count, unit: *unit })
            }
            (Self::Float32, _) => scalar::float32(&value).map(Value::Float32),
            (Self::Float64, _) => scalar::float64(&value).map(Value::Float64),
            (Self::Bytes | Self::Bits, Value::Quoted(_)) => {
                Some(Value::Bytes(bytes_of(&value)?.into_owned().into()))
            }
            (Self::Decimal { scale, .. }, Value::Quoted(_) | Value::Bytes(_)) => {
                let scale = scale.ok_or("its schema gives the decimal no scale")?;
                Some(decimal::from_bytes(&bytes_of(&value)?, scale)?)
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
                Self::Spelled(DataType::Date32 | DataType::Time64(_)),
                Value::Quoted(text) | Value::Text(text),
            ) => Value::Text(text.trim_end_matches('Z').to_owned().into()),
            (_, Self::List(item), Value::List(values)) => {
                let values = values.into_iter().map(|value| item.read(value));
                Value::List(values.collect::<Result<_, _>>()?)
            }
            (_, Self::Map(parts), Value::Object(entries) | Value::Map(entries)) => {
                let read = |(name, value)| Ok((name, parts.1.read(value)?));
                Value::Map(
                    entries
                        .into_iter()
                        .map(read)
                        .collect::<Result<_, String>>()?,
                )
            }
            (_, Self::Map(parts), Value::List(pairs)) => {
                let entries = pairs.into_iter().map(|pair| entry_of(pair, &parts.0));
                self.read(Value::Map(entries.collect::<Result<_, _>>()?))?
            }
            (_, Self::Struct(_), Value::Object(mut fields)) => {
                self.read_fields(&mut fields)?;
                Value::Object(fields)
            }
            (.., value) => value,
        })
    }

    pub(super) fn field(&self) -> Field {
        use DataType::*;
        unnamed(match self {
            Self::Unknown => Null,
            Self::Plain(field) => return field.clone(),
            Self::Float32 => Float32,
            Self::Float64 => Float64,
            Self::Text | Self::VariableDecimal => Utf8,
            Self::Bytes | Self::Bits => Binary,
            Self::Json => return anything(),
            Self::Date => Date32,
            Self::Time(unit @ (TimeUnit::Second | TimeUnit::Millisecond)) => Time32(*unit),
            Self::Time(unit) => Time64(*unit),
            Self::Timestamp(unit, zone) => Timestamp(*unit, zone.map(Into::into)),
            Self::Duration(unit) => Duration(*unit),
            Self::Spelled(data_type) => data_type.clone(),
            Self::Decimal { scale: None, .. } => Null,
            Self::Decimal {
                precision,
                scale: Some(scale),
            } => {
                return decimal_of(precision.unwrap_or(DECIMAL128_MAX_PRECISION.into()), *scale);
            }
            Self::List(item) => return list_of(item.field()),
            Self::Map(parts) => return map_of(parts.0.field(), parts.1.field()),
            Self::Struct(members) => {
                return record_of(
                    members
                        .iter()
                        .map(|(name, member)| (name.clone(), member.field())),
                );
            }
        })
    }
}

/// Connect's JSON has a map whose keys are not strings as a list of pairs.
fn entry_of<'a>(pair: Value<'a>, key: &Type) -> Result<(Cow<'a, str>, Value<'a>), String> {
    let Value::List(pair) = pair else {
        return Err(format!(
            "expected a key and a value, found {}",
            pair.shown()
        ));
    };
    let [name, value] = pair.try_into().map_err(|_| "expected a key and a value")?;
    Ok((
        key.read(name)?.plain_text().unwrap_or_default().into(),
        value,
    ))
}

fn bytes_of<'v>(value: &'v Value<'_>) -> Result<Cow<'v, [u8]>, String> {
    scalar::bytes(value).ok_or_else(|| format!("expected bytes in base64, found {}", value.shown()))
}

fn is_variable_decimal(fields: &Fields<'_>) -> bool {
    matches!(&fields[..], [(scale, _), (digits, _)] if scale == "scale" && digits == "value")
}

fn variable_decimal(value: &Value<'_>) -> Result<Value<'static>, String> {
    let digits = bytes_of(value.member("value"))?;
    let scale = scalar::exact(value.member("scale"), 0).and_then(|scale| scale.try_into().ok());
    let number = decimal::from_bytes(&digits, scale.ok_or("a decimal has no scale")?)?;
    Ok(Value::Text(number.to_string().into()))
}

pub(super) fn text_of<'v>(object: &'v Value<'_>, name: &str) -> &'v str {
    object.member(name).as_text().unwrap_or_default()
}

pub(super) fn items<'v, 'a>(list: &'v Value<'a>) -> &'v [Value<'a>] {
    match list {
        Value::List(items) => items,
        _ => &[],
    }
}
