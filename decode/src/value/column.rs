//! Builds one Arrow column from values.
//!
//! Arrow's own builders cannot take a row back. These can, so a row that fails in its last
//! column leaves nothing behind and costs no more than a good one.

use std::borrow::Cow;

use arrow::array::{
    ArrayData, ArrayRef, BooleanBufferBuilder, NullBufferBuilder, make_array, new_null_array,
};
use arrow::buffer::Buffer;
use arrow::datatypes::{DataType, Field, FieldRef};
use arrow::error::ArrowError;
use memwal_schema::{canonical_type, is_json, type_name};

use super::fixed::{FixedCells, Rounding};
use super::members::Members;
use super::{scalar, text_format};
use crate::error::ValueError;
use crate::format::options::Conventions;
use crate::{Error, Limits, Target, UnknownFields, Value, Widening};

/// What all the columns of one body share.
#[derive(Debug)]
pub(crate) struct Context {
    unknown_fields: UnknownFields,
    limits: Limits,
    limit_bytes: usize,
    used_bytes: usize,
    /// Whether some text was not plain, so that other rows may tell how to read it.
    pub(crate) has_respelled: bool,
}

impl Context {
    pub(crate) fn new(target: &Target) -> Self {
        Self {
            unknown_fields: target.unknown_fields,
            // Offsets are 32 bits wide.
            limit_bytes: target.limits.decoded_bytes.min(i32::MAX as usize),
            used_bytes: 0,
            limits: target.limits,
            has_respelled: false,
        }
    }

    /// Accounts for memory before it is allocated.
    #[inline]
    pub(crate) fn spend(&mut self, bytes: usize) -> Result<(), Error> {
        self.used_bytes = self.used_bytes.saturating_add(bytes);
        if self.used_bytes > self.limit_bytes {
            return Err(Error::too_many_rows(self.limit_bytes));
        }
        Ok(())
    }

    /// Decides on a value, other than null, in a field that the table lacks.
    pub(crate) fn unknown_field(&self, name: &str) -> Result<(), ValueError> {
        match self.unknown_fields {
            UnknownFields::Ignore => Ok(()),
            UnknownFields::Report => Err(Error::NewFields.into()),
            UnknownFields::Reject => {
                Err(ValueError::from("the table has no such column").within(name))
            }
        }
    }
}

/// The memory that one row of this type takes even when it is null.
pub fn slot_bytes(data_type: &DataType) -> usize {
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

/// What decides a column's cells besides its type. Nested fields share it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rules {
    pub(crate) conventions: Conventions,
    pub(crate) widening: Widening,
    pub(crate) is_inferred: bool,
}

impl Rules {
    fn rounding(self) -> Rounding {
        match self.widening {
            _ if self.is_inferred => Rounding::None,
            Widening::Never => Rounding::All,
            _ => Rounding::OnlyText,
        }
    }

    /// A value that its format declares to be text may be a code, such as `007` or `NA`. Only a user can
    /// say otherwise: by declaring the column, or by an option on how to read values of its type.
    fn takes_text_literally(self, field: &Field) -> bool {
        let given = self.conventions;
        let has_option = match canonical_type(field).as_ref().unwrap_or(field).data_type() {
            temporal if temporal.is_temporal() => given.dates.is_some() || given.epoch.is_some(),
            number => given.decimal.is_some() && number.is_numeric() && !number.is_integer(),
        };
        self.is_inferred && !has_option
    }
}

#[derive(Debug)]
pub(crate) struct Column {
    field: FieldRef,
    slot_bytes: usize,
    rules: Rules,
    respells_all_text: bool,
    takes_text_literally: bool,
    valid: NullBufferBuilder,
    cells: Cells,
}

