//! Checks on patches that decoding cannot make. They run before any shard writes.

use std::collections::HashSet;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::{DataType, FieldRef};
use memwal_decode::{
    Decoded, Error as DecodeError, KEPT_COLUMN, Limits, OnError, Problem, slot_bytes,
};
use memwal_memtable::Keys;

use super::condition::have_rows;
use crate::shard_writer::resolve::keys_of;
use crate::{LiveTable, Result};

/// A patch of a missing key inserts a row, and so must give every column that cannot be null.
pub(super) async fn check_patches(
    table: &LiveTable,
    decoded: &mut Decoded,
    on_error: OnError,
    limits: &Limits,
) -> Result<()> {
    let base = table.base();
    let columns = base.layout().columns().fields();
    let rows: usize = decoded.batches.iter().map(RecordBatch::num_rows).sum();
    let row_bytes = slot_bytes(&DataType::Struct(columns.clone()));
    if rows.saturating_mul(row_bytes) > limits.decoded_bytes {
        let advice = "the patched rows would not fit in memory whole; send fewer at a time, or as a backfill";
        return Err(DecodeError::TooLarge(advice.into()).into());
    }
    let required: Vec<_> = columns
        .iter()
        .filter(|column| !column.is_nullable() && !base.settings().key.contains(column.name()))
        .collect();
    if required.is_empty() {
        return Ok(());
    }
    let batches = decoded.batches.clone();
    let key_rows = keys_of(base.layout().key(), &batches)?;
    let keys = Keys::new(key_rows.columns())?;
    let has_row = have_rows(table, &key_rows).await?;
    let (mut inserted, mut rows) = (HashSet::new(), 0..);
    Ok(decoded.reject_further(on_error, |batch, index| {
        let row = rows.next()?;
        if has_row[row as usize] || inserted.contains(&keys.get(row)) {
            return None;
        }
        let is_absent = |column: &&FieldRef| is_kept(&batches[batch], column, index);
        let Some(absent) = required.iter().copied().find(is_absent) else {
            inserted.insert(keys.get(row));
            return None;
        };
        let mut problem = Problem::new("must have a value, since this key has no row to patch");
        problem.column = Some(absent.name().clone());
        Some(problem)
    })?)
}

fn is_kept(batch: &RecordBatch, column: &FieldRef, row: usize) -> bool {
    let flags = batch
        .column_by_name(KEPT_COLUMN)
        .and_then(|kept| kept.as_struct().column_by_name(column.name()));
    flags.is_none_or(|flags| flags.as_boolean().value(row))
}
