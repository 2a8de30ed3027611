//! Deleting and updating the base table's rows by address, provided that they have not changed since they were read.

use std::collections::HashMap;
use std::time::SystemTime;

use arrow::array::RecordBatch;
use arrow::datatypes::{Fields, Schema};
use lance::dataset::transaction::Operation;
use lance_table::format::Fragment;
use roaring::RoaringTreemap;

use super::overwrite_cells;
use crate::fragment::rows::planned_fragment;
use crate::lance_schema::to_lance;
use crate::{
    Base, Commit, CommitLock, EmbeddedColumn, Error, ExpiryStep, Result, RowAddress, Table,
    deleted_rows, with_deletions,
};

/// Fails with [`Error::CommitLost`] unless the fragments with these ids have the same cells in both versions.
/// Embedded vectors do not count: they follow from their texts, so a change may as well come before them.
fn check_unchanged(read: &Base, now: &Base, ids: impl IntoIterator<Item = u64>) -> Result<()> {
    // Rows were chosen, or left out, by the expiry of `read`.
    if read.settings().expiry != now.settings().expiry {
        return Err(Error::CommitLost);
    }
    let vectors = Schema::new(Fields::from_iter(
        EmbeddedColumn::all(now)
            .into_iter()
            .map(|column| column.vector),
    ));
    let ignored = to_lance(&vectors)?.field_ids();
    let places = |fragment: &Fragment| {
        let mut places = HashMap::new();
        for file in &fragment.files {
            let fields = file
                .fields
                .iter()
                .filter(|id| **id >= 0 && !ignored.contains(*id));
            places.extend(fields.map(|id| (*id, file.path.clone())));
        }
        places
    };
    for id in ids {
        let (old, new) = (planned_fragment(read, id)?, planned_fragment(now, id)?);
        let (old, new) = (old.metadata(), new.metadata());
        if places(old) != places(new) || old.overlays != new.overlays {
            return Err(Error::CommitLost);
        }
    }
    Ok(())
}

/// Deletes rows that were found in `read` in one commit, and returns how many were live.
/// [`Error::CommitLost`] means that they may have moved or changed.
pub async fn delete_addresses(
    table: &Table,
    read: &Base,
    addresses: &RoaringTreemap,
) -> Result<u64> {
    delete_as_step(table, read, addresses, None).await
}

/// Like [`delete_addresses`]. The same commit records the `step` of expiry.
pub async fn delete_as_step(
    table: &Table,
    read: &Base,
    addresses: &RoaringTreemap,
    step: Option<ExpiryStep>,
) -> Result<u64> {
    let lock = CommitLock::acquire(table).await;
    table.check_running()?;
    let base = table.refresh().await?;
    check_unchanged(read, &base, addresses.bitmaps().map(|(id, _)| id.into()))?;
    if step.is_some_and(|step| !base.expiries().may_add(step.number)) {
        return Err(Error::CommitLost);
    }
    let deleted = commit_deletions(&lock, &base, addresses, step).await;
    deleted.inspect_err(|_| table.flag_orphans())
}

async fn commit_deletions(
    lock: &CommitLock<'_>,
    base: &Base,
    addresses: &RoaringTreemap,
    step: Option<ExpiryStep>,
) -> Result<u64> {
    let (mut updated_fragments, mut deleted_fragment_ids, mut count) = (Vec::new(), Vec::new(), 0);
    for (id, offsets) in addresses.bitmaps() {
        let fragment = planned_fragment(base, id.into())?;
        let before = deleted_rows(&fragment).await?;
        let rows = fragment.physical_rows().await? as u64;
        let live = offsets.difference_len(&before);
        if offsets.max().is_some_and(|last| u64::from(last) >= rows) {
            return Err(Error::Invalid(format!(
                "fragment {id} has only {rows} rows"
            )));
        }
        if live == 0 {
            continue;
        }
        count += live;
        let deleted = before | offsets;
        if deleted.len() == rows {
            deleted_fragment_ids.push(id.into());
        } else {
            let metadata = fragment.metadata().clone();
            let updated =
                with_deletions(base.dataset(), lock.table().dir(), metadata, deleted).await?;
            updated_fragments.push(updated);
        }
    }
    if count > 0 {
        let mut commit = Commit::from(Operation::Delete {
            updated_fragments,
            deleted_fragment_ids,
            predicate: "rows chosen by address".into(),
        });
        if let Some(step) = step {
            let mut progress = base.progress().clone();
            let lifetime = base.settings().remember_deletes();
            progress.expiries.add(step, SystemTime::now(), lifetime);
            commit = commit.with_progress(progress);
        }
        lock.commit(base, commit).await?;
    }
    Ok(count)
}

/// Writes `values` over the cells of rows that were found in `read`, in one commit. It fails like
/// [`delete_addresses`].
pub async fn update_addresses(
    table: &Table,
    read: &Base,
    addresses: &[RowAddress],
    values: &RecordBatch,
) -> Result<()> {
    let lock = CommitLock::acquire(table).await;
    table.check_running()?;
    let base = table.refresh().await?;
    let mut fragments: Vec<_> = addresses.iter().map(|address| address.fragment).collect();
    fragments.dedup();
    check_unchanged(read, &base, fragments)?;
    if base.layout().columns() != read.layout().columns() {
        return Err(Error::CommitLost);
    }
    overwrite_cells(&lock, &base, addresses, values, None).await
}
