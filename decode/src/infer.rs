//! Chooses column types from rows.
//!
//! Where rows disagree about a column, the first kind of value decides, and decoding rejects the
//! others.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::{DECIMAL128_MAX_PRECISION, DataType, Field, Fields, Schema, TimeUnit};

use crate::types::{self, json_field};
use crate::{Error, Limits, Value, scalar, temporal};

/// Shorter lists of floats are more often coordinates or samples than embeddings.
const MIN_VECTOR_LENGTH: usize = 32;

/// Looks at rows, then proposes a schema.
#[derive(Debug)]
pub struct Inference {
    root: Members,
    walk: Walk,
    limit: usize,
}

#[derive(Debug)]
struct Walk {
    fields_left: usize,
    /// A specimen's lists say nothing about the lengths of real ones.
    is_specimen: bool,
}

#[derive(Debug, Default)]
struct Members {
    shapes: Vec<(String, Shape)>,
    by_name: HashMap<String, usize>,
}

/// What the values of one field have had in common.
#[derive(Debug, Default)]
enum Shape {
    #[default]
    Null,
    Settled(DataType),
    Json,
    Whole {
        min: i128,
        max: i128,
    },
    /// JSON strings, and the narrowest of date, timestamp and string that holds them all.
    Quoted(DataType),
    /// `lengths` is the shortest and the longest seen.
    List {
        item: Box<Shape>,
        lengths: Option<(usize, usize)>,
    },
    Struct(Members),
}

impl Inference {
    pub fn new(limits: &Limits) -> Self {
        Self {
            root: Members::default(),
            walk: Walk {
                fields_left: limits.columns,
                is_specimen: false,
            },
            limit: limits.columns,
        }
    }

    pub fn observe(&mut self, row: &Value<'_>) -> Result<(), Error> {
        let Value::Object(fields) = row else {
            return Ok(());
        };
        let observed = self.root.observe(fields, &mut self.walk);
        observed.ok_or_else(|| Error::TooLarge(format!("more than {} columns", self.limit)))
    }

    /// Takes the types of a [`crate::WriterSchema::specimen`], before the rows of that schema.
    pub fn expect(&mut self, specimen: &Value<'_>) -> Result<(), Error> {
        self.walk.is_specimen = true;
        let observed = self.observe(specimen);
        self.walk.is_specimen = false;
        observed
    }

    /// Takes the types that an Arrow schema declares.
    pub(crate) fn declare(&mut self, fields: &Fields) {
        self.root = Members::declared(fields);
    }

    /// The fields seen, all nullable. A field that was always null has no type yet and is left out.
    pub fn finish(self) -> Schema {
        Schema::new(self.root.fields())
    }
}

impl Members {
    fn declared(fields: &Fields) -> Self {
        let shape = |field: &Arc<Field>| (field.name().clone(), Shape::declared(field.data_type()));
        Self {
            shapes: fields.iter().map(shape).collect(),
            by_name: HashMap::new(),
        }
    }

    /// `None` once there are too many fields.
    fn observe(
        &mut self,
        fields: &[(std::borrow::Cow<'_, str>, Value<'_>)],
        walk: &mut Walk,
    ) -> Option<()> {
        for (name, value) in fields {
            let index = match self.by_name.get(name.as_ref()) {
                Some(index) => *index,
                None => {
                    walk.fields_left = walk.fields_left.checked_sub(1)?;
                    self.by_name.insert(name.to_string(), self.shapes.len());
                    self.shapes.push((name.to_string(), Shape::Null));
                    self.shapes.len() - 1
                }
            };
            self.shapes[index].1.observe(value, walk)?;
        }
        Some(())
    }

    fn fields(&self) -> Vec<Field> {
        let shapes = self.shapes.iter();
        shapes
            .filter_map(|(name, shape)| shape.field(name))
            .collect()
    }
}

impl Shape {
    fn declared(data_type: &DataType) -> Self {
        use DataType::*;
        let list = |item: &Field| Self::List {
            item: Self::declared(item.data_type()).into(),
            lengths: None,
        };
        Self::Settled(match data_type {
            Null => return Self::Null,
            Dictionary(_, values) => return Self::declared(values),
            Struct(fields) => return Self::Struct(Members::declared(fields)),
            Map(..) => return Self::Json,
            List(item) | LargeList(item) => return list(item),
            FixedSizeList(item, length) => match types::vector(*length) {
                Some(vector) if item.data_type().is_floating() => vector,
                _ => return list(item),
            },
            Float16 => Float32,
            Date32 | Date64 => Date32,
            Timestamp(..) => types::timestamp(),
            Time32(_) | Time64(_) => Time64(TimeUnit::Microsecond),
            Decimal32(precision, scale)
            | Decimal64(precision, scale)
            | Decimal128(precision, scale)
            | Decimal256(precision, scale) => decimal(*precision, *scale),
            Binary | LargeBinary | BinaryView | FixedSizeBinary(_) => Binary,
            plain if plain.is_numeric() || plain == &Boolean => plain.clone(),
            // Strings, and types that decoding will reject by name.
            _ => Utf8,
        })
    }

