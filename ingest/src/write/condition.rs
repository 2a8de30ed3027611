//! Writes that depend on what their keys have.

use std::collections::HashSet;

use arrow::array::RecordBatch;
use memwal_decode::write_json_row;
use memwal_memtable::Keys;
use memwal_table::{Base, Error as TableError};

use crate::shard_writer::resolve::keys_of;
use crate::{Error, Expected, KeyDigest, LiveTable, Result, compute};

/// What one key costs to hash, in the measure of [`compute`].
const KEY_COST_BYTES: usize = 32;

/// What a request asks of its keys. Under each, a key that comes twice fails the request.
///
/// A table without a key takes all rows. Otherwise the keys are looked up before the rows are logged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition {
    Always,
    /// A key that has a row fails the request.
    MustBeAbsent,
}

/// What a read-modify-write has decided, and what that rests on.
#[derive(Debug, Default)]
pub struct Decision {
    pub expected: Expected,
    pub rows: Chosen,
    /// Keys to delete in the same log entries, but for those of the request's rows.
    pub deletes: Vec<RecordBatch>,
}

/// Which of a request's rows are written.
#[derive(Debug, Default)]
pub enum Chosen {
    /// Each whose key has what is expected.
    #[default]
    AsExpected,
    /// Like `AsExpected`, among those with these keys.
    Among(HashSet<KeyDigest>),
    /// All, whatever their keys have.
    All,
}

impl Decision {
    /// Takes out the rows that are not to be written, and the deletes that must not be made.
    pub(super) fn narrow(&mut self, base: &Base, batches: &mut Vec<RecordBatch>) -> Result<()> {
        let mut given = HashSet::new();
        for batch in batches.iter_mut() {
            given.extend(KeyDigest::of_rows(base, batch)?);
            if let Chosen::Among(only) = &self.rows {
                *batch = KeyDigest::filter(base, batch, |key| only.contains(key))?;
            }
        }
        if matches!(self.rows, Chosen::All) {
            // Their keys may have been read for a delete.
            self.expected.forget(&given);
        }
        for keys in &mut self.deletes {
            *keys = KeyDigest::filter(base, keys, |key| !given.contains(key))?;
        }
        batches.retain(|batch| batch.num_rows() > 0);
        self.deletes.retain(|keys| keys.num_rows() > 0);
        Ok(())
    }
}

/// Returns how many of the rows' keys have a row.
pub(super) async fn check_condition(
    table: &LiveTable,
    batches: &[RecordBatch],
    condition: Condition,
) -> Result<usize> {
    let base = table.base();
    if !base.layout().is_keyed() {
        return Ok(0);
    }
    let keys = keys_of(base.layout().key(), batches)?;
    refuse_repeats(&keys)?;
    let is_present = have_rows(table, &keys).await?;
    match is_present.iter().position(|is_present| *is_present) {
        Some(row) if condition == Condition::MustBeAbsent => {
            Err(clash(&keys, row, "has a row already"))
        }
        _ => Ok(is_present.iter().filter(|is_present| **is_present).count()),
    }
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
