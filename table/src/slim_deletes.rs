//! Keeps a delete at the cost of its key. There is no I/O here.
//!
//! The specification writes a delete as a whole row of nulls, and in Arrow a null vector is as large as
//! any other. So in a table with wide rows, the log and the MemTables hold deletes in batches of their
//! own, which have only the key. A generation has them after its other rows, where Lance stores whole
//! pages of nulls in a few bytes.

use std::collections::HashMap;

use arrow::array::{BooleanArray, RecordBatch};
use arrow::compute::{concat_batches, filter_record_batch};
use arrow::datatypes::{DataType, Field, Schema};
use memwal_decode::slot_bytes;
use memwal_memtable::{Keys, Snapshot, coalesce};
use roaring::RoaringBitmap;

use crate::layout::{TOMBSTONE, all_true};
use crate::{Base, Layout, Result, conform, tombstones};

/// Below this width, a whole row of nulls costs less than a separate batch of deletes.
const MIN_WIDE_ROW_BYTES: usize = 256;
const WIDENED_BATCH_BYTES: usize = 4 << 20;

impl Layout {
    /// What a row takes in memory even if it is all nulls.
    pub fn null_row_bytes(&self) -> usize {
        slot_bytes(&DataType::Struct(self.stored().fields().clone()))
    }

    /// A MemTable's rows as a generation holds them, with slim deletes expanded to whole rows and placed
    /// last. Also returns the offsets of the superseded rows in that order.
    pub(crate) fn deletes_last(
        &self,
        rows: &Snapshot,
    ) -> Result<(Vec<RecordBatch>, RoaringBitmap)> {
        let (mut whole, mut slim, mut start) = (Vec::new(), Vec::new(), 0);
        for batch in &rows.batches {
            let offsets = start..start + batch.num_rows() as u32;
            start = offsets.end;
            match self.is_slim(batch) {
                true => slim.push((batch, offsets)),
                false => whole.push((batch, offsets)),
            }
        }
        let stored = whole.iter().map(|(batch, _)| self.to_stored(batch));
        let mut batches = coalesce(stored.collect::<Result<_>>()?)?;
        if slim.is_empty() {
            return Ok((batches, rows.superseded.clone()));
        }
        let (mut superseded, mut start) = (RoaringBitmap::new(), 0);
        for (_, old) in whole.iter().chain(&slim) {
            let moved = rows.superseded.range(old.clone());
            superseded.extend(moved.map(|row| row - old.start + start));
            start += old.end - old.start;
        }
        let keys = slim.iter().map(|(batch, _)| conform(batch, self.key()));
        let keys = concat_batches(self.key(), &keys.collect::<Result<Vec<_>>>()?)?;
        batches.extend(self.with_shared_nulls(&keys)?);
        Ok((batches, superseded))
    }

    /// Whole deletes of these keys, in batches that all share one set of null columns.
    fn with_shared_nulls(&self, keys: &RecordBatch) -> Result<Vec<RecordBatch>> {
        let step = WIDENED_BATCH_BYTES.div_ceil(self.null_row_bytes());
        let nulls = self.to_whole_deletes(&keys.slice(0, step.min(keys.num_rows())))?;
        let widened = |first: usize| {
            let rows = step.min(keys.num_rows() - first);
            let mut columns = nulls.slice(0, rows).columns().to_vec();
            for (field, column) in self.key().fields().iter().zip(keys.columns()) {
                columns[self.stored().index_of(field.name())?] = column.slice(first, rows);
            }
            Ok(RecordBatch::try_new(self.stored().clone(), columns)?)
        };
        (0..keys.num_rows()).step_by(step).map(widened).collect()
    }
}

/// Lance's own writer could not replay slim deletes, so a table that publishes its shards has none.
fn has_slim_deletes(base: &Base) -> bool {
    base.layout().is_keyed()
        && !base.has_mem_wal_index()
        && base.layout().null_row_bytes() >= MIN_WIDE_ROW_BYTES
}

/// The rows that delete these keys. Any sequence among the columns is kept.
pub fn to_deletes(base: &Base, keys: &RecordBatch) -> Result<RecordBatch> {
    if !has_slim_deletes(base) {
        return base.layout().to_whole_deletes(keys);
    }
    let (mut fields, mut columns) = (keys.schema_ref().fields().to_vec(), keys.columns().to_vec());
    fields.push(Field::new(TOMBSTONE, DataType::Boolean, false).into());
    columns.push(all_true(keys.num_rows()));
    Ok(RecordBatch::try_new(Schema::new(fields).into(), columns)?)
}

/// What one log entry holds of these rows: whole ones, and then slim deletes. A delete that a later
/// row of its key replaces is left out, so the new order has the same effect.
pub fn to_logged(
    base: &Base,
    batches: &[RecordBatch],
) -> Result<(Vec<RecordBatch>, Option<RecordBatch>)> {
    let layout = base.layout();
    let has_delete = |batch| tombstones(batch).is_some_and(|flags| flags.true_count() > 0);
    if !has_slim_deletes(base) || !batches.iter().any(has_delete) {
        let stored = batches.iter().map(|batch| layout.to_stored(batch));
        return Ok((coalesce(stored.collect::<Result<_>>()?)?, None));
    }
    let (mut whole, mut keys, mut is_delete) = (Vec::new(), Vec::new(), Vec::new());
    for batch in batches {
        let is_upsert: BooleanArray = match tombstones(batch) {
            Some(flags) => (!flags.values()).into(),
            None => vec![true; batch.num_rows()].into(),
        };
        if is_upsert.true_count() > 0 {
            whole.push(layout.to_stored(&filter_record_batch(batch, &is_upsert)?)?);
        }
        keys.push(conform(batch, layout.key())?);
        is_delete.extend(is_upsert.values().iter().map(|is_upsert| !is_upsert));
    }
    let mut deletes = concat_batches(layout.key(), &keys)?;
    if !whole.is_empty() {
        let is_last = last_deletes(&Keys::new(deletes.columns())?, &is_delete);
        deletes = filter_record_batch(&deletes, &is_last)?;
    }
    Ok((coalesce(whole)?, Some(layout.to_slim_deletes(&deletes)?)))
}

/// The deletes that are the last row of their key.
fn last_deletes(keys: &Keys, is_delete: &[bool]) -> BooleanArray {
    let last: HashMap<_, _> = (0..keys.rows()).map(|row| (keys.get(row), row)).collect();
    (0..keys.rows())
        .map(|row| is_delete[row as usize] && last[&keys.get(row)] == row)
        .collect()
}