    fn first(value: &Value<'_>) -> Self {
        Self::Settled(match value {
            Value::Null => return Self::Null,
            Value::Number(_) | Value::Int(_) => return Self::Whole { min: 0, max: 0 },
            Value::Quoted(_) => return Self::Quoted(DataType::Date32),
            Value::Object(_) => return Self::Struct(Members::default()),
            Value::Map(_) => return Self::Json,
            Value::List(_) => {
                return Self::List {
                    item: Box::default(),
                    lengths: None,
                };
            }
            Value::Bool(_) => DataType::Boolean,
            Value::Text(_) => DataType::Utf8,
            Value::Bytes(_) => DataType::Binary,
            Value::UInt(_) => DataType::UInt64,
            Value::Float32(_) => DataType::Float32,
            Value::Float64(_) => DataType::Float64,
            Value::Decimal { scale, .. } => decimal(DECIMAL128_MAX_PRECISION, *scale),
            Value::Date { .. } => DataType::Date32,
            Value::Time { .. } => DataType::Time64(TimeUnit::Microsecond),
            Value::Timestamp { .. } => types::timestamp(),
        })
    }

    fn observe(&mut self, value: &Value<'_>, walk: &mut Walk) -> Option<()> {
        if matches!(self, Self::Null) {
            *self = Self::first(value);
        }
        match (&mut *self, value) {
            (Self::Whole { .. }, Value::Number(text)) if text.contains(['.', 'e', 'E']) => {
                *self = Self::Settled(DataType::Float64);
            }
            (Self::Whole { min, max }, Value::Number(_) | Value::Int(_)) => {
                let number = scalar::exact(value, 0).unwrap_or(0);
                (*min, *max) = (number.min(*min), number.max(*max));
            }
            (Self::Quoted(narrowest), Value::Quoted(text)) if *narrowest != DataType::Utf8 => {
                let step_nanos = temporal::nanos_per(&TimeUnit::Microsecond);
                if temporal::instant(value, step_nanos).is_none() {
                    *narrowest = DataType::Utf8;
                } else if text.len() > "2025-03-04".len() {
                    *narrowest = types::timestamp();
                }
            }
            (Self::List { item, lengths }, Value::List(items)) => {
                let (shortest, longest) = lengths.unwrap_or((usize::MAX, 0));
                if !walk.is_specimen {
                    *lengths = Some((shortest.min(items.len()), longest.max(items.len())));
                }
                for value in items {
                    item.observe(value, walk)?;
                }
            }
            (Self::Struct(members), Value::Object(fields)) => members.observe(fields, walk)?,
            _ => {}
        }
        Some(())
    }

    fn field(&self, name: &str) -> Option<Field> {
        let data_type = match self {
            Self::Null => return None,
            Self::Settled(data_type) | Self::Quoted(data_type) => Some(data_type.clone()),
            Self::Json => None,
            Self::Whole { min, max } => Some(whole_type(*min, *max)),
            Self::List { item, lengths } => item.field("item").map(|item| {
                let same = lengths
                    .and_then(|(shortest, longest)| (shortest == longest).then_some(longest));
                let long = same.filter(|length| *length >= MIN_VECTOR_LENGTH);
                let vector = long.filter(|_| item.data_type().is_floating());
                let vector = vector.and_then(|length| types::vector(length.try_into().ok()?));
                vector.unwrap_or_else(|| DataType::List(item.into()))
            }),
            Self::Struct(members) => {
                let fields = members.fields();
                (!fields.is_empty()).then(|| DataType::Struct(fields.into()))
            }
        };
        // Only empty lists or objects were seen. `json` holds them, and whatever follows.
        Some(data_type.map_or_else(|| json_field(name), |known| Field::new(name, known, true)))
    }
}

fn whole_type(min: i128, max: i128) -> DataType {
    match (i64::try_from(min), i64::try_from(max)) {
        (Ok(_), Ok(_)) => DataType::Int64,
        _ if min >= 0 && u64::try_from(max).is_ok() => DataType::UInt64,
        _ => decimal(DECIMAL128_MAX_PRECISION, 0),
    }
}

fn decimal(precision: u8, scale: i8) -> DataType {
    let most = DECIMAL128_MAX_PRECISION;
    match u8::try_from(scale) {
        Ok(scale) => {
            DataType::Decimal128(precision.max(scale).clamp(1, most), scale.min(most) as i8)
        }
        Err(_) => DataType::Decimal128(most, 0),
    }
}
