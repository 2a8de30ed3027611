//! Reading and deleting the base table's rows by address, which needs no key.

use std::collections::HashMap;
use std::time::SystemTime;

use arrow::array::{BooleanArray, RecordBatch};
use arrow::compute::filter_record_batch;
use arrow::datatypes::{Fields, Schema};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use lance::dataset::fragment::FileFragment;
use lance::dataset::transaction::Operation;
use lance_core::datatypes::Schema as LanceSchema;
use lance_table::format::Fragment;
use roaring::RoaringTreemap;

use super::file::read_physical_rows;
use crate::lance_schema::to_lance;
use crate::{
    Base, Commit, CommitLock, EmbeddedColumn, Error, ExpiryStep, Result, Table, deleted_rows,
    with_deletions,
};

/// A row of the base table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RowAddress {
    pub fragment: u64,
    pub offset: u32,
}

impl From<u64> for RowAddress {
    fn from(packed: u64) -> Self {
        Self {
            fragment: packed >> 32,
            offset: packed as u32,
        }
    }
}

impl From<RowAddress> for u64 {
    fn from(address: RowAddress) -> Self {
        address.fragment << 32 | Self::from(address.offset)
    }
}

/// Live rows of one fragment.
#[derive(Debug)]
pub struct AddressedRows {
    pub fragment: u64,
    pub offsets: Vec<u32>,
    pub batch: RecordBatch,
}

/// All rows in storage order. The files stay for as long as `base` does.
pub fn scan_rows(base: &Base) -> BoxStream<'_, Result<AddressedRows>> {
    scan(base, base.dataset().schema().clone())
}

/// Like [`scan_rows`], for these columns only. They come in the table's order.
pub fn scan_rows_of<'a>(base: &'a Base, names: &[String]) -> BoxStream<'a, Result<AddressedRows>> {
    let mut columns = base.dataset().schema().clone();
    columns.fields.retain(|field| names.contains(&field.name));
    scan(base, columns)
}

fn scan(base: &Base, columns: LanceSchema) -> BoxStream<'_, Result<AddressedRows>> {
    stream::iter(base.dataset().get_fragments())
        .then(move |fragment| scan_fragment(fragment, columns.clone()))
        .try_flatten()
        .boxed()
}

async fn scan_fragment(
    fragment: FileFragment,
    columns: LanceSchema,
) -> Result<BoxStream<'static, Result<AddressedRows>>> {
    let (id, deleted) = (fragment.metadata().id, deleted_rows(&fragment).await?);
    let mut end = 0;
    let live_rows = move |batch: Result<RecordBatch>| {
        let batch = batch?;
        let range = end..end + batch.num_rows() as u32;
        end = range.end;
        let is_live: BooleanArray = range
            .clone()
            .map(|offset| !deleted.contains(offset))
            .collect();
        let offsets = range.filter(|offset| !deleted.contains(*offset)).collect();
        Ok(AddressedRows {
            fragment: id,
            offsets,
            batch: filter_record_batch(&batch, &is_live)?,
        })
    };
    let batches = read_physical_rows(&fragment, &columns).await?;
    Ok(batches.map(live_rows).boxed())
}

/// The fragment that a row address names. If it is gone, the rows have moved and must be found again.
pub(crate) fn planned_fragment(base: &Base, id: u64) -> Result<FileFragment> {
    let fragment = base.dataset().get_fragment(id as usize);
    fragment.ok_or(Error::CommitLost)
}

/// Fails with [`Error::CommitLost`] unless the fragments with these ids have the same cells in both versions.
/// Embedded vectors do not count: they follow from their texts, so a change may as well come before them.
pub fn check_unchanged(read: &Base, now: &Base, ids: impl IntoIterator<Item = u64>) -> Result<()> {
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
    let (mut updated_fragments, mut deleted_fragment_ids, mut count) = (Vec::new(), Vec::new(), 0);
    for (id, offsets) in addresses.bitmaps() {
        let fragment = planned_fragment(&base, id.into())?;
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
            let updated = with_deletions(base.dataset(), table.dir(), metadata, deleted).await?;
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
        lock.commit(&base, commit).await?;
    }
    Ok(count)
}
