//! Reads an Avro datum into a value.
//!
//! `apache_avro` parses the schema. Its datum reader is not used, because it turns a message that
//! is cut short into nulls, and allocates whatever length a damaged message claims.

use std::collections::HashMap;
use std::sync::Once;

use apache_avro::schema::{FixedSchema, Name, Namespace};
use apache_avro::{AvroResult, Schema, validator};
use arrow::datatypes::{DataType, Field, TimeUnit};
use memwal_schema::uuid_field;
use serde_json::Value as Json;

use super::{MAX_RECORDS, anything, decimal_of, list_of, map_of, read_zigzag, record_of, unnamed};
use crate::value::{decimal, duration};
use crate::{Limits, MAX_VALUES_PER_ROW, Value};

type Result<T> = std::result::Result<T, String>;

const MEANING_KEY: &str = "memwalMeaning";

#[derive(Debug)]
pub(super) struct Avro {
    root: Schema,
    named: HashMap<Name, Schema>,
}

impl Avro {
    pub(super) fn new(text: &str, references: &[(String, String)]) -> Result<Self> {
        AnyName::install();
        let references = references.iter().map(|(_, text)| simplified(text));
        let references = references.collect::<Result<Vec<_>>>()?;
        let parsed = Schema::parse_str_with_list(&simplified(text)?, references);
        let (root, others) = parsed.map_err(|error| error.to_string())?;
        let mut named = HashMap::new();
        for schema in others.iter().chain([&root]) {
            collect_names(schema, &mut named);
        }
        Ok(Self { root, named })
    }

    pub(super) fn decode<'a>(&'a self, payload: &'a [u8], limits: &Limits) -> Result<Value<'a>> {
        let mut reader = Reader {
            avro: self,
            rest: payload,
            values_left: MAX_VALUES_PER_ROW,
        };
        let value = reader.value(&self.root, limits.nesting)?;
        match reader.rest.len() {
            0 => Ok(value),
            extra => Err(format!("{extra} bytes follow the record")),
        }
    }

    pub(super) fn field(&self) -> Field {
        self.field_of(&self.root, &mut Vec::new(), &mut { MAX_RECORDS })
    }

    fn field_of<'a>(
        &'a self,
        schema: &'a Schema,
        within: &mut Vec<&'a Name>,
        records_left: &mut usize,
    ) -> Field {
        match schema {
            Schema::Ref { name } => match self.named.get(name) {
                Some(named) => self.field_of(named, within, records_left),
                None => anything(),
            },
            Schema::Record(record) if *records_left > 0 && !within.contains(&&record.name) => {
                *records_left -= 1;
                within.push(&record.name);
                let members = record.fields.iter();
                let record = record_of(members.map(|member| {
                    (
                        member.name.clone(),
                        self.field_of(&member.schema, within, records_left),
                    )
                }));
                within.pop();
                record
            }
            Schema::Array(array) => list_of(self.field_of(&array.items, within, records_left)),
            Schema::Map(map) => map_of(
                unnamed(DataType::Utf8),
                self.field_of(&map.types, within, records_left),
            ),
            Schema::Union(union) => {
                let variants = union.variants().iter();
                let mut branches = variants.filter(|branch| !matches!(branch, Schema::Null));
                match (branches.next(), branches.next()) {
                    (Some(only), None) => self.field_of(only, within, records_left),
                    _ => anything(),
                }
            }
            scalar => scalar_field(scalar),
        }
    }
}

/// The specification allows only ASCII letters, digits and `_` in names, but Java and the registry accept more.
struct AnyName;

impl AnyName {
    /// The parser takes its validators once for the process, before its first schema.
    fn install() {
        static ONCE: Once = Once::new();
        ONCE.call_once(|| {
            drop(validator::set_schema_name_validator(Box::new(Self)));
            drop(validator::set_schema_namespace_validator(Box::new(Self)));
            drop(validator::set_record_field_name_validator(Box::new(Self)));
            drop(validator::set_enum_symbol_name_validator(Box::new(Self)));
        });
    }
}

impl validator::SchemaNameValidator for AnyName {
    fn validate(&self, full_name: &str) -> AvroResult<(String, Namespace)> {
        Ok(match full_name.rsplit_once('.') {
            Some((namespace, name)) => (name.into(), Some(namespace.into())),
            None => (full_name.into(), None),
        })
    }
}

impl validator::SchemaNamespaceValidator for AnyName {
    fn validate(&self, _: &str) -> AvroResult<()> {
        Ok(())
    }
}

