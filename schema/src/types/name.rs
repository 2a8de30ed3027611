//! The names of column types, as a definition writes them.

use std::collections::HashSet;

use arrow::array::timezone::Tz;
use arrow::datatypes::{DataType, Field, FieldRef, TimeUnit};

use super::{
    blob_field, decimal_type, is_any_blob, is_json, is_uuid, is_vector_number, json_field,
    map_field, timestamp_type, uuid_field, vector_type,
};
use crate::{children, shorten};

const MAX_NESTING: usize = 64;
/// In place of a timestamp's zone, if it has none.
const NO_ZONE: &str = "local";
const UNITS: [(&str, TimeUnit); 4] = [
    ("s", TimeUnit::Second),
    ("ms", TimeUnit::Millisecond),
    ("us", TimeUnit::Microsecond),
    ("ns", TimeUnit::Nanosecond),
];

fn simple_types() -> [(&'static str, DataType); 22] {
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
        ("float16", Float16),
        ("float32", Float32),
        ("float64", Float64),
        ("string", Utf8),
        ("large_string", LargeUtf8),
        ("binary", Binary),
        ("large_binary", LargeBinary),
        ("date", Date32),
        ("date64", Date64),
        ("time", Time64(TimeUnit::Microsecond)),
        ("timestamp", timestamp_type()),
        ("duration", Duration(TimeUnit::Microsecond)),
        ("null", Null),
    ]
}

/// A type that only another program can create gets Arrow's name.
pub fn type_name(field: &Field) -> String {
    use DataType::*;
    let data_type = field.data_type();
    let simple = simple_types()
        .into_iter()
        .find(|(_, known)| known == data_type);
    match (data_type, simple) {
        _ if is_json(field) => "json".into(),
        _ if is_uuid(field) => "uuid".into(),
        _ if is_any_blob(field) => "blob".into(),
        (_, Some((name, _))) => name.into(),
        (Decimal128(precision, scale) | Decimal256(precision, scale), _) => {
            format!("decimal({precision},{scale})")
        }
        (FixedSizeBinary(length), _) => format!("binary({length})"),
        (Time32(unit) | Time64(unit), _) => format!("time({})", unit_name(unit)),
        (Duration(unit), _) => format!("duration({})", unit_name(unit)),
        (Timestamp(unit, zone), _) => match zone.as_deref().unwrap_or(NO_ZONE) {
            "UTC" => format!("timestamp({})", unit_name(unit)),
            zone => format!("timestamp({}, {zone})", unit_name(unit)),
        },
        (FixedSizeList(item, length), _) => match item.data_type() {
            Float32 => format!("vector({length})"),
            number if is_vector_number(number) => format!("vector({length}, {})", type_name(item)),
            _ => format!("array<{}, {length}>", type_name(item)),
        },
        (List(item), _) => format!("list<{}>", type_name(item)),
        (LargeList(item), _) => format!("large_list<{}>", type_name(item)),
        (Map(entries, _), _) => {
            let names: Vec<_> = children(entries)
                .iter()
                .map(|part| type_name(part))
                .collect();
            format!("map<{}>", names.join(", "))
        }
        (Struct(members), _) => {
            let spell =
                |member: &FieldRef| format!("{}: {}", spell_name(member.name()), type_name(member));
            let members: Vec<_> = members.iter().map(spell).collect();
            format!("struct<{}>", members.join(", "))
        }
        (other, _) => other.to_string(),
    }
}

fn unit_name(unit: &TimeUnit) -> &'static str {
    let found = UNITS.iter().find(|(_, known)| known == unit);
    found.map_or("", |(name, _)| name)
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
            "`{}` is not a column type; use {simple}, json, uuid, blob, decimal(p,s), \
             timestamp(ns, Europe/Oslo), vector(n), vector(n, float16), list<T>, map<K, V> or \
             struct<a: T, b: T>",
            shorten(type_text)
        )
    })
}

struct Parser<'a> {
    rest: &'a str,
}

