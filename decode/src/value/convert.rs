//! Changes stored cells to text, or from text to another type.

use arrow::array::ArrayRef;
use arrow::datatypes::{Field, Schema};
use memwal_schema::{is_json, type_name};

use super::cell;
use super::column::Column;
use super::rules::{Context, Rules};
use crate::encode::for_output;
use crate::{Error, Limits, Target, UnknownFields, Value, parse_json};

/// Fails with the first value that `to` cannot hold. Text is read as in a CSV file, but never as a null.
pub fn convert_column(cells: &ArrayRef, from: &Field, to: &Field) -> Result<ArrayRef, Error> {
    let limits = Limits {
        decoded_bytes: usize::MAX,
        ..Limits::default()
    };
    let target = Target::new(Schema::empty().into(), UnknownFields::Reject, limits);
    let (mut context, to) = (Context::new(&target), to.clone().with_nullable(true).into());
    let mut column = Column::new(&to, Rules::default());
    for row in 0..cells.len() {
        let pushed = cell::read(from, cells, row, &mut { usize::MAX }).and_then(|stored| {
            let value = as_meant(stored, from, &to, &limits);
            column.push(&value, &mut context)?;
            match value == Value::Null || column.is_valid(row) {
                true => Ok(()),
                false => {
                    Err(format!("expected {}, found {}", type_name(&to), value.shown()).into())
                }
            }
        });
        if let Err(refusal) = pushed {
            return Err(Error::Malformed(refusal.into_problem()?.to_string()));
        }
    }
    Ok(column.finish()?)
}

fn as_meant<'a>(stored: Value<'a>, from: &Field, to: &Field, limits: &Limits) -> Value<'a> {
    match stored {
        Value::Text(text) if !is_json(from) && is_json(to) => {
            let is_container = text.trim_start().starts_with(['{', '[']);
            match is_container && parse_json(text.as_bytes(), limits).is_ok() {
                true => Value::Text(text),
                false => Value::Quoted(text),
            }
        }
        Value::Text(text) if !is_json(from) => Value::Cell(text),
        decimal @ (Value::Decimal { .. } | Value::LongDecimal(_)) => decimal,
        Value::Text(text) if is_json(to) => Value::Text(text),
        other => match for_output(without_null_members(other), from) {
            Value::Text(text) => Value::Quoted(text),
            other => other,
        },
    }
}

/// A struct cannot tell a null member from one that its row did not have.
fn without_null_members(value: Value<'_>) -> Value<'_> {
    match value {
        Value::Object(members) => {
            let given = members
                .into_iter()
                .filter(|(_, member)| *member != Value::Null);
            Value::Object(
                given
                    .map(|(name, member)| (name, without_null_members(member)))
                    .collect(),
            )
        }
        Value::List(items) => Value::List(items.into_iter().map(without_null_members).collect()),
        other => other,
    }
}