#[derive(Debug)]
enum Cells {
    Bits(BooleanBufferBuilder),
    Fixed(FixedCells),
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
    pub(crate) fn new(field: &FieldRef, rules: Rules) -> Self {
        use DataType::*;
        let fixed = Rules {
            widening: Widening::Never,
            ..rules
        };
        let cells = match field.data_type() {
            Boolean => Cells::Bits(BooleanBufferBuilder::new(0)),
            Utf8 | LargeUtf8 | Binary | LargeBinary => Cells::Bytes {
                ends: vec![0],
                bytes: Vec::new(),
                json: is_json(field),
            },
            List(item) => Cells::List {
                ends: vec![0],
                items: Self::new(item, rules).into(),
            },
            LargeList(item) => Cells::List {
                ends: vec![0],
                items: Self::new(item, fixed).into(),
            },
            FixedSizeList(item, length) => Cells::Vector {
                length: *length as usize,
                items: Self::new(item, if rules.is_inferred { rules } else { fixed }).into(),
            },
            Struct(fields) => Cells::Struct(Members::new(fields, |_, _| rules)),
            other => {
                FixedCells::new(other, rules.rounding()).map_or(Cells::OnlyNulls, Cells::Fixed)
            }
        };
        Self {
            field: field.clone(),
            slot_bytes: slot_bytes(field.data_type()),
            rules,
            respells_all_text: text_format::is_always_needed(field, rules.conventions),
            takes_text_literally: rules.takes_text_literally(field),
            valid: NullBufferBuilder::new(0),
            cells,
        }
    }

    pub(crate) fn field(&self) -> &FieldRef {
        &self.field
    }

    pub(crate) fn len(&self) -> usize {
        self.valid.len()
    }

    /// After a refusal the column may hold part of the value, until it is truncated.
    #[inline]
    pub(crate) fn push(
        &mut self,
        value: &Value<'_>,
        context: &mut Context,
    ) -> Result<(), ValueError> {
        if self.takes_text_literally && matches!(value, Value::Quoted(_) | Value::Text(_)) {
            return self.push_literal_text(value, context);
        }
        let may_be_plain = !self.respells_all_text || matches!(value, Value::Null);
        if may_be_plain && self.push_plain(value, context)? {
            return Ok(());
        }
        self.push_respelled(value, context)
    }

    /// JSON has no other way to write a date, a time, a long decimal, bytes or an infinity.
    fn push_literal_text(
        &mut self,
        value: &Value<'_>,
        context: &mut Context,
    ) -> Result<(), ValueError> {
        let is_spelled_as_text = match self.field.data_type() {
            float if float.is_floating() => value.as_text().is_some_and(text_format::is_not_finite),
            other => !other.is_integer() && other != &DataType::Boolean,
        };
        if is_spelled_as_text && self.push_plain(value, context)? {
            return Ok(());
        }
        let advice = "to have text read as that type, name the column in the table's definition";
        Err(format!("{}; {advice}", mismatch(&self.field, value)).into())
    }

    #[cold]
    fn push_respelled(
        &mut self,
        value: &Value<'_>,
        context: &mut Context,
    ) -> Result<(), ValueError> {
        let plain =
            text_format::respell(value, &self.field, self.rules.conventions, &context.limits);
        context.has_respelled |= !matches!(plain, Ok(Some(Value::Null)));
        let plain = plain.map_err(|doubt| format!("{} {doubt}", value.shown()))?;
        // A value that is not text has no text format to undo, and may not have been tried yet.
        let plain = match &plain {
            Some(plain) => plain,
            None if value.as_text().is_none() => value,
            None => return Err(mismatch(&self.field, value).into()),
        };
        if self.push_plain(plain, context)? {
            return Ok(());
        }
        match self.rules.widening.wider(self.field.data_type(), plain) {
            Some(to) => Err(ValueError::too_narrow(to)),
            None => Err(mismatch(&self.field, value).into()),
        }
    }