impl validator::RecordFieldNameValidator for AnyName {
    fn validate(&self, _: &str) -> AvroResult<()> {
        Ok(())
    }
}

impl validator::EnumSymbolNameValidator for AnyName {
    fn validate(&self, _: &str) -> AvroResult<()> {
        Ok(())
    }
}

pub(super) fn scalar_field(schema: &Schema) -> Field {
    use DataType::*;
    use TimeUnit::*;
    let in_utc = |unit| Timestamp(unit, Some("UTC".into()));
    unnamed(match schema {
        Schema::Null => Null,
        Schema::Boolean => Boolean,
        Schema::Int => Int32,
        Schema::Long => Int64,
        Schema::Float => Float32,
        Schema::Double => Float64,
        Schema::Bytes => Binary,
        // A big decimal's scale differs from value to value, so only its text holds them all.
        Schema::String | Schema::Enum(_) | Schema::BigDecimal => Utf8,
        Schema::Uuid => return uuid_field("item"),
        Schema::Fixed(fixed) => match (meaning(fixed), i32::try_from(fixed.size)) {
            (Some("uuid"), Ok(16)) => return uuid_field("item"),
            (Some("duration"), Ok(12)) => Utf8,
            (_, Ok(size @ 1..)) => FixedSizeBinary(size),
            _ => Binary,
        },
        Schema::Decimal(decimal) => {
            return decimal_of(decimal.precision as i64, decimal.scale as i64);
        }
        Schema::Date => Date32,
        Schema::TimeMillis => Time32(Millisecond),
        Schema::TimeMicros => Time64(Microsecond),
        Schema::TimestampMillis => in_utc(Millisecond),
        Schema::TimestampMicros => in_utc(Microsecond),
        Schema::TimestampNanos => in_utc(Nanosecond),
        Schema::LocalTimestampMillis => Timestamp(Millisecond, None),
        Schema::LocalTimestampMicros => Timestamp(Microsecond, None),
        Schema::LocalTimestampNanos => Timestamp(Nanosecond, None),
        _ => return anything(),
    })
}

/// The logical type that [`simplified`] has moved out of the parser's way.
fn meaning(fixed: &FixedSchema) -> Option<&str> {
    fixed.attributes.get(MEANING_KEY)?.as_str()
}

/// Removes what does not change the encoding but can mislead the parser: defaults, which it checks
/// more strictly than registries do, and the logical types whose underlying type it forgets.
fn simplified(text: &str) -> Result<String> {
    fn simplify(schema: &mut Json) {
        match schema {
            Json::Array(items) => items.iter_mut().for_each(simplify),
            Json::Object(members) => {
                members.remove("default");
                let is = |key, text: &str| members.get(key).is_some_and(|value| value == text);
                if is("logicalType", "duration")
                    || (is("logicalType", "uuid") && !is("type", "string"))
                {
                    let meaning = members.remove("logicalType").unwrap_or_default();
                    members.insert(MEANING_KEY.into(), meaning);
                }
                members.values_mut().for_each(simplify);
            }
            _ => {}
        }
    }
    let mut schema: Json = serde_json::from_str(text).map_err(|error| error.to_string())?;
    simplify(&mut schema);
    Ok(schema.to_string())
}

fn collect_names(schema: &Schema, named: &mut HashMap<Name, Schema>) {
    match schema {
        Schema::Record(record) => record
            .fields
            .iter()
            .for_each(|field| collect_names(&field.schema, named)),
        Schema::Union(union) => union
            .variants()
            .iter()
            .for_each(|branch| collect_names(branch, named)),
        Schema::Array(array) => collect_names(&array.items, named),
        Schema::Map(map) => collect_names(&map.types, named),
        _ => {}
    }
    let name = match schema {
        Schema::Ref { .. } => None,
        Schema::Decimal(decimal) => decimal.inner.name(),
        other => other.name(),
    };
    named.extend(name.map(|name| (name.clone(), schema.clone())));
}

struct Reader<'a> {
    avro: &'a Avro,
    rest: &'a [u8],
    values_left: usize,
}

