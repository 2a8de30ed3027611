//! Materialises patches: fills in the cells that partial rows leave unchanged.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, RecordBatch, RecordBatchOptions, new_null_array,
};
use arrow::compute::interleave;
use arrow::datatypes::{DataType, FieldRef, SchemaRef};
use futures::TryStreamExt;
use memwal_decode::{KEPT_COLUMN, slot_bytes};
use memwal_memtable::batch_bytes;
use memwal_table::{Result, conform_column};

use super::{Changes, Order, is_partial};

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
    ) -> Result<Option<Completed>> {
        let rows = order.last_rows();
        let mut bytes = rows
            .len()
            .saturating_mul(slot_bytes(&DataType::Struct(columns.fields().clone())));
        if bytes > limit_bytes {
            return Ok(None);
        }
        let given = columns
            .fields()
            .iter()
            .map(|column| self.given(column))
            .collect::<Result<Vec<_>>>()?;
        let (mut needs_stored, mut had_nothing_to_keep, mut stored_columns) =
            (vec![false; rows.len()], vec![false; rows.len()], Vec::new());
        for (position, given) in given.iter().enumerate() {
            for (index, row) in rows.iter().enumerate() {
                let origin = self.origin(order, given, *row);
                had_nothing_to_keep[index] |= origin == CellSource::Nothing;
                needs_stored[index] |= origin == CellSource::Stored;
                stored_columns.extend(
                    (origin == CellSource::Stored && stored_columns.last() != Some(&position))
                        .then_some(position),
                );
            }
        }

        let wanted: Vec<_> = rows
            .iter()
            .zip(&needs_stored)
            .filter_map(|(row, is_needed)| is_needed.then_some(*row))
            .collect();
        let mut reading = self
            .found
            .rows(&wanted, &Arc::new(columns.project(&stored_columns)?));
        let (mut stored, mut stored_places) = (Vec::new(), Vec::with_capacity(wanted.len()));
        while let Some(batch) = reading.try_next().await? {
            // The fixed part of these cells is counted already.
            bytes += batch_bytes(&batch).saturating_sub(
                batch.num_rows()
                    * slot_bytes(&DataType::Struct(batch.schema_ref().fields().clone())),
            );
            if bytes > limit_bytes {
                return Ok(None);
            }
            stored_places.extend((0..batch.num_rows()).map(|row| (stored.len(), row)));
            stored.push(batch);
        }

        let assemble = |(column, given): (&FieldRef, &OfferedCells)| {
            let null = new_null_array(column.data_type(), 1);
            let of_batches = given
                .0
                .iter()
                .map(|(cells, _)| cells.as_ref().unwrap_or(&null));
            let of_stored = stored
                .iter()
                .map(|batch| batch.column_by_name(column.name()).unwrap_or(&null));
            let sources: Vec<&dyn Array> = of_batches
                .chain(of_stored)
                .chain([&null])
                .map(AsRef::as_ref)
                .collect();
            let mut places = stored_places.iter();
            let pick = |(row, is_read): (&usize, &bool)| match (
                self.origin(order, given, *row),
                is_read.then(|| places.next()).flatten(),
            ) {
                (CellSource::Batch(batch, row), _) => (batch, row),
                (CellSource::Stored, Some((batch, row))) => (given.0.len() + batch, *row),
                _ => (sources.len() - 1, 0),
            };
            interleave(
                &sources,
                &rows.iter().zip(&needs_stored).map(pick).collect::<Vec<_>>(),
            )
        };
        let cells = crate::compute(bytes, || {
            columns
                .fields()
                .iter()
                .zip(&given)
                .map(assemble)
                .collect::<std::result::Result<_, _>>()
        })?;
        Ok(Some(Completed {
            cells: RecordBatch::try_new_with_options(
                columns.clone(),
                cells,
                &RecordBatchOptions::new().with_row_count(Some(rows.len())),
            )?,
            is_delete: rows.iter().map(|row| self.is_delete[*row]).collect(),
            rows,
            had_nothing_to_keep,
        }))
    }

    fn given(&self, column: &FieldRef) -> Result<OfferedCells> {
        let flag = column.as_ref().clone().with_data_type(DataType::Boolean);
        let of_batch = |batch: &RecordBatch| {
            let keeps = match batch
                .column_by_name(KEPT_COLUMN)
                .filter(|_| is_partial(batch))
            {
                None => Keeps::Never,
                Some(kept) => conform_column(&kept.as_struct().into(), &flag)?
                    .map_or(Keeps::Always, |flags| Keeps::In(flags.as_boolean().clone())),
            };
            Ok((conform_column(batch, column)?, keeps))
        };
        self.batches
            .iter()
            .map(of_batch)
            .collect::<Result<_>>()
            .map(OfferedCells)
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
