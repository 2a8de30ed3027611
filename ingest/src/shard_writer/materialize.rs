//! The step of a group that drops stale rows and materialises patches into whole rows.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, BooleanArray, RecordBatch};
use arrow::compute::filter_record_batch;
use memwal_memtable::batch_bytes;
use memwal_table::{Base, DeletedBy, ExpiryNumber, Result};

use super::WriterContext;
use super::group::Contents;
use super::resolve::{Changes, Completed, Sequence, is_partial, sequences};
use super::state::PendingDelta;
use crate::dedup::deletes::Delete;
use crate::now_ms;
use crate::row_pool::Stage;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Fate {
    Applied,
    Stale,
    HadNothingToKeep,
    LackedRequired,
}

pub(super) fn is_needed(base: &Base, batches: &[RecordBatch]) -> bool {
    !batches.is_empty() && (base.settings().sequence.is_some() || batches.iter().any(is_partial))
}

/// Leaves only whole rows in `contents`, and returns the fate of each input row. `None` if there is no
/// memory for them, beyond the `held_bytes` that the writes came with.
pub(super) async fn resolve(
    shared: &WriterContext,
    base: &Base,
    shard: usize,
    contents: &mut Contents,
    held_bytes: usize,
    pending_delta: &mut PendingDelta,
) -> Result<Option<Vec<Fate>>> {
    let batches = std::mem::take(&mut contents.batches);
    // Cells that another program has just committed must not be taken for older ones.
    shared.reader.table().refresh_if_stale().await?;
    let changes = Changes::look_up(&shared.reader, base, &batches).await?;
    let (mut remembered, mut expired) = (Vec::new(), Vec::new());
    if let Some(column) = base.sequence()? {
        remembered = shared
            .deletes
            .find(changes.found.base(), shard, &changes.keys)
            .await?;
        // A due row counts as deleted, with its own sequence.
        expired = raise(&mut remembered, &changes.found.expired_cells(column).await?)?;
    }
    let (order, now_ms) = (changes.order(base, &remembered).await?, now_ms());
    // A due row that no write replaces keeps its sequence itself.
    expired.retain(|(row, _)| !order.is_stale[*row as usize]);
    for &(row, sequence) in expired.iter().chain(&order.deletes) {
        let delete = Delete::new(changes.keys.get(row), sequence, now_ms);
        pending_delta.deletes.push(delete);
    }
    let fate = |is_stale: &bool| match is_stale {
        true => Fate::Stale,
        false => Fate::Applied,
    };
    let mut fates: Vec<_> = order.is_stale.iter().map(fate).collect();

    if batches.iter().any(is_partial) {
        let (columns, limit_bytes) = (base.layout().nullable(), shared.completed_bytes);
        let Some(completed) = changes
            .complete(&order, columns, limit_bytes, &shared.memory)
            .await?
        else {
            return Ok(None);
        };
        for (row, is_lacking) in completed.rows.iter().zip(&completed.had_nothing_to_keep) {
            if *is_lacking {
                fates[*row] = Fate::HadNothingToKeep;
            }
        }
        let whole = to_stored(base, completed, &mut fates)?;
        let bytes = batch_bytes(&whole).saturating_sub(held_bytes);
        let name = shared.table.name();
        let Some(more) = shared.row_pool.try_reserve(name, bytes, Stage::Decoded) else {
            return Ok(None);
        };
        contents.memory.absorb(more);
        contents.batches.push(whole);
    } else {
        let mut is_fresh = order.is_stale.iter().map(|is_stale| !is_stale);
        for batch in &batches {
            let kept: BooleanArray = is_fresh.by_ref().take(batch.num_rows()).collect();
            contents.batches.push(filter_record_batch(batch, &kept)?);
        }
    }
    contents.batches.retain(|batch| batch.num_rows() > 0);
    Ok(Some(fates))
}

/// The deletes to remember for those of these keys whose row is in the base table. It does not ask whether they
/// are due, since the clock of the node that will delete them may be ahead. To remember a live row's sequence
/// does no harm.
pub(super) async fn before_expiry(
    shared: &WriterContext,
    base: &Base,
    shard: usize,
    keys: &[RecordBatch],
    step: ExpiryNumber,
) -> Result<Vec<Delete>> {
    let Some(column) = base.sequence()? else {
        return Ok(Vec::new());
    };
    shared.reader.table().refresh_if_stale().await?;
    let Changes { keys, found, .. } = Changes::look_up(&shared.reader, base, keys).await?;
    let mut remembered = shared.deletes.find(found.base(), shard, &keys).await?;
    let (due, live) = (
        found.expired_cells(column).await?,
        found.cells(column).await?,
    );
    let mut raised = raise(&mut remembered, &due)?;
    raised.extend(raise(&mut remembered, &live)?);
    raised.retain(|(row, _)| found.is_merged(*row as usize));
    let now_ms = now_ms();
    let deletes = raised.into_iter().map(|(row, sequence)| {
        let mut delete = Delete::new(keys.get(row), sequence, now_ms);
        delete.by = Some(DeletedBy::Expiry(step));
        delete
    });
    Ok(deletes.collect())
}

/// Raises each row's `remembered` sequence to that in `cells`. Returns the rows that rose, with their sequences.
fn raise(remembered: &mut [Sequence], cells: &ArrayRef) -> Result<Vec<(u32, i128)>> {
    let mut raised = Vec::new();
    for ((row, found), remembered) in (0..).zip(sequences(cells)?).zip(remembered) {
        if let Some(sequence) = found.filter(|_| found > *remembered) {
            raised.push((row, sequence));
            *remembered = found;
        }
    }
    Ok(raised)
}

/// A row that lacks a required cell cannot be inserted, so it becomes a delete. A request's patches are
/// checked for that beforehand, so for them it means that the key was deleted after the check. The row
/// counts as stale, as if it had come before that delete.
fn to_stored(base: &Base, completed: Completed, fates: &mut [Fate]) -> Result<RecordBatch> {
    let (cells, rows, mut is_delete) = (completed.cells, completed.rows, completed.is_delete);
    let columns = base.layout().columns().fields().iter().zip(cells.columns());
    for (_, column) in
        columns.filter(|(field, column)| !field.is_nullable() && column.null_count() > 0)
    {
        for index in (0..rows.len()).filter(|index| column.is_null(*index)) {
            if !std::mem::replace(&mut is_delete[index], true) {
                fates[rows[index]] = Fate::LackedRequired;
            }
        }
    }
    let mut columns = cells.columns().to_vec();
    columns.push(Arc::new(BooleanArray::from(is_delete)));
    let schema = base.layout().stored().clone();
    Ok(RecordBatch::try_new(schema, columns)?)
}
