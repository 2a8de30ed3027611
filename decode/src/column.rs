//! Builds one Arrow column from values.
//!
//! Arrow's own builders cannot take a row back. These can, so a row that fails in its last
//! column leaves nothing behind and costs no more than a good one.

use std::borrow::Cow;
use std::collections::HashMap;

use arrow::array::{ArrayData, ArrayRef, BooleanBufferBuilder, make_array, new_null_array};
use arrow::buffer::{Buffer, MutableBuffer};
use arrow::datatypes::{DataType, FieldRef, Fields};
use arrow::error::ArrowError;

use crate::error::Refusal;
use crate::temporal::{self, NANOS_PER_DAY, nanos_per};
use crate::types::{is_json, type_name};
use crate::{Error, Target, UnknownFields, Value, scalar};

/// What all the columns of one body share.
#[derive(Debug)]
pub(crate) struct Context {
    unknown_fields: UnknownFields,
    limit_bytes: usize,
    used_bytes: usize,
}

impl Context {
    pub(crate) fn new(target: &Target) -> Self {
        Self {
            unknown_fields: target.unknown_fields,
            // Offsets are 32 bits wide.
            limit_bytes: target.limits.decoded_bytes.min(i32::MAX as usize),
            used_bytes: 0,
        }
    }

    /// Accounts for memory before it is allocated.
    #[inline]
    pub(crate) fn spend(&mut self, bytes: usize) -> Result<(), Error> {
        self.used_bytes = self.used_bytes.saturating_add(bytes);
        if self.used_bytes > self.limit_bytes {
            return Err(Error::TooLarge(format!(
                "the rows take more than {} bytes in memory; send fewer at a time",
                self.limit_bytes
            )));
        }
        Ok(())
    }

    /// Decides on a value, other than null, in a field that the table lacks.
    pub(crate) fn unknown_field(&self, name: &str) -> Result<(), Refusal> {
        match self.unknown_fields {
            UnknownFields::Ignore => Ok(()),
            UnknownFields::Report => Err(Error::NewFields.into()),
            UnknownFields::Reject => {
                let reason = "the table has no such column".to_owned();
                Err(Refusal::from(reason).within(name))
            }
        }
    }
}

/// The memory that one row of this type takes even when it is null.
pub(crate) fn slot_bytes(data_type: &DataType) -> usize {
    match data_type {
        DataType::FixedSizeList(item, length) => {
            slot_bytes(item.data_type()).saturating_mul(*length as usize)
        }
        DataType::Struct(fields) => fields.iter().map(|f| slot_bytes(f.data_type())).sum(),
        DataType::FixedSizeBinary(width) => *width as usize,
        DataType::Boolean => 1,
        other => other.primitive_width().unwrap_or(size_of::<i32>()),
    }
}

#[derive(Debug)]
pub(crate) struct Column {
    field: FieldRef,
    slot_bytes: usize,
    valid: BooleanBufferBuilder,
    cells: Cells,
}

#[derive(Debug)]
enum Cells {
    Bits(BooleanBufferBuilder),
    Fixed(MutableBuffer),
    Bytes {
        ends: Vec<i32>,
        bytes: Vec<u8>,
        json: bool,
    },
    List {
        ends: Vec<i32>,
        items: Box<Column>,
    },
    Vector {
        length: usize,
        items: Box<Column>,
    },
    Struct(Members),
    /// A type that only another program can create. It takes Arrow input of exactly that type.
    OnlyNulls,
}

