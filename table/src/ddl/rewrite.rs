//! Widenings and backfills, which rewrite some columns of the base table and leave the others' files alone.
//!
//! A fragment gets one more data file, with those columns for all its rows, and their old copies are
//! tombstoned. The caller must have merged all earlier writes, and must block new ones meanwhile.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use arrow::array::{BooleanArray, RecordBatch};
use arrow::compute::{interleave_record_batch, nullif};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use futures::TryStreamExt;
use futures::future::BoxFuture;
use lance::dataset::fragment::FileFragment;
use lance::dataset::transaction::{Operation, UpdateMode};
use lance_core::datatypes::{LANCE_FIELD_ID_KEY, Schema as LanceSchema};
use lance_table::format::Fragment;
use lance_table::format::overlay::TOMBSTONE_FIELD_ID;
use lance_table::transaction::UpdatedFragmentOffsets;
use memwal_decode::Widening;
use memwal_schema::{IndexKind, is_inferred, type_name, wider_column};

use super::alter::lance_schema;
use super::rename::check_not_key;
use crate::commit::Precondition;
use crate::dataset::top_level_field;
use crate::fragment::rows::planned_fragment;
use crate::gc::sweeps::count_sweeps;
use crate::index::emptied;
use crate::{
    Base, Commit, CommitLock, Error, FragmentWriter, IndexStatus, Layout, MAX_COMMIT_ATTEMPTS,
    Result, RowAddress, Table, conform, deleted_rows, new_data_file_name, retry_on_conflict,
    scan_columns,
};

/// How far incoming rows may widen this column without a change of the definition.
pub fn allowed_widening(base: &Base, column: &Field) -> Widening {
    let (settings, name) = (base.settings(), column.name());
    if !settings.evolve || settings.key.contains(name) {
        return Widening::Never;
    }
    // Remembered deletes hold sequences, which compare only with those of their own kind.
    if settings.sequence.as_ref() == Some(name) {
        return match column.data_type().is_integer() {
            true => Widening::Width,
            false => Widening::Never,
        };
    }
    match is_inferred(column) && !is_indexed_vector(base, column) {
        true => Widening::Kind,
        false => Widening::Width,
    }
}

/// Such a column must not widen into a list, on which vector search does not work.
fn is_indexed_vector(base: &Base, column: &Field) -> bool {
    let is_its_index = |index: &IndexStatus| {
        index.kind == Some(IndexKind::Vector) && index.column == *column.name()
    };
    IndexKind::Vector.works_on(column.data_type()) && base.index_status().iter().any(is_its_index)
}

/// Fails if the column of that name cannot become `wanted`.
pub(super) fn check_widening(base: &Base, wanted: &Field) -> Result<()> {
    let (name, stored) = (wanted.name(), base.column(wanted.name())?);
    check_not_key(base, name)?;
    let is_sequence = base.settings().sequence.as_ref() == Some(name);
    if is_sequence && wanted.data_type().is_floating() && stored.data_type().is_integer() {
        return Err(Error::Conflict(format!(
            "column `{name}` is the sequence, and must stay an integer"
        )));
    }
    Ok(())
}

/// Gives the column of that name the types in `wanted` that are wider than its own. Its indexes
/// lose their rows, and maintenance builds them again.
pub fn widen_column<'a>(table: &'a Table, wanted: &'a Field) -> BoxFuture<'a, Result<()>> {
    Box::pin(async move {
        let lock = CommitLock::acquire(table).await;
        retry_on_conflict(MAX_COMMIT_ATTEMPTS, || async {
            let base = table.refresh().await?;
            let Some(wider) = wider_column(base.column(wanted.name())?, wanted) else {
                return Ok(Some(()));
            };
            check_widening(&base, &wider)?;
            let outcome = try_widening(&lock, base, &wider).await;
            match outcome.inspect_err(|_| table.suspect_orphans()) {
                Err(Error::Conflict(why)) => Err(Error::Conflict(format!(
                    "column `{}` cannot become {}: {why}",
                    wider.name(),
                    type_name(&wider)
                ))),
                outcome => outcome.map(Some),
            }
        })
        .await
    })
}

async fn try_widening(lock: &CommitLock<'_>, mut base: Arc<Base>, wider: &Field) -> Result<()> {
    let table = lock.table();
    let columns = base.layout().columns();
    let position = columns.index_of(wider.name())?;
    let old = Arc::new(base.layout().nullable().project(&[position])?);
    let mut fields = columns.fields().to_vec();
    // Lance cannot turn a field into a list and keep its id, so such a column is replaced by a new one.
    let is_replaced = field_count(wider) != field_count(&fields[position]);
    let unnumbered: SchemaRef = Schema::new(vec![without_ids(wider).with_nullable(true)]).into();
    fields[position] = Arc::new(match is_replaced {
        true => without_ids(wider),
        false => wider.clone(),
    });
    let schema = lance_schema(&base, &Schema::new(fields))?;
    let layout = Layout::new(&schema, &base.settings().key)?;
    let new = Arc::new(layout.nullable().project(&[position])?);

    let (sweeps, mut fragments) = (count_sweeps(table).await?, Vec::new());
    for fragment in base.dataset().get_fragments() {
        let widen = |_, rows: RecordBatch| conform(&conform(&rows, &unnumbered)?, &new);
        fragments.push(rewrite(table, &fragment, &old, &new, widen).await?);
    }
    let ids = LanceSchema::try_from(old.as_ref())?.field_ids();
    let removed_indices: Vec<_> = base
        .index_segments()
        .filter(|segment| segment.fields.iter().any(|id| ids.contains(id)))
        .cloned()
        .collect();
    let as_owner = |operation| Commit::from(operation).requiring(Precondition::OwnsShards);
    if !removed_indices.is_empty() {
        let version = base.version();
        let new_indices = match is_replaced {
            true => Vec::new(),
            false => emptied(&removed_indices),
        };
        let removal = as_owner(Operation::CreateIndex {
            new_indices,
            removed_indices,
        });
        base = lock.commit(&base, removal).await?;
        if base.version() != version + 1 {
            return Err(Error::CommitLost);
        }
    }
    let widening = as_owner(Operation::Merge {
        fragments,
        schema,
        preserves_nullability: true,
    });
    let commit = widening.requiring(Precondition::NoSweepSince(sweeps));
    lock.commit(&base, commit).await.map(drop)
}

