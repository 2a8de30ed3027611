//! Chooses column types from rows.
//!
//! Where rows disagree about a column, the first kind of value decides, and decoding rejects the
//! others.

pub(crate) mod join;

use std::borrow::Cow;
use std::collections::HashMap;

use arrow::array::{Array, ArrayRef, AsArray, GenericListArray, OffsetSizeTrait, RecordBatch};
use arrow::datatypes::{
    DECIMAL128_MAX_PRECISION, DataType, Field, Fields, Float64Type, Schema, TimeUnit,
};
use memwal_schema::{is_json, json_field, timestamp_type, vector_type};

use crate::format::body::Content;
use crate::format::csv::Survey;
use crate::format::json;
use crate::value::{scalar, temporal};
use crate::{Body, Constants, Error, Limits, OnError, Problem, ReadOptions, Value};

/// Shorter lists of floats are more often coordinates or samples than embeddings.
pub(crate) const MIN_VECTOR_LENGTH: usize = 32;

/// Looks at rows, then proposes a schema.
#[derive(Debug)]
pub struct Inference {
    root: Members,
    walk: Walk,
    survey: Survey,
    known: Fields,
    limits: Limits,
}

#[derive(Debug)]
struct Walk {
    fields_left: usize,
    /// Set while reading a schema's sample row, whose lists say nothing about the lengths of real ones.
    is_sample: bool,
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
    /// The table has the column.
    Known,
    Settled(DataType),
    Json,
    Whole {
        min: i128,
        max: i128,
    },
    /// JSON strings, and the narrowest of date, timestamp and string that holds them all.
    Quoted(DataType),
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

impl Inference {
    pub fn new(limits: &Limits) -> Self {
        Self {
            root: Members::default(),
            walk: Walk {
                fields_left: limits.columns,
                is_sample: false,
            },
            survey: Survey::default(),
            known: Fields::empty(),
            limits: *limits,
        }
    }

    /// Matches CSV headers, in any letter case, with a table's columns and with further `names`.
    /// Columns that the table has are left out of the result, unless they may gain nested fields.
    pub fn for_table(columns: &Schema, names: &[String], limits: &Limits) -> Self {
        let mut inference = Self::new(limits);
        let fields = columns.fields();
        let only_named = names.iter().filter(|name| fields.find(name).is_none());
        let only_named = only_named.map(|name| Field::new(name, DataType::Null, true).into());
        inference.known = fields.iter().cloned().chain(only_named).collect();
        for field in fields.iter().filter(|field| !field.data_type().is_nested()) {
            inference.root.push(field.name(), Shape::Known);
        }
        inference
    }

    /// Looks at every row of the body. Bad rows are left for decoding to report.
    pub fn observe_body(&mut self, body: &Body) -> Result<(), Error> {
        let limits = self.limits;
        self.observe_constants(body.constants());
        body.read(&limits, |content| match content {
            Content::Json(text) => json::for_each_row(text, &limits, OnError::Skip, |_, row| {
                row.map_or(Ok(()), |row| self.observe(row))
            }),
            Content::Csv(None) => Ok(()),
            Content::Csv(Some(sheet)) => {
                self.survey
                    .observe(&sheet, &self.known, body.options().conventions, &limits)
            }
            Content::Batches(schema, batches) => {
                self.root.declare(schema.fields());
                for batch in &batches {
                    self.root.measure_lists(batch);
                }
                Ok(())
            }
        })
    }

    pub fn observe_constants(&mut self, constants: &Constants) {
        self.survey.observe_constants(constants, &self.known);
    }

    /// `given`, plus the text formats of numbers and dates that all CSV rows so far agree on. A part of
    /// those rows may be too short to show them. Fails if some value stays ambiguous.
    pub fn settled_options(&self, given: &ReadOptions) -> Result<ReadOptions, Problem> {
        let (agreed, mut options) = (self.survey.agreed()?, *given);
        options.conventions.decimal = given.conventions.decimal.or(agreed.decimal);
        options.conventions.dates = given.conventions.dates.or(agreed.dates);
        options.conventions.is_by_column |= agreed.is_by_column;
        Ok(options)
    }

    pub fn observe(&mut self, row: &Value<'_>) -> Result<(), Error> {
        let Value::Object(fields) = row else {
            return Ok(());
        };
        let observed = self.root.observe(fields, &mut self.walk);
        observed.ok_or_else(|| Error::too_many_columns(self.limits.columns))
    }

    /// Takes the types of a [`crate::WriterSchema::sample`], before the rows of that schema.
    pub fn expect(&mut self, sample: &Value<'_>) -> Result<(), Error> {
        self.walk.is_sample = true;
        let observed = self.observe(sample);
        self.walk.is_sample = false;
        observed
    }

    /// The fields seen, all nullable. A field that was always null has no type yet and is left out.
    pub fn finish(self) -> Schema {
        let mut fields = self.root.fields();
        let mut from_csv = self.survey.fields();
        from_csv.retain(|field| fields.iter().all(|known| known.name() != field.name()));
        fields.extend(from_csv);
        Schema::new(fields)
    }
}

impl Members {
    /// Returns the index of the new field.
    fn push(&mut self, name: &str, shape: Shape) -> usize {
        self.by_name.insert(name.into(), self.shapes.len());
        self.shapes.push((name.into(), shape));
        self.shapes.len() - 1
    }

