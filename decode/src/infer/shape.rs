//! What the values of each field have in common.
//!
//! Where rows disagree about a field, the first kind of value decides, and decoding rejects the others.

use std::borrow::Cow;
use std::collections::HashMap;

use arrow::array::{Array, ArrayRef, AsArray, GenericListArray, OffsetSizeTrait, RecordBatch};
use arrow::datatypes::{DECIMAL128_MAX_PRECISION, DataType, Field, Float64Type, TimeUnit};
use memwal_schema::{
    MAX_SPARSE_MEMBERS, children, converted, decimal_type, json_field, timestamp_type, uuid_field,
    vector_type,
};

use crate::Value;
use crate::value::{scalar, temporal};

/// Shorter lists of floats are more often coordinates or samples than embeddings.
pub(crate) const MIN_VECTOR_LENGTH: usize = 32;

#[derive(Debug, Default)]
pub(super) struct Members {
    /// The most fields that one object has had.
    widest: usize,
    shapes: Vec<(String, Shape)>,
    by_name: HashMap<String, usize>,
}

/// What the values of one field have had in common.
#[derive(Debug, Default)]
enum Shape {
    #[default]
    Null,
    /// The table has the column.
    Known,
    Settled(DataType),
    Json,
    /// Objects whose names keep changing.
    Sparse,
    Uuid,
    Whole {
        min: i128,
        max: i128,
    },
    /// JSON strings that have all been dates or timestamps.
    Instants(Instants),
    List(Lists),
    Struct(Members),
}

/// What the lists of one field have had in common.
#[derive(Debug, Default)]
struct Lists {
    item: Box<Shape>,
    /// The shortest and the longest seen.
    lengths: Option<(usize, usize)>,
    /// Whether float32 would change some number in them.
    needs_doubles: bool,
}

impl Members {
    /// The table has this column, so its values are not looked at.
    pub(super) fn leave_out(&mut self, name: &str) {
        self.push(name, Shape::Known);
    }

    pub(super) fn is_left_out(&self, name: &str) -> bool {
        let index = self.by_name.get(name);
        index.is_some_and(|index| matches!(self.shapes[*index].1, Shape::Known))
    }

    fn is_sparse(&self) -> bool {
        self.shapes.len() > MAX_SPARSE_MEMBERS.max(4 * self.widest)
    }

    /// Returns the index of the new field.
    fn push(&mut self, name: &str, shape: Shape) -> usize {
        self.by_name.insert(name.into(), self.shapes.len());
        self.shapes.push((name.into(), shape));
        self.shapes.len() - 1
    }

    /// Looks at the columns that are lists of floats, which may be vectors.
    pub(super) fn measure_lists(&mut self, batch: &RecordBatch) {
        for (field, column) in batch.schema_ref().fields().iter().zip(batch.columns()) {
            let is_floats = matches!(children(field), [item] if item.data_type().is_floating());
            let Some((shortest, longest)) = list_lengths(column).filter(|_| is_floats) else {
                continue;
            };
            let index = self.by_name.get(field.name()).copied();
            let index =
                index.unwrap_or_else(|| self.push(field.name(), Shape::List(Lists::default())));
            if let Shape::List(lists) = &mut self.shapes[index].1 {
                *lists.item = Shape::Settled(DataType::Float64);
                lists.needs_doubles |= has_doubles(column);
                lists.include_lengths(shortest, longest);
            }
        }
    }

    /// `None` once there are too many fields.
    pub(super) fn observe(
        &mut self,
        fields: &[(Cow<'_, str>, Value<'_>)],
        fields_left: &mut usize,
    ) -> Option<()> {
        self.widest = self.widest.max(fields.len());
        for (name, value) in fields {
            let index = match self.by_name.get(name.as_ref()) {
                Some(index) => *index,
                None => {
                    *fields_left = fields_left.checked_sub(1)?;
                    self.push(name, Shape::Null)
                }
            };
            self.shapes[index].1.observe(value, fields_left)?;
        }
        Some(())
    }

