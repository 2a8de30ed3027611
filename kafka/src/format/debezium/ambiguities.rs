//! Checks ambiguous Debezium events against the row's previous state, and rejects those that may lose data.
//!
//! Unless a table has `REPLICA IDENTITY FULL`, PostgreSQL logs neither the old row nor the large values
//! that an update did not change. Debezium fills the gaps with nulls, zeros and defaults.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::collections::HashMap;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, UInt32Array, make_comparator};
use arrow::compute::{SortOptions, filter_record_batch, take, take_record_batch};
use arrow::datatypes::{DataType, FieldRef};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use memwal_decode::{KEPT_COLUMN, Value};
use memwal_ingest::{LiveTable, Result};
use memwal_memtable::Keys;
use memwal_table::{Base, Error as TableError, conform, conform_column, tombstones};

use crate::format::rows::Built;

/// PostgreSQL moves values out of a row that exceeds about 2 kB (TOAST), the largest first. This is half of
/// that, since a number may be narrower in Arrow than in PostgreSQL.
const LARGE_ROW_BYTES: usize = 1000;
const ADVICE: &str = "the source's table needs `REPLICA IDENTITY FULL`";

pub(crate) enum Ambiguity<'a> {
    /// The event omits this column as unchanged, so the table must already have the row.
    Kept(String),
    /// This column's null may stand for a value that has not changed.
    Null(Cow<'a, str>),
    /// A delete has the table's key only in `before`, which may hold fillers. So the stored row must match
    /// this field of the message's key.
    SourceKey((Cow<'a, str>, Value<'a>)),
    /// A delete's sequence may be the column's default, which would make the delete stale.
    Sequence((Cow<'a, str>, Value<'a>)),
}

/// An ambiguity to check in one of the rows that were built.
pub(crate) struct Check {
    pub(crate) row: usize,
    pub(crate) column: FieldRef,
    pub(crate) test: Test,
}

/// What the previous cell must hold for the row to be accepted.
pub(crate) enum Test {
    /// The row must exist. The cell is a key column's; the string names the omitted column, for the error.
    Exists(String),
    IsSmall,
    Equals(ArrayRef),
    AtMost(ArrayRef),
}

/// Turns the rows that fail their checks into bad messages.
pub(crate) async fn without_refused(
    table: &LiveTable,
    base: &Base,
    mut built: Built,
) -> Result<Built> {
    let refused = refused(table, base, &built.rows, &built.checks).await?;
    if refused.is_empty() {
        return Ok(built);
    }
    let mut is_good = vec![true; built.good.len()];
    for (row, reason) in refused {
        is_good[row] = false;
        built.bad.push((built.good[row], reason));
    }
    built.bad.sort_by_key(|(index, _)| *index);
    let mut flags = is_good.iter();
    built.good.retain(|_| flags.next() == Some(&true));
    built.rows = filter_record_batch(&built.rows, &is_good.into())?;
    Ok(built)
}

/// The rows that fail their checks, ascending, each with the reason. A row that fails has no effect on
/// the checks after it.
async fn refused(
    table: &LiveTable,
    base: &Base,
    rows: &RecordBatch,
    checks: &[Check],
) -> Result<Vec<(usize, String)>> {
    let mut refused = Vec::<(usize, String)>::new();
    if checks.is_empty() {
        return Ok(refused);
    }
    let keys = conform(rows, base.layout().key())?;
    let previous = Keys::new(keys.columns())?.previous_rows();
    let before = |row: usize| previous[row].map(|row| row as usize);
    let checked: UInt32Array = checks.iter().map(|check| check.row as u32).collect();
    let checked = take_record_batch(&keys, &checked)?;
    let reader = table.reader();
    let caught_up = reader.catch_up(Some(&checked)).await;
    caught_up.map_err(TableError::from)?;
    let found = reader.find(&checked).await.map_err(TableError::from)?;
    let mut stored = HashMap::new();
    for Check { column, .. } in checks {
        if !stored.contains_key(column.name()) {
            let cells = found.cells(column).await.map_err(TableError::from)?;
            stored.insert(column.name(), cells);
        }
    }

    for (index, check) in checks.iter().enumerate() {
        let is_refused = |row: usize| refused.binary_search_by_key(&row, |(row, _)| *row).is_ok();
        if is_refused(check.row) {
            continue;
        }
        let mut earlier = std::iter::successors(before(check.row), |row| before(*row));
        let cell = match earlier.find(|row| !is_refused(*row) && !keeps(rows, *row, &check.column))
        {
            Some(row) if tombstones(rows).is_some_and(|flags| flags.value(row)) => None,
            Some(row) => conform_column(&rows.slice(row, 1), &check.column)?,
            None => found
                .has_row(index)
                .then(|| stored[check.column.name()].slice(index, 1)),
        };
        if let Some(reason) = check.failure(base, cell)? {
            refused.push((check.row, format!("{reason}; {ADVICE}")));
        }
    }
    Ok(refused)
}

