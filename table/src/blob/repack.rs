//! Gets rid of dead blobs: copies the live ones out of packs that have both, and deletes the packs that no row uses.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use arrow::array::{BooleanArray, RecordBatch};
use arrow::compute::interleave_record_batch;
use arrow::compute::kernels::zip::zip;
use arrow::datatypes::{Fields, Schema, SchemaRef};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use lance::dataset::fragment::FileFragment;
use lance_table::format::Fragment;
use lance_table::transaction::UpdatedFragmentOffsets;
use memwal_decode::blob_cells;
use memwal_schema::{contains, is_blob};
use object_store::ObjectStoreExt;
use object_store::path::Path;
use roaring::RoaringTreemap;

use super::pack::{PACKS_DIR, is_settled, pack_path};
use super::read::{is_external, load_whole, split};
use super::{Blob, nested};
use crate::commit::Precondition;
use crate::ddl::rewrite::{column_update, with_new_files};
use crate::gc::begin_sweep;
use crate::lance_schema::to_lance;
use crate::snapshot::{Extent, RowStore};
use crate::{
    Base, Commit, CommitLock, Error, FragmentWriter, Result, Table, deleted_rows, manifests,
    new_data_file_name, scan_columns,
};

/// What the live rows use of one pack.
#[derive(Default)]
struct Usage {
    starts: RoaringTreemap,
    bytes: u64,
    end: u64,
    fragments: BTreeSet<u64>,
}

fn blob_columns(base: &Base) -> SchemaRef {
    let columns = base.layout().nullable().fields().iter();
    Schema::new(
        columns
            .filter(|column| contains(column, is_blob))
            .cloned()
            .collect::<Fields>(),
    )
    .into()
}

/// By the names that rows have for the packs.
async fn usage(base: &Arc<Base>) -> Result<HashMap<String, Usage>> {
    let (columns, mut packs) = (blob_columns(base), HashMap::<String, Usage>::new());
    if columns.fields().is_empty() {
        return Ok(packs);
    }
    for fragment in base.dataset().get_fragments() {
        let (id, dead) = (fragment.metadata().id, deleted_rows(&fragment).await?);
        let mut chunks =
            RowStore::File(fragment.into()).scan(columns.clone(), Extent { rows: 0, dead });
        while let Some(chunk) = chunks.try_next().await? {
            for (_, cells) in nested::find(columns.fields(), &chunk.batch)? {
                // A reference to a file outside the table is in no pack.
                let blobs = (0..cells.len()).filter_map(|row| Blob::new(base, &cells, row).ok()?);
                for (uri, bytes) in blobs.filter_map(Blob::into_own_location) {
                    let usage = packs.entry(uri).or_default();
                    usage.fragments.insert(id);
                    usage.end = usage.end.max(bytes.end);
                    if usage.starts.insert(bytes.start) {
                        usage.bytes += bytes.end - bytes.start;
                    }
                }
            }
        }
    }
    Ok(packs)
}

/// The packs that are missing, or end before a blob of a live row does.
pub(crate) async fn incomplete_packs(table: &Table, base: &Arc<Base>) -> Result<Vec<Path>> {
    let mut incomplete = Vec::new();
    for (uri, usage) in usage(base).await? {
        let path = pack_path(table.dir(), &uri);
        let size = match table.storage().store().head(&path).await {
            Err(object_store::Error::NotFound { .. }) => 0,
            found => found?.size,
        };
        if size < usage.end {
            incomplete.push(path);
        }
    }
    Ok(incomplete)
}

/// Deletes the packs of ours that no version up to `last` uses, and that no later one can. Lance would keep them
/// for a week: those of rows that were deleted before their merge, and those of commits that failed.
pub async fn delete_unused_packs(table: &Table, last: &Base) -> Result<()> {
    let listed = table
        .storage()
        .list(&table.dir().clone().join(PACKS_DIR))
        .await?;
    let paths = listed.into_iter().map(|file| file.location);
    let mut unused: HashSet<_> = paths.filter(|path| is_settled(table, last, path)).collect();
    for version in manifests(table.storage(), table.dir()).await?.into_keys() {
        if !unused.is_empty() && version <= last.version() {
            let base = table.checkout(version).await?.ok_or(Error::CommitLost)?;
            for uri in usage(&base).await?.keys() {
                unused.remove(&pack_path(table.dir(), uri));
            }
        }
    }
    if !unused.is_empty() {
        // An overwrite can commit files that it wrote for an older version, unless a sweep has begun since.
        begin_sweep(table).await?;
        if table.refresh().await?.settings().sharding_epoch == last.settings().sharding_epoch {
            table.storage().delete(unused).await?;
        }
    }
    Ok(())
}