    pub(super) fn fields(&self) -> Vec<Field> {
        let field = |(name, shape): &(String, Shape)| shape.field(name);
        self.shapes.iter().filter_map(field).collect()
    }
}

impl Lists {
    fn include_lengths(&mut self, shortest: usize, longest: usize) {
        let (min, max) = self.lengths.unwrap_or((shortest, longest));
        self.lengths = Some((min.min(shortest), max.max(longest)));
    }

    /// `None` while no item has told its type.
    fn data_type(&self) -> Option<DataType> {
        let item = self.item.field("item")?;
        let (shortest, longest) = self.lengths.unwrap_or_default();
        let is_vector = shortest == longest && longest >= MIN_VECTOR_LENGTH;
        match vector(longest, self.needs_doubles) {
            Some(vector) if is_vector && item.data_type().is_floating() => Some(vector),
            _ => Some(DataType::List(item.into())),
        }
    }
}

pub(crate) fn is_double(item: &Value<'_>) -> bool {
    !scalar::float32(item).is_some_and(|float| scalar::reads_back(item, float))
}

fn has_doubles(lists: &ArrayRef) -> bool {
    let items = lists.as_list_opt::<i32>().map(GenericListArray::values);
    let items = items.or_else(|| lists.as_list_opt::<i64>().map(GenericListArray::values));
    let doubles = items.and_then(|items| items.as_primitive_opt::<Float64Type>());
    let needs_double = |item: f64| is_double(&Value::Float64(item));
    doubles.is_some_and(|doubles| doubles.iter().flatten().any(needs_double))
}

/// The shortest and the longest list. One with a null cannot be a vector, and counts as empty.
fn list_lengths(column: &ArrayRef) -> Option<(usize, usize)> {
    fn of<Offset: OffsetSizeTrait>(lists: &GenericListArray<Offset>) -> Option<(usize, usize)> {
        let rows = lists.offsets().lengths().enumerate();
        let present = rows.filter_map(|(row, length)| lists.is_valid(row).then_some(length));
        let has_null_item = lists.values().null_count() > 0;
        let lengths = present.chain(has_null_item.then_some(0));
        let ranges = lengths.map(|length| (length, length));
        ranges.reduce(|all, one| (all.0.min(one.0), all.1.max(one.1)))
    }
    match column.as_list_opt::<i32>() {
        Some(lists) => of(lists),
        None => of(column.as_list_opt::<i64>()?),
    }
}

impl Shape {
    fn first(value: &Value<'_>) -> Self {
        Self::Settled(match value {
            Value::Null | Value::Unchanged => return Self::Null,
            Value::Number(_) | Value::Int(_) => return Self::Whole { min: 0, max: 0 },
            Value::Quoted(_) => return Self::Instants(Instants::default()),
            Value::Object(_) => return Self::Struct(Members::default()),
            Value::Map(_) => return Self::Json,
            Value::List(_) => return Self::List(Lists::default()),
            Value::Bool(_) => DataType::Boolean,
            Value::Uuid(_) => return Self::Uuid,
            Value::Text(_) | Value::Cell(_) | Value::LongDecimal(_) => DataType::Utf8,
            Value::Duration { .. } => DataType::Duration(TimeUnit::Microsecond),
            Value::Bytes(_) => DataType::Binary,
            Value::UInt(_) => DataType::UInt64,
            Value::Float32(_) => DataType::Float32,
            Value::Float64(_) => DataType::Float64,
            Value::Decimal { scale, .. } => {
                decimal_type(DECIMAL128_MAX_PRECISION, *scale).unwrap_or(DataType::Utf8)
            }
            Value::Date { .. } => DataType::Date32,
            Value::Time { .. } => DataType::Time64(TimeUnit::Microsecond),
            Value::Timestamp { .. } => timestamp_type(),
        })
    }

