//! Writes that depend on whether their keys have a row.

use std::collections::HashSet;

use arrow::array::{BooleanArray, RecordBatch};
use arrow::compute::filter_record_batch;
use memwal_decode::write_json_row;
use memwal_memtable::Keys;
use memwal_table::Error as TableError;

use crate::shard_writer::resolve::keys_of;
use crate::{Error, LiveTable, Result, compute};

/// What one key costs to hash, in the measure of [`compute`].
const KEY_COST_BYTES: usize = 32;

/// Which rows of a request are written. Under each, a key that comes twice fails the request.
///
/// A table without a key takes all rows. Otherwise the keys are looked up before the rows are logged. The
/// caller must keep other writes from coming in between.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition {
    Always,
    IfPresent,
    IfAbsent,
    /// A key that has a row fails the request.
    MustBeAbsent,
}

/// Takes out the rows that are not to be written. Returns how many of all had a row.
pub(super) async fn apply_condition(
    table: &LiveTable,
    batches: &mut Vec<RecordBatch>,
    condition: Condition,
) -> Result<usize> {
    let base = table.base();
    if !base.layout().is_keyed() {
        return Ok(0);
    }
    let keys = keys_of(base.layout().key(), batches)?;
    refuse_repeats(&keys)?;
    let is_present = have_rows(table, &keys).await?;
    let first_present = is_present.iter().position(|is_present| *is_present);
    match (condition, first_present) {
        (Condition::MustBeAbsent, Some(row)) => {
            return Err(clash(&keys, row, "has a row already"));
        }
        (Condition::IfPresent | Condition::IfAbsent, _) => {
            let wanted = condition == Condition::IfPresent;
            let mut is_kept = is_present.iter().map(|is_present| *is_present == wanted);
            for batch in batches.iter_mut() {
                let kept: BooleanArray = is_kept.by_ref().take(batch.num_rows()).collect();
                *batch = filter_record_batch(batch, &kept)?;
            }
            batches.retain(|batch| batch.num_rows() > 0);
        }
        _ => {}
    }
    Ok(is_present.iter().filter(|is_present| **is_present).count())
}

/// For each key, whether an acknowledged write has left it with a row.
pub(super) async fn have_rows(
    table: &LiveTable,
    keys: &RecordBatch,
) -> memwal_table::Result<Vec<bool>> {
    table.reader().catch_up(Some(keys)).await?;
    let found = table.reader().find(keys).await?;
    Ok((0..keys.num_rows()).map(|row| found.has_row(row)).collect())
}

pub(crate) fn refuse_repeats(key_rows: &RecordBatch) -> Result<()> {
    let keys = Keys::new(key_rows.columns())?;
    let repeat = compute(key_rows.num_rows() * KEY_COST_BYTES, || {
        let mut seen = HashSet::with_capacity(key_rows.num_rows());
        (0..keys.rows()).find(|row| !seen.insert(keys.get(*row)))
    });
    repeat.map_or(Ok(()), |row| {
        Err(clash(key_rows, row as usize, "comes twice"))
    })
}

fn clash(keys: &RecordBatch, row: usize, problem: &str) -> Error {
    let mut key = String::new();
    write_json_row(&mut key, keys, row);
    TableError::Conflict(format!("row {}: the key {key} {problem}", row + 1)).into()
}