    /// Takes the types that an Arrow schema declares, for the fields that have none yet.
    fn declare(&mut self, fields: &Fields) {
        for field in fields {
            let index = self.by_name.get(field.name()).copied();
            let index = index.unwrap_or_else(|| self.push(field.name(), Shape::Null));
            if let (_, shape @ Shape::Null) = &mut self.shapes[index] {
                *shape = Shape::of_field(field);
            }
        }
    }

    /// Parquet and pandas have no lists of fixed length, so a vector shows only by its rows.
    fn measure_lists(&mut self, batch: &RecordBatch) {
        for (field, column) in batch.schema_ref().fields().iter().zip(batch.columns()) {
            if let Some(index) = self.by_name.get(field.name())
                && let Shape::List(lists) = &mut self.shapes[*index].1
                && let Some((shortest, longest)) = list_lengths(column)
            {
                lists.needs_doubles |= has_doubles(column);
                lists.include_lengths(shortest, longest);
            }
        }
    }

    /// `None` once there are too many fields.
    fn observe(&mut self, fields: &[(Cow<'_, str>, Value<'_>)], walk: &mut Walk) -> Option<()> {
        for (name, value) in fields {
            let index = match self.by_name.get(name.as_ref()) {
                Some(index) => *index,
                None => {
                    walk.fields_left = walk.fields_left.checked_sub(1)?;
                    self.push(name, Shape::Null)
                }
            };
            self.shapes[index].1.observe(value, walk)?;
        }
        Some(())
    }

    fn fields(&self) -> Vec<Field> {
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
    fn of_field(field: &Field) -> Self {
        if is_json(field) || field.extension_type_name() == Some("arrow.json") {
            return Self::Json;
        }
        Self::declared(field.data_type())
    }

    fn declared(data_type: &DataType) -> Self {
        use DataType::*;
        let list = |item: &Field| {
            Self::List(Lists {
                item: Self::of_field(item).into(),
                ..Lists::default()
            })
        };
        Self::Settled(match data_type {
            Null => return Self::Null,
            Dictionary(_, values) => return Self::declared(values),
            RunEndEncoded(_, values) => return Self::of_field(values),
            Struct(fields) => {
                let mut members = Members::default();
                members.declare(fields);
                return Self::Struct(members);
            }
            Map(..) => return Self::Json,
            List(item) | LargeList(item) | ListView(item) | LargeListView(item) => {
                return list(item);
            }
            FixedSizeList(item, length) => {
                match vector(*length as usize, item.data_type() == &Float64) {
                    Some(vector) if item.data_type().is_floating() => vector,
                    _ => return list(item),
                }
            }
            Float16 => Float32,
            Date32 | Date64 => Date32,
            Timestamp(..) => timestamp_type(),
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
            Value::Null | Value::Unchanged => return Self::Null,
            Value::Number(_) | Value::Int(_) => return Self::Whole { min: 0, max: 0 },
            Value::Quoted(_) => return Self::Quoted(DataType::Date32),
            Value::Object(_) => return Self::Struct(Members::default()),
            Value::Map(_) => return Self::Json,
            Value::List(_) => return Self::List(Lists::default()),
            Value::Bool(_) => DataType::Boolean,
            Value::Text(_) | Value::Cell(_) => DataType::Utf8,
            Value::Bytes(_) => DataType::Binary,
            Value::UInt(_) => DataType::UInt64,
            Value::Float32(_) => DataType::Float32,
            Value::Float64(_) => DataType::Float64,
            Value::Decimal { scale, .. } => decimal(DECIMAL128_MAX_PRECISION, *scale),
            Value::Date { .. } => DataType::Date32,
            Value::Time { .. } => DataType::Time64(TimeUnit::Microsecond),
            Value::Timestamp { .. } => timestamp_type(),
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
            (Self::Whole { .. }, Value::Float64(_)) => *self = Self::Settled(DataType::Float64),
            (Self::Whole { min, max }, Value::Number(_) | Value::Int(_)) => {
                let number = scalar::exact(value, 0).unwrap_or(0);
                (*min, *max) = (number.min(*min), number.max(*max));
            }
            (Self::Quoted(narrowest), Value::Quoted(text)) if *narrowest != DataType::Utf8 => {
                let step_nanos = temporal::nanos_per(&TimeUnit::Microsecond);
                if temporal::instant(value, step_nanos).is_none() {
                    *narrowest = DataType::Utf8;
                } else if text.len() > "2025-03-04".len() {
                    *narrowest = timestamp_type();
                }
            }
            (Self::List(lists), Value::List(items)) => {
                if !walk.is_sample {
                    let has_null = items.contains(&Value::Null);
                    let length = if has_null { 0 } else { items.len() };
                    if !lists.needs_doubles && length >= MIN_VECTOR_LENGTH {
                        lists.needs_doubles = items.iter().any(is_double);
                    }
                    lists.include_lengths(length, length);
                }
                for value in items {
                    lists.item.observe(value, walk)?;
                }
            }
            (Self::Struct(members), Value::Object(fields)) => members.observe(fields, walk)?,
            _ => {}
        }
        Some(())
    }

    fn field(&self, name: &str) -> Option<Field> {
        let data_type = match self {
            Self::Null | Self::Known => return None,
            Self::Settled(data_type) | Self::Quoted(data_type) => Some(data_type.clone()),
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
