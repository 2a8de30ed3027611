//! The keys and values that Kafka Connect writes, with or without an envelope that holds their schema.

use std::borrow::Cow;
use std::sync::OnceLock;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::connect_type::{Fields, Type, items, text_of};
use super::{WriterSchema, members_of};
use crate::value::scalar;
use crate::{Limits, Value, parse_json};

const MAX_REMEMBERED_SCHEMAS: usize = 16;
/// What PostgreSQL's arrays of UUIDs hold in place of the usual placeholder.
const UNAVAILABLE_UUID: &str = "b68a35a7-17ad-35b3-af2a-ae46edb4545a";

/// A key or a value that Kafka Connect wrote.
#[derive(Debug)]
pub struct ConnectRecord<'a> {
    /// As it was written. Null in a tombstone.
    pub payload: Value<'a>,
    schema: Schema<'a>,
}

#[derive(Debug)]
enum Schema<'a> {
    /// Only the parts that are needed are turned into types.
    Envelope(Value<'a>),
    Known(&'a Type),
    None,
}

/// A row of a [`ConnectRecord`], with its values as they are meant.
#[derive(Debug)]
pub struct ConnectRow<'a> {
    pub fields: Fields<'a>,
    row_type: Cow<'a, Type>,
}

/// Remembers the schemas in JSON envelopes. Every message repeats its schema, which is most of its bytes.
#[derive(Debug, Default)]
pub struct ConnectSchemas([OnceLock<Remembered>; MAX_REMEMBERED_SCHEMAS]);

#[derive(Debug)]
struct Remembered {
    /// All that precedes the payload.
    prefix: Box<[u8]>,
    root: Type,
}

impl ConnectSchemas {
    /// Parses JSON, with or without an envelope.
    pub fn parse<'a>(
        &'a self,
        json: &'a [u8],
        limits: &Limits,
    ) -> Result<ConnectRecord<'a>, String> {
        for known in self.0.iter().map_while(OnceLock::get) {
            if let Some([payload @ .., b'}']) = json.strip_prefix(&*known.prefix)
                && let Ok(payload) = parse_json(payload, limits)
            {
                let schema = Schema::Known(&known.root);
                return Ok(ConnectRecord { payload, schema });
            }
        }
        let value = parse_json(json, limits).map_err(|error| error.to_string())?;
        let record = ConnectRecord::new(value, None);
        if let Schema::Envelope(schema) = &record.schema
            && let Some(free) = self.0.iter().find(|slot| slot.get().is_none())
            && let Some(prefix) = envelope_prefix(json, limits)
        {
            let (prefix, root) = (prefix.into(), Type::of_connect(schema));
            free.get_or_init(|| Remembered { prefix, root });
        }
        Ok(record)
    }
}

/// `None` unless the payload comes last.
fn envelope_prefix<'j>(json: &'j [u8], limits: &Limits) -> Option<&'j [u8]> {
    const NAME: &[u8] = br#""payload":"#;
    let prefix = &json[..memchr::memmem::find(json, NAME)? + NAME.len()];
    let emptied = [prefix, b"null}"].concat();
    let is_whole = parse_json(&emptied, limits).is_ok_and(|emptied| is_envelope(&emptied));
    is_whole.then_some(prefix)
}

impl<'a> ConnectRecord<'a> {
    /// `registered` is the schema that `value` was decoded with.
    pub fn new(mut value: Value<'a>, registered: Option<&'a WriterSchema>) -> Self {
        if is_envelope(&value) {
            return Self {
                schema: Schema::Envelope(take(&mut value, "schema")),
                payload: take(&mut value, "payload"),
            };
        }
        let root = registered.and_then(WriterSchema::connect_type);
        Self {
            schema: root.map_or(Schema::None, Schema::Known),
            payload: value,
        }
    }

    /// Takes out the field `name`, as it was written.
    pub fn take(&mut self, name: &str) -> Value<'a> {
        take(&mut self.payload, name)
    }

    /// Takes out the row in the field `name`. A value equal to `placeholder` becomes [`Value::Unchanged`].
    pub fn take_row(
        &mut self,
        name: &str,
        placeholder: &str,
    ) -> Result<Option<ConnectRow<'a>>, String> {
        let Value::Object(fields) = self.take(name) else {
            return Ok(None);
        };
        let row_type = match &self.schema {
            Schema::Envelope(schema) => {
                let mut members = items(schema.member("fields")).iter();
                let found = members.find(|field| text_of(field, "field") == name);
                Cow::Owned(found.map(Type::of_connect).unwrap_or_default())
            }
            Schema::Known(root) => root
                .member(name, 0)
                .map_or_else(Cow::default, Cow::Borrowed),
            Schema::None => Cow::default(),
        };
        ConnectRow::new(fields, row_type, placeholder).map(Some)
    }

    /// The whole record as a row, as a key or a flattened event is. `placeholder` is as in [`Self::take_row`].
    pub fn into_row(self, placeholder: &str) -> Result<ConnectRow<'a>, String> {
        match self.payload {
            Value::Object(fields) => ConnectRow::new(fields, self.schema.root(), placeholder),
            other => Err(format!("expected an object, found {}", other.shown())),
        }
    }

    /// The whole record as the one value that it means.
    pub fn into_value(self) -> Result<Value<'a>, String> {
        self.schema.root().read(self.payload)
    }
}

impl<'a> Schema<'a> {
    fn root(self) -> Cow<'a, Type> {
        match self {
            Self::Envelope(schema) => Cow::Owned(Type::of_connect(&schema)),
            Self::Known(root) => Cow::Borrowed(root),
            Self::None => Cow::default(),
        }
    }
}

impl<'a> ConnectRow<'a> {
    pub fn untyped(fields: Fields<'a>) -> Self {
        let row_type = Cow::default();
        Self { fields, row_type }
    }

    fn new(
        mut fields: Fields<'a>,
        row_type: Cow<'a, Type>,
        placeholder: &str,
    ) -> Result<Self, String> {
        for (_, value) in &mut fields {
            if is_placeholder(value, placeholder) {
                *value = Value::Unchanged;
            }
        }
        row_type.read_fields(&mut fields)?;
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

fn is_envelope(value: &Value<'_>) -> bool {
    let Value::Object(fields) = value else {
        return false;
    };
    let has = |name: &str| fields.iter().any(|(field, _)| field == name);
    let fits = || match (value.member("schema"), value.member("payload")) {
        (Value::Object(_) | Value::Null, Value::Object(_) | Value::Null) => true,
        (schema, _) => schema.member("type").as_text().is_some(),
    };
    fields.len() == 2 && has("schema") && has("payload") && fits()
}

fn take<'a>(object: &mut Value<'a>, name: &str) -> Value<'a> {
    let Value::Object(fields) = object else {
        return Value::Null;
    };
    match fields.iter_mut().find(|(field, _)| field == name) {
        Some((_, value)) => std::mem::replace(value, Value::Null),
        None => Value::Null,
    }
}