impl Column {
    pub(crate) fn new(field: &FieldRef) -> Self {
        use DataType::*;
        let cells = match field.data_type() {
            Boolean => Cells::Bits(BooleanBufferBuilder::new(0)),
            Utf8 | LargeUtf8 | Binary | LargeBinary => Cells::Bytes {
                ends: vec![0],
                bytes: Vec::new(),
                json: is_json(field),
            },
            List(item) | LargeList(item) => Cells::List {
                ends: vec![0],
                items: Self::new(item).into(),
            },
            FixedSizeList(item, length) => Cells::Vector {
                length: *length as usize,
                items: Self::new(item).into(),
            },
            Struct(fields) => Cells::Struct(Members::new(fields)),
            fixed if fixed.is_primitive() => Cells::Fixed(MutableBuffer::new(0)),
            _ => Cells::OnlyNulls,
        };
        Self {
            field: field.clone(),
            slot_bytes: slot_bytes(field.data_type()),
            valid: BooleanBufferBuilder::new(0),
            cells,
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.valid.len()
    }

    /// After a refusal the column may hold part of the value, until it is truncated.
    pub(crate) fn push(&mut self, value: &Value<'_>, context: &mut Context) -> Result<(), Refusal> {
        let field = &self.field;
        let mismatch = || Refusal::from(mismatch(field, value));
        match (&mut self.cells, value) {
            (_, Value::Null) if !field.is_nullable() => {
                return Err("is missing or null, but must have a value"
                    .to_owned()
                    .into());
            }
            (_, Value::Null) => {
                context.spend(self.slot_bytes)?;
                self.pad(1, false);
                return Ok(());
            }
            (Cells::Bits(bits), _) => {
                context.spend(self.slot_bytes)?;
                bits.append(scalar::boolean(value).ok_or_else(mismatch)?);
            }
            (Cells::Fixed(buffer), _) => {
                context.spend(self.slot_bytes)?;
                let bits = fixed_bits(value, field.data_type()).ok_or_else(mismatch)?;
                buffer.extend_from_slice(&bits.to_le_bytes()[..self.slot_bytes]);
            }
            (Cells::Bytes { ends, bytes, json }, _) => {
                let cell = variable_bytes(value, field.data_type(), *json).ok_or_else(mismatch)?;
                context.spend(self.slot_bytes + cell.len())?;
                bytes.extend_from_slice(&cell);
                ends.push(bytes.len() as i32);
            }
            (Cells::List { ends, items }, Value::List(values)) => {
                context.spend(self.slot_bytes)?;
                values
                    .iter()
                    .try_for_each(|item| items.push(item, context))?;
                ends.push(items.len() as i32);
            }
            (Cells::Vector { length, items }, Value::List(values)) => {
                if values.len() != *length {
                    let found = values.len();
                    return Err(format!("expected {length} numbers, found {found}").into());
                }
                if values.contains(&Value::Null) {
                    return Err("a vector cannot hold a null".to_owned().into());
                }
                values
                    .iter()
                    .try_for_each(|item| items.push(item, context))?;
            }
            (Cells::Struct(members), Value::Object(fields) | Value::Map(fields)) => {
                members.push(fields, self.valid.len(), context)?;
            }
            _ => return Err(mismatch()),
        }
        self.valid.append(true);
        Ok(())
    }

    /// Appends empty cells, whether or not the field is nullable.
    pub(crate) fn pad(&mut self, rows: usize, valid: bool) {
        self.valid.append_n(rows, valid);
        match &mut self.cells {
            Cells::Bits(bits) => bits.append_n(rows, false),
            Cells::Fixed(buffer) => buffer.extend_zeros(rows * self.slot_bytes),
            Cells::Bytes { ends, .. } | Cells::List { ends, .. } => {
                let end = ends[ends.len() - 1];
                ends.resize(ends.len() + rows, end);
            }
            Cells::Vector { length, items } => items.pad(rows * *length, true),
            Cells::Struct(members) => {
                let columns = members.columns.iter_mut();
                columns.for_each(|column| column.pad(rows, !column.field.is_nullable()));
            }
            Cells::OnlyNulls => {}
        }
    }

    pub(crate) fn truncate(&mut self, rows: usize) {
        self.valid.truncate(rows);
        match &mut self.cells {
            Cells::Bits(bits) => bits.truncate(rows),
            Cells::Fixed(buffer) => buffer.truncate(rows * self.slot_bytes),
            Cells::Bytes { ends, bytes, .. } => {
                ends.truncate(rows + 1);
                bytes.truncate(ends[rows] as usize);
            }
            Cells::List { ends, items } => {
                ends.truncate(rows + 1);
                items.truncate(ends[rows] as usize);
            }
            Cells::Vector { length, items } => items.truncate(rows * *length),
            Cells::Struct(members) => members.truncate(rows),
            Cells::OnlyNulls => {}
        }
    }

    pub(crate) fn finish(mut self) -> Result<ArrayRef, ArrowError> {
        let data_type = self.field.data_type();
        let rows = self.len();
        let offsets = |ends: Vec<i32>| match data_type {
            DataType::LargeUtf8 | DataType::LargeBinary | DataType::LargeList(_) => {
                ends.into_iter().map(i64::from).collect()
            }
            _ => Buffer::from_vec(ends),
        };
        let (buffers, children) = match self.cells {
            Cells::Bits(mut bits) => (vec![bits.finish().into_inner()], vec![]),
            Cells::Fixed(mut buffer) => {
                buffer.shrink_to_fit();
                (vec![buffer.into()], vec![])
            }
            Cells::Bytes {
                ends, mut bytes, ..
            } => {
                bytes.shrink_to_fit();
                (vec![offsets(ends), Buffer::from_vec(bytes)], vec![])
            }
            Cells::List { ends, items } => (vec![offsets(ends)], vec![items.finish()?]),
            Cells::Vector { items, .. } => (vec![], vec![items.finish()?]),
            Cells::Struct(members) => (vec![], members.finish()?),
            Cells::OnlyNulls => return Ok(new_null_array(data_type, rows)),
        };
        let data = ArrayData::builder(data_type.clone())
            .len(rows)
            .nulls(Some(self.valid.finish().into()))
            .buffers(buffers)
            .child_data(children.iter().map(|child| child.to_data()).collect());
        Ok(make_array(data.build()?))
    }
}

/// The columns of a row or of a struct.
#[derive(Debug)]
pub(crate) struct Members {
    columns: Vec<Column>,
    by_name: HashMap<String, usize>,
}

impl Members {
    pub(crate) fn new(fields: &Fields) -> Self {
        let names = fields.iter().map(|field| field.name().clone());
        Self {
            columns: fields.iter().map(Column::new).collect(),
            by_name: names.zip(0..).collect(),
        }
    }

