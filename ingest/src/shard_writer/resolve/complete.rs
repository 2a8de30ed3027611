//! Materialises patches: fills in the cells that partial rows leave unchanged.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, RecordBatch, RecordBatchOptions, new_null_array,
};
use arrow::compute::interleave;
use arrow::datatypes::{DataType, FieldRef, SchemaRef};
use futures::{StreamExt, TryStreamExt};
use memwal_decode::{KEPT_COLUMN, kept_flag, slot_bytes};
use memwal_memory::{Accountant, PoolName};
use memwal_memtable::batch_bytes;
use memwal_table::blob::with_bytes;
use memwal_table::{Base, Error, Result, conform_column};

use super::{Changes, Order, is_partial};
use crate::compute;

/// One whole row for each key.
pub(crate) struct Completed {
    pub(crate) cells: RecordBatch,
    /// Each key's last row among the changes.
    pub(crate) rows: Vec<usize>,
    pub(crate) is_delete: Vec<bool>,
    /// Whether the patch left a cell unchanged although its key had no row, so that the cell is null.
    pub(crate) had_nothing_to_keep: Vec<bool>,
}

/// What each batch has of one column.
struct OfferedCells(Vec<(Option<ArrayRef>, Keeps)>);

enum Keeps {
    Never,
    Always,
    In(BooleanArray),
}

/// Where a cell comes from.
#[derive(Clone, Copy, PartialEq)]
enum CellSource {
    Batch(usize, usize),
    Stored,
    Null,
    /// The patch leaves it unchanged, but the key has no row.
    Nothing,
}

