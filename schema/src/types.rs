//! The names of column types, and the Arrow types behind them.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::datatypes::{DECIMAL128_MAX_PRECISION, DataType, Field, TimeUnit};

use crate::shorten;

/// Marks a string field as `json`. The text is stored as it is: a binary JSON encoding would
/// round its long numbers.
const TYPE_KEY: &str = "memwal:type";
/// On a string field: the type whose values it stores in their canonical text format.
const CANONICAL_KEY: &str = "memwal:canonical";
/// On a column whose type nobody has declared.
const INFERRED_KEY: &str = "memwal:inferred";
const MAX_NESTING: usize = 64;
const MAX_VECTOR_LENGTH: i32 = 65_536;

fn simple_types() -> [(&'static str, DataType); 16] {
    use DataType::*;
    [
        ("bool", Boolean),
        ("int8", Int8),
        ("int16", Int16),
        ("int32", Int32),
        ("int64", Int64),
        ("uint8", UInt8),
        ("uint16", UInt16),
        ("uint32", UInt32),
        ("uint64", UInt64),
        ("float32", Float32),
        ("float64", Float64),
        ("string", Utf8),
        ("binary", Binary),
        ("date", Date32),
        ("time", Time64(TimeUnit::Microsecond)),
        ("timestamp", timestamp_type()),
    ]
}

pub fn timestamp_type() -> DataType {
    DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into()))
}

/// Notes whether the column's type is only a guess from its first values. Such a column takes no value
/// that it would have to change, and may widen further than a declared one.
pub(crate) fn with_inferred(mut field: Field, is_inferred: bool) -> Field {
    let metadata = field.metadata_mut();
    match is_inferred {
        true => metadata.insert(INFERRED_KEY.into(), "true".into()),
        false => metadata.remove(INFERRED_KEY),
    };
    field
}

pub fn is_inferred(field: &Field) -> bool {
    field.metadata().contains_key(INFERRED_KEY)
}

pub fn vector_type(length: i32, number: DataType) -> Option<DataType> {
    let item = Arc::new(Field::new_list_field(number, true));
    let allowed = (1..=MAX_VECTOR_LENGTH).contains(&length);
    allowed.then_some(DataType::FixedSizeList(item, length))
}

pub fn json_field(name: &str) -> Field {
    let marker = [(TYPE_KEY.to_owned(), "json".to_owned())];
    Field::new(name, DataType::Utf8, true).with_metadata(marker.into())
}

pub fn is_json(field: &Field) -> bool {
    let marker = field.metadata().get(TYPE_KEY);
    marker.is_some_and(|marker| marker == "json")
}

/// A string field that stores dates, times or decimals of the named type, in their canonical text format.
pub(crate) fn canonical_field(name: &str, type_text: &str) -> Result<Field, String> {
    let held = parse_type(name, type_text)?;
    if !held.data_type().is_temporal() && !matches!(held.data_type(), DataType::Decimal128(..)) {
        return Err("only a date, time, timestamp or decimal has a canonical spelling".into());
    }
    let marker = [(CANONICAL_KEY.to_owned(), type_name(&held))];
    Ok(Field::new(name, DataType::Utf8, true).with_metadata(marker.into()))
}

/// The typed field that a [`canonical_field`] stands for.
pub fn canonical_type(field: &Field) -> Option<Field> {
    parse_type(field.name(), field.metadata().get(CANONICAL_KEY)?).ok()
}