    fn observe(&mut self, value: &Value<'_>, fields_left: &mut usize) -> Option<()> {
        if matches!(self, Self::Null) {
            *self = Self::first(value);
        }
        match (&mut *self, value) {
            (Self::Whole { .. }, Value::Number(text)) if text.contains(['.', 'e', 'E']) => {
                *self = Self::Settled(DataType::Float64);
            }
            (Self::Whole { .. }, Value::Float64(_)) => *self = Self::Settled(DataType::Float64),
            (Self::Whole { min, max }, Value::Number(_) | Value::Int(_)) => {
                let number = scalar::exact(value, 0).unwrap_or(0);
                (*min, *max) = (number.min(*min), number.max(*max));
            }
            (Self::Instants(instants), Value::Quoted(text)) => {
                match temporal::parse_instant(text) {
                    Some(nanos) if !text.starts_with(['+', '-']) => {
                        instants.observe(nanos, text.len() > "2025-03-04".len())
                    }
                    _ => *self = Self::Settled(DataType::Utf8),
                }
            }
            (Self::List(lists), Value::List(items)) => {
                let has_null = items.contains(&Value::Null);
                let length = if has_null { 0 } else { items.len() };
                if !lists.needs_doubles && length >= MIN_VECTOR_LENGTH {
                    lists.needs_doubles = items.iter().any(is_double);
                }
                lists.include_lengths(length, length);
                for value in items {
                    lists.item.observe(value, fields_left)?;
                }
            }
            (Self::Struct(members), Value::Object(fields)) => {
                members.observe(fields, fields_left)?;
                if members.is_sparse() {
                    *fields_left += members.shapes.len();
                    *self = Self::Sparse;
                }
            }
            _ => {}
        }
        Some(())
    }

    fn field(&self, name: &str) -> Option<Field> {
        let data_type = match self {
            Self::Null | Self::Known => return None,
            Self::Uuid => return Some(uuid_field(name)),
            Self::Sparse => return Some(converted(&json_field(name), json_field(name))),
            Self::Settled(data_type) => Some(data_type.clone()),
            Self::Instants(instants) => Some(instants.data_type()),
            Self::Json => None,
            Self::Whole { min, max } => Some(whole_type(*min, *max)),
            Self::List(lists) => lists.data_type(),
            Self::Struct(members) => {
                let fields = members.fields();
                (!fields.is_empty()).then(|| DataType::Struct(fields.into()))
            }
        };
        // Only empty lists or objects were seen. `json` holds them, and whatever follows.
        Some(data_type.map_or_else(|| json_field(name), |known| Field::new(name, known, true)))
    }
}

pub(crate) fn vector(length: usize, needs_doubles: bool) -> Option<DataType> {
    use DataType::{Float32, Float64};
    let number = if needs_doubles { Float64 } else { Float32 };
    vector_type(length.try_into().ok()?, number)
}

pub(crate) fn whole_type(min: i128, max: i128) -> DataType {
    match (i64::try_from(min), i64::try_from(max)) {
        (Ok(_), Ok(_)) => DataType::Int64,
        _ if min >= 0 && u64::try_from(max).is_ok() => DataType::UInt64,
        _ => DataType::Decimal128(DECIMAL128_MAX_PRECISION, 0),
    }
}

/// What some dates and timestamps need of their column.
#[derive(Debug, Default)]
pub(crate) struct Instants {
    has_time: bool,
    needs_nanoseconds: bool,
    /// Nanoseconds reach only from the year 1677 to 2262.
    is_far: bool,
}

impl Instants {
    pub(crate) fn observe(&mut self, nanos: i128, has_time: bool) {
        self.has_time |= has_time;
        self.needs_nanoseconds |= nanos % 1000 != 0;
        self.is_far |= i64::try_from(nanos).is_err();
    }

    pub(crate) fn data_type(&self) -> DataType {
        match self {
            Self {
                has_time: false, ..
            } => DataType::Date32,
            Self {
                needs_nanoseconds: false,
                ..
            } => timestamp_type(),
            Self { is_far: false, .. } => {
                DataType::Timestamp(TimeUnit::Nanosecond, Some("UTC".into()))
            }
            _ => DataType::Utf8,
        }
    }
}