    /// Returns false, and adds nothing, if the value is not of the column's kind.
    #[inline(always)]
    fn push_plain(&mut self, value: &Value<'_>, context: &mut Context) -> Result<bool, ValueError> {
        match (&mut self.cells, value) {
            (_, Value::Null) => return self.push_null(context).map(|()| true),
            (Cells::Bits(bits), _) => {
                let Some(flag) = scalar::boolean(value) else {
                    return Ok(false);
                };
                context.spend(self.slot_bytes)?;
                bits.append(flag);
            }
            (Cells::Fixed(cells), _) => {
                let Some(bits) = cells.bits(value) else {
                    return Ok(false);
                };
                context.spend(self.slot_bytes)?;
                cells.push(bits);
            }
            (Cells::Bytes { ends, bytes, json }, _) => {
                let Some(cell) = variable_bytes(value, self.field.data_type(), *json) else {
                    return Ok(false);
                };
                context.spend(self.slot_bytes + cell.len())?;
                bytes.extend_from_slice(&cell);
                ends.push(bytes.len() as i32);
            }
            _ => return self.push_nested(value, context),
        }
        self.valid.append_non_null();
        Ok(true)
    }

    fn push_null(&mut self, context: &mut Context) -> Result<(), ValueError> {
        if !self.field.is_nullable() {
            return Err("is missing or null, but must have a value".into());
        }
        context.spend(self.slot_bytes)?;
        self.pad(1, false);
        Ok(())
    }

    fn push_nested(
        &mut self,
        value: &Value<'_>,
        context: &mut Context,
    ) -> Result<bool, ValueError> {
        match (&mut self.cells, value) {
            (Cells::List { ends, items }, Value::List(values)) => {
                context.spend(self.slot_bytes)?;
                for item in values {
                    items.push(item, context)?;
                }
                ends.push(items.len() as i32);
            }
            (Cells::Vector { length, items }, Value::List(values)) => {
                let is_vector = || values.len() == *length && !values.contains(&Value::Null);
                if self.rules.widening == Widening::Kind && !is_vector() {
                    return Err(ValueError::too_narrow(DataType::List(items.field.clone())));
                }
                if values.len() != *length {
                    let found = values.len();
                    return Err(format!("expected {length} numbers, found {found}").into());
                }
                for item in values {
                    items.push(item, context)?;
                    if !items.valid.is_valid(items.len() - 1) {
                        return Err("a vector cannot hold a null".into());
                    }
                }
            }
            (Cells::Struct(members), Value::Object(fields) | Value::Map(fields)) => {
                members.push(fields, self.valid.len(), context)?;
            }
            _ => return Ok(false),
        }
        self.valid.append_non_null();
        Ok(true)
    }

    /// Appends empty cells, whether or not the field is nullable.
    pub(crate) fn pad(&mut self, rows: usize, valid: bool) {
        match valid {
            true => self.valid.append_n_non_nulls(rows),
            false => self.valid.append_n_nulls(rows),
        }
        match &mut self.cells {
            Cells::Bits(bits) => bits.append_n(rows, false),
            Cells::Fixed(cells) => cells.buffer.extend_zeros(rows * self.slot_bytes),
            Cells::Bytes { ends, .. } | Cells::List { ends, .. } => {
                let end = ends[ends.len() - 1];
                ends.resize(ends.len() + rows, end);
            }
            Cells::Vector { length, items } => items.pad(rows * *length, true),
            Cells::Struct(members) => members.pad(rows),
            Cells::OnlyNulls => {}
        }
    }

    pub(crate) fn truncate(&mut self, rows: usize) {
        self.valid.truncate(rows);
        match &mut self.cells {
            Cells::Bits(bits) => bits.truncate(rows),
            Cells::Fixed(cells) => cells.buffer.truncate(rows * self.slot_bytes),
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
            Cells::Fixed(FixedCells { mut buffer, .. }) => {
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
            .nulls(self.valid.finish())
            .buffers(buffers)
            .child_data(children.iter().map(|child| child.to_data()).collect());
        Ok(make_array(data.build()?))
    }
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
        DataType::Binary => " (base64 in JSON and CSV)",
        _ => "",
    };
    let expected = type_name(field);
    format!("expected {expected}{form}, found {}", value.shown())
}
