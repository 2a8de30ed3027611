//! Turns patches and sequenced rows into whole rows of which the newest wins.
//!
//! This happens in a shard's writer, before the log. So the log, the generations and the merger know
//! nothing of either, and every Lance reader stays correct.

mod complete;
mod order;

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use arrow::datatypes::SchemaRef;
use memwal_decode::KEPT_COLUMN;
use memwal_memtable::Keys;
use memwal_table::snapshot::{FoundRows, TableReader};
use memwal_table::{Base, Result, conform, conform_column, tombstones};

use crate::compute;

pub(crate) use complete::Completed;
pub(crate) use order::Order;
pub use order::{Sequence, sequences};

/// What ordering one row costs, in the measure of [`compute`].
const ROW_COST_BYTES: usize = 32;

/// Consecutive rows of one shard, with what is stored under their keys.
pub(crate) struct Changes<'a> {
    /// Each is in the stored form, or holds only deletes, or is [partial](is_partial).
    batches: &'a [RecordBatch],
    /// The index, among all rows, of each batch's first.
    starts: Vec<usize>,
    is_delete: Vec<bool>,
    pub(crate) key_rows: RecordBatch,
    pub(crate) keys: Keys,
    pub(crate) found: FoundRows<'a>,
}

/// Whether some rows of the batch may keep stored cells.
pub fn is_partial(batch: &RecordBatch) -> bool {
    let last = batch.schema_ref().fields().last();
    last.is_some_and(|last| last.name() == KEPT_COLUMN)
}

pub(crate) fn keys_of(key: &SchemaRef, batches: &[RecordBatch]) -> Result<RecordBatch> {
    let keys = batches.iter().map(|batch| conform(batch, key));
    Ok(concat_batches(key, &keys.collect::<Result<Vec<_>>>()?)?)
}

impl<'a> Changes<'a> {
    /// One lookup serves all the rows.
    pub(crate) async fn look_up(
        reader: &'a TableReader,
        base: &Base,
        batches: &'a [RecordBatch],
    ) -> Result<Self> {
        let key_rows = keys_of(base.layout().key(), batches)?;
        let (mut starts, mut is_delete) = (Vec::new(), Vec::with_capacity(key_rows.num_rows()));
        for batch in batches {
            starts.push(is_delete.len());
            match tombstones(batch) {
                Some(flags) => is_delete.extend(flags.values()),
                None => is_delete.resize(is_delete.len() + batch.num_rows(), false),
            }
        }
        Ok(Self {
            batches,
            starts,
            is_delete,
            keys: Keys::new(key_rows.columns())?,
            found: reader.find(&key_rows).await?,
            key_rows,
        })
    }

    /// `remembered` has for each row the sequence at which its key was last deleted, or is empty.
    pub(crate) async fn order(&self, base: &Base, remembered: &[Sequence]) -> Result<Order> {
        let rows = self.is_delete.len();
        let (mut offered, mut stored) = (Vec::with_capacity(rows), Vec::new());
        if let Some(column) = base.sequence()? {
            for batch in self.batches {
                match conform_column(batch, column)? {
                    Some(cells) => offered.extend(order::sequences(&cells)?),
                    None => offered.resize(offered.len() + batch.num_rows(), None),
                }
            }
            stored = order::sequences(&self.found.cells(column).await?)?;
        }
        offered.resize(rows, None);
        stored.resize(rows, None);
        Ok(compute(rows * ROW_COST_BYTES, || {
            Order::new(&self.keys, &self.is_delete, &offered, &stored, remembered)
        }))
    }

    /// The batch that holds a row, and the row's index in it.
    fn place(&self, row: usize) -> (usize, usize) {
        let batch = self.starts.partition_point(|start| *start <= row) - 1;
        (batch, row - self.starts[batch])
    }
}