impl Check {
    /// `earlier` is `None` if the key has no row.
    fn failure(&self, base: &Base, earlier: Option<ArrayRef>) -> Result<Option<String>> {
        let name = self.column.name();
        let compare = |given: &ArrayRef| -> Result<_> {
            let order =
                |cell: &ArrayRef| Ok(make_comparator(cell, given, SortOptions::default())?(0, 0));
            earlier.as_ref().map(order).transpose()
        };
        Ok(match &self.test {
            Test::Exists(kept) => earlier.is_none().then(|| {
                format!("column `{kept}` is left out since it has not changed, but the table lacks the row")
            }),
            Test::IsSmall => {
                let columns = base.layout().columns().fields().len();
                let is_large = earlier.as_ref().map(|cell| may_be_left_out(cell, columns)).transpose()?;
                (is_large == Some(true)).then(|| {
                    format!("column `{name}` is null, which is also how a large value that has not changed is sent")
                })
            }
            Test::Equals(given) => (compare(given)? != Some(Ordering::Equal)).then(|| {
                let key = base.settings().key.join("`, `");
                format!("no row has both the `{key}` of the delete's `before` and the `{name}` of its key, so `before` may hold fillers")
            }),
            Test::AtMost(given) => (compare(given)? == Some(Ordering::Greater)).then(|| {
                format!("the delete's `{name}` is lower than the row's, and may be the column's default")
            }),
        })
    }
}

/// Whether the cell is large enough for PostgreSQL to have moved it out, as the largest value of a large
/// row. Most binary values, and most lists of text or integers, have a placeholder. So their nulls are
/// trusted unless the value is large by itself. Text has one too, unless it is a bit string in base64.
fn may_be_left_out(cell: &ArrayRef, columns: usize) -> Result<bool> {
    let has_placeholder = match cell.data_type() {
        DataType::List(item) => {
            matches!(item.data_type(), DataType::Utf8 | DataType::Binary)
                || item.data_type().is_integer()
        }
        DataType::Binary | DataType::LargeBinary => true,
        DataType::Utf8 => return Ok(is_large_base64(cell.as_string::<i32>().value(0))),
        DataType::LargeUtf8 => return Ok(is_large_base64(cell.as_string::<i64>().value(0))),
        _ => false,
    };
    // Copy the cell, since a slice of a list reports the size of all the items in its buffer.
    let bytes = take(cell, &UInt32Array::from(vec![0]), None)?
        .to_data()
        .get_slice_memory_size()?;
    Ok(cell.is_valid(0) && bytes * if has_placeholder { 1 } else { columns } >= LARGE_ROW_BYTES)
}

/// Hexadecimal text is valid base64 too, but a thousand bytes of real bits never encode to it.
pub(crate) fn is_large_base64(text: &str) -> bool {
    let is_hex = text
        .bytes()
        .all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
    let bytes = BASE64_STANDARD.decode(text);
    !is_hex && bytes.is_ok_and(|bytes| bytes.len() >= LARGE_ROW_BYTES)
}

fn keeps(rows: &RecordBatch, row: usize, column: &FieldRef) -> bool {
    let flags = rows
        .column_by_name(KEPT_COLUMN)
        .and_then(|kept| kept.as_struct().column_by_name(column.name()));
    flags.is_some_and(|flags| flags.as_boolean().value(row))
}
