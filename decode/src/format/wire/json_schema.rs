//! The fields that a JSON Schema describes. Where it leaves a type open, the values decide.

use arrow::datatypes::{DataType, Field, Fields};
use memwal_schema::{timestamp_type, uuid_field};
use serde_json::Value as Json;

use super::{MAX_RECORDS, anything, list_of, map_of, members_of, record_of, unnamed};

const MAX_DEPTH: usize = 24;

/// `references` are the names and texts of the schemas that this one refers to.
pub(super) fn fields(text: &str, references: &[(String, String)]) -> Fields {
    let parse = |text: &str| serde_json::from_str::<Json>(text).unwrap_or_default();
    let root = parse(text);
    let others: Vec<_> = references
        .iter()
        .map(|(name, text)| (name.as_str(), parse(text)))
        .collect();
    let mut walk = Walk {
        others: &others,
        within: Vec::new(),
        parts_left: MAX_RECORDS * 16,
    };
    members_of(walk.field(&root, &root))
}

struct Walk<'a> {
    others: &'a [(&'a str, Json)],
    /// The schemas that lead to the current one.
    within: Vec<&'a Json>,
    parts_left: usize,
}

impl<'a> Walk<'a> {
    /// `document` is the one that `schema` is a part of.
    fn field(&mut self, schema: &'a Json, document: &'a Json) -> Field {
        let is_recursive = self.within.iter().any(|outer| std::ptr::eq(*outer, schema));
        if is_recursive || self.within.len() > MAX_DEPTH || self.parts_left == 0 {
            return anything();
        }
        self.parts_left -= 1;
        self.within.push(schema);
        let field = match self.referred_to(schema, document) {
            Some((schema, document)) => self.field(schema, document),
            None => self.described(schema, document),
        };
        self.within.pop();
        field
    }

    fn referred_to(&self, schema: &'a Json, document: &'a Json) -> Option<(&'a Json, &'a Json)> {
        let reference = schema["$ref"].as_str()?;
        let (name, pointer) = reference.split_once('#').unwrap_or((reference, ""));
        let document = match name {
            "" => document,
            _ => &self.others.iter().find(|(known, _)| *known == name)?.1,
        };
        Some((document.pointer(pointer)?, document))
    }

    fn described(&mut self, schema: &'a Json, document: &'a Json) -> Field {
        if let Some(choices) = schema["oneOf"].as_array().or(schema["anyOf"].as_array()) {
            let mut others = choices.iter().filter(|choice| choice["type"] != "null");
            return match (others.next(), others.next()) {
                (Some(only), None) => self.field(only, document),
                _ => anything(),
            };
        }
        let types = schema["type"]
            .as_array()
            .map_or(std::slice::from_ref(&schema["type"]), Vec::as_slice);
        let types: Vec<_> = types
            .iter()
            .filter_map(Json::as_str)
            .filter(|name| *name != "null")
            .collect();
        let (properties, others) = (
            schema["properties"].as_object(),
            &schema["additionalProperties"],
        );
        match (&types[..], properties) {
            (["object"] | [], Some(properties)) => record_of(
                properties
                    .iter()
                    .map(|(name, member)| (name.clone(), self.field(member, document))),
            ),
            (["object"], None) if others.is_object() => {
                map_of(unnamed(DataType::Utf8), self.field(others, document))
            }
            (["array"], _) if schema["items"].is_object() => {
                list_of(self.field(&schema["items"], document))
            }
            (["string"], _) => formatted(schema["format"].as_str().unwrap_or_default()),
            (["integer"], _) => unnamed(DataType::Int64),
            (["number"] | ["integer", "number"] | ["number", "integer"], _) => {
                unnamed(DataType::Float64)
            }
            (["boolean"], _) => unnamed(DataType::Boolean),
            ([], None) => unnamed(DataType::Null),
            _ => anything(),
        }
    }
}

/// A `time` has an offset there, and a `duration` may have months, so both stay text.
fn formatted(format: &str) -> Field {
    match format {
        "date-time" => unnamed(timestamp_type()),
        "date" => unnamed(DataType::Date32),
        "uuid" => uuid_field("item"),
        _ => unnamed(DataType::Utf8),
    }
}