impl<'a> Parser<'a> {
    fn field(&mut self, name: &str, depth_left: usize) -> Option<Field> {
        let (depth_left, word) = (depth_left.checked_sub(1)?, self.word()?);
        if self.after('<').is_some() {
            let nested = self.nested(word, depth_left)?;
            return self.after('>').map(|_| Field::new(name, nested, true));
        }
        if self.after('(').is_some() {
            let arguments;
            (arguments, self.rest) = self.rest.split_once(')')?;
            let arguments: Vec<_> = arguments.split(',').map(str::trim).collect();
            return Some(Field::new(name, with_arguments(word, &arguments)?, true));
        }
        Some(match word {
            "json" => json_field(name),
            "uuid" => uuid_field(name),
            "blob" => blob_field(name),
            _ => Field::new(name, simple_type(word)?, true),
        })
    }

    fn nested(&mut self, word: &str, depth_left: usize) -> Option<DataType> {
        if word == "struct" {
            return Some(DataType::Struct(self.members(depth_left)?.into()));
        }
        let item = self.field("item", depth_left)?;
        match word {
            "list" => Some(DataType::List(item.into())),
            "large_list" => Some(DataType::LargeList(item.into())),
            "array" if item.metadata().is_empty() => {
                let length = self.after(',')?.word()?.parse().ok()?;
                vector_type(length, item.data_type().clone())
            }
            "map" => {
                let value = self.after(',')?.field("value", depth_left)?;
                Some(map_field("", item, value).data_type().clone())
            }
            _ => None,
        }
    }

    fn members(&mut self, depth_left: usize) -> Option<Vec<Field>> {
        let mut fields = Vec::new();
        let mut names = HashSet::new();
        loop {
            let name = self.quoted().or_else(|| self.word())?;
            names.insert(name).then_some(())?;
            fields.push(self.after(':')?.field(name, depth_left)?);
            if self.after(',').is_none() {
                return Some(fields);
            }
        }
    }

    fn after(&mut self, mark: char) -> Option<&mut Self> {
        self.rest = self.rest.trim_start().strip_prefix(mark)?;
        Some(self)
    }

    fn quoted(&mut self) -> Option<&'a str> {
        let name;
        (name, self.rest) = self.rest.trim_start().strip_prefix('`')?.split_once('`')?;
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

fn simple_type(word: &str) -> Option<DataType> {
    let found = simple_types().into_iter().find(|(name, _)| *name == word);
    found.map(|(_, data_type)| data_type)
}

fn with_arguments(word: &str, arguments: &[&str]) -> Option<DataType> {
    use DataType::*;
    let unit = |name: &str| Some(UNITS.iter().find(|(known, _)| *known == name)?.1);
    match (word, arguments) {
        ("decimal", [precision, scale]) => {
            decimal_type(precision.parse().ok()?, scale.parse().ok()?)
        }
        ("vector", [length]) => vector_type(length.parse().ok()?, Float32),
        ("vector", [length, number]) => vector_type(
            length.parse().ok()?,
            simple_type(number).filter(is_vector_number)?,
        ),
        ("binary", [length]) => length.parse().ok().filter(|n| *n > 0).map(FixedSizeBinary),
        ("duration", [name]) => unit(name).map(Duration),
        ("time", [name @ ("s" | "ms")]) => unit(name).map(Time32),
        ("time", [name]) => unit(name).map(Time64),
        ("timestamp", [name]) => Some(Timestamp(unit(name)?, Some("UTC".into()))),
        ("timestamp", [name, NO_ZONE]) => Some(Timestamp(unit(name)?, None)),
        ("timestamp", [name, zone]) if zone.parse::<Tz>().is_ok() => {
            Some(Timestamp(unit(name)?, Some((*zone).into())))
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_gives_a_type_of_that_name() {
        for name in [
            "blob",
            "binary(3)",
            "decimal(76,10)",
            "decimal(5,-2)",
            "time(s)",
            "duration(ns)",
            "timestamp(ns)",
            "timestamp(us, local)",
            "timestamp(ms, America/Port-au-Prince)",
            "timestamp(s, +05:30)",
            "large_list<vector(4, float16)>",
            "array<vector(2, uint8), 3>",
            "map<uuid, struct<a: json, `b c`: large_string>>",
        ] {
            let parsed = parse_type("v", name).map(|field| type_name(&field));
            assert_eq!(parsed.as_deref(), Ok(name));
        }
    }

    #[test]
    fn a_name_with_a_wrong_part_is_refused() {
        for name in [
            "decimal(77,0)",
            "timestamp(us, Mars)",
            "vector(3, int8)",
            "map<string>",
            "time(h)",
            "struct<`a: int32>",
        ] {
            assert!(parse_type("v", name).is_err(), "{name}");
        }
    }
}