/// The fragments whose live rows point into a pack that has other bytes too.
pub async fn fragments_to_repack(table: &Table, base: &Arc<Base>) -> Result<BTreeSet<u64>> {
    let mut fragments = BTreeSet::new();
    for (uri, usage) in usage(base).await? {
        if table
            .storage()
            .store()
            .head(&pack_path(table.dir(), &uri))
            .await?
            .size
            > usage.bytes
        {
            fragments.extend(usage.fragments);
        }
    }
    Ok(fragments)
}

/// The caller must have merged all earlier writes, and must block new ones meanwhile: a patch copies its
/// row's place in the old pack.
pub async fn repack(table: &Table) -> Result<()> {
    let lock = CommitLock::acquire(table).await;
    let base = table.refresh().await?;
    let (ids, columns, mut updated) = (
        fragments_to_repack(table, &base).await?,
        blob_columns(&base),
        Vec::new(),
    );
    let repacking = async {
        for fragment in base.dataset().get_fragments() {
            if ids.contains(&fragment.metadata().id) {
                updated.push(copy_blobs(table, &base, &fragment, &columns).await?);
            }
        }
        if !updated.is_empty() {
            let operation =
                column_update(&columns, updated, UpdatedFragmentOffsets(HashMap::new()))?;
            lock.commit(
                &base,
                Commit::from(operation).requiring(Precondition::OwnsShards),
            )
            .await?;
        }
        Ok(())
    };
    repacking.await.inspect_err(|_| table.flag_orphans())
}

async fn copy_blobs(
    table: &Table,
    base: &Arc<Base>,
    fragment: &FileFragment,
    columns: &SchemaRef,
) -> Result<Fragment> {
    let (name, deleted) = (
        new_data_file_name(base.version()),
        deleted_rows(fragment).await?,
    );
    let mut writer =
        FragmentWriter::create(base.dataset(), table.dir(), name, to_lance(columns)?).await?;
    table.damage().check_replaced(fragment, columns).await?;
    let (mut batches, mut first) = (scan_columns(fragment, columns).await?, 0);
    while let Some(rows) = batches.try_next().await? {
        let mut empty = Vec::new();
        for (column, cells) in columns.fields().iter().zip(rows.columns()) {
            empty.push((column.name(), nested::emptied(column, cells)?));
        }
        let empty = as_stored(columns, &RecordBatch::try_from_iter(empty)?)?;
        let pick = |row: usize| (usize::from(deleted.contains(first + row as u32)), row);
        let live = interleave_record_batch(
            &[&rows, &empty],
            &Vec::from_iter((0..rows.num_rows()).map(pick)),
        )?;
        let mut parts = with_bytes(base.clone(), live);
        while let Some(loaded) = parts.try_next().await? {
            writer.write(&loaded).await?;
        }
        first += rows.num_rows() as u32;
    }
    let files = writer.finish(fragment.metadata().id).await?.files;
    with_new_files(fragment.metadata(), columns, files)
}

/// The same rows in batches of bounded size, with the bytes of their blobs instead of their places. A
/// reference to a file outside the table stays as it is.
pub fn with_bytes(base: Arc<Base>, rows: RecordBatch) -> BoxStream<'static, Result<RecordBatch>> {
    let mut parts = Vec::new();
    match split(rows, &mut parts) {
        Ok(()) => stream::iter(parts)
            .then(move |part| with_own_bytes(base.clone(), part))
            .boxed(),
        Err(error) => stream::iter([Err(error)]).boxed(),
    }
}

async fn with_own_bytes(base: Arc<Base>, rows: RecordBatch) -> Result<RecordBatch> {
    let columns = rows.schema_ref();
    let loaded = as_stored(
        columns,
        &load_whole(base, rows.clone(), Blob::unless_external).await?,
    )?;
    let (places, mut merged) = (nested::find(columns.fields(), &rows)?, Vec::new());
    for ((_, places), (_, bytes)) in places.iter().zip(nested::find(columns.fields(), &loaded)?) {
        let is_outside: BooleanArray = (0..places.len())
            .map(|row| is_external(places, row))
            .collect();
        merged.push(zip(&is_outside, places, &bytes)?);
    }
    crate::conform(
        &nested::replace(columns.fields(), &loaded, merged)?,
        columns,
    )
}

/// Takes rows with the bytes of their blobs, and gives them the types of `columns`.
fn as_stored(columns: &SchemaRef, plain: &RecordBatch) -> Result<RecordBatch> {
    let mut cells = Vec::new();
    for (_, bytes) in nested::find(columns.fields(), plain)? {
        cells.push(blob_cells(&bytes)?);
    }
    crate::conform(&nested::replace(columns.fields(), plain, cells)?, columns)
}