impl<'a> Reader<'a> {
    fn value(&mut self, schema: &'a Schema, depth_left: usize) -> Result<Value<'a>> {
        let left = self.values_left.checked_sub(1);
        self.values_left = left.ok_or("it holds too many values")?;
        let deeper = || depth_left.checked_sub(1).ok_or("it nests too deep");
        Ok(match schema {
            Schema::Null => Value::Null,
            Schema::Boolean => match self.array()? {
                [flag @ (0 | 1)] => Value::Bool(flag == 1),
                _ => return Err("a boolean is neither 0 nor 1".into()),
            },
            Schema::Int | Schema::Long => Value::Int(self.long()?),
            Schema::Float => Value::Float32(f32::from_le_bytes(self.array()?)),
            Schema::Double => Value::Float64(f64::from_le_bytes(self.array()?)),
            Schema::Bytes => Value::Bytes(self.bytes()?.into()),
            Schema::String | Schema::Uuid => Value::Text(self.text()?.into()),
            Schema::Fixed(fixed) => {
                let bytes = self.take(fixed.size)?;
                let interval = duration::interval_of_bytes(bytes)
                    .filter(|_| meaning(fixed) == Some("duration"));
                interval.unwrap_or(Value::Bytes(bytes.into()))
            }
            Schema::Enum(choices) => Value::Text(self.choose(&choices.symbols)?.into()),
            Schema::Decimal(decimal) => match self.value(&decimal.inner, depth_left)? {
                Value::Bytes(digits) => decimal::from_bytes(&digits, decimal.scale as i64)?,
                other => other,
            },
            Schema::BigDecimal => {
                let rest = self.bytes()?;
                let mut inner = Reader { rest, ..*self };
                decimal::from_bytes(inner.bytes()?, inner.long()?)?
            }
            Schema::Date => Value::Date { days: self.long()? },
            Schema::TimeMillis => Value::Time {
                nanos: self.long()?.saturating_mul(1_000_000),
            },
            Schema::TimeMicros => Value::Time {
                nanos: self.long()?.saturating_mul(1_000),
            },
            Schema::TimestampMillis | Schema::LocalTimestampMillis => self.timestamp(1_000_000)?,
            Schema::TimestampMicros | Schema::LocalTimestampMicros => self.timestamp(1_000)?,
            Schema::TimestampNanos | Schema::LocalTimestampNanos => self.timestamp(1)?,
            Schema::Array(array) => {
                Value::List(self.blocks(|reader| reader.value(&array.items, deeper()?))?)
            }
            Schema::Map(map) => Value::Map(self.blocks(|reader| {
                Ok((reader.text()?.into(), reader.value(&map.types, deeper()?)?))
            })?),
            Schema::Record(record) => {
                let mut fields = Vec::with_capacity(record.fields.len());
                for field in &record.fields {
                    let value = self.value(&field.schema, deeper()?)?;
                    fields.push((field.name.as_str().into(), value));
                }
                Value::Object(fields)
            }
            Schema::Union(union) => {
                let branch = self.choose(union.variants())?;
                self.value(branch, depth_left)?
            }
            Schema::Ref { name } => {
                let named = self.avro.named.get(name);
                let named = named.ok_or_else(|| format!("type {name} is not defined"))?;
                self.value(named, depth_left)?
            }
            Schema::Duration => return Err("its schema was not simplified".into()),
        })
    }

    /// The items of an array or a map. A negative count is followed by the block's size.
    fn blocks<T>(&mut self, item: impl Fn(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = Vec::new();
        loop {
            let count = self.long()?;
            match count {
                0 => return Ok(items),
                ..0 => drop(self.long()?),
                _ => {}
            }
            for _ in 0..count.unsigned_abs() {
                items.push(item(self)?);
            }
        }
    }

    fn choose<T>(&mut self, choices: &'a [T]) -> Result<&'a T> {
        let index = self.long()?;
        let chosen = choices.get(usize::try_from(index).unwrap_or(usize::MAX));
        chosen.ok_or_else(|| format!("a union or enum has no choice {index}"))
    }

    fn timestamp(&mut self, unit_nanos: i128) -> Result<Value<'a>> {
        let nanos = i128::from(self.long()?) * unit_nanos;
        Ok(Value::Timestamp { nanos })
    }

    fn text(&mut self) -> Result<&'a str> {
        std::str::from_utf8(self.bytes()?).map_err(|_| "a string is not UTF-8".into())
    }

    fn bytes(&mut self) -> Result<&'a [u8]> {
        let length = self.long()?;
        self.take(length.try_into().unwrap_or(usize::MAX))
    }

    fn long(&mut self) -> Result<i64> {
        read_zigzag(&mut self.rest)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let bytes = self.take(N)?;
        bytes.try_into().map_err(|_| "it is cut short".into())
    }

    fn take(&mut self, length: usize) -> Result<&'a [u8]> {
        let taken = self.rest.split_off(..length);
        taken.ok_or_else(|| "it is cut short".into())
    }
}