/// The name of the field's type in a table definition. A type that only another program can create gets
/// Arrow's name.
pub fn type_name(field: &Field) -> String {
    match field.data_type() {
        DataType::Utf8 if is_json(field) => "json".into(),
        DataType::Decimal128(precision, scale) => format!("decimal({precision},{scale})"),
        DataType::FixedSizeList(item, length) if item.data_type() == &DataType::Float32 => {
            format!("vector({length})")
        }
        DataType::FixedSizeList(item, length) if item.data_type() == &DataType::Float64 => {
            format!("vector({length}, float64)")
        }
        DataType::List(item) => format!("list<{}>", type_name(item)),
        DataType::Struct(fields) => {
            let spell =
                |field: &Arc<Field>| format!("{}: {}", spell_name(field.name()), type_name(field));
            let fields: Vec<_> = fields.iter().map(spell).collect();
            format!("struct<{}>", fields.join(", "))
        }
        other => match simple_types().into_iter().find(|(_, known)| known == other) {
            Some((name, _)) => name.into(),
            None => other.to_string(),
        },
    }
}

fn is_word_char(next: char) -> bool {
    next.is_alphanumeric() || next == '_'
}

fn spell_name(name: &str) -> String {
    if !name.is_empty() && name.chars().all(is_word_char) {
        return name.into();
    }
    format!("`{name}`")
}

/// Makes a nullable field from a type's name.
pub fn parse_type(name: &str, type_text: &str) -> Result<Field, String> {
    let mut parser = Parser { rest: type_text };
    let field = parser.field(name, MAX_NESTING);
    let field = field.filter(|_| parser.rest.trim().is_empty());
    field.ok_or_else(|| {
        let simple = simple_types().map(|(name, _)| name).join(", ");
        format!(
            "`{}` is not a column type; use {simple}, json, decimal(p,s), vector(n), \
             vector(n, float64), list<T> or struct<a: T, b: T>",
            shorten(type_text)
        )
    })
}

struct Parser<'a> {
    rest: &'a str,
}

impl<'a> Parser<'a> {
    fn field(&mut self, name: &str, depth_left: usize) -> Option<Field> {
        let depth_left = depth_left.checked_sub(1)?;
        let data_type = match self.word()? {
            "json" => return Some(json_field(name)),
            "decimal" => {
                let precision: u8 = self.after('(')?.word()?.parse().ok()?;
                let scale: u8 = self.after(',')?.word()?.parse().ok()?;
                self.after(')')?;
                let allowed = (scale.max(1)..=DECIMAL128_MAX_PRECISION).contains(&precision);
                allowed.then_some(DataType::Decimal128(precision, scale as i8))?
            }
            "vector" => {
                let length = self.after('(')?.word()?.parse().ok()?;
                let number = match self.after(',').map_or(Some("float32"), Self::word)? {
                    "float32" => DataType::Float32,
                    "float64" => DataType::Float64,
                    _ => return None,
                };
                self.after(')')?;
                vector_type(length, number)?
            }
            "list" => {
                let item = self.after('<')?.field("item", depth_left)?;
                self.after('>')?;
                DataType::List(item.into())
            }
            "struct" => DataType::Struct(self.after('<')?.members(depth_left)?.into()),
            word => {
                let (_, simple) = simple_types().into_iter().find(|(name, _)| *name == word)?;
                simple
            }
        };
        Some(Field::new(name, data_type, true))
    }

    fn members(&mut self, depth_left: usize) -> Option<Vec<Field>> {
        let mut fields = Vec::new();
        let mut names = HashSet::new();
        loop {
            let name = self.quoted().or_else(|| self.word())?;
            names.insert(name).then_some(())?;
            fields.push(self.after(':')?.field(name, depth_left)?);
            if self.after(',').is_none() {
                return self.after('>').map(|_| fields);
            }
        }
    }

    fn after(&mut self, mark: char) -> Option<&mut Self> {
        self.rest = self.rest.trim_start().strip_prefix(mark)?;
        Some(self)
    }

    fn quoted(&mut self) -> Option<&'a str> {
        let name;
        (name, self.rest) = self.after('`')?.rest.split_once('`')?;
        Some(name)
    }

    fn word(&mut self) -> Option<&'a str> {
        let text = self.rest.trim_start();
        let end = text.find(|next| !is_word_char(next)).unwrap_or(text.len());
        let word;
        (word, self.rest) = text.split_at(end);
        (!word.is_empty()).then_some(word)
    }
}
