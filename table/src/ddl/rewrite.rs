//! Rewrites some columns of the base table, and leaves the others' files alone.
//!
//! A fragment gets one more data file, with those columns for all its rows, and their old copies are
//! tombstoned. If the table has a key, the caller must have merged all earlier writes, and must block new
//! ones meanwhile.

use std::collections::{BTreeMap, HashMap};

use arrow::array::{ArrayRef, BooleanArray, RecordBatch, Scalar, make_comparator};
use arrow::compute::kernels::cmp::distinct;
use arrow::compute::kernels::zip::zip;
use arrow::compute::{interleave_record_batch, nullif};
use arrow::datatypes::{Field, Schema, SchemaRef};
use futures::TryStreamExt;
use futures::future::BoxFuture;
use lance::dataset::fragment::FileFragment;
use lance::dataset::transaction::{Operation, UpdateMode};
use lance_table::format::overlay::TOMBSTONE_FIELD_ID;
use lance_table::format::{DataFile, Fragment};
use lance_table::transaction::UpdatedFragmentOffsets;
use memwal_schema::{contains, is_any_blob};
use roaring::RoaringBitmap;

use crate::commit::Precondition;
use crate::dataset::top_level_field;
use crate::fragment::columns::take_columns;
use crate::fragment::rows::planned_fragment;
use crate::lance_schema::to_lance;
use crate::{
    Base, Commit, CommitLock, EmbeddedColumn, FragmentWriter, Result, RowAddress, Table,
    deleted_rows, live_rows, new_data_file_name, scan_columns,
};

/// Commits a backfill, or an update of a table without a key: puts row n of `values`, whose columns are from
/// [`crate::Layout::nullable`], at `addresses[n]`. The caller has found the addresses in `base`. The commit records
/// a backfill's `number`, which must be above [`Base::last_backfill`]. A changed text loses its embedded vector,
/// unless `values` has a new one.
pub fn overwrite_cells<'a>(
    lock: &'a CommitLock<'a>,
    base: &'a Base,
    addresses: &'a [RowAddress],
    values: &'a RecordBatch,
    number: Option<u64>,
) -> BoxFuture<'a, Result<()>> {
    let table = lock.table();
    let overwrite = async move {
        let mut by_fragment: BTreeMap<u64, BTreeMap<u32, usize>> = BTreeMap::new();
        for (row, address) in addresses.iter().enumerate() {
            let rows = by_fragment.entry(address.fragment).or_default();
            rows.insert(address.offset, row);
        }
        // A vector column embedded from a text in `values` is rewritten too, and appended if `values` lacks it.
        let (mut fields, mut followers) = (values.schema().fields().to_vec(), Vec::new());
        for column in EmbeddedColumn::all(base) {
            let position = |name: &str| values.schema_ref().index_of(name);
            if let Ok(text) = position(column.text.name()) {
                let vector = position(column.name()).unwrap_or_else(|_| {
                    fields.push(column.vector.clone());
                    fields.len() - 1
                });
                followers.push((text, vector));
            }
        }
        let (columns, given) = (
            SchemaRef::new(Schema::new(fields)),
            Vec::from_iter(0..values.num_columns()),
        );
        let (mut updated_fragments, mut offsets) = (Vec::new(), HashMap::new());
        for (id, rows) in by_fragment {
            let replace = |first: u32, old: RecordBatch| {
                let mut picks: Vec<_> = (0..old.num_rows()).map(|row| (0, row)).collect();
                for (offset, row) in rows.range(first..first + old.num_rows() as u32) {
                    picks[(offset - first) as usize] = (1, *row);
                }
                let mut new = interleave_record_batch(&[&old.project(&given)?, values], &picks)?
                    .columns()
                    .to_vec();
                new.extend_from_slice(&old.columns()[given.len()..]);
                for &(text, vector) in &followers {
                    let is_changed = distinct(old.column(text), &new[text])?;
                    let compare =
                        make_comparator(old.column(vector), &new[vector], Default::default())?;
                    let is_stale = |row| is_changed.value(row) && compare(row, row).is_eq();
                    let stale: BooleanArray = (0..old.num_rows()).map(is_stale).collect();
                    new[vector] = nullif(&new[vector], &stale)?;
                }
                Ok(RecordBatch::try_new(columns.clone(), new)?)
            };
            let fragment = planned_fragment(base, id)?;
            updated_fragments.push(rewrite(table, &fragment, &columns, &columns, replace).await?);
            offsets.insert(id, rows.into_keys().collect());
        }
        let operation =
            column_update(&columns, updated_fragments, UpdatedFragmentOffsets(offsets))?;
        let mut progress = base.progress().clone();
        if let Some(number) = number {
            progress.add_backfill(number);
        }
        let commit = Commit::from(operation).with_progress(progress);
        let commit = commit.requiring(Precondition::OwnsShards);
        lock.commit(base, commit).await.map(drop)
    };
    Box::pin(async { overwrite.await.inspect_err(|_| table.flag_orphans()) })
}