    /// Fills row `row` of every column.
    pub(crate) fn push(
        &mut self,
        fields: &[(Cow<'_, str>, Value<'_>)],
        row: usize,
        context: &mut Context,
    ) -> Result<(), Refusal> {
        let mut expected = 0;
        for (name, value) in fields {
            // Fields nearly always come in the table's order, which spares the hash lookup.
            let index = match self.columns.get(expected) {
                Some(column) if column.field.name() == name => Some(expected),
                _ => self.by_name.get(name.as_ref()).copied(),
            };
            let Some(index) = index else {
                if value != &Value::Null {
                    context.unknown_field(name)?;
                }
                continue;
            };
            let column = &mut self.columns[index];
            if column.len() > row {
                return Err(Refusal::from("appears twice".to_owned()).within(name));
            }
            let pushed = column.push(value, context);
            pushed.map_err(|refusal| refusal.within(name))?;
            expected = index + 1;
        }
        for absent in self.columns.iter_mut().filter(|column| column.len() == row) {
            let pushed = absent.push(&Value::Null, context);
            pushed.map_err(|refusal| refusal.within(absent.field.name()))?;
        }
        Ok(())
    }

    pub(crate) fn truncate(&mut self, rows: usize) {
        let columns = self.columns.iter_mut();
        columns.for_each(|column| column.truncate(rows));
    }

    pub(crate) fn finish(self) -> Result<Vec<ArrayRef>, ArrowError> {
        self.columns.into_iter().map(Column::finish).collect()
    }
}

/// The cell of a fixed-width type, in the low bytes of the result.
#[inline]
fn fixed_bits(value: &Value<'_>, data_type: &DataType) -> Option<i128> {
    use DataType::*;
    let number = match data_type {
        Float32 => return scalar::float32(value).map(|float| float.to_bits().into()),
        Float64 => return scalar::float64(value).map(|float| float.to_bits().into()),
        Decimal128(precision, scale) => {
            let bound = 10_u128.checked_pow((*precision).into())?;
            return scalar::exact(value, *scale).filter(|digits| digits.unsigned_abs() < bound);
        }
        Date32 => temporal::instant(value, NANOS_PER_DAY)?,
        Date64 => temporal::instant(value, NANOS_PER_DAY)? * 86_400_000,
        Timestamp(unit, _) => temporal::instant(value, nanos_per(unit))?,
        Time32(unit) | Time64(unit) => temporal::time_of_day(value, nanos_per(unit))?,
        integer if integer.is_integer() => scalar::exact(value, 0)?,
        _ => return None,
    };
    let span = 1_i128 << (8 * data_type.primitive_width()?);
    let lowest = if data_type.is_unsigned_integer() {
        0
    } else {
        -span / 2
    };
    (lowest..lowest + span).contains(&number).then_some(number)
}

#[inline]
fn variable_bytes<'a>(
    value: &'a Value<'_>,
    data_type: &DataType,
    json: bool,
) -> Option<Cow<'a, [u8]>> {
    let text = match data_type {
        DataType::Binary | DataType::LargeBinary => return scalar::bytes(value),
        _ if json => scalar::json(value)?,
        _ => scalar::text(value)?,
    };
    Some(match text {
        Cow::Borrowed(text) => text.as_bytes().into(),
        Cow::Owned(text) => text.into_bytes().into(),
    })
}

#[cold]
fn mismatch(field: &FieldRef, value: &Value<'_>) -> String {
    let form = match field.data_type() {
        DataType::Timestamp(..) => ", such as \"2025-03-04T05:06:07.123456Z\"",
        DataType::Date32 => ", such as \"2025-03-04\"",
        DataType::Binary => " (base64 in JSON)",
        _ => "",
    };
    let expected = type_name(field);
    format!("expected {expected}{form}, found {}", value.shown())
}