/// Commits a backfill: puts row n of `values`, whose columns are from [`crate::Layout::nullable`], at
/// `addresses[n]`. The caller has found the addresses in `base`. The commit records the backfill's
/// `number`, which must be above [`Base::last_backfill`].
pub fn overwrite_cells<'a>(
    lock: &'a CommitLock<'a>,
    base: &'a Base,
    addresses: &'a [RowAddress],
    values: &'a RecordBatch,
    number: u64,
) -> BoxFuture<'a, Result<()>> {
    let table = lock.table();
    let overwrite = async move {
        let mut by_fragment: BTreeMap<u64, BTreeMap<u32, usize>> = BTreeMap::new();
        for (row, address) in addresses.iter().enumerate() {
            let rows = by_fragment.entry(address.fragment).or_default();
            rows.insert(address.offset, row);
        }
        let (columns, mut updated_fragments, mut offsets) =
            (values.schema(), Vec::new(), HashMap::new());
        for (id, rows) in by_fragment {
            let replace = |first: u32, old: RecordBatch| {
                let mut picks: Vec<_> = (0..old.num_rows()).map(|row| (0, row)).collect();
                for (offset, row) in rows.range(first..first + old.num_rows() as u32) {
                    picks[(offset - first) as usize] = (1, *row);
                }
                Ok(interleave_record_batch(&[&old, values], &picks)?)
            };
            let fragment = planned_fragment(base, id)?;
            updated_fragments.push(rewrite(table, &fragment, &columns, &columns, replace).await?);
            offsets.insert(id, rows.into_keys().collect());
        }
        let ids = LanceSchema::try_from(columns.as_ref())?.field_ids();
        let operation = Operation::Update {
            removed_fragment_ids: Vec::new(),
            updated_fragments,
            new_fragments: Vec::new(),
            // Indexes on these lose the rewritten fragments, and all others keep them.
            fields_modified: ids.into_iter().map(|id| id as u32).collect(),
            compacted_sstables: Vec::new(),
            fields_for_preserving_frag_bitmap: Vec::new(),
            update_mode: Some(UpdateMode::RewriteColumns),
            inserted_rows_filter: None,
            updated_fragment_offsets: Some(UpdatedFragmentOffsets(offsets)),
        };
        let mut progress = base.progress().clone();
        progress.add_backfill(number);
        let commit = Commit::from(operation).with_progress(progress);
        let commit = commit.requiring(Precondition::OwnsShards);
        lock.commit(base, commit).await.map(drop)
    };
    Box::pin(async { overwrite.await.inspect_err(|_| table.suspect_orphans()) })
}

/// `change` gets the columns `old` a batch at a time, with the offset of the first row.
async fn rewrite(
    table: &Table,
    fragment: &FileFragment,
    old: &SchemaRef,
    new: &Schema,
    change: impl Fn(u32, RecordBatch) -> Result<RecordBatch>,
) -> Result<Fragment> {
    let (schema, deleted) = (LanceSchema::try_from(new)?, deleted_rows(fragment).await?);
    let ids = LanceSchema::try_from(old.as_ref())?.field_ids();
    let name = new_data_file_name(fragment.dataset().version_id());
    let mut writer = FragmentWriter::create(fragment.dataset(), table.dir(), name, schema).await?;
    let (mut batches, mut first) = (scan_columns(fragment, old).await?, 0);
    while let Some(batch) = batches.try_next().await? {
        let end = first + batch.num_rows() as u32;
        // What a deleted row held need not be written again, nor fit a new type.
        let is_deleted: BooleanArray = (first..end).map(|row| deleted.contains(row)).collect();
        let mut columns = Vec::new();
        for (field, column) in old.fields().iter().zip(batch.columns()) {
            columns.push(match top_level_field(fragment.schema(), field.name()) {
                Some(stored) if !stored.nullable => column.clone(),
                _ => nullif(column, &is_deleted)?,
            });
        }
        let rows = RecordBatch::try_new(batch.schema(), columns)?;
        writer.write(&change(first, rows)?).await?;
        first = end;
    }
    let mut updated = fragment.metadata().clone();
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
    updated.files.extend(writer.finish(updated.id).await?.files);
    Ok(updated)
}

/// How many Lance fields this one takes, itself included. A vector's items have no field of their own.
fn field_count(field: &Field) -> usize {
    1 + match field.data_type() {
        DataType::Struct(members) => members.iter().map(|member| field_count(member)).sum(),
        DataType::List(item) | DataType::LargeList(item) => field_count(item),
        _ => 0,
    }
}

fn without_ids(field: &Field) -> Field {
    let data_type = match field.data_type() {
        DataType::Struct(members) => {
            DataType::Struct(members.iter().map(|member| without_ids(member)).collect())
        }
        DataType::List(item) => DataType::List(without_ids(item).into()),
        DataType::LargeList(item) => DataType::LargeList(without_ids(item).into()),
        other => other.clone(),
    };
    let mut field = field.clone().with_data_type(data_type);
    field.metadata_mut().remove(LANCE_FIELD_ID_KEY);
    field
}