/// The operation that commits fragments whose `columns` were rewritten, with changes at these offsets.
pub(crate) fn column_update(
    columns: &Schema,
    updated_fragments: Vec<Fragment>,
    changed: UpdatedFragmentOffsets,
) -> Result<Operation> {
    let ids = to_lance(columns)?.field_ids();
    Ok(Operation::Update {
        removed_fragment_ids: Vec::new(),
        updated_fragments,
        new_fragments: Vec::new(),
        // Indexes on these lose the rewritten fragments, and all others keep them.
        fields_modified: ids.into_iter().map(|id| id as u32).collect(),
        compacted_sstables: Vec::new(),
        fields_for_preserving_frag_bitmap: Vec::new(),
        update_mode: Some(UpdateMode::RewriteColumns),
        inserted_rows_filter: None,
        updated_fragment_offsets: Some(changed),
    })
}

/// `change` gets the columns `old` a batch at a time, with the offset of the first row.
pub(super) async fn rewrite(
    table: &Table,
    fragment: &FileFragment,
    old: &SchemaRef,
    new: &Schema,
    change: impl Fn(u32, RecordBatch) -> Result<RecordBatch>,
) -> Result<Fragment> {
    let files = write_columns(table, fragment, old, new, change).await?;
    with_new_files(fragment.metadata(), old, files)
}

/// Writes the new data files for [`rewrite`], without attaching them to the fragment.
pub(crate) async fn write_columns(
    table: &Table,
    fragment: &FileFragment,
    old: &SchemaRef,
    new: &Schema,
    change: impl Fn(u32, RecordBatch) -> Result<RecordBatch>,
) -> Result<Vec<DataFile>> {
    table.damage().check_replaced(fragment, old).await?;
    let (schema, deleted) = (to_lance(new)?, deleted_rows(fragment).await?);
    let name = new_data_file_name(fragment.dataset().version_id());
    let mut writer = FragmentWriter::create(fragment.dataset(), table.dir(), name, schema).await?;
    let stand_in = stand_in_for_deleted(fragment, old, &deleted).await?;
    let (mut batches, mut first) = (scan_columns(fragment, old).await?, 0);
    while let Some(batch) = batches.try_next().await? {
        let end = first + batch.num_rows() as u32;
        // What a deleted row held need not be written again, nor fit a new type.
        let is_deleted: BooleanArray = (first..end).map(|row| deleted.contains(row)).collect();
        let mut columns = Vec::new();
        for (field, column) in old.fields().iter().zip(batch.columns()) {
            columns.push(match stand_in.get(field.name()) {
                Some(cell) => zip(&is_deleted, &Scalar::new(cell), column)?,
                None if is_required(fragment, field) => column.clone(),
                None => nullif(column, &is_deleted)?,
            });
        }
        let rows = RecordBatch::try_new(batch.schema(), columns)?;
        writer.write(&change(first, rows)?).await?;
        first = end;
    }
    Ok(writer.finish(fragment.metadata().id).await?.files)
}

fn is_required(fragment: &FileFragment, column: &Field) -> bool {
    top_level_field(fragment.schema(), column.name()).is_some_and(|stored| !stored.nullable)
}

/// For each of the columns that cannot be null, a live row's cell. A blob is not repeated, since it may be large.
async fn stand_in_for_deleted(
    fragment: &FileFragment,
    columns: &Schema,
    deleted: &RoaringBitmap,
) -> Result<HashMap<String, ArrayRef>> {
    let mut required = columns.fields().to_vec();
    required.retain(|column| is_required(fragment, column) && !contains(column, is_any_blob));
    if required.is_empty() || deleted.is_empty() {
        return Ok(HashMap::new());
    }
    let Some(live) = live_rows(fragment).await?.min() else {
        return Ok(HashMap::new());
    };
    let row = take_columns(fragment, &Schema::new(required).into(), &[live]).await?;
    let names = row
        .schema_ref()
        .fields()
        .iter()
        .map(|field| field.name().clone());
    Ok(names.zip(row.columns().iter().cloned()).collect())
}

/// The fragment, with `files` in place of its columns `old`.
pub(crate) fn with_new_files(
    fragment: &Fragment,
    old: &Schema,
    files: Vec<DataFile>,
) -> Result<Fragment> {
    let (ids, mut updated) = (to_lance(old)?.field_ids(), fragment.clone());
    for file in &mut updated.files {
        let tombstone_old = |id: &i32| match ids.contains(id) {
            true => TOMBSTONE_FIELD_ID,
            false => *id,
        };
        file.fields = file.fields.iter().map(tombstone_old).collect();
    }
    updated
        .files
        .retain(|file| file.fields.iter().any(|id| *id != TOMBSTONE_FIELD_ID));
    updated.files.extend(files);
    Ok(updated)
}