impl Changes<'_> {
    /// The final cells of `columns`, a projection of the table's nullable schema. `None` if they would
    /// take more than `limit_bytes`.
    pub(crate) async fn complete(
        &self,
        order: &Order,
        columns: &SchemaRef,
        limit_bytes: usize,
        memory: &Accountant,
    ) -> Result<Option<Completed>> {
        let rows = order.last_rows();
        let mut bytes = rows.len().saturating_mul(row_bytes(columns));
        if bytes > limit_bytes {
            return Ok(None);
        }
        let mut given = Vec::new();
        for column in columns.fields() {
            given.push(self.given(column)?);
        }
        let mut needs_stored = vec![false; rows.len()];
        let mut had_nothing_to_keep = vec![false; rows.len()];
        let mut stored_columns = Vec::new();
        for (position, given) in given.iter().enumerate() {
            for (index, row) in rows.iter().enumerate() {
                let origin = self.origin(order, given, *row);
                had_nothing_to_keep[index] |= origin == CellSource::Nothing;
                needs_stored[index] |= origin == CellSource::Stored;
                if origin == CellSource::Stored && stored_columns.last() != Some(&position) {
                    stored_columns.push(position);
                }
            }
        }

        let wanted: Vec<_> = rows
            .iter()
            .zip(&needs_stored)
            .filter_map(|(row, is_needed)| is_needed.then_some(*row))
            .collect();
        let to_read = Arc::new(columns.project(&stored_columns)?);
        // The stored cells are held twice: as they were read, and in the final rows.
        let expected_bytes = bytes + wanted.len() * stored_row_bytes(self.found.base(), &to_read);
        let mut admission = memory
            .pool(PoolName::Patches)
            .admit(2 * expected_bytes.min(limit_bytes))
            .await;
        let mut reading = self
            .found
            .rows(&wanted, &to_read)
            .map_err(Error::from)
            .boxed();
        if self.outlives_blobs()? {
            let base = self.found.base();
            reading = reading
                .map_ok(|rows| with_bytes(base.clone(), rows))
                .try_flatten()
                .boxed();
        }
        let (mut stored, mut stored_places) = (Vec::new(), Vec::with_capacity(wanted.len()));
        while let Some(batch) = reading.try_next().await? {
            // The fixed part of these cells is counted already.
            let fixed_bytes = batch.num_rows() * row_bytes(batch.schema_ref());
            bytes += batch_bytes(&batch).saturating_sub(fixed_bytes);
            if bytes > limit_bytes {
                return Ok(None);
            }
            admission.raise_to(2 * bytes);
            stored_places.extend((0..batch.num_rows()).map(|row| (stored.len(), row)));
            stored.push(batch);
        }

        let assemble = |(column, given): (&FieldRef, &OfferedCells)| {
            let null = new_null_array(column.data_type(), 1);
            let mut sources: Vec<&dyn Array> = Vec::with_capacity(given.0.len() + stored.len() + 1);
            for (cells, _) in &given.0 {
                sources.push(cells.as_ref().unwrap_or(&null).as_ref());
            }
            for batch in &stored {
                let cells = batch.column_by_name(column.name());
                sources.push(cells.unwrap_or(&null).as_ref());
            }
            sources.push(null.as_ref());
            let mut places = stored_places.iter();
            let pick = |(row, is_read): (&usize, &bool)| {
                let place = if *is_read { places.next() } else { None };
                match (self.origin(order, given, *row), place) {
                    (CellSource::Batch(batch, row), _) => (batch, row),
                    (CellSource::Stored, Some((batch, row))) => (given.0.len() + batch, *row),
                    _ => (sources.len() - 1, 0),
                }
            };
            let picks: Vec<_> = rows.iter().zip(&needs_stored).map(pick).collect();
            interleave(&sources, &picks)
        };
        let cells = compute(bytes, || {
            let cells = columns.fields().iter().zip(&given).map(assemble);
            cells.collect::<std::result::Result<_, _>>()
        })?;
        let options = RecordBatchOptions::new().with_row_count(Some(rows.len()));
        Ok(Some(Completed {
            cells: RecordBatch::try_new_with_options(columns.clone(), cells, &options)?,
            is_delete: rows.iter().map(|row| self.is_delete[*row]).collect(),
            rows,
            had_nothing_to_keep,
        }))
    }

    /// Whether a patch may put off its row's expiry. The old row could then expire before the new one is
    /// merged, and a purge would delete its blobs.
    fn outlives_blobs(&self) -> Result<bool> {
        let base = self.found.base();
        let expiry = base
            .settings()
            .expiry
            .as_ref()
            .filter(|_| base.layout().has_blobs());
        let Some((_, time)) =
            expiry.and_then(|expiry| base.layout().nullable().fields().find(&expiry.column))
        else {
            return Ok(false);
        };
        Ok(self.given(time)?.0.iter().any(|(cells, _)| cells.is_some()))
    }

    fn given(&self, column: &FieldRef) -> Result<OfferedCells> {
        let flag = kept_flag(column);
        let of_batch = |batch: &RecordBatch| {
            let kept = batch.column_by_name(KEPT_COLUMN);
            let keeps = match kept.filter(|_| is_partial(batch)) {
                None => Keeps::Never,
                Some(kept) => conform_column(&kept.as_struct().into(), &flag)?
                    .map_or(Keeps::Always, |flags| Keeps::In(flags.as_boolean().clone())),
            };
            Ok((conform_column(batch, column)?, keeps))
        };
        let offered: Result<Vec<_>> = self.batches.iter().map(of_batch).collect();
        offered.map(OfferedCells)
    }

    /// Goes back through the key's rows to the one that gave the cell.
    fn origin(&self, order: &Order, given: &OfferedCells, last: usize) -> CellSource {
        let mut row = last;
        loop {
            if self.is_delete[row] && row != last {
                return CellSource::Nothing;
            }
            let (batch, index) = self.place(row);
            let (cells, keeps) = &given.0[batch];
            let is_kept = match keeps {
                Keeps::Never => false,
                Keeps::Always => true,
                Keeps::In(flags) => flags.value(index),
            };
            if !is_kept || self.is_delete[row] {
                return cells
                    .as_ref()
                    .map_or(CellSource::Null, |_| CellSource::Batch(batch, index));
            }
            match order.previous[row] {
                Some(previous) => row = previous as usize,
                None if self.found.has_row(row) => return CellSource::Stored,
                None => return CellSource::Nothing,
            }
        }
    }
}

/// What a row of these columns takes, apart from its values of variable size.
fn row_bytes(columns: &SchemaRef) -> usize {
    slot_bytes(&DataType::Struct(columns.fields().clone()))
}

/// A guess at what the values of varying size take in a row of these columns, from the base table's files.
fn stored_row_bytes(base: &Base, columns: &SchemaRef) -> usize {
    let is_fixed = |field: &FieldRef| field.data_type().is_primitive();
    if columns.fields().iter().all(is_fixed) {
        return 0;
    }
    base.row_bytes().saturating_sub(row_bytes(columns))
}
