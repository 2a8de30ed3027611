//! The keys and values that Kafka Connect writes, with or without an envelope that holds their schema.

use std::borrow::Cow;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::connect_type::{Fields, Type, items, member, text_of};
use super::{WriterSchema, members_of};
use crate::Value;
use crate::value::scalar;

/// What PostgreSQL's arrays of UUIDs hold in place of the usual placeholder.
const UNAVAILABLE_UUID: &str = "b68a35a7-17ad-35b3-af2a-ae46edb4545a";

/// A key or a value that Kafka Connect wrote.
#[derive(Debug)]
pub struct ConnectRecord<'a> {
    fields: Fields<'a>,
    schema: Schema<'a>,
}

#[derive(Debug)]
enum Schema<'a> {
    /// Only the parts that are needed are turned into types.
    Envelope(Value<'a>),
    Registered(&'a Type),
    None,
}

/// A row of a [`ConnectRecord`], with its values as they are meant.
#[derive(Debug)]
pub struct ConnectRow<'a> {
    pub fields: Fields<'a>,
    row_type: Cow<'a, Type>,
}

impl<'a> ConnectRecord<'a> {
    /// `registered` is the schema that `value` was decoded with. `None` if the record is null.
    pub fn new(
        value: Value<'a>,
        registered: Option<&'a WriterSchema>,
    ) -> Result<Option<Self>, String> {
        let mut schema = registered
            .and_then(WriterSchema::connect_type)
            .map_or(Schema::None, Schema::Registered);
        let payload = match value {
            Value::Object(mut fields) if fields.len() == 2 && is_envelope(&fields) => {
                schema = Schema::Envelope(take(&mut fields, "schema"));
                take(&mut fields, "payload")
            }
            bare => bare,
        };
        match payload {
            Value::Object(fields) => Ok(Some(Self { fields, schema })),
            Value::Null => Ok(None),
            other => Err(format!("expected an object, found {}", other.shown())),
        }
    }

    /// A field as it was written.
    pub fn get(&self, name: &str) -> Option<&Value<'a>> {
        let (_, value) = self.fields.iter().find(|(field, _)| field == name)?;
        Some(value)
    }

    /// Takes out the row in the field `name`. A value equal to `placeholder` becomes [`Value::Unchanged`].
    pub fn take_row(
        &mut self,
        name: &str,
        placeholder: &str,
    ) -> Result<Option<ConnectRow<'a>>, String> {
        let Value::Object(mut fields) = take(&mut self.fields, name) else {
            return Ok(None);
        };
        for (_, value) in &mut fields {
            if is_placeholder(value, placeholder) {
                *value = Value::Unchanged;
            }
        }
        let row_type = match &self.schema {
            Schema::Envelope(schema) => {
                let mut members = items(member(schema, "fields")).iter();
                let found = members.find(|field| text_of(field, "field") == name);
                Cow::Owned(found.map(Type::of_connect).unwrap_or_default())
            }
            Schema::Registered(root) => root
                .member(name, 0)
                .map_or_else(Cow::default, Cow::Borrowed),
            Schema::None => Cow::default(),
        };
        ConnectRow::new(fields, row_type).map(Some)
    }

    /// The whole record as a row, as a key is.
    pub fn into_row(self) -> Result<ConnectRow<'a>, String> {
        let row_type = match self.schema {
            Schema::Envelope(schema) => Cow::Owned(Type::of_connect(&schema)),
            Schema::Registered(root) => Cow::Borrowed(root),
            Schema::None => Cow::default(),
        };
        ConnectRow::new(self.fields, row_type)
    }
}

impl<'a> ConnectRow<'a> {
    fn new(fields: Fields<'a>, row_type: Cow<'a, Type>) -> Result<Self, String> {
        let fields = row_type.read_fields(fields)?;
        Ok(Self { fields, row_type })
    }

    /// Whether a schema says what its numbers and texts stand for.
    pub fn is_typed(&self) -> bool {
        matches!(*self.row_type, Type::Struct(_))
    }

    /// Whether this field is a bit string, or no schema says what it is.
    pub fn may_be_bits(&self, name: &str) -> bool {
        matches!(self.row_type.member(name, 0), Some(Type::Bits) | None)
    }

    /// The fields that its schema describes, for [`crate::Inference::expect`].
    pub fn typed_fields(&self) -> arrow::datatypes::Fields {
        members_of(self.row_type.field())
    }
}

/// The placeholder takes the form of its column: text, bytes, an array of either, or a map, which
/// may be JSON text.
fn is_placeholder(value: &Value<'_>, placeholder: &str) -> bool {
    let is_base64 = |text: &str| {
        text.len() == placeholder.len().div_ceil(3) * 4
            && text == BASE64_STANDARD.encode(placeholder)
    };
    let is_hstore = |text: &str| {
        text.len() == 2 * placeholder.len() + r#"{"":""}"#.len()
            && text == format!(r#"{{"{placeholder}":"{placeholder}"}}"#)
    };
    match value {
        Value::Quoted(text) => text == placeholder || is_base64(text) || is_hstore(text),
        Value::Text(text) => text == placeholder || is_hstore(text),
        Value::Bytes(bytes) => **bytes == *placeholder.as_bytes(),
        Value::List(only) if only.len() == 1 => {
            is_placeholder(&only[0], placeholder) || only[0].as_text() == Some(UNAVAILABLE_UUID)
        }
        Value::List(items) => {
            let bytes = placeholder.bytes().map(|byte| Some(i128::from(byte)));
            items.len() == placeholder.len()
                && items.iter().map(|item| scalar::exact(item, 0)).eq(bytes)
        }
        Value::Object(entries) | Value::Map(entries) => {
            matches!(&entries[..], [(name, _)] if name == placeholder)
        }
        _ => false,
    }
}

fn is_envelope(fields: &Fields<'_>) -> bool {
    let has = |name: &str| {
        fields
            .iter()
            .any(|(field, value)| field == name && matches!(value, Value::Object(_) | Value::Null))
    };
    has("schema") && has("payload")
}

fn take<'a>(fields: &mut Fields<'a>, name: &str) -> Value<'a> {
    match fields.iter_mut().find(|(field, _)| field == name) {
        Some((_, value)) => std::mem::replace(value, Value::Null),
        None => Value::Null,
    }
}
